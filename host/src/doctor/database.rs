//! PostgreSQL: the way to it, the login's rights, and each warehouse's format.

use std::time::Duration;

use sqlx::postgres::PgConnectOptions;
use sqlx::{Executor, PgConnection, Row};

use super::{Findings, Report};
use crate::config::Settings;
use crate::database::{Database, dial};
use crate::error::Result;
use crate::model::quote::ident;
use crate::status::Observer;
use crate::warehouse::migrate::Pending;

const DIRECTLY: &str =
    "Point CDC1C_DB_URL at PostgreSQL itself: Pritok's locks and temporary tables live in its sessions.";

pub async fn check(report: &mut Report, settings: &Settings, findings: &mut Findings) {
    match shares_sessions(&settings.database.options).await {
        Ok(false) => {}
        Ok(true) => {
            return report.fail("a transaction-pooling proxy stands in front of the server", DIRECTLY);
        }
        Err(error) if error.to_string().contains("unsupported startup parameter") => {
            return report.fail(format!("a pooling proxy refuses the connection: {error}"), DIRECTLY);
        }
        Err(error) => return report.fail_with(&error, DIRECTLY),
    }
    for (at, warehouse) in settings.warehouses().into_iter().enumerate() {
        let checking = async {
            let db = Database::open(&warehouse).await?;
            let mut conn = db.connect("doctor").await?;
            if at == 0 {
                check_server(report, settings, &mut conn).await?;
            }
            if check_rights(report, settings, &db, &mut conn).await? {
                check_format(report, &db, &mut conn).await?;
                findings.databases.insert(warehouse.schema.clone(), db);
            }
            Ok(())
        };
        if let Err(error) = checking.await {
            report.fail_with(&error, "Do as the message says, or choose another database or schema.");
        }
    }
}

/// Behind such a proxy one client's statements land on different backends, or wait for another's transaction.
async fn shares_sessions(options: &PgConnectOptions) -> Result<bool> {
    async fn backend(conn: &mut PgConnection, sql: &'static str) -> Result<i32> {
        Ok(conn.fetch_one(sqlx::raw_sql(sql)).await?.try_get(0)?)
    }
    let (mut one, mut other) = (dial(options).await?, dial(options).await?);
    let first = backend(&mut one, "SELECT pg_backend_pid()").await?;
    let held = backend(&mut other, "BEGIN; SELECT pg_backend_pid()").await?;
    let again =
        tokio::time::timeout(Duration::from_secs(10), backend(&mut one, "SELECT pg_backend_pid()")).await;
    Ok(first == held || again.ok().transpose()? != Some(first))
}

async fn check_server(report: &mut Report, settings: &Settings, conn: &mut PgConnection) -> Result<()> {
    let (login, database, version, read_only, has_temp, allowed): (String, String, String, bool, bool, i32) =
        sqlx::query_as(
            "SELECT rolname::text, datname::text, split_part(current_setting('server_version'), ' ', 1),
                    current_setting('transaction_read_only')::boolean, has_database_privilege(datname, 'TEMP'),
                    least(current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int,
                          nullif(rolconnlimit, -1), nullif(datconnlimit, -1))
             FROM pg_roles, pg_database WHERE rolname = current_user AND datname = current_database()",
        )
        .fetch_one(conn)
        .await?;
    report.pass(format!("version {version}, database {database}, logged in as {login}"));
    if read_only {
        report.fail(
            "the database is read-only",
            "Use the primary server, with default_transaction_read_only off.",
        );
    }
    if !has_temp {
        let grant = format!("GRANT TEMPORARY ON DATABASE {} TO {};", ident(&database), ident(&login));
        report.fail("the login may not create temporary tables", grant);
    }
    let needed = connections_needed(settings);
    if needed > allowed.unsigned_abs() as usize {
        let text =
            format!("a busy process can need {needed} connections, and the login is allowed {allowed}");
        report
            .warn(text, "Raise max_connections or the login's CONNECTION LIMIT, or lower full_load_workers.");
    }
    Ok(())
}

/// One for each job and a second for each handler's call; for each schema the pools, leases and signals.
fn connections_needed(settings: &Settings) -> usize {
    let for_schema = (settings.database.pool_size + Observer::POOL_SIZE + 2) as usize;
    settings.jobs() + settings.handlers.instances.len() + settings.warehouses().len() * for_schema
}

/// Tells whether the warehouse can be read.
async fn check_rights(
    report: &mut Report,
    settings: &Settings,
    db: &Database,
    conn: &mut PgConnection,
) -> Result<bool> {
    let mut is_sound = true;
    let temp_schema = db.settings().temp_schema.as_deref().filter(|temp| *temp != db.schema());
    let sources = settings.sqlservers.iter().filter(|source| source.database.schema == db.settings().schema);
    let state_schemas: Vec<_> = sources.map(|source| source.state_schema.as_str()).collect();
    for schema in [db.schema()].into_iter().chain(temp_schema).chain(state_schemas) {
        let (login, may_create, may_use, foreign): (String, bool, Option<bool>, Vec<String>) = sqlx::query_as(
            r"SELECT current_user::text, has_database_privilege(current_database(), 'CREATE'),
                     has_schema_privilege(n.oid, 'USAGE') AND has_schema_privilege(n.oid, 'CREATE'),
                     ARRAY(SELECT DISTINCT pg_get_userbyid(relowner)::text FROM pg_class c
                           WHERE relnamespace = n.oid AND relkind IN ('r', 'p') AND NOT pg_has_role(relowner, 'USAGE')
                             AND (relname LIKE 'pritok\_%' OR relname IN ('handlers_1c', 'metadata_objects_1c', 'migration_state')
                                  OR EXISTS (SELECT FROM pg_attribute
                                             WHERE attrelid = c.oid AND attname = 'exchange_message_no')))
              FROM (SELECT) one LEFT JOIN pg_namespace n ON nspname = $1",
        )
        .bind(schema)
        .fetch_one(&mut *conn)
        .await?;
        let (name, login) = (ident(schema), ident(&login));
        let (text, remedy) = match (may_use, foreign.first()) {
            (None, _) if !may_create => (
                format!("there is no schema {schema}, and the login may not create it"),
                format!("CREATE SCHEMA {name} AUTHORIZATION {login};"),
            ),
            (Some(false), _) => (
                format!("the login may not create tables in the schema {schema}"),
                format!("GRANT USAGE, CREATE ON SCHEMA {name} TO {login};"),
            ),
            (_, Some(owner)) => (
                format!("tables in the schema {schema} belong to {owner}, so the login cannot alter them"),
                format!("Log in as {owner}, or: GRANT {} TO {login};", ident(owner)),
            ),
            _ => continue,
        };
        report.fail(text, remedy);
        is_sound = false;
    }
    Ok(is_sound)
}

async fn check_format(report: &mut Report, db: &Database, conn: &mut PgConnection) -> Result<()> {
    let (pending, schema) = (Pending::find(db, conn).await?, db.schema());
    match pending.earlier_tool() {
        Some(tool) => report.warn(
            format!("the schema {schema} is {tool}'s, and the first run will take it over"),
            format!("Stop {tool} first. `pritok migrate --dry-run` shows the steps."),
        ),
        None if pending.steps.is_empty() => report.pass(format!("the schema {schema} is up to date")),
        None => report.pass(format!("the schema {schema} will be set up by the next run")),
    }
    Ok(())
}
