//! `pritok verify`.

use std::collections::HashSet;
use std::slice;
use std::time::Duration;

use chrono::Local;

use super::full_load::Dates;
use super::{output, table, verify_totals};
use crate::config::{Settings, SqlServerSettings};
use crate::daemon::open_warehouse_to_report;
use crate::error::{Error, ErrorKind, Result};
use crate::handlers::outputs::{self, Output};
use crate::model::{Bound, Pattern, Period, hint_or, is_pattern};
use crate::sources::onec::verify::Verifier;
use crate::sources::onec::{Base, selection};
use crate::sources::sqlserver::{SqlServerSource, TableStatus};
use crate::views::compare::CHANGING;
use crate::warehouse::compare::{Certainty, Verification, Verified};
use crate::warehouse::names;

#[derive(clap::Args)]
pub struct VerifyArgs {
    /// Names, or patterns in quotes such as 'Catalog_*'. Without any, all that the warehouse has
    objects: Vec<String>,
    #[command(flatten)]
    dates: Dates,
    /// Compare the balances or turnovers of registers with those that 1C computes, instead of rows
    #[arg(long, conflicts_with = "Dates")]
    totals: bool,
    /// With --totals, take only the movements before this moment: 2026-07-01, or a date with a time
    #[arg(long, value_name = "DATE", requires = "totals")]
    at: Option<Bound>,
    /// Compare this output's tables in ClickHouse or Kafka with the warehouse, instead of the sources
    #[arg(long, value_name = "NAME", conflicts_with_all = ["Dates", "totals"])]
    output: Option<String>,
    /// How long to wait for the replication to catch up before differing rows are compared again
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    wait: u64,
    #[arg(long)]
    json: bool,
}

pub async fn run(arguments: VerifyArgs, settings: &Settings) -> Result<()> {
    let VerifyArgs { objects, dates, totals, at, output: output_name, wait, json } = arguments;
    let timeout = Duration::from_secs(wait);
    let verification = if let Some(name) = &output_name {
        verify_output(settings, name, &objects, timeout).await?
    } else if totals {
        let at = at.map(|at| at.start(Local::now().naive_local()));
        verify_totals::verify(settings, &objects, at, timeout).await?
    } else {
        verify_rows(settings, &objects, dates.period()?, timeout).await?
    };
    if json {
        output::json(&verification)
    } else {
        let unit = if output_name.is_some() { "rows" } else { "entries" };
        report(&verification, if totals { "rows of totals" } else { unit })
    }
    if !verification.failed.is_empty() {
        return Err(Error::refused(format!(
            "these could not be compared: {}",
            verification.failed.join(", ")
        )));
    }
    match verification.objects.iter().filter(|object| differs(object)).count() {
        0 => Ok(()),
        differing => Err(Error::new(
            if output_name.is_some() { ErrorKind::MartDiffers } else { ErrorKind::Differences },
            format!("{differing} of {} objects have differences", verification.objects.len()),
        )),
    }
}

fn differs(object: &Verified) -> bool {
    object.findings.iter().any(|findings| findings.kind != CHANGING)
}

async fn verify_output(
    settings: &Settings,
    name: &str,
    typed: &[String],
    timeout: Duration,
) -> Result<Verification> {
    let all = &settings.handlers.outputs;
    let Some(output) = all.iter().find(|output| output.name == name) else {
        let hint =
            hint_or(name, all.iter().map(|output| output.name.as_str()), "add an [[output]] to pritok.toml");
        return Err(Error::settings(format!("there is no output named {name}{hint}")));
    };
    let db = open_warehouse_to_report(&settings.database_in(output.schema.as_deref())).await?.db;
    outputs::verify(&Output::new(output, settings)?, &db, typed, timeout).await
}

async fn verify_rows(
    settings: &Settings,
    typed: &[String],
    period: Period,
    timeout: Duration,
) -> Result<Verification> {
    // Tables from SQL Server have no period.
    let sources = if period.is_whole() { &settings.sqlservers[..] } else { &[] };
    let (mut verification, found) = verify_tables(sources, typed, timeout).await?;
    let has_base = settings.exchange_into(&settings.database.schema).is_ok();
    let unfound: Vec<_> = typed.iter().filter(|name| !found.contains(name)).cloned().collect();
    // A pattern can match in both kinds of source.
    let patterns: Vec<_> = found.into_iter().filter(|name| is_pattern(name)).collect();
    let may_be_in_base = typed.is_empty() || !unfound.is_empty() || !patterns.is_empty();
    if typed.is_empty()
        && !settings.is_chosen
        && settings.exchanges.iter().any(|one| one.database.schema != settings.database.schema)
    {
        verification.add(verify_all_bases(settings, &period, timeout).await);
    } else if sources.is_empty() || has_base && may_be_in_base {
        verification.add(
            verify_base(settings, &settings.database.schema, &unfound, &patterns, &period, timeout).await?,
        );
    } else if let Some(name) = unfound.first() {
        return Err(table::unknown(name));
    }
    if verification.objects.is_empty() && verification.failed.is_empty() {
        return Err(Error::settings(
            "the warehouse has no object to compare: name one, as `pritok objects` lists them",
        ));
    }
    Ok(verification)
}

/// Compares the tables that `typed` names; with no names, all that are enabled. Also gives the names that it found.
async fn verify_tables(
    sources: &[SqlServerSettings],
    typed: &[String],
    timeout: Duration,
) -> Result<(Verification, Vec<String>)> {
    let (mut verification, mut found) = (Verification::default(), Vec::new());
    for settings in sources {
        let (warehouse, tables) = table::open_to_report(settings).await?;
        let enabled = || tables.iter().filter(|table| table.enabled);
        let mut chosen: Vec<_> = enabled().filter(|_| typed.is_empty()).collect();
        for name in typed {
            let pattern = Pattern::new(name);
            let matches = |table: &&TableStatus| {
                pattern.matches(&table.source_table) || pattern.matches(&table.target_table)
            };
            let meant: Vec<_> = if is_pattern(name) {
                enabled().filter(matches).collect()
            } else if found.contains(name) {
                Vec::new()
            } else {
                Vec::from_iter(TableStatus::find(&tables, name))
            };
            if !meant.is_empty() {
                found.push(name.clone());
            }
            chosen.extend(meant);
        }
        let mut seen = HashSet::new();
        chosen.retain(|table| seen.insert(&table.source_table));
        for TableStatus { source_table, .. } in chosen {
            match (SqlServerSource { settings, warehouse: &warehouse }).verify(source_table, timeout).await {
                Ok(of_table) => verification.add(of_table),
                Err(error) => {
                    tracing::error!("table {source_table}: {}", error.explain());
                    verification.failed.push(source_table.clone());
                }
            }
        }
    }
    Ok((verification, found))
}

/// A base that fails does not stop the others. Each object is named with its schema.
async fn verify_all_bases(settings: &Settings, period: &Period, timeout: Duration) -> Verification {
    let (mut all, mut seen) = (Verification::default(), HashSet::new());
    for schema in
        settings.exchanges.iter().map(|one| &one.database.schema).filter(|schema| seen.insert(*schema))
    {
        let prefix = schema.as_ref().map(|schema| format!("{schema}.")).unwrap_or_default();
        match verify_base(settings, schema, &[], &[], period, timeout).await {
            Ok(mut one) => {
                // The names of the default schema stay as they are with one base.
                let names =
                    one.objects.iter_mut().map(|verified| &mut verified.object).chain(&mut one.failed);
                names
                    .filter(|_| *schema != settings.database.schema)
                    .for_each(|name| name.insert_str(0, &prefix));
                all.add(one);
            }
            Err(error) => {
                tracing::error!("{}", error.explain());
                all.failed.push(format!("{prefix}*"));
            }
        }
    }
    all
}

/// The `optional` patterns need not match anything here. With neither kind, it takes all that the warehouse has.
async fn verify_base(
    settings: &Settings,
    schema: &Option<String>,
    typed: &[String],
    optional: &[String],
    period: &Period,
    timeout: Duration,
) -> Result<Verification> {
    let exchange = settings.exchange_into(schema)?;
    let (base, db) = (Base::new(exchange)?, open_warehouse_to_report(&exchange.database).await?.db);
    let mut tables = names::of_tables(&mut *db.pool().acquire().await?).await?;
    let objects = if typed.is_empty() && optional.is_empty() {
        selection::stored(&base, &mut *db.pool().acquire().await?, period).await?
    } else {
        let mut typed = typed.to_vec();
        for pattern in optional {
            match selection::select(&base, &mut tables, slice::from_ref(pattern), period).await {
                Err(error) if error.kind() == ErrorKind::Settings => tracing::info!("{error}"),
                matched => typed.push(matched.map(|_| pattern.clone())?),
            }
        }
        selection::select(&base, &mut tables, &typed, period).await?
    };
    Verifier::new(&base, &db, settings.nodes_of(schema)).verify(&objects, period, timeout).await
}

/// `unit` names what was read from the source.
fn report(verification: &Verification, unit: &str) {
    for object in &verification.objects {
        let verdict = match (object.findings.is_empty(), differs(object)) {
            (true, _) => "equal",
            (_, true) => "differs",
            _ => {
                "equal, except for sums that kept changing in 1C. To compare those, give an earlier date with --at"
            }
        };
        output::print(&format!("{}: {verdict} ({} {unit} read)", object.object, object.entries));
        for findings in &object.findings {
            let certainty = if findings.certainty == Certainty::Confirmed { "" } else { ", unconfirmed" };
            output::print(&format!("  {}: {} {}{certainty}", findings.table, findings.rows, findings.kind));
            findings.samples.iter().for_each(|sample| output::line(&format!("    {sample}")));
        }
    }
    if verification.objects.len() > 1 {
        let equal = verification.objects.iter().filter(|object| object.findings.is_empty()).count();
        output::print(&format!("{equal} of {} objects are equal.", verification.objects.len()));
    }
    let mut findings = verification.objects.iter().flat_map(|object| &object.findings);
    if findings.any(|findings| findings.certainty == Certainty::Unconfirmed) {
        let cause = verification.unconfirmed_because.unwrap_or(
            "they kept changing, there were too many to check again, or the source did not confirm them",
        );
        output::print(&format!("Unconfirmed rows may be changes that have not arrived yet: {cause}."));
    }
}
