//! Numbered migrations of the service tables. A released one is never edited: add the next.

use sqlx::{Connection, Executor, PgConnection};

use crate::coordination::locks::{self, Lock};
use crate::database::{Database, run};
use crate::error::{Error, ErrorKind, Result};
use crate::model::quote;

/// A warehouse of format version N has had the first N of these.
const MIGRATIONS: &[&str] = &[concat!(
    include_str!("migrations/0001_service_tables.sql"),
    include_str!("migrations/0001_handlers.sql")
)];

/// Brings the warehouse to this program's format, whole or not at all.
pub async fn migrate(db: &Database) -> Result<()> {
    let mut conn = db.connect("migrations").await?;
    let mut tx = conn.begin().await?;
    // A process frozen here must not keep every other from starting.
    tx.execute("SET LOCAL idle_in_transaction_session_timeout = '20s'").await?;
    locks::take(db, &mut tx, &[Lock::Migrations]).await?;
    for schema in [Some(db.schema()), db.settings().temp_schema.as_deref()].into_iter().flatten() {
        ensure_schema(&mut tx, schema).await?;
    }
    let applied = version(db, &mut tx).await?;
    if applied > MIGRATIONS.len() {
        let message = format!(
            "the warehouse in schema {} has format version {applied}, and this Pritok knows up to {}: upgrade Pritok",
            db.schema(),
            MIGRATIONS.len()
        );
        return Err(Error::new(ErrorKind::DatabaseUnsupported, message));
    }
    for (version, sql) in (1i32..).zip(MIGRATIONS).skip(applied) {
        let step = format!("migrating schema {} to format version {version}", db.schema());
        run(&mut tx, (*sql).to_owned()).await.map_err(|error| error.during(step))?;
        sqlx::query("INSERT INTO pritok_migrations (version) VALUES ($1)")
            .bind(version)
            .execute(&mut *tx)
            .await?;
    }
    tx.commit().await?;
    Ok(conn.close().await?)
}

/// Looks before it creates: `IF NOT EXISTS` needs the right to create even when there is nothing to do.
pub async fn ensure_schema(tx: &mut PgConnection, schema: &str) -> Result<()> {
    let exists = sqlx::query("SELECT FROM pg_namespace WHERE nspname = $1").bind(schema);
    if exists.fetch_optional(&mut *tx).await?.is_none() {
        run(tx, format!("CREATE SCHEMA {}", quote::ident(schema))).await?;
    }
    Ok(())
}

async fn version(db: &Database, tx: &mut PgConnection) -> Result<usize> {
    let table = db.relation("pritok_migrations");
    let exists: bool =
        sqlx::query_scalar("SELECT to_regclass($1) IS NOT NULL").bind(&table).fetch_one(&mut *tx).await?;
    if !exists {
        let columns =
            "version integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT clock_timestamp()";
        run(tx, format!("CREATE TABLE {table} ({columns})")).await?;
    }
    let version: Option<i32> =
        sqlx::query_scalar("SELECT max(version) FROM pritok_migrations").fetch_one(tx).await?;
    Ok(version.and_then(|version| version.try_into().ok()).unwrap_or(0))
}
