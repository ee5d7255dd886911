//! Comparing a source with the warehouse, for `verify`. Both are only read.
//!
//! A row can differ only because its change has not arrived yet. So the comparison goes in rounds: compare,
//! wait for the replication to catch up, and compare again. A difference is confirmed when two rounds find it
//! with the same row in the source. Differences are kept in a temporary table, so they take no memory.

mod queries;

use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use futures_util::TryStreamExt;
use serde::Serialize;
use sqlx::{Connection, Executor, PgConnection};

use super::batch::{Batch, table_names};
use super::key_list::KeyList;
use super::schema::catalog;
use super::staging::{BatchStaging, STAGING};
use super::{arrivals, groups, names, writes};
use crate::error::Result;
use crate::model::quote::literal;
use crate::model::{Object, Period, Role};
use crate::postgres::{Database, run};
pub use queries::TablePair;

const SAMPLES: i32 = 5;
const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Certainty {
    /// It was the same before and after the replication caught up.
    Confirmed,
    /// It may be a change that has not arrived yet.
    Unconfirmed,
}

/// The differences of one kind in one table, all confirmed or all unconfirmed.
#[derive(Debug, Clone, Serialize)]
pub struct Differences {
    pub table: String,
    /// `missing`, `extra`, `different`, or `unreadable` for an entry that cannot be stored.
    pub kind: String,
    #[serde(rename = "standing")]
    pub certainty: Certainty,
    pub rows: i64,
    /// A few rows' keys, each with its differing columns if it has any.
    pub samples: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Verified {
    pub object: String,
    pub entries: u64,
    pub findings: Vec<Differences>,
}

#[derive(Debug, Default, Serialize)]
pub struct Verification {
    pub objects: Vec<Verified>,
    /// The objects that could not be compared. The log says why.
    pub failed: Vec<String>,
    /// Why the replication did not catch up, so that nothing could be confirmed.
    pub unconfirmed_because: Option<&'static str>,
}

impl Verification {
    pub fn add(&mut self, other: Self) {
        self.objects.extend(other.objects);
        self.failed.extend(other.failed);
        self.unconfirmed_because = other.unconfirmed_because.or(self.unconfirmed_because);
    }
}

/// A source's part in confirming differences.
pub trait Recheck {
    /// How many times to wait and compare again.
    const ROUNDS: i32;
    /// Whether all that the source had at `since` has been replicated.
    async fn catch_up(
        &self,
        conn: &mut PgConnection,
        since: DateTime<Utc>,
        time_left: Duration,
    ) -> Result<CatchUp>;
    /// Compares at least the unconfirmed rows. `round` is the same as last time if the replication did not catch up.
    async fn compare_again(&mut self, comparison: &mut Comparison<'_>, round: i32) -> Result<()>;
}

pub enum CatchUp {
    Done,
    Waiting,
    /// With the reason, for the report.
    Impossible(&'static str),
}

pub struct Comparison<'a> {
    db: &'a Database,
    /// Its temporary tables hold the differences.
    pub conn: PgConnection,
}

impl<'a> Comparison<'a> {
    pub async fn begin(db: &'a Database) -> Result<Self> {
        let mut conn = connect(db).await?;
        let tables = r#"CREATE TEMP TABLE pritok_seen (key text[] COLLATE "C");
             CREATE TEMP TABLE pritok_findings (
                 object text COLLATE "C", key text[] COLLATE "C", tbl text, kind text, row_key text, detail text,
                 source_version text, round integer, confirmed boolean);
             CREATE INDEX ON pritok_findings (object);
             CREATE INDEX ON pritok_findings USING hash (key)"#;
        conn.execute(tables).await?;
        Ok(Self { db, conn })
    }

    /// Moves to a new session, between two objects. A backend's caches grow with each table that it has read.
    pub async fn reconnect(&mut self) -> Result<()> {
        let mut old = std::mem::replace(self, Self::begin(self.db).await?).conn;
        let mut rows = old.copy_out_raw("COPY pritok_findings TO STDOUT").await?;
        let mut copy = self.conn.copy_in_raw("COPY pritok_findings FROM STDIN").await?;
        let mut chunk = Vec::new();
        while let Some(row) = rows.try_next().await? {
            chunk.extend_from_slice(&row);
            if chunk.len() >= 1 << 16 {
                copy.send(std::mem::take(&mut chunk)).await?;
            }
        }
        copy.send(chunk).await?;
        copy.finish().await?;
        drop(rows);
        Ok(old.close().await?)
    }

    /// Runs the rounds after the first, while any difference is unconfirmed. Each waits for at most `timeout`.
    /// If the replication does not catch up, returns the reason.
    pub async fn confirm<R: Recheck>(
        &mut self,
        source: &mut R,
        timeout: Duration,
    ) -> Result<Option<&'static str>> {
        for round in 1..=R::ROUNDS {
            let unconfirmed = "SELECT FROM pritok_findings WHERE NOT confirmed LIMIT 1";
            if run(&mut self.conn, unconfirmed.to_owned()).await? == 0 {
                break;
            }
            if let Some(reason) = wait_for_catch_up(&mut self.conn, source, timeout).await? {
                // This confirms nothing, but it clears the rows that only moved between pages.
                source.compare_again(self, round - 1).await?;
                return Ok(Some(reason));
            }
            source.compare_again(self, round).await?;
        }
        Ok(None)
    }

    /// Compares a batch's entries, and replaces their earlier differences. Returns the number of entries that differ.
    pub async fn compare_batch(&mut self, mut batch: Batch, round: i32) -> Result<u64> {
        if batch.entries == 0 {
            return Ok(0);
        }
        names::look_up(&mut self.conn, &mut batch.objects).await?;
        let stored = catalog::read(&mut self.conn, self.db.schema(), &table_names(&batch.objects)).await?;

        let mut tx = self.conn.begin().await?;
        arrivals::create(&mut tx, &batch).await?;
        tx.execute(
            "CREATE TEMP TABLE pritok_found (tbl, entry, kind, row_key, detail, source_version) ON COMMIT DROP AS
             SELECT object, entry, 'unreadable', coalesce(array_to_string(key, ', '), '?'), error, '' FROM pritok_arrivals
             WHERE error IS NOT NULL",
        )
        .await?;
        let mut staging = BatchStaging::default();
        for (object, rows) in batch.objects.iter().zip(&batch.rows) {
            for (table, rows) in object.tables.iter().zip(rows) {
                let staged = staging.fill(&mut tx, table, &batch.spool, *rows, |_| true).await?;
                let pair = TablePair { table, db: self.db, stored: stored.get(&table.name) };
                let (name, found) = (literal(&table.name), pair.group_differences(&staged));
                run(&mut tx, format!("INSERT INTO pritok_found SELECT {name}, * FROM ({found}) found"))
                    .await?;
            }
        }
        let found = "SELECT object, key, tbl, kind, row_key, detail, source_version
                     FROM pritok_found JOIN pritok_arrivals USING (entry)";
        record(&mut tx, "USING pritok_arrivals a WHERE f.key = a.key AND f.object = a.object", found, round)
            .await?;
        if round == 0 {
            tx.execute("INSERT INTO pritok_seen SELECT key FROM pritok_arrivals").await?;
        }
        let differing = run(&mut tx, "SELECT DISTINCT entry FROM pritok_found".to_owned()).await?;
        tx.commit().await?;
        Ok(differing)
    }

    /// Compares a whole table that is staged in `tx`, a transaction on [`Self::conn`]. `key` are positions of columns.
    /// A later round keeps only the rows that differed before, since the others have changed meanwhile.
    pub async fn compare_table(
        tx: &mut PgConnection,
        object: &str,
        pair: &TablePair<'_>,
        key: &[usize],
        round: i32,
    ) -> Result<()> {
        let (object, name) = (literal(object), literal(&pair.table.name));
        let mut found = format!(
            "SELECT {object}, NULL::text[], {name}, * FROM ({}) found (kind, row_key, detail, source_version)",
            pair.table_differences(STAGING, key)
        );
        if round > 0 {
            found += " WHERE row_key IN (SELECT row_key FROM pritok_findings)";
        }
        record(tx, &format!("WHERE f.object = {object}"), &found, round).await
    }

    /// The object's stored entries that no batch has held since [`Self::clear_seen`].
    pub async fn unseen(&mut self, object: &Object, period: &Period) -> Result<KeyList> {
        let names = table_names(std::slice::from_ref(object));
        let stored = catalog::read(&mut self.conn, self.db.schema(), &names).await?;
        let mut tables = Vec::new();
        for table in &object.tables {
            let pair = TablePair { table, db: self.db, stored: stored.get(&table.name) };
            let Some(stored) = pair.stored.filter(|_| pair.has_key()) else { continue };
            // A resource that no package has brought yet has no column to look at.
            let mut table = table.clone();
            for column in table.columns.iter_mut().filter(|column| !stored.columns.contains_key(&column.name))
            {
                column.role = Role::Data;
            }
            tables.push(table);
        }
        let existing = match tables.first() {
            Some(own) if own.name == object.tables[0].name => {
                groups::existing(self.db, &Object { name: object.name.clone(), tables }, period, "true")
            }
            _ => "TABLE pritok_seen".to_owned(),
        };
        KeyList::of(&mut self.conn, &format!("{existing} EXCEPT TABLE pritok_seen")).await
    }

    pub async fn clear_seen(&mut self) -> Result<()> {
        run(&mut self.conn, "TRUNCATE pritok_seen".to_owned()).await.map(drop)
    }

    /// For an object that could not be read to its end.
    pub async fn discard(&mut self, object: &str) -> Result<()> {
        run(&mut self.conn, format!("DELETE FROM pritok_findings WHERE object = {}", literal(object)))
            .await?;
        self.clear_seen().await
    }

    pub async fn unconfirmed(&mut self, object: &str) -> Result<KeyList> {
        let keys = format!(
            "SELECT DISTINCT key FROM pritok_findings WHERE NOT confirmed AND object = {}",
            literal(object)
        );
        KeyList::of(&mut self.conn, &keys).await
    }

    pub async fn differences(&mut self, object: &str) -> Result<Vec<Differences>> {
        let rows: Vec<(String, String, bool, i64, Vec<String>)> = sqlx::query_as(
            "SELECT tbl, kind, confirmed, count(*), array_agg(concat_ws(': ', row_key, detail) ORDER BY place) FILTER (WHERE place <= $2)
             FROM (SELECT *, row_number() OVER (PARTITION BY tbl, kind, confirmed ORDER BY row_key) AS place
                   FROM pritok_findings WHERE object = $1) findings
             GROUP BY 1, 2, 3 ORDER BY 1, 3 DESC, 2",
        )
        .bind(object)
        .bind(SAMPLES)
        .fetch_all(&mut self.conn)
        .await?;
        let findings = rows.into_iter().map(|(table, kind, confirmed, rows, samples)| Differences {
            table,
            kind,
            certainty: if confirmed { Certainty::Confirmed } else { Certainty::Unconfirmed },
            rows,
            samples,
        });
        Ok(findings.collect())
    }
}

/// A connection that can keep differences in temporary tables.
pub async fn connect(db: &Database) -> Result<PgConnection> {
    let mut conn = db.connect("verify").await?;
    // A read-only login may be so only by its default, which would refuse even temporary tables.
    conn.execute("SET default_transaction_read_only = off").await?;
    Ok(conn)
}

/// Waits until all that the source has now is replicated. If that does not happen, returns the reason.
pub async fn wait_for_catch_up(
    conn: &mut PgConnection,
    source: &impl Recheck,
    timeout: Duration,
) -> Result<Option<&'static str>> {
    let since = writes::clock(conn).await?;
    let (start, mut is_logged) = (Instant::now(), false);
    loop {
        match source.catch_up(conn, since, timeout.saturating_sub(start.elapsed())).await? {
            CatchUp::Done => return Ok(None),
            CatchUp::Impossible(reason) => return Ok(Some(reason)),
            CatchUp::Waiting if std::mem::replace(&mut is_logged, true) => {}
            CatchUp::Waiting => tracing::info!(
                "some rows differ; waiting for the replication, since their changes may not have arrived yet"
            ),
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Replaces the earlier differences `f` of the compared rows with those that the query `found` returns.
/// One that an earlier round found too is confirmed. They are matched by sorting, which no bad estimate makes slow.
async fn record(tx: &mut PgConnection, compared: &str, found: &str, round: i32) -> Result<()> {
    let columns = "object, key, tbl, kind, row_key, detail, source_version";
    let statement = format!(
        "WITH earlier AS (DELETE FROM pritok_findings f {compared} RETURNING f.*),
         all_rounds ({columns}, is_new, confirms) AS (
             SELECT *, true, false FROM ({found}) found
             UNION ALL SELECT {columns}, false, confirmed OR round < {round} FROM earlier)
         INSERT INTO pritok_findings
         SELECT {columns}, {round}, kind = 'unreadable' OR is_confirmed
         FROM (SELECT *, bool_or(confirms) OVER (PARTITION BY tbl, kind, row_key, source_version) AS is_confirmed
               FROM all_rounds) matched
         WHERE is_new"
    );
    run(tx, statement).await.map(drop)
}
