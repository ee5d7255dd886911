//! Merging rows into tables. Writers come here through `WriteTransaction::merge`, and this module chooses the strategy.
//!
//! | Rows | Strategy |
//! |---|---|
//! | Many rows of a batch | [`read_back`] finds the groups that are stored already, and they are left out |
//! | Of those, the new groups | [`direct`]: `COPY` into the table itself |
//! | A few rows of a batch | [`inline`]: one statement, with the rows as its parameters |
//! | All other rows | [`staged`]: from a staging table, by a unique key, a nullable key, or none |

mod batch_table;
mod counts;
mod direct;
mod inline;
mod read_back;
mod staged;

use std::time::Instant;

use chrono::{DateTime, Utc};
use sqlx::{Executor, PgConnection};

use super::arrivals;
use super::batch::{Batch, rows_of};
use super::staging::BatchStaging;
use crate::error::{Error, Result};
use crate::postgres::Database;
use batch_table::BatchTable;
pub use counts::{Counts, Merged};
use read_back::ReadBack;
pub(super) use staged::unmarked;
pub use staged::{AbsentRows, StagedMerge};

/// For fewer bytes of rows, reading the stored groups back costs more than it saves.
const MIN_READ_BACK_BYTES: u64 = 32 << 10;
/// For more bytes of rows, a staging table is faster than one statement.
const MAX_INLINE_BYTES: u64 = 128 << 10;

#[derive(Clone, Copy)]
pub enum MergeInput<'a> {
    /// A package or a page. `message_no` is 0 for rows that no package brought.
    Batch { batch: &'a Batch, message_no: i64 },
    /// Rows that the writer has put into a staging table. Handlers know the target as `table`.
    Staged { table: &'a str, merge: &'a StagedMerge<'a> },
}

pub(super) async fn run(
    db: &Database,
    tx: &mut PgConnection,
    input: MergeInput<'_>,
    stamp: DateTime<Utc>,
) -> Result<Vec<Merged>> {
    let (batch, message_no) = match input {
        MergeInput::Batch { batch, message_no } => (batch, message_no),
        MergeInput::Staged { table, merge } => {
            let start = Instant::now();
            let counts = staged::merge(tx, merge, stamp).await?;
            let (origin, name) = (table.to_owned(), table.to_owned());
            return Ok(vec![Merged { origin, name, counts, duration: start.elapsed() }]);
        }
    };
    let (spool, skipped) = (&batch.spool, &arrivals::skipped(tx, batch).await?);
    // The planner knows nothing of a temporary table, and little of one that is being filled. If it must
    // use indexes, the time depends on the size of the batch and not on that of the table.
    tx.execute("SET LOCAL enable_seqscan = off").await?;
    let (mut staging, mut merged) = (BatchStaging::default(), Vec::new());
    for (object, rows) in batch.objects.iter().zip(&batch.rows) {
        for (table, &rows) in object.tables.iter().zip(rows) {
            let (start, target) = (Instant::now(), db.relation(&table.name));
            let input = BatchTable { object, table, target, spool, rows, skipped, message_no, stamp };
            let failed =
                |error: Error| error.during(format!("merging into {}", table.name)).about(&object.name);
            let counts = merge_table(tx, &input, &mut staging).await;
            let counts = counts.map_err(|error| batch.explain_lock_shortage(failed(error)))?;
            let (origin, name) = (table.origin.clone(), table.name.clone());
            merged.push(Merged { origin, name, counts, duration: start.elapsed() });
        }
    }
    staging.remove(tx).await?;
    tx.execute("SET LOCAL enable_seqscan TO DEFAULT").await?;
    Ok(merged)
}

async fn merge_table(
    tx: &mut PgConnection,
    input: &BatchTable<'_>,
    staging: &mut BatchStaging,
) -> Result<Counts> {
    let bytes = input.spool.len(input.rows.stream);
    if bytes < MIN_READ_BACK_BYTES || !read_back::is_possible(input.table) {
        return merge_entries(tx, input, staging, bytes, |_| true).await;
    }
    let ReadBack { stored, unchanged, new_bytes, changed_bytes } = ReadBack::run(tx, input).await?;
    if new_bytes == 0 || !direct::is_possible(tx, input).await? {
        let is_new_or_changed = |entry| !unchanged.contains(entry);
        return merge_entries(tx, input, staging, new_bytes + changed_bytes, is_new_or_changed).await;
    }
    let is_new = |entry| !stored.contains(entry) && !input.skipped.contains(entry);
    let is_changed = |entry| stored.contains(entry) && !unchanged.contains(entry);
    let mut counts = Counts { inserted: direct::insert(tx, input, is_new).await?, ..Counts::default() };
    counts += merge_entries(tx, input, staging, changed_bytes, is_changed).await?;
    Ok(counts)
}

/// Merges the rows of the wanted entries, which take at most `bytes`.
async fn merge_entries(
    tx: &mut PgConnection,
    input: &BatchTable<'_>,
    staging: &mut BatchStaging,
    bytes: u64,
    is_wanted: impl Fn(u32) -> bool,
) -> Result<Counts> {
    let is_wanted = |entry| is_wanted(entry) && !input.skipped.contains(entry);
    if bytes == 0 {
        Ok(Counts::default())
    } else if bytes <= MAX_INLINE_BYTES {
        let rows = input.spool.gather(input.rows.stream, rows_of(is_wanted)).await?;
        inline::merge(tx, input, &rows).await
    } else {
        let staged = staging.fill(tx, input.table, input.spool, input.rows, is_wanted).await?;
        staged::merge(tx, &input.merge_from(&staged), input.stamp).await
    }
}
