//! How the warehouse is doing. All of it is read from the database, so every process reports the same.

mod backlog;
pub mod catch_up;
pub mod cycle;
mod gaps;
pub mod metrics;
mod observer;
mod problems;
mod reading;
mod report;
pub mod throughput;

pub use observer::Observer;
pub use problems::older_than;
pub use report::{
    DataState, DataStatus, Level, LoadState, ObjectStatus, SqlServerTable, Status, short_duration,
};
