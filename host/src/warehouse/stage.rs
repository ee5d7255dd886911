//! One table's rows of a batch: into a temporary table, and from there into the warehouse.

use chrono::{DateTime, Utc};
use sqlx::PgConnection;

use super::batch::{RowKind, Spool, TableRows};
use super::merge::{Absent, Merge};
use crate::database::{Database, run};
use crate::error::Result;
use crate::model::names::{STAGE_ENTRY, STAGE_KIND};
use crate::model::quote::{ident, idents};
use crate::model::table::{IS_DELETED, MESSAGE_NO, Role, Table};

pub const STAGE: &str = "pg_temp.pritok_stage";

/// A staged table. It is one at a time, and ends with [`Stage::remove`] or with the transaction.
pub struct Stage<'a> {
    table: &'a Table,
    has_gone: bool,
}

impl<'a> Stage<'a> {
    /// `any_skipped` says whether `pritok_arrivals` marks any entry as skipped.
    pub async fn fill(
        tx: &mut PgConnection,
        table: &'a Table,
        spool: &Spool,
        rows: TableRows,
        any_skipped: bool,
    ) -> Result<Self> {
        let columns: String = table
            .columns
            .iter()
            .map(|column| format!(", {} {}", ident(&column.name), column.ty.sql()))
            .collect();
        let own = format!("{STAGE_ENTRY} integer, {STAGE_KIND} smallint, {IS_DELETED} boolean");
        run(tx, format!("CREATE TEMP TABLE {STAGE} ({own}{columns}) ON COMMIT DROP")).await?;
        spool.copy_into(tx, rows.stream, STAGE).await?;
        if any_skipped {
            let skipped = "SELECT entry FROM pritok_arrivals WHERE skipped";
            run(tx, format!("DELETE FROM {STAGE} WHERE {STAGE_ENTRY} IN ({skipped})")).await?;
        }
        if !table.key_holds_group() {
            // Two entries can claim one row, which has passed from one to the other: the later has it.
            let key = idents("", table.key_names());
            let ranked = format!(
                "SELECT ctid, rank() OVER (PARTITION BY {key} ORDER BY {STAGE_ENTRY} DESC) AS place
                 FROM {STAGE} WHERE {STAGE_KIND} = {}",
                RowKind::Present as u8
            );
            let earlier = format!("SELECT ctid FROM ({ranked}) ranked WHERE place > 1");
            let gone = RowKind::Gone as u8;
            run(tx, format!("UPDATE {STAGE} SET {STAGE_KIND} = {gone} WHERE ctid = ANY(ARRAY({earlier}))"))
                .await?;
        }
        Ok(Self { table, has_gone: rows.has_gone })
    }

    /// Each staged group replaces the stored one.
    pub fn merge(&self, db: &Database, message_no: i64, stamp: DateTime<Utc>) -> Merge<'a> {
        let table = self.table;
        let group = table.group_names();
        let one_row_a_group = table.key_holds_group() && table.key.len() == table.group_len;
        let only_gone = if one_row_a_group {
            format!("WHERE {STAGE_KIND} = {}", RowKind::Gone as u8)
        } else {
            String::new()
        };
        let absent = Absent {
            scope: format!(
                "({}) IN (SELECT {} FROM {STAGE} {only_gone})",
                idents("t.", &group),
                idents("", &group)
            ),
            cleared: table.value_names(|role| role == Role::Resource),
        };
        let mut compared = table.value_names(|role| role != Role::Version);
        compared.push(IS_DELETED);
        Merge {
            target: db.relation(&table.name),
            stage: STAGE.to_owned(),
            key: table.key_names(),
            compared,
            carried: table.value_names(|role| role == Role::Version),
            constants: vec![(MESSAGE_NO, message_no.to_string())],
            present: format!("s.{STAGE_KIND} = {}", RowKind::Present as u8),
            insertable: format!("s.{STAGE_KIND} <> {}", RowKind::Gone as u8),
            absent: (self.has_gone || !one_row_a_group).then_some(absent),
            stamp,
        }
    }

    pub async fn remove(self, tx: &mut PgConnection) -> Result<()> {
        run(tx, format!("DROP TABLE {STAGE}")).await.map(drop)
    }
}
