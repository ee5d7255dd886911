//! What a handler reads and writes, and how it is rebuilt.

use std::time::Duration;

use serde::Serialize;

use super::call::TARGET_SCHEMA;
use crate::model::{CLASSES, Crontab, MAX_NAME_BYTES, database_name};

const MAX_NAME: usize = 200;

/// `wit/plugin.wit` explains the fields that a plugin sets.
#[derive(Debug, Clone, Default)]
pub struct Description {
    pub name: String,
    pub version: String,
    pub summary: String,
    pub on: Vec<String>,
    pub writes: Vec<String>,
    pub indexes: Vec<Index>,
    pub on_full_load: bool,
    pub min_interval: Duration,
    pub rebuild: RebuildMode,
    pub revision: String,
    pub hosts: Vec<String>,
    /// It is also called at these times, without a change.
    pub timetable: Option<Crontab>,
    /// It asks for its own calls with `call_at`.
    pub has_timer: bool,
    /// It is a mart from an SQL file. Its `writes` is a view, and it manages the tables behind that itself.
    pub is_mart: bool,
    /// It only stands for a handler that can be loaded once the tables in `on` exist, and is never called.
    pub is_waiting: bool,
    /// For an output: the names and patterns that `on` was chosen by. It keeps its own progress for each table.
    pub output_tables: Option<Vec<String>>,
}

#[derive(Debug, Clone)]
pub struct Index {
    pub table: String,
    pub columns: Vec<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RebuildMode {
    #[default]
    Whole,
    Blocks,
    Never,
}

impl Description {
    pub fn is_output(&self) -> bool {
        self.output_tables.is_some()
    }

    pub(super) fn check(&self) -> Result<(), String> {
        let name = &self.name;
        if name.trim().is_empty() || name.len() > MAX_NAME || name.contains(char::is_control) {
            return Err(format!(
                "{name:?} is not a valid handler name: use 1 to {MAX_NAME} bytes of plain text"
            ));
        }
        if self.is_output() {
            return Ok(());
        }
        if self.on.is_empty() && self.timetable.is_none() && !self.has_timer {
            let advice = "if it takes its tables from settings, give it a [[handler]] in pritok.toml";
            return Err(format!("{name} names no table in `on`; {advice}"));
        }
        // A mart can read a view with a name from 1C, such as `Документ.Заказ`.
        let is_view = |table: &&String| {
            self.is_mart && CLASSES.iter().any(|(_, class, _)| table.starts_with(&format!("{class}.")))
        };
        for table in self.on.iter().filter(|table| !is_view(table)) {
            let place = if self.is_mart { "" } else { " in `on`" };
            check_source(table).map_err(|why| format!("{table:?}{place} {why}"))?;
        }
        if let Some(table) = self.writes.iter().find(|table| !is_name(table)) {
            return Err(format!("{table:?} in `writes` must have no schema and 1 to {MAX_NAME_BYTES} bytes"));
        }
        let is_valid = |index: &&Index| {
            (self.on.contains(&index.table) || self.is_mart)
                && !index.columns.is_empty()
                && index.columns.iter().all(|column| is_name(column) || self.is_mart)
        };
        match self.indexes.iter().find(|index| !is_valid(index)) {
            Some(index) => {
                Err(format!("the index on {:?} needs columns, and its table must be in `on`", index.table))
            }
            None => Ok(()),
        }
    }
}

fn is_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && !name.contains(|letter: char| letter == '.' || letter.is_control())
}

/// A 1C name would match no table, and the handler would wait for ever. A mart may be named in Russian.
fn check_source(table: &str) -> Result<(), String> {
    if let Some((class, object)) = table.split_once(['_', '.'])
        && let Some((class, ..)) = CLASSES.iter().find(|(odata, russian, _)| [*odata, *russian].contains(&class))
        // Released handlers may have marts with such names.
        && !["DocumentJournal", "ExchangePlan"].contains(class)
        && let name = database_name(&format!("{class}_{}", object.replace('.', "_")))
        && name != table
    {
        return Err(format!("is a 1C name; write the table's name, {name}"));
    }
    let (schema, name) = table.rsplit_once('.').unwrap_or((TARGET_SCHEMA, table));
    match is_name(name) && !schema.is_empty() && !schema.contains(char::is_control) {
        true => Ok(()),
        false => Err("is not a valid table name: write table or schema.table".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_1c_name_is_refused_with_the_name_of_its_table() {
        for (table, hint) in [
            ("Catalog_Номенклатура", "Catalog_Nomenklatura"),
            ("Справочник.Номенклатура", "Catalog_Nomenklatura"),
            ("Document.ЗаказКлиента.Товары", "Document_ZakazKlienta_Tovary"),
        ] {
            assert!(check_source(table).unwrap_err().ends_with(hint), "{table}");
        }
        for table in [
            "Catalog_Nomenklatura",
            "Продажи",
            "ЖурналДокументов_Итоги",
            "marts.Sales",
            "{target_schema}.Sales",
        ] {
            assert_eq!(check_source(table), Ok(()));
        }
        assert!(check_source("marts.").is_err());
    }
}
