use onec_sim::presets::{self, ORDER, ORDERED, OrderLine, PRODUCTS};
use onec_sim::{Config, RequestKind, Simulator, guid};

use crate::{Finished, Pritok, Running, TestDatabase, eventually, mirror, until};

pub const DATE: &str = "2026-03-05T10:00:00";

/// A simulated 1C, an empty database, and the program set up between them.
pub struct Site {
    pub onec: Simulator,
    pub db: TestDatabase,
    pub pritok: Pritok,
}

impl Site {
    pub async fn trade() -> Self {
        Self::of(presets::trade()).await
    }

    pub async fn of(config: Config) -> Self {
        Self::around(Simulator::start(config).await).await
    }

    pub async fn around(onec: Simulator) -> Self {
        Self::between(onec, TestDatabase::create().await)
    }

    pub fn between(onec: Simulator, db: TestDatabase) -> Self {
        let pritok = Pritok::new(&db)
            .with("CDC1C_ODATA_URL", onec.url())
            .with("CDC1C_EXCHANGE_NAME", onec.node().plan())
            .with("CDC1C_QUEUE_GUID", onec.node().guid())
            .with("CDC1C_POLL_INTERVAL", 0.05)
            .with("PRITOK_SETTLE_TIME", 0);
        Self { onec, db, pritok }
    }

    /// One cycle, which must succeed.
    pub async fn once(&self) -> Finished {
        self.pritok.ok(&["--once"]).await
    }

    /// One cycle, which must fail.
    pub async fn once_failing(&self) -> Finished {
        self.pritok.run(&["--once"]).await.exited(1)
    }

    /// A daemon that only follows the exchange, so that no full load can cover for it.
    pub fn replicate(&self) -> Running {
        self.pritok.start(&["--only", "replication"])
    }

    /// Writes the product with `guid(number)`.
    pub fn put_product(&self, number: u64, name: &str) {
        self.onec.write(PRODUCTS, presets::product(&guid(number), &format!("{number:05}"), name, ""));
    }

    /// Writes the order with `guid(number)` and its movements: a line of product 1 for each quantity.
    pub fn post_order(&self, number: u64, quantities: &[u64]) {
        let lines: Vec<_> =
            quantities.iter().map(|&quantity| OrderLine::new(&guid(1), quantity, 150)).collect();
        let order = presets::order(&guid(number), &number.to_string(), DATE, &lines);
        self.onec
            .write_all([(ORDER, order), (ORDERED, presets::order_movements(&guid(number), DATE, &lines))]);
    }

    /// The stored products' names, in the order of their codes.
    pub async fn product_names(&self) -> Vec<String> {
        self.db.rows(r#"SELECT "Description" FROM "Catalog_Nomenklatura" ORDER BY "Code""#).await
    }

    /// The message numbers of the requests of one kind so far.
    pub fn numbers(&self, kind: RequestKind) -> Vec<u64> {
        self.onec.requests_of(kind).iter().filter_map(|request| request.message_no).collect()
    }

    pub async fn wait_until_drained(&self) {
        until("1C's queue to drain", || self.onec.node().pending() == 0).await;
    }

    /// The rows that count are the same in the warehouse as in 1C, cell for cell.
    pub async fn assert_mirrored(&self) {
        mirror::compare(&self.onec.snapshot(), &self.db)
            .await
            .unwrap_or_else(|difference| panic!("{difference}"));
    }

    pub async fn wait_until_mirrored(&self) {
        eventually(async || mirror::compare(&self.onec.snapshot(), &self.db).await).await;
    }

    /// The physical version and stamp of every replicated row: equal only if none was rewritten.
    pub async fn row_versions(&self) -> Vec<String> {
        let tables = "SELECT attrelid::regclass FROM pg_attribute WHERE attname = 'exchange_message_no' ORDER BY attrelid";
        let mut versions = Vec::new();
        for table in self.db.rows(tables).await {
            versions.extend(
                self.db
                    .rows(&format!("SELECT '{table}', ctid, xmin, merged_on FROM {table} ORDER BY ctid"))
                    .await,
            );
        }
        versions
    }
}
