//! All end-to-end tests, in one binary so that they link once.

mod acknowledging;
mod bad_replies;
mod connecting;
mod deletions;
mod faults;
mod handlers;
mod loads;
mod operating;
mod ownership;
mod quarantine;
mod recordings;
mod reshaping;
mod service_tables;
mod sqlserver;
mod values;
mod volume;
