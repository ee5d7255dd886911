//! The `[[schedule]]` tables, and what they share with `pritok full-load`.

use chrono::Local;

use super::file::FileTable;
use super::section::Section;
use super::values;
use crate::error::{Error, Result};
use crate::model::crontab::Crontab;
use crate::model::period::Bounds;

const KEYS: [&str; 10] = [
    "name",
    "object",
    "cron",
    "date_field",
    "from",
    "to",
    "batch_size",
    "mark_missing",
    "allow_mass_marking",
    "db_schema",
];

#[derive(Debug, Clone, Copy)]
pub struct LoadOptions {
    /// The most entries on a page.
    pub batch_size: u64,
    pub mark_missing: bool,
    pub allow_mass_marking: bool,
}

impl LoadOptions {
    pub const BATCH_SIZE: u64 = 5000;
    pub const BATCH_SIZES: std::ops::RangeInclusive<u64> = 1..=1_000_000;
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self { batch_size: Self::BATCH_SIZE, mark_missing: false, allow_mass_marking: false }
    }
}

#[derive(Debug, Clone)]
pub struct ScheduleSettings {
    pub name: String,
    pub object: String,
    pub cron: Crontab,
    pub bounds: Bounds,
    pub options: LoadOptions,
    /// The warehouse, and through it the base.
    pub schema: Option<String>,
}

pub(super) fn read(
    tables: Vec<FileTable<'_>>,
    default_schema: Option<&String>,
) -> Result<Vec<ScheduleSettings>> {
    let mut schedules: Vec<ScheduleSettings> = Vec::new();
    for table in tables {
        let place = table.place().to_owned();
        let section = table.into_section(KEYS)?;
        let object =
            section.text("object").ok_or_else(|| Error::settings(format!("{place}: `object` is missing")))?;
        let name = section.text("name").unwrap_or(object);
        let schedule = if schedules.iter().any(|other| other.name == name) {
            Err(Error::settings("two schedules have this name: give each its own `name`"))
        } else {
            one(&section, name, object, default_schema)
        };
        schedules.push(schedule.map_err(|error| error.during(format!("schedule {name}")))?);
    }
    Ok(schedules)
}

fn one(
    section: &Section,
    name: &str,
    object: &str,
    default_schema: Option<&String>,
) -> Result<ScheduleSettings> {
    let bounds = Bounds {
        field: section.text("date_field").map(str::to_owned),
        from: section.parse("from", str::parse)?,
        to: section.parse("to", str::parse)?,
    };
    bounds.at(Local::now().naive_local()).map_err(Error::settings)?;
    Ok(ScheduleSettings {
        name: name.to_owned(),
        object: object.to_owned(),
        cron: section
            .parse("cron", str::parse)?
            .ok_or_else(|| Error::settings("`cron` is missing, such as \"0 3 * * *\""))?,
        bounds,
        options: LoadOptions {
            batch_size: section
                .count("batch_size", LoadOptions::BATCH_SIZES)?
                .unwrap_or(LoadOptions::BATCH_SIZE),
            mark_missing: section.switch("mark_missing")?.unwrap_or(false),
            allow_mass_marking: section.switch("allow_mass_marking")?.unwrap_or(false),
        },
        schema: section.parse("db_schema", values::schema_name)?.or(default_schema.cloned()),
    })
}
