//! `pritok_metadata`: the last good `$metadata`. `pritok_meanings`: what it says for the views. `pritok_widened`: its
//! integer fields that are stored as `numeric`, because a value did not fit the declared type.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use sha2::{Digest, Sha256};
use sqlx::types::Json;
use sqlx::{Connection, PgConnection};

use crate::error::Result;
use crate::model::{Fields, Object};
use crate::sources::onec::metadata::Metadata;

const MEANINGS_AT_ONCE: usize = 500;

/// Does nothing if another process has saved a later one.
pub async fn save(
    conn: &mut PgConnection,
    read_at: DateTime<Utc>,
    types: &[u8],
    metadata: &Metadata,
) -> Result<()> {
    let digest = Sha256::digest(types).to_vec();
    // It is usually the same, and then its megabytes need not be sent.
    let same = sqlx::query("UPDATE pritok_metadata SET read_at = greatest(read_at, $1) WHERE digest = $2");
    if same.bind(read_at).bind(&digest).execute(&mut *conn).await?.rows_affected() == 0 {
        let save = sqlx::query(
            "INSERT INTO pritok_metadata AS old (read_at, digest, types) VALUES ($1, $2, $3)
             ON CONFLICT (only_row) DO UPDATE SET read_at = $1, digest = $2, types = excluded.types
             WHERE old.read_at < $1",
        );
        let mut tx = conn.begin().await?;
        if save.bind(read_at).bind(digest).bind(types).execute(&mut *tx).await?.rows_affected() > 0 {
            save_meanings(&mut tx, metadata).await?;
        }
        tx.commit().await?;
    }
    Ok(())
}

/// Rows are never deleted, because an object can drop out of `$metadata` for a moment.
async fn save_meanings(tx: &mut PgConnection, metadata: &Metadata) -> Result<()> {
    let mut meanings = metadata.meanings().peekable();
    while meanings.peek().is_some() {
        let some: BTreeMap<_, _> = meanings.by_ref().take(MEANINGS_AT_ONCE).collect();
        let save = sqlx::query(
            "INSERT INTO pritok_meanings AS old SELECT * FROM jsonb_each($1)
             ON CONFLICT (origin) DO UPDATE SET meaning = excluded.meaning WHERE old.meaning <> excluded.meaning",
        );
        save.bind(Json(some)).execute(&mut *tx).await?;
    }
    Ok(())
}

pub async fn load(conn: &mut PgConnection) -> Result<Option<(DateTime<Utc>, Vec<u8>)>> {
    Ok(sqlx::query_as("SELECT read_at, types FROM pritok_metadata").fetch_optional(conn).await?)
}

/// Call it before the columns are converted, so that no other process converts them back.
pub async fn save_widened(conn: &mut PgConnection, fields: &Fields) -> Result<()> {
    if !fields.is_empty() {
        let (tables, fields): (Vec<_>, Vec<_>) = fields.iter().map(|(table, field)| (table, field)).unzip();
        let sql =
            "INSERT INTO pritok_widened SELECT * FROM unnest($1::text[], $2::text[]) ON CONFLICT DO NOTHING";
        sqlx::query(sql).bind(tables).bind(fields).execute(conn).await?;
    }
    Ok(())
}

pub async fn newly_widened(conn: &mut PgConnection, object: &Object) -> Result<Fields> {
    let origins: Vec<_> = object.tables.iter().map(|table| table.origin.as_str()).collect();
    let recorded = sqlx::query_as("SELECT origin, field FROM pritok_widened WHERE origin = ANY($1)");
    let recorded: Vec<(String, String)> = recorded.bind(origins).fetch_all(conn).await?;
    let is_integer = |(origin, field): &(String, String)| {
        let mut columns =
            object.tables.iter().filter(|table| table.origin == *origin).flat_map(|table| &table.columns);
        columns.any(|column| column.origin == *field && column.ty.is_integer())
    };
    Ok(recorded.into_iter().filter(is_integer).collect())
}
