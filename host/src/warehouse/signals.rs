//! Telling handlers that their tables changed, in the transaction that changed them.

use sqlx::{AssertSqlSafe, PgConnection};

use crate::error::Result;
use crate::postgres::Database;

/// The `NOTIFY` channel of `pritok_signal`. The payload is the warehouse's schema.
pub const CHANNEL: &str = "pritok_handlers";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Signal {
    Change,
    /// Skips the handlers that have `on_full_load` off.
    FullLoad,
    /// A column was added or changed, or rows vanished. That does not move `merged_on`, so the handlers must rebuild.
    Rebuild,
}

/// Locks rows of `handlers_1c`, so it must be the last step of its transaction.
pub async fn raise(db: &Database, tx: &mut PgConnection, tables: &[&str], signal: Signal) -> Result<()> {
    if tables.is_empty() {
        return Ok(());
    }
    // In SQL, so that a handler's own login can signal through `pritok_commit_run`.
    sqlx::query(AssertSqlSafe(format!("SELECT {}($1, $2, $3)", db.relation("pritok_signal"))))
        .bind(tables)
        .bind(signal == Signal::FullLoad)
        .bind(signal == Signal::Rebuild)
        .execute(tx)
        .await?;
    Ok(())
}

/// Records that a load has changed the tables, for the handlers that read them directly or through marts and have not
/// caught up. `will_signal` is true if the transaction goes on to signal a change. Locks as [`raise`] does.
pub async fn note_load(tx: &mut PgConnection, tables: &[&str], will_signal: bool) -> Result<()> {
    let note = sqlx::query(
        "WITH RECURSIVE changed (name) AS (
             SELECT unnest($1::text[])
             UNION SELECT unnest(writes_to) FROM changed JOIN handlers_1c ON changed.name = ANY(update_on)),
         readers AS MATERIALIZED (
             SELECT name FROM handlers_1c WHERE update_on && ARRAY(TABLE changed) ORDER BY name FOR NO KEY UPDATE)
         UPDATE handlers_1c SET input_loaded_at = clock_timestamp()
         WHERE name = ANY(ARRAY(TABLE readers)) AND (update_is_required OR $2 AND update_on && $1)",
    );
    note.bind(tables).bind(will_signal).execute(tx).await?;
    Ok(())
}

/// After a restore, the receivers of outputs have rows that the warehouse no longer knows. Locks as [`raise`] does.
pub async fn request_rebuild_of_outputs(tx: &mut PgConnection) -> Result<()> {
    let request = sqlx::query(
        "UPDATE handlers_1c SET full_rebuild_is_required = true
         WHERE name IN (SELECT name FROM handlers_1c WHERE output_tables IS NOT NULL ORDER BY name FOR NO KEY UPDATE)",
    );
    request.execute(tx).await?;
    Ok(())
}
