//! `pritok verify`.

use std::time::Duration;

use super::full_load::Dates;
use super::output;
use crate::config::Settings;
use crate::error::{Error, ErrorKind, Result};
use crate::onec::verify::{Verification, Verifier};
use crate::onec::{Base, objects};
use crate::warehouse::Warehouse;
use crate::warehouse::compare::Standing;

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
    let period = arguments.dates.period()?;
    let schema = &settings.database.schema;
    let base = Base::new(settings.exchange_into(schema)?)?;
    let db = Warehouse::open_to_report(&settings.database).await?.db;
    let (mut names, takes_all) = (arguments.objects.clone(), arguments.objects.is_empty());
    if takes_all {
        let listed = objects::list(&base, &mut db.connect("objects").await?).await?;
        names.extend(listed.into_iter().filter(|listed| listed.is_in_warehouse).map(|listed| listed.object));
    }
    let own_exchanges = settings.exchanges.iter().filter(|exchange| exchange.database.schema == *schema);
    let nodes = own_exchanges.filter_map(|exchange| exchange.node.clone()).collect();
    let verifier = Verifier { base: &base, db: &db, nodes, patience: Duration::from_secs(arguments.wait) };
    let verification = verifier.verify(&names, &period, takes_all).await?;
    if verification.objects.is_empty() {
        return Err(Error::settings(
            "the warehouse has no object to compare: name one, as `pritok objects` lists them",
        ));
    }

    if arguments.json {
        output::json(&verification)
    } else {
        report(&verification)
    }
    match verification.objects.iter().filter(|object| !object.findings.is_empty()).count() {
        0 => Ok(()),
        differing => Err(Error::new(
            ErrorKind::Differences,
            format!("{differing} of {} objects have differences", verification.objects.len()),
        )),
    }
}

fn report(verification: &Verification) {
    for object in &verification.objects {
        let verdict = if object.findings.is_empty() { "equal" } else { "differs" };
        output::print(&format!("{}: {verdict} ({} entries read)", object.object, object.entries));
        for findings in &object.findings {
            let standing = if findings.standing == Standing::Confirmed { "" } else { ", unconfirmed" };
            output::print(&format!("  {}: {} {}{standing}", findings.table, findings.rows, findings.kind));
            findings
                .samples
                .iter()
                .for_each(|sample| output::print(&format!("    {}", sample.replace(char::is_control, " "))));
        }
    }
    let mut findings = verification.objects.iter().flat_map(|object| &object.findings);
    if findings.any(|findings| findings.standing == Standing::Unconfirmed) {
        let cause = verification
            .unconfirmed_because
            .unwrap_or("they kept changing, were too many to recheck, or 1C gave no proof");
        output::print(&format!("Unconfirmed rows may be changes on their way: {cause}."));
    }
}
