//! The status of handlers, and the requests that an operator can make.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sqlx::AssertSqlSafe;

use super::failure;
use super::output_tables::SendableTables;
use crate::error::Result;
use crate::jobs::HeldLeases;
use crate::postgres::{Database, Lock, rows};
use crate::warehouse::signals;

const STOP_TIME: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum HandlerAction {
    Run,
    Rebuild,
    Enable,
    Disable,
}

/// Does the same as a manual `UPDATE`, and wakes the runner.
pub async fn request(db: &Database, name: &str, action: HandlerAction) -> Result<()> {
    let assignment = match action {
        HandlerAction::Run => "update_is_required = true",
        HandlerAction::Rebuild => "full_rebuild_is_required = true",
        HandlerAction::Enable => "enabled = true",
        HandlerAction::Disable => "enabled = false",
    };
    let update = format!("UPDATE handlers_1c SET {assignment} WHERE name = $1 RETURNING pg_notify($2, $3)");
    let update = sqlx::query(AssertSqlSafe(update)).bind(name);
    update.bind(signals::CHANNEL).bind(db.schema()).execute(db.pool()).await?;
    Ok(())
}

/// Whether it has changes to handle, or has waited for a table, and is not failing.
pub async fn is_due(db: &Database, name: &str) -> Result<bool> {
    let due = sqlx::query(
        "SELECT FROM handlers_1c WHERE name = $1 AND last_error IS NULL AND (update_is_required OR waiting_for <> '{}')",
    );
    Ok(due.bind(name).fetch_optional(db.pool()).await?.is_some())
}

/// A daemon needs a moment to notice that the handler's file is gone.
pub async fn wait_until_stopped(db: &Database, name: &str) -> Result<()> {
    let started = Instant::now();
    while HeldLeases::read(db).await?.contains(Lock::Handler(name)) {
        if started.elapsed() > STOP_TIME {
            return Err(failure(format!(
                "a process still runs {name}: remove its file from that process's config folder"
            )));
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

/// How a mart is kept current, in words.
pub fn mart_method(whole_because: Option<&str>, refresh: Option<&str>) -> String {
    let method =
        whole_because.map_or("incremental".to_owned(), |construct| format!("whole, because of {construct}"));
    method + &refresh.map(|line| format!("; also refreshed on the timetable \"{line}\"")).unwrap_or_default()
}

/// Removes the handler's state. Its tables stay.
pub async fn remove(db: &Database, name: &str) -> Result<()> {
    let remove = sqlx::query(
        "WITH job AS (DELETE FROM pritok_jobs WHERE (kind, name) = ('handler', $1)) DELETE FROM handlers_1c WHERE name = $1",
    );
    remove.bind(name).execute(db.pool()).await?;
    Ok(())
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct HandlerStatus {
    pub schema: String,
    pub name: String,
    pub status: String,
    /// Some process holds it now.
    #[serde(default)]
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
    /// A change is waiting for it.
    pub is_due: bool,
    /// What is waiting came with a load or a rebuild, so it can be far more than the usual delay.
    pub is_behind_load: bool,
    pub is_rebuilding: bool,
    /// What has happened to a table that it writes.
    pub doubt: Option<String>,
    pub rebuild_cursor: Option<String>,
    pub commit_count: i64,
    pub failure_count: i64,
    /// It is a mart from an SQL file.
    pub is_mart: bool,
    /// The construct for which that mart is recomputed whole.
    pub whole_because: Option<String>,
    /// The crontab line on which it is also recomputed.
    pub refresh: Option<String>,
    /// For an output: its `tables`.
    pub output_tables: Option<Vec<String>>,
}

impl HandlerStatus {
    /// For a mart that is not simply incremental.
    pub fn method(&self) -> Option<String> {
        let (reason, refresh) = (self.whole_because.as_deref(), self.refresh.as_deref());
        reason.or(refresh).map(|_| mart_method(reason, refresh))
    }

    /// Whether its tables hold every change that the warehouse had at `moment`.
    pub fn has_handled(&self, moment: DateTime<Utc>) -> bool {
        !self.is_rebuilding && self.doubt.is_none() && (!self.is_due || self.last_run_at >= Some(moment))
    }
}

pub async fn list(db: &Database) -> Result<Vec<HandlerStatus>> {
    let query = r#"
        SELECT current_schema()::text AS schema, name, enabled, plugin_version, last_full_rebuild_dt, last_error,
           last_full_rebuild_minutes, waiting_for, rebuild_cursor, commit_count, failure_count,
           plugin_version IS NOT DISTINCT FROM 'SQL' AS is_mart, whole_because, refresh, output_tables,
           full_rebuild_is_required OR rebuild_cursor IS NOT NULL OR last_run_at IS NULL OR EXISTS (
               SELECT FROM pritok_output_signals LEFT JOIN pritok_output_progress USING (output, table_name)
               WHERE output = name AND progress -> 'is_published' IS DISTINCT FROM 'true') AS is_rebuilding,
           update_is_required AS is_due,
           update_is_required AND (last_run_at < input_loaded_at) IS TRUE AS is_behind_load,
           (SELECT min(reason) FROM pritok_damage WHERE source = 'handler' AND owner = name) AS doubt,
           round(greatest(extract(epoch FROM clock_timestamp() - due_since), 0), 3) AS lag_seconds,
           array_remove(coalesce(update_on, '{}'), NULL) AS "on", writes_to AS writes,
           pritok_window_start(last_run_at) AS last_run_at,
           CASE WHEN NOT enabled THEN 'disabled'
                WHEN waiting_for <> '{}' THEN 'waiting for ' || array_to_string(waiting_for, ', ')
                WHEN last_error IS NOT NULL THEN 'failed'
                WHEN rebuild_cursor IS NOT NULL THEN 'rebuilding, done up to ' || rebuild_cursor
                WHEN full_rebuild_is_required OR last_run_at IS NULL THEN 'rebuild due'
                WHEN update_is_required THEN 'update due'
                ELSE 'up to date' END AS status
    FROM handlers_1c LEFT JOIN pritok_marts USING (name) ORDER BY name"#;
    let mut statuses: Vec<HandlerStatus> = rows(db, query).await?;
    let held = HeldLeases::read(db).await?;
    note_new_tables(db, &mut statuses).await?;
    for status in &mut statuses {
        status.has_runner = held.contains(Lock::Handler(&status.name));
    }
    Ok(statuses)
}

/// A process needs a moment to notice a new table of an output. Until then, the output must not count as up to date.
async fn note_new_tables(db: &Database, statuses: &mut [HandlerStatus]) -> Result<()> {
    if statuses.iter().all(|status| status.output_tables.is_none()) {
        return Ok(());
    }
    let sendable = SendableTables::read(db).await?;
    for status in statuses {
        let Some(typed) = &status.output_tables else { continue };
        let known: HashSet<_> = status.on.iter().collect();
        if sendable.matching(typed).iter().any(|table| !known.contains(table)) {
            (status.is_due, status.is_rebuilding) = (true, true);
            status.status = status.status.replace("up to date", "update due");
        }
    }
    Ok(())
}
