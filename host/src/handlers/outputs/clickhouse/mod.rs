//! ClickHouse as a receiver. Each copy of a table gets a new `ReplacingMergeTree`, and a view shows the finished one.

mod client;
mod decimal;
mod layout;
mod types;

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::BoxFuture;
use serde::Deserialize;
use tokio::sync::mpsc;

use super::progress::TableProgress;
use super::receiver::{Batch, Receiver, SendError, SendResult, Target};
use super::source::SourceTable;
use crate::config::{ClickHouseSettings, OutputSettings};
use crate::error::Result;
use crate::handlers::failure;
use client::{Client, ServerSettings, literal};
use layout::Layout;
use types::DateRange;

/// About 100,000 rows of a register. ClickHouse works best with few large inserts.
const BATCH_BYTES: usize = 16 << 20;

pub struct ClickHouse {
    client: Client,
    settings: ClickHouseSettings,
    output_name: String,
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

impl ClickHouse {
    pub fn new(
        settings: &ClickHouseSettings,
        output: &OutputSettings,
        ca_file: Option<&Path>,
    ) -> Result<Self> {
        let client = Client::new(settings, output.timeout, ca_file)?;
        Ok(Self { client, settings: settings.clone(), output_name: output.name.clone() })
    }

    async fn has(&self, table: &str, column: &str, name: &str) -> SendResult<bool> {
        let query = format!("SELECT {column} AS name FROM system.{table} WHERE {column} = {}", literal(name));
        Ok(!self.client.rows::<Named>(&query).await?.is_empty())
    }

    async fn check_cluster(&self) -> SendResult<()> {
        let Some(cluster) = &self.settings.cluster else { return Ok(()) };
        if !self.has("clusters", "cluster", cluster).await? {
            let message = format!("ClickHouse has no cluster {cluster}: take a name from system.clusters");
            return Err(SendError::Output(failure(message)));
        }
        for name in ["shard", "replica"] {
            if !self.has("macros", "macro", name).await? {
                let message = format!("ClickHouse has no macro {name}: add it to <macros> on each server");
                return Err(SendError::Output(failure(message)));
            }
        }
        Ok(())
    }
}

impl Receiver for ClickHouse {
    fn kind(&self) -> &'static str {
        "ClickHouse"
    }

    fn destination(&self) -> String {
        let ClickHouseSettings { address, database, cluster } = &self.settings;
        format!("{} {database} {}", address.url.authority(), cluster.as_deref().unwrap_or_default())
    }

    fn check(&self) -> BoxFuture<'_, SendResult<String>> {
        Box::pin(async {
            let version = self.client.rows::<Named>("SELECT version() AS name").await?.pop();
            self.client.server_settings().await?;
            self.check_cluster().await?;
            let (database, version) =
                (&self.settings.database, version.map(|row| row.name).unwrap_or_default());
            let state =
                if self.has("databases", "name", database).await? { "exists" } else { "will be created" };
            Ok(format!("ClickHouse {version} accepts the login. The database {database} {state}"))
        })
    }

    fn open<'a>(
        &'a self,
        table: &'a SourceTable,
        progress: &TableProgress,
    ) -> BoxFuture<'a, SendResult<Box<dyn Target + 'a>>> {
        let layout = Layout::new(&self.settings, &self.output_name, table, progress);
        Box::pin(async move {
            let server = self.client.server_settings().await?;
            let dates =
                if layout.has_dates() { self.client.date_range().await? } else { DateRange::default() };
            Ok(Box::new(ClickHouseTable { receiver: self, server, layout, dates }) as Box<dyn Target>)
        })
    }

    fn reset(&self) {
        self.client.forget();
    }

    fn is_log(&self) -> bool {
        false
    }
}

struct ClickHouseTable<'a> {
    receiver: &'a ClickHouse,
    server: Arc<ServerSettings>,
    layout: Layout<'a>,
    dates: DateRange,
}

/// What ClickHouse has for one table of the warehouse.
struct Existing {
    /// The definition of the view.
    view: Option<String>,
    /// The tables of all its copies.
    tables: Vec<String>,
}

impl ClickHouseTable<'_> {
    async fn existing(&self) -> SendResult<Existing> {
        #[derive(Deserialize)]
        struct Row {
            name: String,
            engine: String,
            create_table_query: String,
        }
        let Layout { view, prefix, .. } = &self.layout;
        let mut existing = Existing { view: None, tables: Vec::new() };
        for row in self.receiver.client.rows::<Row>(&self.layout.list_tables()).await? {
            if row.name != *view {
                existing.tables.push(row.name);
            } else if row.engine == "View" && row.create_table_query.contains(prefix) {
                existing.view = Some(row.create_table_query);
            } else {
                let database = &self.receiver.settings.database;
                return Err(failure(format!(
                    "ClickHouse has {database}.{view}, and this output did not create it. Drop or rename it, or use another `database`"
                ))
                .into());
            }
        }
        Ok(existing)
    }

    /// Drops the copies that are neither this one nor the one that readers see.
    async fn drop_other_copies(&self, Existing { view, tables }: &Existing) {
        for table in tables {
            let copy = Layout::copy_of(table);
            if copy != self.layout.copy && !view.as_ref().is_some_and(|view| view.contains(copy)) {
                // It only takes space, and the next copy tries again.
                if let Err(error) = self.receiver.client.execute(&self.layout.drop_table(table)).await {
                    tracing::warn!("cannot drop {table}, an old copy of {}: {error}", self.layout.view);
                }
            }
        }
    }
}

impl Target for ClickHouseTable<'_> {
    fn select_list(&self) -> String {
        self.layout.select_list()
    }

    fn encode(&self, row: &[u8], batch: &mut Batch) -> SendResult<()> {
        self.layout.encode(row, self.dates, batch)
    }

    fn batch_bytes(&self) -> usize {
        BATCH_BYTES
    }

    fn key_text(&self, key: &[u8]) -> String {
        self.layout.key_text(key)
    }

    fn create(&self) -> BoxFuture<'_, SendResult<bool>> {
        Box::pin(async {
            let ClickHouse { client, settings, .. } = self.receiver;
            self.receiver.check_cluster().await?;
            if !self.receiver.has("databases", "name", &settings.database).await? {
                client.execute(&self.layout.create_database()).await?;
            }
            self.drop_other_copies(&self.existing().await?).await;
            for statement in self.layout.create_tables(&self.server.for_tables) {
                client.execute(&statement).await?;
            }
            Ok(false)
        })
    }

    fn send(&self, batch: Batch, _: Instant) -> BoxFuture<'_, SendResult<()>> {
        Box::pin(self.receiver.client.insert(self.layout.insert(), batch.bytes))
    }

    fn publish(&self) -> BoxFuture<'_, SendResult<()>> {
        Box::pin(async {
            let mut existing = self.existing().await?;
            if !existing.view.as_ref().is_some_and(|view| view.contains(&self.layout.copy)) {
                self.receiver.client.execute(&self.layout.create_view(existing.view.is_some())).await?;
            }
            existing.view = None;
            self.drop_other_copies(&existing).await;
            Ok(())
        })
    }

    fn read_back(&self, out: mpsc::Sender<Batch>) -> BoxFuture<'_, SendResult<()>> {
        Box::pin(async move {
            if !self.existing().await?.view.is_some_and(|view| view.contains(&self.layout.copy)) {
                let message = "its view in ClickHouse was dropped or changed: run `pritok handler rebuild`";
                return Err(failure(message).into());
            }
            let client = &self.receiver.client;
            let (mut reply, mut unread) = (client.select(&self.layout.select_stored()).await?, Vec::new());
            loop {
                let chunk = reply.chunk().await.map_err(|error| client.failed(error))?;
                unread.extend_from_slice(chunk.as_deref().unwrap_or_default());
                if chunk.is_some() && unread.len() < BATCH_BYTES / 4 {
                    continue;
                }
                if out.send(self.layout.take_rows(&mut unread)).await.is_err()
                    || chunk.is_none() && unread.is_empty()
                {
                    return Ok(());
                }
                if chunk.is_none() {
                    return Err(
                        failure("the reply of ClickHouse ends in the middle of a row: see its log").into()
                    );
                }
            }
        })
    }
}
