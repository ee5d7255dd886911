//! A handler in its warehouse, and the tables that it reads and writes there.

use std::sync::Arc;

use sqlx::PgConnection;

use super::{HandlerInstance, Schemas, failure};
use crate::error::Result;
use crate::model::{IS_DELETED, is_service_table, sha256};
use crate::postgres::Database;
use crate::warehouse::indexes::{self, WantedIndex};
use crate::warehouse::names::is_replicated;

/// A handler that is bound to a warehouse. Its tables have their signal names.
#[derive(Clone)]
pub struct BoundHandler {
    pub db: Database,
    pub name: String,
    pub instance: Arc<HandlerInstance>,
    pub schemas: Schemas,
    pub on: Vec<String>,
    pub writes: Vec<String>,
}

impl BoundHandler {
    pub(super) async fn build_indexes(&self) -> Result<()> {
        let asked = &self.instance.description.indexes;
        let tables: Vec<_> = asked.iter().map(|index| self.schemas.source(&index.table)).collect();
        let wanted = tables.iter().zip(asked).map(|(table, index)| {
            let (schema, table) = self.schemas.schema_and_table(table);
            WantedIndex { schema, table, columns: &index.columns }
        });
        indexes::build(&self.db, &self.name, &wanted.collect::<Vec<_>>()).await
    }

    pub fn new(instance: &Arc<HandlerInstance>, db: &Database) -> Self {
        let schemas = Schemas::of(&instance.options, db);
        let on = instance.description.on.iter().map(|table| schemas.source(table)).collect();
        let writes = instance.description.writes.iter().map(|table| schemas.written(table)).collect();
        Self {
            db: db.for_handlers(),
            name: instance.name.clone(),
            instance: instance.clone(),
            schemas,
            on,
            writes,
        }
    }

    pub(super) fn relations(&self, tables: &[String]) -> Vec<String> {
        tables.iter().map(|table| self.schemas.relation(table)).collect()
    }

    /// Changes when the results of earlier runs become invalid, so that a rebuild is needed.
    pub(super) fn revision(&self) -> String {
        // A new table of an output does not concern its other tables.
        let mut on = if self.instance.description.is_output() { Vec::new() } else { self.on.clone() };
        on.sort();
        sha256(
            [on.join("\0").as_str(), &self.schemas.target, &self.instance.description.revision].join("\0\0"),
        )
    }

    /// A handler may not write a replicated table, or subscribe to a table that never signals it.
    pub(super) async fn check_tables(&self, conn: &mut PgConnection) -> Result<()> {
        for name in &self.writes {
            let (schema, table) = self.schemas.schema_and_table(name);
            if is_service_table(table) || is_replicated(conn, schema, table).await? {
                return Err(failure(format!(
                    "{name} in `writes` is Pritok's own table: choose another name or `target_schema`"
                )));
            }
        }
        for name in &self.on {
            let (schema, table) = self.schemas.schema_and_table(name);
            if schema != self.schemas.warehouse && is_replicated(conn, schema, table).await? {
                return Err(failure(format!(
                    "{name} in `on` belongs to another warehouse, so its changes would not start this handler: \
                     set the handler's `schema` to {schema}"
                )));
            }
        }
        Ok(())
    }

    pub async fn missing_among(&self, conn: &mut PgConnection, tables: &[String]) -> Result<Vec<String>> {
        // From the catalog, which unlike to_regclass needs no right on the schema.
        let missing = sqlx::query_scalar(
            "SELECT name FROM unnest($1::text[], $2::text[]) AS tables (name, relation), parse_ident(relation) AS parts
             WHERE NOT EXISTS (SELECT FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
                               WHERE nspname = parts[1]::name AND relname = parts[2]::name)",
        );
        Ok(missing.bind(tables).bind(self.relations(tables)).fetch_all(conn).await?)
    }

    pub(super) async fn has_deleted_flag(&self, conn: &mut PgConnection, table: &str) -> Result<bool> {
        // A mart's view has no flag, but the table behind it has.
        let flag = sqlx::query(
            "SELECT FROM pg_attribute WHERE attrelid = to_regclass($1) AND attname = $2
             UNION ALL SELECT FROM pritok_marts WHERE concat_ws('.', target_schema, name) = $3",
        );
        Ok(flag
            .bind(self.schemas.relation(table))
            .bind(IS_DELETED)
            .bind(table)
            .fetch_optional(conn)
            .await?
            .is_some())
    }
}
