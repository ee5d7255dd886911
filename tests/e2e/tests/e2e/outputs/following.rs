//! What both kinds of output do with changes.

use onec_sim::presets::{self, ORDER};
use onec_sim::{Kind, Record, guid};
use pritok_e2e::{Clinic, Site};

use super::{LINES, MOVEMENTS, ORDERS, PRODUCTS, Receivers};
use crate::marts::SALES;

#[tokio::test]
async fn changes_deletions_and_rows_that_leave_a_mart_arrive() {
    let Some(receivers) = Receivers::start().await else { return };
    let (site, tables) = (Site::trade().await, [PRODUCTS, ORDERS, LINES, MOVEMENTS, "Sales"]);
    receivers.configure(
        &site.pritok,
        &["Справочник.Номенклатура", "Document_*", "AccumulationRegister_ЗаказыКлиентов", "Sales"],
    );
    site.pritok.write_mart("Sales", SALES);
    (1..=3).for_each(|number| site.put_product(number, "чай \"№1\"\t'\\"));
    (10..13).for_each(|number| site.post_order(number, &[1, 2, 3]));
    site.once().await.logged("copied Sales");
    receivers.assert_equal(&site.db, &tables).await;

    site.put_product(1, "кофе");
    site.onec.delete(presets::PRODUCTS, &Record::object(&guid(2)));
    site.post_order(10, &[5]);
    let sent_before = receivers.broker.messages(&format!("erp.{ORDERS}")).await.len();
    assert!(!site.once().await.log.contains("copied"));
    receivers.assert_equal(&site.db, &tables).await;
    assert_eq!((receivers.counts(PRODUCTS).await, receivers.counts(LINES).await), ([2; 2], [7; 2]));
    assert_eq!(receivers.broker.messages(&format!("erp.{ORDERS}")).await.len(), sent_before + 1);

    site.onec.edit(ORDER, &guid(10), |order| order.set("DeletionMark", true));
    site.once().await;
    assert_eq!(
        (receivers.counts(ORDERS).await, receivers.counts(LINES).await),
        ([3; 2], [7; 2]),
        "it is only marked"
    );
    // This changes no stored row.
    site.onec.delete(ORDER, &Record::object(&guid(10)));
    site.once().await;
    assert_eq!((receivers.counts(ORDERS).await, receivers.counts(LINES).await), ([2; 2], [6; 2]));
    for output in ["reports", "events"] {
        site.pritok.ok(&["verify", "--output", output]).await.printed("5 of 5 objects are equal");
    }
}

#[tokio::test]
async fn rows_of_sql_server_leave_with_and_without_a_key() {
    let Some(receivers) = Receivers::start().await else { return };
    let (clinic, tables) = (Clinic::new().await, ["Patients", "Rooms", "Notes"]);
    clinic.journaled("Patients").await;
    clinic.plain("Rooms").await;
    clinic.configure("Rooms", "soft_delete = true").await;
    clinic.source.execute("CREATE TABLE Notes (Id int, Name nvarchar(100))").await;
    clinic.source.execute("INSERT INTO Notes VALUES (1, N'a'), (1, N'a'), (2, NULL), (3, N'c')").await;
    clinic.list("Notes", "").await;
    for id in 1..=3 {
        clinic.put("Patients", id, "Иванов").await;
        clinic.put("Rooms", id, "Палата").await;
    }
    receivers.configure(&clinic.pritok, &["*"]);
    clinic.once().await.logged("Notes has no key");
    receivers.assert_equal(&clinic.db, &tables).await;

    for (table, id) in tables.into_iter().flat_map(|table| [(table, 2), (table, 3)]) {
        clinic.remove(table, id).await;
    }
    clinic.pritok.ok(&["--once", "--only", "replication"]).await;
    // Deleted and inserted again in one window.
    clinic.put("Patients", 3, "Петров").await;
    clinic.once().await;
    receivers.assert_equal(&clinic.db, &tables).await;
    assert_eq!((receivers.counts("Patients").await, receivers.counts("Notes").await), ([2; 2], [2; 2]));
    clinic.pritok.ok(&["verify", "--output", "reports"]).await;
}

#[tokio::test]
async fn new_tables_new_columns_new_types_and_an_edited_mart_arrive_in_a_process_of_its_own() {
    let Some(receivers) = Receivers::start().await else { return };
    let site = Site::trade().await;
    receivers.configure(&site.pritok, &["Catalog_*", "Document_ЗаказКлиента", "Names"]);
    site.pritok
        .write_mart("Names", r#"SELECT "Description" AS name, 1 AS merged_on FROM "Catalog_Nomenklatura""#);
    let daemons =
        [site.pritok.start(&["--only", "replication,loads"]), site.pritok.start(&["--only", "handlers"])];
    site.db.wait_for("SELECT count(*) FROM handlers_1c WHERE 'Catalog_*' = ANY(waiting_for)", "2").await;
    (1..=4).for_each(|number| site.put_product(number, &format!("товар {number}")));
    receivers.wait_until_equal(&site.db, &[PRODUCTS, "Names"]).await;

    site.post_order(10, &[1]);
    site.pritok.ok(&["wait"]).await;
    receivers.assert_equal(&site.db, &[ORDERS]).await;

    // The new table of the mart has fewer rows, so some of its old keys are never written again.
    site.pritok
        .write_mart("Names", r#"SELECT min("Description") AS first, count(*) FROM "Catalog_Nomenklatura""#);
    site.db.wait_for(r#"SELECT count FROM "Names""#, "4").await;
    site.onec.alter(ORDER, |order| order.field("Вес", Kind::Double));
    for (kind, value) in [(Kind::Double, "1.25"), (Kind::String, "много")] {
        site.onec.alter(ORDER, |order| order.retype("Вес", kind));
        site.onec.edit(ORDER, &guid(10), |order| order.set("Вес", value));
        site.db.wait_for(&format!(r#"SELECT "Ves" FROM "{ORDERS}""#), value).await;
        site.pritok.ok(&["wait"]).await;
        receivers.assert_equal(&site.db, &[ORDERS, "Names"]).await;
    }
    let stored = "SELECT count() FROM system.tables WHERE database = 'dwh' AND engine != 'View'";
    assert_eq!(receivers.clickhouse.client.text(stored).await, "3", "the old copies are dropped");
    let [_, handlers] = daemons;
    assert_eq!(
        handlers.stop().await.log.matches(&format!("copied {PRODUCTS}")).count(),
        2,
        "once by each output"
    );
}

/// Products that are written straight into the table, 500 with each stamp. They take about 3 MiB.
async fn add_products(site: &Site, first: u64, since: &str) {
    let fill = format!(
        r#"INSERT INTO "{PRODUCTS}" ("Ref_Key", "Code", "Description", is_deleted_or_empty, merged_on)
           SELECT md5(n::text)::uuid, n, repeat('я', 100), false, {since} + (n - {first}) / 500 * interval '1 us'
           FROM generate_series({first}, {first} + 9999) n;
           SELECT pritok_signal('{{{PRODUCTS}}}', false, false)"#
    );
    site.db.execute(&fill).await;
}

#[tokio::test]
async fn a_copy_continues_after_a_kill_and_is_shown_only_with_all_its_rows() {
    let Some(receivers) = Receivers::start().await else { return };
    let (site, topic) = (Site::trade().await, format!("erp.{PRODUCTS}"));
    site.put_product(1, "first");
    site.once().await;
    add_products(&site, 0, "timestamptz '2020-01-01'").await;
    // Each output waits for the test between sending its second block and committing it.
    let second_commit_waits = "
        CREATE FUNCTION pause() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NEW; END';
        CREATE TRIGGER pause BEFORE UPDATE ON pritok_output_progress FOR EACH ROW EXECUTE FUNCTION pause()";
    site.db.execute(second_commit_waits).await;
    let pause = site.db.hold("SELECT pg_advisory_xact_lock(1)").await;
    site.pritok.write_config(&receivers.settings(&format!("tables = '{PRODUCTS}'\nblock_mib = 1")));
    let daemon = site.pritok.start(&["--only", "handlers"]);
    site.db.wait_for_blocked(2).await;
    daemon.signal("KILL");
    site.db.wait_for("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name LIKE 'pritok %'", "0").await;
    drop(pause);
    let before = receivers.broker.messages(&topic).await.len();
    assert!((4000..10_000).contains(&before), "{before}");
    assert!(receivers.clickhouse.client.try_text(&format!("SELECT * FROM dwh.{PRODUCTS}")).await.is_err());

    // It is in the first block.
    site.put_product(1, "changed");
    site.once().await;
    receivers.assert_equal(&site.db, &[PRODUCTS]).await;
    let repeated = receivers.broker.messages(&topic).await.len() - 10_001;
    assert!(repeated.abs_diff(before / 2) < 100, "only the second block comes again, not {repeated} rows");

    let commits =
        async || site.db.text("SELECT min(commit_count) FROM handlers_1c").await.parse::<u32>().unwrap();
    let before = commits().await;
    add_products(&site, 10_000, "now()").await;
    site.once().await;
    assert!(commits().await - before >= 4, "a large window has checkpoints too");
    assert_eq!(receivers.counts(PRODUCTS).await, [20_001; 2]);
}

#[tokio::test]
async fn a_table_that_comes_back_to_the_list_has_lost_no_deletion() {
    let Some(receivers) = Receivers::start().await else { return };
    let clinic = Clinic::new().await;
    for table in ["Patients", "Rooms"] {
        clinic.plain(table).await;
        clinic.put(table, 1, "a").await;
        clinic.put(table, 2, "b").await;
    }
    receivers.configure(&clinic.pritok, &["Patients", "Rooms"]);
    clinic.once().await;
    receivers.configure(&clinic.pritok, &["Rooms"]);
    clinic.remove("Patients", 2).await;
    clinic.once().await;
    clinic.once().await;
    assert_eq!(clinic.db.text("SELECT count(*) FROM pritok_deleted_rows").await, "0");
    receivers.configure(&clinic.pritok, &["Patients", "Rooms"]);
    assert!(!clinic.once().await.logged("copied Patients").log.contains("copied Rooms"));
    receivers.assert_equal(&clinic.db, &["Patients"]).await;
}
