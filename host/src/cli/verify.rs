//! `pritok verify`.

use std::time::Duration;

use super::full_load::Dates;
use super::{output, table};
use crate::config::{Settings, SqlServerSettings};
use crate::error::{Error, ErrorKind, Result};
use crate::model::period::Period;
use crate::onec::verify::Verifier;
use crate::onec::{Base, objects};
use crate::retry;
use crate::sqlserver::{Source, TableStatus};
use crate::warehouse::Warehouse;
use crate::warehouse::compare::{Standing, Verification};

#[derive(clap::Args)]
pub struct Arguments {
    /// Without any, all that the warehouse has
    objects: Vec<String>,
    #[command(flatten)]
    dates: Dates,
    /// How long to wait for the exchange's reader to finish a cycle
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    wait: u64,
    #[arg(long)]
    json: bool,
}

pub async fn run(arguments: Arguments, settings: &Settings) -> Result<()> {
    let (period, patience) = (arguments.dates.period()?, Duration::from_secs(arguments.wait));
    let (mut names, takes_all) = (arguments.objects.clone(), arguments.objects.is_empty());
    // Tables from SQL Server have no period.
    let sources = if period.is_whole() { &settings.sqlservers[..] } else { &[] };
    let (mut verification, failed) = verify_tables(sources, &mut names, patience).await?;
    let has_base = settings.exchange_into(&settings.database.schema).is_ok();
    if sources.is_empty() || has_base && (takes_all || !names.is_empty()) {
        verification.add(verify_base(settings, names, &period, patience).await?);
    } else if let Some(name) = names.first() {
        return Err(table::unknown(name));
    }
    if verification.objects.is_empty() && failed.is_empty() {
        return Err(Error::settings(
            "the warehouse has no object to compare: name one, as `pritok objects` lists them",
        ));
    }

    if arguments.json {
        output::json(&verification)
    } else {
        report(&verification)
    }
    if !failed.is_empty() {
        return Err(Error::new(
            ErrorKind::Refused,
            format!("these tables could not be compared: {}", failed.join(", ")),
        ));
    }
    match verification.objects.iter().filter(|object| !object.findings.is_empty()).count() {
        0 => Ok(()),
        differing => Err(Error::new(
            ErrorKind::Differences,
            format!("{differing} of {} objects have differences", verification.objects.len()),
        )),
    }
}

/// Compares the tables among `names` and takes them off that list; with no names, all that are enabled.
/// Also gives those that failed.
async fn verify_tables(
    sources: &[SqlServerSettings],
    names: &mut Vec<String>,
    patience: Duration,
) -> Result<(Verification, Vec<String>)> {
    let (mut verification, mut failed, takes_all) = (Verification::default(), Vec::new(), names.is_empty());
    for settings in sources {
        let (warehouse, tables) = table::open_to_report(settings).await?;
        let mut chosen: Vec<_> = tables.iter().filter(|table| takes_all && table.enabled).collect();
        names.retain(|name| TableStatus::find(&tables, name).inspect(|table| chosen.push(table)).is_none());
        for TableStatus { source_table, .. } in chosen {
            match (Source { settings, warehouse: &warehouse }).verify(source_table, patience).await {
                Ok(of_table) => verification.add(of_table),
                Err(error) => {
                    tracing::error!("table {source_table}: {}", retry::explain(&error));
                    failed.push(source_table.clone());
                }
            }
        }
    }
    Ok((verification, failed))
}

async fn verify_base(
    settings: &Settings,
    mut names: Vec<String>,
    period: &Period,
    patience: Duration,
) -> Result<Verification> {
    let (schema, takes_all) = (&settings.database.schema, names.is_empty());
    let base = Base::new(settings.exchange_into(schema)?)?;
    let db = Warehouse::open_to_report(&settings.database).await?.db;
    if takes_all {
        let listed = objects::list(&base, &mut db.connect("objects").await?).await?;
        names.extend(listed.into_iter().filter(|listed| listed.is_in_warehouse).map(|listed| listed.object));
    }
    let own_exchanges = settings.exchanges.iter().filter(|exchange| exchange.database.schema == *schema);
    let nodes = own_exchanges.filter_map(|exchange| exchange.node.clone()).collect();
    Verifier { base: &base, db: &db, nodes, patience }.verify(&names, period, takes_all).await
}

fn report(verification: &Verification) {
    for object in &verification.objects {
        let verdict = if object.findings.is_empty() { "equal" } else { "differs" };
        output::print(&format!("{}: {verdict} ({} entries read)", object.object, object.entries));
        for findings in &object.findings {
            let standing = if findings.standing == Standing::Confirmed { "" } else { ", unconfirmed" };
            output::print(&format!("  {}: {} {}{standing}", findings.table, findings.rows, findings.kind));
            findings.samples.iter().for_each(|sample| output::line(&format!("    {sample}")));
        }
    }
    let mut findings = verification.objects.iter().flat_map(|object| &object.findings);
    if findings.any(|findings| findings.standing == Standing::Unconfirmed) {
        let cause = verification
            .unconfirmed_because
            .unwrap_or("they kept changing, were too many to recheck, or the source gave no proof");
        output::print(&format!("Unconfirmed rows may be changes on their way: {cause}."));
    }
}
