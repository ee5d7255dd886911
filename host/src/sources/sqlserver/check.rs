//! Checks the connection and each table's settings, for `doctor`. Changes nothing on either side.

use sqlx::PgConnection;

use super::client::TdsClient;
use super::definition::TableRow;
use super::layout::{CopyLayout, Journal};
use super::name::bracketed;
use super::state::StateTables;
use super::target::TargetTable;
use super::tsql::{self, ValuesFrom};
use super::{exclusions, mapping};
use crate::config::SqlServerSettings;
use crate::error::{ErrorKind, Result};
use crate::model::NameScope;
use crate::model::quote::{ident, literal, relation};
use crate::postgres::Database;
use crate::warehouse::{migrations, names};

#[derive(Debug, Clone)]
pub struct TableCheck {
    pub source_table: String,
    pub target_table: String,
    /// Why the table cannot be copied, and how to fix that.
    pub error: Option<String>,
    pub warnings: Vec<Warning>,
}

#[derive(Debug, Clone)]
pub struct Warning {
    pub text: String,
    /// The statement that fixes it, with where to run it.
    pub fix: Option<String>,
}

impl From<String> for Warning {
    fn from(text: String) -> Self {
        Self { text, fix: None }
    }
}

/// One item for each enabled table. An error is about the connection.
pub async fn check(db: &Database, source: &SqlServerSettings) -> Result<Vec<TableCheck>> {
    let mut client = TdsClient::connect(source).await?;
    let (tables, mut conn) = (StateTables::of(source), db.connect("check").await?);
    let mut rows = if tables.exists(&mut conn).await? { tables.rows(&mut conn).await? } else { Vec::new() };
    if rows.is_empty() {
        rows.extend(source.tables.iter().cloned().map(TableRow));
    }
    let mut checks = Vec::new();
    for row in rows.iter().filter(|row| row.is_enabled()) {
        let mut warnings = Vec::from_iter(ignored_exclusions(source, row));
        let error = match check_table(db, &mut conn, &mut client, row, &rows, &mut warnings).await {
            Ok(()) => None,
            Err(error) if error.kind() == ErrorKind::SqlServerUnreachable => return Err(error),
            Err(error) => Some(error.explain()),
        };
        let (source_table, target_table) = (row.source_table().to_owned(), row.target_table());
        checks.push(TableCheck { source_table, target_table, error, warnings });
    }
    Ok(checks)
}

fn ignored_exclusions(source: &SqlServerSettings, row: &TableRow) -> Option<Warning> {
    let ignored = Some(row.ignored_exclusions(&source.tables)).filter(|ignored| !ignored.is_empty())?;
    let text = format!(
        "pritok.toml excludes {}, but migration_tables does not. Pritok reads tables from the file only while migration_tables is empty",
        ignored.join(", ")
    );
    let fix = format!(
        "Run in PostgreSQL: UPDATE {} SET exclude_columns_json = coalesce(nullif(exclude_columns_json, 'null'), '[]') || {} \
         WHERE source_table = {};",
        relation(&source.state_schema, "migration_tables"),
        literal(&serde_json::json!(ignored).to_string()),
        literal(row.source_table())
    );
    Some(Warning { text, fix: Some(fix) })
}

async fn check_table(
    db: &Database,
    conn: &mut PgConnection,
    client: &mut TdsClient,
    row: &TableRow,
    all: &[TableRow],
    warnings: &mut Vec<Warning>,
) -> Result<()> {
    let definition = row.definition(all)?;
    // For a new target, the service tables may be missing too.
    let is_known = names::is_replicated(conn, db.schema(), &definition.target).await?;
    let mut names =
        if is_known { names::of_target(conn, &definition.target).await? } else { NameScope::default() };
    let layout = mapping::read_layout(client, &definition, &mut names).await?;
    warnings.extend(layout.warnings.iter().cloned().map(Warning::from));
    let left_over = exclusions::columns_with_data(db, conn, &layout, &definition.excluded, &names).await?;
    for (table, columns) in left_over {
        let drops: Vec<_> = columns.iter().map(|name| format!("DROP COLUMN {}", ident(name))).collect();
        warnings.push(Warning {
            text: format!("{table} still holds data of excluded columns: {}", columns.join(", ")),
            fix: Some(format!("Run in PostgreSQL: ALTER TABLE {table} {};", drops.join(", "))),
        });
    }
    layout.check_masks()?;
    TargetTable::inspect(db, conn, &layout).await?;
    client.rows(tsql::scan(&layout, Some(0))).await?;
    if let Some(journal) = &layout.journal {
        client.rows(journal.entries(&layout, ValuesFrom::Table, 0, &[])).await?;
        journal_warnings(&layout, journal, warnings);
    }
    if !layout.soft_delete && migrations::is_current(db, conn).await? {
        let handlers = sqlx::query_scalar::<_, String>(
            "SELECT name FROM handlers_1c WHERE $1 = ANY(update_on) AND output_tables IS NULL ORDER BY name",
        );
        for name in handlers.bind(&layout.table.name).fetch_all(conn).await? {
            warnings.push(format!("the handler {name} cannot see deletions: set soft_delete").into());
        }
    }
    Ok(())
}

fn journal_warnings(layout: &CopyLayout, journal: &Journal, warnings: &mut Vec<Warning>) {
    let (source, table) = (&layout.source, &journal.table);
    if !layout.key_is_enforced {
        let text =
            format!("no unique index covers the key of {source}, so each batch scans it for duplicates");
        warnings.push(text.into());
    }
    if layout.has_variant_key() {
        let text = format!("the key of {source} has a sql_variant, so each run with new entries reloads it");
        warnings.push(text.into());
    }
    if journal.identity.is_none() {
        let risk = "an entry that is committed later than sqlserver_lookback allows will be missed";
        warnings.push(format!("the sequence of {table} is not an identity column, so {risk}").into());
    }
    if !journal.is_indexed {
        let column = journal.ordered_by();
        let index = format!("CREATE INDEX IX_Pritok ON {} ({})", table.quoted(), bracketed(column));
        let text = format!("{table} has no index on {column}, so each run reads all of it");
        warnings.push(Warning { text, fix: Some(format!("Run in SQL Server: {index};")) });
    }
}
