//! The one way to run a job: its lease, retries, health, worker pool and shutdown.
//!
//! A [`Job`] only knows how to take its next step. [`run`] does the rest, and [`spawn`] gives it a
//! thread of its own. A [`Queue`] lists work that becomes due, and [`run_queue`] hands it to workers.

pub mod health;
mod job;
mod lease;
pub mod progress;
mod queue;
mod retry;
mod runner;
mod shared_lease;
mod shutdown;
mod task;

pub use crate::config::Mode;
pub use health::{JobId, JobKind};
pub use job::{Job, JobContext, Next};
pub use lease::{HeldLeases, Lease, Leases};
pub use queue::{Queue, run_queue};
pub use retry::{Backoff, retry, retry_in_loop_mode};
pub use runner::run;
pub use shutdown::{is_stopped, stopped, unless_stopped, until_stopped, with_grace};
pub use task::{Task, Workers, catch_panic, spawn};
