//! Telling handlers that their tables changed, in the transaction that changed them.

use sqlx::PgConnection;

use crate::database::Database;
use crate::error::Result;

/// The `NOTIFY` channel. The payload is the warehouse's schema.
pub const CHANNEL: &str = "pritok_handlers";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    Change,
    /// Skips the handlers that have `on_full_load` off.
    FullLoad,
    /// A column was added or changed, which moves no `merged_on`: only a rebuild can see it.
    NewShape,
}

/// Locks rows of `handlers_1c`, so it must be the last step of its transaction.
pub async fn raise(db: &Database, tx: &mut PgConnection, tables: &[&str], cause: Cause) -> Result<()> {
    if tables.is_empty() {
        return Ok(());
    }
    // Subscribers are read here and never cached, so a handler that has just appeared is not missed.
    sqlx::query(
        "WITH signalled AS (
             UPDATE handlers_1c
             SET update_is_required = true,
                 signal_count = signal_count + 1,
                 full_rebuild_is_required = full_rebuild_is_required OR $3,
                 shape_count = shape_count + $3::integer
             WHERE name IN (
                 SELECT name FROM handlers_1c WHERE update_on && $1::text[] AND (on_full_load OR NOT $2)
                 ORDER BY name FOR NO KEY UPDATE)
             RETURNING name)
         SELECT pg_notify($4, $5) WHERE EXISTS (SELECT FROM signalled)",
    )
    .bind(tables)
    .bind(cause == Cause::FullLoad)
    .bind(cause == Cause::NewShape)
    .bind(CHANNEL)
    .bind(db.schema())
    .execute(tx)
    .await?;
    Ok(())
}
