//! What `pritok views` and `pritok doctor` say about the views, and dropping those that are no longer kept.

use std::collections::{BTreeMap, HashSet};

use serde::Serialize;
use sqlx::PgConnection;

use super::catalog::{self, Catalog};
use super::fields::ReferenceUse;
use super::object::{ObjectKey, ObjectKind, label};
use super::plan::Planner;
use super::{apply, words};
use crate::config::DatabaseSettings;
use crate::error::Result;
use crate::model::{NameList, database_name, hint, odata_name};
use crate::postgres::Database;

#[derive(Debug, Default, Serialize)]
pub struct ViewsReport {
    pub tables: Vec<TableViews>,
    /// Of plain references. A composite field names its target in each row.
    pub references: usize,
    pub resolved_references: usize,
    /// Made under earlier settings, or for tables that are gone.
    pub unused: Vec<String>,
    pub warnings: Vec<String>,
    #[serde(skip)]
    unused_keys: Vec<ObjectKey>,
}

#[derive(Debug, Serialize)]
pub struct TableViews {
    /// As in a query of 1C, or the table in SQL Server.
    pub object: String,
    pub table: String,
    pub views: Vec<ViewState>,
    pub unresolved: Vec<Unresolved>,
}

#[derive(Debug, Serialize)]
pub struct ViewState {
    pub name: String,
    /// `None` if it is current.
    pub problem: Option<String>,
    /// The columns that do not work under their names in 1C, each with the name to use.
    pub renamed_columns: BTreeMap<String, String>,
}

/// A reference that has no readable name.
#[derive(Debug, Serialize)]
pub struct Unresolved {
    pub field: String,
    /// The object to load. `None` if 1C does not publish the target.
    pub target: Option<String>,
}

impl ViewsReport {
    /// Changes nothing.
    pub async fn read(db: &Database, conn: &mut PgConnection, settings: &DatabaseSettings) -> Result<Self> {
        let (catalog, mut stored) = (Catalog::read(db, conn).await?, apply::read_stored(conn).await?);
        let mut planner = Planner::new(&catalog, settings, catalog::read_names(conn).await?);
        let mut report = Self { warnings: unmatched_settings(&catalog, settings), ..Self::default() };
        for (table, meaning) in planner.tables() {
            let (plan, mut views) = (planner.plan(table, meaning), Vec::new());
            for object in &plan.objects {
                let problem = match stored.remove(&object.key()) {
                    _ if object.stands_for.is_some() || matches!(object.kind, ObjectKind::Check { .. }) => {
                        continue;
                    }
                    Some(old) if old.error.is_some() => old.error,
                    Some(old) if old.digest == Some(object.digest(settings.views.role.as_deref())) => None,
                    Some(old) if old.is_ours => Some("it is not current yet".to_owned()),
                    _ => Some("it is not made yet".to_owned()),
                };
                let renamed = object.columns.iter().filter_map(|column| {
                    let full_name = column.full_name.clone()?;
                    (!full_name.to_ascii_lowercase().starts_with(&column.name))
                        .then(|| (full_name, column.name.clone()))
                });
                views.push(ViewState {
                    name: label(&object.key()),
                    problem,
                    renamed_columns: renamed.collect(),
                });
            }
            if views.is_empty() {
                continue;
            }
            report.references += plan.references.len();
            report.resolved_references += plan.references.iter().filter(|one| one.is_resolved).count();
            let unresolved = plan.references.into_iter().filter(|one| !one.is_resolved).map(
                |ReferenceUse { field, target, .. }| Unresolved {
                    field,
                    target: target.map(|target| words::title(&target, &target)),
                },
            );
            report.tables.push(TableViews {
                object: plan.title,
                table: table.name.clone(),
                views,
                unresolved: unresolved.collect(),
            });
        }
        report.unused_keys = stored.into_iter().filter(|(_, old)| old.is_ours).map(|(key, _)| key).collect();
        report.unused_keys.sort();
        report.unused = report.unused_keys.iter().map(label).collect();
        Ok(report)
    }

    /// Drops the unused views and functions. Returns the errors of those that stay because something depends on them.
    pub async fn drop_unused(
        &self,
        db: &Database,
        conn: &mut PgConnection,
        settings: &DatabaseSettings,
    ) -> Result<Vec<String>> {
        let mut errors = Vec::new();
        for key in &self.unused_keys {
            errors.extend(apply::remove(conn, key).await.err().map(|error| error.to_string()));
        }
        if !settings.views.is_on && errors.is_empty() {
            let totals: Vec<String> =
                sqlx::query_scalar("SELECT name FROM pritok_monthly_totals").fetch_all(&mut *conn).await?;
            for name in totals {
                apply::remove_totals(db, conn, &name).await?;
            }
        }
        if !settings.has_views() && errors.is_empty() {
            let forget = "DELETE FROM pritok_views_state; DELETE FROM pritok_reference_name_sources;
                          DELETE FROM pritok_reference_names; DELETE FROM pritok_jobs WHERE kind = 'views'";
            sqlx::raw_sql(forget).execute(conn).await?;
        }
        Ok(errors)
    }
}

/// A warning for each item of the settings that names nothing. None before `$metadata` was read.
pub(super) fn unmatched_settings(catalog: &Catalog, settings: &DatabaseSettings) -> Vec<String> {
    if catalog.meanings.is_empty() && catalog.sqlserver_tables.is_empty() {
        return Vec::new();
    }
    let table_of = |origin: &String| {
        catalog.tables.get(origin).map_or_else(|| database_name(origin), |table| table.name.clone())
    };
    let published: Vec<_> = catalog
        .meanings
        .iter()
        .map(|(origin, meaning)| (origin.as_str(), table_of(origin), meaning))
        .collect();
    let of_1c = |is_meant: fn(&str, bool) -> bool| {
        let meant = published
            .iter()
            .filter(move |(origin, _, meaning)| is_meant(origin, !meaning.resources.is_empty()));
        Vec::from_iter(meant.map(|(origin, table, _)| (*origin, table.as_str())))
    };
    let mut all = of_1c(|_, _| true);
    all.extend(catalog.sqlserver_tables.iter().map(|table| (table.origin.as_str(), table.name.as_str())));
    let lists: [(&str, &NameList, &str, _); 3] = [
        ("history", &settings.history, "object or table", all),
        (
            "totals",
            &settings.views.totals,
            "accumulation or accounting register",
            of_1c(|_, has_resources| has_resources),
        ),
        (
            "ext_dimensions",
            &settings.views.ext_dimensions,
            "accounting register",
            of_1c(|origin, _| origin.starts_with("AccountingRegister_")),
        ),
    ];
    let mut warnings = Vec::new();
    for (setting, list, what, names) in lists {
        for typed in list.unmatched(names.iter().copied()) {
            let hint = hint(&odata_name(typed), names.iter().map(|(origin, _)| *origin));
            warnings.push(format!("{typed} in `{setting}` matches no {what} of this warehouse{hint}"));
        }
    }
    let targets: HashSet<_> = published.iter().flat_map(|(origin, table, _)| [*origin, table]).collect();
    for rule in &settings.views.references {
        let mut fields = published.iter().flat_map(|(origin, _, meaning)| {
            meaning.properties.iter().map(move |field| (origin, field.as_str()))
        });
        if !targets.contains(rule.target.as_str()) {
            warnings.push(format!("1C does not publish the target of {} in `views_references`", rule.typed));
        } else if !fields.any(|(origin, field)| {
            rule.matches(origin, field) || field.starts_with("Account") && rule.matches(origin, "ВидСубконто")
        }) {
            warnings.push(format!("{} in `views_references` matches no field", rule.typed));
        }
    }
    warnings
}
