//! Trying quarantined entries again, against today's `$metadata` and limits.

use sqlx::PgConnection;

use super::atom::Expected;
use super::base::Base;
use super::decoder::Awaited;
use super::intake::Intake;
use super::reply::{Reply, ReplyWriter};
use crate::config::ExchangeSettings;
use crate::coordination::priority::prevail;
use crate::coordination::signals::Cause;
use crate::database::Database;
use crate::error::{ErrorKind, Result};
use crate::warehouse::batch::Batch;
use crate::warehouse::state::log::LogRows;
use crate::warehouse::state::objects;
use crate::warehouse::state::quarantine::{self, Quarantined};
use crate::warehouse::store::Storing;

/// Each entry ends up stored, or stays with its present reason. One that has been resolved
/// meanwhile is left alone.
pub async fn retry(
    settings: &ExchangeSettings,
    base: &Base,
    db: &Database,
    conn: &mut PgConnection,
    entries: &[Quarantined],
) -> Result<()> {
    let pid = sqlx::query_scalar("SELECT pg_backend_pid()").fetch_one(&mut *conn).await?;
    let same_package = |one: &Quarantined, other: &Quarantined| {
        (&one.exchange, one.message_no, &one.envelope) == (&other.exchange, other.message_no, &other.envelope)
    };
    let mut groups: Vec<_> = entries.chunk_by(same_package).rev().collect();
    while let Some(group) = groups.pop() {
        let is_too_large = prevail(db, pid, retry_together(settings, base, db, conn, group)).await?;
        // PostgreSQL does not say which row it was, and the others are sound.
        if is_too_large && group.len() > 1 {
            groups.extend(group.chunks(group.len().div_ceil(2)).rev());
        }
    }
    Ok(())
}

/// For entries of one package. Tells whether PostgreSQL found a row too large.
async fn retry_together(
    settings: &ExchangeSettings,
    base: &Base,
    db: &Database,
    conn: &mut PgConnection,
    entries: &[Quarantined],
) -> Result<bool> {
    let Some(Quarantined { exchange, message_no, envelope, .. }) = entries.first() else { return Ok(false) };
    let ids: Vec<_> = entries.iter().map(|entry| entry.id).collect();
    let (awaited, body) = Awaited::begin(base, Expected::Package).await?;
    let intake = Intake::read(base, awaited.arrive(feed(body, conn, envelope, &ids).await?)).await?;
    let log = LogRows::start(
        conn,
        exchange,
        &intake.batch().objects,
        Some(*message_no).filter(|number| *number != 0),
    )
    .await?;
    let mut is_too_large = false;
    let transaction = async |conn: &mut PgConnection, batch: &Batch| {
        let mut storing = Storing::begin(db, conn, batch, exchange).await?;
        quarantine::settle_retry(&mut storing.tx, &ids).await?;
        let merged = storing.merge(*message_no).await;
        let merged = merged.inspect_err(|error| is_too_large |= error.kind() == ErrorKind::RowTooLarge)?;
        objects::meet(&mut storing.tx, &batch.objects, settings.auto_full_load && *message_no != 0).await?;
        log.record(&mut storing.tx, &merged).await?;
        log.finish(&mut storing.tx).await?;
        storing.commit(&merged, Cause::Change).await
    };
    intake.store(db, conn, transaction).await?;
    Ok(is_too_large)
}

/// The entries inside the feed they came in.
async fn feed(mut feed: ReplyWriter, conn: &mut PgConnection, envelope: &str, ids: &[i64]) -> Result<Reply> {
    feed.write(format!("<{envelope}>").into()).await?;
    let root = envelope.split_whitespace().next().unwrap_or_default();
    for &id in ids {
        for number in 0.. {
            match quarantine::piece(conn, id, number).await? {
                Some(piece) => feed.write(piece.into()).await?,
                // Deleted by hand just now. Its place must be kept, as entries are matched by position.
                None if number == 0 => {
                    feed.write(format!("<{}entry/>", root.trim_end_matches("feed")).into()).await?
                }
                None => break,
            }
        }
    }
    feed.write(format!("</{root}>").into()).await?;
    feed.finish().await
}
