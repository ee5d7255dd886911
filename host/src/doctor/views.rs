//! The views with 1C's own names.

use sqlx::PgConnection;

use super::report::Checklist;
use crate::config::DatabaseSettings;
use crate::error::Result;
use crate::postgres::Database;
use crate::views::report::ViewsReport;

pub async fn check_rights(
    report: &mut Checklist,
    conn: &mut PgConnection,
    settings: &DatabaseSettings,
) -> Result<()> {
    if !settings.has_views() {
        return Ok(());
    }
    let rights = sqlx::query_as(
        "SELECT quote_ident(current_database()), quote_ident(current_user), has_database_privilege(current_database(), 'CREATE'),
                (SELECT quote_ident($1) WHERE NOT EXISTS (SELECT FROM pg_roles WHERE rolname = $1))",
    );
    let (database, login, may_create, missing_role): (String, String, bool, Option<String>) =
        rights.bind(&settings.views.role).fetch_one(conn).await?;
    if !may_create {
        let remedy = format!(
            "Run GRANT CREATE ON DATABASE {database} TO {login}, or create the schemas for this login yourself."
        );
        report.warn("the login cannot create the schemas of the views", &remedy);
    }
    if let Some(role) = missing_role {
        report.fail(
            format!("the role {role} of views_role does not exist"),
            format!("Run CREATE ROLE {role}."),
        );
    }
    Ok(())
}

pub async fn check_views(
    report: &mut Checklist,
    db: &Database,
    conn: &mut PgConnection,
    settings: &DatabaseSettings,
) -> Result<()> {
    if !settings.has_views() && settings.views.ext_dimensions.is_empty() {
        return Ok(());
    }
    let found = ViewsReport::read(db, conn, settings).await?;
    found.warnings.iter().for_each(|warning| report.warn(warning, "Correct the name in the settings."));
    let views = || found.tables.iter().flat_map(|table| &table.views);
    match views().find_map(|view| Some((&view.name, view.problem.as_ref()?))) {
        Some((name, problem)) => {
            report.warn(format!("{name}: {problem}"), "`pritok views list` shows the state of each view.")
        }
        None => report.pass(format!(
            "{} views and functions are current, and {} of {} references have a readable name",
            views().count(),
            found.resolved_references,
            found.references
        )),
    }
    Ok(())
}
