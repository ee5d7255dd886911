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
mod takeover;

use crate::coordination::ownership::Leases;
use crate::coordination::writes;
use crate::database::{Database, DatabaseSettings};
use crate::error::{Error, ErrorKind, Result};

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

    /// For reports: a look at an earlier tool's schema must not take it over.
    pub async fn open_to_report(settings: &DatabaseSettings) -> Result<Self> {
        let db = Database::open(settings).await?;
        let pending = state::migrations::Pending::find(&db, &mut *db.pool().acquire().await?).await;
        db.close().await;
        if let Some(tool) = pending?.earlier_tool() {
            let message = format!(
                "the schema {} is still {tool}'s: `pritok migrate --dry-run` shows what taking it over does",
                db.schema()
            );
            return Err(Error::new(ErrorKind::Refused, message));
        }
        Self::open(settings).await
    }
}
