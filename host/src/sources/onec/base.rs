//! A 1C base: its client, and its cached `$metadata`.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use sqlx::PgConnection;
use tokio::sync::Mutex;

use super::client::Client;
use super::metadata::Metadata;
use super::request::Request;
use super::state;
use crate::config::{DatabaseSettings, ExchangeSettings};
use crate::error::{Error, ErrorKind, Result};
use crate::model::{Exclusions, Fields, Object};
use crate::postgres::Database;

/// A change of type may show in no value, so `$metadata` is read again after this time even if all data fits it.
const TRUSTED_FOR: Duration = Duration::from_secs(3600);
/// How soon 1C is asked again after it has failed to build `$metadata`.
const RETRY_AFTER: Duration = Duration::from_secs(300);

pub const METADATA_ADVICE: &str = "If other requests work, the cause is one published object. It has an attribute with \
    a standard name (such as DataVersion), or one that refers to an external data source. Remove that object from \
    the list of published objects";

pub struct Base {
    pub(super) client: Client,
    /// The longest delay before the first retry of a request.
    pub(super) retry_interval: Duration,
    exclusions: Exclusions,
    /// Where the last good `$metadata` is stored.
    warehouse: Option<DatabaseSettings>,
    cache: Mutex<Option<CachedMetadata>>,
    /// The objects whose fields this process has recorded, and the `$metadata` that they were from.
    described: Mutex<(Weak<Metadata>, BTreeSet<String>)>,
}

#[derive(Clone)]
struct CachedMetadata {
    metadata: Arc<Metadata>,
    asked_at: Instant,
    took: Duration,
    /// When 1C sent it. `None` once the warehouse has it.
    unsaved_at: Option<DateTime<Utc>>,
    /// Why this is the last good `$metadata`, and not a new one.
    failure: Option<Error>,
    /// What did not fit this `$metadata` even when it was fresh, so reading it again will not help.
    known_mismatches: BTreeSet<String>,
}

impl Base {
    pub fn new(settings: &ExchangeSettings) -> Result<Self> {
        let (exclusions, warehouse) = (settings.exclusions.clone(), Some(settings.database.clone()));
        Ok(Self { exclusions, warehouse, ..Self::without_warehouse(settings)? })
    }

    /// For work that stores nothing, and may have no database.
    pub fn without_warehouse(settings: &ExchangeSettings) -> Result<Self> {
        Ok(Self {
            client: Client::new(&settings.base)?,
            retry_interval: settings.poll_interval,
            exclusions: Exclusions::default(),
            warehouse: None,
            cache: Mutex::default(),
            described: Mutex::default(),
        })
    }

    /// One for each exchange. Exchanges with the same base share its limit on requests.
    pub fn of_all(exchanges: &[ExchangeSettings]) -> Result<Vec<Self>> {
        let mut bases: Vec<Self> = Vec::new();
        for exchange in exchanges {
            let mut base = Self::new(exchange)?;
            let root = &exchange.base.root;
            if let Some(same) = bases.iter().find(|other| other.client.settings.root == *root) {
                base.client.permits = same.client.permits.clone();
            }
            bases.push(base);
        }
        Ok(bases)
    }

    /// The same base under the exclusions of `settings`. It fails if `$metadata` shows that they are wrong.
    pub async fn with_exclusions(&self, settings: &ExchangeSettings) -> Result<Self> {
        let mut base = Self::new(settings)?;
        base.client.permits = self.client.permits.clone();
        self.metadata().await?;
        if let Some(cached) = self.cache.lock().await.clone() {
            let metadata = Arc::new(cached.metadata.with(&base.exclusions, cached.metadata.widened.clone()));
            metadata.check_exclusions().map_err(Error::settings)?;
            base.cache =
                Mutex::new(Some(CachedMetadata { metadata, known_mismatches: BTreeSet::new(), ..cached }));
        }
        Ok(base)
    }

    pub fn address(&self) -> &str {
        self.client.settings.root.as_str()
    }

    /// The cached `$metadata`, however old.
    pub async fn metadata(&self) -> Result<Arc<Metadata>> {
        self.metadata_unless(|_| false).await
    }

    /// Fresh enough for storing data.
    pub(super) async fn trusted_metadata(&self) -> Result<Arc<Metadata>> {
        let trusted_for =
            |cached: &CachedMetadata| if cached.failure.is_some() { RETRY_AFTER } else { TRUSTED_FOR };
        self.metadata_unless(|cached| cached.asked_at.elapsed() > trusted_for(cached)).await
    }

    /// For a request that keeps failing, and may do so because `$metadata` has changed. 1C spends only
    /// a small share of its time building it, however many requests fail.
    pub(super) async fn recent_metadata(&self) -> Result<Arc<Metadata>> {
        self.metadata_unless(|cached| cached.asked_at.elapsed() > 15 * cached.took).await
    }

    /// Requested after `moment`. If nothing has changed, it is the same `Arc` as before.
    pub(super) async fn metadata_since(&self, moment: Instant) -> Result<Arc<Metadata>> {
        self.metadata_unless(|cached| cached.asked_at < moment).await
    }

    pub async fn metadata_failure(&self) -> Option<Error> {
        self.cache.lock().await.as_ref()?.failure.clone()
    }

    pub(super) async fn is_new_mismatch(&self, mismatches: &BTreeSet<String>) -> bool {
        let cached = self.cache.lock().await;
        cached.as_ref().is_none_or(|cached| !mismatches.is_subset(&cached.known_mismatches))
    }

    pub(super) async fn accept_mismatches(&self, mismatches: &BTreeSet<String>) {
        if let Some(cached) = self.cache.lock().await.as_mut() {
            cached.known_mismatches.extend(mismatches.iter().cloned());
        }
    }

    /// Makes these integer fields `numeric`, in the cached `$metadata` and all later ones.
    pub(super) async fn widen(&self, fields: &Fields) -> Result<Arc<Metadata>> {
        if let Some(cached) = self.cache.lock().await.as_mut()
            && !fields.is_subset(&cached.metadata.widened)
        {
            let widened = &cached.metadata.widened | fields;
            cached.metadata = Arc::new(cached.metadata.with(&self.exclusions, widened));
        }
        self.metadata().await
    }

    /// Saves `$metadata` and the widened fields in the warehouse. Runs before data is stored.
    pub(super) async fn save_metadata(&self, conn: &mut PgConnection) -> Result<()> {
        let latest =
            self.cache.lock().await.as_ref().map(|cached| (cached.metadata.clone(), cached.unsaved_at));
        let Some((metadata, unsaved_at)) = latest else { return Ok(()) };
        state::metadata::save_widened(conn, &metadata.widened).await?;
        let Some(read_at) = unsaved_at else { return Ok(()) };
        let types = metadata.clone();
        let bytes = tokio::task::spawn_blocking(move || types.to_bytes()).await?;
        let bytes =
            bytes.map_err(|error| Error::wrap(ErrorKind::Internal, "cannot compress $metadata", error))?;
        state::metadata::save(conn, read_at, &bytes, &metadata).await?;
        if let Some(cached) = self.cache.lock().await.as_mut() {
            cached.unsaved_at.take_if(|unsaved_at| *unsaved_at == read_at);
        }
        Ok(())
    }

    /// Records the fields that rows are about to be stored with. A table still fits when a field has left, so
    /// without this record the field's return could go unnoticed.
    pub(super) async fn describe(
        &self,
        conn: &mut PgConnection,
        metadata: &Arc<Metadata>,
        objects: &[Object],
    ) -> Result<()> {
        let current = Arc::downgrade(metadata);
        let new: Vec<_> = match &*self.described.lock().await {
            (of, names) if of.ptr_eq(&current) => {
                objects.iter().filter(|one| !names.contains(&one.name)).cloned().collect()
            }
            _ => objects.to_vec(),
        };
        if new.is_empty() {
            return Ok(());
        }
        state::objects::describe(conn, &new).await?;
        let (of, names) = &mut *self.described.lock().await;
        if !of.ptr_eq(&current) {
            (*of, *names) = (current, BTreeSet::new());
        }
        names.extend(new.into_iter().map(|object| object.name));
        Ok(())
    }

    async fn metadata_unless(&self, is_stale: impl Fn(&CachedMetadata) -> bool) -> Result<Arc<Metadata>> {
        let mut cache = self.cache.lock().await;
        let cached = match cache.as_ref() {
            Some(cached) if !is_stale(cached) => cached,
            previous => {
                let fresh = self.refresh(previous).await?;
                cache.insert(fresh)
            }
        };
        Ok(cached.metadata.clone())
    }

    async fn refresh(&self, previous: Option<&CachedMetadata>) -> Result<CachedMetadata> {
        let (asked_at, now) = (Instant::now(), Utc::now());
        let (metadata, unsaved_at, failure) = match self.read_metadata().await {
            Ok(metadata) => (metadata, Some(now), None),
            Err(error) if cannot_build_metadata(&error) => {
                let Some((metadata, unsaved_at)) = self.last_good(previous).await else {
                    let message = format!("{error}. {METADATA_ADVICE}");
                    return Err(Error::new(error.kind(), message).caused_by(error));
                };
                tracing::warn!("{error}. Continuing with the last good $metadata. {METADATA_ADVICE}.");
                (metadata, unsaved_at, Some(error))
            }
            Err(error) => return Err(error),
        };
        let took = asked_at.elapsed();
        if let Some(same) = previous.filter(|previous| previous.metadata.has_same_types(&metadata)) {
            return Ok(CachedMetadata { asked_at, took, unsaved_at, failure, ..same.clone() });
        }
        let widened = previous.map(|previous| previous.metadata.widened.clone()).unwrap_or_default();
        let metadata = Arc::new(metadata.with(&self.exclusions, widened));
        metadata.check_exclusions().map_err(Error::settings)?;
        let (took, known_mismatches) = (asked_at.elapsed(), BTreeSet::new());
        if failure.is_none() {
            tracing::info!("read $metadata: {} objects in {took:.2?}", metadata.objects().count());
        }
        Ok(CachedMetadata { metadata, asked_at, took, unsaved_at, failure, known_mismatches })
    }

    async fn read_metadata(&self) -> Result<Metadata> {
        let fetching = async {
            let reply = self.client.fetch(&Request::get("$metadata")).await?;
            let read = move || Metadata::read(reply.reader()).map_err(|error| reply.explain(error));
            tokio::task::spawn_blocking(read).await?
        };
        fetching.await.map_err(|error| self.client.redact(error).during("reading $metadata"))
    }

    /// The newer of the cached `$metadata` and the warehouse's, which another process may have used to change
    /// tables. Also gives its `unsaved_at`.
    async fn last_good(&self, own: Option<&CachedMetadata>) -> Option<(Metadata, Option<DateTime<Utc>>)> {
        match self.saved_metadata().await {
            Some((read_at, metadata)) if own.and_then(|own| own.unsaved_at) < Some(read_at) => {
                Some((metadata, None))
            }
            _ => own.map(|own| (Metadata::clone(&own.metadata), own.unsaved_at)),
        }
    }

    /// `None` also if the warehouse is not set up or cannot be reached, so that 1C's error is the one reported.
    async fn saved_metadata(&self) -> Option<(DateTime<Utc>, Metadata)> {
        let mut conn = Database::open(self.warehouse.as_ref()?).await.ok()?.connect("metadata").await.ok()?;
        let (read_at, bytes) = state::metadata::load(&mut conn).await.ok()??;
        Some((read_at, tokio::task::spawn_blocking(move || Metadata::from_bytes(&bytes)).await.ok()?.ok()?))
    }

    /// Whether 1C as a whole is down, or refuses all logins.
    pub async fn is_down(&self) -> bool {
        use ErrorKind::*;
        let Err(failure) = self.client.fetch(&Request::get("")).await else { return false };
        let no_connection = [OnecUnreachable, ProxyFailed, ProxyRefused, OnecOldTls, OnecCertificate];
        let no_service = [OnecTimeout, OnecBusy, OnecLogin, OnecForbidden];
        no_connection.contains(&failure.error.kind()) || no_service.contains(&failure.error.kind())
    }
}

/// 1C is up and accepts the login, but cannot build the document.
fn cannot_build_metadata(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::OnecFailed | ErrorKind::OnecOutOfMemory | ErrorKind::OnecRejected)
}
