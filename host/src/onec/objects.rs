//! What a base publishes, and how far the warehouse has each object.

use serde::Serialize;
use sqlx::PgConnection;

use super::base::Base;
use super::intake;
use crate::error::Result;
use crate::warehouse::state::names;
use crate::warehouse::state::objects::{self, LoadState};

#[derive(Debug, Serialize)]
pub struct Listed {
    pub object: String,
    pub table: String,
    /// Its tables have been made.
    pub is_in_warehouse: bool,
    #[serde(flatten)]
    pub load: LoadState,
    /// Why it cannot be stored.
    pub fault: Option<String>,
}

/// Also brings `metadata_objects_1c` up to date, so that any object can be queued there by hand.
pub async fn list(base: &Base, conn: &mut PgConnection) -> Result<Vec<Listed>> {
    let metadata = base.metadata().await?;
    intake::describe_objects(conn, &metadata).await?;
    let (mut tables, mut states) = (names::of_tables(conn).await?, objects::load_states(conn, None).await?);
    let listed = metadata.objects().map(|object| Listed {
        object: object.to_owned(),
        is_in_warehouse: tables.get(object).is_some(),
        table: tables.name(object),
        load: states.remove(object).unwrap_or_default(),
        fault: metadata.layout(object).err(),
    });
    Ok(listed.collect())
}
