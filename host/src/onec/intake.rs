//! From a reply to a batch whose tables are ready, with `$metadata` read again where the reply
//! suggests that it has changed.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use sqlx::PgConnection;

use super::atom::{self, Expected, Feed, Notes, Rules};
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
    arrived_at: Instant,
    /// The metadata was asked for after the reply arrived, so it is as good as it can get.
    fresh: bool,
    decoder: Decoder,
    feed: Feed,
}

#[derive(Clone)]
struct Decoder {
    reply: Arc<Reply>,
    expected: Expected,
    metadata: Arc<Metadata>,
    refused: HashMap<String, String>,
}

impl<'a> Intake<'a> {
    /// Reads the whole reply. Nothing is written anywhere.
    pub async fn read(base: &'a Base, reply: Reply, expected: Expected) -> Result<Self> {
        let arrived_at = Instant::now();
        let decoder = Decoder {
            reply: Arc::new(reply),
            expected,
            metadata: base.metadata().await?,
            refused: HashMap::new(),
        };
        let feed = decoder.clone().decode(base).await?;
        let mut intake = Self { base, arrived_at, fresh: false, decoder, feed };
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

    /// Creates or alters the batch's tables. An object that PostgreSQL cannot hold has its entries rejected.
    pub async fn prepare(mut self, db: &Database, conn: &mut PgConnection) -> Result<Batch> {
        loop {
            match schema::ensure(db, conn, &mut self.feed.batch.objects, self.fresh).await? {
                Readiness::Ready => return Ok(self.feed.batch),
                Readiness::NeedsFreshDescription => self.refresh().await?,
                Readiness::Refused { object, reason } => {
                    self.decoder.refused.insert(object, reason);
                    self.feed = self.decoder.clone().decode(self.base).await?;
                }
            }
        }
    }

    async fn refresh(&mut self) -> Result<()> {
        self.fresh = true;
        self.adopt(self.base.metadata_since(self.arrived_at).await?).await
    }

    async fn adopt(&mut self, metadata: Arc<Metadata>) -> Result<()> {
        if !Arc::ptr_eq(&metadata, &self.decoder.metadata) {
            self.decoder.metadata = metadata;
            self.feed = self.decoder.clone().decode(self.base).await?;
        }
        Ok(())
    }
}

impl Decoder {
    async fn decode(self, base: &Base) -> Result<Feed> {
        let settings = base.client.settings();
        let (batch, max_row_bytes) = (Batch::new(&settings.spool_dir), settings.max_row_bytes);
        let decoding = tokio::task::spawn_blocking(move || {
            let Self { reply, expected, metadata, refused } = &self;
            atom::read(reply, &Rules { metadata, refused, max_row_bytes, expected }, batch)
                .map_err(|fault| reply.refusal(fault))
        });
        decoding.await?.map_err(|error| base.client.redact(error))
    }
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

/// Gives the tables that were taken over from an earlier tool all their declared columns.
pub async fn complete_inherited(db: &Database, conn: &mut PgConnection, metadata: &Metadata) -> Result<()> {
    let inherited = schema::inherited::tables(conn).await?;
    if inherited.is_empty() {
        return Ok(());
    }
    let mut tables = names::of_tables(conn).await?;
    for object in metadata.objects() {
        if inherited.contains(&tables.name(object))
            && let Ok(layout) = metadata.layout(object)
        {
            schema::complete(db, conn, layout.object).await?;
        }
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
