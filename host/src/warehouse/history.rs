//! The earlier versions of rows. A trigger copies a row to `pritok_versions` in the transaction that replaces or deletes
//! it, so any writer keeps the history, and a table that has none costs nothing.

use sqlx::{Connection, PgConnection};

use super::schema::{catalog, ddl};
use crate::error::{ErrorKind, Result};
use crate::model::quote::literal;
use crate::postgres::{Database, Lock, locks, run};

const TRIGGERS: [&str; 2] = ["pritok_keep_version", "pritok_keep_all_versions"];

/// Starts the history of an existing table, unless it is running. A writer calls it before it writes.
/// `excluded` are the columns that the versions must not hold. `None` is for a caller that is no writer: it
/// leaves them as they are, and does not wait for a busy table.
pub async fn keep(
    db: &Database,
    conn: &mut PgConnection,
    table: &str,
    excluded: Option<&[String]>,
) -> Result<()> {
    let relation = db.relation(table);
    let state = sqlx::query_as(
        "SELECT omitted, (SELECT count(*) = 2 FROM pg_trigger WHERE tgrelid = to_regclass($2) AND tgname = ANY($3::name[]))
         FROM pritok_histories WHERE table_name = $1",
    );
    let state: Option<(Vec<String>, bool)> =
        state.bind(table).bind(&relation).bind(TRIGGERS).fetch_optional(&mut *conn).await?;
    let omitted = match excluded {
        None => state.as_ref().map(|(omitted, _)| omitted.clone()).unwrap_or_default(),
        Some([]) => Vec::new(),
        Some(excluded) => {
            let is_omitted =
                |name: &String| excluded.iter().any(|one| name == one || ddl::is_set_aside(name, one));
            catalog::columns(conn, &relation)
                .await?
                .into_iter()
                .map(|(name, _)| name)
                .filter(is_omitted)
                .collect()
        }
    };
    let is_running = state.as_ref().is_some_and(|(_, is_running)| *is_running);
    if state.is_some_and(|(old, _)| is_running && old == omitted) {
        return Ok(());
    }
    let arguments =
        Vec::from_iter([table].into_iter().chain(omitted.iter().map(String::as_str)).map(literal));
    let call = format!("EXECUTE FUNCTION {}({})", db.relation("pritok_keep_version"), arguments.join(", "));
    let [of_row, of_all] = TRIGGERS;
    let mut tx = conn.begin().await?;
    if excluded.is_none() {
        run(&mut tx, "SET LOCAL lock_timeout = 200".to_owned()).await?;
    }
    locks::take(db, &mut tx, &[Lock::History(table)]).await?;
    let create = format!(
        "CREATE OR REPLACE TRIGGER {of_row} AFTER UPDATE OR DELETE ON {relation} FOR EACH ROW {call};
         CREATE OR REPLACE TRIGGER {of_all} BEFORE TRUNCATE ON {relation} {call}"
    );
    run(&mut tx, create).await?;
    let has_rows = run(&mut tx, format!("SELECT FROM {relation} LIMIT 1")).await? > 0;
    let record = sqlx::query(
        "INSERT INTO pritok_histories AS old (table_name, omitted, kept_since)
         SELECT $1, $2, CASE WHEN $3 OR EXISTS (SELECT FROM pritok_versions WHERE table_name = $1)
                             THEN clock_timestamp() ELSE '-infinity' END
         ON CONFLICT (table_name) DO UPDATE
         SET omitted = $2, kept_since = CASE WHEN $4 THEN old.kept_since ELSE clock_timestamp() END",
    );
    record.bind(table).bind(&omitted).bind(has_rows).bind(is_running).execute(&mut *tx).await?;
    if !is_running {
        tracing::info!("keeping the history of {table}");
    }
    Ok(tx.commit().await?)
}

/// The versions so far stay.
async fn stop(db: &Database, conn: &mut PgConnection, table: &str) -> Result<()> {
    let drops = TRIGGERS.map(|trigger| format!("DROP TRIGGER IF EXISTS {trigger} ON {}", db.relation(table)));
    let mut tx = conn.begin().await?;
    // Readers wait behind the request for this lock.
    run(&mut tx, format!("SET LOCAL lock_timeout = 200; {}", drops.join("; "))).await?;
    sqlx::query("DELETE FROM pritok_histories WHERE table_name = $1").bind(table).execute(&mut *tx).await?;
    tracing::warn!("{table} is not in `history`, so its new versions are not kept. The earlier ones stay");
    Ok(tx.commit().await?)
}

/// Deletes the versions that are older than `history_retention_days`.
pub async fn delete_old(db: &Database, conn: &mut PgConnection) -> Result<()> {
    let Some(retention) = db.settings().history_retention else { return Ok(()) };
    // First and by itself, so that no moment is taken for complete, and no writer waits for the deletion.
    let limit = sqlx::query_scalar(
        "WITH oldest AS (SELECT now() - make_interval(secs => $1) AS at),
         moved AS (UPDATE pritok_histories SET kept_since = at FROM oldest WHERE kept_since < at)
         TABLE oldest",
    );
    let limit: chrono::DateTime<chrono::Utc> =
        limit.bind(retention.as_secs_f64()).fetch_one(&mut *conn).await?;
    let delete = sqlx::query(
        "WITH RECURSIVE tables (name) AS (
             SELECT min(table_name) FROM pritok_versions
             UNION ALL SELECT (SELECT min(table_name) FROM pritok_versions WHERE table_name > name) FROM tables WHERE name IS NOT NULL)
         DELETE FROM pritok_versions WHERE table_name = ANY(ARRAY(TABLE tables)) AND valid_to <= $1",
    );
    delete.bind(limit).execute(conn).await?;
    Ok(())
}

/// Stops the history of the tables that the setting no longer names. A table that is busy is left for the next call.
pub async fn stop_unlisted(db: &Database, conn: &mut PgConnection) -> Result<()> {
    // A table part is named through its owner, and a table of SQL Server also by its source.
    let kept = sqlx::query_as(
        "SELECT table_name, coalesce(o.object_full_name, t.source, ''), coalesce(o.object_full_name_en, table_name),
                coalesce(p.object_full_name, obj_description(to_regclass(quote_ident(table_name)), 'pg_class'), '')
         FROM pritok_histories LEFT JOIN pritok_targets t ON t.name = table_name
              LEFT JOIN metadata_objects_1c p ON p.object_full_name_en = table_name
              LEFT JOIN metadata_objects_1c o ON o.object_full_name = p.owner",
    );
    let (kept, listed): (Vec<(String, String, String, String)>, _) =
        (kept.fetch_all(&mut *conn).await?, &db.settings().history);
    for (table, owner, owner_table, origin) in kept {
        if !listed.has(&owner, &owner_table) && !listed.has(&origin, &table) {
            match stop(db, conn, &table).await {
                Err(error) if error.kind() == ErrorKind::DatabaseConflict => {}
                stopped => stopped?,
            }
        }
    }
    Ok(())
}
