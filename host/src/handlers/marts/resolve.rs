//! Asking PostgreSQL what a mart's query means, and choosing how to keep it current. It changes nothing.

use std::collections::BTreeSet;

use chrono::Utc;
use sqlx::postgres::types::Oid;
use sqlx::postgres::{PgDatabaseError, PgErrorPosition};
use sqlx::{AssertSqlSafe, PgConnection};

use super::catalog::{self, Dependencies, Relation, RelationKind, ResultColumn};
use super::names::{MartTables, ROW_ID, stored_columns};
use super::plan::{self, Known, Plan, Readable, Source};
use super::query::{self, Statement, Unsupported};
use super::resolved::Resolved;
use super::sql::{self, Changes, Context};
use super::state_tables;
use super::volatility::without_signal;
use super::watched::Watched;
use crate::error::{Error, ErrorKind, Result};
use crate::handlers::{Schemas, failure};
use crate::model::quote::{ident, literal};
use crate::model::{IS_DELETED, sha256};
use crate::postgres::run;
use crate::warehouse::marked::MARKED_ROWS;

const VIEW: &str = "pg_temp.pritok_query";

/// The position in the statement that an error of [`resolve`] points to.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct QueryError {
    pub position: Option<usize>,
    #[source]
    pub cause: Error,
}

/// Bare names are those of the warehouse, and never those of another warehouse in `public`.
pub fn search_path(schemas: &Schemas) -> String {
    let path = format!("{}, {}", ident(&schemas.warehouse), ident(&schemas.target));
    format!("SELECT set_config('search_path', {}, true)", literal(&path))
}

/// Needs an open transaction. An error in the query has the kind `Handler`, and starts with its line and column.
pub async fn resolve(conn: &mut PgConnection, schemas: &Schemas, statement: &Statement) -> Result<Resolved> {
    run(conn, format!("SAVEPOINT resolve; {}", search_path(schemas))).await?;
    let resolved = resolve_in_savepoint(conn, schemas, statement).await;
    let rolled_back = run(conn, "ROLLBACK TO resolve; RELEASE resolve".to_owned()).await;
    resolved.and_then(|resolved| rolled_back.map(|_| resolved))
}

async fn resolve_in_savepoint(
    conn: &mut PgConnection,
    schemas: &Schemas,
    statement: &Statement,
) -> Result<Resolved> {
    create_view(conn, statement).await?;
    let columns = catalog::columns(conn, VIEW).await?;
    let used = Dependencies::of_view(conn, VIEW).await?;
    run(conn, search_path(schemas)).await?;
    if used.has_node(":hasForUpdate true") {
        let place = statement.place_of(&["FOR"]);
        return Err(failure(format!(
            "{place}: a mart must be a read-only SELECT, and this one locks rows. Remove FOR UPDATE or FOR SHARE"
        )));
    }
    let Some((own, relations)) = used.relations.split_first().filter(|_| !columns.is_empty()) else {
        return Err(failure(format!("{}: the query must have at least one column", statement.place(None))));
    };

    let needs_timetable_for = without_signal(&used, statement);
    let planned = match &needs_timetable_for {
        _ if used.has_node(":hasTargetSRFs true") => Err("a function that returns several rows".to_owned()),
        Some(what) => Err(what.clone()),
        None => query::parse(&own.definition).and_then(|query| plan::plan(&query, &known(&used, schemas))),
    };
    let plan = match planned {
        Ok(plan) => try_out(conn, schemas, plan, &columns).await?,
        unsupported => unsupported,
    };

    let names = |is_wanted: &dyn Fn(&Relation) -> bool| {
        let wanted = relations.iter().filter(|relation| is_wanted(relation));
        Vec::from_iter(BTreeSet::from_iter(
            wanted.map(|relation| schemas.signal_name(&relation.schema, &relation.name)),
        ))
    };
    // A plan leaves out the joins that it does not need. A change of `pritok_marked_rows` is signalled for its table.
    let sources = plan.as_ref().ok().map(Plan::outside_sources).filter(|sources| !sources.is_empty());
    let is_read = |relation: &Relation| {
        let name = schemas.signal_name(&relation.schema, &relation.name);
        let is_among = |sources: &BTreeSet<Source>| sources.contains(&Source::Table(name.clone()));
        name != MARKED_ROWS
            && (relation.kind != RelationKind::Replicated || sources.as_ref().is_none_or(is_among))
    };
    // `SELECT *` reads the flag too, but does not test it.
    let names_flag =
        statement.has_word(IS_DELETED) || relations.iter().any(|view| view.definition.contains(IS_DELETED));
    let has_flag = |table: &Relation| {
        table.kind == RelationKind::Replicated && table.columns.iter().any(|name| name == IS_DELETED)
    };
    let own_functions = used.functions.iter().filter(|function| !function.is_builtin);
    let bodies: Vec<_> = own_functions.clone().map(|function| &function.body).collect();
    let views: Vec<_> = relations.iter().map(|relation| &relation.definition).collect();
    // The printed form of a query that depends on the clock can hold the time.
    let text = if needs_timetable_for.is_some() { &statement.text } else { &own.definition };
    Ok(Resolved {
        digest: sha256(format!("{:?}", (text, views, bodies, &columns, &plan))),
        on: names(&|relation| {
            !matches!(relation.kind, RelationKind::View | RelationKind::Foreign) && is_read(relation)
        }),
        tables: names(&|relation| relation.kind != RelationKind::View),
        unfiltered: names(&|table| {
            has_flag(table) && used.is_read_by_user(table) && !(names_flag && used.reads_flag_of(table))
        }),
        watched: Watched {
            relations: relations
                .iter()
                .map(|it| (it.schema.clone(), it.name.clone(), it.version.clone()))
                .collect(),
            functions: own_functions.map(|function| (Oid(function.oid), function.version.clone())).collect(),
        },
        columns,
        plan,
        needs_timetable_for,
    })
}

/// PostgreSQL refuses here all that is not a `SELECT`. The extended protocol takes only one statement.
async fn create_view(conn: &mut PgConnection, statement: &Statement) -> Result<()> {
    let head = format!("CREATE VIEW {VIEW} AS ");
    let create = sqlx::query(AssertSqlSafe(format!("{head}{}", statement.text))).persistent(false);
    let Err(error) = create.execute(conn).await else { return Ok(()) };
    let reply = error.as_database_error().and_then(|reply| reply.try_downcast_ref::<PgDatabaseError>());
    let position = match reply.and_then(PgDatabaseError::position) {
        Some(PgErrorPosition::Original(position)) => position.checked_sub(head.len() + 1),
        _ => None,
    };
    let cause = Error::from(error);
    if !is_refusal(&cause) {
        return Err(cause);
    }
    let is_write = ["INSERT", "UPDATE", "DELETE", "MERGE", "INTO"];
    let message = match cause.sqlstate().as_deref() {
        Some("0A000") if is_write.iter().any(|word| statement.has_word(word)) => {
            format!(
                "{}: a mart must be a read-only SELECT, and this one writes",
                statement.place_of(&is_write)
            )
        }
        Some("42701") => {
            format!("{}: {cause}. Give each column its own name with AS", statement.place(position))
        }
        _ => format!("{}: {cause}", statement.place(position)),
    };
    Err(failure(message).caused_by(QueryError { position, cause }))
}

/// Whether PostgreSQL has refused the SQL itself, so that a retry would not help.
pub fn is_refusal(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::DatabaseRejected | ErrorKind::DatabaseDenied | ErrorKind::RowTooLarge)
}

fn known(used: &Dependencies, schemas: &Schemas) -> Known {
    let relations = used.relations.iter().map(|relation| {
        let Relation { schema, name, columns, key, .. } = relation;
        let signal = schemas.signal_name(schema, name);
        let readable = match relation.kind {
            RelationKind::View => Readable::View(relation.definition.clone()),
            RelationKind::Mart => Readable::Stored {
                source: Source::Mart(signal),
                columns: stored_columns(columns),
                key: vec![ROW_ID.to_owned()],
            },
            _ => {
                Readable::Stored { source: Source::Table(signal), columns: columns.clone(), key: key.clone() }
            }
        };
        ((schema.clone(), name.clone()), (readable, columns.clone()))
    });
    let aggregates = used.functions.iter().filter(|function| function.is_aggregate);
    Known {
        relations: relations.collect(),
        unique_keys: used
            .relations
            .iter()
            .map(|it| ((it.schema.clone(), it.name.clone()), it.unique_keys.clone()))
            .collect(),
        aggregates: aggregates.map(|function| function.name.clone()).collect(),
    }
}

/// Has PostgreSQL check all the SQL of the plan on empty tables. A plan that it refuses is not used.
async fn try_out(
    conn: &mut PgConnection,
    schemas: &Schemas,
    mut plan: Plan,
    columns: &[ResultColumn],
) -> Result<Result<Plan, Unsupported>> {
    let tables = MartTables::new("pg_temp", "trial");
    let is_as_query = |plan: &Plan| {
        plan.stages.last().is_some_and(|stage| stage.types.iter().eq(columns.iter().map(|it| &it.bare_type)))
    };
    match create_and_explain(conn, &Context { schemas, tables: &tables }, &mut plan).await {
        Ok(()) if is_as_query(&plan) => Ok(Ok(plan)),
        Ok(()) => Ok(Err("a column whose type Pritok cannot keep".to_owned())),
        Err(error) if is_refusal(&error) => {
            Ok(Err(format!("an expression that Pritok cannot store ({error})")))
        }
        Err(error) => Err(error),
    }
}

async fn create_and_explain(conn: &mut PgConnection, context: &Context<'_>, plan: &mut Plan) -> Result<()> {
    state_tables::create(conn, context, plan, None).await?;
    let sources = plan.inputs().map(|input| input.source.clone()).collect();
    let changes = Changes { since: Utc::now(), stamp: Utc::now(), sources };
    for stage in &plan.stages {
        let rows = state_tables::rows_of_stage(context, stage);
        for number in 0..stage.branches.len() {
            if let Some(update) = sql::update(context, stage, number, &rows, &changes) {
                run(conn, format!("EXPLAIN {update}")).await?;
            }
        }
    }
    Ok(())
}
