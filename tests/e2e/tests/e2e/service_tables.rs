use pritok_e2e::{Pritok, TestDatabase};

#[tokio::test]
async fn a_warehouse_of_a_newer_format_is_refused() {
    let db = TestDatabase::create().await;
    let pritok = Pritok::new(&db);
    pritok.ok(&["--once", "--only", "handlers"]).await;
    db.execute("INSERT INTO pritok_migrations (version) VALUES (9000)").await;
    pritok
        .run(&["--only", "handlers"])
        .await
        .exited(1)
        .logged("format version 9000")
        .logged("upgrade Pritok");
}
