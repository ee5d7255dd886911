//! The PostgreSQL side, which knows no source.
//!
//! A writer first makes its tables fit the rows ([`schema`]). Then it runs one [`transaction`], in which
//! the rows are put into a [`staging`] table and merged ([`merge`]), and the handlers get their [`signals`].

pub mod arrivals;
mod batch;
pub mod compare;
pub mod damage;
pub mod groups;
pub mod history;
pub mod indexes;
mod key_list;
mod log;
pub mod marked;
mod merge;
pub mod migrate;
pub mod migrations;
pub mod names;
pub mod priority;
pub mod schema;
pub mod signals;
pub mod staging;
mod transaction;
pub mod writes;

pub use batch::{Batch, Group, Reject, RowKind, table_names};
pub use key_list::KeyList;
pub use log::LogRows;
pub use merge::{AbsentRows, Counts, MergeInput, Merged, StagedMerge};
pub use priority::with_priority;
pub use signals::Signal;
pub use transaction::WriteTransaction;

use crate::jobs::Leases;
use crate::postgres::Database;

/// A warehouse that is ready for work. Cheap to clone.
#[derive(Clone)]
pub struct Warehouse {
    pub db: Database,
    pub leases: Leases,
}

impl Warehouse {
    /// The schema must be migrated already. `daemon::open_warehouse` does both.
    pub fn new(db: Database) -> Self {
        Self { leases: Leases::start(&db, |conn, pids| Box::pin(writes::clean_up(conn, pids))), db }
    }
}
