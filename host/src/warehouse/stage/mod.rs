//! One table's rows of a batch on their way into the warehouse: straight in where they are new, and
//! otherwise through a stage, which is a temporary table or, for a few, the arrays of one statement.

mod direct;
mod inline;

use chrono::{DateTime, Utc};
use sqlx::{Executor, PgConnection};

use super::batch::{EntrySet, RowKind, Spool, StagedRow, TableRows};
use super::merge::{Absent, Counts, Merge};
use crate::database::{Database, run};
use crate::error::Result;
use crate::model::names::{STAGE_ENTRY, STAGE_KIND};
use crate::model::quote::{ident, idents};
use crate::model::table::{ColumnType, IS_DELETED, MESSAGE_NO, Object, Role, Table};

pub const STAGE: &str = "pg_temp.pritok_stage";
const PRESENT: u8 = RowKind::Present as u8;
const GONE: u8 = RowKind::Gone as u8;

/// An object's share of a batch, whose entries are in `pritok_arrivals` and whose objects are locked.
pub struct Share<'a> {
    spool: &'a Spool,
    skipped: &'a EntrySet,
    new: EntrySet,
}

impl<'a> Share<'a> {
    pub async fn of(
        db: &Database,
        tx: &mut PgConnection,
        object: &Object,
        rows: &[TableRows],
        spool: &'a Spool,
        skipped: &'a EntrySet,
    ) -> Result<Self> {
        // A few rows do not pay for finding out which are new.
        let is_small = rows.iter().all(|rows| spool.len(rows.stream) <= inline::MOST_BYTES);
        let new = if is_small { EntrySet::default() } else { direct::new_entries(db, tx, object).await? };
        Ok(Self { spool, skipped, new })
    }
}

/// Each group of the rows is to replace the stored one.
pub struct Writing<'a> {
    pub table: &'a Table,
    /// Quoted.
    pub target: String,
    pub rows: TableRows,
    pub message_no: i64,
    pub stamp: DateTime<Utc>,
}

impl Writing<'_> {
    pub async fn run(&self, tx: &mut PgConnection, share: &Share<'_>) -> Result<Counts> {
        let Share { spool, skipped, new } = share;
        let (mut counts, mut left) = (Counts::default(), spool.len(self.rows.stream));
        let goes_direct = !new.is_empty() && direct::suits(tx, self).await?;
        if goes_direct {
            (counts.inserted, left) = direct::insert(tx, self, spool, new).await?;
        }
        let is_left = |entry| !(goes_direct && new.contains(entry) || skipped.contains(entry));
        if left > inline::MOST_BYTES {
            let stage = Stage::fill(tx, self.table, spool, self.rows, is_left).await?;
            let mut merge = merge_from(STAGE, self);
            // Most of these rows exist, and a probe passes over one sooner than a conflict does.
            let (key, target) = (&merge.key, &self.target);
            let same_key = format!("({}) = ({})", idents("t.", key), idents("s.", key));
            merge.insertable +=
                &format!(" AND NOT EXISTS (SELECT FROM {target} t WHERE {same_key} OFFSET 0)");
            counts += by_index(tx, async |tx| merge.run(tx).await).await?;
            stage.remove(tx).await?;
        } else if left > 0 {
            let rows = spool.gather(self.rows.stream, keeping(is_left)).await?;
            counts += inline::merge(tx, self, &rows).await?;
        }
        Ok(counts)
    }
}

/// A staged table. It is one at a time, and ends with [`Stage::remove`] or with the transaction.
pub struct Stage(());

impl Stage {
    /// Takes the rows of the entries that pass the test.
    pub async fn fill(
        tx: &mut PgConnection,
        table: &Table,
        spool: &Spool,
        rows: TableRows,
        test: impl Fn(u32) -> bool,
    ) -> Result<Self> {
        let columns: Vec<_> =
            columns(table).map(|(name, ty)| format!("{} {}", ident(name), ty.sql())).collect();
        run(tx, format!("CREATE TEMP TABLE {STAGE} ({}) ON COMMIT DROP", columns.join(", "))).await?;
        spool.copy_converted(tx, rows.stream, STAGE, keeping(test)).await?;
        if !table.key_holds_group() {
            let kinds =
                format!("SELECT ctid, {STAGE_KIND} AS was, {} AS kind FROM {STAGE}", overtaken_kind(table));
            let overtaken = format!("SELECT ctid FROM ({kinds}) kinds WHERE kind <> was");
            run(tx, format!("UPDATE {STAGE} SET {STAGE_KIND} = {GONE} WHERE ctid = ANY(ARRAY({overtaken}))"))
                .await?;
        }
        Ok(Self(()))
    }

    pub async fn remove(self, tx: &mut PgConnection) -> Result<()> {
        run(tx, format!("DROP TABLE {STAGE}")).await.map(drop)
    }
}

/// The planner knows nothing of a temporary table, and little of one that is being filled. Kept to
/// indexes, the work follows the batch and not the table.
async fn by_index<T>(
    tx: &mut PgConnection,
    work: impl AsyncFnOnce(&mut PgConnection) -> Result<T>,
) -> Result<T> {
    tx.execute("SET LOCAL enable_seqscan = off").await?;
    let outcome = work(tx).await?;
    tx.execute("SET LOCAL enable_seqscan TO DEFAULT").await?;
    Ok(outcome)
}

fn keeping(test: impl Fn(u32) -> bool) -> impl FnMut(StagedRow<'_>, &mut Vec<u8>) {
    move |row, out| {
        if test(row.entry()) {
            out.extend_from_slice(row.bytes());
        }
    }
}

/// Those of a staged row.
fn columns(table: &Table) -> impl Iterator<Item = (&str, ColumnType)> {
    let own = [
        (STAGE_ENTRY, ColumnType::Integer),
        (STAGE_KIND, ColumnType::SmallInt),
        (IS_DELETED, ColumnType::Boolean),
    ];
    own.into_iter().chain(table.columns.iter().map(|column| (column.name.as_str(), column.ty)))
}

/// SQL for a row's kind where two entries can claim one row, which has passed from one to the other:
/// the later has it.
fn overtaken_kind(table: &Table) -> String {
    let latest =
        format!("max({STAGE_ENTRY}) OVER (PARTITION BY {STAGE_KIND}, {})", idents("", table.key_names()));
    format!(
        "CASE WHEN {STAGE_KIND} = {PRESENT} AND {STAGE_ENTRY} < {latest} THEN {GONE} ELSE {STAGE_KIND} END"
    )
}

fn merge_from<'a>(stage: &str, writing: &Writing<'a>) -> Merge<'a> {
    let table = writing.table;
    let group = table.group_names();
    let one_row_a_group = table.key_holds_group() && table.key.len() == table.group_len;
    let only_gone = if one_row_a_group { format!("WHERE {STAGE_KIND} = {GONE}") } else { String::new() };
    let absent = Absent {
        scope: format!(
            "({}) IN (SELECT {} FROM {stage} {only_gone})",
            idents("t.", &group),
            idents("", &group)
        ),
        cleared: table.value_names(|role| role == Role::Resource),
    };
    let mut compared = table.value_names(|role| role != Role::Version);
    compared.push(IS_DELETED);
    Merge {
        target: writing.target.clone(),
        stage: stage.to_owned(),
        key: table.key_names(),
        compared,
        carried: table.value_names(|role| role == Role::Version),
        constants: vec![(MESSAGE_NO, writing.message_no.to_string())],
        present: format!("s.{STAGE_KIND} = {PRESENT}"),
        insertable: format!("s.{STAGE_KIND} <> {GONE}"),
        absent: (writing.rows.has_gone || !one_row_a_group).then_some(absent),
        stamp: writing.stamp,
    }
}
