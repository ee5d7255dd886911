//! The tables that an output can send, and those that its `tables` name.

use serde::Deserialize;

use crate::error::Result;
use crate::model::NameList;
use crate::postgres::{Database, rows, with_timeout};

/// The tables of sources and handlers that exist, in the order of their names.
#[derive(Default)]
pub struct SendableTables(Vec<SendableTable>);

#[derive(Deserialize)]
struct SendableTable {
    /// As in signals.
    name: String,
    /// Its name in 1C or SQL Server. That of a mart has its schema, unless that is the warehouse's.
    origin: String,
    bare_name: String,
}

impl SendableTables {
    pub async fn read(db: &Database) -> Result<Self> {
        let query = r"
            SELECT DISTINCT ON (name) name, origin, relname AS bare_name
            FROM (SELECT name, origin FROM pritok_names WHERE scope = ''
                  UNION ALL SELECT name, source FROM pritok_targets
                  UNION ALL SELECT mart, mart FROM handlers_1c, unnest(writes_to) AS mart) known
                 JOIN pg_namespace n ON nspname = coalesce(substring(name FROM '^(.*)\.')::name, current_schema())
                 JOIN pg_class ON relnamespace = n.oid AND relname = substring(name FROM '[^.]*$')::name
            ORDER BY name";
        with_timeout(rows(db, query)).await.map(Self)
    }

    /// Their names in signals.
    pub fn matching(&self, typed: &[String]) -> Vec<String> {
        let list = NameList::new(typed.iter().map(String::as_str));
        let matching = self.0.iter().filter(|table| list.has(&table.origin, &table.bare_name));
        matching.map(|table| table.name.clone()).collect()
    }

    /// The items that match no table.
    pub fn unmatched(&self, typed: &[String]) -> Vec<String> {
        let list = NameList::new(typed.iter().map(String::as_str));
        let names = self.0.iter().map(|table| (table.origin.as_str(), table.bare_name.as_str()));
        list.unmatched(names).into_iter().map(str::to_owned).collect()
    }
}
