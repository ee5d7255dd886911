//! SQL Server's types.

use crate::{Result, unknown};

#[rustfmt::skip]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Base {
    Bit, TinyInt, SmallInt, Int, BigInt, Real, Float, Decimal, Numeric, Money, SmallMoney,
    Char, VarChar, Text, NChar, NVarChar, NText, Xml, Binary, VarBinary, Image, RowVersion, Guid,
    Date, Time, SmallDateTime, DateTime, DateTime2, DateTimeOffset, Variant, Hierarchy, Geometry, Geography, Vector,
}

use Base::*;

/// The rows of `sys.types`: name, `system_type_id` and `user_type_id`.
#[rustfmt::skip]
pub const CATALOG: [(Base, &str, i64, i64); 34] = [
    (Image, "image", 34, 34), (Text, "text", 35, 35), (Guid, "uniqueidentifier", 36, 36), (Date, "date", 40, 40),
    (Time, "time", 41, 41), (DateTime2, "datetime2", 42, 42), (DateTimeOffset, "datetimeoffset", 43, 43),
    (TinyInt, "tinyint", 48, 48), (SmallInt, "smallint", 52, 52), (Int, "int", 56, 56),
    (SmallDateTime, "smalldatetime", 58, 58), (Real, "real", 59, 59), (Money, "money", 60, 60),
    (DateTime, "datetime", 61, 61), (Float, "float", 62, 62), (Variant, "sql_variant", 98, 98), (NText, "ntext", 99, 99),
    (Bit, "bit", 104, 104), (Decimal, "decimal", 106, 106), (Numeric, "numeric", 108, 108),
    (SmallMoney, "smallmoney", 122, 122), (BigInt, "bigint", 127, 127), (Hierarchy, "hierarchyid", 240, 128),
    (Geometry, "geometry", 240, 129), (Geography, "geography", 240, 130), (VarBinary, "varbinary", 165, 165),
    (VarChar, "varchar", 167, 167), (Binary, "binary", 173, 173), (Char, "char", 175, 175),
    (RowVersion, "timestamp", 189, 189), (NVarChar, "nvarchar", 231, 231), (NChar, "nchar", 239, 239),
    (Xml, "xml", 241, 241), (Vector, "vector", 165, 255),
];

pub const MAX: i32 = -1;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Type {
    pub base: Base,
    /// In characters or bytes, or [`MAX`].
    pub length: i32,
    pub precision: u8,
    pub scale: u8,
    pub case_sensitive: bool,
}

impl From<Base> for Type {
    fn from(base: Base) -> Self {
        let (precision, scale) = match base {
            Decimal | Numeric => (18, 0),
            Money => (19, 4),
            SmallMoney => (10, 4),
            Time | DateTime2 | DateTimeOffset => (0, 7),
            _ => (0, 0),
        };
        Self {
            base,
            length: if base == RowVersion { 8 } else { MAX },
            precision,
            scale,
            case_sensitive: false,
        }
    }
}

impl Type {
    /// `sizes` are the numbers in brackets after the name.
    pub fn named(name: &str, sizes: &[i32]) -> Result<Self> {
        let name = if name.eq_ignore_ascii_case("rowversion") { "timestamp" } else { name };
        let Some((base, ..)) = CATALOG.iter().find(|row| row.1.eq_ignore_ascii_case(name)) else {
            return unknown(format!("the type {name}"));
        };
        let plain = Self::from(*base);
        Ok(match (base, sizes) {
            (Decimal | Numeric, [precision, rest @ ..]) => Self {
                precision: *precision as u8,
                scale: rest.first().map_or(0, |scale| *scale as u8),
                ..plain
            },
            (Time | DateTime2 | DateTimeOffset, [scale]) => Self { scale: *scale as u8, ..plain },
            (Char | VarChar | NChar | NVarChar | Binary | VarBinary | Vector, [length]) => {
                Self { length: *length, ..plain }
            }
            (Char | VarChar | NChar | NVarChar | Binary | VarBinary, _) | (_, [_, ..]) => {
                return unknown(format!("{name} with the sizes {sizes:?}"));
            }
            _ => plain,
        })
    }

    pub fn string(base: Base, length: usize) -> Self {
        Self { length: if length > 4000 { MAX } else { length.max(1) as i32 }, ..base.into() }
    }

    /// Its name, `system_type_id` and `user_type_id`.
    pub fn listed(self) -> (&'static str, i64, i64) {
        CATALOG.iter().find(|row| row.0 == self.base).map_or(("", 0, 0), |row| (row.1, row.2, row.3))
    }

    pub fn is_exact(self) -> bool {
        matches!(self.base, Decimal | Numeric | Money | SmallMoney)
    }

    pub fn is_string(self) -> bool {
        matches!(self.base, Char | VarChar | Text | NChar | NVarChar | NText)
    }

    pub fn is_time(self) -> bool {
        matches!(self.base, Date | Time | SmallDateTime | DateTime | DateTime2 | DateTimeOffset)
    }

    /// `sys.columns.max_length`, as far as it matters.
    pub fn max_length(self) -> i32 {
        match self.base {
            Text | NText | Image => 16,
            NChar | NVarChar if self.length != MAX => self.length * 2,
            _ => self.length,
        }
    }
}
