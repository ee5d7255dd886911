//! Names for PostgreSQL's advisory locks.

use sha2::{Digest, Sha256};
use sqlx::PgConnection;

use crate::error::Result;
use crate::postgres::Database;

#[derive(Debug, Clone, Copy)]
pub enum Lock<'a> {
    Migrations,
    /// Creating a schema.
    Schema(&'a str),
    /// Giving names to tables.
    Names,
    /// Creating indexes for the tables whose names begin with this text.
    IndexNames(&'a str),
    /// Retrying quarantined entries.
    Quarantine,
    /// Writing to an object's tables, or changing their structure.
    Object(&'a str),
    /// Merging into a mart, by its quoted relation.
    Mart(&'a str),
    /// Reading an exchange node.
    Node(&'a str),
    /// Loading an object in full.
    Load(&'a str),
    /// Shared by the daemons that run the queued loads.
    LoadQueue,
    /// Bringing a table up to date from SQL Server.
    Table(&'a str),
    /// Shared by the daemons that follow a SQL Server source.
    Source(&'a str),
    /// Running a handler.
    Handler(&'a str),
    /// A handler's transaction, which has a connection apart from its runner's.
    HandlerRun(&'a str),
    /// Changing which handler reads and writes what.
    Subscriptions,
    /// Building the indexes that handlers ask for.
    Indexes,
    /// Starting the history of a table.
    History(&'a str),
    /// Keeping the views and the names of references current.
    Views,
    /// Keeping the monthly totals current.
    Totals,
    /// Reading sub-conto.
    ExtDimensions,
    /// Shared by the transactions that replication may cancel.
    HandlerWork,
}

impl Lock<'_> {
    /// Shown in `pritok_leases`, matched in SQL, and hashed into the key: every version must agree on it.
    pub fn label(self) -> String {
        match self {
            Self::Migrations => "migrations".to_owned(),
            Self::Schema(name) => format!("schema {name}"),
            Self::Names => "names".to_owned(),
            Self::IndexNames(beginning) => format!("index names of {beginning}"),
            Self::Quarantine => "the retry of the quarantine".to_owned(),
            Self::Object(name) => format!("object {name}"),
            Self::Mart(relation) => format!("mart {relation}"),
            Self::Node(name) => format!("node {name}"),
            Self::Load(name) => format!("the load of {name}"),
            Self::LoadQueue => "the queue of loads".to_owned(),
            Self::Table(name) => format!("table {name}"),
            Self::Source(name) => format!("source {name}"),
            Self::Handler(name) => format!("handler {name}"),
            Self::HandlerRun(name) => format!("run of {name}"),
            Self::Subscriptions => "subscriptions".to_owned(),
            Self::Indexes => "indexes".to_owned(),
            Self::History(table) => format!("the history of {table}"),
            Self::Views => "the views".to_owned(),
            Self::Totals => "the monthly totals".to_owned(),
            Self::ExtDimensions => "the sub-conto".to_owned(),
            Self::HandlerWork => "handlers".to_owned(),
        }
    }

    /// Advisory locks span the database, so the key holds the schema. Warehouses can share a mart or a schema.
    pub fn key(self, db: &Database) -> i64 {
        let schema = if matches!(self, Self::Mart(_) | Self::Schema(_)) { "" } else { db.schema() };
        let digest = Sha256::digest(format!("pritok\0{schema}\0{}", self.label()));
        digest[..8].iter().fold(0, |key, &byte| key << 8 | i64::from(byte))
    }
}

pub async fn is_held(db: &Database, lock: Lock<'_>) -> Result<bool> {
    let held = sqlx::query_scalar("SELECT EXISTS (SELECT FROM pritok_lock_holders($1))");
    Ok(held.bind(lock.key(db)).fetch_one(db.pool()).await?)
}

/// Takes the locks until the end of the transaction, in the order that every process uses.
pub async fn take(db: &Database, tx: &mut PgConnection, locks: &[Lock<'_>]) -> Result<()> {
    let mut keys: Vec<_> = locks.iter().map(|lock| lock.key(db)).collect();
    keys.sort_unstable();
    let take = sqlx::query("SELECT pg_advisory_xact_lock(key) FROM unnest($1::bigint[]) AS key");
    take.bind(keys).execute(tx).await?;
    Ok(())
}

/// Holds the lock until the connection closes. Any number of sessions can share it.
pub async fn share(db: &Database, conn: &mut PgConnection, lock: Lock<'_>) -> Result<()> {
    sqlx::query("SELECT pg_advisory_lock_shared($1)").bind(lock.key(db)).execute(conn).await?;
    Ok(())
}
