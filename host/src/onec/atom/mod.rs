//! Atom feeds, read in one pass straight into binary `COPY` rows.

mod address;
mod cell;
mod entry;
mod feed;
mod nested;
mod row;
mod row_keys;

pub use feed::{Feed, Rules, read};
