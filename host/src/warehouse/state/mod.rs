//! The service tables.

pub mod migrations;
