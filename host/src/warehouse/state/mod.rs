//! The service tables.

pub mod jobs;
pub mod loads;
pub mod log;
pub mod migrations;
pub mod names;
pub mod nodes;
pub mod objects;
pub mod quarantine;
pub mod retention;
