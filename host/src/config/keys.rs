//! Every setting, declared once. To add one, declare it here, read it into a field, and list it in
//! the manual (docs/settings.md). The flag of a plain setting is its key with dashes.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value as Json};
use tracing::Level;

use super::connection_string::Address;
use super::postgres_url::PostgresUrl;
use super::proxy::Proxy;
use super::setting::{Key, Setting, ValueForm, declare};
use super::values::{self, HttpAddress, LogFormat, Mode, OdataAddress, OutputKind};
use crate::model::{Bound, Crontab, Exclusion, NameList, ReferenceRule};

pub const BATCH_SIZES: RangeInclusive<u64> = 1..=1_000_000;

/// The plain settings: those at the top of `pritok.toml`, which have variables and flags.
pub fn all() -> impl Iterator<Item = &'static Key> {
    EXCHANGE.iter().chain(SQLSERVER).chain(GENERAL)
}

/// The login for registries, and the one registry that it is sent to. They are only variables.
pub const REGISTRY_USER: &str = "PRITOK_REGISTRY_USER";
pub const REGISTRY_PASSWORD: &str = "PRITOK_REGISTRY_PASSWORD";
pub const REGISTRY_HOST: &str = "PRITOK_REGISTRY_HOST";

/// Every variable that Pritok reads.
pub fn variables() -> impl Iterator<Item = &'static str> {
    let others =
        [CACHE_DIR.key.variable, "PRITOK_CONFIG_DIR", REGISTRY_USER, REGISTRY_PASSWORD, REGISTRY_HOST];
    all().map(|key| key.variable).chain(others)
}

declare! {
    /// Plain settings of the whole process.
    GENERAL:
    /// The PostgreSQL database: postgresql://user:password@host:5432/database
    DB_URL: Arc<PostgresUrl> = "db_url", postgres_url, env = "CDC1C_DB_URL";
    /// loop, or once for a single cycle
    MODE: Mode = "mode", mode, env = "CDC1C_MODE", default = "loop";
    /// DEBUG, INFO, WARNING, ERROR or CRITICAL
    LOG_LEVEL: Level = "log_level", log_level, env = "CDC1C_LOG_LEVEL", default = "INFO";
    /// text or json
    LOG_FORMAT: LogFormat = "log_format", log_format, env = "PRITOK_LOG_FORMAT", default = "text";
    /// The address of the status page, metrics and API, such as 127.0.0.1:8080
    LISTEN: SocketAddr = "listen", listen_address, env = "PRITOK_LISTEN", unset = "off";
    /// The bearer token of the HTTP server
    API_TOKEN: String = "api_token", token, env = "PRITOK_API_TOKEN", form = Token;
    /// The time zone of the times that cdc-1c stored, such as Europe/Moscow
    TAKEOVER_TIME_ZONE: String = "takeover_time_zone", parsed, env = "PRITOK_TAKEOVER_TIME_ZONE", unset = "the database's";
    /// How many full loads run at the same time
    FULL_LOAD_WORKERS: usize = "full_load_workers", number(1..=64), env = "CDC1C_FULL_LOAD_WORKERS", default = 2;
    /// A crontab line that says when to compare a share of the tables with their sources
    AUDIT: Crontab = "audit", parsed, env = "PRITOK_AUDIT";
    /// The percentage of the objects and tables that one audit compares
    AUDIT_SHARE: u8 = "audit_share", number(1..=100), env = "PRITOK_AUDIT_SHARE", default = 10;
    /// How many handlers of a warehouse may be in a call at the same time
    HANDLER_WORKERS: usize = "handler_workers", number(1..=1000), env = "PRITOK_HANDLER_WORKERS", default = 6;
    /// Days to keep log rows and resolved quarantine entries; 0 keeps them forever
    LOG_RETENTION_DAYS: u64 = "log_retention_days", number(0..=36_500), env = "PRITOK_LOG_RETENTION_DAYS", default = 30;
    /// Objects and tables whose earlier versions are kept, separated by commas, such as Документ.Заказ*
    HISTORY: NameList = "history", name_list, env = "PRITOK_HISTORY", form = Names;
    /// Days to keep a version after it was replaced; 0 keeps it forever
    HISTORY_RETENTION_DAYS: u64 = "history_retention_days", number(0..=36_500), env = "PRITOK_HISTORY_RETENTION_DAYS", default = 0;
    /// Seconds after which a frozen process loses its jobs
    LEASE_TIME: Duration = "lease_time", seconds(1.0..), env = "PRITOK_LEASE_TIME", default = 30;
    /// Seconds that a handler may block replication
    HANDLER_GRACE: Duration = "handler_grace", seconds(0.0..), env = "PRITOK_HANDLER_GRACE", default = 5;
    /// The folder for temporary files
    SPOOL_DIR: PathBuf = "spool_dir", parsed, env = "PRITOK_SPOOL_DIR", unset = "the system's";
}

declare! {
    /// Plain settings that an `[[exchange]]` may set for itself.
    EXCHANGE:
    /// The OData address of 1C: http://host/base/odata/standard.odata
    ODATA_URL: OdataAddress = "odata_url", odata_url, env = "CDC1C_ODATA_URL";
    /// The 1C user; without it, requests have no login
    ODATA_USER: String = "odata_user", parsed, env = "CDC1C_ODATA_USER";
    /// The password of the 1C user
    ODATA_PASSWORD: String = "odata_password", parsed, env = "CDC1C_ODATA_PASSWORD", form = Password;
    /// The name of the exchange plan
    EXCHANGE_NAME: String = "exchange_name", plan_name, env = "CDC1C_EXCHANGE_NAME";
    /// The Ref_Key of the node; without it, Pritok lists the nodes
    QUEUE_GUID: String = "queue_guid", node, env = "CDC1C_QUEUE_GUID";
    /// The schema of the warehouse
    DB_SCHEMA: String = "db_schema", schema_name, env = "CDC1C_DB_SCHEMA", unset = "the login's";
    /// The schema for the temporary tables of handlers
    DB_TEMP_SCHEMA: String = "db_temp_schema", schema_name, env = "CDC1C_DB_TEMP_SCHEMA", unset = "the warehouse's";
    /// Seconds between polls of a node that has no changes
    POLL_INTERVAL: Duration = "poll_interval", seconds(0.01..), env = "CDC1C_POLL_INTERVAL", default = 60;
    /// Seconds to wait for a connection to 1C
    CONNECT_TIMEOUT: Duration = "connect_timeout", seconds(0.01..), env = "PRITOK_CONNECT_TIMEOUT", default = 60;
    /// Seconds to wait while 1C sends nothing
    ANSWER_TIMEOUT: Duration = "answer_timeout", seconds(0.01..), env = "PRITOK_ANSWER_TIMEOUT", default = 900;
    /// Seconds from the first byte of a reply to its last
    REPLY_TIMEOUT: Duration = "reply_timeout", seconds(0.01..), env = "PRITOK_REPLY_TIMEOUT", default = 14400;
    /// The largest package or page, in MiB
    MAX_REPLY_MIB: u64 = "max_reply_mib", number(1..=1 << 30), env = "PRITOK_MAX_REPLY_MIB", default = 16384;
    /// The largest reply of any other kind, such as $metadata, in MiB
    MAX_METADATA_MIB: u64 = "max_metadata_mib", number(1..=1 << 30), env = "PRITOK_MAX_METADATA_MIB", default = 512;
    /// Seconds to wait after a SelectChanges that got no answer
    SETTLE_TIME: Duration = "settle_time", seconds(0.0..), env = "PRITOK_SETTLE_TIME", default = 30;
    /// A PEM file with more certificate authorities to trust for 1C, the requests of plugins, and registries
    CA_FILE: PathBuf = "ca_file", parsed, env = "PRITOK_CA_FILE";
    /// Allow the weaker ciphers and certificates of an old 1C server
    LEGACY_TLS: bool = "legacy_tls", switch, env = "PRITOK_LEGACY_TLS", default = false;
    /// The HTTP proxy for 1C, such as http://proxy:3128, or none
    PROXY: Option<Proxy> = "proxy", proxy, env = "PRITOK_PROXY", unset = "from HTTP_PROXY or HTTPS_PROXY";
    /// How many requests one process sends to a base at the same time
    MAX_REQUESTS: usize = "max_requests", number(1..=256), env = "PRITOK_MAX_REQUESTS", default = 3;
    /// Queue a full load when an object first appears in a package
    AUTO_FULL_LOAD: bool = "auto_full_load", switch, env = "PRITOK_AUTO_FULL_LOAD", default = true;
    /// The largest row, in MiB; an entry with a larger row goes to quarantine
    MAX_ROW_MIB: usize = "max_row_mib", number(1..=900), env = "PRITOK_MAX_ROW_MIB", default = 16;
    /// Objects that are never stored, separated by commas, such as InformationRegister_Версии*
    EXCLUDE_OBJECTS: Vec<Exclusion> = "exclude_objects", excluded_objects, env = "PRITOK_EXCLUDE_OBJECTS", form = Names;
    /// Fields that are never stored, separated by commas, such as Catalog_Контрагенты.ИНН
    EXCLUDE_FIELDS: Vec<Exclusion> = "exclude_fields", excluded_fields, env = "PRITOK_EXCLUDE_FIELDS", form = Names;
    /// Keep views with 1C's own names, and functions for balances, turnovers and slices
    VIEWS: bool = "views", switch, env = "PRITOK_VIEWS", default = false;
    /// A text before the name of each schema of the views, such as erp_
    VIEWS_PREFIX: String = "views_prefix", views_prefix, env = "PRITOK_VIEWS_PREFIX";
    /// A PostgreSQL role that may read all the views
    VIEWS_ROLE: String = "views_role", parsed, env = "PRITOK_VIEWS_ROLE";
    /// Targets of references that 1C does not name, separated by commas, such as *.Склад=Справочник.Склады
    VIEWS_REFERENCES: Vec<ReferenceRule> = "views_references", reference_rules, env = "PRITOK_VIEWS_REFERENCES", form = Names;
    /// Registers with monthly totals, separated by commas, such as РегистрНакопления.ТоварыНаСкладах
    TOTALS: NameList = "totals", name_list, env = "PRITOK_TOTALS", form = Names;
    /// Accounting registers whose sub-conto are read, such as РегистрБухгалтерии.Хозрасчетный
    EXT_DIMENSIONS: NameList = "ext_dimensions", name_list, env = "PRITOK_EXT_DIMENSIONS", form = Names;
}

declare! {
    /// Plain settings that a `[[sqlserver]]` may set for itself. It may also set [`DB_SCHEMA`] and [`VIEWS_PREFIX`].
    SQLSERVER:
    /// A SQL Server source: an ADO.NET string, or mssql://user:password@host:1433/database
    SQLSERVER_URL: Address = "sqlserver_url", parsed, env = "PRITOK_SQLSERVER_URL";
    /// A PEM file with more certificate authorities to trust for SQL Server
    SQLSERVER_CA_FILE: PathBuf = "sqlserver_ca_file", parsed, env = "PRITOK_SQLSERVER_CA_FILE";
    /// Allow the weaker ciphers and certificates of an old SQL Server
    SQLSERVER_LEGACY_TLS: bool = "sqlserver_legacy_tls", switch, env = "PRITOK_SQLSERVER_LEGACY_TLS", default = false;
    /// The schema of migration_tables and migration_state
    SQLSERVER_STATE_SCHEMA: String = "sqlserver_state_schema", schema_name, env = "PRITOK_SQLSERVER_STATE_SCHEMA", default = "replicator";
    /// Seconds between the runs of a table
    SQLSERVER_INTERVAL: Duration = "sqlserver_interval", seconds(0.01..), env = "PRITOK_SQLSERVER_INTERVAL", default = 60;
    /// A crontab line that says when tables run; it replaces the interval
    SQLSERVER_CRON: Crontab = "sqlserver_cron", parsed, env = "PRITOK_SQLSERVER_CRON";
    /// How many tables run at the same time
    SQLSERVER_WORKERS: usize = "sqlserver_workers", number(1..=64), env = "PRITOK_SQLSERVER_WORKERS", default = 4;
    /// The most journal entries in one transaction
    SQLSERVER_BATCH_SIZE: i64 = "sqlserver_batch_size", number(1..=1_000_000), env = "PRITOK_SQLSERVER_BATCH_SIZE", default = 10000;
    /// Seconds to wait while SQL Server sends nothing
    SQLSERVER_TIMEOUT: Duration = "sqlserver_timeout", seconds(0.01..), env = "PRITOK_SQLSERVER_TIMEOUT", default = 900;
    /// Seconds to wait for a lock on SQL Server
    SQLSERVER_LOCK_TIMEOUT: Duration = "sqlserver_lock_timeout", seconds(0.0..), env = "PRITOK_SQLSERVER_LOCK_TIMEOUT", default = 30;
    /// Seconds to wait for a missing journal number when no open transaction is seen to hold it
    SQLSERVER_GAP_TIME: Duration = "sqlserver_gap_time", seconds(0.0..), env = "PRITOK_SQLSERVER_GAP_TIME", default = 600;
    /// How many seconds before the watermark to search a journal for late entries
    SQLSERVER_LOOKBACK: Duration = "sqlserver_lookback", seconds(60.0..), env = "PRITOK_SQLSERVER_LOOKBACK", default = 86400;
}

declare! {
    /// The keys of a `[[schedule]]`.
    SCHEDULE:
    /// The name in the log and for --schedule
    SCHEDULE_NAME: String = "name", parsed, unset = "the object";
    /// The name of the object to load, or a pattern of names
    SCHEDULE_OBJECT: String = "object", parsed;
    /// A crontab line that says when to load, such as "0 3 * * *"
    SCHEDULE_CRON: Crontab = "cron", parsed;
    /// The date that `from` and `to` apply to
    SCHEDULE_DATE_FIELD: String = "date_field", parsed, unset = "Date or Period";
    /// The first date to load
    SCHEDULE_FROM: Bound = "from", parsed;
    /// The last date to load
    SCHEDULE_TO: Bound = "to", parsed;
    /// The most entries on a page
    SCHEDULE_BATCH_SIZE: u64 = "batch_size", number(BATCH_SIZES), default = 5000;
    /// Mark the rows that are missing in 1C
    SCHEDULE_MARK_MISSING: bool = "mark_missing", switch, default = false;
    /// Mark them even if they are most of a table
    SCHEDULE_MASS_MARKING: bool = "allow_mass_marking", switch, default = false;
    /// The warehouse to load into
    SCHEDULE_SCHEMA: String = "db_schema", schema_name, unset = "the plain db_schema";
}

declare! {
    /// The keys of a `[[handler]]`, besides the [`LIMITS`].
    HANDLER:
    /// The name of a file in the plugins folder
    HANDLER_PLUGIN: String = "plugin", file_name;
    /// The name of the handler's row in handlers_1c
    HANDLER_NAME: String = "name", parsed, unset = "the plugin's";
    /// The warehouse that the handler reads
    HANDLER_SCHEMA: String = "schema", schema_name, unset = "db_schema";
    /// The schema of the handler's own tables
    HANDLER_TARGET_SCHEMA: String = "target_schema", schema_name, unset = "schema";
    /// The handler's own login
    HANDLER_DB_URL: Arc<PostgresUrl> = "db_url", postgres_url, unset = "the daemon's";
    /// The shortest time between windows, in seconds
    HANDLER_MIN_INTERVAL: Duration = "min_interval", seconds(0.0..), unset = "the plugin's";
    /// Let it write a table that another handler writes too
    HANDLER_SHARES_TABLES: bool = "shares_tables", switch, default = false;
    /// The hosts that the plugin may send HTTP requests to
    HANDLER_ALLOW_HOSTS: Vec<String> [from Json] = "allow_hosts", texts;
    /// The plugin's own settings
    HANDLER_SETTINGS: Map<String, Json> [from Json] = "settings", plugin_settings;
}

declare! {
    /// Keys that `[handlers]` sets for all handlers, and a `[[handler]]` for itself.
    LIMITS:
    /// The plugin's memory, in MiB
    MEMORY_MIB: usize = "memory_mib", number(1..=4096), default = 256;
    /// Seconds for one call of the plugin
    RUN_TIME: Duration = "run_time", seconds(0.1..), default = 3600;
    /// Seconds for one statement
    STATEMENT_TIME: Duration = "statement_time", seconds(0.1..), default = 1800;
    /// How many cursors may be open at the same time
    MAX_CURSORS: usize = "max_cursors", number(1..=1000), default = 16;
    /// The largest result, in MiB
    RESULT_MIB: usize = "result_mib", number(1..=1024), default = 32;
}

declare! {
    /// The keys of `[handlers]`, besides the [`LIMITS`].
    HANDLERS:
    /// The folder for compiled plugins
    CACHE_DIR: PathBuf = "cache_dir", parsed, env = "PRITOK_CACHE_DIR", unset = "~/.cache/pritok";
}

declare! {
    /// The keys of every `[[output]]`.
    OUTPUT:
    /// Its name as a handler
    OUTPUT_NAME: String = "name", parsed;
    /// Where it sends the rows: clickhouse or kafka
    OUTPUT_KIND: OutputKind = "kind", output_kind;
    /// The tables and marts to send: names from 1C, names of tables, or patterns
    OUTPUT_TABLES: Vec<String> [from Json] = "tables", texts;
    /// The warehouse that it reads
    OUTPUT_SCHEMA: String = "schema", schema_name, unset = "db_schema";
    /// The shortest time between windows, in seconds
    OUTPUT_MIN_INTERVAL: Duration = "min_interval", seconds(0.0..), default = 0;
    /// Seconds to wait for an answer of the receiver
    OUTPUT_TIMEOUT: Duration = "timeout", seconds(0.1..), default = 60;
    /// How much of a table is sent between two checkpoints, in MiB
    OUTPUT_BLOCK_MIB: i64 = "block_mib", number(1..=65_536), unset = "128, or 16 for Kafka";
}

declare! {
    /// The keys of an `[[output]]` to ClickHouse.
    CLICKHOUSE:
    /// The HTTP address, such as http://user:password@clickhouse:8123
    CLICKHOUSE_URL: HttpAddress = "url", http_address;
    /// The database in ClickHouse
    CLICKHOUSE_DATABASE: String = "database", parsed, default = "default";
    /// The cluster on which the tables are sharded and replicated
    CLICKHOUSE_CLUSTER: String = "cluster", parsed;
}

declare! {
    /// The keys of an `[[output]]` to Kafka.
    KAFKA:
    /// One or more brokers, such as kafka:9092
    KAFKA_BROKERS: Vec<String> [from Json] = "brokers", texts;
    /// The text before the name of the table in each topic
    KAFKA_TOPIC_PREFIX: String = "topic_prefix", topic_prefix;
    /// Properties of the Kafka client, as librdkafka names them
    KAFKA_PROPERTIES: Vec<(String, String)> [from Json] = "properties", client_properties;
}

/// The keys of a `[[sqlserver.table]]`. Each fills the column of `migration_tables` that has its name. They have
/// no defaults here: a key that is not set leaves its column at the default.
#[rustfmt::skip]
pub const TABLE_COLUMNS: [Setting<Json>; 14] = [
    SOURCE_TABLE,
    column("target_table", values::text_column, "The name of the table in PostgreSQL"),
    column("mode", |text| values::choice(text, &[("full incremental", text)]).map(Json::from), "How it is copied"),
    column("initial_load_mode", values::text_column, "full_then_incremental"),
    column("life_table", values::text_column, "The journal table"),
    column("datetime_column", values::text_column, "The time of a journal entry"),
    column("sequence_column", values::text_column, "The number of a journal entry"),
    column("operation_column", values::text_column, "The operation of a journal entry"),
    column("timescale", values::switch_column, "Make the target a hypertable"),
    column("timescale_time_column", values::text_column, "The time column of the hypertable"),
    column("soft_delete", values::switch_column, "Keep deleted rows, marked as deleted"),
    column("interval_seconds", |text| values::seconds(text, 0.01..).map(|time| time.as_secs_f64().into()), "Seconds between its runs"),
    column("cron", |text| text.parse::<Crontab>().map(|_| text.into()), "When this table runs"),
    column("enabled", values::switch_column, "Whether the table is copied"),
];
pub const SOURCE_TABLE: Setting<Json> =
    column("source_table", values::text_column, "The table in SQL Server");

/// Its keys that are lists. The names of their columns end with `_json`.
pub const TABLE_LISTS: [Setting<Json, Json>; 5] = [
    column("order_columns", values::list_column, "The sort order of the journal entries of one key"),
    column("upsert_operations", values::list_column, "The operation codes of inserts and updates"),
    column("delete_operations", values::list_column, "The operation codes of deletes"),
    column("primary_key", values::list_column, "The columns of the key"),
    column("exclude_columns", values::list_column, "The columns that are never read"),
];

const fn column<Input: ?Sized>(
    name: &'static str,
    parse: fn(&Input) -> Result<Json, String>,
    help: &'static str,
) -> Setting<Json, Input> {
    Setting { key: Key::new(name, help), parse }
}
