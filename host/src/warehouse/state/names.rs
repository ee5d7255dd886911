//! `pritok_names`: the table and column that each name of a source was given.

use std::collections::{HashMap, HashSet};

use sqlx::{AssertSqlSafe, Connection, PgConnection};

use crate::coordination::locks::{self, Lock};
use crate::database::Database;
use crate::error::Result;
use crate::model::names::NameScope;
use crate::model::quote::relation;
use crate::model::table::{Object, Table};

const TABLES: &str = "";

/// Scope, origin and name.
type Given = (String, String, String);

/// Sets the stored names, giving and storing those that are new.
pub async fn give(db: &Database, conn: &mut PgConnection, objects: &mut [Object]) -> Result<()> {
    if look_up(conn, objects).await?.is_empty() {
        return Ok(());
    }
    let mut tx = conn.begin().await?;
    locks::take(db, &mut tx, &[Lock::Names]).await?;
    let new = look_up(&mut tx, objects).await?;
    let (scopes, origins, names): (Vec<_>, Vec<_>, Vec<_>) = new.into_iter().collect();
    sqlx::query(
        "INSERT INTO pritok_names (scope, origin, name) SELECT * FROM unnest($1::text[], $2::text[], $3::text[])
         ON CONFLICT (scope, origin) DO UPDATE SET is_replaced = false",
    )
        .bind(scopes)
        .bind(origins)
        .bind(names)
        .execute(&mut *tx)
        .await?;
    Ok(tx.commit().await?)
}

/// Sets the stored names, and for the rest those that they would be given now, which it returns
/// along with the replaced ones that have come back.
pub async fn look_up(conn: &mut PgConnection, objects: &mut [Object]) -> Result<Vec<Given>> {
    let tables = objects.iter().flat_map(|object| &object.tables);
    let wanted: Vec<_> = tables.map(|table| table.origin.as_str()).chain([TABLES]).collect();
    let stored: Vec<(String, String, String, bool)> =
        sqlx::query_as("SELECT scope, origin, name, is_replaced FROM pritok_names WHERE scope = ANY($1)")
            .bind(wanted)
            .fetch_all(conn)
            .await?;
    let mut scopes: HashMap<String, NameScope> = HashMap::new();
    let mut replaced = HashSet::new();
    for (scope, origin, name, is_replaced) in stored {
        replaced.extend(is_replaced.then(|| (scope.clone(), origin.clone())));
        scopes.entry(scope).or_default().remember(origin, name);
    }

    let mut new = Vec::new();
    let mut name = |scope: &mut NameScope, scope_name: &str, origin: &str| {
        let is_back = !replaced.is_empty() && replaced.remove(&(scope_name.to_owned(), origin.to_owned()));
        let is_new = is_back || scope.get(origin).is_none();
        let name = scope.name(origin);
        new.extend(is_new.then(|| (scope_name.to_owned(), origin.to_owned(), name.clone())));
        name
    };
    for table in objects.iter_mut().flat_map(|object| &mut object.tables) {
        table.name = name(scopes.entry(TABLES.to_owned()).or_default(), TABLES, &table.origin);
        let columns = scopes.entry(table.origin.clone()).or_default();
        for column in &mut table.columns {
            column.name = name(columns, &table.origin, &column.origin);
        }
    }
    Ok(new)
}

/// The names that tables have been given.
pub async fn of_tables(conn: &mut PgConnection) -> Result<NameScope> {
    of_scope(conn, TABLES).await
}

/// The names that the columns of a table from SQL Server have been given.
pub async fn of_target(conn: &mut PgConnection, target: &str) -> Result<NameScope> {
    of_scope(conn, &target_scope(target)).await
}

/// Stores those that are new. The caller owns the table.
pub async fn keep_of_target(conn: &mut PgConnection, table: &Table) -> Result<()> {
    let (origins, names): (Vec<_>, Vec<_>) =
        table.columns.iter().map(|column| (&column.origin, &column.name)).unzip();
    let keep = sqlx::query(
        "INSERT INTO pritok_names (scope, origin, name) SELECT $1, * FROM unnest($2::text[], $3::text[])
         ON CONFLICT (scope, origin) DO NOTHING",
    );
    keep.bind(target_scope(&table.name)).bind(origins).bind(names).execute(conn).await?;
    Ok(())
}

fn target_scope(target: &str) -> String {
    format!("sqlserver:{target}")
}

async fn of_scope(conn: &mut PgConnection, scope: &str) -> Result<NameScope> {
    let stored = sqlx::query_as("SELECT origin, name FROM pritok_names WHERE scope = $1");
    let (stored, mut names): (Vec<(String, String)>, _) =
        (stored.bind(scope).fetch_all(conn).await?, NameScope::default());
    stored.into_iter().for_each(|(origin, name)| names.remember(origin, name));
    Ok(names)
}

/// Whether a source fills the table. The schema may be another warehouse's, or none at all.
pub async fn is_replicated(conn: &mut PgConnection, schema: &str, table: &str) -> Result<bool> {
    let readable = sqlx::query(
        "SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
         WHERE (nspname, relname) = ($1, 'pritok_names')
           AND has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')",
    );
    if readable.bind(schema).fetch_optional(&mut *conn).await?.is_none() {
        return Ok(false);
    }
    let named = format!(
        "SELECT FROM {} WHERE (scope, name) = ($1, $2) OR scope = $3",
        relation(schema, "pritok_names")
    );
    let named = sqlx::query(AssertSqlSafe(named)).bind(TABLES).bind(table).bind(target_scope(table));
    Ok(named.fetch_optional(conn).await?.is_some())
}

/// Whether the table has lost a field since this was last asked.
pub async fn take_retired_columns(tx: &mut PgConnection, table: &Table) -> Result<bool> {
    let current: Vec<_> = table.columns.iter().map(|column| column.origin.as_str()).collect();
    let retired = sqlx::query(
        "UPDATE pritok_names SET is_replaced = true WHERE scope = $1 AND origin <> ALL($2) AND NOT is_replaced",
    );
    Ok(retired.bind(&table.origin).bind(current).execute(tx).await?.rows_affected() > 0)
}
