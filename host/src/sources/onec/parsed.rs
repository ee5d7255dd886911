//! From a reply to a batch whose tables are ready, with `$metadata` read again where the reply
//! suggests that it has changed.

use std::sync::Arc;
use std::time::Instant;

use sqlx::PgConnection;

use super::atom::{Expected, Feed, ParseRules, Refused};
use super::base::Base;
use super::client::Failure;
use super::metadata::Metadata;
use super::oversized;
use super::parser::{Parser, parse};
use super::reply::Reply;
use super::request::Request;
use super::schema::{self, Readiness};
use crate::error::{Error, ErrorKind, Result, Retry};
use crate::jobs::retry;
use crate::postgres::Database;
use crate::warehouse::Batch;

/// For a request that changes nothing in 1C.
pub const ATTEMPTS: u32 = 4;

pub struct ParsedReply<'a> {
    base: &'a Base,
    arrived_at: Instant,
    /// `$metadata` was requested after the reply arrived, so reading it again would not help.
    is_fresh: bool,
    pub reply: Reply,
    rules: ParseRules,
    pub feed: Feed,
}

impl<'a> ParsedReply<'a> {
    /// For a request that changes nothing. Retries temporary errors, except those that the caller handles.
    /// The inner error is of the request. The outer one came after the reply had arrived.
    pub async fn fetch(
        base: &'a Base,
        request: &Request,
        expected: Expected,
        is_handled: impl Fn(&Failure) -> bool,
    ) -> Result<Result<Self, Failure>> {
        let should_retry =
            |failure: &Failure| failure.error.kind().policy().retry == Retry::Soon && !is_handled(failure);
        let attempt = async || {
            let (parser, body) = Parser::follow(base, expected.clone()).await?;
            Ok((parser, base.client.fetch_into(base.client.permit().await, request, body).await?))
        };
        match retry(ATTEMPTS, base.retry_interval, should_retry, attempt).await {
            Ok((parser, reply)) => Self::read(parser, reply, Instant::now()).await.map(Ok),
            Err(failure) => Ok(Err(failure)),
        }
    }

    /// Reads to its end a reply that 1C sent before `arrived_at`. Nothing is written anywhere.
    pub async fn read(parser: Parser<'a>, reply: Reply, arrived_at: Instant) -> Result<Self> {
        let (base, rules) = (parser.base, parser.rules.clone());
        let feed = parser.finish(&reply).await?;
        let mut parsed = Self { base, arrived_at, is_fresh: false, reply, rules, feed };
        if parsed.feed.batch.entries > 0 {
            parsed.use_metadata(base.trusted_metadata().await?).await?;
        }
        let mismatches = &parsed.feed.mismatches.names;
        if !mismatches.is_empty() && base.is_new_mismatch(mismatches).await {
            parsed.refresh_metadata().await?;
            base.accept_mismatches(&parsed.feed.mismatches.names).await;
        }
        if !parsed.feed.mismatches.names.is_empty() && base.metadata_failure().await.is_some() {
            let reason = "a number in it begins with a zero, so the field may have become a string, and 1C does not return $metadata to confirm that";
            parsed.rules.refused.retyped = Some(reason.to_owned());
            parsed.parse_again().await?;
        }
        parsed.widen().await?;
        Ok(parsed)
    }

    /// Creates or alters the batch's tables, and runs the transaction that stores it. Entries that
    /// PostgreSQL cannot hold are rejected, and the transaction then runs again without them.
    pub async fn fit_tables_and_run<T>(
        mut self,
        db: &Database,
        conn: &mut PgConnection,
        mut transaction: impl AsyncFnMut(&mut PgConnection, &Batch) -> Result<T>,
    ) -> Result<(Batch, T)> {
        loop {
            self.base.save_metadata(conn).await?;
            match schema::fit(db, conn, &mut self.feed.batch.objects, self.is_fresh).await? {
                Readiness::NeedsFreshMetadata => self.refresh_metadata().await?,
                Readiness::Widened(fields) => self.use_metadata(self.base.widen(&fields).await?).await?,
                Readiness::Refused { object, reason } => {
                    self.rules.refused.objects.insert(object, reason);
                    self.parse_again().await?;
                }
                Readiness::Ready => {
                    self.base.describe(conn, &self.rules.metadata, &self.feed.batch.objects).await?;
                    schema::keep_history(db, conn, &self.feed.batch.objects, &self.rules.metadata).await?;
                    match transaction(conn, &self.feed.batch).await {
                        Ok(outcome) => return Ok((self.feed.batch, outcome)),
                        Err(error) => self.refuse_oversized(db, conn, error).await?,
                    }
                }
            }
        }
    }

    /// If a row was too large, rejects the entries that cause that. Returns any other error.
    async fn refuse_oversized(&mut self, db: &Database, conn: &mut PgConnection, error: Error) -> Result<()> {
        let Some(object) = error.object().filter(|_| error.kind() == ErrorKind::RowTooLarge) else {
            return Err(error);
        };
        let locating = ParseRules { located: Some(object.to_owned()), ..self.rules.clone() };
        let located = parse(self.base, &locating, &self.reply).await?;
        let rules = ParseRules { refused: Refused::default(), ..self.rules.clone() };
        let found = oversized::find(self.base, db, conn, &rules, &self.reply, located).await?;
        // No entry fails by itself, and the queue must still move on.
        if found.is_empty() {
            self.rules.refused.objects.insert(object.to_owned(), error.explain());
        }
        self.rules.refused.entries.extend(found);
        self.parse_again().await
    }

    async fn parse_again(&mut self) -> Result<()> {
        self.feed = parse(self.base, &self.rules, &self.reply).await?;
        Ok(())
    }

    async fn refresh_metadata(&mut self) -> Result<()> {
        self.is_fresh = true;
        self.use_metadata(self.base.metadata_since(self.arrived_at).await?).await?;
        self.widen().await
    }

    /// 1C declares a whole number of up to 38 digits as a 64-bit one.
    async fn widen(&mut self) -> Result<()> {
        while !self.feed.mismatches.overflows.is_empty() {
            self.use_metadata(self.base.widen(&self.feed.mismatches.overflows).await?).await?;
        }
        Ok(())
    }

    async fn use_metadata(&mut self, metadata: Arc<Metadata>) -> Result<()> {
        if !Arc::ptr_eq(&metadata, &self.rules.metadata) {
            self.rules.metadata = metadata;
            self.parse_again().await?;
        }
        Ok(())
    }
}

pub fn report_rejects(batch: &Batch, what: &str) {
    if let Batch { first_reject: Some(first), rejected, entries, .. } = batch {
        tracing::error!(
            "{what}: {rejected} of {entries} entries went to quarantine, the first because {}. See `pritok quarantine list`.",
            first.reason
        );
    }
}
