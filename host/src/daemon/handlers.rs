//! Running the plugins, the marts and the outputs of the config folder: until the stop, or in a single cycle until none is due.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::reload::{self, CurrentSettings};
use super::warehouses::Warehouses;
use crate::config::{FILE_NAME, Mode, Settings};
use crate::error::{Error, Result};
use crate::handlers::marts::MartFolder;
use crate::handlers::outputs::OutputSet;
use crate::handlers::wasm::PluginFolder;
use crate::handlers::{self, HandlerInstance, RunningHandlers, failure};
use crate::jobs::{JobId, JobKind, health};
use crate::postgres::Database;
use crate::warehouse::Warehouse;

const SCAN_INTERVAL: Duration = Duration::from_millis(500);
/// How often a mart's tables and views are checked for changes that send no signal.
const MART_CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// How often the outputs look for new tables.
const TABLE_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Between attempts to open a handler's schema.
const RETRY_DELAY: Duration = Duration::from_secs(5);

type Ready = Vec<(Arc<HandlerInstance>, Warehouse)>;

pub async fn run(
    current: &watch::Sender<CurrentSettings>,
    warehouses: &Warehouses,
    mode: Mode,
    stop: &CancellationToken,
) -> Result<()> {
    let settings = current.borrow().settings.clone();
    let db = warehouses.open(&settings.database, mode, stop).await?.db;
    let mut scanner = FolderScanner::new(settings.clone(), warehouses, mode)?;
    let mut reports = [
        FolderHealth::new(JobKind::Plugins, &settings.handlers.plugins_dir),
        FolderHealth::new(JobKind::Marts, &settings.handlers.marts_dir),
        FolderHealth::new(JobKind::Outputs, &settings.config_dir.join(FILE_NAME)),
    ];
    let (mut running, mut done, mut failures) = (RunningHandlers::new(stop), Ready::new(), Vec::new());
    while let Some((mut ready, problems)) = stop.run_until_cancelled(scanner.scan()).await {
        // A plugin that comes together with its `[[handler]]` must not first run without it, under the daemon's login.
        let is_latest = mode == Mode::Once || reload::is_latest(&scanner.opener.settings, current).await;
        // Together, so that their timeouts do not add up while the warehouse is down.
        let changed = reports.iter_mut().zip(problems).filter(|_| is_latest);
        join_all(Vec::from_iter(changed.map(|(report, problems)| report.record(&db, problems)))).await;
        if mode == Mode::Loop {
            if is_latest {
                running.set(ready);
            }
            stop.run_until_cancelled(tokio::time::sleep(SCAN_INTERVAL)).await;
            scanner.set_settings(current.borrow().settings.clone());
            continue;
        }
        // A mart can be loaded only after the marts that it reads have been built.
        if ready.iter().all(|(handler, _)| done.iter().any(|(earlier, _)| Arc::ptr_eq(earlier, handler))) {
            failures.extend(reports.iter().filter_map(FolderHealth::failure));
            return failures.into_iter().next().map_or(Ok(()), Err);
        }
        let due = due_in_next_pass(&ready, &done).await?;
        failures.extend(handlers::run_once(&due, stop).await.err());
        done.append(&mut ready);
    }
    running.finish().await;
    Ok(())
}

/// The handlers that are new, and those that waited for a table.
async fn due_in_next_pass(ready: &Ready, done: &Ready) -> Result<Ready> {
    let mut due = Ready::new();
    for (handler, warehouse) in ready {
        if !done.iter().any(|(earlier, _)| Arc::ptr_eq(earlier, handler))
            || handlers::control::is_due(&warehouse.db, &handler.name).await?
        {
            due.push((handler.clone(), warehouse.clone()));
        }
    }
    Ok(due)
}

/// For a command: the handlers that can run, and what is wrong with the rest.
pub async fn load_handlers(settings: &Settings) -> Result<(Ready, Vec<String>)> {
    let warehouses = Warehouses::default();
    let (ready, problems) =
        FolderScanner::new(Arc::new(settings.clone()), &warehouses, Mode::Once)?.scan().await;
    Ok((ready, problems.concat()))
}

struct FolderScanner<'a> {
    plugins: PluginFolder,
    marts: MartFolder,
    outputs: OutputSet,
    opener: SchemaOpener<'a>,
}

impl<'a> FolderScanner<'a> {
    fn new(settings: Arc<Settings>, warehouses: &'a Warehouses, mode: Mode) -> Result<Self> {
        let check_interval = if mode == Mode::Loop { MART_CHECK_INTERVAL } else { Duration::ZERO };
        Ok(Self {
            plugins: PluginFolder::new(&settings.handlers)?,
            marts: MartFolder::new(&settings.handlers, check_interval),
            outputs: OutputSet::new(check_interval.min(TABLE_CHECK_INTERVAL)),
            opener: SchemaOpener { settings, warehouses, failed: HashMap::new() },
        })
    }

    fn set_settings(&mut self, settings: Arc<Settings>) {
        if Arc::ptr_eq(&settings, &self.opener.settings) {
            return;
        }
        self.plugins.set_settings(&settings.handlers);
        if !settings.handlers.has_same_defaults(&self.opener.settings.handlers) {
            self.marts = MartFolder::new(&settings.handlers, MART_CHECK_INTERVAL);
            self.outputs = OutputSet::new(TABLE_CHECK_INTERVAL);
        }
        self.opener.settings = settings;
    }

    /// Gives the handlers that can run, each with its warehouse, and the problems of the plugins, the marts and the outputs.
    async fn scan(&mut self) -> (Ready, [Vec<String>; 3]) {
        self.plugins.scan().await;
        self.marts.scan(async |schema| Ok(self.opener.open(schema).await?.db)).await;
        let settings = self.opener.settings.clone();
        self.outputs.scan(&settings, async |schema| Ok(self.opener.open(schema).await?.db)).await;
        let (mut ready, mut problems) =
            (Ready::new(), [self.plugins.problems(), self.marts.problems(), self.outputs.problems()]);
        for (handlers, problems) in [self.plugins.handlers(), self.marts.handlers(), self.outputs.handlers()]
            .into_iter()
            .zip(&mut problems)
        {
            for handler in handlers {
                let HandlerInstance { name, options, .. } = &*handler;
                if let Some((other, _)) = ready.iter().find(|(other, _)| other.name == *name) {
                    problems.push(format!(
                        "cannot load {}: the handler from {} is named {name} too. Rename one",
                        options.file, other.options.file
                    ));
                    continue;
                }
                match self.opener.open(options.schema.as_deref()).await {
                    Ok(warehouse) => ready.push((handler, warehouse)),
                    Err(error) => {
                        problems.push(format!("cannot open the `schema` of {name}: {}", error.explain()))
                    }
                }
            }
        }
        (ready, problems)
    }
}

struct SchemaOpener<'a> {
    settings: Arc<Settings>,
    warehouses: &'a Warehouses,
    /// The time and the error of the last failed attempt to open each.
    failed: HashMap<Option<String>, (Instant, Error)>,
}

impl SchemaOpener<'_> {
    async fn open(&mut self, schema: Option<&str>) -> Result<Warehouse> {
        let database = self.settings.database_in(schema);
        if let Some((_, error)) =
            self.failed.get(&database.schema).filter(|(at, _)| at.elapsed() < RETRY_DELAY)
        {
            return Err(error.clone());
        }
        let opened = self.warehouses.try_open(&database).await;
        if let Err(error) = &opened {
            self.failed.insert(database.schema, (Instant::now(), error.clone()));
        }
        opened
    }
}

struct FolderHealth {
    id: JobId,
    /// As of the last scan.
    problems: Option<Vec<String>>,
}

impl FolderHealth {
    fn new(kind: JobKind, dir: &Path) -> Self {
        Self { id: JobId(kind, dir.to_string_lossy().into_owned()), problems: None }
    }

    /// The default warehouse keeps it.
    async fn record(&mut self, db: &Database, problems: Vec<String>) {
        if self.problems.as_ref() == Some(&problems) {
            return;
        }
        let earlier = self.problems.take().unwrap_or_default();
        for problem in problems.iter().filter(|problem| !earlier.contains(problem)) {
            tracing::error!("{problem}");
        }
        let error = (!problems.is_empty()).then(|| failure(problems.join("\n")));
        health::record(db, &self.id, SCAN_INTERVAL, error.as_ref()).await;
        self.problems = Some(problems);
    }

    fn failure(&self) -> Option<Error> {
        let kind = match self.id.0 {
            JobKind::Marts => "mart",
            JobKind::Outputs => "output",
            _ => "plugin",
        };
        self.problems
            .iter()
            .any(|problems| !problems.is_empty())
            .then(|| failure(format!("not every {kind} could be loaded")))
    }
}
