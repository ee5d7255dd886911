//! The indexes that plugins ask for on source tables. A plain `CREATE INDEX` would block replication.

use std::time::Duration;

use sqlx::{Connection, PgConnection};

use super::{Handler, Index, Layout, sha256};
use crate::coordination::locks::Lock;
use crate::database::{Database, run};
use crate::error::Result;
use crate::model::names::with_suffix;
use crate::model::quote;

const TURN_POLL: Duration = Duration::from_millis(200);

pub async fn build(db: &Database, handler: &Handler, layout: &Layout) -> Result<()> {
    if handler.description.indexes.is_empty() {
        return Ok(());
    }
    let mut conn = db.connect(&format!("indexes of {}", handler.name)).await?;
    // The session's form of `priority::give_way`: a concurrent build spans several transactions.
    sqlx::query("SELECT pg_advisory_lock_shared($1)")
        .bind(Lock::HandlerWork.key(db))
        .execute(&mut conn)
        .await?;
    // One build at a time. Waiting inside a statement would deadlock, as a build waits for statements.
    let turn =
        || sqlx::query_scalar::<_, bool>("SELECT pg_try_advisory_lock($1)").bind(Lock::Indexes.key(db));
    while !turn().fetch_one(&mut conn).await? {
        tokio::time::sleep(TURN_POLL).await;
    }
    for index in &handler.description.indexes {
        let step = format!("building an index on {} ({})", index.table, index.columns.join(", "));
        ensure(&mut conn, layout, index, &step).await.map_err(|error| error.during(&step))?;
    }
    Ok(conn.close().await?)
}

async fn ensure(conn: &mut PgConnection, layout: &Layout, index: &Index, step: &str) -> Result<()> {
    let table = layout.schemas.source(&index.table);
    let relation = layout.schemas.relation(&table);
    let served = sqlx::query(
        "SELECT FROM pg_index WHERE indrelid = $1::regclass AND indisvalid AND indpred IS NULL
         AND $2::text[] = ARRAY(
             SELECT attname::text FROM unnest(indkey) WITH ORDINALITY AS keys (attnum, place)
             LEFT JOIN pg_attribute a ON attrelid = indrelid AND a.attnum = keys.attnum
             WHERE place <= least(cardinality($2), indnkeyatts) ORDER BY place)",
    );
    if served.bind(&relation).bind(&index.columns).fetch_optional(&mut *conn).await?.is_some() {
        return Ok(());
    }
    tracing::info!("{step}");
    let (schema, bare) = table.rsplit_once('.').unwrap_or((&layout.schemas.warehouse, &table));
    let columns = quote::idents("", &index.columns);
    let name =
        with_suffix(&format!("pritok_{bare}"), &format!("_{}", &sha256(format!("{bare}{columns}"))[..8]));
    // An interrupted build leaves an invalid index, and a column that was set aside takes its own along.
    run(conn, format!("DROP INDEX CONCURRENTLY IF EXISTS {}", quote::relation(schema, &name))).await?;
    run(conn, format!("CREATE INDEX CONCURRENTLY {} ON {relation} ({columns})", quote::ident(&name))).await?;
    Ok(())
}
