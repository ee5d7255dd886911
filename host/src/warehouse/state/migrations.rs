//! Numbered migrations of the service tables. A released one is never edited: add the next.

use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection};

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
    migrate_schema(db, db.schema(), "pritok_migrations", MIGRATIONS).await
}

/// The same for any set of service tables. `ledger` is the table in `schema` that lists what was applied.
pub async fn migrate_schema(db: &Database, schema: &str, ledger: &str, migrations: &[&str]) -> Result<()> {
    let mut conn = db.connect("migrations").await?;
    let mut tx = conn.begin().await?;
    // A process frozen here must not keep every other from starting.
    tx.execute("SET LOCAL idle_in_transaction_session_timeout = '20s'").await?;
    locks::take(db, &mut tx, &[Lock::Migrations]).await?;
    for schema in [Some(schema), db.settings().temp_schema.as_deref()].into_iter().flatten() {
        ensure_schema(&mut tx, schema).await?;
    }
    let path = "SELECT set_config('search_path', concat_ws(', ', $1, current_setting('search_path')), true)";
    sqlx::query(path).bind(quote::ident(schema)).execute(&mut *tx).await?;
    let ledger = quote::relation(schema, ledger);
    let applied = version(&mut tx, &ledger).await?;
    if applied > migrations.len() {
        let message = format!(
            "the warehouse in schema {schema} has format version {applied}, and this Pritok knows up to {}: upgrade Pritok",
            migrations.len()
        );
        return Err(Error::new(ErrorKind::DatabaseUnsupported, message));
    }
    for (version, sql) in (1i32..).zip(migrations).skip(applied) {
        let step = format!("migrating schema {schema} to format version {version}");
        run(&mut tx, (*sql).to_owned()).await.map_err(|error| error.during(step))?;
        run(&mut tx, format!("INSERT INTO {ledger} (version) VALUES ({version})")).await?;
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

async fn version(tx: &mut PgConnection, table: &str) -> Result<usize> {
    let exists: bool =
        sqlx::query_scalar("SELECT to_regclass($1) IS NOT NULL").bind(table).fetch_one(&mut *tx).await?;
    if !exists {
        let columns =
            "version integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT clock_timestamp()";
        run(tx, format!("CREATE TABLE {table} ({columns})")).await?;
    }
    let version: Option<i32> =
        sqlx::query_scalar(AssertSqlSafe(format!("SELECT max(version) FROM {table}"))).fetch_one(tx).await?;
    Ok(version.and_then(|version| version.try_into().ok()).unwrap_or(0))
}
