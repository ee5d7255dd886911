//! `pritok full-load`.

use chrono::Local;
use tokio_util::sync::CancellationToken;

use super::output;
use crate::config::{LoadOptions, ScheduleSettings, Settings};
use crate::error::{Error, Result};
use crate::model::period::{Bound, Bounds, Period};
use crate::model::suggest::hint;
use crate::onec::Base;
use crate::onec::load::{Job, Loaded, Loader, Occasion, schedule};
use crate::warehouse::Warehouse;

#[derive(clap::Args)]
pub struct Arguments {
    /// By its name in 1C or its table's
    #[arg(required_unless_present = "schedule")]
    object: Option<String>,
    /// Run this schedule of pritok.toml now
    #[arg(long, value_name = "NAME", conflicts_with_all = ["object", "Dates", "batch_size", "mark_missing"])]
    schedule: Option<String>,
    #[command(flatten)]
    dates: Dates,
    /// The most entries on a page; pages adapt below it
    #[arg(long, value_name = "N", default_value_t = LoadOptions::BATCH_SIZE, value_parser = clap::value_parser!(u64).range(LoadOptions::BATCH_SIZES))]
    batch_size: u64,
    /// Flag the rows that 1C no longer has
    #[arg(long)]
    mark_missing: bool,
    /// Go on even when that is most of a table
    #[arg(long)]
    allow_mass_marking: bool,
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Dates {
    /// The date that the bounds apply to [default: the object's own]
    #[arg(long, value_name = "FIELD")]
    date_field: Option<String>,
    /// Inclusive: 2026-06-30, 30.06.2026, a date with a time, or a time back such as 3d
    #[arg(long, value_name = "DATE")]
    from: Option<Bound>,
    /// Inclusive; a bare date covers its whole day
    #[arg(long, value_name = "DATE")]
    to: Option<Bound>,
}

impl Dates {
    pub fn period(self) -> Result<Period> {
        Bounds { field: self.date_field, from: self.from, to: self.to }
            .at(Local::now().naive_local())
            .map_err(Error::settings)
    }
}

pub async fn run(arguments: Arguments, settings: &Settings, stop: &CancellationToken) -> Result<()> {
    let Arguments { object, batch_size, mark_missing, allow_mass_marking, json, .. } = arguments;
    let period = arguments.dates.period()?;
    let mut schedule = arguments.schedule.map(|name| find_schedule(settings, &name)).transpose()?;
    let exchange = settings
        .exchange_into(schedule.as_ref().map_or(&settings.database.schema, |schedule| &schedule.schema))?;
    let (base, warehouse) = (Base::new(exchange)?, Warehouse::open(&exchange.database).await?);
    let loader = Loader { settings: exchange, base: &base, warehouse: &warehouse, stop };

    let loaded = match &mut schedule {
        Some(schedule) => {
            schedule.options.allow_mass_marking |= allow_mass_marking;
            schedule::run_now(loader, schedule).await?
        }
        None => {
            let options = LoadOptions { batch_size, mark_missing, allow_mass_marking };
            loader
                .load(Job {
                    object: &object.unwrap_or_default(),
                    period: &period,
                    options,
                    occasion: Occasion::Command,
                })
                .await?
        }
    };
    match loaded {
        _ if json => output::json(&loaded),
        Some(loaded) => output::print(&summary(&loaded)),
        None => output::print("Stopped before the end. The same command goes on from there."),
    }
    Ok(())
}

fn find_schedule(settings: &Settings, name: &str) -> Result<ScheduleSettings> {
    settings.schedules.iter().find(|schedule| schedule.name == name).cloned().ok_or_else(|| {
        let hint = hint(name, settings.schedules.iter().map(|schedule| schedule.name.as_str()));
        Error::settings(format!("pritok.toml has no schedule {name:?}{hint}"))
    })
}

fn summary(loaded: &Loaded) -> String {
    let rare = [
        (loaded.marked_missing, "entries marked missing"),
        (loaded.unproven, "left unmarked for want of proof"),
        (loaded.quarantined, "quarantined"),
    ];
    let rare: String = rare
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, what)| format!(", {count} {what}"))
        .collect();
    format!(
        "{}: {} entries read, {} rows modified{rare}",
        loaded.object, loaded.entries, loaded.rows_modified
    )
}
