//! `pritok full-load`.

use std::sync::Arc;

use chrono::Local;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::output;
use crate::config::{LoadOptions, ScheduleSettings, Settings, keys};
use crate::daemon::{open_warehouse, open_warehouse_to_report, update_views};
use crate::error::{Error, Result};
use crate::jobs::{self, JobContext, Mode};
use crate::model::{Bound, Bounds, Period, hint, is_pattern};
use crate::sources::onec::load::several::{self, ListReport};
use crate::sources::onec::load::{LoadReport, LoadTask, Loader, Trigger, queue};
use crate::sources::onec::state::forgetting;
use crate::sources::onec::state::load_lists::LoadList;
use crate::sources::onec::state::retention::RetentionJob;
use crate::sources::onec::{Base, objects};

#[derive(clap::Args)]
pub struct FullLoadArgs {
    /// Names in 1C, names of tables, or patterns in quotes such as 'Catalog_*'
    #[arg(required_unless_present_any = ["schedule", "all", "queued"])]
    objects: Vec<String>,
    /// Every object that 1C publishes and that is not excluded
    #[arg(long, conflicts_with = "objects")]
    all: bool,
    /// Run this schedule of pritok.toml now
    #[arg(long, value_name = "NAME", conflicts_with_all = ["objects", "all", "Dates", "batch_size", "mark_missing"])]
    schedule: Option<String>,
    /// Only queue the loads, and leave the work to the daemon
    #[arg(long, conflicts_with_all = ["schedule", "Dates", "batch_size", "allow_mass_marking", "restart"])]
    queue: bool,
    /// Run the loads that are queued
    #[arg(long, conflicts_with_all = ["objects", "all", "schedule", "queue", "Dates", "batch_size", "mark_missing", "allow_mass_marking", "restart"])]
    queued: bool,
    /// Cancel the queued, running and failed loads of the objects
    #[arg(long, conflicts_with_all = ["schedule", "queue", "queued", "Dates", "batch_size", "mark_missing", "allow_mass_marking", "restart"])]
    cancel: bool,
    /// Also load the objects that an unfinished run of this command has loaded
    #[arg(long)]
    restart: bool,
    #[command(flatten)]
    dates: Dates,
    /// The most entries on a page; pages adapt below it
    #[arg(long, value_name = "N", default_value_t = LoadOptions::BATCH_SIZE, value_parser = clap::value_parser!(u64).range(keys::BATCH_SIZES))]
    batch_size: u64,
    /// Mark the rows that 1C no longer has as deleted
    #[arg(long)]
    mark_missing: bool,
    /// Mark them even if they are most of a table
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

pub async fn run(arguments: FullLoadArgs, settings: &Settings, stop: &CancellationToken) -> Result<()> {
    let FullLoadArgs {
        all,
        queue,
        queued,
        cancel,
        restart,
        batch_size,
        mark_missing,
        allow_mass_marking,
        json,
        ..
    } = arguments;
    let schedule = arguments.schedule.map(|name| find_schedule(settings, &name)).transpose()?;
    let (typed, period, options) = match &schedule {
        Some(ScheduleSettings { object, bounds, options, .. }) => (
            vec![object.clone()],
            bounds.at(Local::now().naive_local()).map_err(Error::settings)?,
            LoadOptions { allow_mass_marking: allow_mass_marking || options.allow_mass_marking, ..*options },
        ),
        None => (
            if all { vec!["*".to_owned()] } else { arguments.objects },
            arguments.dates.period()?,
            LoadOptions { batch_size, mark_missing, allow_mass_marking },
        ),
    };
    if cancel {
        return cancel_loads(settings, &typed, json).await;
    }
    let exchange = settings
        .exchange_into(schedule.as_ref().map_or(&settings.database.schema, |schedule| &schedule.schema))?;
    let (base, warehouse) = (Arc::new(Base::new(exchange)?), open_warehouse(&exchange.database).await?);
    let loader = &Loader {
        settings: Arc::new(exchange.clone()),
        base,
        warehouse: warehouse.clone(),
        stop: stop.clone(),
    };
    if schedule.is_some() || queued {
        // Run from cron, this may be the only process that there is.
        jobs::run(&mut RetentionJob(&warehouse.db), JobContext::new(&warehouse.leases, Mode::Once, stop))
            .await?;
    }
    let trigger = schedule.map_or(Trigger::Command, |schedule| Trigger::Schedule(schedule.name));
    let task = &LoadTask { period, options, trigger };

    if queue {
        return queue_loads(loader, &typed, mark_missing, json).await;
    }
    let loaded = if queued {
        let loads = queue::run_once(loader, settings.full_load_workers).await?;
        report(&loads, 0, json);
        loads.check()
    } else if let [object] = typed.as_slice()
        && !is_pattern(object)
    {
        let Some(loaded) = loader.load(object, task).await? else {
            if json {
                output::json(&json!({ "object": object, "is_stopped": true }));
            }
            return Err(Error::refused(
                "stopped before the end. Unless the load was cancelled, the same command goes on from there",
            ));
        };
        if json {
            output::json(&loaded)
        } else {
            output::print(&summary(&loaded))
        }
        Ok(())
    } else {
        let (loads, loaded_earlier) =
            load_several(loader, &typed, task, settings.full_load_workers, restart).await?;
        report(&loads, loaded_earlier, json);
        loads.check()
    };
    // Without a daemon, nothing else would give the new tables their views.
    loaded.and(update_views(&warehouse, &exchange.database, Some(&loader.base), stop).await)
}

async fn cancel_loads(settings: &Settings, typed: &[String], json: bool) -> Result<()> {
    let db = open_warehouse_to_report(&settings.database).await?.db;
    let (mut conn, mut cancelled) = (db.connect("cancel").await?, Vec::new());
    for object in forgetting::find(&db, typed).await? {
        if forgetting::cancel_loads(&db, &mut conn, &object).await? {
            cancelled.push(object);
        }
    }
    if json {
        output::json(&json!({ "cancelled": cancelled }));
    } else {
        output::print(&format!(
            "Cancelled the loads of {} objects. The rows that they have stored stay.",
            cancelled.len()
        ));
    }
    Ok(())
}

async fn queue_loads(loader: &Loader, typed: &[String], mark_missing: bool, json: bool) -> Result<()> {
    let mut objects = loader.select(typed, &Period::default()).await?;
    let mut conn = loader.warehouse.db.pool().acquire().await?;
    let errors = objects::queue(&loader.base, &mut conn, &mut objects, mark_missing).await?;
    if json {
        output::json(&json!({ "queued": objects }));
    } else {
        output::print(&format!(
            "Queued {} objects. `pritok run` loads them; `pritok status` shows how far it is.",
            objects.len()
        ));
    }
    match errors.len() {
        0 => Ok(()),
        count => Err(Error::refused(format!(
            "{count} objects cannot be stored, and were not queued:\n{}",
            errors.join("\n")
        ))),
    }
}

/// Also gives the number of objects that earlier runs of the command have loaded.
async fn load_several(
    loader: &Loader,
    typed: &[String],
    task: &LoadTask,
    workers: usize,
    restart: bool,
) -> Result<(ListReport, usize)> {
    loader.check_exclusions().await?;
    let selecting = loader.stop.run_until_cancelled(loader.select(typed, &task.period)).await;
    let selected = selecting.ok_or_else(|| Error::refused("stopped before the first object"))??;
    let list = LoadList::of(
        &loader.warehouse.db,
        &json!([typed, task.period, task.options.mark_missing]).to_string(),
    );
    if restart {
        list.clear().await?;
    }
    let done = list.loaded().await?;
    let (earlier, objects): (Vec<_>, Vec<_>) = selected.into_iter().partition(|object| done.contains(object));
    if !earlier.is_empty() {
        tracing::info!(
            "an earlier run of this command loaded {} objects; going on with the other {}",
            earlier.len(),
            objects.len()
        );
    }
    let loads = several::load(loader, objects, task, workers, Some(&list)).await;
    match (loads.remaining.is_empty(), loads.failed.is_empty()) {
        (true, true) => list.clear().await?,
        (true, false) => list.expire_soon().await?,
        (false, _) => {}
    }
    Ok((loads, earlier.len()))
}

fn report(ListReport { loaded, failed, remaining }: &ListReport, loaded_earlier: usize, json: bool) {
    if json {
        let failed: Vec<_> = failed
            .iter()
            .map(|(object, error)| json!({ "object": object, "error": error.explain() }))
            .collect();
        return output::json(
            &json!({ "loaded": loaded, "loaded_earlier": loaded_earlier, "failed": failed, "remaining": remaining }),
        );
    }
    // Of thousands of objects, most are empty.
    for loaded in
        loaded.iter().filter(|loaded| loaded.entries + loaded.rows_modified + loaded.unconfirmed > 0)
    {
        output::line(&summary(loaded));
    }
    failed.iter().for_each(|(object, error)| output::line(&format!("{object}: failed: {}", error.explain())));
    let sum = |count: fn(&LoadReport) -> u64| loaded.iter().map(count).sum();
    output::line(&summary(&LoadReport {
        object: format!("Loaded {} objects", loaded.len()),
        entries: sum(|loaded| loaded.entries),
        rows_modified: sum(|loaded| loaded.rows_modified),
        marked_missing: sum(|loaded| loaded.marked_missing),
        unconfirmed: sum(|loaded| loaded.unconfirmed),
        quarantined: sum(|loaded| loaded.quarantined),
    }));
    if loaded_earlier > 0 {
        output::print(&format!(
            "Skipped {loaded_earlier} objects that an earlier run loaded; --restart loads them again."
        ));
    }
}

fn find_schedule(settings: &Settings, name: &str) -> Result<ScheduleSettings> {
    settings.schedules.iter().find(|schedule| schedule.name == name).cloned().ok_or_else(|| {
        let hint = hint(name, settings.schedules.iter().map(|schedule| schedule.name.as_str()));
        Error::settings(format!("pritok.toml has no schedule {name:?}{hint}"))
    })
}

fn summary(loaded: &LoadReport) -> String {
    let rare = [
        (loaded.marked_missing, "entries marked missing"),
        (loaded.unconfirmed, "not marked, since 1C did not confirm that they are missing"),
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
