//! Wiring and shutdown.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, join_all};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::config::{ExchangeSettings, Mode, ScheduleSettings, Settings, SqlServerSettings, missing};
use crate::database::DatabaseSettings;
use crate::error::Result;
use crate::http;
use crate::onec::Base;
use crate::onec::exchange::Exchange;
use crate::onec::load::{Loader, queue, schedule};
use crate::plugins;
use crate::retry::{self, Backoff};
use crate::sqlserver;
use crate::warehouse::Warehouse;

/// The parts of the daemon, each of which can have a process of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Part {
    Replication,
    Loads,
    Handlers,
}

#[derive(Debug, Clone)]
pub struct RunOptions {
    pub mode: Mode,
    pub acknowledge: bool,
    /// Empty means all of them.
    pub only: Vec<Part>,
}

impl RunOptions {
    fn includes(&self, part: Part) -> bool {
        self.only.is_empty() || self.only.contains(&part)
    }
}

/// Opens each schema's warehouse once, for all the jobs that use it.
#[derive(Default)]
struct Warehouses(Mutex<HashMap<Option<String>, Warehouse>>);

impl Warehouses {
    /// In a loop, an unreachable database is waited for. `None` means that the daemon is stopping.
    async fn open(
        &self,
        settings: &DatabaseSettings,
        mode: Mode,
        stop: &CancellationToken,
    ) -> Result<Option<Warehouse>> {
        let mut open = self.0.lock().await;
        let mut backoff = Backoff::new(Duration::from_secs(5));
        while !open.contains_key(&settings.schema) {
            match stop.run_until_cancelled(Warehouse::open(settings)).await {
                None => return Ok(None),
                Some(Ok(warehouse)) => drop(open.insert(settings.schema.clone(), warehouse)),
                Some(Err(error)) if mode == Mode::Once => return Err(error),
                Some(Err(error)) => backoff.endure(error, stop).await?,
            }
        }
        Ok(open.get(&settings.schema).cloned())
    }

    /// Makes one short attempt, and waits for no other job's.
    async fn at_hand(&self, settings: &DatabaseSettings, stop: &CancellationToken) -> Option<Warehouse> {
        let opening = self.open(settings, Mode::Once, stop);
        tokio::time::timeout(Duration::from_secs(3), opening).await.ok()?.ok()?
    }

    async fn close(&self) {
        for warehouse in self.0.lock().await.values() {
            warehouse.db.close().await;
        }
    }
}

pub async fn run(settings: &Settings, options: &RunOptions, stop: &CancellationToken) -> Result<()> {
    if settings.exchanges.is_empty() && settings.sqlservers.is_empty() && options.only != [Part::Handlers] {
        return Err(missing("odata_url"));
    }
    let bases = Base::of_all(&settings.exchanges)?;
    let daemon = Daemon { options, warehouses: Warehouses::default(), stop: stop.child_token() };
    if options.mode == Mode::Loop {
        http::start(settings, &daemon.stop).await?;
    }

    let (mut jobs, mut loaded_schemas) = (Vec::new(), HashSet::new());
    for (exchange, base) in settings.exchanges.iter().zip(&bases) {
        let schema = &exchange.database.schema;
        let schedules: Vec<_> =
            settings.schedules.iter().filter(|schedule| schedule.schema == *schema).collect();
        let is_for_schedules = exchange.plan.is_none() && exchange.node.is_none() && !schedules.is_empty();
        if options.includes(Part::Replication) && !is_for_schedules {
            jobs.push(daemon.replicate(exchange, base).boxed_local());
        }
        if options.includes(Part::Loads) && options.mode == Mode::Loop && loaded_schemas.insert(schema) {
            jobs.push(daemon.load(exchange, base, schedules, settings.full_load_workers).boxed_local());
        }
    }
    for source in settings.sqlservers.iter().filter(|_| options.includes(Part::Replication)) {
        jobs.push(daemon.copy_tables(source).boxed_local());
    }
    let mut handlers =
        Vec::from_iter(options.includes(Part::Handlers).then(|| daemon.handle(settings).boxed_local()));
    if options.mode == Mode::Loop {
        jobs.append(&mut handlers);
    }
    // In a single cycle the handlers come after the sources, whatever became of those.
    let outcome = daemon.run_all(jobs).await.and(daemon.run_all(handlers).await);
    daemon.warehouses.close().await;
    outcome
}

struct Daemon<'a> {
    options: &'a RunOptions,
    warehouses: Warehouses,
    stop: CancellationToken,
}

impl Daemon<'_> {
    /// Gives the first failure. In a loop a job fails only when no retry can help, which stops the others.
    async fn run_all(&self, jobs: Vec<LocalBoxFuture<'_, Result<()>>>) -> Result<()> {
        let stopping = |outcome: &Result<()>| {
            if outcome.is_err() && self.options.mode == Mode::Loop {
                self.stop.cancel();
            }
        };
        let outcomes = join_all(jobs.into_iter().map(|job| job.inspect(stopping))).await;
        let mut failures = outcomes.into_iter().filter_map(Result::err);
        let first = failures.next();
        failures.for_each(|error| tracing::error!("{}", retry::explain(&error)));
        first.map_or(Ok(()), Err)
    }

    async fn load(
        &self,
        settings: &ExchangeSettings,
        base: &Base,
        schedules: Vec<&ScheduleSettings>,
        workers: usize,
    ) -> Result<()> {
        let Some(warehouse) = self.warehouses.open(&settings.database, Mode::Loop, &self.stop).await? else {
            return Ok(());
        };
        let loader = Loader { settings, base, warehouse: &warehouse, stop: &self.stop };
        let timetables = schedules.iter().map(|one| {
            schedule::follow(loader, one).instrument(tracing::error_span!("schedule", name = %one.name))
        });
        tokio::join!(queue::work(loader, workers), join_all(timetables));
        Ok(())
    }

    async fn copy_tables(&self, settings: &SqlServerSettings) -> Result<()> {
        let mode = self.options.mode;
        let Some(warehouse) = self.warehouses.open(&settings.database, mode, &self.stop).await? else {
            return Ok(());
        };
        sqlserver::Source { settings, warehouse: &warehouse }.replicate(mode, &self.stop).await
    }

    async fn handle(&self, settings: &Settings) -> Result<()> {
        let mode = self.options.mode;
        let open = |database| async move { self.warehouses.open(&database, mode, &self.stop).await };
        plugins::run_handlers(settings, open, mode, &self.stop).await
    }

    async fn replicate(&self, settings: &ExchangeSettings, base: &Base) -> Result<()> {
        let RunOptions { mode, acknowledge, .. } = *self.options;
        let replicating = async {
            let at_hand = async || self.warehouses.at_hand(&settings.database, &self.stop).await;
            let Some(exchange) = Exchange::find(settings, base, mode, &self.stop, at_hand).await? else {
                return Ok(());
            };
            let Some(warehouse) = self.warehouses.open(&settings.database, mode, &self.stop).await? else {
                return Ok(());
            };
            exchange.follow(&warehouse, acknowledge).await
        };
        replicating
            .instrument(
                tracing::error_span!("exchange", plan = %settings.plan.as_deref().unwrap_or_default()),
            )
            .await
    }
}
