//! Creating and altering one table, inside the caller's transaction.

use chrono::Utc;
use sqlx::{Connection, PgConnection};

use super::catalog::{Alteration, StoredTable};
use super::views;
use crate::error::{ErrorKind, Result};
use crate::model::quote::{ident, idents, literal};
use crate::model::{Column, MAX_COLUMNS, MERGED_ON, SERVICE_COLUMNS, Table, as_text, with_suffix};
use crate::postgres::{Database, Lock, locks, run};
use crate::warehouse::damage;

pub async fn create(db: &Database, tx: &mut PgConnection, table: &Table) -> Result<()> {
    lock_derived_names(db, tx, table).await?;
    create_bare(db, tx, table, &SERVICE_COLUMNS).await?;
    index(db, tx, table).await
}

/// PostgreSQL names a table's indexes and its array type by the table's name, which it may cut to about 28 bytes. It
/// avoids only the names that are committed, so tables whose names have the same beginning must be created in turn.
async fn lock_derived_names(db: &Database, tx: &mut PgConnection, table: &Table) -> Result<()> {
    let beginning = &table.name[..table.name.floor_char_boundary(24)];
    locks::take(db, tx, &[Lock::IndexNames(beginning)]).await
}

/// Without its key and indexes, which are built faster over rows that are already there.
pub async fn create_bare(
    db: &Database,
    tx: &mut PgConnection,
    table: &Table,
    service: &[(&str, &str)],
) -> Result<()> {
    let relation = db.relation(&table.name);
    let own = table.columns.iter().map(|column| format!("{} {}", ident(&column.name), column.ty.sql()));
    let columns: Vec<_> = own.chain(service.iter().map(|(name, ty)| format!("{name} {ty}"))).collect();
    let mut statements = vec![
        format!("CREATE TABLE {relation} ({})", columns.join(", ")),
        format!("COMMENT ON TABLE {relation} IS {}", literal(&table.origin)),
        damage::trigger(db, &relation),
    ];
    statements.extend(table.columns.iter().map(|column| comment(&relation, column)));
    run(tx, statements.join(";\n")).await.map(drop)
}

pub async fn index(db: &Database, tx: &mut PgConnection, table: &Table) -> Result<()> {
    lock_derived_names(db, tx, table).await?;
    let relation = db.relation(&table.name);
    let mut statements = Vec::from_iter(primary_key(&relation, table));
    statements.push(format!("CREATE INDEX ON {relation} ({MERGED_ON})"));
    statements.extend(group_index(&relation, table));
    run(tx, statements.join(";\n")).await.map(drop)
}

pub fn primary_key(relation: &str, table: &Table) -> Option<String> {
    let key = idents("", table.key_names());
    (!key.is_empty()).then(|| format!("ALTER TABLE {relation} ADD PRIMARY KEY ({key})"))
}

#[derive(Debug, PartialEq, Eq)]
pub enum Altered {
    /// The stored values are all kept.
    Kept,
    /// Some stored data was set aside or is missing, and only a full load brings it back.
    NeedsLoad,
    /// PostgreSQL has no room for the columns. The transaction must be rolled back.
    TooWide(String),
}

/// The table must be locked.
pub async fn alter(
    db: &Database,
    tx: &mut PgConnection,
    table: &Table,
    existing: &StoredTable,
    change: &Alteration<'_>,
) -> Result<Altered> {
    let relation = db.relation(&table.name);
    let (mut converted, mut set_aside) = (Vec::new(), Vec::new());
    for &(column, from) in &change.retyped {
        if is_lossless(tx, &relation, column, from).await? {
            converted.push((column, from));
        } else {
            set_aside.push((column, from));
        }
    }
    // A row cannot stay without its key.
    let key = table.key_names();
    let rekeyed = change.rekeyed || set_aside.iter().any(|(column, _)| key.contains(&column.name.as_str()));
    let suffix = set_aside_suffix();
    if rekeyed {
        run(tx, set_rows_aside(db, table, existing, &suffix).join(";\n")).await?;
        converted.append(&mut set_aside);
    }

    // Dropped columns count against PostgreSQL's limit too.
    let used = sqlx::query_scalar("SELECT relnatts FROM pg_class WHERE oid = $1::text::regclass");
    let used: i16 = used.bind(&relation).fetch_one(&mut *tx).await?;
    let needed =
        used.unsigned_abs() as usize + change.added.len() + change.added_service.len() + set_aside.len();
    if needed > MAX_COLUMNS {
        return Ok(Altered::TooWide(format!(
            "{} is too wide: with its old columns, {} needs {needed} columns, and PostgreSQL allows {MAX_COLUMNS}; rename the table, and Pritok will create a new one",
            table.origin, table.name
        )));
    }
    let retyped: Vec<_> = change.retyped.iter().map(|(column, _)| column.name.as_str()).collect();
    views::detach_generated(tx, &relation, &retyped).await?;
    let views = views::drop_over(tx, &relation, &retyped).await?;

    let mut statements = Vec::from_iter(convert_columns(&relation, table, &converted));
    statements.extend(rename_columns(&relation, table, &set_aside, &suffix));
    for column in change.added.iter().copied().chain(set_aside.iter().map(|(column, _)| *column)) {
        tracing::info!("adding the column {}.{}", table.name, column.name);
        statements.push(format!("ALTER TABLE {relation} ADD {} {}", ident(&column.name), column.ty.sql()));
        statements.push(comment(&relation, column));
    }
    if rekeyed {
        lock_derived_names(db, tx, table).await?;
        statements.extend(primary_key(&relation, table));
        statements.extend(group_index(&relation, table));
    }
    run(tx, statements.join(";\n")).await?;
    add_service_columns(tx, &relation, &change.added_service).await?;
    for (column, _) in &change.retyped {
        set_versions_aside(tx, &table.name, (&column.name, column.ty.sql()), &suffix).await?;
    }
    views.recreate(tx).await?;

    Ok(if rekeyed || !set_aside.is_empty() { Altered::NeedsLoad } else { Altered::Kept })
}

/// `columns` are names with their definitions.
pub async fn add_service_columns(
    tx: &mut PgConnection,
    relation: &str,
    columns: &[(&str, &str)],
) -> Result<()> {
    for &(name, definition) in columns {
        let mut statements = format!("ALTER TABLE {relation} ADD {name} {definition}");
        if name == MERGED_ON {
            // The rows that are there already need a stamp too, or no window would ever hold them.
            statements += &format!(
                " DEFAULT now(); ALTER TABLE {relation} ALTER {name} DROP DEFAULT; CREATE INDEX ON {relation} ({name})"
            );
        }
        run(tx, statements).await?;
    }
    Ok(())
}

/// One statement for all the columns, since each statement rewrites the table.
fn convert_columns(relation: &str, table: &Table, columns: &[(&Column, &str)]) -> Option<String> {
    let mut conversions = Vec::new();
    for (column, from) in columns {
        let (name, to) = (ident(&column.name), column.ty.sql());
        tracing::info!("converting {}.{} from {from} to {to}", table.name, column.name);
        conversions.push(format!("ALTER {name} TYPE {to} USING {}::{to}", as_text(&name, from)));
    }
    (!conversions.is_empty()).then(|| format!("ALTER TABLE {relation} {}", conversions.join(", ")))
}

fn rename_columns(relation: &str, table: &Table, columns: &[(&Column, &str)], suffix: &str) -> Vec<String> {
    let mut statements = Vec::new();
    for (number, (Column { name, ty, .. }, from)) in columns.iter().enumerate() {
        // Numbered, since two long names can be cut to the same beginning.
        let aside = with_suffix(name, &format!("{suffix}{number}"));
        let (table, to) = (&table.name, ty.sql());
        tracing::warn!("{table}.{name} changes from {from} to {to}: its data is kept in {aside}");
        statements.push(format!("ALTER TABLE {relation} RENAME {} TO {}", ident(name), ident(&aside)));
    }
    statements
}

/// Ends the name of a table or a column that keeps old data.
pub fn set_aside_suffix() -> String {
    Utc::now().format("_old_%Y%m%d%H%M%S%3f").to_string()
}

/// Whether a table or a column with this name holds what `original` had before a change of its key or type.
pub fn is_set_aside(name: &str, original: &str) -> bool {
    name.rsplit_once("_old_").is_some_and(|(_, time)| {
        time.len() >= 17
            && time.bytes().all(|digit| digit.is_ascii_digit())
            && name == with_suffix(original, &format!("_old_{time}"))
    })
}

fn comment(relation: &str, column: &Column) -> String {
    format!("COMMENT ON COLUMN {relation}.{} IS {}", ident(&column.name), literal(&column.origin))
}

fn group_index(relation: &str, table: &Table) -> Option<String> {
    (!table.key_holds_group())
        .then(|| format!("CREATE INDEX ON {relation} ({})", idents("", table.group_names())))
}

/// A conversion is lossless when converting back gives every stored value again.
async fn is_lossless(tx: &mut PgConnection, relation: &str, column: &Column, from: &str) -> Result<bool> {
    let (name, to) = (ident(&column.name), column.ty.sql());
    let stored = as_text(&name, from);
    let converted = as_text(&format!("{stored}::{to}"), to);
    let restored = as_text(&format!("{converted}::{from}"), from);
    let probe = format!("SELECT FROM {relation} WHERE {restored} IS DISTINCT FROM {stored} LIMIT 1");
    let mut attempt = tx.begin().await?;
    let differing = run(&mut attempt, probe).await;
    attempt.rollback().await?;
    match differing {
        Ok(rows) => Ok(rows == 0),
        Err(error) if error.kind() == ErrorKind::DatabaseRejected => Ok(false),
        Err(error) => Err(error),
    }
}

/// The statements that move the rows to a new table. The old table stays, so it keeps its views, grants and indexes.
fn set_rows_aside(db: &Database, table: &Table, existing: &StoredTable, suffix: &str) -> Vec<String> {
    let (relation, aside) = (db.relation(&table.name), with_suffix(&table.name, suffix));
    tracing::warn!("the key of {} changes: its rows are kept in {aside}", table.name);
    let copy = format!("CREATE TABLE {} AS TABLE {relation}", db.relation(&aside));
    [vec![copy, format!("TRUNCATE {relation}")], drop_key(&relation, existing, &[])].concat()
}

/// The statements that take a table's key away. The columns in `kept` stay `NOT NULL`.
pub fn drop_key(relation: &str, existing: &StoredTable, kept: &[&str]) -> Vec<String> {
    let constraint = existing.key_constraint.iter().map(|key| format!("DROP CONSTRAINT {}", ident(key)));
    let freed = existing.key.iter().filter(|column| !kept.contains(&column.as_str()));
    let changes = constraint.chain(freed.map(|column| format!("ALTER {} DROP NOT NULL", ident(column))));
    changes.map(|change| format!("ALTER TABLE {relation} {change}")).collect()
}

/// When a column gets a new type: in the history, moves the values that it cannot show to a key that ends with `suffix`.
async fn set_versions_aside(
    tx: &mut PgConnection,
    table: &str,
    (column, ty): (&str, &str),
    suffix: &str,
) -> Result<()> {
    let rename = sqlx::query(
        "UPDATE pritok_versions SET data = data - $2 || jsonb_build_object($2 || $4, data -> $2)
         WHERE table_name = $1 AND data ->> $2 IN (
             SELECT value FROM (SELECT DISTINCT data ->> $2 FROM pritok_versions WHERE table_name = $1 OFFSET 0) old (value)
             WHERE NOT pritok_value_fits(value, $3))",
    );
    rename.bind(table).bind(column).bind(ty).bind(suffix).execute(tx).await?;
    Ok(())
}
