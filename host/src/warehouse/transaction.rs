//! The one write transaction. Packages, pages, SQL Server batches and a plugin's `merge` all take these steps:
//!
//! 1. Register the write, so that no handler's window passes its rows before they are committed.
//! 2. Lock what it writes.
//! 3. Take a stamp for `merged_on`, and merge.
//! 4. Signal the handlers of the tables that really changed, and commit.
//!
//! Between the steps, the writer adds its own records to the same transaction, such as a package's number.

use std::collections::BTreeSet;

use chrono::{DateTime, Utc};
use sqlx::{PgConnection, Postgres, Transaction};

use super::arrivals;
use super::batch::{Batch, table_names};
use super::merge::{self, Counts, MergeInput, Merged};
use super::signals::{self, Signal};
use super::writes::Registration;
use crate::error::Result;
use crate::postgres::{Database, Lock, locks, with_timeout};

/// A write in an open transaction. The writer keeps the connection, and passes it to each step.
pub struct WriteTransaction {
    db: Database,
    registration: Option<Registration>,
    changed_tables: BTreeSet<String>,
}

impl WriteTransaction {
    /// Registers a write to `tables` under the name `owner`, and takes the locks.
    /// A trial, which is never committed, has no owner and is not registered.
    pub async fn begin(
        db: &Database,
        tx: &mut PgConnection,
        owner: Option<&str>,
        tables: &[&str],
        locks: &[Lock<'_>],
    ) -> Result<Self> {
        let registration = match owner {
            Some(owner) => Some(with_timeout(Registration::add(db, tx, owner, tables)).await?),
            None => None,
        };
        locks::take(db, tx, locks).await?;
        Ok(Self { db: db.clone(), registration, changed_tables: BTreeSet::new() })
    }

    /// Begins the write of a batch, whose tables must exist. Also lists its entries in [`arrivals`].
    pub async fn begin_batch(
        db: &Database,
        tx: &mut PgConnection,
        owner: Option<&str>,
        batch: &Batch,
    ) -> Result<Self> {
        arrivals::create(tx, batch).await?;
        let locks: Vec<_> = batch.object_names().into_iter().map(Lock::Object).collect();
        let begun = Self::begin(db, tx, owner, &table_names(&batch.objects), &locks).await;
        begun.map_err(|error| batch.explain_lock_shortage(error))
    }

    /// The one way to merge rows into tables.
    pub async fn merge(&mut self, tx: &mut PgConnection, input: MergeInput<'_>) -> Result<Vec<Merged>> {
        let stamp = self.stamp(tx).await?;
        let merged = merge::run(&self.db, tx, input, stamp).await?;
        if let MergeInput::Batch { batch, .. } = input {
            self.changed_tables.extend(arrivals::record(tx, batch, stamp).await?);
        }
        for table in &merged {
            self.record(&table.name, table.counts);
        }
        Ok(merged)
    }

    /// A value for `merged_on`. It is taken under the locks, so the stamps of a row always rise.
    /// A writer needs it only to fill a new table, where there is nothing to merge with.
    pub async fn stamp(&self, tx: &mut PgConnection) -> Result<DateTime<Utc>> {
        let registered_at = self.registration.as_ref().map(|registration| registration.started_at);
        // The history of a table reads the setting, since a deleted row has no stamp.
        let stamp = sqlx::query_scalar(
            "SELECT set_config('pritok.stamp', greatest(clock_timestamp(), $1)::text, true)::timestamptz",
        );
        Ok(stamp.bind(registered_at).fetch_one(tx).await?)
    }

    pub fn record(&mut self, table: &str, counts: Counts) {
        if counts.total() > 0 {
            self.changed_tables.insert(table.to_owned());
        }
    }

    /// For a handler, whose login may have no rights on the service tables. It does not call
    /// [`Self::commit`]: it passes these tables to `pritok_commit_run`, which signals them.
    pub fn changed_tables(&self) -> Vec<String> {
        self.changed_tables.iter().cloned().collect()
    }

    pub async fn commit(self, mut tx: Transaction<'_, Postgres>, signal: Signal) -> Result<()> {
        if let Some(registration) = self.registration {
            registration.remove(&mut tx).await?;
        }
        let changed: Vec<_> = self.changed_tables.iter().map(String::as_str).collect();
        signals::raise(&self.db, &mut tx, &changed, signal).await?;
        Ok(tx.commit().await?)
    }
}
