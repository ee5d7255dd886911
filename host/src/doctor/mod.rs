//! Checks of everything that Pritok depends on. They change nothing, in PostgreSQL or in a source.

mod data;
mod database;
mod marts;
mod onec;
mod outputs;
mod plugins;
mod report;
mod settings;
mod sqlserver;
mod views;

use report::Discovered;
pub use report::{Area, CheckOutcome, Checklist, DoctorCheck};

use crate::config::{Environment, Settings};
use crate::error::Error;

pub async fn check_all(report: &mut Checklist, loaded: Result<&Settings, &Error>, environment: &Environment) {
    if report.enter(Area::Settings) || loaded.is_err() {
        settings::check(report, loaded, environment);
    }
    let Ok(settings) = loaded else { return };
    let mut discovered = Discovered::default();
    if report.enter(Area::Database) {
        database::check(report, settings, &mut discovered).await;
    } else if report.only != [Area::Settings] {
        // The other areas look into the warehouse too.
        database::check(&mut Checklist::new(&[], |_| {}), settings, &mut discovered).await;
    }
    let asks_1c = report.enter(Area::Onec);
    for exchange in &settings.exchanges {
        let tables = if asks_1c { onec::check(report, settings, exchange, &discovered).await } else { None };
        discovered.add_tables(&exchange.database.schema, tables);
    }
    let asks_server = report.enter(Area::SqlServer);
    for source in &settings.sqlservers {
        let tables = if asks_server { sqlserver::check(report, source, &discovered).await } else { None };
        discovered.add_tables(&source.database.schema, tables);
    }
    if report.enter(Area::Plugins) || report.enter(Area::Marts) {
        check_plugins_and_marts(report, settings, &discovered).await;
    }
    if report.enter(Area::Outputs) {
        outputs::check(report, settings, &discovered).await;
    }
}

async fn check_plugins_and_marts(report: &mut Checklist, settings: &Settings, discovered: &Discovered) {
    let (marts, mut tables) = (marts::load(settings, discovered).await, Vec::new());
    if report.enter(Area::Plugins) {
        tables =
            plugins::check(report, settings, discovered, &marts::tables(&marts, settings, discovered)).await;
    }
    if report.enter(Area::Marts) {
        marts::check(report, settings, discovered, &marts, tables).await;
    }
}
