//! Takes the steps that the planner gives, while this process holds the handler's lease.

use std::mem::{Discriminant, discriminant};
use std::time::{Duration, Instant};

use sqlx::PgConnection;
use uuid::Uuid;

use super::planner::{HandlerState, Plan, Planner, Step};
use super::progress::{CallOutcome, Unfinished};
use super::state::{self, RunResult};
use super::transaction::{self, HandlerTransaction, Purpose};
use super::{BoundHandler, failure, written};
use crate::error::{Error, Result};
use crate::model::IS_DELETED;
use crate::postgres::{Database, with_timeout};
use crate::warehouse::writes;

/// How soon a manual change of `handlers_1c` is noticed. A signal wakes the runner at once.
const POLL: Duration = Duration::from_secs(1);
const WRITER_POLL: Duration = Duration::from_millis(200);

pub enum StepResult {
    /// `up_to_date`: it finished an increment or a whole rebuild, and no rebuild is in progress.
    Committed {
        step: Step,
        up_to_date: bool,
    },
    /// A step is due, but must wait this long, for example for a writer.
    Delayed(Duration),
    Idle(Duration),
    /// The step was committed, but a part of its work has failed.
    PartlyFailed {
        error: Error,
        /// It differs from that of the step before.
        is_new: bool,
        /// Other work can go on at once.
        has_more: bool,
    },
    /// The step was rolled back. The runner can continue.
    Failed(Error),
}

pub struct Runner<'a> {
    handler: &'a BoundHandler,
    token: Uuid,
    planner: Planner,
    waiting_for: Vec<String>,
    /// The kind of step whose error is in `last_error`.
    pub failing: Option<Discriminant<Step>>,
    /// The error of the last unfinished call, while it is in `last_error`.
    partial_error: Option<String>,
}

impl<'a> Runner<'a> {
    pub async fn start(handler: &'a BoundHandler) -> Result<Self> {
        let BoundHandler { db, name, instance, on, .. } = handler;
        let token = pooled(db, async |conn| {
            transaction::terminate_previous(conn, handler).await?;
            state::claim(conn, name).await
        })
        .await?;
        if let Err(error) = pooled(db, async |conn| state::subscribe(conn, handler).await).await {
            pooled(db, async |conn| state::set_error(conn, name, &error.explain()).await).await?;
            return Err(error);
        }
        // A merge that began before this subscription may delete rows where it should mark them.
        let marts = pooled(db, async |conn| state::marts_among(conn, on).await).await?;
        let subscribed_at = with_timeout(writes::boundary(db, &[])).await?.at;
        let mut logged = false;
        while with_timeout(writes::boundary(db, &marts)).await?.at < subscribed_at {
            if !std::mem::replace(&mut logged, true) {
                tracing::info!("waiting for a merge into {} to end", marts.join(", "));
            }
            tokio::time::sleep(WRITER_POLL).await;
        }
        let planner = Planner::new(&instance.description);
        Ok(Self { handler, token, planner, waiting_for: Vec::new(), failing: None, partial_error: None })
    }

    /// Takes at most one step. After an error, unlike a failed step, the runner must be replaced.
    pub async fn advance(&mut self) -> Result<StepResult> {
        let (handler, db) = (self.handler, &self.handler.db);
        let read_state = async || pooled(db, async |conn| state::read(conn, &handler.name).await).await;
        let state = read_state().await?;
        match self.planner.plan(&state, Instant::now()) {
            Plan::Take(_) => {}
            Plan::Wait(left) => return Ok(StepResult::Idle(left.min(POLL))),
            Plan::Idle => return Ok(StepResult::Idle(POLL)),
        }
        let _worker = db.handler_worker().await;
        // Again, since the wait for a worker can be long. It comes before the clock is read, so that a signal
        // which this state counts is below the boundary.
        let state = read_state().await?;
        let started = Instant::now();
        let Plan::Take(step) = self.planner.plan(&state, started) else {
            return Ok(StepResult::Delayed(Duration::ZERO));
        };
        if step != Step::DeclineRebuild && pooled(db, async |conn| self.is_missing_tables(conn).await).await?
        {
            return Ok(StepResult::Idle(POLL));
        }
        // An output leaves out only the table that is locked.
        let locks_all = step != Step::DeclineRebuild && !handler.instance.description.is_output();
        if locks_all && pooled(db, async |conn| self.is_writer_waiting(conn).await).await? {
            return Ok(StepResult::Delayed(WRITER_POLL));
        }
        if step == Step::Setup {
            pooled(db, async |conn| self.check_before_setup(conn, &state).await).await?;
        }
        self.planner.attempted(&step);
        let window = match state.unfinished_window(&step) {
            Some(window) => window.clone(),
            None => {
                let boundary = with_timeout(writes::boundary(&handler.db, &handler.on)).await?;
                if step == Step::Increment && self.planner.would_repeat(&state, boundary) {
                    let rebuild_is_next = state.wants_rebuild();
                    return Ok(if rebuild_is_next {
                        StepResult::Delayed(Duration::ZERO)
                    } else {
                        StepResult::Idle(POLL)
                    });
                }
                self.planner.new_window(&step, &state, boundary)
            }
        };

        // The setup of an output does nothing, so it does not show that an error is gone.
        let keep_error = self.failing.is_some_and(|kind| kind != discriminant(&step))
            && step != Step::Rebuild
            || step == Step::Setup && handler.instance.description.is_output();
        let run =
            RunResult { handler, token: self.token, step: &step, state: &state, window: &window, keep_error };
        let ended_early = match self.take(&run).await {
            Ok(CallOutcome { unfinished: Some(unfinished), .. }) => {
                return self.leave_unfinished(step, &state, unfinished).await;
            }
            Ok(outcome) => outcome.checkpoint.is_some(),
            Err(error) => return self.fail(&step, error).await,
        };
        if (step == Step::Setup || step.rebuilds()) && !handler.writes.is_empty() {
            pooled(db, async |conn| written::record(conn, handler).await).await?;
        }
        self.planner.succeeded(&step, &state, started);
        self.failing.take_if(|_| !keep_error);
        self.partial_error = None;
        let is_last = step == Step::Rebuild || step == Step::Increment && !state.wants_rebuild();
        let up_to_date = is_last && !ended_early && self.planner.has_begun_window();
        Ok(StepResult::Committed { step, up_to_date })
    }

    async fn leave_unfinished(
        &mut self,
        step: Step,
        state: &HandlerState,
        Unfinished { wait, error }: Unfinished,
    ) -> Result<StepResult> {
        let BoundHandler { db, name, instance, .. } = self.handler;
        self.planner.left_unfinished(state, Instant::now(), wait);
        self.failing = None;
        let error = error.map(|error| instance.options.secrets.mask(&error));
        let is_new = std::mem::replace(&mut self.partial_error, error.clone()) != error;
        let Some(error) = error else { return Ok(StepResult::Committed { step, up_to_date: false }) };
        if is_new {
            pooled(db, async |conn| state::set_error(conn, name, &error).await).await?;
        }
        Ok(StepResult::PartlyFailed { error: failure(error), is_new, has_more: wait.is_zero() })
    }

    async fn is_missing_tables(&mut self, conn: &mut PgConnection) -> Result<bool> {
        let missing = match self.handler.instance.description.is_waiting {
            true => self.handler.on.clone(),
            false => self.handler.missing_among(conn, &self.handler.on).await?,
        };
        if missing != self.waiting_for {
            state::set_waiting(conn, &self.handler.name, &missing).await?;
            if !missing.is_empty() {
                tracing::info!("waiting for {} to appear", missing.join(", "));
            }
            self.waiting_for = missing;
        }
        Ok(!self.waiting_for.is_empty())
    }

    async fn is_writer_waiting(&self, conn: &mut PgConnection) -> Result<bool> {
        // A writer that waits for a row holds a tuple lock meanwhile.
        let writer = sqlx::query(
            "SELECT FROM pg_locks
             WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database())
               AND relation IN (SELECT to_regclass(name) FROM unnest($1::text[]) AS name)
               AND (locktype = 'tuple' OR NOT granted AND mode NOT IN ('AccessShareLock', 'ShareUpdateExclusiveLock'))",
        );
        Ok(writer.bind(self.handler.relations(&self.handler.on)).fetch_optional(conn).await?.is_some())
    }

    async fn check_before_setup(&self, conn: &mut PgConnection, state: &HandlerState) -> Result<()> {
        let description = &self.handler.instance.description;
        for table in self.handler.on.iter().filter(|_| !description.is_mart && !description.is_output()) {
            if !self.handler.has_deleted_flag(conn, table).await? {
                tracing::warn!(
                    "the handler cannot see deletions in {table} with SQL, as it has no {IS_DELETED}. For a table from SQL Server, read its `changes`, or set soft_delete in migration_tables"
                );
            }
        }
        written::rebuild_damaged(conn, self.handler, state).await
    }

    async fn take(&self, run: &RunResult<'_>) -> Result<CallOutcome> {
        let RunResult { handler, step, state, window, .. } = *run;
        // It logs the copy of each table itself.
        let is_output = handler.instance.description.is_output();
        match step {
            Step::DeclineRebuild => {
                let (from, outcome) = (state.last_run_at.unwrap_or(window.boundary), CallOutcome::default());
                tracing::info!("the handler declines rebuilds, so it continues from {from}");
                pooled(&handler.db, async |conn| Ok(run.record(conn, &[], &outcome).await?)).await?;
                return Ok(outcome);
            }
            _ if is_output || state.unfinished_window(step).is_some() => {}
            Step::Rebuild | Step::RebuildBlock(None) => tracing::info!("rebuilding"),
            _ => {}
        }
        let started = Instant::now();
        let tx = HandlerTransaction::begin(handler, Purpose::Run).await?;
        let outcome = tx.call(step, self.planner.sources(step, state, window), window).await?;
        tx.commit(run, &outcome).await?;
        match outcome {
            CallOutcome { block: None, checkpoint: None, .. } if step.rebuilds() && !is_output => {
                tracing::info!("rebuilt")
            }
            _ => tracing::debug!("{step:?} took {:.1?}", started.elapsed()),
        }
        Ok(outcome)
    }

    async fn fail(&mut self, step: &Step, error: Error) -> Result<StepResult> {
        let method = match step {
            Step::Setup => "setup",
            Step::Increment | Step::Rebuild => "handle",
            Step::RebuildBlock(_) | Step::DeclineRebuild => "rebuild",
        };
        let instance = &self.handler.instance;
        let method = if instance.description.is_output() { "sending" } else { method };
        let message = instance.options.secrets.mask(&format!("{method} failed: {error}"));
        pooled(&self.handler.db, async |conn| {
            transaction::terminate_previous(conn, self.handler).await?;
            state::set_error(conn, &self.handler.name, &message).await
        })
        .await?;
        (self.failing, self.partial_error) = (Some(discriminant(step)), None);
        Ok(StepResult::Failed(failure(message)))
    }
}

/// A runner has no connection of its own. `work` must not use the pool itself, or all runners could wait for one another.
async fn pooled<T>(db: &Database, work: impl AsyncFnOnce(&mut PgConnection) -> Result<T>) -> Result<T> {
    with_timeout(async { work(&mut *db.pool().acquire().await?).await }).await
}
