//! Wiring and shutdown.

use std::collections::HashMap;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use crate::config::{Mode, Settings};
use crate::database::DatabaseSettings;
use crate::error::Result;
use crate::plugins;
use crate::retry::Backoff;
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

    async fn close(&self) {
        for warehouse in self.0.lock().await.values() {
            warehouse.db.close().await;
        }
    }
}

pub async fn run(settings: &Settings, options: &RunOptions, stop: &CancellationToken) -> Result<()> {
    let warehouses = Warehouses::default();
    if options.includes(Part::Handlers) {
        let warehouses = &warehouses;
        let open = |database| async move { warehouses.open(&database, options.mode, stop).await };
        plugins::run_handlers(settings, open, options.mode, stop).await?;
    }
    warehouses.close().await;
    Ok(())
}
