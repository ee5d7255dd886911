//! `pritok_names`: the table and column that each 1C name was given.

use std::collections::HashMap;

use sqlx::{Connection, PgConnection};

use crate::coordination::locks::{self, Lock};
use crate::database::Database;
use crate::error::Result;
use crate::model::names::NameScope;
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
    sqlx::query("INSERT INTO pritok_names (scope, origin, name) SELECT * FROM unnest($1::text[], $2::text[], $3::text[])")
        .bind(scopes)
        .bind(origins)
        .bind(names)
        .execute(&mut *tx)
        .await?;
    Ok(tx.commit().await?)
}

/// Sets the stored names, and for the rest those that they would be given now, which it returns.
pub async fn look_up(conn: &mut PgConnection, objects: &mut [Object]) -> Result<Vec<Given>> {
    let tables = objects.iter().flat_map(|object| &object.tables);
    let wanted: Vec<_> = tables.map(|table| table.origin.as_str()).chain([TABLES]).collect();
    let stored: Vec<Given> =
        sqlx::query_as("SELECT scope, origin, name FROM pritok_names WHERE scope = ANY($1)")
            .bind(wanted)
            .fetch_all(conn)
            .await?;
    let mut scopes: HashMap<String, NameScope> = HashMap::new();
    for (scope, origin, name) in stored {
        scopes.entry(scope).or_default().remember(origin, name);
    }

    let mut new = Vec::new();
    let mut name = |scope: &mut NameScope, scope_name: &str, origin: &str| {
        let is_new = scope.get(origin).is_none();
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
    let stored: Vec<(String, String)> =
        sqlx::query_as("SELECT origin, name FROM pritok_names WHERE scope = $1")
            .bind(TABLES)
            .fetch_all(conn)
            .await?;
    let mut scope = NameScope::default();
    stored.into_iter().for_each(|(origin, name)| scope.remember(origin, name));
    Ok(scope)
}

/// Whether the table once had a field that it has no more.
pub async fn has_retired_columns(conn: &mut PgConnection, table: &Table) -> Result<bool> {
    let current: Vec<_> = table.columns.iter().map(|column| column.origin.as_str()).collect();
    let retired =
        sqlx::query_scalar("SELECT EXISTS (SELECT FROM pritok_names WHERE scope = $1 AND origin <> ALL($2))");
    Ok(retired.bind(&table.origin).bind(current).fetch_one(conn).await?)
}
