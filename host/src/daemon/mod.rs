//! Wiring and shutdown.

mod audit;
mod handlers;
mod reload;
mod running;
mod views;
mod warehouses;

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::signal::unix::Signal;
use tokio::sync::{Mutex, OnceCell, watch};
use tokio_util::sync::CancellationToken;

use crate::config::{
    DatabaseSettings, ExchangeSettings, Mode, ScheduleSettings, Settings, SqlServerSettings, keys,
};
use crate::error::{Error, ErrorKind, Result};
use crate::jobs::{self, JobContext};
use crate::sources::onec::Base;
use crate::sources::onec::damage::DamageJob;
use crate::sources::onec::exchange::{ExchangeJob, find_node};
use crate::sources::onec::load::{Loader, queue, schedule};
use crate::sources::onec::state::nodes::NodeRecord;
use crate::sources::onec::state::retention::RetentionJob;
use crate::sources::sqlserver;
use crate::warehouse::Warehouse;
use audit::AuditJob;
pub use handlers::load_handlers;
pub use reload::LoadSettings;
use reload::{CurrentSettings, Reloader};
use running::RunningJobs;
use views::ViewsPart;
pub use views::update_views;
use warehouses::Warehouses;
pub use warehouses::{open_warehouse, open_warehouse_to_report};

/// How long an exchange that cannot reach 1C waits for the warehouse, to record that there.
const RECORD_TIMEOUT: Duration = Duration::from_secs(3);
const OPENED_POLL: Duration = Duration::from_millis(500);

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
    /// A single cycle also runs the queued loads, and the schedules and audits that are due.
    pub with_loads: bool,
    /// Empty means all of them.
    pub only: Vec<Part>,
}

impl RunOptions {
    fn includes(&self, part: Part) -> bool {
        self.only.is_empty() || self.only.contains(&part)
    }
}

/// Each job has its own copy, with the settings of its start.
#[derive(Clone)]
pub struct Daemon {
    settings: Arc<Settings>,
    bases: Vec<Arc<Base>>,
    current: watch::Sender<CurrentSettings>,
    options: RunOptions,
    /// For each exchange, as of the start: it names no node, and only gives its base to schedules.
    is_only_for_schedules: Vec<bool>,
    /// For each exchange. A job that starts again must not fail as a wrong setting does at the start.
    nodes: Arc<[OnceCell<NodeRecord>]>,
    warehouses: Arc<Warehouses>,
    /// The schemas whose retention job has been started.
    retention_started: Arc<Mutex<HashSet<Option<String>>>>,
    process_stop: CancellationToken,
    /// In a job's copy, it also stops that job alone.
    stop: CancellationToken,
}

impl Daemon {
    /// Checks the settings, and connects to nothing. It cancels `stop` when a job fails for good.
    pub fn new(settings: &Settings, options: RunOptions, stop: &CancellationToken) -> Result<Self> {
        if settings.exchanges.is_empty() && settings.sqlservers.is_empty() && options.only != [Part::Handlers]
        {
            return Err(keys::ODATA_URL.key.missing());
        }
        if options.mode == Mode::Once && options.only == [Part::Loads] && !options.with_loads {
            return Err(Error::settings(
                "a single cycle runs no full load: add --loads, or use `pritok full-load`",
            ));
        }
        let is_only_for_schedules = |exchange: &ExchangeSettings| {
            exchange.plan.is_none()
                && exchange.node.is_none()
                && schedules_of(settings, exchange).next().is_some()
        };
        let is_only_for_schedules = settings.exchanges.iter().map(is_only_for_schedules).collect();
        let bases: Vec<_> = Base::of_all(&settings.exchanges)?.into_iter().map(Arc::new).collect();
        let settings = Arc::new(settings.clone());
        Ok(Self {
            current: watch::Sender::new(CurrentSettings {
                settings: settings.clone(),
                bases: bases.clone(),
                file_text: Vec::new(),
            }),
            nodes: bases.iter().map(|_| OnceCell::new()).collect(),
            settings,
            bases,
            options,
            is_only_for_schedules,
            warehouses: Arc::default(),
            retention_started: Arc::default(),
            process_stop: stop.clone(),
            stop: stop.clone(),
        })
    }

    /// From now on, applies the settings again when their file changes, and on `hangup`.
    pub fn reload_settings(&self, load: LoadSettings, hangup: Signal) -> watch::Receiver<CurrentSettings> {
        let (current, warehouses, stop) = (self.current.clone(), self.warehouses.clone(), self.stop.clone());
        let reloader =
            Reloader { load, current, warehouses, reads_sources: self.options.only != [Part::Handlers] };
        drop(jobs::spawn(async move || Ok(stop.run_until_cancelled(reloader.run(hangup)).await)));
        self.current.subscribe()
    }

    pub async fn run(&self) -> Result<()> {
        let (mut running, mut changes) = (RunningJobs::default(), self.current.subscribe());
        changes.mark_changed();
        let mut result = Ok(());
        loop {
            tokio::select! {
                biased;
                Ok(()) = changes.changed() => {
                    let CurrentSettings { settings, bases, .. } = changes.borrow_and_update().clone();
                    running.begin_change();
                    result = result.and(Self { settings, bases, ..self.clone() }.start_parts(&mut running).await);
                    running.end_change();
                }
                finished = running.next_finished() => match finished {
                    Some(finished) => result = self.add_result(result, finished),
                    None => break,
                },
            }
        }
        self.warehouses.close().await;
        result
    }

    async fn start_parts(&self, running: &mut RunningJobs) -> Result<()> {
        let mode = self.options.mode;
        if self.options.includes(Part::Replication) {
            self.start_replication(running);
        }
        // In a single cycle each part runs after the one before it, even if that has failed.
        let mut result = self.finish_cycle(running).await;
        if !result.as_ref().is_err_and(|error| error.kind() == ErrorKind::DatabaseUnreachable) {
            self.start_checks(running);
        }
        result = result.and(self.finish_cycle(running).await);
        if self.options.includes(Part::Loads) && (mode == Mode::Loop || self.options.with_loads) {
            self.start_schedules(running);
            result = result.and(self.finish_cycle(running).await);
            self.start_audits(running);
            result = result.and(self.finish_cycle(running).await);
            self.start_queues(running);
            result = result.and(self.finish_cycle(running).await);
        }
        for part in ViewsPart::ALL.into_iter().filter(|_| self.options.only != [Part::Handlers]) {
            if !result.as_ref().is_err_and(|error| error.kind() == ErrorKind::DatabaseUnreachable) {
                self.start_views(running, part);
            }
            result = result.and(self.finish_cycle(running).await);
        }
        if self.options.includes(Part::Handlers) {
            self.start(running, "handlers".to_owned(), async move |daemon| {
                handlers::run(&daemon.current, &daemon.warehouses, mode, &daemon.stop).await
            });
        }
        result
    }

    fn start_replication(&self, running: &mut RunningJobs) {
        for (at, (exchange, base)) in
            self.settings.exchanges.iter().cloned().zip(self.bases.clone()).enumerate()
        {
            if !self.is_only_for_schedules[at] {
                let _span =
                    tracing::error_span!("exchange", plan = %exchange.plan.as_deref().unwrap_or_default())
                        .entered();
                let key = key_of(&format!("exchange {at}"), &exchange);
                self.start(running, key, async move |daemon| {
                    daemon.read_exchange(at, &exchange, &base).await
                });
            }
        }
        for source in self.settings.sqlservers.clone() {
            let key = format!("sqlserver {}", source.state_schema);
            self.start(running, key, async move |daemon| daemon.copy_tables(&source).await);
        }
    }

    /// The first exchange of each schema, which gives its base to the other jobs of that schema.
    fn first_exchanges(&self) -> impl Iterator<Item = (Arc<ExchangeSettings>, Arc<Base>)> {
        let mut schemas = HashSet::new();
        let exchanges = self.settings.exchanges.iter().zip(&self.bases);
        let first = exchanges.filter(move |(exchange, _)| schemas.insert(&exchange.database.schema));
        first.map(|(exchange, base)| (Arc::new(exchange.clone()), base.clone()))
    }

    fn start_checks(&self, running: &mut RunningJobs) {
        for (exchange, _) in self.first_exchanges().filter(|_| self.options.only != [Part::Handlers]) {
            self.start(running, key_of("checks", &exchange), async move |daemon| {
                // Wrong settings of 1C must leave the database as it is, so another job opens the warehouse.
                let Some(Warehouse { db, leases }) = daemon.opened(&exchange.database).await else {
                    return Ok(());
                };
                let mut job = DamageJob { db: &db, poll_interval: exchange.poll_interval };
                jobs::run(&mut job, JobContext::new(&leases, daemon.options.mode, &daemon.stop)).await
            });
        }
    }

    fn start_views(&self, running: &mut RunningJobs, part: ViewsPart) {
        let mut schemas = HashSet::new();
        for database in self.settings.filled().filter(|database| schemas.insert(&database.schema)).cloned() {
            let (exchange, base) = self
                .first_exchanges()
                .find(|(exchange, _)| exchange.database.schema == database.schema)
                .unzip();
            let name = format!("{part:?} {:?}", database.schema);
            self.start(
                running,
                exchange.map_or(name.clone(), |exchange| key_of(&name, &exchange)),
                async move |daemon| {
                    let Some(warehouse) = daemon.opened(&database).await else { return Ok(()) };
                    part.run(&warehouse, (&database, base.as_deref()), daemon.options.mode, &daemon.stop)
                        .await
                },
            );
        }
    }

    fn start_schedules(&self, running: &mut RunningJobs) {
        for (exchange, base) in self.first_exchanges() {
            for one in schedules_of(&self.settings, &exchange).cloned() {
                let (exchange, base) = (exchange.clone(), base.clone());
                let _span = tracing::error_span!("schedule", name = %one.name).entered();
                self.start(
                    running,
                    key_of(&format!("schedule {}", one.text), &exchange),
                    async move |daemon| match (&daemon.loader(exchange, base).await?, daemon.options.mode) {
                        (loader, Mode::Loop) => schedule::run(loader, &one).await,
                        (loader, Mode::Once) => schedule::run_if_due(loader, &one).await,
                    },
                );
            }
        }
    }

    fn start_audits(&self, running: &mut RunningJobs) {
        let Some(audit) = &self.settings.audit else { return };
        let mut schemas = HashSet::new();
        for database in self.settings.filled().filter(|database| schemas.insert(&database.schema)).cloned() {
            let base =
                self.first_exchanges().find(|(exchange, _)| exchange.database.schema == database.schema);
            let (audit, _span) = (audit.clone(), tracing::error_span!("audit").entered());
            let of_tables = format!("audit {:?}", database.schema);
            let key = base.as_ref().map_or(of_tables, |(exchange, _)| key_of("audit", exchange));
            self.start(running, key, async move |daemon| {
                let (settings, warehouse) = (&daemon.settings, daemon.open_for_source(&database).await?);
                let context = JobContext::new(&warehouse.leases, daemon.options.mode, &daemon.stop);
                let mut job =
                    AuditJob { settings, audit: &audit, warehouse, base: base.unzip().1, next_run: None };
                jobs::run(&mut job, context).await
            });
        }
    }

    fn start_queues(&self, running: &mut RunningJobs) {
        let workers = self.settings.full_load_workers;
        for (exchange, base) in self.first_exchanges() {
            self.start(running, key_of("queue", &exchange), async move |daemon| {
                match (&daemon.loader(exchange, base).await?, daemon.options.mode) {
                    (loader, Mode::Loop) => queue::run(loader, workers).await,
                    (loader, Mode::Once) => queue::run_once(loader, workers).await?.check(),
                }
            });
        }
    }

    async fn finish_cycle(&self, running: &mut RunningJobs) -> Result<()> {
        let mut result = Ok(());
        while self.options.mode == Mode::Once
            && let Some(finished) = running.next_finished().await
        {
            result = self.add_result(result, finished);
        }
        result
    }

    /// The warehouse once another job has opened it. `None` if a single cycle has not, or after the stop.
    async fn opened(&self, settings: &DatabaseSettings) -> Option<Warehouse> {
        loop {
            let warehouse = self.warehouses.get(settings).await;
            if warehouse.is_some() || self.options.mode == Mode::Once {
                return warehouse;
            }
            self.stop.run_until_cancelled(tokio::time::sleep(OPENED_POLL)).await?;
        }
    }

    fn start(
        &self,
        running: &mut RunningJobs,
        key: String,
        job: impl AsyncFnOnce(&Self) -> Result<()> + Send + 'static,
    ) {
        let daemon = Self { stop: self.process_stop.child_token(), ..self.clone() };
        running.start(key, daemon.stop.clone(), async move || job(&daemon).await);
    }

    /// Keeps the first error. In a loop a job ends with one only when no retry can help, and that stops the others.
    fn add_result(&self, earlier: Result<()>, finished: Result<()>) -> Result<()> {
        if finished.is_err() && self.options.mode == Mode::Loop {
            self.process_stop.cancel();
        }
        if let (Err(_), Err(error)) = (&earlier, &finished) {
            tracing::error!("{}", error.explain());
        }
        earlier.and(finished)
    }

    async fn read_exchange(&self, at: usize, settings: &ExchangeSettings, base: &Base) -> Result<()> {
        let RunOptions { mode, acknowledge: should_acknowledge, .. } = self.options;
        let reachable_db = async || {
            let opening = tokio::time::timeout(RECORD_TIMEOUT, self.warehouses.try_open(&settings.database));
            Some(opening.await.ok()?.ok()?.db)
        };
        let finding = || find_node(settings, base, mode, &self.stop, reachable_db);
        let record = self.nodes[at].get_or_try_init(finding).await?.clone();
        let Warehouse { db, leases } = self.open_for_source(&settings.database).await?;
        let mut job =
            ExchangeJob { settings, base, db: &db, record, should_acknowledge, described: Weak::new() };
        jobs::run(&mut job, JobContext::new(&leases, mode, &self.stop)).await
    }

    async fn loader(&self, settings: Arc<ExchangeSettings>, base: Arc<Base>) -> Result<Loader> {
        let warehouse = self.open_for_source(&settings.database).await?;
        Ok(Loader { settings, base, warehouse, stop: self.stop.clone() })
    }

    async fn copy_tables(&self, settings: &SqlServerSettings) -> Result<()> {
        let warehouse = self.open_for_source(&settings.database).await?;
        sqlserver::SqlServerSource { settings, warehouse: &warehouse }
            .replicate(self.options.mode, &self.stop)
            .await
    }

    /// The first source that opens a warehouse also starts its retention job. A single cycle waits for that.
    async fn open_for_source(&self, settings: &DatabaseSettings) -> Result<Warehouse> {
        let mode = self.options.mode;
        let warehouse = self.warehouses.open(settings, mode, &self.stop).await?;
        if self.retention_started.lock().await.insert(settings.schema.clone()) {
            let (db, context) =
                (warehouse.db.clone(), JobContext::new(&warehouse.leases, mode, &self.process_stop));
            let retention = jobs::spawn(async move || jobs::run(&mut RetentionJob(&db), context).await);
            if mode == Mode::Once {
                retention.await?;
            }
        }
        Ok(warehouse)
    }
}

fn schedules_of<'a>(
    settings: &'a Settings,
    exchange: &ExchangeSettings,
) -> impl Iterator<Item = &'a ScheduleSettings> {
    settings.schedules.iter().filter(|schedule| schedule.schema == exchange.database.schema)
}

/// A job of 1C starts again under new exclusions.
fn key_of(job: &str, exchange: &ExchangeSettings) -> String {
    format!("{job} {:?} {:?}", exchange.database.schema, exchange.exclusions)
}
