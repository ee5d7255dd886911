//! `pritok handler`.

use std::time::Instant;

use chrono::{DateTime, Utc};
use clap::Subcommand;
use tokio_util::sync::CancellationToken;

use super::{output, wait};
use crate::config::Settings;
use crate::daemon;
use crate::error::{Error, Result};
use crate::handlers::control::{self, HandlerAction, HandlerStatus};
use crate::handlers::{failure, run_once};
use crate::jobs;
use crate::model::hint_or;
use crate::postgres::Database;
use crate::warehouse::{Warehouse, writes};

#[derive(Subcommand)]
pub enum HandlerCommand {
    /// Show each handler's state
    List {
        #[arg(long)]
        json: bool,
    },
    /// Bring a handler up to date now; if a daemon runs it, ask that daemon to do so
    Run {
        name: String,
        #[command(flatten)]
        wait: Waiting,
    },
    /// Request a rebuild
    Rebuild {
        name: String,
        #[command(flatten)]
        wait: Waiting,
    },
    /// Let a handler run again, from where it stopped
    Enable { name: String },
    /// Stop calling a handler
    Disable { name: String },
    /// Remove the state of a handler that is no longer installed. Its tables stay
    Remove { name: String },
}

#[derive(clap::Args, Clone, Copy, Default)]
pub struct Waiting {
    /// Return only when the handler has finished; exit with 1 if it fails
    #[arg(long)]
    wait: bool,
    /// The longest time to wait for a daemon
    #[arg(long, value_name = "SECONDS", default_value_t = 3600, requires = "wait")]
    timeout: u32,
}

pub async fn run(command: HandlerCommand, settings: &Settings, stop: &CancellationToken) -> Result<()> {
    let known = statuses(settings).await?;
    let find = |name: &str| known.iter().find(|(status, _)| status.name == name);
    let require = |name: &str| {
        let names = known.iter().map(|(status, _)| status.name.as_str());
        find(name).ok_or_else(|| unknown(name, names, "`pritok handler list` shows those that have run"))
    };
    let (name, action, done, waiting) = match &command {
        HandlerCommand::List { json } => {
            report(&known.iter().map(|(status, _)| status).collect::<Vec<_>>(), *json);
            return Ok(());
        }
        HandlerCommand::Remove { name } => return remove(require(name)?).await,
        HandlerCommand::Run { name, wait } => {
            (name, HandlerAction::Run, "was woken in the process that runs it", *wait)
        }
        HandlerCommand::Rebuild { name, wait } => (name, HandlerAction::Rebuild, "will be rebuilt", *wait),
        HandlerCommand::Enable { name } => (name, HandlerAction::Enable, "is enabled", Waiting::default()),
        HandlerCommand::Disable { name } => (name, HandlerAction::Disable, "is disabled", Waiting::default()),
    };
    let must_run = action == HandlerAction::Run || waiting.wait;
    if must_run && find(name).is_some_and(|(status, _)| !status.enabled) {
        return Err(failure(format!("{name} is disabled: run `pritok handler enable` first")));
    }
    if action == HandlerAction::Run && find(name).is_none_or(|(status, _)| !status.has_runner) {
        return run_here(name, waiting.wait, settings, stop).await;
    }
    let (status, Warehouse { db, .. }) = require(name)?;
    let since = writes::clock(&mut *db.pool().acquire().await?).await?;
    control::request(db, name, action).await?;
    if !waiting.wait {
        let note =
            if status.enabled || action != HandlerAction::Rebuild { "" } else { " when it is enabled" };
        output::print(&format!("{name} {done}{note}"));
    } else if jobs::until_stopped(stop, wait_for_daemon(db, status, since, waiting.timeout)).await? {
        output::print(&format!("{name}: up to date"));
    } else {
        run_here(name, true, settings, stop).await?;
    }
    Ok(())
}

/// `before` is the handler's status before the request. False if no process runs the handler.
async fn wait_for_daemon(
    db: &Database,
    before: &HandlerStatus,
    since: DateTime<Utc>,
    timeout: u32,
) -> Result<bool> {
    let (name, started) = (&before.name, Instant::now());
    loop {
        let status = control::list(db).await?.into_iter().find(|status| status.name == *name);
        let reason = match status.ok_or_else(|| failure(format!("{name} was removed")))? {
            status if status.has_handled(since) => return Ok(true),
            HandlerStatus { enabled: false, .. } => "was disabled".to_owned(),
            HandlerStatus { last_error: Some(error), failure_count, .. }
                if failure_count > before.failure_count =>
            {
                format!("has failed: {error}")
            }
            HandlerStatus { has_runner: false, .. } => return Ok(false),
            status if started.elapsed().as_secs() >= timeout.into() => {
                format!("has not finished in {timeout} s: {}", status.status)
            }
            _ => {
                tokio::time::sleep(wait::POLL).await;
                continue;
            }
        };
        return Err(failure(format!("{name} {reason}")));
    }
}

async fn remove((status, warehouse): &(HandlerStatus, Warehouse)) -> Result<()> {
    let HandlerStatus { name, writes, .. } = status;
    if status.has_runner {
        return Err(failure(format!(
            "a process runs {name}. First remove its plugin, its [[handler]] or [[output]] in pritok.toml, or its SQL file"
        )));
    }
    control::remove(&warehouse.db, name).await?;
    let tables =
        if writes.is_empty() { String::new() } else { format!(" These tables stay: {}.", writes.join(", ")) };
    output::line(&format!("Removed {name}.{tables}"));
    Ok(())
}

/// The handlers of the default warehouse, and of those that instances and marts name.
async fn statuses(settings: &Settings) -> Result<Vec<(HandlerStatus, Warehouse)>> {
    let (of_marts, mut schemas, mut statuses) =
        (settings.handlers.schemas_of_marts(), Vec::new(), Vec::new());
    let named = settings.handlers.named_schemas();
    for schema in [None].into_iter().chain(named.chain(of_marts.iter().map(String::as_str)).map(Some)) {
        if schema.is_some_and(|schema| schemas.iter().any(|seen| seen == schema)) {
            continue;
        }
        let warehouse = daemon::open_warehouse_to_report(&settings.database_in(schema)).await?;
        schemas.push(warehouse.db.schema().to_owned());
        let listed = control::list(&warehouse.db).await?;
        statuses.extend(listed.into_iter().map(|status| (status, warehouse.clone())));
    }
    Ok(statuses)
}

/// With `must_finish`, a handler that could not do its work, as without its tables, is an error.
async fn run_here(
    name: &str,
    must_finish: bool,
    settings: &Settings,
    stop: &CancellationToken,
) -> Result<()> {
    let (handlers, problems) = daemon::load_handlers(settings).await?;
    let Some((handler, warehouse)) = handlers.iter().find(|(handler, _)| handler.name == name) else {
        let names = handlers.iter().map(|(handler, _)| handler.name.as_str());
        problems.iter().for_each(|problem| output::error(problem));
        return Err(unknown(name, names, "`pritok plugin list` and `pritok mart list` show the files"));
    };
    // A mart that is recomputed whole does nothing without a request.
    if handler.description.is_mart {
        control::request(&warehouse.db, name, HandlerAction::Run).await?;
    }
    run_once(&[(handler.clone(), warehouse.clone())], stop).await?;
    if stop.is_cancelled() {
        return Err(jobs::stopped());
    }
    for status in control::list(&warehouse.db).await?.iter().filter(|status| status.name == name) {
        if must_finish && (status.is_rebuilding || !status.waiting_for.is_empty()) {
            return Err(failure(format!("{name} has not finished: {}", status.status)));
        }
        output::print(&format!("{name}: {}", status.status));
    }
    Ok(())
}

fn unknown<'a>(name: &str, known: impl Iterator<Item = &'a str>, otherwise: &str) -> Error {
    Error::settings(format!("there is no handler named {name}{}", hint_or(name, known, otherwise)))
}

fn report(statuses: &[&HandlerStatus], json: bool) {
    if json {
        return output::json(&statuses);
    }
    let row = |status: &&HandlerStatus| {
        let error = status.last_error.as_deref().and_then(|error| error.lines().next());
        vec![
            status.name.clone(),
            status.schema.clone(),
            if status.has_runner { "yes" } else { "no" }.to_owned(),
            status.status.clone(),
            status.last_run_at.map(|at| at.format("%F %T UTC").to_string()).unwrap_or_default(),
            error.unwrap_or_default().to_owned(),
        ]
    };
    let headers = ["NAME", "SCHEMA", "RUNNING", "STATUS", "LAST RUN", "LAST ERROR"];
    output::table(&headers, statuses.iter().map(row));
    output::methods(statuses.iter().filter_map(|status| Some((&status.name, status.method()?))));
}
