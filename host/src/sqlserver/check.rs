//! Trying the connection and each table's settings, with no change on either side.

use sqlx::PgConnection;

use super::client::Client;
use super::definition::TableRow;
use super::layout::Layout;
use super::shape;
use super::state::Ledger;
use super::tsql::{self, Values};
use crate::config::SqlServerSettings;
use crate::database::Database;
use crate::error::{ErrorKind, Result};
use crate::model::names::NameScope;
use crate::retry;
use crate::warehouse::state::migrations;

#[derive(Debug, Clone)]
pub struct TableCheck {
    pub source_table: String,
    pub target_table: String,
    /// Why the table cannot be copied, with the remedy.
    pub fault: Option<String>,
    pub warnings: Vec<String>,
}

/// One item for each enabled table. An error is about the connection.
pub async fn check(db: &Database, source: &SqlServerSettings) -> Result<Vec<TableCheck>> {
    let mut client = Client::connect(source).await?;
    let (ledger, mut conn) = (Ledger::of(source), db.connect("check").await?);
    let mut rows = if ledger.exists(&mut conn).await? { ledger.rows(&mut conn).await? } else { Vec::new() };
    if rows.is_empty() {
        rows.extend(source.tables.iter().cloned().map(TableRow));
    }
    let mut checks = Vec::new();
    for row in rows.iter().filter(|row| row.is_enabled()) {
        let (warnings, fault) = match one(db, &mut conn, &mut client, row, &rows).await {
            Ok(warnings) => (warnings, None),
            Err(error) if error.kind() == ErrorKind::SqlServerUnreachable => return Err(error),
            Err(error) => (Vec::new(), Some(retry::explain(&error))),
        };
        checks.push(TableCheck {
            source_table: row.source_table().to_owned(),
            target_table: row.target_table(),
            fault,
            warnings,
        });
    }
    Ok(checks)
}

async fn one(
    db: &Database,
    conn: &mut PgConnection,
    client: &mut Client,
    row: &TableRow,
    all: &[TableRow],
) -> Result<Vec<String>> {
    let layout = Layout::read(client, &row.definition(all)?, NameScope::default()).await?;
    shape::inspect(db, conn, &layout).await?;
    client.rows(tsql::scan(&layout, Some(0))).await?;
    let mut warnings = layout.warnings.clone();
    if let Some(journal) = &layout.journal {
        client.rows(journal.entries(&layout, Values::Table, 0, &[])).await?;
        if !layout.key_is_enforced {
            warnings.push(format!(
                "no unique index covers the key of {}, so each run with new entries scans it for duplicates",
                layout.source
            ));
        }
        if journal.identity.is_none() {
            warnings.push(format!(
                "{} has no identity column as its sequence, so an entry that comes later than sqlserver_lookback is missed",
                journal.table
            ));
        }
    }
    if !layout.soft_delete && migrations::is_current(db, conn).await? {
        let handlers = sqlx::query_scalar::<_, String>(
            "SELECT name FROM handlers_1c WHERE $1 = ANY(update_on) ORDER BY name",
        );
        let handlers = handlers.bind(&layout.table.name).fetch_all(conn).await?;
        warnings.extend(
            handlers.iter().map(|name| format!("the handler {name} cannot see deletions: set soft_delete")),
        );
    }
    Ok(warnings)
}
