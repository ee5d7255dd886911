//! `pritok_jobs`: the health of each job. The status, the metrics and the page read it, in any process.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::Deserialize;

use crate::error::Error;
use crate::postgres::Database;

/// The record is for people, and must not hold up the job.
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JobKind {
    /// Reading a 1C node. It is named as in its lock.
    Exchange,
    /// The full load of an object.
    Load,
    Schedule,
    /// Copying a table from SQL Server. It is named by its target.
    Table,
    Handler,
    /// Loading the files of a plugins folder.
    Plugins,
    /// The same for a marts folder.
    Marts,
    /// Listing the tables of the outputs.
    Outputs,
    Retention,
    /// Looking for damaged tables.
    Check,
    Audit,
    /// Keeping views, names of references or monthly totals current.
    Views,
    /// Reading sub-conto.
    ExtDimensions,
    /// Applying a changed `pritok.toml`.
    Settings,
    /// No job: its error names the changed settings that wait for a restart.
    Restart,
}

impl JobKind {
    /// As it is stored, and shown in the metrics.
    pub fn label(self) -> &'static str {
        match self {
            Self::Exchange => "exchange",
            Self::Load => "load",
            Self::Schedule => "schedule",
            Self::Table => "table",
            Self::Handler => "handler",
            Self::Plugins => "plugins",
            Self::Marts => "marts",
            Self::Outputs => "outputs",
            Self::Retention => "retention",
            Self::Check => "check",
            Self::Audit => "audit",
            Self::Views => "views",
            Self::ExtDimensions => "ext_dimensions",
            Self::Settings => "settings",
            Self::Restart => "restart",
        }
    }
}

pub struct JobId(pub JobKind, pub String);

/// A row of `pritok_jobs`, with its warehouse.
#[derive(Debug, Default, Deserialize)]
pub struct JobHealth {
    pub schema: String,
    pub kind: String,
    pub name: String,
    /// Seconds between its steps when all is well.
    #[serde(rename = "pace")]
    pub interval: Option<f64>,
    pub failures: i64,
    /// `None` after a success.
    pub error: Option<String>,
    pub failing_since: Option<DateTime<Utc>>,
}

/// Records a failure, or with `None` a success. False if the database could not be reached.
pub async fn record(
    db: &Database,
    JobId(kind, name): &JobId,
    interval: Duration,
    failure: Option<&Error>,
) -> bool {
    let upsert = sqlx::query(
        "INSERT INTO pritok_jobs AS old (kind, name, pace, error, failures, failing_since, failed_at)
         SELECT $1, $2, $3, $4, count(at), min(at), min(at) FROM (SELECT now() AS at WHERE $4 IS NOT NULL) failure
         ON CONFLICT (kind, name) DO UPDATE
         SET pace = excluded.pace, error = excluded.error, failures = old.failures + excluded.failures,
             failing_since = CASE WHEN $4 IS NOT NULL THEN coalesce(old.failing_since, now()) END,
             failed_at = coalesce(excluded.failed_at, old.failed_at)
         WHERE coalesce(old.error, $4) IS NOT NULL OR old.pace <> $3",
    )
    .bind(kind.label())
    .bind(name)
    .bind(interval.as_secs_f64())
    .bind(failure.map(|error| error.explain().replace('\0', "")));
    let recorded = tokio::time::timeout(TIMEOUT, upsert.execute(db.pool())).await;
    if let Ok(Err(error)) = &recorded {
        tracing::debug!("cannot record the health of {} {name}: {error}", kind.label());
    }
    matches!(recorded, Ok(Ok(_)))
}
