//! The 1C source: OData requests, `$metadata`, Atom feeds and the exchange.
//!
//! A `ReplyWriter` writes 1C's answer to a file, which is then a `Reply`. A `Parser` reads it into a `Feed`,
//! which has the `Batch` of rows. A `ParsedReply` keeps both, so that it can parse the reply again.

mod atom;
mod base;
mod client;
pub mod damage;
mod error_reply;
pub mod exchange;
mod exclusions;
pub mod ext_dimensions;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
pub mod identity;
pub mod load;
pub mod metadata;
pub mod nodes;
pub mod objects;
mod oversized;
mod paging;
mod parsed;
mod parser;
pub mod quarantine;
mod reply;
mod request;
mod schema;
pub mod selection;
pub mod state;
pub mod subject;
pub mod takeover;
pub mod verify;
pub mod virtual_table;
mod xml;

pub use base::{Base, METADATA_ADVICE};
