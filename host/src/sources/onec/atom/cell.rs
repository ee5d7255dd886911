//! From a property's text to a value. Packages, pages and keys all pass through here, so that
//! equal data is stored equally however it came.

use chrono::{NaiveDate, NaiveDateTime, Timelike};
use uuid::Uuid;

use crate::model::copy::Decimal;
use crate::model::{ColumnType, Value, excerpt};
use crate::sources::onec::metadata::NAMESPACE;

const UNDEFINED: &str = "StandardODATA.Undefined";
const PRIMITIVE: &str = "Edm.";

/// An error completes the sentence "the field …".
#[inline(always)]
pub fn plain(text: &str, ty: ColumnType) -> Result<Value<'_>, String> {
    let bare = if ty == ColumnType::Text { text } else { text.trim_ascii() };
    if bare.is_empty() {
        return Ok(Value::Null);
    }
    let value = match ty {
        ColumnType::Text | ColumnType::Jsonb if memchr::memchr(0, bare.as_bytes()).is_some() => {
            return Err("holds a NUL character, which PostgreSQL cannot store".to_owned());
        }
        ColumnType::Text => Some(Value::Text(bare)),
        ColumnType::Jsonb => Some(Value::Jsonb(bare)),
        ColumnType::Other(_) => None,
        ColumnType::Boolean => match bare {
            "true" | "1" => Some(Value::Boolean(true)),
            "false" | "0" => Some(Value::Boolean(false)),
            _ => None,
        },
        ColumnType::SmallInt => bare.parse().ok().map(Value::SmallInt),
        ColumnType::Integer => bare.parse().ok().map(Value::Integer),
        ColumnType::BigInt => bare.parse().ok().map(Value::BigInt),
        ColumnType::Numeric => Decimal::parse(bare).map(Value::Numeric),
        ColumnType::Timestamp => timestamp(bare).map(Value::Timestamp),
        ColumnType::Uuid => Uuid::try_parse(bare).ok().map(guid),
    };
    value.ok_or_else(|| format!("holds {:?}, which is not a valid {}", excerpt(bare, 60), ty.sql()))
}

/// The `F` of a composite field. In a key an empty reference stays as sent, since 1C finds the row by it.
pub fn composite<'a>(text: &'a str, type_name: &str, in_key: bool) -> Result<Value<'a>, String> {
    let is_null =
        !in_key && !type_name.starts_with(PRIMITIVE) && Uuid::try_parse(text).is_ok_and(|guid| guid.is_nil());
    if type_name == UNDEFINED || is_null { Ok(Value::Null) } else { plain(text, ColumnType::Text) }
}

/// The `F_Guid` of a composite field. An enumeration's member has a name and no GUID.
pub fn reference(text: &str, type_name: &str) -> Value<'static> {
    let is_reference = type_name != UNDEFINED && !type_name.starts_with(PRIMITIVE);
    Uuid::try_parse(text).ok().filter(|_| is_reference).map_or(Value::Null, guid)
}

/// The `F_Type` of a composite field, as it is stored.
pub fn short_type_name(name: &str) -> &str {
    name.strip_prefix(NAMESPACE).or_else(|| name.strip_prefix(PRIMITIVE)).unwrap_or(name)
}

/// 1C never sends a number with a leading zero, so such a field has probably become a string.
pub fn looks_retyped(text: &[u8], value: Value<'_>) -> bool {
    matches!(value, Value::SmallInt(_) | Value::Integer(_) | Value::BigInt(_) | Value::Numeric(_))
        && matches!(text, [b'0', b'0'..=b'9', ..])
}

/// For a text that does not fit its column: whether it is an integer that only needs a wider one.
pub fn overflows(text: &str, ty: ColumnType) -> bool {
    let text = text.trim_ascii();
    let digits = text.strip_prefix('-').unwrap_or(text);
    ty.is_integer() && digits.bytes().all(|digit| digit.is_ascii_digit()) && Decimal::parse(text).is_some()
}

fn guid(guid: Uuid) -> Value<'static> {
    if guid.is_nil() { Value::Null } else { Value::Uuid(guid) }
}

fn timestamp(text: &str) -> Option<NaiveDateTime> {
    let number = |from: usize, to: usize| {
        let digits = text.as_bytes().get(from..to)?;
        digits
            .iter()
            .try_fold(0, |sum, digit| digit.is_ascii_digit().then(|| sum * 10 + u32::from(digit - b'0')))
    };
    // Stricter than a format string, which takes unpadded numbers and leap seconds.
    let [_, _, _, _, b'-', _, _, b'-', _, _, b'T', _, _, b':', _, _, b':', _, _, rest @ ..] = text.as_bytes()
    else {
        return None;
    };
    let year = number(0, 4).filter(|year| *year > 0)?;
    let date = NaiveDate::from_ymd_opt(year as i32, number(5, 7)?, number(8, 10)?)?;
    let time = date.and_hms_opt(number(11, 13)?, number(14, 16)?, number(17, 19)?)?;
    match rest {
        [] => Some(time),
        [b'.', fraction @ ..] if (1..=6).contains(&fraction.len()) => {
            time.with_nanosecond(number(20, text.len())? * 10u32.pow(9 - fraction.len() as u32))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ZERO: &str = "00000000-0000-0000-0000-000000000000";

    fn shown(value: Result<Value<'_>, String>) -> String {
        match value {
            Ok(Value::Null) => "NULL".to_owned(),
            Ok(value) => value.canonical(),
            Err(_) => "refused".to_owned(),
        }
    }

    #[test]
    fn texts_become_values_or_are_refused() {
        use ColumnType::*;
        for (text, ty, expected) in [
            ("", Text, "NULL"),
            (" a  ", Text, " a  "),
            (ZERO, Text, ZERO),
            ("a\0", Text, "refused"),
            (ZERO, Uuid, "NULL"),
            ("nope", Uuid, "refused"),
            ("", Numeric, "NULL"),
            (" 0.10 ", Numeric, "0.1"),
            ("1,5", Numeric, "refused"),
            ("32768", SmallInt, "refused"),
            ("1.5", BigInt, "refused"),
            ("Истина", Boolean, "refused"),
            ("0001-01-01T00:00:00", Timestamp, "0001-01-01T00:00:00"),
            ("0209-03-01T10:00:00.25", Timestamp, "0209-03-01T10:00:00.25"),
            ("2024-02-30T00:00:00", Timestamp, "refused"),
            ("2024-03-01T00:00:00+03:00", Timestamp, "refused"),
            ("2024-03-01T00:00:я", Timestamp, "refused"),
        ] {
            assert_eq!(shown(plain(text, ty)), expected, "{text:?} as {ty:?}");
        }
    }

    #[test]
    fn a_composite_keeps_its_value_and_gives_a_guid_only_for_a_reference() {
        let guid = "0a1b2c3d-0000-4000-8000-00000000abcd";
        for (text, type_name, value, as_guid) in [
            (guid, "StandardODATA.Catalog_X", guid, guid),
            (guid, "UnavailableEntities.UnavailableEntity_1", guid, guid),
            (guid, "Edm.String", guid, "NULL"),
            ("12.5", "Edm.Double", "12.5", "NULL"),
            ("Опт", "StandardODATA.Виды", "Опт", "NULL"),
            (ZERO, "StandardODATA.Catalog_X", "NULL", "NULL"),
            (guid, UNDEFINED, "NULL", "NULL"),
        ] {
            assert_eq!(shown(composite(text, type_name, false)), value);
            assert_eq!(shown(Ok(reference(text, type_name))), as_guid);
        }
    }
}
