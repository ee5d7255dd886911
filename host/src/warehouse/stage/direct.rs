//! Rows of a group that the table does not have are compared with nothing, so they go straight in
//! by `COPY`. The object's lock keeps other writers from adding the group meanwhile.

use sqlx::PgConnection;

use super::{Writing, by_index};
use crate::database::Database;
use crate::error::Result;
use crate::model::copy;
use crate::model::quote::{ident, idents, literal};
use crate::model::table::{ColumnType, INSERTED_ON, IS_DELETED, MERGED_ON, MESSAGE_NO, Object};
use crate::warehouse::batch::{EntrySet, RowKind, Spool, StagedRow};

/// The object's entries that none of its tables has a row of.
pub async fn new_entries(db: &Database, tx: &mut PgConnection, object: &Object) -> Result<EntrySet> {
    let absences = object.tables.iter().map(|table| {
        let same_group = object.key_columns().into_iter().zip(1..).map(|((at, _), place)| {
            let column = &table.columns[at];
            format!(r#"t.{} = (a.key[{place}] COLLATE "default")::{}"#, ident(&column.name), column.ty.sql())
        });
        let same_group = same_group.collect::<Vec<_>>().join(" AND ");
        format!("NOT EXISTS (SELECT FROM {} t WHERE {same_group} OFFSET 0)", db.relation(&table.name))
    });
    let query = format!(
        "SELECT entry FROM pritok_arrivals a
         WHERE CASE WHEN object = {} AND fault IS NULL AND NOT skipped THEN {} END",
        literal(&object.name),
        absences.collect::<Vec<_>>().join(" AND ")
    );
    by_index(tx, async |tx| EntrySet::select(tx, &query).await).await
}

/// The columns of a row as it is sent, with their types.
fn columns<'a>(writing: &Writing<'a>) -> impl Iterator<Item = (&'a str, &'static str)> {
    let own = writing.table.columns.iter().map(|column| (column.name.as_str(), column.ty.sql()));
    let marks = [(MESSAGE_NO, "bigint"), (MERGED_ON, "timestamptz"), (INSERTED_ON, "timestamptz")];
    [(IS_DELETED, "boolean")].into_iter().chain(own).chain(marks)
}

/// Whether the rows of new entries can go this way into the table.
pub async fn suits(tx: &mut PgConnection, writing: &Writing<'_>) -> Result<bool> {
    let table = writing.table;
    // Equal keys were told by their text, which for JSON can differ.
    if !table.key_holds_group() || table.key.iter().any(|at| table.columns[*at].ty == ColumnType::Jsonb) {
        return Ok(false);
    }
    // Unlike INSERT, a binary COPY converts no type, follows no rule, and is refused under row security.
    let (names, types): (Vec<_>, Vec<_>) = columns(writing).unzip();
    let fits = sqlx::query_scalar(
        "SELECT count(*) = cardinality($2) FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
         WHERE c.oid = $1::text::regclass AND NOT relhasrules AND NOT relrowsecurity
           AND (attname, atttypid) IN (SELECT * FROM unnest($2::text[]::name[], $3::text[]::regtype[]))",
    );
    Ok(fits.bind(&writing.target).bind(names).bind(types).fetch_one(tx).await?)
}

/// Gives the number of rows inserted, and the bytes of the other entries' rows.
pub async fn insert(
    tx: &mut PgConnection,
    writing: &Writing<'_>,
    spool: &Spool,
    entries: &EntrySet,
) -> Result<(u64, u64)> {
    let mut marks = Vec::new();
    copy::bytes(&mut marks, &writing.message_no.to_be_bytes());
    (0..2).for_each(|_| copy::timestamp(&mut marks, writing.stamp.naive_utc()));
    let (width, mut left) = (columns(writing).count(), 0);
    let target = format!("{} ({})", writing.target, idents("", columns(writing).map(|(name, _)| name)));
    let convert = |row: StagedRow<'_>, out: &mut Vec<u8>| {
        if !entries.contains(row.entry()) {
            left += row.bytes().len() as u64;
        } else if !row.is(RowKind::Gone) {
            copy::row(out, width);
            out.extend_from_slice(row.flag_and_columns());
            out.extend_from_slice(&marks);
        }
    };
    let inserted = spool.copy_converted(tx, writing.rows.stream, &target, convert).await?;
    Ok((inserted, left))
}
