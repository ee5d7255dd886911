//! One step of one table: the next block of its copy, or its next window.
//!
//! A copy reads the table by pages, each block in its own snapshot. A row that changes meanwhile can move to a page that
//! was already read. It then has a later stamp, so the first window brings it, before the copy is published.

use std::time::Instant;

use chrono::{DateTime, Utc};
use sqlx::{AssertSqlSafe, PgConnection};
use tokio::sync::mpsc;

use super::compare::{Comparison, Side};
use super::output::Output;
use super::progress::{BlockStart, OutputTable, TableProgress};
use super::reader::{pipe, read_rows};
use super::receiver::{Batch, SendError, SendResult, Target};
use super::source::SourceTable;
use crate::handlers::{Schemas, failure};
use crate::model::MERGED_ON;
use crate::postgres::{Database, with_timeout};
use crate::warehouse::writes::{self, Boundary};

/// A window has no size in bytes, so it is limited by rows.
const ROWS_IN_MIB: i64 = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sent {
    /// More is ready to be sent.
    Part,
    /// All that was committed. An open write can bring more without a signal.
    UpToOpenWrite,
    All,
}

pub struct TableSender<'a> {
    pub output: &'a Output,
    pub db: &'a Database,
    pub schemas: &'a Schemas,
    /// The backend of the call. A process that takes the output over terminates it first.
    pub pid: i32,
}

#[derive(Default)]
struct RowCounts {
    live: u64,
    deleted: u64,
}

impl TableSender<'_> {
    /// After an error, `progress` still tells what was done before it.
    pub async fn advance(
        &self,
        conn: &mut PgConnection,
        due: &OutputTable,
        progress: &mut TableProgress,
    ) -> SendResult<Sent> {
        let boundary = with_timeout(writes::boundary(self.db, std::slice::from_ref(&due.name))).await?;
        let table = SourceTable::lock_and_read(conn, self.schemas, &due.name).await?;
        let (shape, receiver) = (table.shape(&due.requests, progress), &self.output.receiver);
        let is_same = shape == progress.shape;
        let has_copy = is_same && progress.is_published && progress.signals == due.signals;
        if table.is_sent_whole && boundary.held_back && has_copy {
            return Ok(Sent::UpToOpenWrite);
        }
        if table.is_sent_whole && !is_same {
            tracing::warn!(
                "{} has no key, so all of it is sent after each change. A mart over it avoids this",
                due.name
            );
        }
        if !is_same || table.is_sent_whole || !receiver.is_log() && progress.has_many_deletions() {
            *progress = TableProgress {
                shape,
                signals: due.signals.clone(),
                started_at: writes::clock(conn).await?,
                wide_columns: std::mem::take(&mut progress.wide_columns),
                next_block: Some(BlockStart::default()),
                lowest_version: boundary.at,
                sent_until: boundary.at,
                ..TableProgress::default()
            };
        }
        let target = &*receiver.open(&table, progress).await?;
        if !progress.is_created {
            self.confirm().await?;
            if target.create().await? {
                self.delete_vanished_rows(conn, target, &table.live_rows(progress, 0, None)).await?;
            }
            progress.is_created = true;
        }
        if let Some(start) = progress.next_block {
            self.send_block(conn, &table, target, start, progress).await?;
        }
        if progress.next_block.is_none() && !table.is_sent_whole {
            self.send_window(conn, &table, target, boundary, progress).await?;
        }
        if progress.next_block.is_some() || progress.is_behind {
            return Ok(Sent::Part);
        }
        if !progress.is_published {
            self.confirm().await?;
            target.publish().await?;
            progress.is_published = true;
            tracing::info!("copied {}: {} rows", due.name, progress.copied_rows);
        }
        Ok(if boundary.held_back { Sent::UpToOpenWrite } else { Sent::All })
    }

    async fn send_block(
        &self,
        conn: &mut PgConnection,
        table: &SourceTable,
        target: &dyn Target,
        start: BlockStart,
        progress: &mut TableProgress,
    ) -> SendResult<()> {
        // A table whose rows are in child tables, as in TimescaleDB, has no pages of its own, and is one block.
        let size = sqlx::query_as(
            "SELECT coalesce(pg_relation_filenode(id)::bigint, 0), pages, greatest(1, (pages::numeric * $2 / greatest(pg_table_size(id), 1))::bigint)
             FROM (SELECT $1::text::regclass AS id) one,
                  LATERAL (SELECT pg_relation_size(id) / current_setting('block_size')::bigint AS pages) size",
        );
        let size = size.bind(&table.relation).bind(self.output.settings.block_mib << 20);
        let (file, pages, block_pages): (i64, i64, i64) = size.fetch_one(&mut *conn).await?;
        let first = if file == start.file { start.page } else { 0 };
        let end = Some(first + block_pages).filter(|end| *end < pages && !table.is_sent_whole);
        let sent = self.send_rows(conn, target, &table.live_rows(progress, first, end)).await?;
        progress.copied_rows = sent.live + if first == 0 { 0 } else { progress.copied_rows };
        progress.next_block = end.map(|page| BlockStart { file, page });
        Ok(())
    }

    /// The rows of one stamp are never split, since one transaction has written them.
    async fn send_window(
        &self,
        conn: &mut PgConnection,
        table: &SourceTable,
        target: &dyn Target,
        boundary: Boundary,
        progress: &mut TableProgress,
    ) -> SendResult<()> {
        let since = progress.sent_until;
        let last_stamp = sqlx::query_scalar(AssertSqlSafe(format!(
            "SELECT {MERGED_ON} FROM {} WHERE {MERGED_ON} > $1 AND {MERGED_ON} <= $2 ORDER BY 1 OFFSET $3 LIMIT 1",
            table.relation
        )));
        let last_stamp = last_stamp.persistent(false).bind(since).bind(boundary.at);
        let early_end: Option<DateTime<Utc>> =
            last_stamp.bind(self.output.settings.block_mib * ROWS_IN_MIB).fetch_optional(&mut *conn).await?;
        // A copy must lack no row when it is published, not even one that has changed after the boundary.
        let until = early_end.or(progress.is_published.then_some(boundary.at));
        let sent = self.send_rows(conn, target, &table.changes(progress, until)).await?;
        progress.deleted_rows += sent.deleted;
        (progress.sent_until, progress.is_behind) =
            (early_end.unwrap_or(boundary.at).max(since), early_end.is_some());
        Ok(())
    }

    async fn send_rows(
        &self,
        conn: &mut PgConnection,
        target: &dyn Target,
        rows: &str,
    ) -> SendResult<RowCounts> {
        pipe(|out| read_rows(conn, target, rows, out), |batches| self.send_batches(target, batches)).await
    }

    async fn send_batches(
        &self,
        target: &dyn Target,
        mut batches: mpsc::Receiver<Batch>,
    ) -> SendResult<RowCounts> {
        let mut counts = RowCounts::default();
        while let Some(batch) = batches.recv().await {
            for (_, value) in batch.rows() {
                *if value.is_some() { &mut counts.live } else { &mut counts.deleted } += 1;
            }
            target.send(batch, self.confirm().await?).await?;
        }
        Ok(counts)
    }

    /// A row can vanish with no mark, as after `TRUNCATE`. Only the receiver still knows its key.
    async fn delete_vanished_rows(
        &self,
        conn: &mut PgConnection,
        target: &dyn Target,
        live_rows: &str,
    ) -> SendResult<()> {
        let mut comparison = Comparison::begin(self.db, self.output).await?;
        comparison.add_received(target).await?;
        comparison.add_rows(conn, target, live_rows, Side::Warehouse).await?;
        comparison.finish_round().await?;
        pipe(|out| comparison.read_extra_keys(target, out), |keys| self.send_batches(target, keys)).await?;
        comparison.close().await;
        Ok(())
    }

    /// A process that was frozen must not send old rows after another has sent newer ones.
    async fn confirm(&self) -> SendResult<Instant> {
        let (asked_at, alive) =
            (Instant::now(), sqlx::query("SELECT FROM pg_stat_get_activity($1)").bind(self.pid));
        match with_timeout(alive.fetch_optional(self.db.pool())).await {
            Ok(Some(_)) => Ok(asked_at),
            Ok(None) => Err(SendError::Output(failure("its connection to the warehouse was closed"))),
            Err(error) => Err(SendError::Output(error)),
        }
    }
}
