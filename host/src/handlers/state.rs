//! A handler's row in `handlers_1c`, as its runner reads and writes it.

use serde_json::json;
use sqlx::types::Json;
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use uuid::Uuid;

use super::checkpoint::Window;
use super::graph::{self, HandlerNode};
use super::planner::{HandlerState, Step};
use super::progress::CallOutcome;
use super::{BoundHandler, failure};
use crate::error::Result;
use crate::postgres::{Database, Lock, locks};

/// Creates the row if it is missing. Returns a new token, which every run needs in order to commit.
pub async fn claim(conn: &mut PgConnection, name: &str) -> Result<Uuid> {
    let token = Uuid::new_v4();
    sqlx::query(
        "INSERT INTO handlers_1c (name, run_token_hash) VALUES ($1, sha256(uuid_send($2)))
         ON CONFLICT (name) DO UPDATE SET run_token_hash = excluded.run_token_hash",
    )
    .bind(name)
    .bind(token)
    .execute(conn)
    .await?;
    Ok(token)
}

/// Records what the handler reads and writes.
pub async fn subscribe(conn: &mut PgConnection, handler: &BoundHandler) -> Result<()> {
    let BoundHandler { db, name, instance, on, writes, .. } = handler;
    let mut tx = conn.begin().await?;
    locks::take(db, &mut tx, &[Lock::Subscriptions]).await?;
    check_subscription(&mut tx, handler).await?;

    // A new revision needs a rebuild. New code or settings restart a rebuild that is in progress.
    let revision = handler.revision();
    let request_rebuild = sqlx::query(
        "UPDATE handlers_1c SET full_rebuild_is_required = true
         WHERE name = $1 AND (revision <> $2
             OR fingerprint <> $3 AND coalesce(rebuild_cursor, checkpoint ->> 'rebuild_requests') IS NOT NULL)",
    );
    request_rebuild.bind(name).bind(&revision).bind(&instance.fingerprint).execute(&mut *tx).await?;
    sqlx::query(
        "UPDATE handlers_1c SET update_on = $2, writes_to = $3, on_full_load = $4, plugin_version = $5,
                                revision = $6, fingerprint = $7, output_tables = $8, waiting_for = '{}',
                                update_is_required = update_is_required OR $8 IS NOT NULL
         WHERE name = $1",
    )
    .bind(name)
    .bind(on)
    .bind(writes)
    .bind(instance.description.on_full_load)
    .bind(instance.description.version.replace('\0', ""))
    .bind(&revision)
    .bind(&instance.fingerprint)
    .bind(&instance.description.output_tables)
    .execute(&mut *tx)
    .await?;
    Ok(tx.commit().await?)
}

/// Refuses tables that it may not read or write, and a cycle of handlers.
pub async fn check_subscription(conn: &mut PgConnection, handler: &BoundHandler) -> Result<()> {
    let BoundHandler { name, on, writes, .. } = handler;
    handler.check_tables(conn).await?;
    let others = sqlx::query_as(
        "SELECT name, array_remove(coalesce(update_on, '{}'), NULL), writes_to FROM handlers_1c WHERE name <> $1",
    );
    let others = others.bind(name).fetch_all(&mut *conn).await?;
    let others: Vec<_> =
        others.into_iter().map(|(name, reads, writes)| HandlerNode { name, reads, writes }).collect();
    let own = HandlerNode { name: name.clone(), reads: on.clone(), writes: writes.clone() };
    if let Some(path) = graph::cycle(&own, &others) {
        return Err(failure(format!(
            "these handlers read each other's tables in a cycle, {}: {}. If one of \
             them is no longer installed, run `pritok handler remove` for it",
            path.join(" -> "),
            if handler.instance.description.is_mart { "change a query" } else { "remove a table from `on`" }
        )));
    }
    refuse_second_writer(conn, handler).await
}

/// Two handlers that write one table would each remove the rows of the other. One that already did so may go on.
async fn refuse_second_writer(tx: &mut PgConnection, handler: &BoundHandler) -> Result<()> {
    let other = sqlx::query_as(
        "SELECT name, mart FROM handlers_1c, unnest(writes_to) AS mart
         WHERE name <> $1 AND mart = ANY($2) AND NOT $3
           AND NOT EXISTS (SELECT FROM handlers_1c WHERE name = $1 AND mart = ANY(writes_to))
         ORDER BY 1, 2",
    );
    let other = other.bind(&handler.name).bind(&handler.writes).bind(handler.instance.options.shares_tables);
    let Some((other, mart)): Option<(String, String)> = other.fetch_optional(tx).await? else {
        return Ok(());
    };
    Err(failure(format!(
        "the handler {other} writes {mart} too, and each would overwrite the rows of the other. Use another table \
         or `target_schema`. If {other} is no longer installed, run `pritok handler remove {other}`. If each writes \
         only its own rows, set `shares_tables = true`"
    )))
}

pub async fn marts_among(conn: &mut PgConnection, tables: &[String]) -> Result<Vec<String>> {
    let marts = "SELECT unnest($1::text[]) INTERSECT SELECT unnest(writes_to) FROM handlers_1c";
    Ok(sqlx::query_scalar(marts).bind(tables).fetch_all(conn).await?)
}

pub async fn subscribed_among(db: &Database, tables: &[String]) -> Result<Vec<String>> {
    let subscribed = "SELECT unnest($1::text[]) INTERSECT SELECT unnest(update_on) FROM handlers_1c";
    Ok(sqlx::query_scalar(subscribed).bind(tables).fetch_all(db.pool()).await?)
}

pub async fn read(conn: &mut PgConnection, name: &str) -> Result<HandlerState> {
    let state = sqlx::query_scalar(
        "SELECT to_jsonb(state) FROM (
             SELECT enabled, update_is_required, full_rebuild_is_required, rebuild_cursor, rebuild_answers,
                    rebuild_started_at, rebuild_orders, signal_count, shape_count, checkpoint,
                    (call_at <= now()) IS TRUE AS is_timer_due, pritok_window_start(timetable_done_at) AS timetable_done_at,
                    EXISTS (SELECT FROM pritok_damage WHERE source = 'handler' AND owner = $1) AS has_damaged_table,
                    pritok_window_start(last_run_at) AS last_run_at, now() AS read_at
             FROM handlers_1c WHERE name = $1 AND run_token_hash IS NOT NULL) state",
    );
    let state: Option<Json<HandlerState>> = state.bind(name).fetch_optional(conn).await?;
    state
        .map(|state| state.0)
        .ok_or_else(|| failure("the handler's row in handlers_1c was deleted, so it starts as a new handler"))
}

pub async fn set_error(conn: &mut PgConnection, name: &str, error: &str) -> Result<()> {
    let update = sqlx::query(
        "UPDATE handlers_1c SET last_error = $2, failure_count = failure_count + 1 WHERE name = $1",
    );
    update.bind(name).bind(error.replace('\0', "")).execute(conn).await?;
    Ok(())
}

pub async fn set_waiting(conn: &mut PgConnection, name: &str, tables: &[String]) -> Result<()> {
    let update = sqlx::query("UPDATE handlers_1c SET waiting_for = $2 WHERE name = $1");
    update.bind(name).bind(tables).execute(conn).await?;
    Ok(())
}

/// A step that is about to commit.
pub struct RunResult<'a> {
    pub handler: &'a BoundHandler,
    pub token: Uuid,
    pub step: &'a Step,
    /// The state that it was planned from.
    pub state: &'a HandlerState,
    pub window: &'a Window,
    /// Another kind of step is still failing.
    pub keep_error: bool,
}

impl RunResult<'_> {
    /// The last statement of the step's transaction.
    pub async fn record(
        &self,
        tx: &mut PgConnection,
        changed: &[String],
        outcome: &CallOutcome,
    ) -> sqlx::Result<()> {
        let Self { handler: BoundHandler { db, name, .. }, step, state, window, .. } = *self;
        let rebuild_start = match step {
            Step::RebuildBlock(Some(_)) => state.rebuild_started_at.or(Some(window.boundary)),
            _ => step.rebuilds().then_some(window.boundary),
        };
        let checkpoint = outcome.checkpoint.clone().map(|read| Window { read, ..window.clone() });
        let is_finished = outcome.is_finished();
        // With the old boundary, held back, the handler stays due.
        let boundary = match outcome.unfinished {
            Some(_) => state.last_run_at,
            None => (is_finished && step.closes_window(state)).then_some(window.boundary),
        };
        let handles_rebuild_request = is_finished && (step.rebuilds() || *step == Step::DeclineRebuild);
        // The fields of the type `pritok_run_result`.
        let run = json!({
            "changed_tables": changed,
            "keep_error": self.keep_error || outcome.error().is_some(),
            "boundary": boundary,
            "held_back": window.held_back || outcome.unfinished.is_some(),
            "seen_last_run_at": state.last_run_at,
            "seen_signal_count": window.signal_count,
            "seen_rebuild_requests": handles_rebuild_request.then(|| state.rebuild_requests()),
            "rebuild_cursor": outcome.block,
            "rebuild_started_at": rebuild_start,
            "is_handle": step.is_handle(),
            "began_window_at": (step.is_handle() && state.unfinished_window(step).is_none()).then_some(state.read_at),
            "checkpoint": checkpoint,
            "state_changes": Some(&outcome.state_changes).filter(|changes| !changes.is_empty()),
            "sets_timer": outcome.timer.is_some(),
            "call_at": outcome.timer.flatten(),
        });
        // Every name has its schema, because the handler can change the search path.
        let (function, result) = (db.relation("pritok_commit_run"), db.relation("pritok_run_result"));
        let sql = format!("SELECT {function}($1, $2, pg_catalog.jsonb_populate_record(NULL::{result}, $3))");
        let commit = sqlx::query(AssertSqlSafe(sql)).persistent(false);
        commit.bind(name).bind(self.token).bind(run).execute(tx).await?;
        Ok(())
    }
}
