//! Outputs in the status and the commands, and when a receiver fails.

use onec_sim::presets::ORDER;
use onec_sim::{Kind, guid};
use pritok_e2e::{ClickHouseClient, Clinic, Site, TestDatabase};

use super::{ORDERS, PRODUCTS, Receivers};

#[tokio::test]
async fn a_failing_table_holds_up_no_other_and_loses_no_deletion() {
    let Some(receivers) = Receivers::start().await else { return };
    let (clinic, clickhouse) = (Clinic::new().await, &receivers.clickhouse.client);
    for table in ["Patients", "Rooms"] {
        clinic.plain(table).await;
        clinic.put(table, 1, "a").await;
    }
    clickhouse.text("CREATE DATABASE dwh").await;
    clickhouse.text("CREATE TABLE dwh.Patients (mine Int8) ENGINE = Memory").await;
    receivers.broker.produce("erp.Patients", "key", "mine").await;
    receivers.configure(&clinic.pritok, &["*"]);
    clinic
        .once_failing()
        .await
        .logged("this output did not create it")
        .logged("messages that Pritok did not send");
    receivers.assert_equal(&clinic.db, &["Rooms"]).await;
    assert_eq!(receivers.broker.messages("erp.Patients").await.len(), 1);

    let (daemon, api) = clinic.pritok.serve(&[]).await;
    clinic.put("Rooms", 2, "b").await;
    clinic.wait_until_mirrored("Rooms").await;
    receivers.wait_until_equal(&clinic.db, &["Rooms"]).await;
    let status = api.wait_for("/problems/0/code", "handler_failing").await;
    let handler = &status["handlers"][1];
    assert!(handler["last_error"].as_str().unwrap().starts_with("cannot send Patients"), "{handler}");
    assert!(
        handler["plugin_version"] == "ClickHouse" && handler["lag_seconds"].as_f64() > Some(0.0),
        "{handler}"
    );
    assert_eq!(api.metric("pritok_handler_failing", &["reports"]).await, 1.0);
    clickhouse.text("DROP TABLE dwh.Patients").await;
    api.wait_for("/handlers/1/status", "up to date").await;
    daemon.stop().await;

    // A table that has been following fails. Its deleted keys must be kept until it has sent them.
    clinic.pritok.write_config(&super::clickhouse_output(&clickhouse.address, "tables = '*'"));
    clinic.pritok.ok(&["handler", "remove", "events"]).await;
    clinic.once().await;
    let stored = clickhouse
        .text(
            "SELECT extract(create_table_query, 'pritok_\\\\w+') FROM system.tables WHERE name = 'Patients'",
        )
        .await;
    clickhouse.text(&format!("ALTER TABLE dwh.{stored} ADD CONSTRAINT no CHECK 0")).await;
    clinic.put("Patients", 2, "b").await;
    clinic.remove("Patients", 1).await;
    clinic.once_failing().await;
    clinic.once_failing().await;
    clickhouse.text(&format!("ALTER TABLE dwh.{stored} DROP CONSTRAINT no")).await;
    assert!(!clinic.once().await.log.contains("copied"));
    assert_eq!(clickhouse.text("SELECT Id FROM dwh.Patients").await, "2");
}

#[tokio::test]
async fn a_receiver_that_hangs_holds_up_no_package_and_no_new_column() {
    let Some(receivers) = Receivers::start().await else { return };
    let mut site = Site::trade().await;
    site.pritok = site.pritok.with("PRITOK_HANDLER_GRACE", 0.2);
    site.pritok.write_config(&receivers.settings(&format!("tables = '{ORDERS}'\ntimeout = 3000")));
    site.post_order(10, &[1]);
    let daemon = site.pritok.start(&[]);
    receivers.wait_until_equal(&site.db, &[ORDERS]).await;

    let relays = [&receivers.to_clickhouse, &receivers.broker.relay];
    relays.iter().for_each(|relay| relay.go_silent());
    site.post_order(11, &[1]);
    let hanging = format!(
        r#"SELECT count(*) FROM pg_locks JOIN pg_stat_activity USING (pid)
                             WHERE relation = '"{ORDERS}"'::regclass AND application_name LIKE 'pritok run of %' AND datname = current_database()"#
    );
    site.db.wait_for(&hanging, "2").await;
    site.onec.alter(ORDER, |order| order.field("Вес", Kind::Double));
    site.onec.edit(ORDER, &guid(10), |order| order.set("Вес", 2));
    site.wait_until_drained().await;
    site.db.wait_for("SELECT count(last_error) FROM handlers_1c", "2").await;
    relays.iter().for_each(|relay| relay.set_open(true));
    drop(daemon);
    site.pritok.ok(&["--once", "--loads"]).await;
    receivers.assert_equal(&site.db, &[ORDERS]).await;
}

#[tokio::test]
async fn verify_names_the_rows_that_differ_and_a_rebuild_fixes_them() {
    let Some(receivers) = Receivers::start().await else { return };
    let (site, clickhouse) = (Site::trade().await, &receivers.clickhouse.client);
    receivers.configure(&site.pritok, &[PRODUCTS]);
    (1..=3).for_each(|number| site.put_product(number, "tea"));
    site.pritok.ok(&["--once", "--only", "replication"]).await;
    site.pritok.run(&["verify", "--output", "reports"]).await.exited(3).printed("no process runs the output");
    site.once().await;

    let stored =
        clickhouse.text("SELECT name FROM system.tables WHERE database = 'dwh' AND engine != 'View'").await;
    let rows = [(1, 1), (2, 0), (9, 0)]
        .map(|(number, is_deleted)| format!("('{}', 9e18, {is_deleted})", guid(number)));
    clickhouse
        .text(&format!(
            "INSERT INTO dwh.{stored} (Ref_Key, pritok_version, pritok_deleted) VALUES {}",
            rows.join(", ")
        ))
        .await;
    let key = format!(r#"{{"Ref_Key":"{}"}}"#, guid(9));
    receivers.broker.produce(&format!("erp.{PRODUCTS}"), &key, r#"{"pritok_version":1}"#).await;
    let report = site
        .pritok
        .run(&["verify", "--output", "reports", "--json"])
        .await
        .exited(3)
        .logged("handler rebuild")
        .json();
    let findings = report["objects"][0]["findings"].as_array().unwrap().iter();
    let findings =
        Vec::from_iter(findings.map(|one| format!("{} {} {}", one["kind"], one["standing"], one["samples"])));
    let expected = [("different", 2), ("extra", 9), ("missing", 1)];
    assert_eq!(
        findings,
        expected.map(|(kind, number)| format!(r#""{kind}" "confirmed" ["Ref_Key = {}"]"#, guid(number)))
    );
    site.pritok
        .run(&["verify", "--output", "events", "Справочник.*"])
        .await
        .exited(3)
        .printed("1 extra")
        .printed(&key);

    for output in ["reports", "events"] {
        site.pritok.ok(&["handler", "rebuild", output, "--wait"]).await;
        site.pritok.ok(&["verify", "--output", output]).await.printed("equal (3 rows read)");
    }
    receivers.assert_equal(&site.db, &[PRODUCTS]).await;
    site.pritok.run(&["verify", "--output", "report"]).await.exited(2).logged("did you mean reports");
    site.pritok.run(&["verify", "--output", "reports", ORDERS]).await.exited(2).logged("sends no table");

    let daemon = site.pritok.start(&[]);
    site.pritok.ok(&["wait"]).await;
    let keep_changing = async {
        for number in 0.. {
            site.put_product(number % 7, &number.to_string());
            site.wait_until_drained().await;
        }
    };
    let verify = async {
        for output in ["reports", "events"] {
            site.pritok.ok(&["verify", "--output", output]).await;
        }
    };
    tokio::select! { () = keep_changing => {}, () = verify => {} }
    daemon.stop().await;
}

#[tokio::test]
async fn doctor_checks_each_receiver_and_no_message_has_the_password() {
    let Some(receivers) = Receivers::start().await else { return };
    let site = Site::trade().await;
    site.put_product(1, "tea");
    site.once().await;
    let settings = receivers.settings("tables = ['Catalog_*', 'Sails']\ntimeout = 2");
    site.pritok.write_config(&settings.replace(ClickHouseClient::PASSWORD, "${CH_PASSWORD}"));
    let pritok = site.pritok.with("CH_PASSWORD", ClickHouseClient::PASSWORD).with("CDC1C_LOG_LEVEL", "TRACE");
    let doctor =
        pritok.ok(&["doctor", "--only", "outputs"]).await.printed("The database dwh will be created");
    doctor.printed("Kafka answers").printed("sends 1 of").printed("Sails in `tables`");
    assert_eq!(
        receivers.clickhouse.client.text("SELECT count() FROM system.databases WHERE name = 'dwh'").await,
        "0"
    );
    assert!(!pritok.ok(&["--once"]).await.log.contains(ClickHouseClient::PASSWORD));
    pritok.ok(&["handler", "list"]).await.printed("reports").printed("up to date");

    let pritok = pritok.with("CH_PASSWORD", "wrong-password");
    receivers.broker.relay.set_open(false);
    site.put_product(2, "tea");
    for command in [&["doctor", "--only", "outputs"][..], &["--once"]] {
        let failed = pritok.run(command).await.exited(1);
        let all = failed.stdout + &failed.log;
        assert!(
            all.contains("refused the login")
                && all.contains("cannot reach Kafka")
                && !all.contains("wrong-password"),
            "{all}"
        );
    }
}

#[tokio::test]
async fn a_mistake_in_an_output_is_named() {
    let pritok = pritok_e2e::Pritok::new(&TestDatabase::create().await);
    let (clickhouse, kafka) = (
        super::clickhouse_output("127.0.0.1:1", "tables = '*'"),
        super::kafka_output("127.0.0.1:1", "tables = '*'"),
    );
    for (settings, message) in [
        (clickhouse.replace("'clickhouse'", "'click'"), "is not one of: clickhouse, kafka"),
        (clickhouse.replace("kind", "# kind"), "`kind` is missing"),
        (clickhouse.replace("http:", "tcp:"), "not an HTTP address"),
        (clickhouse.replace("tables", "table"), "did you mean `tables`?"),
        (clickhouse.replace("'*'", "[]"), "`tables` is missing"),
        (clickhouse.repeat(2), "two outputs are named reports"),
        (kafka.clone() + "database = 'x'", "unknown key"),
        (kafka.replace("'erp'", "'учёт'"), "cannot begin a topic's name"),
        (kafka.clone() + "properties = { acks = 1 }", "rows can be lost"),
        (
            kafka + "[output.properties]\nsasl.password = '${NONE}'",
            "sasl.password: the variable NONE is not set",
        ),
    ] {
        pritok.write_config(&settings);
        assert!(
            !pritok
                .run(&["handler", "list"])
                .await
                .exited(2)
                .logged(message)
                .log
                .contains(ClickHouseClient::PASSWORD)
        );
    }
}

#[tokio::test]
async fn a_mart_that_a_pattern_matches_can_be_dropped_and_a_restored_warehouse_is_sent_again() {
    let Some(receivers) = Receivers::start().await else { return };
    let site = Site::trade().await;
    receivers.configure(&site.pritok, &["*"]);
    site.pritok.write_mart("Names", &format!(r#"SELECT "Description" FROM "{PRODUCTS}""#));
    site.put_product(1, "tea");
    site.once().await;
    std::fs::remove_file(site.pritok.config_dir().join("marts/Names.sql")).unwrap();
    site.pritok.ok(&["mart", "drop", "Names"]).await;

    // As after a restore of the server's files, which keeps the OIDs.
    site.db.execute("CREATE TABLE nodes_backup AS TABLE pritok_nodes").await;
    site.put_product(2, "coffee");
    site.once().await;
    let restore = format!(
        r#"DELETE FROM pritok_nodes; INSERT INTO pritok_nodes TABLE nodes_backup; DELETE FROM "{PRODUCTS}" WHERE "Description" = 'coffee'"#
    );
    site.db.execute(&restore).await;
    site.once().await.logged("restored from a backup");
    assert_eq!(receivers.counts(PRODUCTS).await, [1; 2]);
}

#[tokio::test]
async fn a_locked_table_holds_up_no_other_and_is_reported_if_it_stays_locked() {
    let Some(receivers) = Receivers::start().await else { return };
    let site = Site::trade().await;
    receivers.configure(&site.pritok, &[PRODUCTS, ORDERS]);
    site.put_product(1, "tea");
    site.post_order(10, &[1]);
    site.once().await;
    site.post_order(11, &[1]);
    site.pritok.ok(&["--once", "--only", "replication"]).await;
    let lock = site.db.hold(&format!(r#"LOCK TABLE "{ORDERS}""#)).await;
    let daemon = site.pritok.start(&["--only", "replication,handlers"]);
    site.put_product(2, "coffee");
    site.wait_until_drained().await;
    receivers.wait_until_equal(&site.db, &[PRODUCTS]).await;
    site.db.wait_for("SELECT count(*) FROM handlers_1c WHERE last_error LIKE '%has locked it'", "2").await;
    drop(lock);
    daemon.stop().await;
    site.once().await;
    receivers.assert_equal(&site.db, &[ORDERS]).await;
}
