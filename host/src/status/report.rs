//! What the status holds. Its JSON form is public.

use std::collections::BTreeSet;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::backlog::Backlog;
use crate::handlers::control::HandlerStatus;
use crate::jobs::JobKind;
use crate::jobs::health::JobHealth;
use crate::postgres::blocking::LockWait;
use crate::sources::sqlserver::TableStatus;

/// A source is stale once its next run is late by one interval (at most an hour) plus five minutes.
const LONGEST_MISSED_SECONDS: f64 = 3600.0;
const STALE_MARGIN_SECONDS: f64 = 300.0;

#[derive(Debug, Default, Serialize)]
pub struct Status {
    pub version: &'static str,
    /// By the database's clock.
    pub at: DateTime<Utc>,
    /// That of the worst problem.
    pub level: Level,
    pub problems: Vec<Problem>,
    /// Those that Pritok has set up.
    pub schemas: Vec<String>,
    /// Those that a source is to fill, and that are not among them.
    #[serde(skip)]
    pub not_set_up: BTreeSet<String>,
    /// Those that an older Pritok has set up. They cannot be read until they are migrated.
    #[serde(skip)]
    pub old_format: BTreeSet<String>,
    pub sources: Vec<ExchangeStatus>,
    pub objects: Vec<ObjectStatus>,
    pub tables: Vec<SqlServerTable>,
    pub handlers: Vec<HandlerStatus>,
    pub quarantine: Vec<QuarantineStatus>,
    #[serde(skip)]
    pub jobs: Vec<JobHealth>,
    /// The schemas whose queued loads some process runs.
    #[serde(skip)]
    pub with_loader: BTreeSet<String>,
    #[serde(skip)]
    pub backlogs: Vec<Backlog>,
    #[serde(skip)]
    pub lock_waits: Vec<LockWait>,
}

impl Status {
    pub fn health_of(&self, schema: &str, kind: JobKind, name: &str) -> Option<&JobHealth> {
        self.jobs.iter().find(|job| job.schema == schema && job.kind == kind.label() && job.name == name)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    #[default]
    #[value(skip)]
    Ok,
    Warning,
    Failing,
}

#[derive(Debug, Serialize)]
pub struct Problem {
    pub level: Level,
    /// Stays the same between versions, unlike the texts.
    pub code: &'static str,
    pub schema: String,
    pub subject: String,
    pub summary: String,
    /// The job's own error.
    pub detail: Option<String>,
    pub remedy: &'static str,
}

/// A node of an exchange plan.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ExchangeStatus {
    pub schema: String,
    pub plan: String,
    pub node: Uuid,
    /// Some process holds the node now.
    pub has_reader: bool,
    /// Every change made in 1C before this time is in the warehouse, or in its quarantine.
    pub caught_up_at: Option<DateTime<Utc>>,
    pub age_seconds: Option<f64>,
    pub is_stale: bool,
    pub received_no: i64,
    /// Something else had read the node up to this package, and nobody has confirmed that it has stopped.
    pub taken_at_no: Option<i64>,
    pub last_package_at: Option<DateTime<Utc>>,
    pub last_package_seconds: Option<f64>,
    pub error: Option<String>,
    pub failing_since: Option<DateTime<Utc>>,
}

/// An object that a package has brought, or that is or was to be loaded.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ObjectStatus {
    pub schema: String,
    pub object: String,
    pub table: Option<String>,
    /// PostgreSQL's estimate.
    pub rows: Option<i64>,
    pub changed_at: Option<DateTime<Utc>>,
    #[serde(flatten)]
    pub data: DataStatus,
    pub load: LoadState,
    #[serde(skip_serializing)]
    pub is_queued: bool,
    /// It is in doubt, and its load was cancelled.
    #[serde(skip_serializing)]
    pub is_abandoned: bool,
    /// Of the load that has begun.
    pub entries_read: Option<i64>,
    pub entries_expected: Option<i64>,
    pub last_full_load_dt: Option<DateTime<Utc>>,
    pub last_full_load_minutes: Option<f64>,
    pub last_full_load_rows_modified: Option<i64>,
    /// Deletions may have been lost, and no load is queued that would find them.
    pub needs_repair: bool,
    pub error: Option<String>,
}

/// Whether the tables of an object, or a table from SQL Server, hold all that they should.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct DataStatus {
    pub state: DataState,
    /// Why it is in doubt.
    pub doubt: Option<String>,
    /// By the audit.
    pub found_equal_at: Option<DateTime<Utc>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DataState {
    #[default]
    NeverLoaded,
    /// Its first load is queued or has begun.
    Loading,
    Complete,
    InDoubt,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LoadState {
    #[default]
    Never,
    Queued,
    Loading,
    /// Begun, and neither running nor queued.
    Paused,
    Failed,
    Loaded,
}

#[derive(Debug, Default, Serialize)]
pub struct SqlServerTable {
    pub schema: String,
    /// The server and its database.
    pub source: String,
    /// Some daemon follows the source now.
    pub has_reader: bool,
    pub age_seconds: Option<f64>,
    pub is_stale: bool,
    #[serde(flatten)]
    pub data: DataStatus,
    #[serde(flatten)]
    pub state: TableStatus,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct QuarantineStatus {
    pub schema: String,
    pub object: String,
    pub entries: i64,
    pub oldest_at: DateTime<Utc>,
    pub last_id: i64,
    pub last_reason: String,
}

/// A row of `pritok_totals`.
#[derive(Debug, Deserialize)]
pub struct MergeTotals {
    pub schema: String,
    pub source: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub object: String,
    pub inserted: i64,
    pub updated: i64,
    pub deleted: i64,
    pub merges: i64,
    pub seconds: f64,
}

pub fn is_stale(age_seconds: Option<f64>, interval: f64) -> bool {
    age_seconds
        .is_some_and(|age| age > interval + interval.min(LONGEST_MISSED_SECONDS) + STALE_MARGIN_SECONDS)
}

pub fn short_duration(seconds: f64) -> String {
    match seconds.max(0.0) as u64 {
        seconds @ 0..120 => format!("{seconds} s"),
        seconds @ 120..7200 => format!("{} min", seconds / 60),
        seconds @ 7200..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

/// A problem apart from its place: level, code, summary and remedy.
pub type Finding = (Level, &'static str, String, &'static str);

pub const NAMES_SHOWN: usize = 5;

/// The first few names.
pub fn listed(names: &[&str]) -> String {
    let shown = names.iter().copied().take(NAMES_SHOWN);
    shown.chain((names.len() > NAMES_SHOWN).then_some("…")).collect::<Vec<_>>().join(", ")
}
