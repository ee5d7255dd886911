//! `pritok mart`.

mod check;
mod known;
mod report;

use std::time::Duration;

use clap::Subcommand;

use super::output;
use crate::config::Settings;
use crate::daemon;
use crate::error::{Error, Result};
use crate::handlers::control;
use crate::handlers::marts::{MartEntry, MartFolder, store};
use crate::jobs::JobKind;
use crate::postgres::Database;
use known::{KnownMart, marts_of, named};

#[derive(Subcommand)]
pub enum MartCommand {
    /// Show each mart's state, and whether it is incremental
    List {
        #[arg(long)]
        json: bool,
    },
    /// Show how a mart is kept current, the tables that it reads, and its size
    Explain {
        name: String,
        #[arg(long)]
        json: bool,
    },
    /// Compare one mart, or all, with its query, changing nothing; exits with 3 on a difference
    Check {
        name: Option<String>,
        #[arg(long)]
        json: bool,
    },
    /// Drop a mart whose file has been removed
    Drop { name: String },
}

pub async fn run(command: MartCommand, settings: &Settings) -> Result<()> {
    let mut warehouses: Vec<(Option<String>, Database)> = Vec::new();
    for database in settings.warehouses() {
        warehouses.push((database.schema.clone(), daemon::open_warehouse_to_report(&database).await?.db));
    }
    let open = |schema: Option<&str>| {
        let found = warehouses.iter().find(|(own, _)| *own == settings.database_in(schema).schema);
        found
            .map(|(_, db)| db.clone())
            .ok_or_else(|| Error::refused("a mart's file has just changed: try again"))
    };
    let mut folder = MartFolder::new(&settings.handlers, Duration::ZERO);
    match command {
        MartCommand::List { .. } | MartCommand::Explain { .. } => {
            folder.scan(async |schema| open(schema)).await
        }
        MartCommand::Check { .. } | MartCommand::Drop { .. } => folder.read_files().await,
    }
    let (mut marts, mut reported) = (Vec::new(), Vec::new());
    if let Some((_, db)) = warehouses.first() {
        let errors =
            sqlx::query_scalar("SELECT string_to_table(error, E'\\n') FROM pritok_jobs WHERE kind = $1");
        reported = errors.bind(JobKind::Marts.label()).fetch_all(db.pool()).await?;
    }
    for (at, (_, db)) in warehouses.iter().enumerate() {
        if warehouses[..at].iter().all(|(_, earlier)| earlier.schema() != db.schema()) {
            let is_here =
                |entry: &&MartEntry| open(entry.schema()).is_ok_and(|own| own.schema() == db.schema());
            marts.extend(marts_of(db, folder.entries.values().filter(is_here).collect(), &reported).await?);
        }
    }
    match command {
        MartCommand::List { json } => report::list(&marts, json).await,
        MartCommand::Explain { name, json } => report::explain(&named(&marts, &name)?.report().await?, json),
        MartCommand::Check { name: Some(name), json } => check::run(&[named(&marts, &name)?], json).await,
        MartCommand::Check { name: None, json } => check::run(&Vec::from_iter(&marts), json).await,
        // After its `schema` has changed, the one to drop is the one without a file.
        MartCommand::Drop { name } => {
            match marts.iter().find(|mart| mart.name == name && mart.entry.is_none()) {
                Some(mart) => drop_mart(mart).await,
                None => drop_mart(named(&marts, &name)?).await,
            }
        }
    }
}

async fn drop_mart(KnownMart { name, db, entry, stored, handler, .. }: &KnownMart<'_>) -> Result<()> {
    if let Some(entry) = entry {
        return Err(Error::refused(format!(
            "{} would build {name} again: remove that file first",
            entry.path
        )));
    }
    control::wait_until_stopped(db, name).await?;
    let written = handler.iter().flat_map(|handler| &handler.writes);
    let readers = control::list(db)
        .await?
        .into_iter()
        // An output stops sending a table that is gone.
        .filter(|other| other.output_tables.is_none())
        .filter(|other| written.clone().any(|table| other.on.contains(table)));
    let readers: Vec<_> = readers.map(|reader| reader.name).filter(|reader| reader != name).collect();
    if let Some(stored) = stored {
        if !readers.is_empty() {
            return Err(Error::refused(format!(
                "these handlers read {name}: {}. Change or remove them first",
                readers.join(", ")
            )));
        }
        store::drop(db, stored).await?;
    }
    control::remove(db, name).await?;
    output::line(&format!("Dropped {name}."));
    Ok(())
}
