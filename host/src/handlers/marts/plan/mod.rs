//! How a query is kept current by increments. No I/O. `docs/architecture.md` explains the method.

mod groups;
mod joins;
mod model;
mod planner;
mod scope;
mod unused_joins;

pub use model::{Aggregate, Branch, GroupStep, Input, JoinStep, JoinTree, Plan, Source, Stage};
pub use planner::{Known, Readable, plan};
