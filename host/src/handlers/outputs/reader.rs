//! Reading rows from the warehouse into batches, while the batch before is being used.

use bytes::Bytes;
use futures_util::TryStreamExt;
use futures_util::stream::BoxStream;
use sqlx::PgConnection;
use tokio::sync::mpsc;

use super::receiver::{Batch, SendError, SendResult, Target};
use crate::model::copy;
use crate::postgres::run;

/// `rows` is a query of `SourceTable`. It stops encoding when `out` is closed.
pub async fn read_rows(
    conn: &mut PgConnection,
    target: &dyn Target,
    rows: &str,
    out: mpsc::Sender<Batch>,
) -> SendResult<()> {
    let query = format!("SELECT {} FROM ({rows}) s", target.select_list());
    // The driver cannot use a connection after a `COPY` that did not start, or that was not read to its end.
    run(conn, format!("{query} LIMIT 0")).await?;
    let started = conn.copy_out_raw(&format!("COPY ({query}) TO STDOUT (FORMAT binary)")).await;
    let mut messages = started.map_err(|error| SendError::Output(error.into()))?;
    let result = encode_rows(&mut messages, target, out).await;
    while messages.try_next().await?.is_some() {}
    result
}

/// PostgreSQL sends each row as one message.
async fn encode_rows(
    messages: &mut BoxStream<'_, sqlx::Result<Bytes>>,
    target: &dyn Target,
    out: mpsc::Sender<Batch>,
) -> SendResult<()> {
    let (limit, mut has_more) = (target.batch_bytes(), true);
    // The place is reserved first, so that at most two batches are in memory.
    while has_more && let Ok(place) = out.reserve().await {
        let mut batch = Batch::default();
        while has_more && batch.size() < limit {
            let message = messages.try_next().await?;
            match message.as_deref().map(|row| row.strip_prefix(copy::HEADER).unwrap_or(row)) {
                None => has_more = false,
                Some(copy::TRAILER) => {}
                Some(row) => target.encode(row, &mut batch)?,
            }
        }
        if !batch.is_empty() {
            place.send(batch);
        }
    }
    Ok(())
}

/// Runs both to their end. The error of `consumer` comes first, since it makes `producer` stop early.
pub async fn pipe<P, C, T>(
    producer: impl FnOnce(mpsc::Sender<Batch>) -> P,
    consumer: impl FnOnce(mpsc::Receiver<Batch>) -> C,
) -> SendResult<T>
where
    P: Future<Output = SendResult<()>>,
    C: Future<Output = SendResult<T>>,
{
    let (sender, receiver) = mpsc::channel(1);
    match tokio::join!(producer(sender), consumer(receiver)) {
        (Err(error @ SendError::Output(_)), _) | (_, Err(error)) | (Err(error), _) => Err(error),
        (Ok(()), Ok(result)) => Ok(result),
    }
}
