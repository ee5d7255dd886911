//! The handler of an output. A call takes one step for each table that has work, and commits what has succeeded.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use sqlx::PgConnection;
use tokio::sync::Mutex;

use super::output::Output;
use super::progress::{self, OutputTable, TableProgress};
use super::receiver::{SendError, SendResult};
use super::sender::{Sent, TableSender};
use crate::error::{Error, Result, Retry};
use crate::handlers::progress::Unfinished;
use crate::handlers::sql::{Session, SharedSession};
use crate::handlers::{Call, Handler, failure};
use crate::jobs::Backoff;
use crate::postgres::run;

/// After this long, a call begins no more copies and retries, because new changes wait for them. Those have no limit: a
/// busy output must also finish a call.
const TIME_FOR_COPIES: Duration = Duration::from_millis(500);
const SHORTEST_WAIT: Duration = Duration::from_millis(100);
/// A table is often locked for a moment, as when it gets a new column.
const QUIET_ATTEMPTS: u32 = 3;
const LOCK_NOT_AVAILABLE: &str = "55P03";
const ERRORS_SHOWN: usize = 5;

pub struct OutputHandler {
    pub output: Arc<Output>,
    /// By table. A new process retries each at once.
    pub failures: Mutex<BTreeMap<String, TableFailure>>,
}

pub struct TableFailure {
    /// `None` if the table was only locked.
    error: Option<String>,
    backoff: Backoff,
    retry_at: Instant,
    /// A new request for a copy ends the wait.
    requests: String,
}

impl Handler for OutputHandler {
    fn setup(&self, _: Call, _: SharedSession) -> BoxFuture<'_, Result<()>> {
        Box::pin(async { Ok(()) })
    }

    fn handle(&self, call: Call, session: SharedSession) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move { self.send_due_tables(&call, &mut *session.lock().await).await })
    }
}

impl OutputHandler {
    async fn send_due_tables(&self, call: &Call, session: &mut Session) -> Result<()> {
        let (conn, mut failures) = (&mut session.conn, self.failures.lock().await);
        let due = progress::read(conn, &call.name, &self.output.receiver.destination(), None).await?;
        failures.retain(|name, failed| {
            due.iter().any(|table| (&table.name, &table.requests) == (name, &failed.requests))
        });
        let pid = sqlx::query_scalar("SELECT pg_backend_pid()").fetch_one(&mut *conn).await?;
        let sender = TableSender { output: &self.output, db: &session.db, schemas: &call.schemas, pid };
        let (changed, others): (Vec<_>, Vec<_>) = due.iter().partition(|table| {
            let is_following = |progress: &TableProgress| progress.is_published && !progress.is_behind;
            table.progress.as_ref().is_some_and(is_following) && !failures.contains_key(&table.name)
        });
        let mut has_more = false;
        for (tables, time) in [(changed, Duration::MAX), (others, TIME_FOR_COPIES)] {
            let started = Instant::now();
            for table in tables {
                let retry_at = failures.get(&table.name).map(|failed| failed.retry_at);
                if started.elapsed() > time || retry_at.is_some_and(|at| at > Instant::now()) {
                    has_more |= retry_at.is_none();
                    continue;
                }
                let (result, earlier) =
                    (self.take_step(conn, &sender, call, table).await?, failures.remove(&table.name));
                match result {
                    Ok(sent) => has_more |= sent == Sent::Part,
                    Err(error) => {
                        drop(failures.insert(table.name.clone(), self.note_failure(table, earlier, &error)))
                    }
                }
            }
        }
        session.progress.unfinished = unfinished(has_more, &failures);
        Ok(())
    }

    /// The outer error ends the call. The inner one concerns only this table.
    async fn take_step(
        &self,
        conn: &mut PgConnection,
        sender: &TableSender<'_>,
        call: &Call,
        table: &OutputTable,
    ) -> Result<Result<Sent>> {
        let mut progress = table.progress.clone().unwrap_or_default();
        // A `COPY` also waits for the receiver, which has its own timeout.
        run(conn, "SAVEPOINT step; SET LOCAL lock_timeout = 200; SET LOCAL statement_timeout = 0".to_owned())
            .await?;
        let sent = async {
            check_name(call, &table.name)?;
            sender.advance(conn, table, &mut progress).await
        };
        let sent = sent.await.inspect_err(|_| self.output.receiver.reset());
        let result = match sent {
            Ok(sent) => Ok(sent),
            Err(SendError::Output(error)) => return Err(error),
            Err(SendError::Table(error)) => Err(error),
            Err(SendError::Lost(error))
                if table.progress.as_ref().is_some_and(|stored| stored.is_published) =>
            {
                tracing::warn!("copying {} again: {error}", table.name);
                progress = TableProgress { wide_columns: progress.wide_columns, ..TableProgress::default() };
                Ok(Sent::Part)
            }
            // With a delay, because a new copy may be lost in the same way.
            Err(SendError::Lost(error)) => {
                progress.shape.clear();
                Err(error)
            }
            Err(SendError::NarrowColumn(column)) => {
                tracing::info!("copying {} again, with a wider type for {column}", table.name);
                progress.wide_columns.insert(column);
                Ok(Sent::Part)
            }
        };
        // The step has only read. This frees its locks, and ends a failed statement.
        run(conn, "ROLLBACK TO step; RELEASE step".to_owned()).await?;
        progress::save(conn, &call.name, table, &progress, matches!(result, Ok(Sent::All))).await?;
        Ok(result)
    }

    fn note_failure(
        &self,
        table: &OutputTable,
        earlier: Option<TableFailure>,
        error: &Error,
    ) -> TableFailure {
        let mut backoff = earlier.map_or(Backoff::new(Duration::MAX), |earlier| earlier.backoff);
        let delay = backoff.next_delay(Retry::Soon).unwrap_or_default();
        let error = match error.sqlstate().as_deref() {
            Some(LOCK_NOT_AVAILABLE) => {
                (backoff.failures() > QUIET_ATTEMPTS).then(|| "another session has locked it".to_owned())
            }
            _ => Some(error.to_string()),
        };
        if let Some(error) = &error {
            let error = self.output.options.secrets.mask(error);
            tracing::error!("cannot send {}: {error}. Trying again in {delay:?}", table.name);
        }
        TableFailure { error, backoff, retry_at: Instant::now() + delay, requests: table.requests.clone() }
    }
}

/// A receiver has no schemas.
fn check_name(call: &Call, name: &str) -> SendResult<()> {
    let bare = |name| call.schemas.schema_and_table(name).1;
    match call.objects.iter().find(|other| bare(name) != name && *other != name && bare(other) == bare(name))
    {
        Some(other) => {
            Err(failure(format!("{other} has the same name: rename one, or give it another output")).into())
        }
        None => Ok(()),
    }
}

/// `None` if every table has all that the warehouse had when the call began.
fn unfinished(has_more: bool, failures: &BTreeMap<String, TableFailure>) -> Option<Unfinished> {
    let next_retry = failures.values().map(|failed| failed.retry_at).min();
    let wait = match has_more {
        true => Duration::ZERO,
        false => next_retry?.saturating_duration_since(Instant::now()).max(SHORTEST_WAIT),
    };
    let line = |(table, failed): (&String, &TableFailure)| {
        Some(format!(
            "cannot send {table} (attempt {}): {}",
            failed.backoff.failures(),
            failed.error.as_ref()?
        ))
    };
    let mut lines: Vec<_> = failures.iter().filter_map(line).collect();
    if let more @ 1.. = lines.len().saturating_sub(ERRORS_SHOWN) {
        lines.splice(ERRORS_SHOWN.., [format!("The log has the errors of {more} more tables.")]);
    }
    Some(Unfinished { wait, error: (!lines.is_empty()).then(|| lines.join("\n")) })
}
