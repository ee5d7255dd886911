//! One copy of a table in ClickHouse: its names, its statements and its rows. No I/O.

use super::client::{ident, literal};
use super::types::{DateRange, Kind, Unfit};
use crate::config::ClickHouseSettings;
use crate::handlers::failure;
use crate::handlers::outputs::progress::TableProgress;
use crate::handlers::outputs::receiver::{Batch, SendError, SendResult, VERSION};
use crate::handlers::outputs::source::SourceTable;
use crate::model::{copy, sha256};

const DELETED: &str = "pritok_deleted";
const SHARD: &str = "_shard";

struct Column {
    name: String,
    /// The name in the warehouse.
    source_name: String,
    kind: Kind,
    /// Over the rows `s`.
    sql: String,
}

/// A stored row is its key, its version, the mark of a deleted row, and then its other values, which can all be NULL.
pub struct Layout<'a> {
    settings: &'a ClickHouseSettings,
    table: &'a SourceTable,
    pub view: String,
    /// The names of all copies of this table begin with it.
    pub prefix: String,
    /// The table that takes the inserts.
    pub copy: String,
    key: Vec<Column>,
    values: Vec<Column>,
}

impl<'a> Layout<'a> {
    pub fn new(
        settings: &'a ClickHouseSettings,
        output: &str,
        table: &'a SourceTable,
        progress: &TableProgress,
    ) -> Self {
        let column = |at: usize| {
            let source = &table.columns[at];
            let (kind, cast) = Kind::of(source, progress.wide_columns.contains(&source.name));
            Column {
                name: source.name.clone(),
                source_name: source.name.clone(),
                kind,
                sql: format!("s.c{at}{cast}"),
            }
        };
        // A key cannot be NULL, as the empty date must be. So such a column is stored twice.
        let key = table.key.iter().map(|&at| match column(at) {
            date if date.kind.is_date() => {
                Column { name: format!("pritok_key_{at}"), kind: Kind::Micros, ..date }
            }
            other => other,
        });
        let values = (0..table.columns.len()).map(|at| (at, column(at)));
        let values = values.filter(|(at, column)| column.kind.is_date() || !table.key.contains(at));
        let owner = sha256([&settings.database, &table.warehouse, output, &table.name].join("\0"));
        let prefix = format!("pritok_{}_", &owner[..12]);
        Self {
            settings,
            table,
            view: table.bare_name.clone(),
            copy: format!("{prefix}{}", progress.started_at.timestamp_micros()),
            prefix,
            key: key.collect(),
            values: values.map(|(_, column)| column).collect(),
        }
    }

    /// The copy that a table belongs to.
    pub fn copy_of(table: &str) -> &str {
        table.trim_end_matches(SHARD)
    }

    pub fn has_dates(&self) -> bool {
        self.values.iter().any(|column| column.kind.is_date())
    }

    fn relation(&self, name: &str) -> String {
        format!("{}.{}", ident(&self.settings.database), ident(name))
    }

    fn on_cluster(&self) -> String {
        self.settings
            .cluster
            .as_ref()
            .map(|cluster| format!(" ON CLUSTER {}", ident(cluster)))
            .unwrap_or_default()
    }

    fn stored_names(&self) -> String {
        let names = |columns: &[Column]| Vec::from_iter(columns.iter().map(|column| ident(&column.name)));
        [names(&self.key), vec![VERSION.to_owned(), DELETED.to_owned()], names(&self.values)]
            .concat()
            .join(", ")
    }

    pub fn list_tables(&self) -> String {
        format!(
            "SELECT name, engine, create_table_query FROM system.tables
             WHERE database = {} AND (name = {} OR position(name, {}) = 1) ORDER BY name",
            literal(&self.settings.database),
            literal(&self.view),
            literal(&self.prefix)
        )
    }

    pub fn create_database(&self) -> String {
        format!("CREATE DATABASE IF NOT EXISTS {}{}", ident(&self.settings.database), self.on_cluster())
    }

    pub fn create_tables(&self, table_settings: &[(&str, &str)]) -> Vec<String> {
        let key = self.key.iter().map(|column| format!("{} {}", ident(&column.name), column.kind.name()));
        let values = self
            .values
            .iter()
            .map(|column| format!("{} Nullable({})", ident(&column.name), column.kind.name()));
        let columns = key.chain([format!("{VERSION} Int64"), format!("{DELETED} UInt8")]).chain(values);
        let columns = Vec::from_iter(columns).join(", ");
        let create = |name: &str, engine: String| {
            format!(
                "CREATE TABLE IF NOT EXISTS {}{} ({columns}) ENGINE = {engine}",
                self.relation(name),
                self.on_cluster()
            )
        };
        let key = Vec::from_iter(self.key.iter().map(|column| ident(&column.name)));
        let mut order = format!("ORDER BY ({})", key.join(", "));
        for (at, (name, value)) in table_settings.iter().enumerate() {
            order += &format!("{} {name} = {value}", if at == 0 { " SETTINGS" } else { "," });
        }
        let Some(cluster) = &self.settings.cluster else {
            return vec![create(&self.copy, format!("ReplacingMergeTree({VERSION}) {order}"))];
        };
        let (shard, database) = (format!("{}{SHARD}", self.copy), literal(&self.settings.database));
        let path = format!("'/clickhouse/tables/{{shard}}/{shard}', '{{replica}}'");
        // By the text of the key, which every type has.
        let texts = Vec::from_iter(key.iter().map(|name| format!("toString({name})"))).join(", ");
        vec![
            create(&shard, format!("ReplicatedReplacingMergeTree({path}, {VERSION}) {order}")),
            create(
                &self.copy,
                format!("Distributed({}, {database}, '{shard}', cityHash64({texts}))", literal(cluster)),
            ),
        ]
    }

    pub fn drop_table(&self, name: &str) -> String {
        format!("DROP TABLE IF EXISTS {}{}", self.relation(name), self.on_cluster())
    }

    fn live_rows(&self, columns: &str) -> String {
        format!("SELECT {columns} FROM {} FINAL WHERE {DELETED} = 0", self.relation(&self.copy))
    }

    pub fn create_view(&self, replaces: bool) -> String {
        let shown =
            self.table.columns.iter().filter(|column| column.is_shown).map(|column| ident(&column.name));
        let (create, rows) = (
            if replaces { "CREATE OR REPLACE" } else { "CREATE" },
            self.live_rows(&Vec::from_iter(shown).join(", ")),
        );
        format!("{create} VIEW {}{} AS {rows}", self.relation(&self.view), self.on_cluster())
    }

    pub fn insert(&self) -> String {
        format!("INSERT INTO {} ({}) FORMAT RowBinary", self.relation(&self.copy), self.stored_names())
    }

    pub fn select_stored(&self) -> String {
        format!("{} FORMAT RowBinary", self.live_rows(&self.stored_names()))
    }

    pub fn select_list(&self) -> String {
        let key = self.key.iter().map(|column| column.sql.as_str());
        let values = self.values.iter().map(|column| column.sql.as_str());
        Vec::from_iter(key.chain(["s.stamp", "s.is_deleted"]).chain(values)).join(", ")
    }

    pub fn encode(&self, row: &[u8], dates: DateRange, batch: &mut Batch) -> SendResult<()> {
        let (mut fields, out) = (copy::values(row), &mut batch.bytes);
        let start = out.len();
        for (column, value) in self.key.iter().zip(&mut fields) {
            column
                .kind
                .write(value.unwrap_or_default(), dates, out)
                .map_err(|why| unfit(column, "the key", why))?;
        }
        let (key_end, stamp, is_deleted) =
            (out.len(), fields.next().flatten(), fields.next() == Some(Some(&[1])));
        let _ = Kind::Micros.write(stamp.unwrap_or_default(), dates, out);
        out.push(is_deleted.into());
        for (column, value) in self.values.iter().zip(fields) {
            let value = value.filter(|value| !is_deleted && !column.kind.is_empty_date(value));
            out.push(value.is_none().into());
            if let Some(Err(why)) = value.map(|value| column.kind.write(value, dates, out)) {
                return Err(unfit(column, &format!("the row {}", self.key_text(&out[start..key_end])), why));
            }
        }
        batch.end_row(key_end, is_deleted);
        Ok(())
    }

    /// Takes the whole rows off the start of a reply to [`Self::select_stored`].
    pub fn take_rows(&self, unread: &mut Vec<u8>) -> Batch {
        let (mut batch, mut rest) = (Batch::default(), unread.as_slice());
        while let Some((key, value, after)) = self.split_row(rest) {
            batch.add(key, Some(value));
            rest = after;
        }
        unread.drain(..unread.len() - rest.len());
        batch
    }

    fn split_row<'b>(&self, row: &'b [u8]) -> Option<(&'b [u8], &'b [u8], &'b [u8])> {
        let mut rest = row;
        self.key.iter().try_for_each(|column| column.kind.take(&mut rest).map(drop))?;
        let key_end = row.len() - rest.len();
        rest.split_off(..size_of::<i64>() + size_of::<u8>())?;
        for column in &self.values {
            if *rest.split_off_first()? == 0 {
                column.kind.take(&mut rest)?;
            }
        }
        Some((&row[..key_end], &row[key_end..row.len() - rest.len()], rest))
    }

    pub fn key_text(&self, mut key: &[u8]) -> String {
        let part = |Column { source_name, kind, .. }: &Column| {
            Some(format!("{source_name} = {}", kind.text(kind.take(&mut key)?)))
        };
        Vec::from_iter(self.key.iter().map_while(part)).join(", ")
    }
}

fn unfit(column: &Column, place: &str, why: Unfit) -> SendError {
    let name = &column.source_name;
    match why {
        Unfit::NeedsWideDecimal => SendError::NarrowColumn(name.clone()),
        Unfit::Value(value, why) => SendError::Table(failure(format!(
            "the value {value} of {name} in {place} does not fit. {why}. Correct the value, or send a mart that changes it"
        ))),
    }
}
