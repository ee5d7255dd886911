//! When a handler is called, and what it is told.

use super::Depot;
use super::books::STAMP;
use super::probe::{CALLS, GATE, RECORDS, SHUT_GATE, probe};

/// Adds each row of its window to `seen`, so that a repeated or missed row shows.
const APPENDS: &str = "
    setup = [{ sql = 'CREATE TABLE IF NOT EXISTS seen (id int)' }]
    handle = [{ sql = 'INSERT INTO seen SELECT id FROM source WHERE merged_on > :since AND merged_on <= :boundary' }, MORE]";
const SEEN: &str = "SELECT string_agg(id::text, ' ' ORDER BY id) FROM seen";

fn appends(more: &str) -> String {
    probe("A", "", &APPENDS.replace("MORE", more))
}

#[tokio::test]
async fn the_first_run_is_a_rebuild_and_each_window_starts_where_the_last_ended() {
    let depot = Depot::probing(&probe("A", "target_schema = 'marts'", RECORDS)).await;
    let pritok = depot.pritok.with("CDC1C_DB_TEMP_SCHEMA", "scratch");
    let daemon = pritok.start(&["--only", "handlers"]);
    depot.wait_for_calls("A", "setup handle").await;
    depot.put(1, "a").await;
    depot.wait_for_calls("A", "setup handle handle").await;
    daemon.stop().await;
    pritok.ok(&["--once", "--only", "handlers"]).await;

    let calls = "SELECT sources, full_rebuild, coalesce(last_run_at = lag(boundary) OVER (ORDER BY n), since = '-infinity'),
                        objects, schemas FROM calls WHERE entry = 'handle' ORDER BY n";
    let expected = ["{startup,full_rebuild}|t", "{db_signal}|f", "{startup}|f"];
    assert_eq!(
        depot.db.rows(calls).await,
        expected.map(|call| format!("{call}|t|{{source}}|{{public,marts,scratch}}"))
    );
    let state =
        "last_run_at = (SELECT max(boundary) FROM calls), update_is_required, last_full_rebuild_minutes >= 0";
    depot.wait_for_state("A", state, "t|f|t").await;
}

#[tokio::test]
async fn a_full_load_calls_only_the_handlers_that_want_it() {
    let config = probe("Loads", "", RECORDS) + &probe("Live", "", &format!("{RECORDS}\nskip_loads = true"));
    let depot = Depot::probing(&config).await;
    depot.once().await;
    depot.db.execute("SELECT pritok_signal('{source}', true, false)").await;
    let flags =
        depot.db.text("SELECT name, on_full_load, update_is_required FROM handlers_1c ORDER BY name").await;
    assert_eq!(flags, "Live|f|f\nLoads|t|t");
}

#[tokio::test]
async fn increments_keep_their_least_interval() {
    let depot = Depot::probing(&probe("A", "min_interval = 2", RECORDS)).await;
    let _daemon = depot.start();
    depot.wait_for_calls("A", "setup handle").await;
    depot.put(1, "a").await;
    depot.wait_for_calls("A", "setup handle handle").await;
    let gap = "SELECT max(boundary) - min(boundary) > '1.5 s' FROM calls WHERE entry = 'handle'";
    assert_eq!(depot.db.text(gap).await, "t");
}

#[tokio::test]
async fn a_disabled_handler_is_not_called_and_skips_no_row() {
    let depot = Depot::probing(&appends("")).await;
    depot.put(1, "a").await;
    depot.once().await;
    depot.pritok.ok(&["handler", "disable", "A"]).await;
    depot.put(2, "b").await;
    depot.once().await;
    assert_eq!(depot.db.text(SEEN).await, "1");
    depot.pritok.run(&["handler", "run", "A"]).await.exited(1).logged("A is disabled");

    let _daemon = depot.start();
    depot.db.execute("UPDATE handlers_1c SET enabled = true").await;
    depot.db.wait_for(SEEN, "1 2").await;
}

#[tokio::test]
async fn a_failed_run_moves_nothing_and_is_retried_without_a_new_change() {
    let depot = Depot::probing(&appends("{ sql = 'TABLE needed' }")).await;
    depot.db.execute("CREATE TABLE needed ()").await;
    let daemon = depot.start();
    depot.put(1, "a").await;
    depot.db.wait_for(SEEN, "1").await;
    depot.wait_for_state("A", "update_is_required", "f").await;
    let before = depot.db.text("SELECT last_run_at FROM handlers_1c").await;

    depot.db.execute("DROP TABLE needed").await;
    depot.put(2, "b").await;
    depot.wait_for_error("A", "relation \"needed\" does not exist (SQLSTATE 42P01)").await;
    daemon.wait_for_log("Trying again in 2.0s").await;
    assert_eq!(depot.db.text(SEEN).await, "1");
    depot.wait_for_state("A", "last_run_at, update_is_required", &format!("{before}|t")).await;

    depot.db.execute("CREATE TABLE needed ()").await;
    depot.db.wait_for(SEEN, "1 2").await;
    depot.wait_for_state("A", "last_error", "NULL").await;
}

#[tokio::test]
async fn effects_happen_once_though_the_process_dies_between_them_and_its_state() {
    let depot = Depot::probing(&appends(GATE)).await;
    depot.once().await;
    depot.put(1, "a").await;
    let gate = depot.db.hold(SHUT_GATE).await;
    let daemon = depot.start();
    depot.db.wait_for_blocked(1).await;
    // The plugin's work is done, and the run now waits to record its state.
    let state = depot.db.hold("SELECT FROM handlers_1c FOR UPDATE").await;
    drop(gate);
    depot.db.wait_for("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'transactionid'", "1").await;
    daemon.signal("KILL");
    daemon.finish().await;
    drop(state);

    let _daemon = depot.start();
    depot.wait_for_state("A", "update_is_required", "f").await;
    assert_eq!(depot.db.text(SEEN).await, "1");
}

#[tokio::test]
async fn a_signal_or_an_order_by_hand_during_a_run_is_not_lost() {
    let depot = Depot::probing(&probe("A", "", &format!("handle = ['record', {GATE}]"))).await;
    let _daemon = depot.start();
    let mut expected = "handle".to_owned();
    for order in [
        "SELECT pritok_signal('{source}', false, false)",
        "UPDATE handlers_1c SET update_is_required = true",
        "UPDATE handlers_1c SET full_rebuild_is_required = true",
    ] {
        depot.wait_for_calls("A", &expected).await;
        let gate = depot.db.hold(SHUT_GATE).await;
        depot.db.execute(order).await;
        depot.db.wait_for_blocked(1).await;
        depot.db.execute(order).await;
        drop(gate);
        expected += " handle handle";
    }
    depot.wait_for_calls("A", &expected).await;
}

#[tokio::test]
async fn a_row_of_a_slow_writer_is_not_passed_by_the_window() {
    let depot = Depot::probing(&appends("")).await;
    let _daemon = depot.start();
    depot.wait_for_state("A", "last_run_at IS NULL", "f").await;
    let mut slow = depot.db.hold("SELECT pg_advisory_xact_lock(77)").await;
    let register =
        "INSERT INTO writes_in_process_1c VALUES ('slow', 'test', 'source', pritok_tick(), now(), 77)";
    depot.db.execute(register).await;
    sqlx::raw_sql("INSERT INTO source VALUES (1, 'slow', false, clock_timestamp())")
        .execute(&mut slow)
        .await
        .unwrap();

    depot.put(2, "quick").await;
    let held_back =
        "last_run_at + '1 us' = (SELECT started_at FROM writes_in_process_1c), update_is_required";
    depot.wait_for_state("A", held_back, "t|t").await;
    // With no signal: a writer that changed nothing gives none, and the quick row still waits.
    sqlx::raw_sql("COMMIT").execute(&mut slow).await.unwrap();
    depot.db.wait_for(SEEN, "1 2").await;
}

#[tokio::test]
async fn a_frozen_runner_is_replaced_and_cannot_commit_when_it_wakes() {
    let depot = Depot::probing(&appends(GATE)).await;
    depot.once().await;
    depot.put(1, "a").await;
    let pritok = depot.pritok.with("PRITOK_LEASE_TIME", 2);
    let gate = depot.db.hold(SHUT_GATE).await;
    let first = pritok.start(&["--only", "handlers"]);
    depot.db.wait_for_blocked(1).await;
    let second = pritok.start(&["--only", "handlers"]);
    second.wait_for_log("standing by").await;

    first.signal("STOP");
    drop(gate);
    depot.db.wait_for(SEEN, "1").await;
    first.signal("CONT");
    first.wait_for_log("standing by").await;
    depot.put(2, "b").await;
    depot.db.wait_for(SEEN, "1 2").await;
}

#[tokio::test]
async fn a_run_whose_token_was_replaced_commits_nothing() {
    let depot = Depot::probing(&appends(GATE)).await;
    depot.once().await;
    depot.put(1, "a").await;
    let gate = depot.db.hold(SHUT_GATE).await;
    let run = depot.pritok.start(&["--once", "--only", "handlers"]);
    depot.db.wait_for_blocked(1).await;
    depot.db.execute("UPDATE handlers_1c SET run_token_hash = 'another'").await;
    drop(gate);
    run.finish().await.exited(1).logged("no longer holds the handler A");
    assert_eq!(depot.db.text(SEEN).await, "NULL");
}

#[tokio::test]
async fn a_signal_notifies_the_channel_that_the_daemon_listens_on() {
    let depot = Depot::probing(&probe("A", "", RECORDS)).await;
    let _daemon = depot.start();
    depot.wait_for_calls("A", "setup handle").await;
    let listening = "SELECT query FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'pritok signals'";
    depot.db.wait_for(listening, "LISTEN \"pritok_handlers\"").await;
    let mut listener = sqlx::postgres::PgListener::connect(&depot.db.url).await.unwrap();
    listener.listen("pritok_handlers").await.unwrap();
    depot.put(1, "a").await;
    assert_eq!(listener.recv().await.unwrap().payload(), "public");
}

#[tokio::test]
async fn handlers_carry_on_after_the_database_comes_back() {
    let depot = Depot::probing(&appends("")).await;
    let relay = pritok_e2e::Relay::to(&depot.db).await;
    let daemon = depot.pritok.with("CDC1C_DB_URL", &relay.url).start(&["--only", "handlers"]);
    depot.put(1, "a").await;
    depot.db.wait_for(SEEN, "1").await;
    relay.set_open(false);
    depot.put(2, "b").await;
    daemon.wait_for_log("Trying again").await;
    relay.set_open(true);
    depot.db.wait_for(SEEN, "1 2").await;
}

#[tokio::test]
async fn one_file_runs_as_instances_in_different_warehouses() {
    let depot = Depot::probing(&(probe("A", "", RECORDS) + &probe("B", "schema = 'other'", RECORDS))).await;
    let _daemon = depot.start();
    depot.db.wait_for("SELECT name, waiting_for FROM other.handlers_1c", "B|{source}").await;
    let listed = depot.pritok.ok(&["handler", "list", "--json"]).await.json();
    assert_eq!([&listed[1]["schema"], &listed[1]["status"]], ["other", "waiting for source"]);

    let row = format!("CREATE TABLE other.source AS SELECT 1 AS id, {STAMP} AS merged_on");
    depot.db.execute(&format!("{}; {row}", CALLS.replace("TABLE calls", "TABLE other.calls"))).await;
    depot
        .db
        .wait_for("SELECT name, schemas FROM other.calls WHERE entry = 'handle'", "B|{other,other,other}")
        .await;
    depot.wait_for_calls("A", "setup handle").await;
}

#[tokio::test]
async fn the_handler_commands_run_wake_and_rebuild() {
    let depot = Depot::probing(&probe("Sales", "", RECORDS)).await;
    assert_eq!(depot.pritok.ok(&["handler", "run", "Sales"]).await.stdout, "Sales: up to date\n");
    depot.pritok.run(&["handler", "rebuild", "Sale"]).await.exited(2).logged("did you mean Sales?");
    depot.pritok.ok(&["handler", "rebuild", "Sales"]).await;
    let listed = depot.pritok.ok(&["handler", "list"]).await.stdout;
    assert!(listed.contains("Sales  public  no       rebuild due"), "{listed}");

    let _daemon = depot.start();
    depot.wait_for_calls("Sales", "setup handle setup handle").await;
    assert!(depot.pritok.ok(&["handler", "run", "Sales"]).await.stdout.contains("was woken"));
    depot.wait_for_calls("Sales", "setup handle setup handle handle").await;
}

#[tokio::test]
async fn a_last_run_set_back_to_minus_infinity_gives_a_window_over_everything() {
    let depot = Depot::probing(&probe("A", "", &format!("declines = true\n{RECORDS}"))).await;
    depot.once().await;
    depot.db.execute("TRUNCATE calls; UPDATE handlers_1c SET last_run_at = '-infinity'").await;
    depot.once().await;
    assert_eq!(depot.db.text("SELECT since < '0002-01-01' FROM calls WHERE entry = 'handle'").await, "t");
    depot.wait_for_state("A", "isfinite(last_run_at)", "t").await;
}
