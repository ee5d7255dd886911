//! Users' views over a column that is about to change. A view blocks even a widening of its column,
//! and would follow a renamed one; so it is dropped first and made again afterwards, as it was.

use sqlx::PgConnection;
use sqlx::postgres::types::Oid;

use crate::error::{Error, ErrorKind, Result};
use crate::postgres::run;

/// The dropped views, each before those that depend on it.
#[must_use]
pub struct DroppedViews(Vec<DependentView>);

/// A view's kind, its name, the statement that creates it, and those that restore its owner, grants, comments and so on.
type DependentView = (String, String, String, Vec<String>);

async fn find(conn: &mut PgConnection, table: &str, columns: &[&str]) -> Result<Vec<DependentView>> {
    let find = sqlx::query_as(include_str!("dependent_views.sql"));
    Ok(find.bind(table).bind(columns).bind(None::<Oid>).fetch_all(conn).await?)
}

/// Pritok's own views need a new query for a new type, which must not hold up the change. So they keep their columns,
/// grants and dependent views, and refuse to be read until their job has made them again.
pub(super) async fn detach_generated(tx: &mut PgConnection, table: &str, columns: &[&str]) -> Result<()> {
    let statements = sqlx::query_scalar(
        "WITH over_columns AS (
             SELECT DISTINCT nspname::text, relname::text
             FROM pg_attribute a
                  JOIN pg_depend d ON (d.refclassid, d.refobjid, d.refobjsubid) = ('pg_class'::regclass, a.attrelid, a.attnum)
                  JOIN pg_rewrite r ON (d.classid, d.objid) = ('pg_rewrite'::regclass, r.oid)
                  JOIN pg_class c ON c.oid = ev_class JOIN pg_namespace n ON n.oid = relnamespace
             WHERE a.attrelid = $1::text::regclass AND a.attname = ANY($2::name[]))
         UPDATE pritok_views v SET digest = NULL FROM pritok_view_objects o
         WHERE (v.schema_name, v.name, v.arguments) = (o.schema_name, o.name, '') AND o.arguments = '' AND is_ours
           AND (o.schema_name, o.name) IN (TABLE over_columns)
         RETURNING (
             SELECT format('CREATE OR REPLACE VIEW %I.%I AS SELECT %s WHERE pritok_view_is_outdated()', v.schema_name, v.name,
                           string_agg(format('NULL::%s AS %I', format_type(atttypid, atttypmod), attname), ', ' ORDER BY attnum))
             FROM pg_attribute WHERE attrelid = found_id AND attnum > 0)",
    );
    let statements: Vec<String> = statements.bind(table).bind(columns).fetch_all(&mut *tx).await?;
    for statement in statements {
        run(tx, statement).await?;
    }
    Ok(())
}

/// Names the views that depend on the given columns of a table, directly or not.
pub async fn over(conn: &mut PgConnection, table: &str, columns: &[&str]) -> Result<Vec<String>> {
    Ok(find(conn, table, columns).await?.into_iter().map(|(_, name, ..)| name).collect())
}

pub async fn drop_over(tx: &mut PgConnection, table: &str, columns: &[&str]) -> Result<DroppedViews> {
    let found = find(tx, table, columns).await?;
    drop_all(tx, found).await
}

/// Drops the views over a view or a function. A view is itself the first of them.
pub async fn drop_over_object(tx: &mut PgConnection, object: Oid) -> Result<DroppedViews> {
    let find = sqlx::query_as(include_str!("dependent_views.sql"));
    let found = find.bind(None::<&str>).bind(None::<&[&str]>).bind(object).fetch_all(&mut *tx).await?;
    drop_all(tx, found).await
}

async fn drop_all(tx: &mut PgConnection, found: Vec<DependentView>) -> Result<DroppedViews> {
    for (kind, name, ..) in found.iter().rev() {
        run(tx, format!("DROP {kind} {name}")).await.map_err(|error| blocked(name, error))?;
    }
    Ok(DroppedViews(found))
}

impl DroppedViews {
    /// Gives the view `name`, if it is among them, another query.
    pub fn with_query(mut self, name: &str, query: &str) -> Self {
        for (_, _, create, _) in self.0.iter_mut().filter(|(_, own, ..)| own == name) {
            *create = format!("CREATE VIEW {name} AS {query}");
        }
        self
    }

    pub async fn recreate(self, tx: &mut PgConnection) -> Result<()> {
        for (_, name, create, restore) in self.0 {
            recreate(tx, &name, create, restore).await.map_err(|error| blocked(&name, error))?;
            tracing::info!("recreated the view {name}");
        }
        Ok(())
    }
}

async fn recreate(tx: &mut PgConnection, name: &str, create: String, restore: Vec<String>) -> Result<()> {
    run(tx, create).await?;
    // Default privileges may have given the new view grants that the old one did not have.
    let revocations = sqlx::query_scalar(
        "SELECT DISTINCT format('REVOKE ALL ON %s FROM %s', $1::text,
                                CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
         FROM pg_class, aclexplode(relacl) WHERE oid = $1::regclass AND grantee <> relowner",
    );
    for statement in revocations.bind(name).fetch_all(&mut *tx).await?.into_iter().chain(restore) {
        run(tx, statement).await?;
    }
    Ok(())
}

fn blocked(view: &str, error: Error) -> Error {
    if !matches!(error.kind(), ErrorKind::DatabaseRejected | ErrorKind::DatabaseDenied) {
        return error;
    }
    let message = format!(
        "the view {view} cannot be recreated over the new columns: {error}. Nothing was changed. Drop or fix the view, and Pritok will continue"
    );
    Error::new(ErrorKind::SchemaBlocked, message).caused_by(error)
}
