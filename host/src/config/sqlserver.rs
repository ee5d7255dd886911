//! The settings of a SQL Server source, and its first list of tables.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Map, Value as Json};

use super::connection_string::Address;
use super::database::DatabaseSettings;
use super::file::FileTable;
use super::keys;
use super::section::Section;
use crate::error::{Error, Result};
use crate::model::Crontab;

#[derive(Clone)]
pub struct SqlServerSettings {
    pub address: Address,
    pub ca_file: Option<PathBuf>,
    pub legacy_tls: bool,
    pub database: DatabaseSettings,
    /// The schema of `migration_tables` and `migration_state`. No two sources share one.
    pub state_schema: String,
    pub interval: Duration,
    pub cron: Option<Crontab>,
    pub workers: usize,
    pub batch_size: i64,
    pub timeout: Duration,
    pub lock_timeout: Duration,
    pub gap_time: Duration,
    pub lookback: Duration,
    /// Rows for an empty `migration_tables`, by column.
    pub tables: Vec<Map<String, Json>>,
}

/// The plain settings are the defaults of each `[[sqlserver]]`. They are also a source themselves, unless a
/// `[[sqlserver]]` inherits their address.
pub(super) fn read_all(plain: &Section, tables: Vec<FileTable<'_>>) -> Result<Vec<SqlServerSettings>> {
    // A crontab replaces the interval, unless the interval was given with a higher priority.
    let interval_wins = plain.source(&keys::SQLSERVER_INTERVAL) > plain.source(&keys::SQLSERVER_CRON);
    let plain = if interval_wins { without_cron(plain)? } else { plain.clone() };
    let mut plain_is_source = plain.has(&keys::SQLSERVER_URL);
    let mut sources = Vec::new();
    for mut table in tables {
        let rows = table.take_tables("table")?.into_iter().map(table_row).collect::<Result<_>>()?;
        let own = table
            .into_section(keys::SQLSERVER.iter().chain([&keys::DB_SCHEMA.key, &keys::VIEWS_PREFIX.key]))?;
        plain_is_source &= own.has(&keys::SQLSERVER_URL);
        let defaults = if own.has(&keys::SQLSERVER_INTERVAL) { without_cron(&plain)? } else { plain.clone() };
        sources.push(read(&own.over(&defaults), rows)?);
    }
    if plain_is_source {
        sources.insert(0, read(&plain, Vec::new())?);
    }
    for (at, source) in sources.iter().enumerate() {
        sources[..at].iter().try_for_each(|earlier| check_conflict(earlier, source))?;
    }
    Ok(sources)
}

/// A crontab that is not used is still checked.
fn without_cron(section: &Section) -> Result<Section> {
    section.optional(&keys::SQLSERVER_CRON)?;
    Ok(section.without(&keys::SQLSERVER_CRON))
}

fn read(section: &Section, tables: Vec<Map<String, Json>>) -> Result<SqlServerSettings> {
    Ok(SqlServerSettings {
        address: section.get(&keys::SQLSERVER_URL)?,
        ca_file: section.optional(&keys::SQLSERVER_CA_FILE)?,
        legacy_tls: section.get(&keys::SQLSERVER_LEGACY_TLS)?,
        database: DatabaseSettings::read(section)?,
        state_schema: section.get(&keys::SQLSERVER_STATE_SCHEMA)?,
        interval: section.get(&keys::SQLSERVER_INTERVAL)?,
        cron: section.optional(&keys::SQLSERVER_CRON)?,
        workers: section.get(&keys::SQLSERVER_WORKERS)?,
        batch_size: section.get(&keys::SQLSERVER_BATCH_SIZE)?,
        timeout: section.get(&keys::SQLSERVER_TIMEOUT)?,
        lock_timeout: section.get(&keys::SQLSERVER_LOCK_TIMEOUT)?,
        gap_time: section.get(&keys::SQLSERVER_GAP_TIME)?,
        lookback: section.get(&keys::SQLSERVER_LOOKBACK)?,
        tables,
    })
}

fn table_row(mut table: FileTable<'_>) -> Result<Map<String, Json>> {
    let mut row = Map::new();
    for list in &keys::TABLE_LISTS {
        row.extend(table.take(list)?.map(|value| (format!("{}_json", list.key.name), value)));
    }
    let section = table.into_section(keys::TABLE_COLUMNS.iter().map(|column| &column.key))?;
    for column in &keys::TABLE_COLUMNS {
        row.extend(section.optional(column)?.map(|value| (column.key.name.to_owned(), value)));
    }
    section.get(&keys::SOURCE_TABLE)?;
    Ok(row)
}

fn check_conflict(first: &SqlServerSettings, second: &SqlServerSettings) -> Result<()> {
    if first.state_schema == second.state_schema || first.database.may_share_schema(&second.database) {
        let (first, second) = (first.address.label(), second.address.label());
        return Err(Error::settings(format!(
            "{first} and {second} would mix their tables: give each source its own db_schema and sqlserver_state_schema"
        )));
    }
    Ok(())
}
