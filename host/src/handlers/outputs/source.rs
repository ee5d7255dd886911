//! A table as an output sends it, and the SQL for its rows.
//!
//! Each query has the table's columns as `c0`, `c1` and so on, then `stamp` and `is_deleted`. The stamp of a key never
//! goes back, so it serves as its version.

use chrono::{DateTime, Utc};
use sqlx::PgConnection;

use super::progress::TableProgress;
use crate::error::Result;
use crate::handlers::changes::{TableInfo, read_table};
use crate::handlers::{Schemas, failure};
use crate::model::quote::{ident, literal, relation, timestamptz};
use crate::model::{IS_DELETED, MERGED_ON, sha256};
use crate::postgres::run;
use crate::warehouse::marked::LiveRows;

/// The key of a mart, and of a table that has none.
const ROW_ID: &str = "pritok_id";

#[derive(Debug)]
pub struct SourceColumn {
    pub name: String,
    /// As `format_type` gives it, with no modifier.
    pub type_name: String,
    pub type_modifier: i32,
    /// False for a key that readers of the warehouse do not see either.
    pub is_shown: bool,
    /// Over the rows `t`.
    sql: String,
}

#[derive(Debug)]
pub struct SourceTable {
    pub warehouse: String,
    /// As in signals.
    pub name: String,
    /// Without its schema.
    pub bare_name: String,
    /// Quoted.
    pub relation: String,
    pub columns: Vec<SourceColumn>,
    /// Places in `columns`.
    pub key: Vec<usize>,
    /// It has no key, so each change needs a new copy.
    pub is_sent_whole: bool,
    id: i64,
    live: LiveRows,
    is_from_1c: bool,
}

impl SourceTable {
    /// The structure then stays as it is until the transaction ends.
    pub async fn lock_and_read(tx: &mut PgConnection, schemas: &Schemas, name: &str) -> Result<Self> {
        run(tx, format!("LOCK TABLE {} IN ACCESS SHARE MODE", schemas.relation(name))).await?;
        let info = read_table(tx, schemas, name).await?.ok_or_else(|| failure("its table does not exist"))?;
        if info.columns.iter().all(|column| column.name != MERGED_ON) {
            return Err(failure(format!(
                "it has no column {MERGED_ON}, so its changes cannot be followed. Send a mart over it"
            )));
        }
        Ok(Self::new(schemas, name, info))
    }

    fn new(schemas: &Schemas, name: &str, info: TableInfo) -> Self {
        let place = |name: &str| info.columns.iter().position(|column| column.name == name);
        let mut key: Vec<_> = info.key.iter().filter_map(|name| place(name)).collect();
        let is_sent_whole = key.is_empty() || key.iter().any(|at| info.columns[*at].is_nullable);
        let live =
            LiveRows::of(&schemas.warehouse, name, &info.key, info.is_from_1c, place(IS_DELETED).is_some());
        let (is_mart, mut columns) = (!info.view_columns.is_empty(), Vec::new());
        for (at, column) in info.columns.iter().enumerate() {
            let is_shown = !is_mart || at < info.view_columns.len();
            // The key of a mart follows the columns of its view, so no place changes.
            if is_shown || key.contains(&at) {
                columns.push(SourceColumn {
                    name: info.view_columns.get(at).unwrap_or(&column.name).clone(),
                    type_name: column.type_name.clone(),
                    type_modifier: column.type_modifier,
                    is_shown,
                    sql: format!("t.{}", ident(&column.name)),
                });
            }
        }
        if is_sent_whole {
            key = vec![columns.len()];
            columns.push(SourceColumn {
                name: ROW_ID.to_owned(),
                type_name: "bigint".to_owned(),
                type_modifier: -1,
                is_shown: false,
                sql: r#"row_number() OVER (ORDER BY ROW(t.*)::text COLLATE "C")"#.to_owned(),
            });
        }
        Self {
            warehouse: schemas.warehouse.clone(),
            name: name.to_owned(),
            bare_name: schemas.schema_and_table(name).1.to_owned(),
            relation: info.relation,
            columns,
            key,
            is_sent_whole,
            id: info.id,
            live,
            is_from_1c: info.is_from_1c,
        }
    }

    /// A table that was dropped and created again, or restored from a dump, has another shape too.
    pub fn shape(&self, requests: &str, progress: &TableProgress) -> String {
        let columns = self.columns.iter().map(|column| {
            (
                &column.name,
                &column.type_name,
                column.type_modifier,
                progress.wide_columns.contains(&column.name),
            )
        });
        sha256(serde_json::json!([requests, self.id, self.key, Vec::from_iter(columns)]).to_string())
    }

    fn select(&self, stamp: &str, is_deleted: &str) -> String {
        let columns = (0..).zip(&self.columns).map(|(at, column)| format!("{} AS c{at}, ", column.sql));
        format!("SELECT {}{stamp} AS stamp, {is_deleted} AS is_deleted", String::from_iter(columns))
    }

    /// When an entry that was marked for deletion is deleted, only its row in `pritok_marked_rows` changes.
    fn stamp(&self, progress: &TableProgress) -> String {
        let of_mark = if self.live.join.is_empty() { "" } else { ", m.merged_on" };
        format!("greatest(t.{MERGED_ON}{of_mark}, {})", timestamptz(progress.lowest_version))
    }

    /// The rows that exist, from the page `first` on and before the page `end`.
    pub fn live_rows(&self, progress: &TableProgress, first: i64, end: Option<i64>) -> String {
        let stamp = if self.is_sent_whole { timestamptz(progress.started_at) } else { self.stamp(progress) };
        let Self { relation, live: LiveRows { join, condition }, .. } = self;
        let mut sql = format!("{} FROM {relation} t{join} WHERE {condition}", self.select(&stamp, "false"));
        sql.extend((first > 0).then(|| format!(" AND t.ctid >= '({first},0)'")));
        sql.extend(end.map(|end| format!(" AND t.ctid < '({end},0)'")));
        sql
    }

    /// The present state of each key that has changed in the next window.
    pub fn changes(&self, progress: &TableProgress, until: Option<DateTime<Utc>>) -> String {
        let Self { relation: table, live: LiveRows { join, condition }, .. } = self;
        let in_window = |alias: &str| {
            let end = until.map(|until| format!(" AND {alias}.{MERGED_ON} <= {}", timestamptz(until)));
            format!("{alias}.{MERGED_ON} > {}{}", timestamptz(progress.sent_until), end.unwrap_or_default())
        };
        let rows = format!(
            "{} FROM {table} t{join}",
            self.select(&self.stamp(progress), &format!("NOT {condition}"))
        );
        let mut sql = format!("{rows} WHERE {}", in_window("t"));
        if !join.is_empty() {
            sql +=
                &format!("\nUNION ALL {rows} WHERE {} AND ({}) IS NOT TRUE", in_window("m"), in_window("t"));
        } else if !self.is_from_1c {
            let key = |alias: &str| {
                Vec::from_iter(self.key.iter().map(|at| format!("{alias}{}", &self.columns[*at].sql[1..])))
                    .join(", ")
            };
            // A key that exists again is sent with its row.
            sql += &format!(
                "\nUNION ALL {} FROM {} d, jsonb_populate_record(NULL::{table}, d.key) t
                 WHERE d.table_name = {} AND {} AND NOT EXISTS (SELECT FROM {table} present WHERE ({}) = ({}))",
                self.select("d.merged_on", "true"),
                relation(&self.warehouse, "pritok_deleted_rows"),
                literal(&self.name),
                in_window("d"),
                key("present"),
                key("t")
            );
        }
        sql
    }
}
