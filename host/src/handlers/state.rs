//! A handler's row in `handlers_1c`.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use uuid::Uuid;

use super::graph::{self, Node};
use super::planner::{State, Step};
use super::{Handler, Layout, failure};
use crate::coordination::locks::{self, Lock};
use crate::coordination::signals;
use crate::coordination::writes::Boundary;
use crate::database::Database;
use crate::error::Result;

/// Makes the row if there is none, and gives the token without which no run of it can commit.
pub(super) async fn claim(conn: &mut PgConnection, name: &str) -> Result<Uuid> {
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

/// Publishes what the handler reads and writes, unless that would close a cycle.
pub(super) async fn subscribe(
    db: &Database,
    conn: &mut PgConnection,
    handler: &Handler,
    layout: &Layout,
) -> Result<()> {
    let mut tx = conn.begin().await?;
    locks::take(db, &mut tx, &[Lock::Subscriptions]).await?;
    refuse_foreign_writes(&mut tx, layout).await?;
    let others: Vec<(String, Vec<String>, Vec<String>)> = sqlx::query_as(
        "SELECT name, array_remove(coalesce(update_on, '{}'), NULL) AS reads, writes_to AS writes
         FROM handlers_1c WHERE name <> $1",
    )
    .bind(&handler.name)
    .fetch_all(&mut *tx)
    .await?;
    let others: Vec<_> =
        others.into_iter().map(|(name, reads, writes)| Node { name, reads, writes }).collect();
    let own = Node { name: handler.name.clone(), reads: layout.on.clone(), writes: layout.writes.clone() };
    if let Some(path) = graph::cycle(&own, &others) {
        return Err(failure(format!(
            "its subscriptions make a cycle, {}: take a table out of `on`, or delete from handlers_1c \
             the row of a handler that is gone",
            path.join(" -> ")
        )));
    }
    sqlx::query(
        "UPDATE handlers_1c SET full_rebuild_is_required = true
         WHERE name = $1 AND (revision <> $2 OR fingerprint <> $3 AND rebuild_cursor IS NOT NULL)",
    )
    .bind(&handler.name)
    .bind(layout.revision(&handler.description))
    .bind(&handler.fingerprint)
    .execute(&mut *tx)
    .await?;
    sqlx::query(
        "UPDATE handlers_1c SET update_on = $2, writes_to = $3, on_full_load = $4, plugin_version = $5,
                                revision = $6, fingerprint = $7, waiting_for = '{}'
         WHERE name = $1",
    )
    .bind(&handler.name)
    .bind(&layout.on)
    .bind(&layout.writes)
    .bind(handler.description.on_full_load)
    .bind(handler.description.version.replace('\0', ""))
    .bind(layout.revision(&handler.description))
    .bind(&handler.fingerprint)
    .execute(&mut *tx)
    .await?;
    Ok(tx.commit().await?)
}

async fn refuse_foreign_writes(conn: &mut PgConnection, layout: &Layout) -> Result<()> {
    let foreign: Option<String> = sqlx::query_scalar(
        r"SELECT written FROM unnest($1::text[]) AS written
          WHERE written IN (SELECT name FROM pritok_names WHERE scope = '')
             OR written IN ('handlers_1c', 'metadata_objects_1c', 'replicator_1c_log', 'writes_in_process_1c')
             OR written LIKE 'pritok\_%' AND written NOT LIKE '%.%'",
    )
    .bind(&layout.writes)
    .fetch_optional(conn)
    .await?;
    foreign.map_or(Ok(()), |table| {
        Err(failure(format!("{table} in `writes` is Pritok's own: choose another name or `target_schema`")))
    })
}

/// Those of `tables` that some handler merges into.
pub(super) async fn marts_among(conn: &mut PgConnection, tables: &[String]) -> Result<Vec<String>> {
    let marts = "SELECT unnest($1::text[]) INTERSECT SELECT unnest(writes_to) FROM handlers_1c";
    Ok(sqlx::query_scalar(marts).bind(tables).fetch_all(conn).await?)
}

/// Those of `tables` that some handler subscribes to.
pub(super) async fn subscribed_among(db: &Database, tables: &[String]) -> Result<Vec<String>> {
    let subscribed = "SELECT unnest($1::text[]) INTERSECT SELECT unnest(update_on) FROM handlers_1c";
    Ok(sqlx::query_scalar(subscribed).bind(tables).fetch_all(db.pool()).await?)
}

pub(super) async fn read(conn: &mut PgConnection, name: &str) -> Result<State> {
    let state = sqlx::query_scalar(
        "SELECT to_jsonb(state) FROM (
             SELECT enabled, update_is_required, full_rebuild_is_required, rebuild_cursor, rebuild_answers,
                    rebuild_started_at, rebuild_orders, signal_count, shape_count,
                    CASE WHEN isfinite(last_run_at) THEN last_run_at END AS last_run_at
             FROM handlers_1c WHERE name = $1 AND run_token_hash IS NOT NULL) state",
    );
    let state: Option<Json<State>> = state.bind(name).fetch_optional(conn).await?;
    state.map(|state| state.0).ok_or_else(|| failure("its row in handlers_1c was deleted, so it starts anew"))
}

pub(super) async fn set_error(conn: &mut PgConnection, name: &str, error: &str) -> Result<()> {
    let update = sqlx::query(
        "UPDATE handlers_1c SET last_error = $2, failure_count = failure_count + 1 WHERE name = $1",
    );
    update.bind(name).bind(error.replace('\0', "")).execute(conn).await?;
    Ok(())
}

pub(super) async fn set_waiting(conn: &mut PgConnection, name: &str, tables: &[String]) -> Result<()> {
    sqlx::query("UPDATE handlers_1c SET waiting_for = $2 WHERE name = $1")
        .bind(name)
        .bind(tables)
        .execute(conn)
        .await?;
    Ok(())
}

/// A step that is about to commit.
pub(super) struct Outcome<'a> {
    pub name: &'a str,
    pub token: Uuid,
    pub step: &'a Step,
    /// The state that it was planned from.
    pub state: &'a State,
    pub boundary: Boundary,
    /// Another kind of step is still failing.
    pub keep_error: bool,
}

impl Outcome<'_> {
    /// The last statement of the step's transaction.
    pub async fn record(
        &self,
        db: &Database,
        tx: &mut PgConnection,
        changed: &[String],
        block: Option<&str>,
    ) -> sqlx::Result<()> {
        let Self { step, state, boundary, .. } = *self;
        let rebuild_start = match step {
            Step::Block(Some(_)) => state.rebuild_started_at.or(Some(boundary.at)),
            _ => step.rebuilds().then_some(boundary.at),
        };
        let function = db.relation("pritok_commit_run");
        sqlx::query(AssertSqlSafe(format!(
            "SELECT {function}($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)"
        )))
        .persistent(false)
        .bind(self.name)
        .bind(self.token)
        .bind(changed)
        .bind(self.keep_error)
        .bind(step.closes_window(state).then_some(boundary.at))
        .bind(boundary.held_back)
        .bind(state.last_run_at)
        .bind(state.signal_count)
        .bind((step.rebuilds() || *step == Step::Decline).then(|| state.orders()))
        .bind(block)
        .bind(rebuild_start)
        .execute(tx)
        .await?;
        Ok(())
    }
}

/// What an operator can ask of a handler.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Run,
    Rebuild,
    Enable,
    Disable,
}

/// Does what the `UPDATE` by hand does, and wakes the runner.
pub async fn order(db: &Database, name: &str, order: Order) -> Result<()> {
    let assignment = match order {
        Order::Run => "update_is_required = true",
        Order::Rebuild => "full_rebuild_is_required = true",
        Order::Enable => "enabled = true",
        Order::Disable => "enabled = false",
    };
    let update = format!("UPDATE handlers_1c SET {assignment} WHERE name = $1 RETURNING pg_notify($2, $3)");
    sqlx::query(AssertSqlSafe(update))
        .bind(name)
        .bind(signals::CHANNEL)
        .bind(db.schema())
        .execute(db.pool())
        .await?;
    Ok(())
}

/// A handler as reports show it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub schema: String,
    pub name: String,
    pub status: String,
    /// Some process holds it now.
    pub has_runner: bool,
    pub enabled: bool,
    pub plugin_version: Option<String>,
    pub on: Vec<String>,
    pub writes: Vec<String>,
    pub last_run_at: Option<DateTime<Utc>>,
    pub last_full_rebuild_dt: Option<DateTime<Utc>>,
    pub last_full_rebuild_minutes: Option<f64>,
    pub last_error: Option<String>,
    /// How long the oldest change that it has not handled has been waiting.
    pub lag_seconds: f64,
    pub waiting_for: Vec<String>,
    pub is_rebuilding: bool,
    pub rebuild_cursor: Option<String>,
    pub commit_count: i64,
    pub failure_count: i64,
}

pub async fn list(db: &Database) -> Result<Vec<Status>> {
    let statuses = sqlx::query_scalar(
        r#"SELECT coalesce(jsonb_agg(statuses ORDER BY name), '[]') FROM (
           SELECT current_schema()::text AS schema, name, enabled, plugin_version, last_full_rebuild_dt, last_error,
                  last_full_rebuild_minutes, waiting_for, rebuild_cursor, commit_count, failure_count,
                  full_rebuild_is_required OR rebuild_cursor IS NOT NULL OR last_run_at IS NULL AS is_rebuilding,
                  round(greatest(extract(epoch FROM clock_timestamp() - due_since), 0), 3) AS lag_seconds,
                  array_remove(coalesce(update_on, '{}'), NULL) AS "on", writes_to AS writes,
                  CASE WHEN isfinite(last_run_at) THEN last_run_at END AS last_run_at,
                  EXISTS (SELECT FROM pritok_leases WHERE job = 'handler ' || name
                          AND pid IN (SELECT pritok_lock_holders(lock_key))) AS has_runner,
                  CASE WHEN NOT enabled THEN 'disabled'
                       WHEN waiting_for <> '{}' THEN 'waiting for ' || array_to_string(waiting_for, ', ')
                       WHEN last_error IS NOT NULL THEN 'failed'
                       WHEN rebuild_cursor IS NOT NULL THEN 'rebuilding, done up to ' || rebuild_cursor
                       WHEN full_rebuild_is_required OR last_run_at IS NULL THEN 'rebuild due'
                       WHEN update_is_required THEN 'update due'
                       ELSE 'up to date' END AS status
           FROM handlers_1c) statuses"#,
    );
    let Json(statuses) = statuses.fetch_one(db.pool()).await?;
    Ok(statuses)
}
