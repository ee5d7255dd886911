//! Reads the status of the warehouses. It never migrates them, and has connections of its own.

use std::time::Duration;

use tokio::sync::OnceCell;

use super::report::{MergeTotals, Status};
use super::{problems, reading};
use crate::config::{DatabaseSettings, Mode, Settings, SqlServerSettings};
use crate::error::{Error, Result};
use crate::postgres::{Database, rows, with_timeout};
use crate::warehouse::{migrations, writes};

const RECONNECT_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Observer {
    pub settings: Settings,
    databases: OnceCell<Vec<Database>>,
}

impl Observer {
    pub fn new(settings: &Settings) -> Self {
        Self { settings: settings.clone(), databases: OnceCell::new() }
    }

    /// One for each schema of the settings, the default one first.
    pub async fn databases(&self) -> Result<&[Database]> {
        let open = async || {
            let mut databases: Vec<Database> = Vec::new();
            for settings in self.settings.warehouses() {
                let pool_size = DatabaseSettings::STATUS_POOL_SIZE;
                let db = Database::open(&DatabaseSettings { pool_size, ..settings }).await?;
                if databases.iter().all(|other| other.schema() != db.schema()) {
                    databases.push(db);
                }
            }
            Ok::<_, Error>(databases)
        };
        Ok(self.databases.get_or_try_init(open).await?)
    }

    /// Those of them that Pritok has set up.
    pub async fn warehouses(&self) -> Result<Vec<&Database>> {
        let mut current = Vec::new();
        for db in self.databases().await? {
            let is_current = async { migrations::is_current(db, &mut *db.pool().acquire().await?).await };
            let is_current = with_timeout(is_current).await;
            if is_current.is_err() {
                // Only a connection of its own gives the pool a renewed certificate.
                let _ = tokio::time::timeout(RECONNECT_TIMEOUT, db.connect("status")).await;
            }
            current.extend(is_current?.then_some(db));
        }
        Ok(current)
    }

    pub fn servers_of<'a>(&'a self, db: &'a Database) -> impl Iterator<Item = &'a SqlServerSettings> {
        let default = self.databases.get().and_then(|all| all.first()).map(Database::schema);
        let sources = self.settings.sqlservers.iter();
        sources.filter(move |source| source.database.schema.as_deref().or(default) == Some(db.schema()))
    }

    /// Fails unless PostgreSQL answers and has a warehouse to work on.
    pub async fn check_ready(&self) -> Result<()> {
        match self.warehouses().await?.is_empty() {
            true => Err(Error::refused("the warehouse is not set up yet")),
            false => Ok(()),
        }
    }

    pub async fn clock(&self) -> Result<chrono::DateTime<chrono::Utc>> {
        let db = self.databases().await?.first().ok_or_else(|| Error::refused("there is no warehouse"))?;
        with_timeout(async { writes::clock(&mut *db.pool().acquire().await?).await }).await
    }

    pub async fn status(&self) -> Result<Status> {
        let mut status =
            Status { version: env!("CARGO_PKG_VERSION"), at: chrono::Utc::now(), ..Status::default() };
        let default_schema = self.databases().await?.first().map(Database::schema).unwrap_or_default();
        for db in self.warehouses().await? {
            let is_filled = |filled: &&DatabaseSettings| {
                filled.schema.as_deref().unwrap_or(default_schema) == db.schema()
            };
            let expects_views =
                self.settings.filled().find(is_filled).is_some_and(DatabaseSettings::has_views);
            with_timeout(reading::add(&mut status, db, expects_views)).await?;
            for source in self.servers_of(db) {
                with_timeout(reading::add_tables(&mut status, db, source)).await?;
            }
        }
        for db in
            self.databases().await?.iter().filter(|db| !status.schemas.iter().any(|one| one == db.schema()))
        {
            let version =
                async { migrations::Series::of(db).version(&mut *db.pool().acquire().await?).await };
            if migrations::is_old(with_timeout(version).await?) {
                status.old_format.insert(db.schema().to_owned());
            }
        }
        reading::add_configured(&mut status, &self.settings, default_schema);
        let filled = self.settings.filled().map(|filled| filled.schema.as_deref().unwrap_or(default_schema));
        let is_new =
            |schema: &String| !status.schemas.contains(schema) && !status.old_format.contains(schema);
        status.not_set_up = filled.map(str::to_owned).filter(is_new).collect();
        status.problems = problems::find(&status, self.settings.mode == Mode::Loop);
        status.level = status.problems.first().map(|worst| worst.level).unwrap_or_default();
        Ok(status)
    }

    pub async fn totals(&self) -> Result<Vec<MergeTotals>> {
        let mut totals = Vec::new();
        for db in self.warehouses().await? {
            let all = "SELECT current_schema() AS schema, * FROM pritok_totals ORDER BY source, type, object";
            totals.extend(with_timeout(rows(db, all)).await?);
        }
        Ok(totals)
    }
}
