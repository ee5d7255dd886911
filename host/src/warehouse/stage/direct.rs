//! Rows of a group that the table does not have are compared with nothing, so they go straight in
//! by `COPY`. The object's lock keeps other writers from adding the group meanwhile.

use sqlx::PgConnection;

use super::Writing;
use crate::error::Result;
use crate::model::copy;
use crate::model::quote::{ident, idents, literal};
use crate::model::table::{ColumnType, INSERTED_ON, IS_DELETED, MERGED_ON, MESSAGE_NO, Object};
use crate::warehouse::batch::{EntrySet, RowKind, Spool, StagedRow};

/// The entries whose rows can go this way.
pub async fn new_entries(tx: &mut PgConnection, writing: &Writing<'_>, object: &Object) -> Result<EntrySet> {
    let table = writing.table;
    // Equal keys are told here by their text, which for JSON can differ.
    let has_plain_key = table.key.iter().all(|at| table.columns[*at].ty != ColumnType::Jsonb);
    if !table.key_holds_group() || !has_plain_key || !takes_binary_copy(tx, writing).await? {
        return Ok(EntrySet::default());
    }
    let same_group = object.key_columns().into_iter().zip(1..).map(|((at, _), place)| {
        let column = &table.columns[at];
        format!(r#"t.{} = (a.key[{place}] COLLATE "default")::{}"#, ident(&column.name), column.ty.sql())
    });
    let query = format!(
        "SELECT entry FROM pritok_arrivals a WHERE object = {} AND fault IS NULL AND NOT skipped
         AND NOT EXISTS (SELECT FROM {} t WHERE {})",
        literal(&object.name),
        writing.target,
        same_group.collect::<Vec<_>>().join(" AND ")
    );
    EntrySet::select(tx, &query).await
}

/// The columns of a row as it is sent, with their types.
fn columns<'a>(writing: &Writing<'a>) -> impl Iterator<Item = (&'a str, &'static str)> {
    let own = writing.table.columns.iter().map(|column| (column.name.as_str(), column.ty.sql()));
    let marks = [(MESSAGE_NO, "bigint"), (MERGED_ON, "timestamptz"), (INSERTED_ON, "timestamptz")];
    [(IS_DELETED, "boolean")].into_iter().chain(own).chain(marks)
}

/// Unlike `INSERT`, it converts no type, follows no rule, and is refused under row security.
async fn takes_binary_copy(tx: &mut PgConnection, writing: &Writing<'_>) -> Result<bool> {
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
