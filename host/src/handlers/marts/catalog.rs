//! What PostgreSQL knows about a query: the tables, views and functions that it uses, directly or through views.

use std::collections::BTreeSet;

use serde::Deserialize;
use sqlx::types::Json;
use sqlx::{AssertSqlSafe, PgConnection};

use super::watched::RELATION_VERSION;
use crate::error::Result;
use crate::model::IS_DELETED;
use crate::postgres::run;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RelationKind {
    View,
    /// A source of this warehouse fills it.
    Replicated,
    Mart,
    /// A plugin of this warehouse writes it.
    OfPlugin,
    Foreign,
}

#[derive(Debug, Deserialize)]
pub struct Relation {
    oid: u32,
    pub schema: String,
    pub name: String,
    pub kind: RelationKind,
    pub columns: Vec<String>,
    pub key: Vec<String>,
    /// The primary key is among them.
    pub unique_keys: Vec<Vec<String>>,
    pub version: String,
    /// Pritok keeps this view, so it leaves out the deleted rows by itself.
    pub is_generated: bool,
    /// The view whose query is read. A view over monthly totals has another one that gives the same rows.
    defined_by: u32,
    /// The parsed query of a view, as `pg_rewrite` stores it.
    tree: Option<String>,
    /// Of a view, as PostgreSQL prints it.
    #[serde(default)]
    pub definition: String,
    /// Of a view: the tables whose `is_deleted_or_empty` it reads.
    flags_read: Vec<u32>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ResultColumn {
    pub name: String,
    /// With its length and collation.
    pub definition: String,
    pub bare_type: String,
}

#[derive(Debug, Deserialize)]
pub struct Function {
    pub oid: u32,
    pub name: String,
    pub is_builtin: bool,
    pub is_immutable: bool,
    pub is_aggregate: bool,
    pub body: String,
    pub version: String,
}

pub struct Dependencies {
    /// The query's own view comes first.
    pub relations: Vec<Relation>,
    pub functions: Vec<Function>,
}

/// The numbers that follow these labels in a parsed query. `pg_depend` would not list what is built in.
fn numbers_after(tree: &str, labels: &[&str]) -> Vec<u32> {
    let pairs = tree.split(' ').zip(tree.split(' ').skip(1));
    let numbers = pairs
        .filter(|(label, _)| labels.contains(label))
        .map(|(_, number)| number.trim_end_matches(['}', ')']));
    numbers.filter_map(|number| number.parse().ok()).filter(|number| *number != 0).collect()
}

impl Dependencies {
    /// It changes settings of the transaction, which the caller rolls back.
    pub async fn of_view(conn: &mut PgConnection, view: &str) -> Result<Self> {
        let first = sqlx::query_scalar("SELECT $1::text::regclass::oid::bigint").bind(view);
        let mut wanted: Vec<i64> = first.fetch_all(&mut *conn).await?;
        let (mut seen, mut relations) = (BTreeSet::from_iter(wanted.clone()), Vec::new());
        while !wanted.is_empty() {
            let found = read_relations(conn, &wanted).await?;
            let trees = found.iter().filter_map(|relation| relation.tree.as_deref());
            wanted = trees
                .flat_map(|tree| numbers_after(tree, &[":relid"]))
                .map(i64::from)
                .filter(|oid| seen.insert(*oid))
                .collect();
            relations.extend(found);
        }
        let trees = relations.iter().filter_map(|relation| relation.tree.as_deref());
        let functions =
            trees.flat_map(|tree| numbers_after(tree, &[":funcid", ":opfuncid", ":aggfnoid", ":winfnoid"]));
        let functions = read_functions(conn, functions.map(i64::from).collect()).await?;

        run(conn, "SET LOCAL search_path = pg_catalog; SET LOCAL quote_all_identifiers = on".to_owned())
            .await?;
        for view in relations.iter_mut().filter(|relation| relation.kind == RelationKind::View) {
            let definition = sqlx::query_scalar("SELECT coalesce(pg_get_viewdef($1::bigint::oid), '')");
            view.definition = definition.bind(i64::from(view.defined_by)).fetch_one(&mut *conn).await?;
        }
        run(conn, "SET LOCAL quote_all_identifiers = off".to_owned()).await?;
        Ok(Self { relations, functions })
    }

    /// Whether the parsed form of the query, or of one of its views, has this text.
    pub fn has_node(&self, text: &str) -> bool {
        self.relations.iter().filter_map(|relation| relation.tree.as_deref()).any(|tree| tree.contains(text))
    }

    /// Whether a view that Pritok does not keep reads the table.
    pub fn is_read_by_user(&self, table: &Relation) -> bool {
        let trees =
            self.relations.iter().filter(|view| !view.is_generated).filter_map(|view| view.tree.as_deref());
        trees.flat_map(|tree| numbers_after(tree, &[":relid"])).any(|oid| oid == table.oid)
    }

    pub fn reads_flag_of(&self, table: &Relation) -> bool {
        self.relations.iter().any(|view| view.flags_read.contains(&table.oid))
    }
}

async fn read_relations(conn: &mut PgConnection, oids: &[i64]) -> Result<Vec<Relation>> {
    let query = format!(
        "SELECT to_json(found) FROM (
             SELECT c.oid::bigint, nspname AS schema, relname AS name, kind, {RELATION_VERSION} AS version,
                    ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
                          ORDER BY attnum) AS columns,
                    ARRAY(SELECT attname FROM pg_constraint, unnest(conkey) WITH ORDINALITY AS keys (number, place), pg_attribute
                          WHERE (conrelid, contype, attrelid, attnum) = (c.oid, 'p', c.oid, number) ORDER BY place) AS key,
                    (SELECT coalesce(json_agg(ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND attnum = ANY(conkey))), '[]')
                     FROM pg_constraint WHERE conrelid = c.oid AND contype IN ('p', 'u') AND NOT condeferrable) AS unique_keys,
                    r.ev_action::text AS tree, generated.name IS NOT NULL AS is_generated, coalesce(ev_class, c.oid)::bigint AS defined_by,
                    ARRAY(SELECT attrelid::bigint FROM pg_depend JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid)
                          WHERE (classid, objid) = ('pg_rewrite'::regclass, r.oid) AND attname = '{IS_DELETED}') AS flags_read
             FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                  CROSS JOIN LATERAL (SELECT CASE
                      WHEN relkind = 'v' AND (nspname, relname) IN (
                               SELECT coalesce(target_schema, current_schema()), name FROM pritok_marts) THEN 'mart'
                      WHEN relkind = 'v' THEN 'view'
                      WHEN nspname = current_schema() AND relkind IN ('r', 'p')
                           AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attname = 'merged_on')
                           AND (relname IN ('pritok_marked_rows', 'pritok_reference_names')
                                OR EXISTS (SELECT FROM pritok_names WHERE (scope, name) = ('', relname) OR scope = 'sqlserver:' || relname))
                          THEN 'replicated'
                      WHEN EXISTS (SELECT FROM handlers_1c WHERE concat_ws('.', nullif(nspname, current_schema()), relname) = ANY(writes_to))
                          THEN 'of_plugin'
                      ELSE 'foreign' END AS kind) kinds
                  LEFT JOIN pritok_views generated ON (schema_name, generated.name, arguments, object_id) = (nspname, relname, '', c.oid)
                  LEFT JOIN pg_rewrite r ON kind = 'view' AND rulename = '_RETURN' AND ev_class = coalesce((
                      SELECT same.oid FROM pg_class same WHERE same.oid = to_regclass(quote_ident(same_as))
                        AND ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = same.oid ORDER BY attnum)
                            = ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = c.oid ORDER BY attnum)), c.oid)
             WHERE c.oid = ANY($1::bigint[]::oid[]) ORDER BY nspname, relname) found"
    );
    let found: Vec<Json<Relation>> =
        sqlx::query_scalar(AssertSqlSafe(query)).bind(oids).fetch_all(conn).await?;
    Ok(found.into_iter().map(|Json(relation)| relation).collect())
}

/// With the user's functions that their bodies name. PostgreSQL does not record those calls.
async fn read_functions(conn: &mut PgConnection, oids: Vec<i64>) -> Result<Vec<Function>> {
    let found = sqlx::query_scalar(
        "WITH RECURSIVE used (oid) AS (
             SELECT unnest($1::bigint[]::oid[])
             UNION
             SELECT called.oid
             FROM used JOIN pg_proc p ON p.oid = used.oid AND p.pronamespace <> 'pg_catalog'::regnamespace,
                  LATERAL (SELECT translate(lower(concat(p.prosrc, pg_get_function_sqlbody(p.oid))), '\" ', '') OFFSET 0) b (body),
                  pg_proc called
             WHERE called.pronamespace <> 'pg_catalog'::regnamespace AND strpos(body, lower(called.proname) || '(') > 0)
         SELECT to_json(found) FROM (
             SELECT oid::bigint, proname AS name, is_builtin, provolatile = 'i' AS is_immutable,
                    prokind = 'a' AS is_aggregate, xmin::text AS version,
                    CASE WHEN is_builtin OR prokind = 'a' THEN '' ELSE pg_get_functiondef(oid) END AS body
             FROM pg_proc, LATERAL (SELECT pronamespace = 'pg_catalog'::regnamespace) own (is_builtin)
             WHERE oid = ANY(ARRAY(TABLE used)) ORDER BY 1) found",
    );
    let found: Vec<Json<Function>> = found.bind(oids).fetch_all(conn).await?;
    Ok(found.into_iter().map(|Json(function)| function).collect())
}

pub async fn columns(conn: &mut PgConnection, relation: &str) -> Result<Vec<ResultColumn>> {
    let columns = sqlx::query_as(
        "SELECT attname::text, format_type(atttypid, atttypmod) || coalesce(' COLLATE ' || nullif(attcollation, 0)::regcollation, ''),
                format_type(CASE typtype WHEN 'd' THEN typbasetype ELSE atttypid END, -1)
         FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
         WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped ORDER BY attnum",
    );
    let columns: Vec<(String, String, String)> = columns.bind(relation).fetch_all(conn).await?;
    Ok(columns
        .into_iter()
        .map(|(name, definition, bare_type)| ResultColumn { name, definition, bare_type })
        .collect())
}
