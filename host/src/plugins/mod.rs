//! Plugins: WebAssembly components in the plugins folder, loaded and confined by wasmtime.

mod bindings;
mod cache;
mod convert;
mod folder;
mod guest;
mod http;
mod imports;
mod install;
mod loader;
mod memory;
mod output;
pub mod scaffold;

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

pub use folder::{Folder, Listed};
pub use install::install;
pub use loader::{Code, Loader};

use crate::config::{Mode, Settings};
use crate::database::DatabaseSettings;
use crate::error::Result;
use crate::handlers::{self, Crew, Handler, failure};
use crate::warehouse::Warehouse;
use crate::warehouse::state::jobs::{self, Job};

/// The folder is polled, since file events do not cross every bind mount.
const SCAN_INTERVAL: Duration = Duration::from_millis(500);

/// Runs the handlers in the plugins folder: until the stop, or in once mode until none is due.
/// `open` gives a warehouse, or `None` when the daemon is stopping.
pub async fn run_handlers<F: Future<Output = Result<Option<Warehouse>>>>(
    settings: &Settings,
    open: impl Fn(DatabaseSettings) -> F,
    mode: Mode,
    stop: &CancellationToken,
) -> Result<()> {
    let Some(home) = open(settings.database.clone()).await? else { return Ok(()) };
    let mut folder = Folder::new(&settings.handlers)?;
    let mut crew = Crew::new(stop);
    let (mut reported, mut is_first) = (Vec::new(), true);
    while stop.run_until_cancelled(folder.scan()).await.is_some() {
        let problems = folder.problems();
        for problem in problems.iter().filter(|problem| !reported.contains(*problem)) {
            tracing::error!("{problem}");
        }
        if std::mem::take(&mut is_first) || problems != reported {
            let error = (!problems.is_empty()).then(|| failure(problems.join("\n")));
            let folder = settings.handlers.plugins_dir.to_string_lossy();
            jobs::note(&home.db, Job::Plugins(&folder), error.as_ref()).await;
        }
        reported = problems;

        let mut placed: Vec<(Arc<Handler>, Warehouse)> = Vec::new();
        for handler in folder.handlers() {
            let warehouse = open(settings.database_in(handler.instance.schema.as_deref())).await?;
            placed.extend(warehouse.map(|warehouse| (handler, warehouse)));
        }
        if mode == Mode::Once {
            handlers::run_once(&placed, stop).await?;
            return if reported.is_empty() {
                Ok(())
            } else {
                Err(failure("not every plugin could be loaded"))
            };
        }
        crew.set(placed);
        stop.run_until_cancelled(tokio::time::sleep(SCAN_INTERVAL)).await;
    }
    crew.finish().await;
    Ok(())
}
