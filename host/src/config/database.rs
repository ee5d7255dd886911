//! The settings of one warehouse.

use std::sync::Arc;
use std::time::Duration;

use super::keys;
use super::postgres_url::PostgresUrl;
use super::section::Section;
use super::views::ViewSettings;
use crate::error::Result;
use crate::model::NameList;

#[derive(Clone)]
pub struct DatabaseSettings {
    pub options: Arc<PostgresUrl>,
    /// `None` is the login's default schema.
    pub schema: Option<String>,
    pub temp_schema: Option<String>,
    /// How long a frozen process keeps its jobs.
    pub lease: Duration,
    /// How long a writer waits for a handler's transaction before it cancels it.
    pub handler_grace: Duration,
    pub handler_workers: usize,
    /// `None` keeps log rows forever.
    pub log_retention: Option<Duration>,
    /// The objects and tables whose earlier versions are kept.
    pub history: NameList,
    /// `None` keeps those versions forever.
    pub history_retention: Option<Duration>,
    pub views: ViewSettings,
    /// The zone of the times that an earlier tool stored without one. `None` is the database's.
    pub takeover_time_zone: Option<String>,
    /// Follows from the number of jobs.
    pub pool_size: u32,
}

impl DatabaseSettings {
    /// The size of the separate pool through which the status is read.
    pub const STATUS_POOL_SIZE: u32 = 2;
    /// The size of the separate pool through which handlers read and write their state.
    pub const HANDLER_POOL_SIZE: u32 = 3;

    pub(super) fn read(section: &Section) -> Result<Self> {
        let days = |days| (days > 0).then(|| Duration::from_secs(days * 86_400));
        Ok(Self {
            options: section.get(&keys::DB_URL)?,
            schema: section.optional(&keys::DB_SCHEMA)?,
            temp_schema: section.optional(&keys::DB_TEMP_SCHEMA)?,
            lease: section.get(&keys::LEASE_TIME)?,
            handler_grace: section.get(&keys::HANDLER_GRACE)?,
            handler_workers: section.get(&keys::HANDLER_WORKERS)?,
            log_retention: days(section.get(&keys::LOG_RETENTION_DAYS)?),
            history: section.optional(&keys::HISTORY)?.unwrap_or_default(),
            history_retention: days(section.get(&keys::HISTORY_RETENTION_DAYS)?),
            views: ViewSettings::read(section)?,
            takeover_time_zone: section.optional(&keys::TAKEOVER_TIME_ZONE)?,
            pool_size: 1,
        })
    }

    /// History has its views even if the others are off.
    pub fn has_views(&self) -> bool {
        self.views.is_on || !self.history.is_empty()
    }

    /// Whether the two can be one schema. A login's default is usually `public`, or has the login's name.
    pub fn may_share_schema(&self, other: &Self) -> bool {
        match (self.schema.as_deref(), other.schema.as_deref()) {
            (Some(named), None) | (None, Some(named)) => {
                ["public", self.options.servers[0].get_username()].contains(&named)
            }
            (one, other) => one == other,
        }
    }
}
