//! A few rows travel as the arrays of one statement. That spares making and dropping a table, and the
//! planner knows how few they are: of a new table it would assume a thousand, and scan the target.

use sqlx::encode::IsNull;
use sqlx::error::BoxDynError;
use sqlx::postgres::types::Oid;
use sqlx::postgres::{PgArgumentBuffer, PgTypeInfo};
use sqlx::{AssertSqlSafe, Encode, PgConnection, Postgres, Row, Type};

use super::{Writing, columns, merge_from, overtaken_kind};
use crate::error::Result;
use crate::model::copy;
use crate::model::names::STAGE_KIND;
use crate::model::quote::{ident, idents};
use crate::model::table::{ColumnType, Table};
use crate::warehouse::merge::Counts;

/// Beyond it a temporary table is faster.
pub const MOST_BYTES: u64 = 128 << 10;

/// One column, in PostgreSQL's binary form of an array.
struct Array {
    oid: u32,
    bytes: Vec<u8>,
}

impl Type<Postgres> for Array {
    fn type_info() -> PgTypeInfo {
        PgTypeInfo::with_name("anyarray")
    }
}

impl Encode<'_, Postgres> for Array {
    fn encode_by_ref(&self, out: &mut PgArgumentBuffer) -> Result<IsNull, BoxDynError> {
        out.extend_from_slice(&self.bytes);
        Ok(IsNull::No)
    }

    fn produces(&self) -> Option<PgTypeInfo> {
        Some(PgTypeInfo::with_oid(Oid(self.oid)))
    }
}

/// An element of an array is written just as a field of a `COPY` row is.
fn arrays(table: &Table, rows: &[u8]) -> Vec<Array> {
    let count = copy::rows(rows).count();
    let empty = |(_, ty): (&str, ColumnType)| {
        let (element, oid) = ty.oids();
        let mut bytes = Vec::new();
        copy::array_head(&mut bytes, element, count);
        Array { oid, bytes }
    };
    let mut arrays: Vec<_> = columns(table).map(empty).collect();
    for row in copy::rows(rows) {
        arrays
            .iter_mut()
            .zip(copy::fields(row))
            .for_each(|(array, field)| array.bytes.extend_from_slice(field));
    }
    arrays
}

pub async fn merge(tx: &mut PgConnection, writing: &Writing<'_>, rows: &[u8]) -> Result<Counts> {
    let table = writing.table;
    let unnested: Vec<_> = columns(table)
        .zip(1..)
        .map(|((name, _), place)| format!("unnest(${place}) AS {}", ident(name)))
        .collect();
    let mut stage = format!("SELECT {}", unnested.join(", "));
    if !table.key_holds_group() {
        let others = idents("", columns(table).map(|(name, _)| name).filter(|name| *name != STAGE_KIND));
        stage = format!("SELECT {} AS {STAGE_KIND}, {others} FROM ({stage}) sent", overtaken_kind(table));
    }
    let statement = merge_from("pritok_inline", writing).in_one_statement(&stage);
    let query = sqlx::query(AssertSqlSafe(statement)).persistent(false);
    let counts =
        arrays(table, rows).into_iter().fold(query, |query, array| query.bind(array)).fetch_one(tx).await?;
    let count = |name| counts.try_get(name).map(i64::unsigned_abs);
    Ok(Counts { inserted: count("inserted")?, updated: count("updated")?, deleted: count("deleted")? })
}
