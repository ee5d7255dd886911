//! One holder for each job, across processes.
//!
//! The holder has an advisory lock on the very connection it writes through, so whoever loses the
//! lock cannot commit. A frozen holder would keep its lock for ever; so it also renews a lease, and
//! any process that finds the lease run out ends the holder's backend.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use sqlx::{Connection, PgConnection};
use tokio_util::sync::CancellationToken;

use super::locks::Lock;
use super::writes;
use crate::database::{Database, promptly};
use crate::error::{Error, ErrorKind, Result};

const STANDBY_POLL: Duration = Duration::from_millis(500);
const RENEWALS_PER_LEASE: u32 = 6;

/// By lock key and backend: the signal that tells each holder of its loss.
type Held = Mutex<HashMap<(i64, i32), CancellationToken>>;

/// Hands out jobs, and renews the leases of those that this process holds.
#[derive(Clone)]
pub struct Leases {
    db: Database,
    held: Arc<Held>,
}

/// A job in hand. Dropping it closes its connection, which frees the job.
pub struct Ownership {
    /// The connection that holds the lock; everything the job commits must go through it.
    pub conn: PgConnection,
    pub fence: Fence,
}

/// The part of an [`Ownership`] that can be watched while its connection is busy.
pub struct Fence {
    lease: (i64, i32),
    label: String,
    lost: CancellationToken,
    held: Arc<Held>,
}

impl Leases {
    pub fn start(db: &Database) -> Self {
        let held = Arc::default();
        tokio::spawn(keep_renewing(db.clone(), Arc::downgrade(&held)));
        Self { db: db.clone(), held }
    }

    /// Takes the job, standing by while another holds it. Drop the future to give up.
    pub async fn acquire(&self, job: Lock<'_>) -> Result<Ownership> {
        let mut conn = self.db.connect(&job.label()).await?;
        let mut announced = false;
        loop {
            if let Some(fence) = promptly(self.claim(&mut conn, job)).await? {
                return Ok(Ownership { conn, fence });
            }
            if !std::mem::replace(&mut announced, true) {
                tracing::info!("another process holds {}; standing by", job.label());
            }
            tokio::time::sleep(STANDBY_POLL).await;
        }
    }

    /// Takes the job, waiting only as long as PostgreSQL needs to notice a holder that died.
    pub async fn acquire_now(&self, job: Lock<'_>) -> Result<Ownership> {
        let mut conn = self.db.connect(&job.label()).await?;
        for _ in 0..5 {
            if let Some(fence) = promptly(self.claim(&mut conn, job)).await? {
                return Ok(Ownership { conn, fence });
            }
            tokio::time::sleep(STANDBY_POLL).await;
        }
        Err(Error::new(ErrorKind::Taken, format!("another process holds {}", job.label())))
    }

    async fn claim(&self, conn: &mut PgConnection, job: Lock<'_>) -> Result<Option<Fence>> {
        let (key, label) = (job.key(&self.db), job.label());
        // One statement, so that no holder is ever without a lease.
        let pid: Option<i32> = sqlx::query_scalar(
            "INSERT INTO pritok_leases (lock_key, job, pid, expires_at)
             SELECT $1, $2, pg_backend_pid(), clock_timestamp() + make_interval(secs => $3)
             WHERE pg_try_advisory_lock($1)
             ON CONFLICT (lock_key) DO UPDATE SET pid = excluded.pid, expires_at = excluded.expires_at
             RETURNING pid",
        )
        .bind(key)
        .bind(&label)
        .bind(self.db.settings().lease.as_secs_f64())
        .fetch_optional(&mut *conn)
        .await?;
        let Some(pid) = pid else {
            end_stale_holders(conn, Some(key)).await?;
            return Ok(None);
        };
        let lost = CancellationToken::new();
        entries(&self.held).insert((key, pid), lost.clone());
        Ok(Some(Fence { lease: (key, pid), label, lost, held: self.held.clone() }))
    }
}

impl Ownership {
    /// Proves that the lock is still held. Call it before acting on the world outside PostgreSQL.
    pub async fn confirm(&mut self) -> Result<()> {
        promptly(self.conn.ping()).await
    }

    /// Frees the job and its lease at once.
    pub async fn release(mut self) {
        let forget = sqlx::query("DELETE FROM pritok_leases WHERE lock_key = $1").bind(self.fence.lease.0);
        // On a broken connection the lock is gone already, and the lease is swept later.
        if promptly(forget.execute(&mut self.conn)).await.is_ok() {
            let _ = self.conn.close().await;
        }
    }
}

impl Fence {
    /// The backend of the holder's connection.
    pub fn pid(&self) -> i32 {
        self.lease.1
    }

    /// Resolves when the server no longer has the lock, or has been out of reach for a lease, which a dead link would never report.
    pub fn lost(&self) -> impl Future<Output = Error> + use<> {
        let (lost, label) = (self.lost.clone(), self.label.clone());
        async move {
            lost.cancelled().await;
            Error::new(ErrorKind::DatabaseUnreachable, format!("lost the connection that held {label}"))
        }
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        entries(&self.held).remove(&self.lease);
    }
}

fn entries(held: &Held) -> MutexGuard<'_, HashMap<(i64, i32), CancellationToken>> {
    held.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Of one job, or of all.
async fn end_stale_holders(conn: &mut PgConnection, key: Option<i64>) -> Result<()> {
    let ended: Vec<(String, bool)> = sqlx::query_as(
        "SELECT job, pg_terminate_backend(pid) FROM pritok_leases
         WHERE coalesce(lock_key = $1, true) AND expires_at < clock_timestamp()
           AND pid IN (SELECT pritok_lock_holders(lock_key))",
    )
    .bind(key)
    .fetch_all(conn)
    .await?;
    for (job, _) in ended.iter().filter(|(_, ended)| *ended) {
        tracing::warn!("the holder of {job} let its lease run out; ended its connection");
    }
    Ok(())
}

/// Has a connection of its own, so that no busy pool can starve a lease.
async fn keep_renewing(db: Database, held: Weak<Held>) {
    let (mut conn, mut renewed_at) = (None, Instant::now());
    loop {
        tokio::time::sleep(db.settings().lease / RENEWALS_PER_LEASE).await;
        let Some(held) = held.upgrade() else { return };
        let Err(error) = promptly(renew(&db, &mut conn, &held)).await else {
            renewed_at = Instant::now();
            continue;
        };
        // The holders meet the same fault and report it.
        tracing::debug!("cannot renew leases: {error}");
        conn = None;
        // Another process may have the jobs by now, and one that is waiting for a source would not notice.
        if renewed_at.elapsed() > db.settings().lease {
            entries(&held).values().for_each(CancellationToken::cancel);
            renewed_at = Instant::now();
        }
    }
}

async fn renew(db: &Database, conn: &mut Option<PgConnection>, held: &Held) -> Result<()> {
    let leases: Vec<_> = entries(held).iter().map(|(lease, lost)| (*lease, lost.clone())).collect();
    let (keys, pids): (Vec<i64>, Vec<i32>) = leases.iter().map(|(lease, _)| *lease).unzip();
    let conn = match conn {
        Some(conn) => conn,
        None => conn.insert(db.connect("leases").await?),
    };
    let renewed: Vec<(i64, i32)> = sqlx::query_as(
        "UPDATE pritok_leases SET expires_at = clock_timestamp() + make_interval(secs => $3)
         WHERE (lock_key, pid) IN (SELECT * FROM unnest($1::bigint[], $2::integer[]))
           AND pid IN (SELECT pritok_lock_holders(lock_key))
         RETURNING lock_key, pid",
    )
    .bind(keys)
    .bind(&pids)
    .bind(db.settings().lease.as_secs_f64())
    .fetch_all(&mut *conn)
    .await?;
    for (_, lost) in leases.iter().filter(|(lease, _)| !renewed.contains(lease)) {
        lost.cancel();
    }
    sqlx::query(
        "DELETE FROM pritok_leases
         WHERE expires_at < clock_timestamp() AND pid NOT IN (SELECT pritok_lock_holders(lock_key))",
    )
    .execute(&mut *conn)
    .await?;
    writes::tend(conn, &pids).await?;
    // A frozen job that nobody stands by for, such as a load run by hand, can hold an object's lock.
    end_stale_holders(conn, None).await
}
