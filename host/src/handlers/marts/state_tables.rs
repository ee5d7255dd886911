//! Creating and dropping the tables in which a plan keeps its state.

use std::collections::BTreeSet;

use chrono::{DateTime, Utc};
use sqlx::PgConnection;

use super::catalog;
use super::names::MartTables;
use super::plan::{Branch, Plan, Source, Stage};
use super::sql::rows::RowsTable;
use super::sql::{self, Context, group, join, value_names};
use crate::error::Result;
use crate::postgres::run;
use crate::warehouse::indexes;

pub fn rows_of_stage(context: &Context<'_>, stage: &Stage) -> RowsTable {
    RowsTable { relation: context.state(stage.table), columns: value_names(stage.width) }
}

/// Creates the tables, and stores their types in the plan. With a stamp it fills them, and leaves the rows of the
/// last stage to the caller. Without one they stay empty, which is enough to try the plan's SQL.
pub async fn create(
    conn: &mut PgConnection,
    context: &Context<'_>,
    plan: &mut Plan,
    stamp: Option<DateTime<Utc>>,
) -> Result<()> {
    let lookups = plan
        .inputs()
        .flat_map(|input| input.lookups.iter().map(|columns| (input.source.clone(), columns.clone())));
    let (lookups, last): (BTreeSet<_>, _) = (lookups.collect(), plan.stages.len() - 1);
    for (at, stage) in plan.stages.iter_mut().enumerate() {
        for branch in &mut stage.branches {
            create_branch(conn, context, branch, stamp.is_some()).await?;
        }
        if at == last && stamp.is_some() {
            break;
        }
        let rows = rows_of_stage(context, stage);
        run(conn, rows.create(&sql::stage_shape(context, stage))).await?;
        stage.types = value_types(conn, &rows.relation).await?;
        let Some(stamp) = stamp else { continue };
        run(conn, format!("{}; {}", rows.insert(&sql::stage_rows(context, stage), stamp), rows.index()))
            .await?;
        for (_, columns) in lookups.iter().filter(|(source, _)| *source == Source::Stage(stage.table)) {
            let index = indexes::definition(conn, &rows.relation, columns).await?;
            run(conn, format!("CREATE INDEX ON {} {index}", rows.relation)).await?;
        }
        run(conn, format!("ANALYZE {}", rows.relation)).await?;
    }
    Ok(())
}

async fn create_branch(
    conn: &mut PgConnection,
    context: &Context<'_>,
    Branch { join, groups }: &mut Branch,
    is_filled: bool,
) -> Result<()> {
    let joined = context.state(join.table);
    create_table(conn, &joined, &join::fill(context, join), is_filled, join::indexes(join)).await?;
    join.types = value_types(conn, &joined).await?;
    let mut input = join::output(join, &joined, 1);
    for step in groups.iter() {
        let (table, hash) = (context.state(step.table), group::key_hash(step));
        let index = Vec::from_iter(hash.as_ref().map(|hash| format!("({hash})")));
        create_table(conn, &table, &group::fill(step, join, &input, None), is_filled, index).await?;
        if let Some(hash) = hash {
            // It fails for a type that has no hash function, even with no rows.
            run(conn, format!("SELECT {hash} FROM (SELECT) one LEFT JOIN {table} ON false")).await?;
            if !step.keeps_totals(&join.types) {
                run(conn, format!("CREATE INDEX ON {joined} ({hash}) WHERE counts")).await?;
            }
        }
        input = group::output(step, join, &table, 1);
    }
    Ok(())
}

async fn create_table(
    conn: &mut PgConnection,
    table: &str,
    query: &str,
    is_filled: bool,
    indexes: Vec<String>,
) -> Result<()> {
    if !is_filled {
        return run(conn, format!("CREATE TABLE {table} AS {query} WITH NO DATA")).await.map(drop);
    }
    let indexes: String = indexes.iter().map(|index| format!("CREATE INDEX ON {table} {index};")).collect();
    // A publication of all tables refuses deletes in a table that has no replica identity.
    run(conn, format!("CREATE TABLE {table} AS {query}; ALTER TABLE {table} REPLICA IDENTITY FULL; {indexes} ANALYZE {table}")).await.map(drop)
}

async fn value_types(conn: &mut PgConnection, table: &str) -> Result<Vec<String>> {
    let columns = catalog::columns(conn, table).await?.into_iter();
    Ok(columns.filter(|column| column.name.starts_with('v')).map(|column| column.bare_type).collect())
}

/// The quoted names of those that exist.
pub async fn list(conn: &mut PgConnection, tables: &MartTables) -> Result<Vec<String>> {
    let found = sqlx::query_scalar(
        "SELECT format('%I.%I', nspname, relname) FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
         WHERE nspname = $1 AND relname >= $2::name AND relname < ($2 || 'z')::name AND relkind = 'r' ORDER BY relname",
    );
    Ok(found.bind(&tables.schema).bind(tables.state_prefix()).fetch_all(conn).await?)
}

pub async fn drop_all(conn: &mut PgConnection, tables: &MartTables) -> Result<()> {
    match list(conn, tables).await?.join(", ") {
        names if names.is_empty() => Ok(()),
        names => run(conn, format!("DROP TABLE {names}")).await.map(drop),
    }
}
