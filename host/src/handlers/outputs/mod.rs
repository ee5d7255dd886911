//! Outputs: built-in handlers that send tables and marts to ClickHouse or Kafka.

mod clickhouse;
mod compare;
mod handler;
mod kafka;
mod output;
mod progress;
mod reader;
mod receiver;
mod sender;
mod set;
mod source;
mod verify;

pub use output::Output;
pub use set::OutputSet;
pub use verify::verify;
