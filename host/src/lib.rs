//! Pritok keeps a PostgreSQL warehouse in step with 1C:Enterprise, and runs WebAssembly handlers
//! over what changed. The program's contract is its command line; this library is its inside.

pub mod cli;
pub mod config;
pub mod coordination;
pub mod daemon;
pub mod database;
pub mod doctor;
pub mod error;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
pub mod handlers;
pub mod http;
pub mod model;
pub mod onec;
pub mod plugins;
pub mod progress;
pub mod retry;
pub mod sqlserver;
pub mod status;
pub mod warehouse;
