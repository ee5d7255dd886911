//! PostgreSQL: the connection, the login's rights, and each warehouse's format.

use std::time::Duration;

use sqlx::{Executor, PgConnection, Row};

use super::report::{Checklist, Discovered};
use super::{data, views};
use crate::config::{DatabaseSettings, PostgresUrl, Settings};
use crate::error::Result;
use crate::model::quote::{ident, relation};
use crate::model::{MESSAGE_NO, is_service_table};
use crate::postgres::{Database, PgDialer};
use crate::sources::onec::takeover::Migration;
use crate::sources::onec::takeover::has_class_name;
use crate::warehouse::migrations::{MIGRATIONS, is_old};
use crate::warehouse::names::is_replicated;

const CONNECT_DIRECTLY: &str = "Point CDC1C_DB_URL at PostgreSQL itself: Pritok needs whole sessions for its locks and temporary tables.";

pub async fn check(report: &mut Checklist, settings: &Settings, discovered: &mut Discovered) {
    check_parameters(report, "CDC1C_DB_URL", &settings.database.options);
    match shares_sessions(&PgDialer::of(&settings.database.options)).await {
        Ok(false) => {}
        Ok(true) => return report.fail("a transaction-pooling proxy is in use", CONNECT_DIRECTLY),
        // PgBouncer gives all its errors one SQLSTATE, so only the text identifies this one.
        Err(error) if error.to_string().contains("unsupported startup parameter") => {
            return report.fail(format!("a pooling proxy refuses the connection: {error}"), CONNECT_DIRECTLY);
        }
        Err(error) => return report.fail_with(&error, "Correct CDC1C_DB_URL or the server's settings."),
    }
    for (at, warehouse) in settings.warehouses().into_iter().enumerate() {
        let checking = async {
            let db = Database::open(&warehouse).await?;
            let mut conn = db.connect("doctor").await?;
            if at == 0 {
                check_server(report, settings, &mut conn).await?;
            }
            if check_rights(report, settings, &db, &mut conn).await? {
                if check_format(report, &db, &mut conn).await? {
                    check_publications(report, settings, &db, &mut conn).await?;
                    data::check_doubts(report, &db, &mut conn).await?;
                    views::check_views(report, &db, &mut conn, &warehouse).await?;
                }
                views::check_rights(report, &mut conn, &warehouse).await?;
                data::check_sessions(report, &db, &mut conn, at == 0).await?;
                discovered.databases.insert(warehouse.schema.clone(), db);
            }
            Ok(())
        };
        if let Err(error) = checking.await {
            report.fail_with(&error, "Do as the message says, or choose another database or schema.");
        }
    }
}

pub fn check_parameters(report: &mut Checklist, setting: &str, url: &PostgresUrl) {
    if !url.ignored.is_empty() {
        let text = format!("these parameters of {setting} have no effect: {}", url.ignored.join(", "));
        report.warn(text, "Correct their names, or remove them.");
    }
}

/// Behind such a proxy one client's statements run on different backends, or wait for another's transaction.
async fn shares_sessions(dialer: &PgDialer) -> Result<bool> {
    async fn backend(conn: &mut PgConnection, sql: &'static str) -> Result<i32> {
        Ok(conn.fetch_one(sqlx::raw_sql(sql)).await?.try_get(0)?)
    }
    let mut one = dialer.dial("pritok doctor").await?.conn;
    let mut other = dialer.dial("pritok doctor").await?.conn;
    let first = backend(&mut one, "SELECT pg_backend_pid()").await?;
    let held = backend(&mut other, "BEGIN; SELECT pg_backend_pid()").await?;
    let again =
        tokio::time::timeout(Duration::from_secs(10), backend(&mut one, "SELECT pg_backend_pid()")).await;
    Ok(first == held || again.ok().transpose()? != Some(first))
}

async fn check_server(report: &mut Checklist, settings: &Settings, conn: &mut PgConnection) -> Result<()> {
    let (login, database, version, read_only, has_temp, allowed): (String, String, String, bool, bool, i32) =
        sqlx::query_as(
            "SELECT rolname::text, datname::text, split_part(current_setting('server_version'), ' ', 1),
                    current_setting('transaction_read_only')::boolean, has_database_privilege(datname, 'TEMP'),
                    least(current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int,
                          nullif(rolconnlimit, -1), nullif(datconnlimit, -1))
             FROM pg_roles, pg_database WHERE rolname = current_user AND datname = current_database()",
        )
        .fetch_one(&mut *conn)
        .await?;
    let tls = sqlx::query_scalar("SELECT version FROM pg_stat_ssl WHERE pid = pg_backend_pid() AND ssl");
    let tls: String = tls.fetch_optional(conn).await?.unwrap_or_else(|| "no TLS".to_owned());
    report.pass(format!("version {version}, database {database}, logged in as {login}, with {tls}"));
    if read_only {
        let remedy = "Use the primary server, with default_transaction_read_only off.";
        report.fail("the database is read-only", remedy);
    }
    if !has_temp {
        let grant = format!("GRANT TEMPORARY ON DATABASE {} TO {};", ident(&database), ident(&login));
        report.fail("the login may not create temporary tables", grant);
    }
    let needed = connections_needed(settings);
    if needed > allowed.unsigned_abs() as usize {
        report.warn(
            format!("a busy process can need {needed} connections, and the login is allowed {allowed}"),
            "Raise max_connections or the login's CONNECTION LIMIT, or lower full_load_workers and handler_workers.",
        );
    }
    Ok(())
}

/// One for each job of a source. For each schema the pools, the calls of handlers, the leases, the signals, the
/// queue of loads, the builds of indexes, the marts and the views, and one beside each pool to notice a failover.
fn connections_needed(settings: &Settings) -> usize {
    let database = &settings.database;
    let for_failover = if database.options.has_several_servers() { 2 } else { 0 };
    let pools = database.pool_size + DatabaseSettings::STATUS_POOL_SIZE + DatabaseSettings::HANDLER_POOL_SIZE;
    let for_views = if database.has_views() { 4 } else { 0 };
    settings.jobs()
        + settings.warehouses().len()
            * (pools as usize + database.handler_workers + 6 + for_views + for_failover)
}

/// Returns whether the warehouse can be read.
async fn check_rights(
    report: &mut Checklist,
    settings: &Settings,
    db: &Database,
    conn: &mut PgConnection,
) -> Result<bool> {
    let mut has_rights = true;
    let temp_schema = db.settings().temp_schema.as_deref().filter(|temp| *temp != db.schema());
    for schema in [db.schema()].into_iter().chain(temp_schema).chain(state_schemas(settings, db)) {
        let (login, may_create, may_use): (String, bool, Option<bool>) = sqlx::query_as(
            "SELECT current_user::text, has_database_privilege(current_database(), 'CREATE'),
                    has_schema_privilege(n.oid, 'USAGE') AND has_schema_privilege(n.oid, 'CREATE')
             FROM (SELECT) one LEFT JOIN pg_namespace n ON nspname = $1",
        )
        .bind(schema)
        .fetch_one(&mut *conn)
        .await?;
        let (name, login) = (ident(schema), ident(&login));
        let (text, remedy) = match (may_use, other_owner(conn, schema).await?) {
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
                format!("Log in as {owner}, or: GRANT {} TO {login};", ident(&owner)),
            ),
            _ => continue,
        };
        report.fail(text, remedy);
        has_rights = false;
    }
    Ok(has_rights)
}

fn state_schemas<'a>(settings: &'a Settings, db: &Database) -> Vec<&'a str> {
    let sources = settings.sqlservers.iter().filter(|source| source.database.schema == db.settings().schema);
    sources.map(|source| source.state_schema.as_str()).collect()
}

/// A role that owns one of Pritok's tables, and whose rights the login does not have. A user's copy of such a table
/// has the same columns, so they count only where Pritok has no list of its tables yet.
async fn other_owner(conn: &mut PgConnection, schema: &str) -> Result<Option<String>> {
    let tables = sqlx::query_as(
        "SELECT relname::text, pg_get_userbyid(relowner)::text,
                EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attname = $2)
                    AND NOT EXISTS (SELECT FROM pg_class WHERE relnamespace = n.oid AND relname = 'pritok_names')
         FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
         WHERE nspname = $1 AND relkind IN ('r', 'p') AND NOT pg_has_role(relowner, 'USAGE') ORDER BY 2, 1",
    );
    let tables: Vec<(String, String, bool)> =
        tables.bind(schema).bind(MESSAGE_NO).fetch_all(&mut *conn).await?;
    for (table, owner, may_be_inherited) in tables {
        if may_be_inherited && has_class_name(&table)
            || is_service_table(&table)
            || is_replicated(conn, schema, &table).await?
        {
            return Ok(Some(owner));
        }
    }
    Ok(None)
}

/// A publication refuses updates and deletes in a table that has no replica identity.
async fn check_publications(
    report: &mut Checklist,
    settings: &Settings,
    db: &Database,
    conn: &mut PgConnection,
) -> Result<()> {
    let blocked = sqlx::query_as(
        "SELECT schemaname::text, tablename::text, min(pubname::text),
                EXISTS (SELECT FROM handlers_1c
                        WHERE CASE WHEN schemaname = $1 THEN '' ELSE schemaname || '.' END || tablename = ANY(writes_to))
         FROM pg_publication_tables JOIN pg_publication USING (pubname)
              JOIN pg_namespace n ON nspname = schemaname
              JOIN pg_class c ON relnamespace = n.oid AND relname = tablename
         WHERE (pubupdate OR pubdelete) AND relreplident <> 'f' AND NOT EXISTS (
             SELECT FROM pg_index WHERE indrelid = c.oid AND indisvalid AND indimmediate
               AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END)
         GROUP BY schemaname, tablename ORDER BY 1, 2",
    );
    let blocked: Vec<(String, String, String, bool)> =
        blocked.bind(db.schema()).fetch_all(&mut *conn).await?;
    let own_schemas = [vec![db.schema()], state_schemas(settings, db)].concat();
    for (schema, table, publication, is_mart) in blocked {
        if is_mart
            || own_schemas.contains(&schema.as_str())
                && (is_service_table(&table) || is_replicated(conn, &schema, &table).await?)
        {
            let text =
                format!("the publication {publication} blocks updates and deletes in {schema}.{table}");
            let remedy = format!("ALTER TABLE {} REPLICA IDENTITY FULL;", relation(&schema, &table));
            report.fail(format!("{text}, which has no replica identity"), remedy);
        }
    }
    Ok(())
}

/// Returns whether the warehouse has this program's format.
async fn check_format(report: &mut Checklist, db: &Database, conn: &mut PgConnection) -> Result<bool> {
    let (plan, schema) = (Migration::find(db, conn).await?, db.schema());
    match plan.earlier_tool() {
        Some(tool) => report.warn(
            format!("the schema {schema} belongs to {tool}, and the first run will take it over"),
            format!("Stop {tool} first. `pritok migrate --dry-run` shows the steps."),
        ),
        None if plan.steps.is_empty() => report.pass(format!("the schema {schema} is up to date")),
        None if is_old(plan.version) => report.warn(
            format!("the schema {schema} has format version {}, and the next run will migrate it", plan.version),
            "Stop the older processes and back up the schema first: an older Pritok cannot use it afterwards.",
        ),
        None => report.pass(format!("the schema {schema} will be set up by the next run")),
    }
    Ok(plan.version == MIGRATIONS.len())
}
