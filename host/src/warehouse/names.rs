//! `pritok_names`: the table and column that each name of a source was given.

use std::collections::HashMap;

use sqlx::{AssertSqlSafe, Connection, PgConnection};

use crate::error::Result;
use crate::model::quote::relation;
use crate::model::{NameScope, Object, Table};
use crate::postgres::{Database, Lock, locks};

/// The scope of the names of tables. The scope of a column is its table.
const TABLES: &str = "";

/// Scope, origin and name.
type StoredName = (String, String, String);

/// Sets the stored names of the tables and columns. Chooses and stores the names of new ones.
pub async fn assign(db: &Database, conn: &mut PgConnection, objects: &mut [Object]) -> Result<()> {
    if look_up(conn, objects).await?.is_empty() {
        return Ok(());
    }
    let mut tx = conn.begin().await?;
    locks::take(db, &mut tx, &[Lock::Names]).await?;
    let new = look_up(&mut tx, objects).await?;
    let (scopes, origins, names): (Vec<_>, Vec<_>, Vec<_>) = new.into_iter().collect();
    let insert = sqlx::query(
        "INSERT INTO pritok_names (scope, origin, name) SELECT * FROM unnest($1::text[], $2::text[], $3::text[])",
    );
    insert.bind(scopes).bind(origins).bind(names).execute(&mut *tx).await?;
    Ok(tx.commit().await?)
}

/// The same, but stores nothing. Returns the new names.
pub async fn look_up(conn: &mut PgConnection, objects: &mut [Object]) -> Result<Vec<StoredName>> {
    let origins: Vec<_> =
        objects.iter().flat_map(|object| &object.tables).map(|table| table.origin.as_str()).collect();
    let stored = sqlx::query_as(
        "SELECT scope, origin, name FROM pritok_names WHERE scope = ANY($1)
         UNION ALL SELECT scope, origin, name FROM pritok_names WHERE scope = $2 AND origin = ANY($1)",
    );
    let mut stored: Vec<StoredName> =
        stored.bind(origins).bind(TABLES).persistent(false).fetch_all(&mut *conn).await?;
    // Of the thousands of other tables, only one that has a wanted name matters.
    loop {
        let new = name_all(&stored, objects);
        let wanted: Vec<_> =
            new.iter().filter(|(scope, ..)| scope == TABLES).map(|(.., name)| name).collect();
        if wanted.is_empty() {
            return Ok(new);
        }
        let taken = sqlx::query_as(
            "SELECT scope, origin, name FROM pritok_names WHERE scope = $1 AND name = ANY($2)",
        );
        let taken: Vec<StoredName> =
            taken.bind(TABLES).bind(wanted).persistent(false).fetch_all(&mut *conn).await?;
        if taken.is_empty() {
            return Ok(new);
        }
        stored.extend(taken);
    }
}

fn name_all(stored: &[StoredName], objects: &mut [Object]) -> Vec<StoredName> {
    let mut scopes: HashMap<String, NameScope> = HashMap::new();
    for (scope, origin, name) in stored.iter().cloned() {
        scopes.entry(scope).or_default().remember(origin, name);
    }
    let mut new = Vec::new();
    let mut name = |scope: &mut NameScope, scope_name: &str, origin: &str| {
        let is_new = scope.get(origin).is_none();
        let name = scope.name(origin);
        if is_new {
            new.push((scope_name.to_owned(), origin.to_owned(), name.clone()));
        }
        name
    };
    for table in objects.iter_mut().flat_map(|object| &mut object.tables) {
        table.name = name(scopes.entry(TABLES.to_owned()).or_default(), TABLES, &table.origin);
        let columns = scopes.entry(table.origin.clone()).or_default();
        for column in &mut table.columns {
            column.name = name(columns, &table.origin, &column.origin);
        }
    }
    new
}

/// Each table from 1C with its columns, all as the 1C name and the stored one.
pub async fn of_all_tables(
    conn: &mut PgConnection,
) -> Result<Vec<(String, String, Vec<String>, Vec<String>)>> {
    let all = sqlx::query_as(
        "SELECT t.origin, t.name, array_agg(c.origin), array_agg(c.name)
         FROM pritok_names t JOIN pritok_names c ON c.scope = t.origin WHERE t.scope = $1 GROUP BY 1, 2 ORDER BY 1",
    );
    Ok(all.bind(TABLES).fetch_all(conn).await?)
}

pub async fn of_tables(conn: &mut PgConnection) -> Result<NameScope> {
    of_scope(conn, TABLES).await
}

/// The 1C names that begin with this text, each with the name of its table.
pub async fn of_tables_starting(conn: &mut PgConnection, beginning: &str) -> Result<Vec<(String, String)>> {
    let found = sqlx::query_as(
        "SELECT origin, name FROM pritok_names WHERE scope = $1 AND starts_with(origin, $2) ORDER BY 1",
    );
    Ok(found.bind(TABLES).bind(beginning).fetch_all(conn).await?)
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

/// The scope of the columns of a table from 1C is its 1C name.
pub async fn of_scope(conn: &mut PgConnection, scope: &str) -> Result<NameScope> {
    let stored = sqlx::query_as("SELECT origin, name FROM pritok_names WHERE scope = $1");
    let mut names = NameScope::default();
    for (origin, name) in stored.bind(scope).fetch_all(conn).await? {
        names.remember(origin, name);
    }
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
    let names = relation(schema, "pritok_names");
    let named = format!("SELECT FROM {names} WHERE (scope, name) = ($1, $2) OR scope = $3");
    let named = sqlx::query(AssertSqlSafe(named)).bind(TABLES).bind(table).bind(target_scope(table));
    Ok(named.fetch_optional(conn).await?.is_some())
}
