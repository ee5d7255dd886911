//! All end-to-end tests, in one binary so that they link once.

mod acknowledging;
mod bad_replies;
mod completeness;
mod connecting;
mod deletions;
mod erp;
mod exclusions;
mod faults;
mod handlers;
mod imports;
mod loads;
mod marts;
mod metadata;
mod network;
mod operating;
mod ownership;
mod postgres;
mod quarantine;
mod recordings;
mod released;
mod reshaping;
mod service_tables;
mod sqlserver;
mod values;
mod views;
mod volume;
