//! Creating and replacing views and functions. Each has a short transaction of its own, which replication may cancel.

use std::collections::HashMap;

use sqlx::postgres::types::Oid;
use sqlx::{Connection, PgConnection};

use super::object::{ObjectKey, ObjectKind, ViewObject, label, signature};
use crate::error::{Error, ErrorKind, Result};
use crate::model::quote::ident;
use crate::postgres::{Database, run};
use crate::warehouse::migrations::ensure_schema;
use crate::warehouse::priority;
use crate::warehouse::schema::{catalog, views};

/// Readers wait behind a request for a lock. It is also shorter than `deadlock_timeout`, so no reader is cancelled.
const BEGIN: &str = "BEGIN; SET LOCAL lock_timeout = 200; SET LOCAL synchronous_commit = off";

#[derive(Debug)]
pub struct StoredObject {
    /// `None` unless it exists, and has the definition of this digest.
    pub digest: Option<String>,
    pub error: Option<String>,
    pub is_ours: bool,
}

pub async fn read_stored(conn: &mut PgConnection) -> Result<HashMap<ObjectKey, StoredObject>> {
    let rows = sqlx::query_as(
        "SELECT schema_name, name, arguments, CASE WHEN found_id = object_id THEN digest END, error, is_ours FROM pritok_view_objects",
    );
    let stored = |(schema, name, arguments, digest, error, is_ours)| {
        ((schema, name, arguments), StoredObject { digest, error, is_ours })
    };
    Ok(rows.fetch_all(conn).await?.into_iter().map(stored).collect())
}

pub async fn create(
    db: &Database,
    conn: &mut PgConnection,
    object: &ViewObject,
    role: Option<&str>,
) -> Result<()> {
    let mut tx = conn.begin_with(BEGIN).await?;
    priority::mark_low_priority(db, &mut tx).await?;
    ensure_schema(db, &mut tx, &object.schema).await?;
    record(&mut tx, &object.key(), None).await?;
    match find(&mut tx, &object.key()).await? {
        (Some(_), false) => {
            let message = "it exists, and is not Pritok's, or belongs to another warehouse. Rename it, or set another views_prefix";
            return Err(Error::new(ErrorKind::SchemaBlocked, message));
        }
        (found, _) if object.is_view() => replace_view(&mut tx, object, found).await?,
        (found, _) => replace_function(&mut tx, object, found).await?,
    }
    run(&mut tx, format!("{}; {}", object.comments(db.schema()), object.grant(role))).await?;
    if let Some(role) = role.filter(|_| object.stands_for.is_none()) {
        let lacks = sqlx::query("SELECT WHERE NOT has_schema_privilege($1, $2, 'USAGE')")
            .bind(role)
            .bind(&object.schema);
        if lacks.fetch_optional(&mut *tx).await?.is_some() {
            run(&mut tx, format!("GRANT USAGE ON SCHEMA {} TO {}", ident(&object.schema), ident(role)))
                .await?;
        }
    }
    let ((schema, name, arguments), (found, _)) = (object.key(), find(&mut tx, &object.key()).await?);
    let save = sqlx::query(
        "UPDATE pritok_views SET object_id = $4, digest = $5, same_as = $6 WHERE (schema_name, name, arguments) = ($1, $2, $3)",
    );
    let save = save.bind(schema).bind(name).bind(arguments).bind(found);
    save.bind(object.digest(role)).bind(&object.same_as).execute(&mut *tx).await?;
    Ok(tx.commit().await?)
}

/// Lists the object, with the reason why it could not be made.
pub async fn record(
    conn: &mut PgConnection,
    (schema, name, arguments): &ObjectKey,
    error: Option<&str>,
) -> Result<()> {
    let record = sqlx::query(
        "INSERT INTO pritok_views (schema_name, name, arguments, error) VALUES ($1, $2, $3, $4)
         ON CONFLICT (schema_name, name, arguments) DO UPDATE SET error = $4",
    );
    record.bind(schema).bind(name).bind(arguments).bind(error).execute(conn).await?;
    Ok(())
}

/// What has the name of a listed object, and whether that is Pritok's.
async fn find(conn: &mut PgConnection, (schema, name, arguments): &ObjectKey) -> Result<(Option<Oid>, bool)> {
    let find = sqlx::query_as(
        "SELECT found_id, is_ours FROM pritok_view_objects WHERE (schema_name, name, arguments) = ($1, $2, $3)",
    );
    Ok(find.bind(schema).bind(name).bind(arguments).fetch_optional(conn).await?.unwrap_or_default())
}

/// False if PostgreSQL refuses it with this SQLSTATE, because a column has another type.
async fn try_replace(tx: &mut PgConnection, statement: String, sqlstate: &str) -> Result<bool> {
    let mut attempt = tx.begin().await?;
    match run(&mut attempt, statement).await {
        Ok(_) => Ok(attempt.commit().await.map(|()| true)?),
        Err(error) if error.sqlstate().as_deref() == Some(sqlstate) => {
            Ok(attempt.rollback().await.map(|()| false)?)
        }
        Err(error) => Err(error),
    }
}

async fn replace_view(tx: &mut PgConnection, view: &ViewObject, found: Option<Oid>) -> Result<()> {
    let existing = catalog::columns(tx, view.stands_for.as_ref().unwrap_or(&view.relation())).await?;
    let Some(found) = found else { return run(tx, view.create(&existing)).await.map(drop) };
    if try_replace(tx, view.create(&existing), "42P16").await? {
        return Ok(());
    }
    let name =
        sqlx::query_scalar("SELECT format('%I.%I', $1::text, $2::text)").bind(&view.schema).bind(&view.name);
    let name: String = name.fetch_one(&mut *tx).await?;
    views::drop_over_object(tx, found).await?.with_query(&name, &view.query(&existing)).recreate(tx).await
}

async fn replace_function(tx: &mut PgConnection, function: &ViewObject, found: Option<Oid>) -> Result<()> {
    let signature = function.signature();
    let is_private = matches!(function.kind, ObjectKind::Definer { .. });
    let revoke =
        if is_private { format!("REVOKE EXECUTE ON {signature} FROM PUBLIC") } else { String::new() };
    let Some(found) = found else {
        return run(tx, format!("{}; {revoke}", function.create(&[]))).await.map(drop);
    };
    let existing = sqlx::query_as(
        "SELECT name, format_type(type, NULL)
         FROM pg_proc, unnest(proargnames, proallargtypes, proargmodes) WITH ORDINALITY AS arguments (name, type, mode, place)
         WHERE oid = $1 AND mode = 't' ORDER BY place",
    );
    let create = function.create(&existing.bind(found).fetch_all(&mut *tx).await?);
    if try_replace(tx, create.clone(), "42P13").await? {
        return Ok(());
    }
    let grants = sqlx::query_scalar(
        "SELECT format('GRANT EXECUTE ON %s TO %s %s', $2::text, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
                       CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)
         FROM pg_proc, aclexplode(proacl) WHERE oid = $1",
    );
    let grants: Vec<String> = grants.bind(found).bind(&signature).fetch_all(&mut *tx).await?;
    let dropped = views::drop_over_object(tx, found).await?;
    run(tx, format!("DROP {signature}; {create}; {revoke}; {}", grants.join("; "))).await?;
    dropped.recreate(tx).await
}

/// Drops the object if it is Pritok's, and takes it off the list. It fails if something depends on the object.
pub async fn remove(conn: &mut PgConnection, key @ (schema, name, arguments): &ObjectKey) -> Result<()> {
    let mut tx = conn.begin_with(BEGIN).await?;
    if find(&mut tx, key).await?.1 {
        run(&mut tx, format!("DROP {}", signature(key))).await.map_err(|error| error.during(label(key)))?;
    }
    let forget = sqlx::query("DELETE FROM pritok_views WHERE (schema_name, name, arguments) = ($1, $2, $3)");
    forget.bind(schema).bind(name).bind(arguments).execute(&mut *tx).await?;
    Ok(tx.commit().await?)
}

/// Drops monthly totals with their view for marts. It fails while another view reads them.
pub async fn remove_totals(db: &Database, conn: &mut PgConnection, name: &str) -> Result<()> {
    remove(conn, &(db.schema().to_owned(), format!("{name}_plain"), String::new())).await?;
    let mut tx = conn.begin_with(BEGIN).await?;
    let tables = [name, &format!("{name}_recorders")].map(|table| db.relation(table));
    run(&mut tx, format!("DROP TABLE IF EXISTS {}", tables.join(", "))).await?;
    sqlx::query("DELETE FROM pritok_monthly_totals WHERE name = $1").bind(name).execute(&mut *tx).await?;
    Ok(tx.commit().await?)
}

/// After a restore the objects have other OIDs.
pub async fn renew_ids(conn: &mut PgConnection) -> Result<()> {
    let renew = "UPDATE pritok_views v SET object_id = found_id, digest = NULL FROM pritok_view_objects o
                 WHERE (v.schema_name, v.name, v.arguments) = (o.schema_name, o.name, o.arguments)
                   AND is_ours AND v.object_id <> found_id";
    run(conn, renew.to_owned()).await.map(drop)
}
