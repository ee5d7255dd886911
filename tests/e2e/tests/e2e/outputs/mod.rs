//! Outputs to ClickHouse and Kafka.

mod broker;
mod clickhouse;
mod cluster;
mod following;
mod kafka;
mod operating;

use broker::Broker;
use pritok_e2e::{ClickHouse, ClickHouseClient, Pritok, Relay, TestDatabase, eventually};

const PRODUCTS: &str = "Catalog_Nomenklatura";
const ORDERS: &str = "Document_ZakazKlienta";
const LINES: &str = "Document_ZakazKlienta_Tovary";
const MOVEMENTS: &str = "AccumulationRegister_ZakazyKlientov";

/// Both receivers, each behind a relay. The outputs are `reports` and `events`.
pub struct Receivers {
    pub clickhouse: ClickHouse,
    pub to_clickhouse: Relay,
    pub broker: Broker,
}

fn clickhouse_output(address: &str, keys: &str) -> String {
    let (user, password) = (ClickHouseClient::USER, ClickHouseClient::PASSWORD);
    format!(
        "[[output]]\nname = 'reports'\nkind = 'clickhouse'\nurl = 'http://{user}:{password}@{address}'\ndatabase = 'dwh'\n{keys}\n"
    )
}

fn kafka_output(address: &str, keys: &str) -> String {
    format!(
        "[[output]]\nname = 'events'\nkind = 'kafka'\nbrokers = '{address}'\ntopic_prefix = 'erp'\n{keys}\n"
    )
}

impl Receivers {
    /// `None` after reporting a skip.
    pub async fn start() -> Option<Self> {
        let (clickhouse, broker) = (ClickHouse::start().await?, Broker::start().await?);
        Some(Self { to_clickhouse: Relay::to_address(&clickhouse.client.address).await, clickhouse, broker })
    }

    /// `keys` go into both outputs.
    pub fn settings(&self, keys: &str) -> String {
        clickhouse_output(&self.to_clickhouse.url, keys) + &kafka_output(&self.broker.relay.url, keys)
    }

    pub fn configure(&self, pritok: &Pritok, tables: &[&str]) {
        pritok.write_config(&self.settings(&format!("tables = {tables:?}")));
    }

    async fn compare(&self, db: &TestDatabase, tables: &[&str]) -> Result<(), String> {
        for table in tables {
            compare_clickhouse(&self.clickhouse.client, db, table).await?;
            let rows = self.broker.compacted(&format!("erp.{table}")).await;
            compare(db, table, &Vec::from_iter(rows.values().map(String::as_str)), "true").await?;
        }
        Ok(())
    }

    pub async fn assert_equal(&self, db: &TestDatabase, tables: &[&str]) {
        self.compare(db, tables).await.unwrap_or_else(|difference| panic!("{difference}"));
    }

    pub async fn wait_until_equal(&self, db: &TestDatabase, tables: &[&str]) {
        eventually(async || self.compare(db, tables).await).await;
    }

    /// How many rows ClickHouse shows, and how many keys the topic ends with.
    async fn counts(&self, table: &str) -> [usize; 2] {
        let shown = self.clickhouse.client.text(&format!("SELECT count() FROM dwh.`{table}`")).await;
        [shown.parse().unwrap(), self.broker.compacted(&format!("erp.{table}")).await.len()]
    }
}

async fn compare_clickhouse(client: &ClickHouseClient, db: &TestDatabase, table: &str) -> Result<(), String> {
    let rows = client.try_text(&format!("SELECT * FROM dwh.`{table}` FORMAT JSONEachRow")).await?;
    compare(db, table, &Vec::from_iter(rows.lines()), r#"value <> '"0001-01-01T00:00:00"'"#).await
}

/// PostgreSQL reads the received JSON into the table's own types. A stored `value` must arrive if `is_kept`, and be
/// NULL otherwise.
async fn compare(db: &TestDatabase, table: &str, received: &[&str], is_kept: &str) -> Result<(), String> {
    let differing = format!(
        r#"SET LOCAL TimeZone = 'UTC';
           WITH stored AS (
               SELECT (SELECT jsonb_strip_nulls(jsonb_object_agg(key, value)) FROM jsonb_each(row) WHERE {is_kept})
               FROM "{table}" t, to_jsonb(t.*) AS row
               WHERE row -> 'is_deleted_or_empty' IS DISTINCT FROM 'true' OR row -> 'DeletionMark' = 'true'),
           received AS (SELECT jsonb_strip_nulls(to_jsonb(r.*)) FROM jsonb_populate_recordset(NULL::"{table}", $json$[{}]$json$) r)
           SELECT 'only here', * FROM (TABLE stored EXCEPT ALL TABLE received) rows
           UNION ALL SELECT 'only there', * FROM (TABLE received EXCEPT ALL TABLE stored) rows
           UNION ALL SELECT 'no rows', NULL WHERE NOT EXISTS (TABLE stored) LIMIT 6"#,
        received.join(",")
    );
    match db.try_rows(&differing).await.map_err(|error| error.to_string())?.as_slice() {
        [] => Ok(()),
        rows => Err(format!("{table} differs:\n{}", rows.join("\n"))),
    }
}
