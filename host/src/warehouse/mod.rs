//! The PostgreSQL side: the shape of data tables, merging into them, and the service tables.

pub mod batch;
pub mod compare;
pub mod groups;
pub mod key_list;
pub mod merge;
pub mod schema;
pub mod stage;
pub mod state;
pub mod store;

use crate::coordination::ownership::Leases;
use crate::coordination::writes;
use crate::database::{Database, DatabaseSettings};
use crate::error::Result;

/// A warehouse that is ready for work. Cheap to clone.
#[derive(Clone)]
pub struct Warehouse {
    pub db: Database,
    pub leases: Leases,
}

impl Warehouse {
    pub async fn open(settings: &DatabaseSettings) -> Result<Self> {
        let db = Database::open(settings).await?;
        state::migrations::migrate(&db).await?;
        writes::tend(&mut *db.pool().acquire().await?, &[]).await?;
        Ok(Self { leases: Leases::start(&db), db })
    }
}
