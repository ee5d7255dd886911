//! The job that brings one table up to date, and records the result in `migration_state`.

use std::time::Duration;

use chrono::{DateTime, Utc};
use sqlx::PgConnection;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::client::TdsClient;
use super::definition::{TableDefinition, TableRow, find_row};
use super::start::{self, RunStart};
use super::state::StateTables;
use super::target::TargetTable;
use super::writer::{Follower, Synced, TableWriter};
use super::{SqlServerSource, journal, mapping, targets};
use crate::error::{Error, ErrorKind, Result};
use crate::jobs::{self, Job, JobContext, JobId, JobKind, Lease, Mode, Next};
use crate::postgres::{Lock, with_timeout};
use crate::warehouse::{names, with_priority, writes};

/// Deadlocks and lock timeouts are retried within a run.
const ATTEMPTS: u32 = 3;
/// Ends the stored fingerprint once an inexact key has been checked for all of the table's rows.
const KEY_CHECKED: &str = "+key";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TableTrigger {
    /// It runs only if it is still due, since another process may have run it meanwhile.
    Schedule,
    Cycle,
    /// It waits for a process that has the table.
    Command,
}

impl SqlServerSource<'_> {
    pub async fn sync_now(self, source_table: &str) -> Result<Synced> {
        let rows =
            StateTables::of(self.settings).rows(&mut *self.warehouse.db.pool().acquire().await?).await?;
        let row = find_row(&rows, source_table)?;
        self.sync(row, TableTrigger::Command, &CancellationToken::new()).await
    }

    pub(super) async fn sync(
        self,
        row: &TableRow,
        trigger: TableTrigger,
        stop: &CancellationToken,
    ) -> Result<Synced> {
        let (name, target) = (row.source_table(), &row.target_table());
        let attempt = async || {
            let mut job = TableJob { source: self, name, target, trigger, started_at: None };
            let mut context = JobContext::new(&self.warehouse.leases, Mode::Once, stop);
            context.is_standby = trigger == TableTrigger::Command;
            jobs::run(&mut job, context).await
        };
        let is_busy = |error: &Error| error.kind() == ErrorKind::SqlServerBusy;
        let attempts = jobs::retry(ATTEMPTS, self.settings.interval, is_busy, attempt);
        let result = attempts.instrument(tracing::error_span!("table", name = %target)).await;
        result.map_err(|error| error.during(format!("table {name}")))
    }
}

struct TableJob<'a> {
    source: SqlServerSource<'a>,
    name: &'a str,
    target: &'a str,
    trigger: TableTrigger,
    /// By the warehouse's clock. `None` until the run has begun.
    started_at: Option<DateTime<Utc>>,
}

impl Job for TableJob<'_> {
    type Output = Synced;

    fn id(&self) -> Option<JobId> {
        Some(JobId(JobKind::Table, self.target.to_owned()))
    }

    fn interval(&self) -> Duration {
        self.source.settings.interval
    }

    async fn step(&mut self, context: &mut JobContext) -> Result<Next<Synced>> {
        let result = context.with_lease(Lock::Table(self.target), async |lease| self.copy(lease).await).await;
        if let (Err(error), Some(started_at)) = (&result, self.started_at) {
            self.save_error(error, started_at).await;
        }
        result
    }

    /// The same errors as in `migration_state`. A table that has one is due at once, and a success clears it.
    fn is_failure(&self, _: &Error) -> bool {
        self.started_at.is_some()
    }
}

impl TableJob<'_> {
    async fn copy(&mut self, lease: &mut Lease) -> Result<Next<Synced>> {
        let SqlServerSource { settings, warehouse } = self.source;
        let (pid, conn, tables) = (lease.pid(), &mut lease.conn, StateTables::of(settings));
        // The row is read again, since the wait for the lease or for a worker can be long.
        let listed = with_timeout(tables.list(conn)).await?;
        let now = with_timeout(writes::clock(conn)).await?;
        let is_same = |row: &TableRow| row.source_table() == self.name && row.target_table() == self.target;
        let found = listed.iter().find(|(row, _)| is_same(row) && row.is_enabled());
        let row = match (found, self.trigger) {
            (None, TableTrigger::Command) => {
                return Err(Error::refused("it was disabled, removed or given another target meanwhile"));
            }
            (Some((row, _)), TableTrigger::Cycle | TableTrigger::Command) => row,
            (Some((row, state)), TableTrigger::Schedule) if state.due_at(settings, row, now) <= now => row,
            _ => return Ok(Next::Skipped(Synced::default())),
        };

        self.started_at = Some(now);
        let definition = row.definition(listed.iter().map(|(row, _)| row))?;
        let synced = with_priority(&warehouse.db, pid, run(self.source, conn, &definition, now)).await?;
        tables.record_run(conn, self.target, now, Ok(synced.rows_copied)).await?;
        match synced.counts.total() {
            0 => tracing::debug!("{synced}"),
            _ => tracing::info!("{synced}"),
        }
        Ok(Next::Done(synced))
    }

    /// On a connection of the pool, since the run's own is closed by now.
    async fn save_error(&self, error: &Error, started_at: DateTime<Utc>) {
        let tables = StateTables::of(self.source.settings);
        let saving = async {
            let mut conn = self.source.warehouse.db.pool().acquire().await?;
            tables.record_run(&mut conn, self.target, started_at, Err(&error.explain())).await
        };
        if let Err(error) = with_timeout(saving).await {
            tracing::debug!("cannot record the failure: {error}");
        }
    }
}

/// Reads the layout, fits the target to it, then loads the table or follows its journal. `conn` holds its lock.
async fn run(
    source: SqlServerSource<'_>,
    conn: &mut PgConnection,
    definition: &TableDefinition,
    started_at: DateTime<Utc>,
) -> Result<Synced> {
    let (settings, db, tables) = (source.settings, &source.warehouse.db, StateTables::of(source.settings));
    let mut client = TdsClient::connect(settings).await?;
    let mut names = names::of_target(conn, &definition.target).await?;
    let layout = mapping::read_layout(&mut client, definition, &mut names).await?;
    if let Err(error) = layout.check_masks() {
        // Masked values may have been stored before the mask was noticed.
        tables.clear_fingerprint(conn, &layout.table.name).await?;
        return Err(error);
    }
    let damage = targets::damage_of(conn, &layout.table.name).await?;
    if let Some(damage) = &damage {
        tracing::warn!("the table is incomplete, because {}", damage.reason);
        tables.request_load(conn, &layout.table.name).await?;
    }
    let target = TargetTable::inspect(db, conn, &layout).await?;
    let found = target.fit(conn, &tables).await.map_err(|error| error.during("changing the table"))?;
    names::keep_of_target(conn, &layout.table).await?;
    if target.existing.is_some() {
        target.keep_history(conn).await?;
    }

    let mut state = tables.read(conn, &layout.table.name).await?;
    let key_is_checked = state.fingerprint.as_ref().is_some_and(|stored| stored.ends_with(KEY_CHECKED));
    state.fingerprint = state.fingerprint.map(|stored| stored.replace(KEY_CHECKED, ""));
    let mut fingerprint = layout.fingerprint();
    let start = start::decide(layout.journal.is_some(), found, &state, &fingerprint);
    if state.fingerprint.as_ref() != Some(&fingerprint) {
        layout.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    }

    if layout.journal.is_some() && layout.inexact_key().is_some() {
        // The tool that loaded the rows may have merged two keys. A load makes this check itself.
        if !key_is_checked && !matches!(start, RunStart::Load(_)) {
            target.check_keys(conn, &mut client).await?;
        }
        fingerprint.push_str(KEY_CHECKED);
    }
    state.fingerprint = Some(fingerprint);

    let mut writer = TableWriter { settings, client, target, state, synced: Synced::default() };
    let synced = if let Some(journal) = &layout.journal {
        let mut follower = Follower { journal, writer, conn };
        journal::sync(&mut follower, start).await?;
        follower.writer.synced
    } else {
        if let RunStart::Load(reason) = start {
            writer.load(conn, reason, None).await?;
        }
        writer.synced
    };
    targets::record_run(db, conn, &layout, started_at, damage).await?;
    Ok(synced)
}
