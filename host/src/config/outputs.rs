//! The `[[output]]` tables.

use std::time::Duration;

use super::file::{FileTable, substitute};
use super::keys;
use super::section::Section;
use super::setting::Setting;
use super::values::{HttpAddress, OutputKind};
use crate::error::{Error, Result};

/// Kafka's own names have these words wherever the value is secret.
const SECRET_WORDS: [&str; 5] = ["password", "secret", "key.pem", "jaas", "oauthbearer.config"];

#[derive(Clone, PartialEq, Eq)]
pub struct OutputSettings {
    pub name: String,
    /// As they are written.
    pub tables: Vec<String>,
    /// `None` is the default warehouse.
    pub schema: Option<String>,
    pub min_interval: Duration,
    pub timeout: Duration,
    pub block_mib: i64,
    pub receiver: ReceiverSettings,
}

#[derive(Clone, PartialEq, Eq)]
pub enum ReceiverSettings {
    ClickHouse(ClickHouseSettings),
    Kafka(KafkaSettings),
}

#[derive(Clone, PartialEq, Eq)]
pub struct ClickHouseSettings {
    pub address: HttpAddress,
    pub database: String,
    pub cluster: Option<String>,
}

#[derive(Clone, PartialEq, Eq)]
pub struct KafkaSettings {
    /// Separated by commas.
    pub brokers: String,
    pub topic_prefix: String,
    pub properties: Vec<(String, String)>,
}

pub(super) fn read_all(file: &mut FileTable<'_>) -> Result<Vec<OutputSettings>> {
    let mut outputs: Vec<OutputSettings> = Vec::new();
    for table in file.take_tables("output")? {
        let (place, output) = (table.place.clone(), OutputSettings::read(table)?);
        if outputs.iter().any(|other| other.name == output.name) {
            return Err(Error::settings(format!(
                "{place}: two outputs are named {}; rename one",
                output.name
            )));
        }
        outputs.push(output);
    }
    Ok(outputs)
}

impl OutputSettings {
    fn read(mut table: FileTable<'_>) -> Result<Self> {
        let kind = table.peek(&keys::OUTPUT_KIND.key)?.get(&keys::OUTPUT_KIND)?;
        let tables = take_list(&mut table, &keys::OUTPUT_TABLES);
        let (section, receiver) = match kind {
            OutputKind::ClickHouse => read_clickhouse(table)?,
            OutputKind::Kafka => read_kafka(table)?,
        };
        let block_mib = if kind == OutputKind::Kafka { 16 } else { 128 };
        Ok(Self {
            name: section.get(&keys::OUTPUT_NAME)?,
            tables: tables?,
            schema: section.optional(&keys::OUTPUT_SCHEMA)?,
            min_interval: section.get(&keys::OUTPUT_MIN_INTERVAL)?,
            timeout: section.get(&keys::OUTPUT_TIMEOUT)?,
            block_mib: section.optional(&keys::OUTPUT_BLOCK_MIB)?.unwrap_or(block_mib),
            receiver,
        })
    }

    pub(super) fn secrets(&self) -> Vec<String> {
        match &self.receiver {
            ReceiverSettings::ClickHouse(settings) => {
                settings.address.login.iter().map(|(_, password)| password.clone()).collect()
            }
            ReceiverSettings::Kafka(settings) => {
                let is_secret = |name: &str| SECRET_WORDS.iter().any(|word| name.contains(word));
                settings
                    .properties
                    .iter()
                    .filter(|(name, _)| is_secret(name))
                    .map(|(_, text)| text.clone())
                    .collect()
            }
        }
    }
}

/// A required list. Its items can also be in one text, separated by commas.
fn take_list(
    table: &mut FileTable<'_>,
    setting: &Setting<Vec<String>, serde_json::Value>,
) -> Result<Vec<String>> {
    let text = table.take(setting)?.unwrap_or_default().join(",");
    let text = substitute(&text, table.environment).map_err(|error| error.during(&table.place))?;
    let items =
        Vec::from_iter(text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(str::to_owned));
    if items.is_empty() { Err(setting.key.missing().during(&table.place)) } else { Ok(items) }
}

fn read_clickhouse(table: FileTable<'_>) -> Result<(Section, ReceiverSettings)> {
    let section = table.into_section(keys::OUTPUT.iter().chain(keys::CLICKHOUSE))?;
    let settings = ClickHouseSettings {
        address: section.get(&keys::CLICKHOUSE_URL)?,
        database: section.get(&keys::CLICKHOUSE_DATABASE)?,
        cluster: section.optional(&keys::CLICKHOUSE_CLUSTER)?,
    };
    Ok((section, ReceiverSettings::ClickHouse(settings)))
}

fn read_kafka(mut table: FileTable<'_>) -> Result<(Section, ReceiverSettings)> {
    let brokers = take_list(&mut table, &keys::KAFKA_BROKERS);
    let mut properties = table.take(&keys::KAFKA_PROPERTIES)?.unwrap_or_default();
    for (name, text) in &mut properties {
        let place = format!("{}, the property {name}", table.place);
        *text = substitute(text, table.environment).map_err(|error| error.during(&place))?;
        check_property(name, text).map_err(|why| Error::settings(format!("{place}: {why}")))?;
    }
    let section = table.into_section(keys::OUTPUT.iter().chain(keys::KAFKA))?;
    let topic_prefix = section.get(&keys::KAFKA_TOPIC_PREFIX)?;
    let settings = KafkaSettings { brokers: brokers?.join(","), topic_prefix, properties };
    Ok((section, ReceiverSettings::Kafka(settings)))
}

fn check_property(name: &str, text: &str) -> Result<(), &'static str> {
    match (name.trim_start_matches("topic."), text) {
        ("acks" | "request.required.acks", "all" | "-1") => Ok(()),
        ("acks" | "request.required.acks", _) => Err("with any value but all, rows can be lost. Remove it"),
        ("partitioner", "random") => Err("the messages of one key would lose their order. Remove it"),
        ("transactional.id", _) => Err("Pritok uses no Kafka transactions. Remove it"),
        ("bootstrap.servers" | "metadata.broker.list", _) => Err("use `brokers` instead"),
        _ => Ok(()),
    }
}
