//! Numbered migrations of the service tables. A released one is never edited: add the next.

use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection, Postgres, Transaction};

use super::schema::catalog;
use crate::error::{Error, ErrorKind, Result};
use crate::model::quote;
use crate::postgres::{Database, Lock, locks, run};

/// A warehouse of format version N has had the first N of these.
pub const MIGRATIONS: &[&str] = &[
    concat!(
        include_str!("migrations/0001_service_tables.sql"),
        include_str!("migrations/0001_handlers.sql"),
        include_str!("migrations/0001_operations.sql")
    ),
    concat!(
        include_str!("migrations/0002_publications.sql"),
        include_str!("migrations/0002_onec.sql"),
        include_str!("migrations/0002_handlers.sql"),
        include_str!("migrations/0002_jobs.sql"),
        include_str!("migrations/0002_completeness.sql"),
        include_str!("migrations/0002_marts.sql")
    ),
    concat!(
        include_str!("migrations/0003_marked_rows.sql"),
        include_str!("migrations/0003_history.sql"),
        include_str!("migrations/0003_views.sql"),
        include_str!("migrations/0003_outputs.sql")
    ),
];

pub async fn begin<'c>(db: &Database, conn: &'c mut PgConnection) -> Result<Transaction<'c, Postgres>> {
    let mut tx = conn.begin().await?;
    // A process frozen here must not keep every other from starting.
    tx.execute("SET LOCAL idle_in_transaction_session_timeout = '20s'").await?;
    locks::take(db, &mut tx, &[Lock::Migrations]).await?;
    Ok(tx)
}

/// Whether the service tables are there, in this program's format.
pub async fn is_current(db: &Database, conn: &mut PgConnection) -> Result<bool> {
    Ok(Series::of(db).version(conn).await? == MIGRATIONS.len())
}

/// Whether Pritok has set the schema up, but has not migrated it to this format.
pub fn is_old(version: usize) -> bool {
    (1..MIGRATIONS.len()).contains(&version)
}

/// Looks before it creates: `IF NOT EXISTS` needs the right to create even when there is nothing to do.
pub async fn ensure_schema(db: &Database, tx: &mut PgConnection, schema: &str) -> Result<()> {
    if has_schema(tx, schema).await? {
        return Ok(());
    }
    locks::take(db, tx, &[Lock::Schema(schema)]).await?;
    if !has_schema(tx, schema).await? {
        run(tx, format!("CREATE SCHEMA {}", quote::ident(schema))).await?;
    }
    Ok(())
}

pub async fn has_schema(conn: &mut PgConnection, schema: &str) -> Result<bool> {
    let found = sqlx::query("SELECT FROM pg_namespace WHERE nspname = $1").bind(schema);
    Ok(found.fetch_optional(conn).await?.is_some())
}

/// The migrations of one set of service tables.
pub struct Series<'a> {
    pub schema: &'a str,
    /// The table in that schema that lists the applied ones.
    pub record: &'a str,
    pub scripts: &'a [&'a str],
}

impl<'a> Series<'a> {
    pub fn of(db: &'a Database) -> Self {
        Self { schema: db.schema(), record: "pritok_migrations", scripts: MIGRATIONS }
    }

    /// How many have been applied. Refuses a newer format.
    pub async fn version(&self, conn: &mut PgConnection) -> Result<usize> {
        let (record, known) = (quote::relation(self.schema, self.record), self.scripts.len());
        if !catalog::exists(conn, &record).await? {
            return Ok(0);
        }
        let latest = sqlx::query_scalar(AssertSqlSafe(format!("SELECT max(version) FROM {record}")));
        let version: Option<i32> = latest.fetch_one(conn).await?;
        let version = version.and_then(|version| version.try_into().ok()).unwrap_or(0);
        if version > known {
            let message = format!(
                "the warehouse in schema {} has format version {version}, and this Pritok knows up to {known}: upgrade Pritok",
                self.schema
            );
            return Err(Error::new(ErrorKind::DatabaseUnsupported, message));
        }
        Ok(version)
    }

    /// Applies the one that follows the first `done`. The schema must be first in the search path.
    pub async fn apply_next(&self, tx: &mut PgConnection, done: usize) -> Result<()> {
        let (record, version) = (quote::relation(self.schema, self.record), done + 1);
        if done == 0 {
            let columns =
                "version integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT clock_timestamp()";
            run(tx, format!("CREATE TABLE {record} ({columns})")).await?;
        }
        let step = format!("migrating schema {} to format version {version}", self.schema);
        run(tx, self.scripts[done].to_owned()).await.map_err(|error| error.during(step))?;
        run(tx, format!("INSERT INTO {record} (version) VALUES ({version})")).await.map(drop)
    }
}
