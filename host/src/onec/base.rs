//! A 1C base: its client, and the latest reading of its `$metadata`.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Mutex;

use super::client::{Client, Failure, Request};
use super::metadata::Metadata;
use super::reply::Reply;
use crate::config::ExchangeSettings;
use crate::error::Result;
use crate::retry::{self, Backoff, Retry};

/// Some changes of type show in no value, so even a `$metadata` that fits is not trusted for ever.
const TRUSTED_FOR: Duration = Duration::from_secs(3600);

const RETRIES: u32 = 3;

pub struct Base {
    pub(super) client: Client,
    pub(super) auto_full_load: bool,
    pace: Duration,
    reading: Mutex<Option<Reading>>,
}

struct Reading {
    metadata: Arc<Metadata>,
    asked_at: Instant,
    /// Objects that differ from this `$metadata` though it was fresh: asking again will not help.
    always_drifting: BTreeSet<String>,
}

impl Base {
    pub fn new(settings: &ExchangeSettings) -> Result<Self> {
        let ExchangeSettings { auto_full_load, poll_interval: pace, .. } = *settings;
        Ok(Self { client: Client::new(&settings.base)?, auto_full_load, pace, reading: Mutex::default() })
    }

    /// One for each exchange. Those of one base share its limit on requests.
    pub fn of_all(exchanges: &[ExchangeSettings]) -> Result<Vec<Self>> {
        let mut bases: Vec<Self> = Vec::new();
        for exchange in exchanges {
            let mut base = Self::new(exchange)?;
            if let Some(same) = bases.iter().find(|other| other.client.settings().root == exchange.base.root)
            {
                base.client.turns = same.client.turns.clone();
            }
            bases.push(base);
        }
        Ok(bases)
    }

    /// For requests that change nothing: outlasts a few passing faults, but for those that the caller can cure.
    pub(super) async fn fetch_retrying(
        &self,
        request: &Request,
        is_curable: fn(&Failure) -> bool,
    ) -> Result<Reply, Failure> {
        let mut backoff = Backoff::new(self.pace);
        for _ in 0..RETRIES {
            let failure = match self.client.fetch(request).await {
                Err(failure)
                    if retry::verdict(failure.error.kind()).retry == Retry::Soon && !is_curable(&failure) =>
                {
                    failure
                }
                outcome => return outcome,
            };
            let pause = backoff.pause(Retry::Soon).unwrap_or_default();
            tracing::warn!("{}; asking again in {pause:.1?}", failure.error);
            tokio::time::sleep(pause).await;
        }
        self.client.fetch(request).await
    }

    /// The latest reading, however old.
    pub(super) async fn metadata(&self) -> Result<Arc<Metadata>> {
        self.metadata_unless(|_| false).await
    }

    /// A reading that is young enough to store data by.
    pub(super) async fn trusted_metadata(&self) -> Result<Arc<Metadata>> {
        self.metadata_unless(|reading| reading.asked_at.elapsed() > TRUSTED_FOR).await
    }

    /// A reading asked for after `moment`. If nothing has changed, it is the same `Arc` as before.
    pub(super) async fn metadata_since(&self, moment: Instant) -> Result<Arc<Metadata>> {
        self.metadata_unless(|reading| reading.asked_at < moment).await
    }

    pub(super) async fn is_new_drift(&self, objects: &BTreeSet<String>) -> bool {
        let reading = self.reading.lock().await;
        reading.as_ref().is_none_or(|reading| !objects.is_subset(&reading.always_drifting))
    }

    pub(super) async fn accept_drift(&self, objects: &BTreeSet<String>) {
        if let Some(reading) = self.reading.lock().await.as_mut() {
            reading.always_drifting.extend(objects.iter().cloned());
        }
    }

    async fn metadata_unless(&self, is_stale: impl Fn(&Reading) -> bool) -> Result<Arc<Metadata>> {
        let mut slot = self.reading.lock().await;
        if let Some(reading) = slot.as_ref().filter(|reading| !is_stale(reading)) {
            return Ok(reading.metadata.clone());
        }
        let asked_at = Instant::now();
        let metadata = self
            .read_metadata()
            .await
            .map_err(|error| self.client.redact(error).during("reading $metadata"))?;
        let reading = match slot.take() {
            Some(same) if *same.metadata == metadata => Reading { asked_at, ..same },
            _ => {
                tracing::info!(
                    "read $metadata: {} objects in {:.2?}",
                    metadata.objects().count(),
                    asked_at.elapsed()
                );
                Reading { metadata: Arc::new(metadata), asked_at, always_drifting: BTreeSet::new() }
            }
        };
        Ok(slot.insert(reading).metadata.clone())
    }

    async fn read_metadata(&self) -> Result<Metadata> {
        let reply = self.client.fetch(&Request::get("$metadata")).await?;
        let read = move || Metadata::read(reply.bytes(0..reply.len())).map_err(|fault| reply.refusal(fault));
        tokio::task::spawn_blocking(read).await?
    }
}
