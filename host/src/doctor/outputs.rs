//! The receiver of each output, and the tables that it names.

use super::report::{Checklist, Discovered};
use crate::config::{OutputSettings, Settings};
use crate::error::Result;
use crate::handlers::SendableTables;
use crate::handlers::outputs::Output;
use crate::warehouse::migrations;

pub async fn check(report: &mut Checklist, settings: &Settings, discovered: &Discovered) {
    for output in &settings.handlers.outputs {
        let name = &output.name;
        match async { Output::new(output, settings)?.check().await }.await {
            Ok(reached) => report.pass(format!("{name}: {reached}")),
            Err(error) => report.fail(format!("{name}: {error}"), "Correct its [[output]] in pritok.toml."),
        }
        if let Err(error) = check_tables(report, settings, discovered, output).await {
            report.fail_with(&error.during(name), "Check the output's `schema`.");
        }
    }
}

async fn check_tables(
    report: &mut Checklist,
    settings: &Settings,
    discovered: &Discovered,
    OutputSettings { name, tables, schema, .. }: &OutputSettings,
) -> Result<()> {
    let Some(db) = discovered.databases.get(&settings.database_in(schema.as_deref()).schema) else {
        return Ok(());
    };
    let is_set_up = migrations::is_current(db, &mut *db.pool().acquire().await?).await?;
    let sendable = if is_set_up { SendableTables::read(db).await? } else { SendableTables::default() };
    if let count @ 1.. = sendable.matching(tables).len() {
        report.pass(format!("{name} sends {count} of the warehouse's tables"));
    }
    for item in sendable.unmatched(tables) {
        report.warn(
            format!("{name} has {item} in `tables`, and no such table exists yet"),
            "Check the name with `pritok objects` or `pritok mart list`. A table is sent as soon as it appears.",
        );
    }
    Ok(())
}
