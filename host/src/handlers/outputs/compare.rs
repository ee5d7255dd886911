//! Comparing a table with what a receiver has. Keys and digests go to a temporary table, so they take no memory.

use futures_util::TryStreamExt;
use md5::{Digest, Md5};
use sqlx::{Connection, Executor, PgConnection};
use tokio::sync::mpsc;

use super::output::Output;
use super::reader::{pipe, read_rows};
use super::receiver::{Batch, SendResult, Target};
use crate::error::Result;
use crate::model::copy;
use crate::postgres::{Database, with_timeout};

const SAMPLES: i32 = 5;

#[derive(Debug, Clone, Copy)]
pub enum Side {
    Receiver,
    Warehouse,
    /// A key that has changed since the output last sent the table. It is not compared.
    Unsent,
}

pub struct Comparison {
    /// Not the connection that reads the table, which is busy meanwhile.
    conn: PgConnection,
    is_log: bool,
    rounds: i32,
}

impl Comparison {
    pub async fn begin(db: &Database, output: &Output) -> Result<Self> {
        let mut conn = db.connect("output comparison").await?;
        let tables =
            "CREATE TEMP TABLE pritok_compared (side smallint, place bigint, key bytea, digest bytea);
                      CREATE TEMP TABLE pritok_differing (round integer, key bytea, kind text)";
        conn.execute(tables).await?;
        Ok(Self { conn, is_log: output.receiver.is_log(), rounds: 0 })
    }

    pub async fn add_received(&mut self, target: &dyn Target) -> SendResult<u64> {
        pipe(|out| target.read_back(out), |batches| self.store(Side::Receiver, batches)).await
    }

    /// `rows` is a query of `SourceTable`. Returns how many it has.
    pub async fn add_rows(
        &mut self,
        conn: &mut PgConnection,
        target: &dyn Target,
        rows: &str,
        side: Side,
    ) -> SendResult<u64> {
        pipe(|out| read_rows(conn, target, rows, out), |batches| self.store(side, batches)).await
    }

    async fn store(&mut self, side: Side, mut batches: mpsc::Receiver<Batch>) -> SendResult<u64> {
        let mut count = 0u64;
        while let Some(batch) = batches.recv().await {
            let mut rows = copy::HEADER.to_vec();
            for (key, value) in batch.rows() {
                count += 1;
                copy::row(&mut rows, 4);
                for field in [&(side as i16).to_be_bytes()[..], &count.to_be_bytes(), key] {
                    copy::bytes(&mut rows, field);
                }
                match value {
                    Some(value) => copy::bytes(&mut rows, &Md5::digest(value)),
                    None => copy::null(&mut rows),
                }
            }
            rows.extend_from_slice(copy::TRAILER);
            let mut writer = self.conn.copy_in_raw("COPY pritok_compared FROM STDIN (FORMAT binary)").await?;
            writer.send(rows).await?;
            writer.finish().await?;
        }
        Ok(count)
    }

    /// A later round keeps only the keys that differed before.
    pub async fn finish_round(&mut self) -> Result<()> {
        self.rounds += 1;
        let differing = sqlx::query(
            "INSERT INTO pritok_differing
             SELECT $1, key, CASE WHEN stored IS NULL THEN 'extra' WHEN received IS NULL THEN 'missing'
                                  WHEN is_repeated THEN 'repeated' ELSE 'different' END
             FROM (SELECT key, (array_agg(digest ORDER BY place DESC) FILTER (WHERE side = $3))[1] AS received,
                          (array_agg(digest ORDER BY place DESC) FILTER (WHERE side = $4))[1] AS stored,
                          count(*) FILTER (WHERE side = $3) > 1 AND NOT $2 AS is_repeated
                   FROM pritok_compared GROUP BY key HAVING NOT bool_or(side = $5)) keys
             WHERE received IS DISTINCT FROM stored OR is_repeated",
        );
        let differing = differing.bind(self.rounds).bind(self.is_log).bind(Side::Receiver as i16);
        differing.bind(Side::Warehouse as i16).bind(Side::Unsent as i16).execute(&mut self.conn).await?;
        self.conn.execute("TRUNCATE pritok_compared; ANALYZE pritok_differing").await?;
        let settled = sqlx::query(
            "DELETE FROM pritok_differing d WHERE $1 > 1
               AND (round < $1 OR NOT EXISTS (SELECT FROM pritok_differing e WHERE e.key = d.key AND e.round < $1))",
        );
        settled.bind(self.rounds).execute(&mut self.conn).await?;
        Ok(())
    }

    /// Each kind of difference, with its number of rows and a few of their keys.
    pub async fn differences(&mut self) -> Result<Vec<(String, i64, Vec<Vec<u8>>)>> {
        let kinds = sqlx::query_as(
            "SELECT kind, count(*), ARRAY(SELECT key FROM pritok_differing e WHERE e.kind = d.kind ORDER BY key LIMIT $1)
             FROM pritok_differing d GROUP BY kind ORDER BY kind",
        );
        Ok(kinds.bind(SAMPLES).fetch_all(&mut self.conn).await?)
    }

    /// The keys that only the receiver has, as deleted rows.
    pub async fn read_extra_keys(&mut self, target: &dyn Target, out: mpsc::Sender<Batch>) -> SendResult<()> {
        let extra = sqlx::query_scalar::<_, Vec<u8>>("SELECT key FROM pritok_differing WHERE kind = 'extra'");
        let (mut keys, mut batch) = (extra.fetch(&mut self.conn), Batch::default());
        loop {
            let key = keys.try_next().await?;
            key.iter().for_each(|key| batch.add(key, None));
            let is_ready = batch.size() >= target.batch_bytes() || key.is_none() && !batch.is_empty();
            if is_ready && out.send(std::mem::take(&mut batch)).await.is_err() || key.is_none() {
                return Ok(());
            }
        }
    }

    /// Cleanly, so that the server logs no lost connection.
    pub async fn close(self) {
        let _ = with_timeout(self.conn.close()).await;
    }
}
