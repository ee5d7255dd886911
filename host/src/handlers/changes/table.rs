//! The structure of a table that a handler reads.

use serde::Deserialize;
use sqlx::PgConnection;
use sqlx::types::Json;

use crate::error::Result;
use crate::handlers::marts::{DIGEST, MartTables};
use crate::handlers::sql::{SessionError, SessionResult};
use crate::handlers::{Call, Schemas};
use crate::postgres::{Database, with_timeout};

#[derive(Debug, Default, Deserialize)]
pub struct TableInfo {
    /// Quoted. For a mart in an SQL file, it is the table behind the view.
    pub relation: String,
    /// Its OID.
    pub id: i64,
    pub is_from_1c: bool,
    /// For a mart in an SQL file: the columns of its view, which are the first of the table.
    pub view_columns: Vec<String>,
    pub source_name: Option<String>,
    pub key: Vec<String>,
    pub columns: Vec<TableColumn>,
}

#[derive(Debug, Default, Deserialize)]
pub struct TableColumn {
    pub name: String,
    pub type_name: String,
    /// As in `pg_attribute`.
    pub type_modifier: i32,
    pub source_name: Option<String>,
    pub is_nullable: bool,
}

/// Through the daemon's login, which may read the names. `declared` is written as in `on`.
pub async fn describe(db: &Database, call: &Call, declared: &str) -> SessionResult<TableInfo> {
    let name = call.schemas.source(declared);
    if !call.objects.contains(&name) {
        return Err(SessionError::refused(format!("{name} is not in the description's `on`: add it there")));
    }
    let found =
        with_timeout(async { read(&mut *db.pool().acquire().await?, &call.schemas, &name).await }).await?;
    found.ok_or_else(|| SessionError::refused(format!("{name} does not exist")))
}

/// `name` is as in signals.
pub async fn read(conn: &mut PgConnection, schemas: &Schemas, name: &str) -> Result<Option<TableInfo>> {
    let (schema, table) = schemas.schema_and_table(name);
    let found = sqlx::query_scalar(
        "WITH mart AS (SELECT FROM pritok_marts WHERE concat_ws('.', target_schema, name) = $1),
              source AS (SELECT origin AS scope, origin FROM pritok_names WHERE (scope, name) = ('', $1)
                         UNION ALL SELECT 'sqlserver:' || name, source FROM pritok_targets WHERE name = $1 LIMIT 1)
         SELECT json_build_object(
             'relation', format('%I.%I', nspname, relname),
             'id', c.oid::bigint,
             'is_from_1c', EXISTS (SELECT FROM pritok_names WHERE (scope, name) = ('', $1)),
             'view_columns', ARRAY(
                 SELECT attname FROM mart, pg_class v JOIN pg_attribute ON attrelid = v.oid
                 WHERE (v.relnamespace, v.relname) = (n.oid, $3::name) AND attnum > 0 ORDER BY attnum),
             'source_name', (SELECT origin FROM source),
             'key', ARRAY(
                 SELECT attname
                 FROM (SELECT indkey, indnkeyatts FROM pg_index
                       WHERE indrelid = c.oid AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL
                       ORDER BY indisprimary DESC, indexrelid LIMIT 1) chosen,
                      unnest(indkey) WITH ORDINALITY AS keys (number, place), pg_attribute
                 WHERE (attrelid, attnum) = (c.oid, number) AND place <= indnkeyatts ORDER BY place),
             'columns', ARRAY(
                 SELECT json_build_object('name', attname, 'type_name', format_type(atttypid, NULL), 'type_modifier', atttypmod,
                                          'source_name', origin, 'is_nullable', NOT attnotnull)
                 FROM pg_attribute LEFT JOIN pritok_names ON name = attname
                      AND scope = coalesce((SELECT scope FROM source), 'sqlserver:' || $1)
                 WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attname <> $5 ORDER BY attnum))
         FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
         WHERE nspname = $2::name AND relname = CASE WHEN EXISTS (TABLE mart) THEN $4 ELSE $3 END::name",
    );
    let found = found.bind(name).bind(schema).bind(table).bind(MartTables::new(schema, table).rows_name());
    let found: Option<Json<TableInfo>> = found.bind(DIGEST).fetch_optional(conn).await?;
    Ok(found.map(|Json(info)| info))
}
