//! SQL for the stored rows that still exist in the source. The flag alone does not tell: it is also set in the rows of an
//! entry that is only marked for deletion, and `pritok_marked_rows` lists those.

use crate::model::quote::{ident, literal, relation};
use crate::model::{IS_DELETED, REF_KEY};

pub const MARKED_ROWS: &str = "pritok_marked_rows";

/// For the rows `t` of a table.
#[derive(Debug, Clone, Default)]
pub struct LiveRows {
    /// Follows the table in `FROM`. It joins `m`, or is empty.
    pub join: String,
    pub condition: String,
}

impl LiveRows {
    /// `key` is the table's primary key.
    pub fn of(schema: &str, table: &str, key: &[String], is_from_1c: bool, has_flag: bool) -> Self {
        let unflagged = if has_flag { format!("t.{IS_DELETED} IS NOT TRUE") } else { "true".to_owned() };
        let is_in_key = |name: &str| key.iter().any(|column| column == name);
        if !is_from_1c || !is_in_key(REF_KEY) {
            return Self { join: String::new(), condition: unflagged };
        }
        let line = if is_in_key("LineNumber") { "t.\"LineNumber\"" } else { "1" };
        Self {
            join: format!(
                " LEFT JOIN {} m ON m.ref = t.{} AND m.table_name = {}",
                relation(schema, MARKED_ROWS),
                ident(REF_KEY),
                literal(table)
            ),
            condition: format!("({unflagged} OR coalesce(m.lines, 0) >= {line})"),
        }
    }
}
