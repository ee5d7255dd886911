//! Settings: flags over the environment over `pritok.toml`. All are checked on start.

mod connection_string;
mod database;
pub mod env_file;
mod exchange;
mod file;
mod handlers;
pub mod keys;
mod marts;
mod outputs;
mod postgres_url;
mod proxy;
mod reload;
mod schedule;
mod section;
mod setting;
mod sqlserver;
mod values;
mod views;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use tracing::Level;

pub use connection_string::{Address, Encryption};
pub use database::DatabaseSettings;
pub use exchange::{BaseSettings, ExchangeSettings};
use file::FileTable;
pub use file::{NAME as FILE_NAME, parse_toml, read_text};
pub use handlers::{AllowedHost, HandlerOptions, HandlersSettings, Instance, Limits, Secrets, file_name};
pub use marts::MartFile;
pub use outputs::{ClickHouseSettings, KafkaSettings, OutputSettings, ReceiverSettings};
pub use postgres_url::{PostgresTls, PostgresUrl, TargetSession, host_and_port};
pub use reload::FixedSettings;
pub use schedule::{LoadOptions, ScheduleSettings};
pub use section::{Environment, tidy};
use section::{Flags, Section};
pub use sqlserver::SqlServerSettings;
pub use values::{LogFormat, Mode, is_topic_letter};
pub use views::ViewSettings;

use crate::error::{Error, Result};
use crate::model::Crontab;

/// The pool serves single short statements, so more connections than this would stay idle.
const LARGEST_POOL: usize = 16;

#[derive(Clone)]
pub struct Settings {
    pub config_dir: PathBuf,
    pub mode: Mode,
    pub log_level: Level,
    pub log_format: LogFormat,
    pub server: ServerSettings,
    pub full_load_workers: usize,
    /// The warehouse of everything that names no schema of its own.
    pub database: DatabaseSettings,
    pub exchanges: Vec<ExchangeSettings>,
    pub schedules: Vec<ScheduleSettings>,
    pub sqlservers: Vec<SqlServerSettings>,
    pub handlers: HandlersSettings,
    pub audit: Option<AuditSettings>,
    /// A flag has chosen [`Self::database`] among several warehouses.
    pub is_chosen: bool,
    pub fixed: FixedSettings,
}

#[derive(Clone)]
pub struct AuditSettings {
    pub cron: Crontab,
    /// A percentage.
    pub share: u8,
}

#[derive(Clone)]
pub struct ServerSettings {
    /// `None` leaves the HTTP server off.
    pub listen: Option<SocketAddr>,
    /// Without one nothing can be changed over HTTP.
    pub token: Option<String>,
}

impl ServerSettings {
    pub fn is_exposed(&self) -> bool {
        self.listen.is_some_and(|address| !address.ip().to_canonical().is_loopback())
    }
}

impl Settings {
    pub fn load(config_dir: &Path, environment: &Environment, flags: Flags<'_>) -> Result<Self> {
        Self::resolve(config_dir, FileTable::read(config_dir, environment)?, flags)
    }

    /// For a command that works on one warehouse. If the `db_schema` flag names the schema of a source, it only
    /// selects that warehouse, and does not change the schema of any source.
    pub fn load_choosing(config_dir: &Path, environment: &Environment, flags: Flags<'_>) -> Result<Self> {
        let (schema, others): (Vec<_>, Vec<_>) =
            flags.iter().cloned().partition(|(key, _)| *key == keys::DB_SCHEMA.key.name);
        if let Some((_, schema)) = schema.first()
            && let Ok(settings) = Self::load(config_dir, environment, &others)
            && let Some(database) = settings.filled().find(|filled| filled.schema.as_ref() == Some(schema))
        {
            return Ok(Self { database: database.clone(), is_chosen: true, ..settings.clone() });
        }
        Self::load(config_dir, environment, flags)
    }

    /// The warehouse of each source.
    pub fn filled(&self) -> impl Iterator<Item = &DatabaseSettings> {
        let of_exchanges = self.exchanges.iter().map(|exchange| &exchange.database);
        of_exchanges.chain(self.sqlservers.iter().map(|source| &source.database))
    }

    /// Without the sources and handlers of other warehouses, if a flag has chosen one.
    pub fn only_chosen(mut self) -> Self {
        if let (true, schema) = (self.is_chosen, &self.database.schema) {
            self.exchanges.retain(|exchange| exchange.database.schema == *schema);
            self.sqlservers.retain(|source| source.database.schema == *schema);
            self.handlers.instances.retain(|instance| instance.options.schema == *schema);
            self.handlers.outputs.retain(|output| output.schema == *schema);
        }
        self
    }

    /// The nodes that the exchanges of a schema read.
    pub fn nodes_of(&self, schema: &Option<String>) -> Vec<String> {
        let exchanges = self.exchanges.iter().filter(|exchange| exchange.database.schema == *schema);
        exchanges.filter_map(|exchange| exchange.node.clone()).collect()
    }

    /// The first exchange that fills the warehouse in a schema, for work that needs only its 1C base.
    pub fn exchange_into(&self, schema: &Option<String>) -> Result<&ExchangeSettings> {
        if self.exchanges.is_empty() {
            return Err(keys::ODATA_URL.key.missing());
        }
        let found = self.exchanges.iter().find(|exchange| exchange.database.schema == *schema);
        found.ok_or_else(|| Error::settings("no exchange fills this schema: set db_schema or --db-schema"))
    }

    /// How many jobs of the sources can run at the same time, as far as the settings tell.
    pub fn jobs(&self) -> usize {
        let workers = if self.exchanges.is_empty() { 0 } else { self.full_load_workers };
        let tables: usize = self.sqlservers.iter().map(|source| 1 + source.workers).sum();
        self.exchanges.len() + workers + tables + self.schedules.len()
    }

    /// The default warehouse, and each other that a source or a handler names.
    pub fn warehouses(&self) -> Vec<DatabaseSettings> {
        let of_sources = self.filled().map(|database| database.schema.clone());
        let of_handlers = self.handlers.named_schemas();
        let (of_marts, mut warehouses) = (self.handlers.schemas_of_marts(), Vec::<DatabaseSettings>::new());
        let of_handlers =
            of_handlers.map(|schema| Some(schema.to_owned())).chain(of_marts.into_iter().map(Some));
        for schema in [None].into_iter().chain(of_sources).chain(of_handlers) {
            let database = self.database_in(schema.as_deref());
            if warehouses.iter().all(|other| other.schema != database.schema) {
                warehouses.push(database);
            }
        }
        warehouses
    }

    /// The warehouse in `schema`, with the settings that its source gave it; `None` is the default one.
    pub fn database_in(&self, schema: Option<&str>) -> DatabaseSettings {
        let schema = schema.map(str::to_owned).or_else(|| self.database.schema.clone());
        let of_source = self.filled().find(|database| database.schema == schema);
        DatabaseSettings { schema, ..of_source.unwrap_or(&self.database).clone() }
    }

    /// For finding out whether they have changed.
    pub fn schedule_texts(&self) -> BTreeSet<&str> {
        self.schedules.iter().map(|schedule| schedule.text.as_str()).collect()
    }

    /// These settings, with all of `new` that can change without a restart.
    pub fn updated_from(&self, new: &Self) -> Self {
        let mut updated = self.clone();
        let (cache_dir, ca_file) = (self.handlers.cache_dir.clone(), self.handlers.ca_file.clone());
        updated.handlers = new.handlers.clone();
        (updated.handlers.cache_dir, updated.handlers.ca_file) = (cache_dir, ca_file);
        // A source that the new file does not have stays as it is until the restart.
        for exchange in &mut updated.exchanges {
            let schema = &exchange.database.schema;
            let Ok(same) = new.exchange_into(schema) else { continue };
            (exchange.exclusions, exchange.base.has_exclusions) =
                (same.exclusions.clone(), same.base.has_exclusions);
            updated.schedules.retain(|schedule| schedule.schema != *schema);
            updated
                .schedules
                .extend(new.schedules.iter().filter(|schedule| schedule.schema == *schema).cloned());
        }
        for source in &mut updated.sqlservers {
            if let Some(same) = new.sqlservers.iter().find(|other| other.state_schema == source.state_schema)
            {
                source.tables = same.tables.clone();
            }
        }
        updated
    }

    fn size_pools(&mut self) {
        let size = (self.jobs() + 2).clamp(4, LARGEST_POOL) as u32;
        self.database.pool_size = size;
        self.exchanges.iter_mut().for_each(|exchange| exchange.database.pool_size = size);
        self.sqlservers.iter_mut().for_each(|source| source.database.pool_size = size);
    }

    fn resolve(config_dir: &Path, mut file: FileTable<'_>, flags: Flags<'_>) -> Result<Self> {
        let exchange_tables = file.take_tables("exchange")?;
        let schedule_tables = file.take_tables("schedule")?;
        let sqlserver_tables = file.take_tables("sqlserver")?;
        let handlers = HandlersSettings::read(config_dir, &mut file, flags)?;
        let plain = plain_settings(file, flags)?;
        let fixed = FixedSettings::new(&plain, exchange_tables.iter().chain(&sqlserver_tables), &handlers);
        let share = plain.get(&keys::AUDIT_SHARE)?;
        let mut settings = Self {
            config_dir: config_dir.to_owned(),
            database: DatabaseSettings::read(&plain)?,
            mode: plain.get(&keys::MODE)?,
            log_level: plain.get(&keys::LOG_LEVEL)?,
            log_format: plain.get(&keys::LOG_FORMAT)?,
            server: ServerSettings {
                listen: plain.optional(&keys::LISTEN)?,
                token: plain.optional(&keys::API_TOKEN)?,
            },
            full_load_workers: plain.get(&keys::FULL_LOAD_WORKERS)?,
            exchanges: exchange::read_all(&plain, exchange_tables)?,
            schedules: schedule::read_all(&plain, schedule_tables)?,
            sqlservers: sqlserver::read_all(&plain, sqlserver_tables)?,
            handlers,
            audit: plain.optional(&keys::AUDIT)?.map(|cron| AuditSettings { cron, share }),
            is_chosen: false,
            fixed,
        };
        settings.size_pools();
        for schedule in &settings.schedules {
            let step = format!("schedule {}", schedule.name);
            settings.exchange_into(&schedule.schema).map_err(|error| error.during(step))?;
        }
        Ok(settings)
    }
}

fn plain_settings(file: FileTable<'_>, flags: Flags<'_>) -> Result<Section> {
    let environment = file.environment;
    let mut plain = file.into_section(keys::all())?;
    plain.place = None;
    for key in keys::all() {
        plain.set_from_variable_and_flag(key, environment, flags);
    }
    Ok(plain)
}

#[cfg(test)]
mod tests;
