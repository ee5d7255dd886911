//! The job that runs one handler.

use std::time::Duration;

use tokio::sync::{Mutex, MutexGuard, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::BoundHandler;
use super::planner::Step;
use super::runner::{Runner, StepResult};
use crate::error::Result;
use crate::jobs::{self, Job, JobContext, JobId, JobKind, Mode, Next, health};
use crate::postgres::Lock;

/// How long a step may continue after a stop, before it is rolled back. Docker kills after ten seconds.
const STOP_GRACE: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// One package can wake dozens of marts. They take turns, so that they leave the database's processors to the next package.
static MART_TURN: Mutex<()> = Mutex::const_new(());
/// A longer step goes on beside the others.
const LONGEST_TURN: Duration = Duration::from_millis(100);
/// Between turns, while more changes keep arriving.
const PAUSE_FOR_WRITERS: Duration = Duration::from_millis(20);

/// Changes when a writer signals. A single cycle has none.
type Signals = Option<watch::Receiver<()>>;

struct HandlerJob<'a> {
    handler: &'a BoundHandler,
    signals: Signals,
    mode: Mode,
    stop: CancellationToken,
    /// There is one for as long as the lease is held.
    runner: Option<Runner<'a>>,
    /// Dropping it cancels the build of the handler's indexes.
    index_build: Option<DropGuard>,
}

pub async fn run(handler: &BoundHandler, context: JobContext, signals: Signals) -> Result<()> {
    let (mode, stop) = (context.mode, context.stop.clone());
    let mut job = HandlerJob { handler, signals, mode, stop, runner: None, index_build: None };
    jobs::unless_stopped(jobs::run(&mut job, context).await)
}

async fn take_turn(signals: &Signals) -> MutexGuard<'static, ()> {
    if let Ok(turn) = MART_TURN.try_lock() {
        return turn;
    }
    let turn = MART_TURN.lock().await;
    if signals.as_ref().is_some_and(|signals| signals.has_changed().unwrap_or(false)) {
        tokio::time::sleep(PAUSE_FOR_WRITERS).await;
    }
    turn
}

async fn holding_briefly<T>(turn: Option<MutexGuard<'_, ()>>, step: impl Future<Output = T>) -> T {
    let mut step = std::pin::pin!(step);
    if let Ok(result) = tokio::time::timeout(LONGEST_TURN, &mut step).await {
        return result;
    }
    drop(turn);
    step.await
}

impl<'a> HandlerJob<'a> {
    async fn take_step(&mut self) -> Result<Next<()>> {
        let mut runner = match self.runner.take() {
            Some(runner) => runner,
            None => self.start_runner().await?,
        };
        let turn = match self.handler.instance.description.is_mart {
            true => {
                Some(jobs::until_stopped(&self.stop, async { Ok(take_turn(&self.signals).await) }).await?)
            }
            false => None,
        };
        let Some(result) =
            jobs::with_grace(&self.stop, STOP_GRACE, holding_briefly(turn, runner.advance())).await
        else {
            tracing::warn!("rolling back a step that did not end within {STOP_GRACE:?} of the stop");
            return Err(jobs::stopped());
        };
        if matches!(result, Ok(StepResult::Committed { step: Step::Setup, .. })) {
            self.build_indexes().await;
        }
        let next = match result? {
            StepResult::Failed(error) => Next::Retry(error),
            StepResult::PartlyFailed { error, has_more: false, .. } if self.mode != Mode::Loop => {
                Next::Retry(error)
            }
            // Not a retry of the job, whose delay would hold up the parts that work.
            StepResult::PartlyFailed { error, is_new, .. } => {
                if let Some(id) = self.id().filter(|_| is_new && self.mode == Mode::Loop) {
                    health::record(&self.handler.db, &id, RETRY_INTERVAL, Some(&error)).await;
                }
                Next::Idle(Duration::ZERO)
            }
            StepResult::Committed { up_to_date: true, .. } if self.mode != Mode::Loop => Next::Done(()),
            StepResult::Idle(_) if self.mode != Mode::Loop => Next::Skipped(()),
            // Another kind of step still fails, as a rebuild can between increments that succeed.
            StepResult::Committed { .. } if runner.failing.is_some() => Next::Idle(Duration::ZERO),
            StepResult::Committed { .. } => Next::Succeeded(Duration::ZERO),
            StepResult::Idle(time) | StepResult::Delayed(time) => Next::Idle(time),
        };
        self.runner = Some(runner);
        Ok(next)
    }

    async fn start_runner(&self) -> Result<Runner<'a>> {
        let runner = jobs::until_stopped(&self.stop, Runner::start(self.handler)).await?;
        if self.mode == Mode::Loop {
            let instance = &self.handler.instance;
            tracing::info!(
                "started from {}, version {}",
                instance.options.file,
                instance.description.version
            );
        }
        Ok(runner)
    }

    async fn build_indexes(&mut self) {
        if self.mode == Mode::Loop {
            // In the background, since a build waits for every older transaction in the database.
            let (handler, stop) = (self.handler.clone(), self.stop.child_token());
            self.index_build = Some(stop.clone().drop_guard());
            drop(jobs::spawn(async move || {
                let build = async || handler.build_indexes().await;
                jobs::retry_in_loop_mode(Mode::Loop, RETRY_INTERVAL, &stop, build).await
            }));
            return;
        }
        let limit = self.handler.instance.options.limits.statement_time;
        match self.stop.run_until_cancelled(tokio::time::timeout(limit, self.handler.build_indexes())).await {
            Some(Ok(Err(error))) => tracing::warn!("{}", error.explain()),
            Some(Err(_)) => tracing::warn!("continuing without indexes: they were not built in {limit:?}"),
            _ => {}
        }
    }
}

impl Job for HandlerJob<'_> {
    type Output = ();

    fn id(&self) -> Option<JobId> {
        Some(JobId(JobKind::Handler, self.handler.name.clone()))
    }

    fn interval(&self) -> Duration {
        RETRY_INTERVAL
    }

    async fn step(&mut self, context: &mut JobContext) -> Result<Next<()>> {
        if let Some(signals) = &mut self.signals {
            signals.mark_unchanged();
        }
        let lock = Lock::Handler(&self.handler.name);
        let result = context.with_shared_lease(lock, self.take_step()).await;
        if result.is_err() {
            (self.runner, self.index_build) = (None, None);
        }
        result
    }

    async fn wait(&mut self, time: Duration) {
        match &mut self.signals {
            Some(signals) => drop(tokio::time::timeout(time, signals.changed()).await),
            None => tokio::time::sleep(time).await,
        }
    }
}
