//! How far each table of an output has been sent. It is committed with the call, after the receiver has answered.

use std::collections::BTreeSet;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sqlx::PgConnection;
use sqlx::types::Json;

use crate::error::Result;

/// A copy is made again when it has more marks of deleted rows than this, and more than it had rows.
const MANY_DELETIONS: u64 = 1_000_000;

/// It is stored, so its names must stay.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct TableProgress {
    /// What the copy was made for. With any other, the table is copied again.
    pub shape: String,
    /// The signals that had come when it began.
    pub signals: String,
    /// It also names the copy.
    pub started_at: DateTime<Utc>,
    /// The boundary at its start. No row of the copy has a lower version, so it replaces those of an earlier copy.
    pub lowest_version: DateTime<Utc>,
    /// The columns that had a value too long for their usual type.
    pub wide_columns: BTreeSet<String>,
    pub is_created: bool,
    /// `None` when all pages have been read.
    pub next_block: Option<BlockStart>,
    /// The start of the next window.
    pub sent_until: DateTime<Utc>,
    /// The last window was too large for one block.
    pub is_behind: bool,
    pub is_published: bool,
    pub copied_rows: u64,
    /// Since the copy.
    pub deleted_rows: u64,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct BlockStart {
    /// `VACUUM FULL` gives a table another file, and its rows other pages.
    pub file: i64,
    pub page: i64,
}

impl TableProgress {
    pub fn has_many_deletions(&self) -> bool {
        self.deleted_rows > MANY_DELETIONS.max(self.copied_rows)
    }
}

#[derive(Debug, Deserialize)]
pub struct OutputTable {
    /// As in signals.
    pub name: String,
    /// Changes when a person, a source or the settings ask for a new copy.
    pub requests: String,
    /// Changes with those, and with each signal.
    pub signals: String,
    pub is_due: bool,
    pub progress: Option<TableProgress>,
}

/// The tables that have work, or the one that is named. Those that have waited longest come first.
pub async fn read(
    conn: &mut PgConnection,
    output: &str,
    destination: &str,
    table: Option<&str>,
) -> Result<Vec<OutputTable>> {
    let tables = sqlx::query_scalar(
        "SELECT json_build_object('name', table_name, 'requests', requests, 'signals', signals, 'is_due', is_due, 'progress', progress)
         FROM pritok_output_signals JOIN handlers_1c ON name = output LEFT JOIN pritok_output_progress USING (output, table_name),
              LATERAL (SELECT concat_ws(' ', rebuild_orders, reshapes, left(md5($2), 16)) AS requests) r,
              LATERAL (SELECT concat_ws(' ', requests, changes) AS signals) s,
              LATERAL (SELECT done_for IS DISTINCT FROM signals AS is_due) d
         WHERE output = $1 AND coalesce(table_name = $3, is_due) ORDER BY attempted_at NULLS FIRST, table_name",
    );
    let tables: Vec<Json<OutputTable>> =
        tables.bind(output).bind(destination).bind(table).fetch_all(conn).await?;
    Ok(tables.into_iter().map(|Json(table)| table).collect())
}

/// With `is_done`, the table is not due again until its next signal.
pub async fn save(
    conn: &mut PgConnection,
    output: &str,
    table: &OutputTable,
    progress: &TableProgress,
    is_done: bool,
) -> Result<()> {
    let upsert = sqlx::query(
        "INSERT INTO pritok_output_progress (output, table_name, progress, done_for, attempted_at)
         VALUES ($1, $2, $3, $4, clock_timestamp())
         ON CONFLICT (table_name, output) DO UPDATE SET progress = $3, done_for = $4, attempted_at = excluded.attempted_at",
    );
    let upsert = upsert.bind(output).bind(&table.name).bind(Json(progress));
    upsert.bind(is_done.then_some(&table.signals)).execute(conn).await?;
    Ok(())
}
