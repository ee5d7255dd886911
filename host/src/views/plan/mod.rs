//! Which views and functions each table gets. No I/O.

mod history;
mod registers;

use std::collections::{BTreeMap, HashMap};

use super::catalog::{Catalog, SourceTable};
use super::fields::{self, Field, Output, Outputs, ReferenceUse};
use super::names::{GivenNames, Mistakable, NameStore, WantedName};
use super::object::{ViewColumn, ViewObject};
use super::register::{ExtDimensions, Register};
use super::sums::Sum;
use super::words;
use crate::config::{DatabaseSettings, ViewSettings};
use crate::model::quote::literal;
use crate::model::{Meaning, database_name};

const SLICES: &str = "СрезПоследних";
const HISTORY: &str = "История";

pub struct Planner<'a> {
    catalog: &'a Catalog,
    settings: &'a DatabaseSettings,
    pub names: NameStore,
    /// By schema without the prefix.
    view_names: HashMap<String, GivenNames>,
}

/// In the order in which they must be created.
#[derive(Debug, Default)]
pub struct TablePlan {
    /// The name in the source.
    pub title: String,
    pub objects: Vec<ViewObject>,
    pub references: Vec<ReferenceUse>,
    /// The name of the monthly totals that it should have.
    pub totals: Option<String>,
}

/// A table from 1C with the columns of its own view.
struct ShownTable<'a> {
    table: &'a SourceTable,
    meaning: &'a Meaning,
    title: String,
    fields: Vec<Field>,
    /// By the origin of the output.
    names: HashMap<String, String>,
    columns: Vec<ViewColumn>,
    mistakable: Mistakable,
    /// Of the names and of the sub-conto.
    joins: String,
}

/// The register as its balances show it.
pub fn register(
    catalog: &Catalog,
    table: &SourceTable,
    meaning: &Meaning,
    settings: &ViewSettings,
) -> Option<Register> {
    let ext = ExtDimensions::of(catalog, table, meaning, &settings.references);
    Register::of(table, meaning, &fields::of_table(table, meaning, &settings.references), ext.as_ref())
}

fn has_slices(origin: &str, meaning: &Meaning) -> bool {
    origin.starts_with("InformationRegister_")
        && meaning.properties.iter().any(|property| property == "Period")
}

impl<'a> Planner<'a> {
    /// Names are given to all that 1C publishes, so that they do not depend on which table arrives first.
    pub fn new(catalog: &'a Catalog, settings: &'a DatabaseSettings, mut names: NameStore) -> Self {
        let mut wanted: BTreeMap<&str, Vec<WantedName>> = BTreeMap::new();
        for (origin, meaning) in &catalog.meanings {
            let (class, name) =
                (words::class(words::split(origin).0), words::table(origin, &meaning.object, '_'));
            let is_listed = |origin: &str| {
                let table = catalog.tables.get(origin).map(|table| table.name.clone());
                settings.history.has(origin, &table.unwrap_or_else(|| database_name(origin)))
            };
            let schemas = [
                (class, true),
                // The three kinds of sums of a register have one name.
                (Sum::Turnovers.schema(), !meaning.resources.is_empty()),
                (SLICES, has_slices(origin, meaning)),
                (HISTORY, !settings.history.is_empty() && (is_listed(origin) || is_listed(&meaning.object))),
            ];
            for (schema, _) in schemas.into_iter().filter(|(_, is_wanted)| *is_wanted) {
                let one = WantedName {
                    origin: origin.clone(),
                    name: name.clone(),
                    qualified: format!("{class}_{name}"),
                };
                wanted.entry(schema).or_default().push(one);
            }
        }
        let view_names =
            wanted.into_iter().map(|(schema, wanted)| (schema.to_owned(), names.give(schema, &wanted, true)));
        Self { catalog, settings, view_names: view_names.collect(), names }
    }

    pub fn tables(&self) -> impl Iterator<Item = (&'a SourceTable, Option<&'a Meaning>)> + use<'a> {
        let from_1c = self.catalog.shown().map(|(table, meaning)| (table, Some(meaning)));
        from_1c.chain(self.catalog.sqlserver_tables.iter().map(|table| (table, None)))
    }

    /// A table of SQL Server has no meaning.
    pub fn plan(&mut self, table: &'a SourceTable, meaning: Option<&'a Meaning>) -> TablePlan {
        let has_history = self.catalog.has_history(table, &self.settings.history);
        let Some(meaning) = meaning else {
            let objects = if has_history { self.history_of_copy(table) } else { Vec::new() };
            return TablePlan { title: table.origin.clone(), objects, ..TablePlan::default() };
        };
        if !self.settings.views.is_on && !has_history {
            return TablePlan::default();
        }
        let rules = &self.settings.views.references;
        let ext = ExtDimensions::of(self.catalog, table, meaning, rules);
        let fields = fields::of_table(table, meaning, rules);
        let (shown, references) = self.show(table, meaning, fields.clone(), ext.as_ref());
        let mut plan = TablePlan { title: shown.title.clone(), references, ..TablePlan::default() };
        if self.settings.views.is_on {
            let rows = format!("{} t{}{}", table.relation, table.live.join, shown.joins);
            let own = self.view_of(&shown, words::class(table.class()), &rows, &table.live.condition);
            let slices = self.slices(&shown, &own);
            plan.objects.extend([own].into_iter().chain(slices));
            if let Some(register) = Register::of(table, meaning, &fields, ext.as_ref()) {
                plan.totals = table.is_in(&self.settings.views.totals).then(|| register.totals_name());
                plan.objects.extend(self.sums(&register, &shown.title, plan.totals.as_ref()));
            }
        }
        if has_history {
            // Sub-conto have no history.
            let shown = if ext.is_some() { self.show(table, meaning, fields, None).0 } else { shown };
            plan.objects.extend(self.history(&shown));
        }
        plan
    }

    fn show(
        &mut self,
        table: &'a SourceTable,
        meaning: &'a Meaning,
        mut fields: Vec<Field>,
        ext: Option<&ExtDimensions<'_>>,
    ) -> (ShownTable<'a>, Vec<ReferenceUse>) {
        let (ext_fields, ext_joins) = ext.map(ExtDimensions::all_fields).unwrap_or_default();
        fields.extend(ext_fields);
        let Outputs { columns, joins, references } = Outputs::of(self.catalog, table.class(), &fields);
        let (columns, GivenNames { names, mistakable }) = self.name_columns(&table.origin, columns);
        let (title, mistakable) =
            (words::title(&table.origin, &meaning.object), mistakable.into_values().flatten().collect());
        (
            ShownTable {
                table,
                meaning,
                title,
                fields,
                names,
                columns,
                mistakable,
                joins: ext_joins + &joins,
            },
            references,
        )
    }

    fn name_columns(&mut self, scope: &str, outputs: Vec<Output>) -> (Vec<ViewColumn>, GivenNames) {
        let wanted = outputs.iter().map(|Output { origin, name, .. }| WantedName {
            origin: origin.clone(),
            name: name.clone(),
            qualified: origin.clone(),
        });
        let given = self.names.give(scope, &Vec::from_iter(wanted), false);
        let column = |Output { origin, name: full_name, value }| {
            let name = given.names[&origin].clone();
            ViewColumn {
                full_name: Some(full_name).filter(|full| !name.eq_ignore_ascii_case(full)),
                name,
                value,
            }
        };
        (outputs.into_iter().map(column).collect(), given)
    }

    fn schema(&self, schema: &str) -> String {
        format!("{}{}", self.settings.views.prefix, schema.to_ascii_lowercase())
    }

    /// The name that a table has in a scope, and a condition that refuses the names that it could be mistaken for.
    fn name_and_check(&self, scope: &str, origin: &str, of_columns: &Mistakable) -> (String, String) {
        let given = self.view_names.get(scope);
        let mut mistakable = of_columns.clone();
        mistakable.extend(given.and_then(|given| given.mistakable.get(origin)).cloned().unwrap_or_default());
        let check = match mistakable.is_empty() {
            true => String::new(),
            false => {
                let names = literal(&serde_json::json!(mistakable).to_string());
                format!(" AND {}({names})", self.catalog.relation("pritok_check_names"))
            }
        };
        (given.and_then(|given| given.names.get(origin)).cloned().unwrap_or_default(), check)
    }

    fn view_of(&self, shown: &ShownTable<'_>, schema: &str, rows: &str, condition: &str) -> ViewObject {
        let (name, check) = self.name_and_check(schema, &shown.table.origin, &shown.mistakable);
        ViewObject {
            schema: self.schema(schema),
            name,
            title: shown.title.clone(),
            columns: shown.columns.clone(),
            from: format!("FROM {rows}\nWHERE {condition}{check}"),
            ..ViewObject::default()
        }
    }
}
