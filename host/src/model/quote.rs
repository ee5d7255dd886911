//! The only way that outside names and texts enter an SQL statement.

use chrono::{DateTime, SecondsFormat, Utc};

/// The constant for an empty reference of 1C.
pub const NO_GUID: &str = "'00000000-0000-0000-0000-000000000000'";

pub fn ident(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub fn relation(schema: &str, name: &str) -> String {
    format!("{}.{}", ident(schema), ident(name))
}

/// Quoted names, separated by commas, each behind `prefix` (an alias with its dot, or nothing).
pub fn idents<S: AsRef<str>>(prefix: &str, names: impl IntoIterator<Item = S>) -> String {
    let quoted: Vec<_> = names.into_iter().map(|name| format!("{prefix}{}", ident(name.as_ref()))).collect();
    quoted.join(", ")
}

/// A string constant for statements that take no parameters. The `E` form reads the same whatever
/// `standard_conforming_strings` says.
pub fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

pub fn timestamptz(time: DateTime<Utc>) -> String {
    format!("'{}'::timestamptz", time.to_rfc3339_opts(SecondsFormat::Micros, true))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_and_backslashes_stay_text() {
        assert_eq!(relation("my schema", "a\"b"), r#""my schema"."a""b""#);
        assert_eq!(literal(r"it's \'"), r"E'it''s \\'''");
        assert_eq!(idents("t.", ["a", "B"]), r#"t."a", t."B""#);
    }
}
