//! `pritok_reference_names`: the readable names of all objects in one table, for composite fields.

use chrono::{DateTime, Utc};
use sqlx::{Connection, PgConnection};

use super::catalog::Catalog;
use super::fields::{REFERENCE_NAMES as NAMES, presentation};
use crate::config::DatabaseSettings;
use crate::error::{ErrorKind, Result};
use crate::model::quote::{ident, literal, timestamptz};
use crate::model::{MERGED_ON, REF_KEY};
use crate::postgres::{Database, run};
use crate::warehouse::{Counts, Signal, WriteTransaction, priority, writes};

const NO_NAME: &str = "NULL::text";

/// Lists the tables to take names from. One whose names are now made in another way is read again.
pub async fn set_sources(
    conn: &mut PgConnection,
    catalog: &Catalog,
    settings: &DatabaseSettings,
) -> Result<()> {
    let is_needed = settings.views.is_on
        || catalog.shown().any(|(table, _)| catalog.has_history(table, &settings.history));
    let tables = catalog.tables.values().filter(|table| is_needed && table.is_target());
    let sources = tables
        .map(|table| (&table.origin, &table.name, presentation(table, "t").unwrap_or(NO_NAME.to_owned())));
    let (objects, names, expressions): (Vec<_>, Vec<_>, Vec<_>) = sources.collect();
    let set = sqlx::query(
        "WITH removed AS (DELETE FROM pritok_reference_name_sources WHERE object NOT IN (SELECT unnest($1::text[])))
         INSERT INTO pritok_reference_name_sources AS old (object, table_name, expression)
         SELECT * FROM unnest($1::text[], $2::text[], $3::text[])
         ON CONFLICT (object) DO UPDATE SET expression = excluded.expression, done_at = DEFAULT, changes = NULL
         WHERE old.expression <> excluded.expression",
    );
    set.bind(objects).bind(names).bind(expressions).execute(conn).await?;
    Ok(())
}

/// The object, its table, the SQL for a name, how far it has been read, and the count of its changes.
type DueSource = (String, String, String, Option<DateTime<Utc>>, i64);

/// Copies the names that have changed. False if no table had changed.
pub async fn update(db: &Database, conn: &mut PgConnection) -> Result<bool> {
    let due = sqlx::query_as(
        "SELECT object, table_name, expression, nullif(done_at, '-infinity'), changes_now FROM pritok_reference_names_due",
    );
    let due: Vec<DueSource> = due.fetch_all(&mut *conn).await?;
    for source in &due {
        if let Err(error) = copy(db, conn, source).await {
            // The table is being changed, or has just been. A later step has its new columns.
            let is_missing = error.sqlstate().is_some_and(|state| ["42P01", "42703"].contains(&&*state));
            if !is_missing && error.kind() != ErrorKind::DatabaseConflict {
                return Err(error.during(format!("copying the names of {}", source.0)));
            }
            // This sends the rollback.
            conn.ping().await?;
        }
    }
    Ok(!due.is_empty())
}

async fn copy(
    db: &Database,
    conn: &mut PgConnection,
    (object, table, name, done_at, changes): &DueSource,
) -> Result<()> {
    let boundary = writes::boundary(db, std::slice::from_ref(table)).await?;
    let mut tx =
        conn.begin_with("BEGIN; SET LOCAL lock_timeout = 200; SET LOCAL random_page_cost = 1.1").await?;
    priority::mark_low_priority(db, &mut tx).await?;
    let mut write = WriteTransaction::begin(db, &mut tx, Some("views"), &[NAMES], &[]).await?;
    let (stamp, owner) = (timestamptz(write.stamp(&mut tx).await?), literal(object));
    let changed =
        done_at.map_or("true".to_owned(), |since| format!("t.{MERGED_ON} > {}", timestamptz(since)));
    let statement = match name.as_str() {
        NO_NAME if done_at.is_some() => String::new(),
        NO_NAME => format!(
            "UPDATE {NAMES} SET name = NULL, {MERGED_ON} = {stamp} WHERE object = {owner} AND name IS NOT NULL"
        ),
        _ => format!(
            "INSERT INTO {NAMES} AS old SELECT t.{}, {owner}, {name}, {stamp} FROM {} t WHERE {changed}
             ON CONFLICT (ref, object) DO UPDATE SET name = excluded.name, {MERGED_ON} = excluded.{MERGED_ON}
             WHERE old.name IS DISTINCT FROM excluded.name",
            ident(REF_KEY),
            db.relation(table)
        ),
    };
    write.record(NAMES, Counts { updated: run(&mut tx, statement).await?, ..Counts::default() });
    let save =
        sqlx::query("UPDATE pritok_reference_name_sources SET done_at = $2, changes = $3 WHERE object = $1");
    save.bind(object)
        .bind(boundary.at)
        .bind(Some(changes).filter(|_| !boundary.held_back))
        .execute(&mut *tx)
        .await?;
    write.commit(tx, Signal::Change).await
}
