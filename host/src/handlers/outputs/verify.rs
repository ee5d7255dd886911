//! `pritok verify --output`.
//!
//! While a process follows the tables, the keys that have changed since it last sent a table are left out. A deleted row
//! can be removed from the warehouse between the two reads, so a difference counts only if a second round finds it too.

use std::time::{Duration, Instant};

use sqlx::{Connection, PgConnection};

use super::compare::{Comparison, Side};
use super::output::Output;
use super::progress;
use super::receiver::{SendError, SendResult};
use super::source::SourceTable;
use crate::error::{Error, Result};
use crate::handlers::{Schemas, SendableTables, control, failure};
use crate::postgres::Database;
use crate::warehouse::compare::{Certainty, Differences, Verification, Verified};
use crate::warehouse::{priority, writes};

const POLL: Duration = Duration::from_millis(200);

/// `typed` chooses among the output's tables. If one of them fails, the others are still compared.
pub async fn verify(
    output: &Output,
    db: &Database,
    typed: &[String],
    timeout: Duration,
) -> Result<Verification> {
    let (name, sendable) = (&output.settings.name, SendableTables::read(db).await?);
    let mut tables = sendable.matching(&output.settings.tables);
    if let Some(item) = typed
        .iter()
        .find(|item| !sendable.matching(&[(*item).clone()]).iter().any(|one| tables.contains(one)))
    {
        return Err(Error::settings(format!("the output {name} sends no table {item}")));
    }
    let chosen = sendable.matching(typed);
    tables.retain(|table| typed.is_empty() || chosen.contains(table));
    if tables.is_empty() {
        return Err(Error::settings(format!("none of the tables of the output {name} exists yet")));
    }
    let unconfirmed_because = wait_for_output(db, name, timeout).await?;
    let check = TableCheck { output, db, is_followed: unconfirmed_because.is_none() };
    let mut verification = Verification { unconfirmed_because, ..Verification::default() };
    for table in tables {
        let explain = |error: SendError| output.options.secrets.mask(&format!("verifying {table}: {error}"));
        match check.compare(&table).await {
            Ok(verified) => verification.objects.push(verified),
            Err(error @ SendError::Output(_)) => return Err(failure(explain(error))),
            Err(error) => {
                tracing::error!("{}", explain(error));
                verification.failed.push(table);
            }
        }
    }
    Ok(verification)
}

/// Returns the reason if the output does not catch up with the present.
async fn wait_for_output(db: &Database, name: &str, timeout: Duration) -> Result<Option<&'static str>> {
    let (since, started) = (writes::clock(&mut *db.pool().acquire().await?).await?, Instant::now());
    loop {
        return Ok(match control::list(db).await?.into_iter().find(|status| status.name == name) {
            Some(status) if status.has_handled(since) => None,
            Some(status) if !status.enabled => Some("the output is disabled"),
            Some(status) if status.last_error.is_some() => Some("the output is failing"),
            Some(status) if status.has_runner && started.elapsed() < timeout => {
                tokio::time::sleep(POLL).await;
                continue;
            }
            Some(status) if status.has_runner => Some("the output did not catch up in time"),
            _ => Some("no process runs the output"),
        });
    }
}

struct TableCheck<'a> {
    output: &'a Output,
    db: &'a Database,
    is_followed: bool,
}

impl TableCheck<'_> {
    async fn compare(&self, name: &str) -> SendResult<Verified> {
        let (mut conn, mut comparison) =
            (self.db.connect("verify").await?, Comparison::begin(self.db, self.output).await?);
        let mut verified = self.take_round(&mut conn, &mut comparison, name).await?;
        if verified.findings.iter().any(|findings| !findings.samples.is_empty()) {
            verified = self.take_round(&mut conn, &mut comparison, name).await?;
        }
        comparison.close().await;
        conn.close().await?;
        Ok(verified)
    }

    async fn take_round(
        &self,
        conn: &mut PgConnection,
        comparison: &mut Comparison,
        name: &str,
    ) -> SendResult<Verified> {
        let Output { settings, options, receiver } = self.output;
        let (destination, mut tx) = (receiver.destination(), conn.begin().await?);
        priority::mark_low_priority(self.db, &mut tx).await?;
        let table = SourceTable::lock_and_read(&mut tx, &Schemas::of(options, self.db), name).await?;
        let state = progress::read(&mut tx, &settings.name, &destination, Some(name)).await?.pop();
        let finding = |kind: &str, certainty, rows, samples| Differences {
            table: name.to_owned(),
            kind: kind.to_owned(),
            certainty,
            rows,
            samples,
        };
        let progress = state.and_then(|state| {
            state.progress.filter(|progress| {
                progress.is_published && progress.shape == table.shape(&state.requests, progress)
            })
        });
        let Some(progress) = progress else {
            let findings =
                vec![finding("table whose copy has not ended", Certainty::Unconfirmed, 1, Vec::new())];
            return Ok(Verified { object: name.to_owned(), entries: 0, findings });
        };
        let target = &*receiver.open(&table, &progress).await?;
        comparison.add_received(target).await?;
        let entries = comparison
            .add_rows(&mut tx, target, &table.live_rows(&progress, 0, None), Side::Warehouse)
            .await?;
        let skips_unsent = self.is_followed && !table.is_sent_whole;
        if skips_unsent {
            comparison.add_rows(&mut tx, target, &table.changes(&progress, None), Side::Unsent).await?;
        }
        let after = progress::read(&mut tx, &settings.name, &destination, Some(name)).await?.pop();
        let is_at_rest = after.is_some_and(|after| {
            !after.is_due && after.progress.is_some_and(|after| after.sent_until == progress.sent_until)
        });
        tx.commit().await?;
        comparison.finish_round().await?;
        let certainty =
            if skips_unsent || is_at_rest { Certainty::Confirmed } else { Certainty::Unconfirmed };
        let findings = comparison.differences().await?.into_iter().map(|(kind, rows, keys)| {
            finding(&kind, certainty, rows, keys.iter().map(|key| target.key_text(key)).collect())
        });
        Ok(Verified { object: name.to_owned(), entries, findings: findings.collect() })
    }
}
