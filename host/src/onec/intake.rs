//! From a reply to a batch whose tables are ready, with `$metadata` read again where the reply
//! suggests that it has changed.

use std::sync::Arc;
use std::time::Instant;

use sqlx::PgConnection;

use super::atom::{Feed, Notes};
use super::base::Base;
use super::decoder::{Arrival, Decoder};
use super::metadata::Metadata;
use super::reply::Reply;
use crate::database::Database;
use crate::error::{ErrorKind, Result};
use crate::retry;
use crate::warehouse::batch::Batch;
use crate::warehouse::schema::{self, Readiness};

pub struct Intake<'a> {
    base: &'a Base,
    arrived_at: Instant,
    /// The metadata was asked for after the reply arrived, so it is as good as it can get.
    fresh: bool,
    reply: Reply,
    decoder: Decoder,
    feed: Feed,
}

impl<'a> Intake<'a> {
    /// Reads the reply to its end. Nothing is written anywhere.
    pub async fn read(base: &'a Base, Arrival { reply, decoder, decoding }: Arrival) -> Result<Self> {
        let arrived_at = Instant::now();
        let feed = decoding.end(base, &reply).await?;
        let mut intake = Self { base, arrived_at, fresh: false, reply, decoder, feed };
        if intake.feed.batch.rejected > 0 || base.is_new_drift(&intake.feed.drifted).await {
            intake.refresh().await?;
            base.accept_drift(&intake.feed.drifted).await;
        } else if intake.feed.batch.entries > 0 {
            intake.adopt(base.trusted_metadata().await?).await?;
        }
        Ok(intake)
    }

    pub fn batch(&self) -> &Batch {
        &self.feed.batch
    }

    pub fn notes(&self) -> &Notes {
        &self.feed.notes
    }

    /// The batch with no table made for it.
    pub fn into_batch(self) -> Batch {
        self.feed.batch
    }

    /// Creates or alters the batch's tables, and runs the transaction that stores it. An object that
    /// PostgreSQL cannot hold has its entries rejected, and the rest is stored.
    pub async fn store<T>(
        mut self,
        db: &Database,
        conn: &mut PgConnection,
        mut transaction: impl AsyncFnMut(&mut PgConnection, &Batch) -> Result<T>,
    ) -> Result<(Batch, T)> {
        loop {
            match schema::ensure(db, conn, &mut self.feed.batch.objects, self.fresh).await? {
                Readiness::NeedsFreshDescription => self.refresh().await?,
                Readiness::Refused { object, reason } => self.refuse(object, reason).await?,
                Readiness::Ready => match transaction(conn, &self.feed.batch).await {
                    Ok(outcome) => return Ok((self.feed.batch, outcome)),
                    // Only the server knows what an index, or the columns of former fields, add to a row.
                    Err(error) => match error.object().filter(|_| error.kind() == ErrorKind::RowTooLarge) {
                        Some(object) => self.refuse(object.to_owned(), retry::explain(&error)).await?,
                        None => return Err(error),
                    },
                },
            }
        }
    }

    async fn refuse(&mut self, object: String, reason: String) -> Result<()> {
        self.decoder.refused.insert(object, reason);
        self.decode_again().await
    }

    async fn decode_again(&mut self) -> Result<()> {
        self.feed = self.decoder.begin(self.base, self.reply.reader()).end(self.base, &self.reply).await?;
        Ok(())
    }

    async fn refresh(&mut self) -> Result<()> {
        self.fresh = true;
        self.adopt(self.base.metadata_since(self.arrived_at).await?).await
    }

    async fn adopt(&mut self, metadata: Arc<Metadata>) -> Result<()> {
        if !Arc::ptr_eq(&metadata, &self.decoder.metadata) {
            self.decoder.metadata = metadata;
            self.decode_again().await?;
        }
        Ok(())
    }
}

/// Quarantine is no place to be put in silently.
pub fn report_rejects(batch: &Batch, what: &str) {
    if let Some(first) = &batch.first_reject {
        tracing::error!(
            "{what}: {} of {} entries went to quarantine, the first because {}. See `pritok quarantine list`.",
            batch.rejected,
            batch.entries,
            first.reason
        );
    }
}
