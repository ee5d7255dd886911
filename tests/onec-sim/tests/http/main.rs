//! The simulator as its clients see it.

mod client;
mod exchange;
mod faults;
mod reading;
mod serving;
