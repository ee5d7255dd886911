//! The settings of one 1C base and of its exchange node.

use std::path::PathBuf;
use std::time::Duration;

use url::Url;

use super::database::DatabaseSettings;
use super::file::FileTable;
use super::keys;
use super::proxy::Proxy;
use super::section::Section;
use crate::error::{Error, Result};
use crate::model::Exclusions;

#[derive(Clone)]
pub struct BaseSettings {
    pub root: Url,
    /// User and password.
    pub login: Option<(String, String)>,
    pub ca_file: Option<PathBuf>,
    pub legacy_tls: bool,
    pub proxy: Option<Proxy>,
    pub connect_timeout: Duration,
    pub answer_timeout: Duration,
    pub reply_timeout: Duration,
    /// Of a package or a page.
    pub max_reply_bytes: u64,
    /// Of any other reply.
    pub max_metadata_bytes: u64,
    pub spool_dir: PathBuf,
    pub max_row_bytes: usize,
    pub max_requests: usize,
    /// An error of 1C's that quotes data could then quote what is excluded.
    pub has_exclusions: bool,
}

impl BaseSettings {
    /// For messages: " through the proxy …", or nothing.
    pub fn via_proxy(&self) -> String {
        self.proxy.as_ref().map(|proxy| format!(" through {proxy}")).unwrap_or_default()
    }

    /// With https a proxy only passes encrypted bytes on.
    pub fn proxy_reads_requests(&self) -> bool {
        self.proxy.is_some() && self.root.scheme() == "http"
    }
}

#[derive(Clone)]
pub struct ExchangeSettings {
    pub base: BaseSettings,
    pub database: DatabaseSettings,
    pub plan: Option<String>,
    /// Not checked yet: it can be any text.
    pub node: Option<String>,
    pub poll_interval: Duration,
    pub settle_time: Duration,
    pub auto_full_load: bool,
    pub exclusions: Exclusions,
}

/// The plain settings describe one exchange, and are the defaults of each `[[exchange]]`.
pub(super) fn read_all(plain: &Section, tables: Vec<FileTable<'_>>) -> Result<Vec<ExchangeSettings>> {
    let mut exchanges = Vec::new();
    let names_base = plain.has(&keys::ODATA_URL) || plain.has(&keys::EXCHANGE_NAME);
    if plain.has(&keys::QUEUE_GUID) || tables.is_empty() && names_base {
        exchanges.push(read(plain)?);
    }
    let defaults = plain.without(&keys::QUEUE_GUID);
    for table in tables {
        exchanges.push(read(&table.into_section(keys::EXCHANGE)?.over(&defaults))?);
    }
    for (at, exchange) in exchanges.iter().enumerate() {
        exchanges[..at].iter().try_for_each(|earlier| check_conflict(earlier, exchange))?;
    }
    Ok(exchanges)
}

fn read(section: &Section) -> Result<ExchangeSettings> {
    let address = section.get(&keys::ODATA_URL)?;
    let password = section.optional(&keys::ODATA_PASSWORD)?.unwrap_or_default();
    let login = section.optional(&keys::ODATA_USER)?.map(|user| (user, password));
    let mut exclusions = section.optional(&keys::EXCLUDE_OBJECTS)?.unwrap_or_default();
    exclusions.extend(section.optional(&keys::EXCLUDE_FIELDS)?.unwrap_or_default());
    let base = BaseSettings {
        has_exclusions: !exclusions.is_empty(),
        proxy: section.optional(&keys::PROXY)?.unwrap_or_else(|| Proxy::from_environment(&address.root)),
        root: address.root,
        login: login.or(address.login),
        ca_file: section.optional(&keys::CA_FILE)?,
        legacy_tls: section.get(&keys::LEGACY_TLS)?,
        connect_timeout: section.get(&keys::CONNECT_TIMEOUT)?,
        answer_timeout: section.get(&keys::ANSWER_TIMEOUT)?,
        reply_timeout: section.get(&keys::REPLY_TIMEOUT)?,
        max_reply_bytes: section.get(&keys::MAX_REPLY_MIB)? << 20,
        max_metadata_bytes: section.get(&keys::MAX_METADATA_MIB)? << 20,
        spool_dir: section.optional(&keys::SPOOL_DIR)?.unwrap_or_else(std::env::temp_dir),
        max_requests: section.get(&keys::MAX_REQUESTS)?,
        max_row_bytes: section.get(&keys::MAX_ROW_MIB)? << 20,
    };
    let database = DatabaseSettings::read(section)?;
    if !database.views.totals.is_empty() && !database.views.is_on {
        return Err(Error::settings("`totals` are read through the views: also set views = true"));
    }
    Ok(ExchangeSettings {
        base,
        database,
        plan: section.optional(&keys::EXCHANGE_NAME)?,
        node: section.optional(&keys::QUEUE_GUID)?,
        poll_interval: section.get(&keys::POLL_INTERVAL)?,
        settle_time: section.get(&keys::SETTLE_TIME)?,
        auto_full_load: section.get(&keys::AUTO_FULL_LOAD)?,
        exclusions: Exclusions(exclusions),
    })
}

/// Rejects two exchanges that would damage each other's data.
fn check_conflict(first: &ExchangeSettings, second: &ExchangeSettings) -> Result<()> {
    let same_base = first.base.root == second.base.root;
    let same_schema = first.database.may_share_schema(&second.database);
    let differing =
        [first.exclusions.without(&second.exclusions), second.exclusions.without(&first.exclusions)];
    let same_node = same_base && first.node == second.node;
    let message = if same_schema && let Some(only) = differing.iter().find_map(|list| list.0.first()) {
        format!("two exchanges fill one schema, and only one has {only}: give both the same exclusions")
    } else if same_node && let (Some(plan), Some(node)) = (&second.plan, &second.node) {
        format!("node {node} of plan {plan} is given twice, and a node must have one reader: remove one")
    } else if same_schema && !same_base {
        let (first, second) = (&first.base.root, &second.base.root);
        format!("{first} and {second} would write to the same tables: give each base its own db_schema")
    } else {
        return first.database.views.check_conflict(&second.database.views, same_schema);
    };
    Err(Error::settings(message))
}
