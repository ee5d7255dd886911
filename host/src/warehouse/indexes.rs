//! Indexes that readers ask for on source tables. A plain `CREATE INDEX` would block replication.

use std::time::Duration;

use sqlx::{Connection, PgConnection};

use crate::error::Result;
use crate::model::{quote, sha256, with_suffix};
use crate::postgres::{Database, Lock, locks, run};

const LOCK_POLL: Duration = Duration::from_millis(200);

pub struct WantedIndex<'a> {
    pub schema: &'a str,
    pub table: &'a str,
    pub columns: &'a [String],
}

/// Builds those that no existing index serves. `reader` names the connection.
pub async fn build(db: &Database, reader: &str, indexes: &[WantedIndex<'_>]) -> Result<()> {
    if indexes.is_empty() {
        return Ok(());
    }
    // Builds run one at a time anyway, so those that wait need no connection.
    static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _turn = TURN.lock().await;
    let mut conn = db.connect(&format!("indexes of {reader}")).await?;
    // Like `priority::mark_low_priority`, but for the session: a concurrent build has several transactions.
    locks::share(db, &mut conn, Lock::HandlerWork).await?;
    // One build at a time. Waiting inside a statement would deadlock, as a build waits for statements.
    let try_lock = || sqlx::query_scalar::<_, bool>("SELECT pg_try_advisory_lock($1)");
    while !try_lock().bind(Lock::Indexes.key(db)).fetch_one(&mut conn).await? {
        tokio::time::sleep(LOCK_POLL).await;
    }
    for index in indexes {
        let step = format!("building an index on {} ({})", index.table, index.columns.join(", "));
        ensure(&mut conn, index, &step).await.map_err(|error| error.during(&step))?;
    }
    Ok(conn.close().await?)
}

async fn ensure(conn: &mut PgConnection, index: &WantedIndex<'_>, step: &str) -> Result<()> {
    let WantedIndex { schema, table: table_name, columns } = *index;
    let relation = quote::relation(schema, table_name);
    let (method, columns) = choose_method(conn, &relation, columns).await?;
    let existing = sqlx::query(
        "SELECT FROM pg_index WHERE indrelid = $1::regclass AND indisvalid AND indpred IS NULL
         AND $2::text[] = ARRAY(
             SELECT attname::text FROM unnest(indkey) WITH ORDINALITY AS keys (attnum, place)
             LEFT JOIN pg_attribute a ON attrelid = indrelid AND a.attnum = keys.attnum
             WHERE place <= least(cardinality($2), indnkeyatts) ORDER BY place)",
    );
    if existing.bind(&relation).bind(columns).fetch_optional(&mut *conn).await?.is_some() {
        return Ok(());
    }
    tracing::info!("{step}");
    let columns = quote::idents("", columns);
    let hash = sha256(format!("{table_name}{columns}"));
    let name = with_suffix(&format!("pritok_{table_name}"), &format!("_{}", &hash[..8]));
    // The name may be taken by an invalid index from an interrupted build, or by the index of a renamed column.
    run(conn, format!("DROP INDEX CONCURRENTLY IF EXISTS {}", quote::relation(schema, &name))).await?;
    let name = quote::ident(&name);
    run(conn, format!("CREATE INDEX CONCURRENTLY {name} ON {relation} USING {method} ({columns})")).await?;
    Ok(())
}

/// What follows `CREATE INDEX ON table`, for lookups by these columns.
pub async fn definition(conn: &mut PgConnection, relation: &str, columns: &[String]) -> Result<String> {
    let (method, columns) = choose_method(conn, relation, columns).await?;
    Ok(format!("USING {method} ({})", quote::idents("", columns)))
}

/// A long value does not fit in a B-tree, so its package would fail. A B-tree therefore gets only the first
/// columns whose size is limited by their type or by the table's key. If there are none, another method is used.
async fn choose_method<'a>(
    conn: &mut PgConnection,
    relation: &str,
    columns: &'a [String],
) -> Result<(&'static str, &'a [String])> {
    let unbounded: Vec<(String, bool)> = sqlx::query_as(
        "SELECT attname::text, atttypid IN ('text'::regtype, 'varchar'::regtype) FROM pg_attribute
         WHERE attrelid = $1::regclass AND attlen < 0 AND atttypid <> 'numeric'::regtype
           AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = attrelid AND indisprimary AND attnum = ANY(indkey))",
    )
    .bind(relation)
    .fetch_all(conn)
    .await?;
    let is_text =
        |column: &String| unbounded.iter().find(|(name, _)| name == column).map(|(_, is_text)| *is_text);
    Ok(match columns.iter().enumerate().find_map(|(at, column)| Some((at, is_text(column)?))) {
        None => ("btree", columns),
        Some((0, true)) => ("spgist", &columns[..1]),
        Some((0, false)) => ("hash", &columns[..1]),
        Some((at, _)) => ("btree", &columns[..at]),
    })
}
