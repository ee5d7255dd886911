//! Pritok keeps a PostgreSQL warehouse in step with 1C:Enterprise and SQL Server, and runs WebAssembly
//! handlers over what changed. The program's contract is its command line; this library is its inside.

pub mod cli;
mod config;
mod daemon;
mod doctor;
mod error;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod handlers;
mod http;
mod jobs;
mod model;
mod postgres;
mod sources;
mod status;
mod views;
mod warehouse;
