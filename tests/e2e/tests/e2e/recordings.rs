//! Against the replies of a real 1C.

use std::path::Path;

use onec_sim::{Options, Simulator};
use pritok_e2e::{Site, recordings};
use serde_json::Value;

async fn replaying(folder: &Path) -> Site {
    Site::around(Simulator::replay(folder, Options::default()).await.unwrap()).await
}

async fn assert_expected_tables(site: &Site, folder: &Path) {
    let expected: Value =
        serde_json::from_slice(&std::fs::read(folder.join("expected.json")).unwrap()).unwrap();
    let tables = expected.as_object().unwrap();
    let stored = "SELECT count(*) FROM pg_attribute WHERE attname = 'exchange_message_no'";
    assert_eq!(site.db.text(stored).await, tables.len().to_string());

    for (name, table) in tables {
        let attributes = format!("FROM pg_attribute WHERE attrelid = '\"{name}\"'::regclass");
        let types =
            site.db.rows(&format!("SELECT attname, format_type(atttypid, atttypmod) {attributes}")).await;
        let columns = table["columns"].as_object().unwrap();
        for (column, ty) in columns {
            assert!(
                types.contains(&format!("{column}|{}", ty.as_str().unwrap())),
                "{name}.{column} should be {ty}"
            );
        }
        let in_key = "attnum IN (SELECT unnest(conkey) FROM pg_constraint WHERE conrelid = attrelid AND contype = 'p')";
        let key = site.db.rows(&format!("SELECT attname {attributes} AND {in_key} ORDER BY attname")).await;
        assert_eq!(Value::from(key), table["key"], "{name}");

        // Numbers as strings, as in the file.
        let cell = "CASE jsonb_typeof(value) WHEN 'number' THEN to_jsonb(value::text) ELSE value END";
        let rows = format!(
            "SELECT (SELECT jsonb_object_agg(key, {cell}) FROM jsonb_each(to_jsonb(t))) FROM \"{name}\" t"
        );
        let found: Vec<Value> =
            site.db.rows(&rows).await.iter().map(|row| serde_json::from_str(row).unwrap()).collect();
        let keyed_by_line = table["key"].as_array().unwrap().contains(&"LineNumber".into());
        let is_needless_placeholder = |row: &Value| !keyed_by_line && row["Period"] == "0001-01-01T00:00:00";
        let rows: Vec<_> =
            table["rows"].as_array().unwrap().iter().filter(|row| !is_needless_placeholder(row)).collect();
        assert_eq!(found.len(), rows.len(), "{name}");
        for row in rows {
            let same_key = |other: &&Value| {
                table["key"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .flat_map(Value::as_str)
                    .all(|key| other[key] == row[key])
            };
            let stored = found.iter().find(same_key).unwrap_or_else(|| panic!("{name} lacks {row}"));
            for (column, value) in row.as_object().unwrap() {
                if column != "exchange_message_no" || row["is_deleted_or_empty"] == false {
                    assert_eq!(&stored[column], value, "{name}.{column} in {row}");
                }
            }
        }
    }
}

#[tokio::test]
async fn the_packages_give_the_expected_tables_and_no_second_delivery_rewrites_a_row() {
    let Some(folder) = recordings() else { return };
    let site = replaying(&folder).await;
    for number in 1..=4 {
        site.pritok.ok(&["--once", "--no-ack"]).await;
        let first = site.row_versions().await;
        site.once().await.logged(&format!("stored package {number}"));
        assert_eq!(site.row_versions().await, first, "package {number}");
        assert_eq!(site.onec.node().counters().received, number);
    }
    assert_expected_tables(&site, &folder).await;
    assert_eq!(site.db.text("SELECT count(*) FROM pritok_quarantine").await, "0");
}

#[tokio::test]
async fn a_replay_of_all_packages_moves_only_the_order_that_it_posts_and_unposts_again() {
    let Some(folder) = recordings() else { return };
    let site = replaying(&folder).await;
    let replay = async || {
        let daemon = site.replicate();
        pritok_e2e::until("package 4 to be acknowledged", || site.onec.node().counters().received == 4).await;
        daemon.stop().await;
    };
    replay().await;
    let first = site.db.text("SELECT clock_timestamp()").await;
    site.onec.node().set_counters(0, 0);
    replay().await;

    assert_expected_tables(&site, &folder).await;
    let mut moved = Vec::new();
    for table in site
        .db
        .rows("SELECT attrelid::regclass FROM pg_attribute WHERE attname = 'exchange_message_no'")
        .await
    {
        let owner = "coalesce(to_jsonb(t) ->> 'Ref_Key', to_jsonb(t) ->> 'Recorder')";
        moved.extend(
            site.db.rows(&format!("SELECT {owner} FROM {table} t WHERE merged_on > '{first}'")).await,
        );
    }
    moved.dedup();
    let unposted = r#"SELECT "Ref_Key" FROM "Document_ZakazKlienta" WHERE NOT "Posted""#;
    assert_eq!(moved, site.db.rows(unposted).await);
}

#[tokio::test]
async fn a_plugin_dropped_into_a_running_daemon_builds_its_mart_and_follows_the_unposted_order() {
    let Some(folder) = recordings() else { return };
    let site = replaying(&folder).await;
    site.onec.release_packages(3);
    let daemon = site.pritok.start(&["--only", "replication,handlers"]);
    pritok_e2e::until("package 3 to be acknowledged", || site.onec.node().counters().received == 3).await;
    site.pritok.drop_plugin(&pritok_e2e::built_plugin("zakazy_klientov"));

    let from_scratch = r#"SELECT "Recorder", "LineNumber", coalesce(p."Artikul", p."Code"),
                                 CASE WHEN r.is_deleted_or_empty THEN 0 WHEN "RecordType" = 'Expense' THEN -"Zakazano" ELSE "Zakazano" END
                          FROM "AccumulationRegister_ZakazyKlientov" r LEFT JOIN "Catalog_Nomenklatura" p ON "Ref_Key" = "Nomenklatura_Key"
                          ORDER BY 1, 2"#;
    let mart =
        r#"SELECT "Recorder", "LineNumber", "Artikul", "Zakazano" FROM "ZakazyKlientov" ORDER BY 1, 2"#;
    let posted = site.db.text(from_scratch).await;
    assert_eq!(posted.lines().count(), 26);
    site.db.wait_for(mart, &posted).await;

    site.onec.release_packages(4);
    let unposted = r#"SELECT bool_and("Zakazano" = 0) FROM "ZakazyKlientov" JOIN "Document_ZakazKlienta" ON "Ref_Key" = "Recorder" WHERE NOT "Posted""#;
    site.db.wait_for(unposted, "t").await;
    assert_eq!(site.db.text(mart).await, site.db.text(from_scratch).await);
    assert_ne!(site.db.text(mart).await, posted);
    daemon.stop().await;
}
