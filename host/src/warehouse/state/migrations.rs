//! Numbered migrations of the service tables. A released one is never edited: add the next.

use serde::Serialize;
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection, Postgres, Transaction};

use crate::coordination::locks::{self, Lock};
use crate::database::{Database, run};
use crate::error::{Error, ErrorKind, Result};
use crate::model::quote;
use crate::warehouse::takeover::Inheritance;

/// A warehouse of format version N has had the first N of these.
const MIGRATIONS: &[&str] = &[concat!(
    include_str!("migrations/0001_service_tables.sql"),
    include_str!("migrations/0001_handlers.sql"),
    include_str!("migrations/0001_operations.sql")
)];

/// What stands between a schema and this program's format.
#[derive(Serialize)]
pub struct Pending {
    pub schema: String,
    /// 0 where Pritok has never run.
    pub version: usize,
    /// For people. Empty when the schema is up to date.
    pub steps: Vec<String>,
    #[serde(skip)]
    missing_schemas: Vec<String>,
    #[serde(skip)]
    inheritance: Option<Inheritance>,
}

impl Pending {
    /// Changes nothing. Refuses a warehouse of a newer format.
    pub async fn find(db: &Database, conn: &mut PgConnection) -> Result<Self> {
        let mut missing_schemas = Vec::new();
        for schema in [Some(db.schema()), db.settings().temp_schema.as_deref()].into_iter().flatten() {
            if !has_schema(conn, schema).await? && !missing_schemas.iter().any(|other| other == schema) {
                missing_schemas.push(schema.to_owned());
            }
        }
        let version = Series::of(db).version(conn).await?;
        let inheritance = if version == 0 { Inheritance::survey(db, conn).await? } else { None };
        let mut steps: Vec<_> =
            missing_schemas.iter().map(|schema| format!("Create the schema {schema}")).collect();
        steps.extend(inheritance.iter().flat_map(Inheritance::steps));
        steps.extend((version..MIGRATIONS.len()).map(|done| match done {
            0 => "Create Pritok's service tables and columns (format version 1)".to_owned(),
            _ => format!("Migrate the service tables to format version {}", done + 1),
        }));
        Ok(Self { schema: db.schema().to_owned(), version, steps, missing_schemas, inheritance })
    }

    /// The tool whose schema is still to be taken over.
    pub fn earlier_tool(&self) -> Option<&'static str> {
        self.inheritance.as_ref().map(Inheritance::tool)
    }

    async fn apply(&self, db: &Database, tx: &mut PgConnection) -> Result<()> {
        for schema in &self.missing_schemas {
            ensure_schema(tx, schema).await?;
        }
        let taking_over = |error: Error| error.during(format!("taking over schema {}", db.schema()));
        if let Some(inheritance) = &self.inheritance {
            inheritance.convert(db, tx).await.map_err(taking_over)?;
        }
        for done in self.version..MIGRATIONS.len() {
            Series::of(db).apply_next(tx, done).await?;
            if let (0, Some(inheritance)) = (done, &self.inheritance) {
                inheritance.record(tx).await.map_err(taking_over)?;
            }
        }
        Ok(())
    }
}

/// Brings the warehouse to this program's format, whole or not at all, and tells what that took.
pub async fn migrate(db: &Database) -> Result<Pending> {
    let mut conn = db.connect("migrations").await?;
    let mut tx = begin(db, &mut conn).await?;
    let pending = Pending::find(db, &mut tx).await?;
    pending.apply(db, &mut tx).await?;
    tx.commit().await?;
    if let Some(inheritance) = &pending.inheritance {
        tracing::info!("took over the schema {}{}", db.schema(), inheritance.summary());
    }
    conn.close().await?;
    Ok(pending)
}

/// Begins the transaction in which service tables are changed.
pub async fn begin<'c>(db: &Database, conn: &'c mut PgConnection) -> Result<Transaction<'c, Postgres>> {
    let mut tx = conn.begin().await?;
    // A process frozen here must not keep every other from starting.
    tx.execute("SET LOCAL idle_in_transaction_session_timeout = '20s'").await?;
    locks::take(db, &mut tx, &[Lock::Migrations]).await?;
    Ok(tx)
}

/// For those who only read: whether the service tables are there, in this program's format.
pub async fn is_current(db: &Database, conn: &mut PgConnection) -> Result<bool> {
    Ok(Series::of(db).version(conn).await? == MIGRATIONS.len())
}

/// Looks before it creates: `IF NOT EXISTS` needs the right to create even when there is nothing to do.
pub async fn ensure_schema(tx: &mut PgConnection, schema: &str) -> Result<()> {
    if !has_schema(tx, schema).await? {
        run(tx, format!("CREATE SCHEMA {}", quote::ident(schema))).await?;
    }
    Ok(())
}

async fn has_schema(conn: &mut PgConnection, schema: &str) -> Result<bool> {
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
    fn of(db: &'a Database) -> Self {
        Self { schema: db.schema(), record: "pritok_migrations", scripts: MIGRATIONS }
    }

    /// How many have been applied. Refuses a newer format.
    pub async fn version(&self, conn: &mut PgConnection) -> Result<usize> {
        let (record, known) = (quote::relation(self.schema, self.record), self.scripts.len());
        let exists = sqlx::query_scalar("SELECT to_regclass($1) IS NOT NULL").bind(&record);
        if !exists.fetch_one(&mut *conn).await? {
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
