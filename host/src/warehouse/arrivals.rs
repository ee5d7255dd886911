//! `pritok_arrivals`: a temporary table with a row for each entry of a batch. A writer joins its own
//! records to it, and sets `skipped` for the entries that must not be merged.

use chrono::{DateTime, Utc};
use sqlx::{Executor, PgConnection};

use super::batch::Batch;
use crate::error::Result;

pub(super) async fn create(tx: &mut PgConnection, batch: &Batch) -> Result<()> {
    tx.execute(
        r#"CREATE TEMP TABLE pritok_arrivals (
               entry integer, object text COLLATE "C", key text[] COLLATE "C", error text, marked_lines text[],
               skipped boolean DEFAULT false) ON COMMIT DROP"#,
    )
    .await?;
    batch
        .spool
        .copy_into(tx, batch.arrivals, "pritok_arrivals (entry, object, key, error, marked_lines)")
        .await
}

pub async fn count_unskipped(tx: &mut PgConnection) -> Result<u64> {
    let count = sqlx::query_scalar("SELECT count(*) FROM pritok_arrivals WHERE NOT skipped");
    Ok(count.persistent(false).fetch_one(tx).await.map(i64::unsigned_abs)?)
}

/// The entries that the writer has skipped, and those whose key comes again later in the batch.
pub(super) async fn skipped(tx: &mut PgConnection, batch: &Batch) -> Result<EntrySet> {
    if batch.may_repeat_a_key() {
        tx.execute(
            "UPDATE pritok_arrivals SET skipped = true WHERE entry IN (
                 SELECT entry FROM (
                     SELECT entry, max(entry) OVER (PARTITION BY object, key) AS latest
                     FROM pritok_arrivals WHERE error IS NULL AND NOT skipped) ranked
                 WHERE entry < latest)",
        )
        .await?;
    }
    let words = sqlx::query_as(
        "SELECT entry / 64, bit_or(1::bigint << entry % 64) FROM pritok_arrivals WHERE skipped GROUP BY 1",
    );
    let words: Vec<(i32, i64)> = words.persistent(false).fetch_all(tx).await?;
    let mut set = vec![0; words.iter().map(|(at, _)| *at as usize + 1).max().unwrap_or(0)];
    words.into_iter().for_each(|(at, word)| set[at as usize] = word.cast_unsigned());
    Ok(EntrySet(set))
}

/// After the merge, records what the tables cannot show: which entries are only marked for deletion, and which have
/// arrived for a job that follows their object. Returns the tables in which that changes the rows that count.
pub(super) async fn record(
    tx: &mut PgConnection,
    batch: &Batch,
    stamp: DateTime<Utc>,
) -> Result<Vec<String>> {
    let tables = batch.objects.iter().filter(|object| object.has_reference_key()).flat_map(|object| {
        object.tables.iter().zip(1..).map(|(table, place)| (&object.name, place, &table.name))
    });
    let (objects, places, names): (Vec<_>, Vec<i32>, Vec<_>) = tables.collect();
    let record = sqlx::query_scalar(include_str!("arrivals.sql")).persistent(false);
    Ok(record.bind(objects).bind(places).bind(names).bind(stamp).fetch_all(tx).await?)
}

/// Numbers of a batch's entries, with one bit for each.
#[derive(Default)]
pub(super) struct EntrySet(Vec<u64>);

impl EntrySet {
    pub fn insert(&mut self, entry: u32) {
        let at = entry as usize / 64;
        self.0.resize(self.0.len().max(at + 1), 0);
        self.0[at] |= 1 << (entry % 64);
    }

    pub fn contains(&self, entry: u32) -> bool {
        self.0.get(entry as usize / 64).is_some_and(|word| word >> (entry % 64) & 1 == 1)
    }
}
