//! A mart from an SQL file, beside a materialized view and the example plugin.

use std::time::{Duration, Instant};

use onec_sim::presets::{self, ORDERED, OrderLine};
use onec_sim::{RequestKind, guid};
use pritok_e2e::{DATE, Running, Site, built_plugin};

use crate::handlers::{REGISTER, with_tables};
use crate::median;

const RUNS: usize = 9;
const BUSY: &str = "SELECT count(*) FROM handlers_1c WHERE update_is_required OR full_rebuild_is_required OR last_run_at IS NULL";

const SALES: &str = r#"
    SELECT date_trunc('month', r."Period") AS month, n."Description" AS product, sum(r."Zakazano") AS ordered
    FROM "AccumulationRegister_ZakazyKlientov" r
    LEFT JOIN "Catalog_Nomenklatura" n ON n."Ref_Key" = r."Nomenklatura_Key"
    WHERE NOT r.is_deleted_or_empty
    GROUP BY 1, 2"#;

/// A register with five lines to an order, all in one month. Each product is a group.
async fn with_register(rows: u64, groups: u64) -> Site {
    let site = with_tables().await;
    // The simulator's `guid`, so that packages change these rows.
    let guid_in_sql = "CREATE FUNCTION guid(n bigint) RETURNS uuid IMMUTABLE RETURN (lpad(to_hex(
        (((n + 1) * 11400714819323198485 + 9223372036854775808) % 18446744073709551616 - 9223372036854775808)::bigint
    ), 16, '0') || lpad(to_hex(n), 16, '0'))::uuid";
    site.db.execute(guid_in_sql).await;
    let key = |number: &str| format!("guid({number})");
    assert_eq!(site.db.text(&format!("SELECT {}", key("171"))).await, guid(171));
    let (product, order) = (key(&format!("1 + n % {groups}")), key("1000 + n / 5"));
    let fill = format!(
        r#"INSERT INTO "Catalog_Nomenklatura" ("Ref_Key", "Code", "Description", is_deleted_or_empty, merged_on)
           SELECT {product}, n, 'Товар ' || n, false, '2020-01-01' FROM generate_series(1, {groups} - 1) n;
           INSERT INTO "Document_ZakazKlienta" ("Ref_Key", "Number", "Date", is_deleted_or_empty, merged_on)
           SELECT {order}, n, '{DATE}', false, '2020-01-01' FROM generate_series(0, {rows} - 1, 5) n;
           INSERT INTO {REGISTER} ("Recorder", "Recorder_Type", "LineNumber", "Period", "Active", "RecordType", "ZakazKlienta_Guid",
                                   "Nomenklatura_Key", "Zakazano", "Summa", is_deleted_or_empty, merged_on)
           SELECT {order}, 'Document_ЗаказКлиента', 1 + n % 5, timestamp '{DATE}' + n * interval '1 s', true, 'Receipt', {order},
                  {product}, 1, 1.5, false, '2020-01-01'
           FROM generate_series(0, {rows} - 1) n"#
    );
    site.db.execute(&fill).await;
    site.db.execute("VACUUM ANALYZE").await;
    site
}

async fn wait_until_idle(site: &Site, handlers: usize) {
    let state = format!(
        "SELECT (SELECT count(*) FROM handlers_1c), ({BUSY}), count(*) FROM pg_stat_activity WHERE application_name ~ '^pritok (indexes|run)'"
    );
    while site.db.text(&state).await != format!("{handlers}|0|0") {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

async fn number(site: &Site, query: &str) -> f64 {
    site.db.text(query).await.parse().expect("a number")
}

/// Changes all five lines of these orders, in one package.
fn change(site: &Site, orders: impl Iterator<Item = u64>, groups: u64, quantity: u64) {
    site.onec.write_all(orders.map(|order| {
        let lines: Vec<_> = (0..5)
            .map(|line| OrderLine::new(&guid(1 + (order * 5 + line) % groups), quantity, 150))
            .collect();
        (ORDERED, presets::order_movements(&guid(1000 + order), DATE, &lines))
    }));
}

async fn build(site: &Site, handlers: usize) -> (Running, f64) {
    let (daemon, started) = (site.pritok.start(&["--only", "replication,handlers"]), Instant::now());
    wait_until_idle(site, handlers).await;
    (daemon, started.elapsed().as_secs_f64())
}

pub async fn increments() {
    for (rows, groups) in [(200_000, 10_000), (2_000_000, 10_000), (200_000, 10), (2_000_000, 10)] {
        let site = with_register(rows, groups).await;
        site.pritok.write_mart("Sales", SALES);
        let (daemon, built_in) = build(&site, 1).await;
        site.db.execute(&format!("CREATE MATERIALIZED VIEW whole AS {SALES}")).await;
        site.db.execute("VACUUM ANALYZE").await;
        site.db.execute("CHECKPOINT").await;
        let (mut of_mart, mut of_view) = (Vec::new(), Vec::new());
        for run in 0..RUNS as u64 {
            let before = site.db.text("SELECT commit_count FROM handlers_1c").await;
            change(&site, (0..20).map(|order| order * (rows / 101) + run), groups, 2);
            // Not by polling the database, which would take a core from what is measured.
            site.wait_until_drained().await;
            tokio::time::sleep(Duration::from_millis(200)).await;
            site.db
                .wait_for(
                    &format!("SELECT commit_count > {before} AND NOT update_is_required FROM handlers_1c"),
                    "t",
                )
                .await;
            let committed = |table| {
                format!(
                    "(SELECT pg_xact_commit_timestamp(xmin) FROM {table} ORDER BY merged_on DESC LIMIT 1)"
                )
            };
            let lag = format!(
                "SELECT 1000 * extract(epoch FROM {} - {})",
                committed(r#""pritok_rows_Sales""#),
                committed(REGISTER)
            );
            of_mart.push(number(&site, &lag).await);
            let started = Instant::now();
            site.db.execute("REFRESH MATERIALIZED VIEW whole").await;
            of_view.push(started.elapsed().as_secs_f64() * 1000.0);
            let differing =
                r#"(TABLE whole EXCEPT ALL TABLE "Sales") UNION ALL (TABLE "Sales" EXCEPT ALL TABLE whole)"#;
            assert_eq!(site.db.text(differing).await, "");
        }
        let (of_mart, of_view) = (median(of_mart), median(of_view));
        let state = site.pritok.ok(&["mart", "explain", "Sales", "--json"]).await.json()["state_bytes"]
            .as_u64()
            .unwrap_or_default()
            >> 20;
        println!(
            "{rows} rows, {groups} groups: 100 rows in {of_mart:.1} ms, REFRESH {of_view:.0} ms, {:.0} times; built in {built_in:.1} s, state {state} MiB, peak {} MiB",
            of_view / of_mart,
            daemon.peak_mib()
        );
    }
}

/// The same groups as the plugin has.
pub async fn first_build() {
    let site = with_register(2_000_000, 10_000).await;
    let query = format!(
        r#"SELECT d."Number", extract(year FROM d."Date")::integer AS "Year", coalesce(nullif(n."Artikul", ''), n."Code") AS "Artikul",
                  sum(CASE WHEN r.is_deleted_or_empty THEN 0 WHEN r."RecordType" = 'Expense' THEN -r."Zakazano" ELSE r."Zakazano" END)
           FROM {REGISTER} r LEFT JOIN "Document_ZakazKlienta" d ON d."Ref_Key" = r."ZakazKlienta_Guid"
                LEFT JOIN "Catalog_Nomenklatura" n ON n."Ref_Key" = r."Nomenklatura_Key"
           GROUP BY 1, 2, 3"#
    );
    site.pritok.write_mart("Grouped", &query);
    let (daemon, of_mart) = build(&site, 1).await;
    daemon.stop().await;
    site.pritok.drop_plugin(&built_plugin("zakazy_klientov_grouped"));
    let (_daemon, of_plugin) = build(&site, 2).await;
    let differing = r#"SELECT count(*) FROM (TABLE "Grouped" EXCEPT ALL SELECT "Number", "Year", "Artikul", "Zakazano" FROM "ZakazyKlientovGrouped") d"#;
    assert_eq!(site.db.text(differing).await, "0");
    println!(
        "first build of 2,000,000 rows and as many groups: the mart {of_mart:.0} s, the plugin {of_plugin:.0} s"
    );
}

/// From the arrival of `SelectChanges` to the arrival of the acknowledgement.
fn package_millis(site: &Site) -> f64 {
    let acknowledged = site.onec.requests_of(RequestKind::Acknowledge).pop().expect("an acknowledgement").at;
    let selects = site.onec.requests_of(RequestKind::Select);
    let selected = selects.iter().rfind(|select| select.at < acknowledged).expect("a select").at;
    (acknowledged - selected).as_secs_f64() * 1000.0
}

/// The time of a package, with no mart and with fifty. The two take turns.
pub async fn many() {
    const MARTS: usize = 50;
    let sites = [with_register(20_000, 100).await, with_register(20_000, 100).await];
    for mart in 0..MARTS {
        sites[1]
            .pritok
            .write_mart(&format!("m{mart}"), &SALES.replace("AS ordered", &format!("+ {mart} AS ordered")));
    }
    let _daemons = [build(&sites[0], 0).await, build(&sites[1], MARTS).await];
    for (pace, packages) in [("each after the marts are current", 1), ("one after another", 10)] {
        let mut times = [Vec::new(), Vec::new()];
        for turn in 0..50 / packages {
            for (at, site) in sites.iter().enumerate() {
                for package in turn * packages..(turn + 1) * packages {
                    change(site, package * 2..package * 2 + 2, 100, 1 + packages);
                    site.wait_until_drained().await;
                    times[at].push(package_millis(site));
                }
                wait_until_idle(site, at * MARTS).await;
            }
        }
        let [alone, with_marts] = times.map(median);
        println!("packages of 10 rows, {pace}: {alone:.1} ms alone, {with_marts:.1} ms with {MARTS} marts");
    }
}
