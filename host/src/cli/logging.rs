//! The log goes to standard error, which leaves standard output to reports.

use std::io::IsTerminal;

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

pub fn start(level: Level) {
    // Libraries are kept to errors: at lower levels they print URLs, headers and options.
    let filter = Targets::new().with_default(Level::ERROR).with_target("pritok", level);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false);
    tracing_subscriber::registry().with(lines).with(filter).init();
}
