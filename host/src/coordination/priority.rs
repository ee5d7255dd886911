//! Replication wins: a handler's transaction that keeps a writer waiting is ended, and retried later.

use std::time::Duration;

use sqlx::PgConnection;

use super::locks::Lock;
use crate::database::{Database, promptly};
use crate::error::Result;

const WATCH_INTERVAL: Duration = Duration::from_millis(500);

/// Marks the open transaction as one that gives way. Only such transactions are ever ended.
pub async fn give_way(db: &Database, tx: &mut PgConnection) -> Result<()> {
    sqlx::query("SELECT pg_advisory_xact_lock_shared($1)")
        .bind(Lock::HandlerWork.key(db))
        .execute(tx)
        .await?;
    Ok(())
}

/// Runs a writer's `work` on the backend `pid`, ending the handlers that block it past the grace time.
pub async fn prevail<T>(db: &Database, pid: i32, work: impl Future<Output = T>) -> T {
    let mut work = std::pin::pin!(work);
    loop {
        let watch = async {
            tokio::time::sleep(WATCH_INTERVAL).await;
            if let Err(error) = promptly(end_blockers(db, pid)).await {
                tracing::warn!("cannot end the handlers that block replication: {error}");
            }
        };
        tokio::select! {
            outcome = &mut work => return outcome,
            () = watch => {}
        }
    }
}

async fn end_blockers(db: &Database, pid: i32) -> Result<()> {
    let ended: Vec<(Option<String>, bool)> = sqlx::query_as(
        "WITH RECURSIVE blockers (pid) AS (
             SELECT unnest(pg_blocking_pids(pid)) FROM pg_locks
             WHERE pid = $1 AND NOT granted AND waitstart < clock_timestamp() - make_interval(secs => $2)
             UNION
             SELECT unnest(pg_blocking_pids(pid)) FROM blockers),
         handlers AS MATERIALIZED (
             SELECT pid, application_name FROM blockers JOIN pg_stat_activity USING (pid)
             WHERE pid IN (SELECT pritok_lock_holders($3)))
         SELECT application_name, pg_terminate_backend(pid) FROM handlers",
    )
    .bind(pid)
    .bind(db.settings().handler_grace.as_secs_f64())
    .bind(Lock::HandlerWork.key(db))
    .fetch_all(db.pool())
    .await?;
    for (name, _) in ended {
        tracing::warn!("ended the transaction of {:?}, which blocked replication", name.unwrap_or_default());
    }
    Ok(())
}
