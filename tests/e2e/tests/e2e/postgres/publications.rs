//! `CREATE PUBLICATION … FOR ALL TABLES`, and the migration that came with it.

use std::process::Command;

use onec_sim::presets::{ORDER, PRODUCTS};
use pritok_e2e::{Pritok, Site, TestDatabase, built_plugin, postgres_program, shared};

use crate::handlers::probe::probe;
use crate::handlers::{Depot, cached};

const PUBLISH: &str = "CREATE PUBLICATION everything FOR ALL TABLES";

/// PostgreSQL checks the replica identity even where no row is touched.
async fn assert_none_is_blocked(db: &TestDatabase, tables: &str) {
    let tables = db
        .rows(&format!("SELECT format('%I.%I', schemaname, tablename) FROM pg_tables WHERE {tables}"))
        .await;
    assert!(tables.len() > 15, "{tables:?}");
    for table in tables {
        db.execute(&format!("DELETE FROM {table} WHERE false")).await;
    }
}

#[tokio::test]
async fn a_publication_of_all_tables_stops_no_package_load_or_mart() {
    let site = cached(Site::trade().await);
    site.db.execute(PUBLISH).await;
    for plugin in ["zakazy_klientov", "zakazy_klientov_grouped"] {
        site.pritok.drop_plugin(&built_plugin(plugin));
    }
    site.put_product(1, "Чайник");
    site.post_order(7, &[1, 2]);
    site.once().await;
    site.post_order(7, &[5]);
    site.once().await;
    site.pritok.ok(&["full-load", ORDER, "--mark-missing"]).await;
    site.assert_mirrored().await;
    assert_eq!(site.db.text(r#"SELECT sum("Zakazano") FROM "ZakazyKlientovGrouped""#).await, "5");
    assert_none_is_blocked(&site.db, "schemaname = 'public'").await;
    site.pritok.ok(&["doctor", "--only", "database"]).await;
}

#[tokio::test]
async fn a_mart_with_no_primary_key_goes_on_when_a_publication_comes() {
    let copy = "writes = ['copy']
        setup = [{ sql = 'CREATE TABLE IF NOT EXISTS copy (id int, value text)' }]
        handle = [{ merge = { table = 'copy', key = ['id'], query = 'SELECT id, value FROM source', scope = 'true' } }]";
    let depot = Depot::probing(&probe("A", "", copy)).await;
    depot.put(1, "old").await;
    depot.once().await;
    depot.db.execute(PUBLISH).await;
    depot.put(1, "new").await;
    depot.once().await;
    assert_eq!(depot.db.text("SELECT value FROM copy").await, "new");

    depot.db.execute("ALTER TABLE copy REPLICA IDENTITY NOTHING").await;
    depot.pritok.run(&["doctor", "--only", "database"]).await.exited(1).printed("deletes in public.copy");
}

#[tokio::test]
async fn doctor_names_a_blocked_table_of_the_warehouse_and_its_remedy_works() {
    let site = Site::trade().await;
    site.put_product(1, "Чайник");
    site.once().await;
    site.db
        .execute(
            r#"CREATE TABLE users_own AS TABLE "Catalog_Nomenklatura";
               ALTER TABLE "Catalog_Nomenklatura" REPLICA IDENTITY NOTHING;
               ALTER TABLE pritok_activity REPLICA IDENTITY DEFAULT;
               CREATE PUBLICATION inserts FOR ALL TABLES WITH (publish = 'insert')"#,
        )
        .await;
    let doctor = ["doctor", "--only", "database", "--json"];
    site.pritok.ok(&doctor).await;
    site.db.execute(PUBLISH).await;
    site.put_product(1, "Самовар");
    site.once_failing().await.logged("Hint: To enable");

    let report = site.pritok.run(&doctor).await.exited(1).printed("the publication everything blocks").json();
    let failed = report.as_array().unwrap().iter().filter(|check| check["outcome"] == "failed");
    let remedies: Vec<_> = failed.map(|check| check["remedy"].as_str().unwrap()).collect();
    assert_eq!(remedies.len(), 2, "{remedies:?}");
    site.db.execute(&remedies.concat()).await;
    site.pritok.ok(&doctor).await;
    site.pritok.ok(&["full-load", PRODUCTS]).await;
    site.once().await;
    site.assert_mirrored().await;
}

#[tokio::test]
async fn the_released_warehouse_migrates_with_its_data_whole_with_or_without_a_publication() {
    let Some(released) = shared("released/4485f0d") else { return };
    for before in ["SELECT", PUBLISH] {
        let db = TestDatabase::create().await;
        let pritok = Pritok::new(&db).with("CDC1C_DB_SCHEMA", "s");
        let mut psql = Command::new(postgres_program("psql"));
        psql.args(["-Xq", "-v", "ON_ERROR_STOP=1", &db.url, "-f"]).arg(released.join("warehouse.sql"));
        pritok.spawn(&mut psql).finish().await.exited(0);
        db.execute(before).await;
        let queries = "SELECT format('SELECT ROW(%s)::text FROM s.%I ORDER BY 1', string_agg(quote_ident(attname), ', ' ORDER BY attnum), relname)
                       FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0
                       WHERE relnamespace = 's'::regnamespace AND relkind = 'r' AND relname <> 'pritok_migrations' GROUP BY relname";
        let mut expected = Vec::new();
        for query in db.rows(queries).await {
            expected.push((db.rows(&query).await, query));
        }
        assert!(expected.iter().map(|(rows, _)| rows.len()).sum::<usize>() > 500);

        pritok.ok(&["doctor", "--only", "database"]).await.printed("has format version 1");
        pritok.run(&["status", "--check"]).await.exited(1).printed("has an older format");
        pritok.run(&["handler", "list"]).await.exited(1).logged("run `pritok migrate`");
        pritok.ok(&["migrate"]).await.printed("Migrate the service tables to format version 2");
        assert_eq!(db.rows("SELECT version FROM s.pritok_migrations ORDER BY 1").await, ["1", "2", "3"]);
        for (rows, query) in expected {
            // The migration adds the health of the handlers to that of the other jobs.
            let query = query.replace("s.pritok_jobs ", "s.pritok_jobs WHERE kind <> 'handler' ");
            assert_eq!(db.rows(&query).await, rows, "{query}");
        }
        assert_none_is_blocked(&db, "schemaname = 's' AND tablename ~ '^[a-z]'").await;
        pritok.ok(&["migrate"]).await.printed("is up to date");
        pritok.ok(&["handler", "list"]).await.printed("ZakazyKlientov");
    }
}
