//! Views under 1C's own names, with functions for balances, turnovers, slices and history.
//!
//! All that they are made from is in the warehouse, so nothing here talks to 1C. [`catalog`] reads it, [`plan`] turns it
//! into SQL with no I/O, and [`apply`] creates what differs.

mod apply;
mod catalog;
pub mod compare;
mod fields;
mod job;
mod names;
mod object;
mod plan;
mod reference_names;
mod register;
pub mod report;
mod sums;
mod totals;
mod words;

pub use job::ViewsJob;
pub use totals::TotalsJob;
