//! When a handler runs, and its transaction. What it does there is behind the trait `Handler`.

mod bound;
mod call;
pub mod changes;
mod checkpoint;
mod client;
pub mod control;
mod description;
mod files;
mod graph;
mod handler;
mod job;
pub mod marts;
mod output_tables;
pub mod outputs;
mod planner;
mod progress;
mod runner;
mod running;
pub mod sql;
mod state;
#[cfg(test)]
mod tests;
mod transaction;
pub mod trial;
mod wake;
pub mod wasm;
mod written;

pub use bound::BoundHandler;
pub use call::{Call, Schemas};
pub use description::{Description, Index, RebuildMode};
pub use handler::{Handler, HandlerInstance};
pub use output_tables::SendableTables;
pub use running::{RunningHandlers, run_once};

use crate::error::{Error, ErrorKind};

pub fn failure(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Handler, message)
}
