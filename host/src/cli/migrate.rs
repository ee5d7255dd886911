//! `pritok migrate`.

use super::output;
use crate::config::Settings;
use crate::error::Result;
use crate::status::Observer;
use crate::warehouse::state::migrations::{self, Pending};

#[derive(clap::Args)]
pub struct Arguments {
    /// Show the steps and change nothing
    #[arg(long)]
    dry_run: bool,
    #[arg(long)]
    json: bool,
}

pub async fn run(Arguments { dry_run, json }: Arguments, settings: &Settings) -> Result<()> {
    let (observer, mut all) = (Observer::new(settings), Vec::new());
    for db in observer.databases().await? {
        let pending = match dry_run {
            true => Pending::find(db, &mut db.connect("migrations").await?).await?,
            false => migrations::migrate(db).await?,
        };
        if !json {
            report(&pending, dry_run);
        }
        all.push(pending);
    }
    if json {
        output::json(&all);
    }
    Ok(())
}

fn report(Pending { schema, steps, .. }: &Pending, dry_run: bool) {
    if steps.is_empty() {
        return output::print(&format!("The schema {schema} is up to date."));
    }
    output::print(&format!("The schema {schema}:"));
    for (number, step) in (1..).zip(steps) {
        output::print(&format!("{number:>4}. {step}"));
    }
    output::print(if dry_run { "Nothing was changed." } else { "Done." });
}
