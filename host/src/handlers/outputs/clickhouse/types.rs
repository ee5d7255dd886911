//! The type in ClickHouse for each type of PostgreSQL, and its form in `RowBinary`. No I/O.

use std::ops::Range;

use chrono::DateTime;
use serde::Deserialize;
use uuid::Uuid;

use super::decimal::{self, Numeric};
use crate::handlers::outputs::source::SourceColumn;
use crate::model::copy;

const DAY: i64 = 86_400_000_000;
/// These are days since 1970.
const EMPTY_DATE: i64 = -719_162;
const ALL_YEARS: Range<i64> = EMPTY_DATE..2_932_897;
const YEARS_1900_TO_2299: Range<i64> = -25_567..120_530;

/// For a `numeric` with no declared digits. Two such values can still be multiplied.
const USUAL_DECIMAL: Kind = Kind::Decimal { precision: 38, scale: 10, can_widen: true };
const WIDE_DECIMAL: Kind = Kind::Decimal { precision: 76, scale: 38, can_widen: false };

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Bool,
    /// With its bytes.
    Int(usize),
    Float(usize),
    Decimal {
        precision: i32,
        scale: i32,
        can_widen: bool,
    },
    Uuid,
    Date,
    Time,
    /// A time as a plain number of microseconds, which keeps any year.
    Micros,
    Text,
}

/// Whether the server keeps the years 1 to 9999, and not only 1900 to 2299.
#[derive(Debug, Clone, Copy, Default, Deserialize)]
pub struct DateRange {
    has_all_dates: u8,
    has_all_times: u8,
}

pub enum Unfit {
    NeedsWideDecimal,
    /// The value, and why it does not fit.
    Value(String, &'static str),
}

impl Kind {
    /// Also gives the cast that makes PostgreSQL send it in the form that [`Self::write`] takes.
    pub fn of(column: &SourceColumn, is_wide: bool) -> (Self, &'static str) {
        let digits = column.type_modifier - 4;
        let (precision, scale) = (digits >> 16, digits & 0xffff);
        let kind = match column.type_name.as_str() {
            "boolean" => Self::Bool,
            "smallint" => Self::Int(2),
            "integer" => Self::Int(4),
            "bigint" => Self::Int(8),
            "real" => Self::Float(4),
            "double precision" => Self::Float(8),
            "numeric" if (1..=76).contains(&precision) && scale <= precision => {
                Self::Decimal { precision, scale, can_widen: false }
            }
            "numeric" if is_wide => WIDE_DECIMAL,
            "numeric" => USUAL_DECIMAL,
            "uuid" => Self::Uuid,
            "date" => Self::Date,
            "timestamp without time zone" | "timestamp with time zone" => Self::Time,
            "text" | "character varying" | "character" | "bytea" => Self::Text,
            _ => return (Self::Text, "::text"),
        };
        (kind, "")
    }

    pub fn name(self) -> String {
        match self {
            Self::Bool => "Bool".to_owned(),
            Self::Int(bytes) => format!("Int{}", 8 * bytes),
            Self::Float(bytes) => format!("Float{}", 8 * bytes),
            Self::Decimal { precision, scale, .. } => format!("Decimal({precision}, {scale})"),
            Self::Uuid => "UUID".to_owned(),
            Self::Date => "Date32".to_owned(),
            Self::Time => "DateTime64(6, 'UTC')".to_owned(),
            Self::Micros => "Int64".to_owned(),
            Self::Text => "String".to_owned(),
        }
    }

    pub fn is_date(self) -> bool {
        matches!(self, Self::Date | Self::Time)
    }

    /// Whether it is 1C's empty date.
    pub fn is_empty_date(self, value: &[u8]) -> bool {
        self.is_date() && micros(value) == EMPTY_DATE * DAY
    }

    /// `value` is in PostgreSQL's binary form.
    pub fn write(self, value: &[u8], dates: DateRange, out: &mut Vec<u8>) -> Result<(), Unfit> {
        match self {
            Self::Bool | Self::Int(_) | Self::Float(_) => out.extend(value.iter().rev()),
            Self::Uuid => value.chunks(8).for_each(|half| out.extend(half.iter().rev())),
            Self::Micros => out.extend(micros(value).to_le_bytes()),
            Self::Date => out.extend(((in_range(value, dates.has_all_dates)? / DAY) as i32).to_le_bytes()),
            Self::Time => out.extend(in_range(value, dates.has_all_times)?.to_le_bytes()),
            Self::Decimal { precision, scale, can_widen } => match Numeric(value).scaled(precision, scale) {
                Some(bytes) => out.extend_from_slice(&bytes[..decimal::width(precision)]),
                None if can_widen && WIDE_DECIMAL.write(value, dates, &mut Vec::new()).is_ok() => {
                    return Err(Unfit::NeedsWideDecimal);
                }
                None => {
                    let why = "A Decimal has at most 38 digits before the point, and 38 after it";
                    return Err(Unfit::Value(Numeric(value).text(), why));
                }
            },
            Self::Text => {
                let mut length = value.len();
                while length >= 0x80 {
                    out.push(length as u8 | 0x80);
                    length >>= 7;
                }
                out.push(length as u8);
                out.extend_from_slice(value);
            }
        }
        Ok(())
    }

    /// Takes one value off the start of `RowBinary`. `None` if it is not all there.
    pub fn take<'a>(self, bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
        let length = match self {
            Self::Bool => 1,
            Self::Int(bytes) | Self::Float(bytes) => bytes,
            Self::Decimal { precision, .. } => decimal::width(precision),
            Self::Uuid => 16,
            Self::Date => 4,
            Self::Time | Self::Micros => 8,
            Self::Text => {
                let last = bytes.iter().take(5).position(|byte| *byte < 0x80)?;
                let length = bytes.split_off(..=last)?;
                length.iter().rev().fold(0, |length, byte| length << 7 | usize::from(byte & 0x7f))
            }
        };
        bytes.split_off(..length)
    }

    /// A value of a key, as [`Self::take`] gives it, for people.
    pub fn text(self, value: &[u8]) -> String {
        let sign = if value.last().is_some_and(|byte| *byte >= 0x80) { -1 } else { 0 };
        let number = value.iter().rev().fold(sign, |number: i128, byte| number << 8 | i128::from(*byte));
        match self {
            Self::Text => String::from_utf8_lossy(value).into_owned(),
            Self::Uuid => Uuid::from_u128((number as u128).rotate_left(64)).to_string(),
            Self::Micros => time_text(number as i64),
            Self::Float(4) => f32::from_bits(number as u32).to_string(),
            Self::Float(_) => f64::from_bits(number as u64).to_string(),
            Self::Decimal { scale: scale @ 1.., .. } => {
                let digits = format!("{:01$}", number.unsigned_abs(), scale as usize + 1);
                let (whole, fraction) = digits.split_at(digits.len() - scale as usize);
                let text = format!("{}{whole}.{fraction}", if number < 0 { "-" } else { "" });
                text.trim_end_matches('0').trim_end_matches('.').to_owned()
            }
            _ => number.to_string(),
        }
    }
}

/// Since 1970, for a `date` or a `timestamp`. Infinity stays outside every range.
fn micros(value: &[u8]) -> i64 {
    let since_2000 = match <[u8; 4]>::try_from(value) {
        Ok(days) => i64::from(i32::from_be_bytes(days)).saturating_mul(DAY),
        Err(_) => value.try_into().map_or(i64::MAX, i64::from_be_bytes),
    };
    since_2000.saturating_add(copy::EPOCH_MICROS)
}

fn time_text(micros: i64) -> String {
    DateTime::from_timestamp_micros(micros).map_or("infinity".to_owned(), |time| time.naive_utc().to_string())
}

fn in_range(value: &[u8], has_all_years: u8) -> Result<i64, Unfit> {
    let (micros, why) =
        (micros(value), "This ClickHouse keeps only the years 1900 to 2299. Version 26.11 keeps all");
    match micros.div_euclid(DAY) {
        day if !ALL_YEARS.contains(&day) => {
            Err(Unfit::Value(time_text(micros), "ClickHouse keeps the years 1 to 9999"))
        }
        day if has_all_years == 0 && !YEARS_1900_TO_2299.contains(&day) => {
            Err(Unfit::Value(time_text(micros), why))
        }
        _ => Ok(micros),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_year_that_the_server_would_change_is_refused() {
        for (time, fits_old_server) in [
            ("1899-12-31T23:59:59", false),
            ("1900-01-01T00:00:00", true),
            ("2299-12-31T23:59:59", true),
            ("2300-01-01T00:00:00", false),
            ("9999-12-31T23:59:59", false),
        ] {
            let mut field = Vec::new();
            copy::timestamp(&mut field, time.parse().unwrap());
            assert_eq!(
                [0, 1].map(|all_years| in_range(&field[4..], all_years).is_ok()),
                [fits_old_server, true],
                "{time}"
            );
        }
        assert!(
            in_range(&i64::MAX.to_be_bytes(), 1).is_err() && in_range(&i32::MIN.to_be_bytes(), 1).is_err()
        );
    }
}
