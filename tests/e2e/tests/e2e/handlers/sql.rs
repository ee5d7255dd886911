//! Values and statements across the boundary, in each language's layer.

use super::probe::probe;
use super::{Depot, has_plugin};

const SAMPLES: &str = r#"
    CREATE TYPE mood AS ENUM ('fine');
    CREATE TABLE samples (a boolean, b bigint, c float8, d numeric, e text, f bytea, g uuid, h date, i time,
                          j timestamp, k timestamptz, l jsonb, m text[], n numeric[], o interval, p mood, q int[]);
    CREATE TABLE echo (LIKE samples);
    INSERT INTO samples VALUES
        (true, -9223372036854775808, 0.1, 123456789012345678901234567890.12345670, 'it''s \ :since; {schema} -- Ж',
         '\x00ff', '0a1b2c3d-0000-4000-8000-00000000abcd', '0001-01-01', '09:30:00.5', '2026-01-31 09:30:00.000001',
         '2026-01-31 09:30:00.123456+03', '{"a": [1, "b"]}', '{a,NULL,"NULL","b,\"\\",""}', '{1.50,NULL}',
         '1 day 2 hours', 'fine', '{{1,2},{3,4}}'),
        (false, -5, '-Infinity', 'NaN', '', '', NULL, 'infinity', '24:00', '0044-03-15 BC', '-infinity', '{}',
         '{}', '{}', NULL, NULL, '{-1,2}');
    INSERT INTO samples DEFAULT VALUES"#;

async fn assert_echoed(depot: &Depot) {
    let rows = |table| format!("SELECT t::text FROM {table} t ORDER BY 1");
    assert_eq!(depot.db.rows(&rows("echo")).await, depot.db.rows(&rows("samples")).await);
}

#[tokio::test]
async fn every_kind_of_value_makes_the_round_trip() {
    let depot = Depot::probing(&probe("A", "", "handle = [{ echo = 'TABLE samples' }]")).await;
    depot.db.execute(SAMPLES).await;
    depot.once().await;
    assert_echoed(&depot).await;
}

async fn check_layer(plugin: &str, printed: &[&str]) {
    let depot = Depot::new().await;
    depot.add(plugin);
    depot.db.execute(SAMPLES).await;
    printed.iter().fold(depot.once().await, |run, text| run.logged(text)).logged("the column a comes twice");
    assert_echoed(&depot).await;
    // More cursors than may be open at once were left early, and each was closed.
    assert_eq!(depot.db.text("SELECT count(*) FROM marks").await, "20");
    depot.once_failing().await;
    super::wait_for_error(&depot.db, "Values", "SqlError: division by zero (SQLSTATE 22012)").await;
}

#[tokio::test]
async fn python_gets_its_own_types_and_exceptions() {
    if has_plugin("values_py") {
        let kinds = "bool int float Decimal str bytes UUID date time datetime datetime dict list list Other Other Other";
        check_layer("values_py", &[kinds]).await;
    }
}

#[tokio::test]
async fn javascript_gets_its_own_types_and_exceptions() {
    if has_plugin("values_js") {
        let kinds = "Boolean BigInt Number String String Uint8Array String String String String String Object Array Array";
        check_layer("values_js", &[kinds, "there is no `scop`"]).await;
    }
}

#[tokio::test]
async fn results_have_columns_cursors_have_batches_and_errors_have_their_state() {
    let actions = "handle = [
        { show = 'SELECT id, value, 1.5 AS n FROM source' },
        { show = 'SHOW random_page_cost' },
        { batches = 'SELECT generate_series(1, 20000)' },
        { sql = 'SAVEPOINT s' }, { try = 'INSERT INTO source (id) VALUES (1), (1)' }, { sql = 'ROLLBACK TO s' },
        { sql = 'INSERT INTO source (id) VALUES (2)' }]";
    let depot = Depot::probing(&probe("A", "result_mib = 1", actions)).await;
    let run = depot.once().await.logged("handler{name=A}: id integer, value text, n numeric = []");
    run.logged(r#"random_page_cost text = [["1.1"]]"#)
        .logged("batches [4000, 4000, 4000, 4000, 4000]")
        .logged(r#"caught Some("23505")"#);
    assert_eq!(depot.db.text("SELECT id FROM source").await, "2");
}

#[tokio::test]
async fn an_ignored_error_fails_the_run_and_is_named() {
    let depot = Depot::probing(&probe("A", "", "handle = [{ try = 'SELECT 1 / 0' }]")).await;
    depot.once_failing().await;
    depot.wait_for_error("A", "ignored an error that aborted its transaction: division by zero").await;
}
