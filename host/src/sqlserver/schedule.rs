//! When tables run: each on its own timetable, a few at once, and none held up by another's failure.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use chrono::{DateTime, Local, Utc};
use futures_util::StreamExt;
use futures_util::stream::{self, FuturesUnordered};
use sqlx::PgConnection;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::definition::{TableRow, Timetable};
use super::run::{Synced, run};
use super::state::{self, Ledger, State};
use super::{Source, refusal};
use crate::config::{Mode, SqlServerSettings};
use crate::coordination::locks::Lock;
use crate::coordination::ownership::Ownership;
use crate::coordination::priority;
use crate::database::promptly;
use crate::error::{Error, ErrorKind, Result};
use crate::retry::{self, Backoff, Retry};
use crate::warehouse::state::jobs::{self, Job};
use crate::warehouse::state::log;

/// The list is edited by hand, so nothing announces a change.
const POLL: Duration = Duration::from_secs(1);
const RETENTION_INTERVAL: Duration = Duration::from_secs(3600);
/// Deadlocks and lock timeouts are tried again within a run.
const ATTEMPTS: u32 = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Occasion {
    /// Another process may have run the table meanwhile.
    Timetable,
    Cycle,
    /// It waits for a process that holds the table.
    Command,
}

/// A table that has failed rests, until someone edits its row or orders a load.
struct Setback {
    backoff: Backoff,
    until: Instant,
    row: TableRow,
    orders: i64,
}

/// When the table is next to run. A firing that was missed while the daemon was down is made up once.
pub(super) fn due_at(
    settings: &SqlServerSettings,
    row: &TableRow,
    state: &State,
    now: DateTime<Utc>,
) -> DateTime<Utc> {
    let is_waiting = |last: &DateTime<Utc>| *last <= now && !state.is_ordered() && !state.has_failed();
    state.last_run_at.filter(is_waiting).and_then(|last| next_turn(settings, row, last)).unwrap_or(now)
}

/// `None` where the timetable is at fault, which a run reports.
pub(super) fn next_turn(
    settings: &SqlServerSettings,
    row: &TableRow,
    last: DateTime<Utc>,
) -> Option<DateTime<Utc>> {
    let own = row.timetable().ok()?;
    Some(
        match own
            .or(settings.cron.clone().map(Timetable::Cron))
            .unwrap_or(Timetable::Every(settings.interval))
        {
            Timetable::Every(interval) => last + interval,
            Timetable::Cron(cron) => cron
                .next_after(&last.with_timezone(&Local))
                .map_or(DateTime::<Utc>::MAX_UTC, |next| next.to_utc()),
        },
    )
}

impl Source<'_> {
    /// Until the daemon stops, or for one run of each enabled table.
    pub async fn replicate(self, mode: Mode, stop: &CancellationToken) -> Result<()> {
        // Whatever a run has not committed is rolled back, so it can end at any point.
        let work = async {
            match mode {
                Mode::Once => self.cycle().await,
                Mode::Loop => self.keep_running(stop).await,
            }
        };
        stop.run_until_cancelled(work).await.unwrap_or(Ok(()))
    }

    pub async fn sync_now(self, source_table: &str) -> Result<Synced> {
        let rows = Ledger::of(self.settings).rows(&mut *self.warehouse.db.pool().acquire().await?).await?;
        let row = rows.iter().find(|row| row.source_table() == source_table);
        self.sync(row.ok_or_else(|| unlisted(source_table))?, Occasion::Command).await
    }

    async fn cycle(self) -> Result<()> {
        let db = &self.warehouse.db;
        state::set_up(db, self.settings).await?;
        let mut conn = db.connect("tables").await?;
        log::apply_retention(db, &mut conn).await?;
        let rows = Ledger::of(self.settings).rows(&mut conn).await?;
        self.mention_if_empty(rows.len());
        let runs = rows.iter().filter(|row| row.is_enabled()).map(async |row| {
            let error = self.sync(row, Occasion::Cycle).await.err()?;
            tracing::error!("{}", retry::explain(&error));
            Some(row.source_table())
        });
        let outcomes: Vec<_> = stream::iter(runs).buffer_unordered(self.settings.workers).collect().await;
        match outcomes.into_iter().flatten().collect::<Vec<_>>().as_slice() {
            [] => Ok(()),
            failed => Err(refusal(format!(
                "these tables failed: {}. `pritok table list` shows why",
                failed.join(", ")
            ))),
        }
    }

    fn mention_if_empty(self, tables: usize) {
        if tables == 0 {
            let schema = &self.settings.state_schema;
            tracing::warn!("no table is listed yet: insert rows into {schema}.migration_tables");
        }
    }

    async fn keep_running(self, stop: &CancellationToken) -> Result<()> {
        let mut poller = Poller { source: self, conn: None, retention_applied: None };
        let (mut running, mut busy) = (FuturesUnordered::new(), Vec::<String>::new());
        let mut setbacks: HashMap<String, Setback> = HashMap::new();
        let (mut backoff, mut pause) = (Backoff::new(self.settings.interval), Duration::ZERO);
        loop {
            // The runs go on while the list is read. One that ends cuts the pause short.
            let (mut ended, woken) = (Vec::new(), CancellationToken::new());
            let sleep = tokio::time::sleep(std::mem::replace(&mut pause, POLL.min(self.settings.interval)));
            let mut poll = std::pin::pin!(async {
                woken.run_until_cancelled(sleep).await;
                match poller.due().await {
                    Ok(due) => Ok(Some(due)).inspect(|_| backoff.reset()),
                    Err(error) => backoff.endure(error, stop).await.map(|()| None),
                }
            });
            let due = loop {
                tokio::select! {
                    due = &mut poll => break due?,
                    Some(run) = running.next() => { ended.push(run); woken.cancel() }
                }
            };
            let mut free = self.settings.workers + ended.len() - busy.len();
            for (row, state) in due.unwrap_or_default() {
                let (name, orders) = (row.source_table().to_owned(), state.full_load_orders);
                let rests = |setback: &Setback| {
                    setback.until > Instant::now() && (&setback.row, setback.orders) == (&row, orders)
                };
                if free > 0 && !busy.contains(&name) && !setbacks.get(&name).is_some_and(rests) {
                    busy.push(name);
                    free -= 1;
                    running.push(async move { (self.sync(&row, Occasion::Timetable).await, row, orders) });
                }
            }
            for (outcome, row, orders) in ended {
                busy.retain(|name| name != row.source_table());
                match outcome {
                    Ok(_) => drop(setbacks.remove(row.source_table())),
                    Err(error) => self.set_back(&mut setbacks, row, orders, &error),
                }
            }
        }
    }

    fn set_back(self, setbacks: &mut HashMap<String, Setback>, row: TableRow, orders: i64, error: &Error) {
        let earlier = setbacks.remove(row.source_table()).filter(|setback| setback.row == row);
        let mut backoff =
            earlier.map_or_else(|| Backoff::new(self.settings.interval), |setback| setback.backoff);
        let mut pause = POLL;
        if error.kind() != ErrorKind::Taken {
            // Nothing about one table is a reason to stop the daemon.
            let passes = retry::verdict(error.kind()).retry == Retry::Soon;
            pause = backoff.pause(if passes { Retry::Soon } else { Retry::Slowly }).unwrap_or(POLL);
            match passes {
                true => tracing::warn!("{} Trying again in {pause:.1?}.", retry::explain(error)),
                false => tracing::error!(
                    "{}. Trying again in {pause:.1?}.",
                    retry::explain(error).trim_end_matches('.')
                ),
            }
        }
        setbacks.insert(
            row.source_table().to_owned(),
            Setback { backoff, until: Instant::now() + pause, row, orders },
        );
    }

    async fn sync(self, row: &TableRow, occasion: Occasion) -> Result<Synced> {
        let target = row.target_table();
        let attempts = async {
            let mut backoff = Backoff::new(self.settings.interval);
            for _ in 1..ATTEMPTS {
                match self.attempt(row, &target, occasion).await {
                    Err(error) if error.kind() == ErrorKind::SqlServerBusy => {
                        backoff.endure(error, &CancellationToken::new()).await?;
                    }
                    outcome => return outcome,
                }
            }
            self.attempt(row, &target, occasion).await
        };
        let outcome = attempts.instrument(tracing::error_span!("table", name = %target)).await;
        outcome.map_err(|error| error.during(format!("table {}", row.source_table())))
    }

    async fn attempt(self, row: &TableRow, target: &str, occasion: Occasion) -> Result<Synced> {
        let (db, leases, ledger) = (&self.warehouse.db, &self.warehouse.leases, Ledger::of(self.settings));
        let mut owner = match occasion {
            Occasion::Command => leases.acquire(Lock::Table(target)).await?,
            _ => leases.acquire_now(Lock::Table(target)).await?,
        };
        let Ownership { conn, fence } = &mut owner;
        let (listed, started_at) = (promptly(ledger.list(conn)).await?, promptly(state::clock(conn)).await?);
        let is_wanted = |(now, state): &(TableRow, State)| {
            now == row
                && (occasion != Occasion::Timetable
                    || due_at(self.settings, row, state, started_at) <= started_at)
        };
        if occasion == Occasion::Timetable && !listed.iter().any(is_wanted) {
            owner.release().await;
            return Ok(Synced::default());
        }

        let (lost, pid) = (fence.lost(), fence.pid());
        let work = async {
            let definition = row.definition(listed.iter().map(|(row, _)| row))?;
            let synced = priority::prevail(db, pid, run(self, conn, &definition)).await?;
            ledger.conclude(conn, target, started_at, Ok(synced.rows_copied)).await.map(|()| synced)
        };
        let outcome = tokio::select! {
            outcome = work => outcome,
            error = lost => Err(error),
        };
        match &outcome {
            Ok(synced) => {
                match synced.inserted + synced.updated + synced.deleted {
                    0 => tracing::debug!("{synced}"),
                    _ => tracing::info!("{synced}"),
                }
                owner.release().await;
            }
            Err(error) => {
                // Closing the connection is the surest way to roll back.
                drop(owner);
                let text = retry::explain(error);
                let record = async {
                    ledger.conclude(&mut *db.pool().acquire().await?, target, started_at, Err(&text)).await
                };
                if let Err(error) = promptly(record).await {
                    tracing::debug!("cannot record the failure: {error}");
                }
            }
        }
        jobs::note(db, Job::Table(target), outcome.as_ref().err()).await;
        outcome
    }
}

pub(super) fn unlisted(source_table: &str) -> Error {
    refusal(format!("{source_table} is no longer in migration_tables"))
}

/// Reads the list, on a connection whose lock shows that a daemon follows this source.
struct Poller<'a> {
    source: Source<'a>,
    conn: Option<PgConnection>,
    retention_applied: Option<Instant>,
}

impl Poller<'_> {
    /// The tables that are due, those that have waited longest first.
    async fn due(&mut self) -> Result<Vec<(TableRow, State)>> {
        let (settings, db) = (self.source.settings, &self.source.warehouse.db);
        let is_first = self.retention_applied.is_none();
        let mut conn = match self.conn.take() {
            Some(conn) => conn,
            None => {
                if is_first {
                    state::set_up(db, settings).await?;
                }
                let mut conn = db.connect("tables").await?;
                let present = sqlx::query("SELECT pg_advisory_lock_shared($1)");
                promptly(present.bind(Lock::Source(&settings.state_schema).key(db)).execute(&mut conn))
                    .await?;
                conn
            }
        };
        let mut tables = promptly(Ledger::of(settings).list(&mut conn)).await?;
        let now = promptly(state::clock(&mut conn)).await?;
        if is_first {
            self.source.mention_if_empty(tables.len());
        }
        if self.retention_applied.is_none_or(|at| at.elapsed() > RETENTION_INTERVAL) {
            log::apply_retention(db, &mut conn).await?;
            self.retention_applied = Some(Instant::now());
        }
        self.conn = Some(conn);
        tables.retain(|(row, state)| row.is_enabled() && due_at(settings, row, state, now) <= now);
        tables.sort_by_key(|(_, state)| state.last_run_at);
        Ok(tables)
    }
}
