//! The handlers of all outputs. One starts again when its settings change, or the tables that they name.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::handler::OutputHandler;
use super::output::Output;
use crate::config::{OutputSettings, Settings};
use crate::error::Result;
use crate::handlers::{Description, HandlerInstance, SendableTables};
use crate::postgres::Database;

pub struct OutputSet {
    /// The shortest time between two searches for new tables.
    interval: Duration,
    /// By name.
    entries: BTreeMap<String, Entry>,
    problems: Vec<String>,
}

struct Entry {
    output: Arc<Output>,
    instance: Arc<HandlerInstance>,
    listed_at: Instant,
}

impl OutputSet {
    pub fn new(interval: Duration) -> Self {
        Self { interval, entries: BTreeMap::new(), problems: Vec::new() }
    }

    /// `open` gives the warehouse in a schema.
    pub async fn scan(
        &mut self,
        settings: &Settings,
        mut open: impl AsyncFnMut(Option<&str>) -> Result<Database>,
    ) {
        let wanted = &settings.handlers.outputs;
        self.entries.retain(|_, entry| wanted.contains(&entry.output.settings));
        self.problems.clear();
        for output in wanted {
            if self.entries.get(&output.name).is_some_and(|entry| entry.listed_at.elapsed() < self.interval) {
                continue;
            }
            let listed =
                async { self.update(output, settings, &open(output.schema.as_deref()).await?).await };
            if let Err(error) = listed.await {
                self.problems.push(format!(
                    "cannot list the tables of the output {}: {}",
                    output.name,
                    error.explain()
                ));
            }
        }
    }

    async fn update(&mut self, own: &OutputSettings, settings: &Settings, db: &Database) -> Result<()> {
        let sendable = SendableTables::read(db).await?;
        let tables = sendable.matching(&own.tables);
        let on = if tables.is_empty() { own.tables.clone() } else { tables.clone() };
        let output = match self.entries.get_mut(&own.name) {
            Some(Entry { instance, listed_at, .. })
                if (&instance.description.on, instance.description.is_waiting)
                    == (&on, tables.is_empty()) =>
            {
                *listed_at = Instant::now();
                return Ok(());
            }
            Some(entry) => entry.output.clone(),
            None => {
                for item in sendable.unmatched(&own.tables).iter().filter(|_| !tables.is_empty()) {
                    tracing::warn!(
                        "the output {} has {item} in `tables`, and no such table exists yet",
                        own.name
                    );
                }
                Arc::new(Output::new(own, settings)?)
            }
        };
        let description = Description {
            name: own.name.clone(),
            version: output.receiver.kind().to_owned(),
            on,
            on_full_load: true,
            min_interval: own.min_interval,
            is_waiting: tables.is_empty(),
            output_tables: Some(own.tables.clone()),
            ..Description::default()
        };
        let code = Box::new(OutputHandler { output: output.clone(), failures: Default::default() });
        let instance =
            Arc::new(HandlerInstance::new(code, description, output.options.clone(), String::new())?);
        self.entries.insert(own.name.clone(), Entry { output, instance, listed_at: Instant::now() });
        Ok(())
    }

    pub fn handlers(&self) -> Vec<Arc<HandlerInstance>> {
        self.entries.values().map(|entry| entry.instance.clone()).collect()
    }

    pub fn problems(&self) -> Vec<String> {
        self.problems.clone()
    }
}
