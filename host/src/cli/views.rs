//! `pritok views`.

use std::collections::BTreeMap;

use tokio_util::sync::CancellationToken;

use super::output;
use crate::config::{DatabaseSettings, Settings};
use crate::daemon::{open_warehouse, open_warehouse_to_report, update_views};
use crate::error::{Error, Result};
use crate::model::{NameList, odata_name};
use crate::sources::onec::Base;
use crate::views::report::{TableViews, ViewsReport};
use crate::warehouse::history;

/// Of each kind of advice, unless objects are named.
const LINES_SHOWN: usize = 20;

#[derive(clap::Subcommand)]
pub enum ViewsCommand {
    /// List the views, and say what to publish or load so that references get their names
    List {
        /// Only these objects, with all their details. Names, or patterns in quotes
        objects: Vec<String>,
        #[arg(long)]
        json: bool,
    },
    /// Bring the views, totals and sub-conto up to date now, for when no daemon is running
    Update,
    /// Drop the views that the settings no longer ask for, and stop the histories that they do not name
    Drop,
}

pub async fn run(command: ViewsCommand, settings: &Settings, stop: &CancellationToken) -> Result<()> {
    let database = settings.database_in(None);
    if let ViewsCommand::Update = command {
        if !database.has_views() && database.views.ext_dimensions.is_empty() {
            return Err(Error::settings("the views are off: set views = true, or PRITOK_VIEWS=true"));
        }
        let base = settings.exchange_into(&database.schema).ok().map(Base::new).transpose()?;
        return update_views(&open_warehouse(&database).await?, &database, base.as_ref(), stop).await;
    }
    let db = open_warehouse_to_report(&database).await?.db;
    let mut conn = db.connect("views").await?;
    let report = ViewsReport::read(&db, &mut conn, &database).await?;
    if let ViewsCommand::List { objects, json } = command {
        return list(report, &database, &objects, json);
    }
    history::stop_unlisted(&db, &mut conn).await?;
    let errors = report.drop_unused(&db, &mut conn, &database).await?;
    output::print(&format!("Dropped {} views and functions.", report.unused.len() - errors.len()));
    errors.iter().for_each(|error| output::error(error));
    match errors.len() {
        0 => Ok(()),
        left => Err(Error::refused(format!(
            "{left} could not be dropped: drop what depends on them, and run this again"
        ))),
    }
}

fn list(mut report: ViewsReport, database: &DatabaseSettings, typed: &[String], json: bool) -> Result<()> {
    let listed = NameList::new(typed.iter().map(String::as_str));
    let origins: Vec<_> =
        report.tables.iter().map(|table| (odata_name(&table.object), table.table.clone())).collect();
    if let Some(name) =
        listed.unmatched(origins.iter().map(|(origin, table)| (origin.as_str(), table.as_str()))).first()
    {
        return Err(Error::settings(format!("no view shows {name:?}. `pritok views list` lists them all")));
    }
    report.tables.retain(|table| typed.is_empty() || listed.has(&odata_name(&table.object), &table.table));
    if json {
        output::json(&report);
        return Ok(());
    }
    if report.tables.is_empty() {
        output::print(match database.has_views() {
            true => "There are no views yet. An object gets its view with its first change or full load.",
            false => "The views are off. To turn them on, set views = true, or PRITOK_VIEWS=true.",
        });
    } else {
        let rows = report.tables.iter().flat_map(|table| {
            let row = |name: &String, problem: Option<&str>| {
                vec![name.clone(), table.object.clone(), problem.unwrap_or("current").to_owned()]
            };
            table.views.iter().map(move |view| row(&view.name, view.problem.as_deref()))
        });
        output::table(&["VIEW", "OBJECT", "STATE"], rows);
        output::print(&format!(
            "\n{} of {} references have a readable name.",
            report.resolved_references, report.references
        ));
    }
    let limit = if typed.is_empty() { LINES_SHOWN } else { usize::MAX };
    for (heading, lines) in advice(&report.tables) {
        section(heading, &lines, limit);
    }
    section("These are no longer updated. `pritok views drop` drops them:", &report.unused, limit);
    section("Check the settings:", &report.warnings, usize::MAX);
    Ok(())
}

fn advice(tables: &[TableViews]) -> [(&'static str, Vec<String>); 3] {
    let (mut targets, mut unknown, mut renamed) = (BTreeMap::<_, usize>::new(), Vec::new(), Vec::new());
    for table in tables {
        for reference in &table.unresolved {
            match &reference.target {
                Some(target) => *targets.entry(target).or_default() += 1,
                None => unknown.push(format!("{}.{}", table.object, reference.field)),
            }
        }
        for view in &table.views {
            renamed.extend(
                view.renamed_columns.iter().map(|(full, name)| format!("{}: {full} is {name}", view.name)),
            );
        }
    }
    let mut targets = Vec::from_iter(targets);
    targets.sort_by_key(|(_, references)| std::cmp::Reverse(*references));
    [
        (
            "To get more names, add these objects to the exchange plan, and load them with `pritok full-load`:",
            targets
                .iter()
                .map(|(target, references)| format!("{target} (references: {references})"))
                .collect(),
        ),
        (
            "1C does not say where these point. Publish their targets to OData, or name them in views_references:",
            unknown,
        ),
        ("These columns have other names than in 1C, because PostgreSQL cuts long names:", renamed),
    ]
}

fn section(heading: &str, lines: &[String], limit: usize) {
    if !lines.is_empty() {
        output::print(&format!("\n{heading}"));
    }
    lines.iter().take(limit).for_each(|line| output::line(&format!("  {line}")));
    if lines.len() > limit {
        output::print(&format!(
            "  and {} more. To see them all, name the objects, or add --json",
            lines.len() - limit
        ));
    }
}
