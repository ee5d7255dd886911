//! SQL about the stored groups of an object: the rows that belong to each of its entries.

use chrono::NaiveDateTime;

use super::merge::unmarked;
use crate::model::quote::{ident, literal};
use crate::model::{Object, Period, REF_KEY, Role, TIME_FORMAT, Table, as_text};
use crate::postgres::Database;

/// A query for the `key` of each group that is not known to be deleted, lies
/// in the period, and meets `condition`. The alias of the rows is `t`.
pub fn existing(db: &Database, object: &Object, period: &Period, condition: &str) -> String {
    // Only the object's own table has the date. A whole load also finds parts left without an owner.
    let tables = if period.is_whole() { &object.tables[..] } else { &object.tables[..1] };
    let keys_where = |table: &Table, test: String| {
        let (key, relation) = (entry_key(object, table), db.relation(&table.name));
        format!("SELECT {key} AS key FROM {relation} t WHERE {test} AND {condition}{}", within(table, period))
    };
    let keys = tables
        .iter()
        .map(|table| keys_where(table, unmarked(&table.value_names(|role| role == Role::Resource))));
    let keys = keys.chain(object.has_reference_key().then(|| {
        let marked = "SELECT ref FROM pritok_marked_rows WHERE lines > 0 AND table_name =";
        keys_where(&tables[0], format!("t.{} IN ({marked} {})", ident(REF_KEY), literal(&tables[0].name)))
    }));
    format!("SELECT DISTINCT key FROM ({}) rows", keys.collect::<Vec<_>>().join(" UNION ALL "))
}

fn entry_key(object: &Object, table: &Table) -> String {
    let columns = object.key_columns().into_iter().map(|(at, _)| &table.columns[at]);
    let values: Vec<_> =
        columns.map(|own| as_text(&format!("t.{}", ident(&own.name)), own.ty.sql())).collect();
    format!("ARRAY[{}] COLLATE \"C\"", values.join(", "))
}

fn within(table: &Table, period: &Period) -> String {
    let Some(date) = table.columns.iter().find(|column| Some(&column.origin) == period.field.as_ref()) else {
        return String::new();
    };
    let bound = |test: &str, time: Option<NaiveDateTime>| {
        time.map(|time| format!(" AND t.{} {test} '{}'", ident(&date.name), time.format(TIME_FORMAT)))
    };
    [bound(">=", period.from), bound("<", period.until)].into_iter().flatten().collect()
}
