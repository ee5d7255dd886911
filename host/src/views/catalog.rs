//! Reading all that the views are made from.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use futures_util::TryStreamExt;
use sqlx::types::Json;
use sqlx::{Connection, PgConnection};

use super::names::NameStore;
use super::words;
use crate::error::Result;
use crate::model::quote::relation;
use crate::model::{Exclusion, Exclusions, IS_DELETED, Meaning, NameList, REF_KEY, SERVICE_COLUMNS};
use crate::postgres::Database;
use crate::warehouse::marked::LiveRows;
use crate::warehouse::schema::ddl;

#[derive(Debug, Clone)]
pub struct SourceColumn {
    /// The name in the source.
    pub origin: String,
    pub name: String,
    /// As `format_type` prints it.
    pub ty: String,
}

/// A replicated table as it is now.
#[derive(Debug, Clone)]
pub struct SourceTable {
    pub origin: String,
    pub name: String,
    /// Quoted.
    pub relation: String,
    /// Without the service columns, and without those that are excluded.
    pub columns: Vec<SourceColumn>,
    pub key: Vec<String>,
    pub live: LiveRows,
    pub is_excluded: bool,
}

#[derive(Debug, Default)]
pub struct Catalog {
    pub schema: String,
    /// What `pritok_views_version()` gave.
    pub version: String,
    /// Of every table that 1C has published, by its 1C name.
    pub meanings: BTreeMap<String, Meaning>,
    /// Those that the warehouse has, by their 1C names.
    pub tables: BTreeMap<String, SourceTable>,
    pub sqlserver_tables: Vec<SourceTable>,
    /// The names of the monthly totals that are built.
    pub totals: BTreeSet<String>,
    /// The registers whose sub-conto are being read.
    pub followed: BTreeSet<String>,
}

impl SourceTable {
    pub fn column(&self, origin: &str) -> Option<&SourceColumn> {
        self.columns.iter().find(|column| column.origin == origin)
    }

    pub fn class(&self) -> &str {
        words::split(&self.origin).0
    }

    /// Whether references can point at its rows.
    pub fn is_target(&self) -> bool {
        self.key == [REF_KEY] && self.column(REF_KEY).is_some_and(|key| key.ty == "uuid")
    }

    pub fn is_in(&self, list: &NameList) -> bool {
        list.has(&self.origin, &self.name)
    }
}

/// The 1C name or the source, the table, whether it is from 1C, its key, and the names, types and origins of its columns.
type TableRow = (String, String, bool, Vec<String>, Vec<String>, Vec<String>, Vec<Option<String>>);

impl Catalog {
    pub async fn read(db: &Database, conn: &mut PgConnection) -> Result<Self> {
        let mut tx = conn.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ").await?;
        let lists = sqlx::query_as(
            "SELECT pritok_views_version(), ARRAY(SELECT name FROM pritok_monthly_totals), ARRAY(TABLE pritok_followed_objects)",
        );
        let (version, totals, followed): (String, Vec<String>, Vec<String>) =
            lists.fetch_one(&mut *tx).await?;
        let (totals, followed) = (totals.into_iter().collect(), followed.into_iter().collect());
        let mut catalog =
            Self { schema: db.schema().to_owned(), version, totals, followed, ..Self::default() };

        let meanings = sqlx::query_as("SELECT origin, meaning FROM pritok_meanings").fetch(&mut *tx);
        catalog.meanings = meanings.map_ok(|(origin, Json(meaning))| (origin, meaning)).try_collect().await?;
        let exclusions: Vec<(String, String)> =
            sqlx::query_as("SELECT setting, pattern FROM pritok_exclusions").fetch_all(&mut *tx).await?;
        let exclusions =
            exclusions.iter().filter_map(|(setting, typed)| Exclusion::parse(setting, typed).ok());
        let exclusions = Exclusions(exclusions.collect());
        let mut rows = sqlx::query_as(include_str!("tables.sql")).persistent(false).fetch(&mut *tx);
        while let Some(row) = rows.try_next().await? {
            catalog.add(row, &exclusions);
        }
        drop(rows);
        tx.commit().await?;
        Ok(catalog)
    }

    fn add(
        &mut self,
        (origin, name, is_from_1c, key, names, types, origins): TableRow,
        exclusions: &Exclusions,
    ) {
        let has_flag = names.iter().any(|column| column == IS_DELETED);
        let excluded = exclusions.fields_of(&origin);
        let is_kept = |column: &SourceColumn| {
            let is_other = SERVICE_COLUMNS.iter().any(|(service, _)| *service == column.name)
                || names.iter().any(|other| ddl::is_set_aside(&column.name, other));
            !is_other && (!is_from_1c || key.contains(&column.name) || !excluded.has(&column.origin))
        };
        let columns = names.iter().zip(types).zip(origins);
        let columns = columns.filter_map(|((name, ty), origin)| {
            Some(SourceColumn { origin: origin?, name: name.clone(), ty })
        });
        let object = self.meanings.get(&origin).map_or(origin.as_str(), |meaning| &meaning.object);
        let part = origin.strip_prefix(object).and_then(|rest| rest.strip_prefix('_'));
        let table = SourceTable {
            is_excluded: is_from_1c
                && (exclusions.has_object(object)
                    || part.is_some_and(|part| exclusions.has_part(object, part))),
            columns: columns.filter(is_kept).collect(),
            live: LiveRows::of(&self.schema, &name, &key, is_from_1c, has_flag),
            relation: relation(&self.schema, &name),
            origin: origin.clone(),
            name,
            key,
        };
        if is_from_1c {
            self.tables.insert(origin, table);
        } else {
            self.sqlserver_tables.push(table);
        }
    }

    /// The tables from 1C that get views.
    pub fn shown(&self) -> impl Iterator<Item = (&SourceTable, &Meaning)> + Clone {
        let tables = self.tables.values().filter(|table| !table.is_excluded);
        tables.filter_map(|table| Some((table, self.meanings.get(&table.origin)?)))
    }

    /// An object that references can point at, by its 1C name or the name of its table.
    pub fn target(&self, name: &str) -> Option<&SourceTable> {
        let table = self.tables.get(name).or_else(|| self.tables.values().find(|table| table.name == name));
        table.filter(|table| table.is_target() && !table.is_excluded)
    }

    /// A table part has a history if its owner has one.
    pub fn has_history(&self, table: &SourceTable, listed: &NameList) -> bool {
        let owner = self.meanings.get(&table.origin).and_then(|meaning| self.tables.get(&meaning.object));
        table.is_in(listed) || owner.is_some_and(|owner| owner.is_in(listed))
    }

    pub fn relation(&self, name: &str) -> String {
        relation(&self.schema, name)
    }
}

pub async fn read_names(conn: &mut PgConnection) -> Result<NameStore> {
    let mut stored: HashMap<String, HashMap<String, String>> = HashMap::new();
    for (scope, origin, name) in
        sqlx::query_as("SELECT scope, origin, name FROM pritok_view_names").fetch_all(conn).await?
    {
        stored.entry(scope).or_default().insert(origin, name);
    }
    Ok(NameStore { stored, new: Vec::new() })
}

pub async fn save_names(conn: &mut PgConnection, names: &mut NameStore) -> Result<()> {
    if !names.new.is_empty() {
        let (scopes, origins, names): (Vec<_>, Vec<_>, Vec<_>) = names.new.drain(..).collect();
        let save = sqlx::query(
            "INSERT INTO pritok_view_names SELECT * FROM unnest($1::text[], $2::text[], $3::text[])",
        );
        save.bind(scopes).bind(origins).bind(names).execute(conn).await?;
    }
    Ok(())
}
