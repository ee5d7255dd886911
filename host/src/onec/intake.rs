//! From a reply to a batch whose tables are ready, with `$metadata` read again where the reply
//! suggests that it has changed.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use sqlx::PgConnection;

use super::atom::{self, Feed, Rules};
use super::base::Base;
use super::metadata::Metadata;
use super::reply::Reply;
use crate::database::Database;
use crate::error::Result;
use crate::model::table::Object;
use crate::warehouse::batch::Batch;
use crate::warehouse::schema::{self, Readiness};
use crate::warehouse::state::{names, objects};

/// So many objects are described in one statement.
const OBJECTS_AT_ONCE: usize = 200;

pub struct Intake<'a> {
    base: &'a Base,
    reply: Arc<Reply>,
    arrived_at: Instant,
    metadata: Arc<Metadata>,
    /// `metadata` was asked for after the reply arrived, so it is as good as it can get.
    fresh: bool,
    refused: HashMap<String, String>,
    feed: Feed,
}

impl<'a> Intake<'a> {
    /// Reads the whole reply. Nothing is written anywhere.
    pub async fn read(base: &'a Base, reply: Reply) -> Result<Self> {
        let (reply, arrived_at, refused) = (Arc::new(reply), Instant::now(), HashMap::new());
        let metadata = base.metadata().await?;
        let feed = decode(base, &reply, &metadata, &refused).await?;
        let mut intake = Self { base, reply, arrived_at, metadata, fresh: false, refused, feed };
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

    /// Creates or alters the batch's tables. An object that PostgreSQL cannot hold has its entries rejected.
    pub async fn prepare(mut self, db: &Database, conn: &mut PgConnection) -> Result<Batch> {
        loop {
            match schema::ensure(db, conn, &mut self.feed.batch.objects, self.fresh).await? {
                Readiness::Ready => return Ok(self.feed.batch),
                Readiness::NeedsFreshDescription => self.refresh().await?,
                Readiness::Refused { object, reason } => {
                    self.refused.insert(object, reason);
                    self.feed = decode(self.base, &self.reply, &self.metadata, &self.refused).await?;
                }
            }
        }
    }

    async fn refresh(&mut self) -> Result<()> {
        self.fresh = true;
        self.adopt(self.base.metadata_since(self.arrived_at).await?).await
    }

    async fn adopt(&mut self, metadata: Arc<Metadata>) -> Result<()> {
        if !Arc::ptr_eq(&metadata, &self.metadata) {
            self.metadata = metadata;
            self.feed = decode(self.base, &self.reply, &self.metadata, &self.refused).await?;
        }
        Ok(())
    }
}

async fn decode(
    base: &Base,
    reply: &Arc<Reply>,
    metadata: &Arc<Metadata>,
    refused: &HashMap<String, String>,
) -> Result<Feed> {
    let (reply, metadata, refused) = (reply.clone(), metadata.clone(), refused.clone());
    let settings = base.client.settings();
    let (batch, max_row_bytes) = (Batch::new(&settings.spool_dir), settings.max_row_bytes);
    let decoding = tokio::task::spawn_blocking(move || {
        let rules = Rules { metadata: &metadata, refused: &refused, max_row_bytes };
        atom::read(&reply, &rules, batch).map_err(|fault| reply.refusal(fault))
    });
    decoding.await?.map_err(|error| base.client.redact(error))
}

/// Lists every object that the base publishes in `metadata_objects_1c`.
pub async fn describe_objects(conn: &mut PgConnection, metadata: &Metadata) -> Result<()> {
    let names: Vec<_> = metadata.objects().collect();
    for some in names.chunks(OBJECTS_AT_ONCE) {
        let mut described: Vec<Object> =
            some.iter().filter_map(|name| Some(metadata.layout(name).ok()?.object)).collect();
        names::look_up(conn, &mut described).await?;
        objects::describe(conn, &described).await?;
    }
    Ok(())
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
