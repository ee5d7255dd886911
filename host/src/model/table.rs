//! The structure of a replicated table.

use std::collections::BTreeSet;

pub const MERGED_ON: &str = "merged_on";
pub const INSERTED_ON: &str = "inserted_on";
pub const IS_DELETED: &str = "is_deleted_or_empty";
pub const MESSAGE_NO: &str = "exchange_message_no";
/// The key of a catalog item, a document or another object that references can point at.
pub const REF_KEY: &str = "Ref_Key";

/// The columns that Pritok adds to every table from 1C, with their types.
pub const SERVICE_COLUMNS: [(&str, &str); 4] = [
    (IS_DELETED, "boolean"),
    (MESSAGE_NO, "bigint"),
    (MERGED_ON, "timestamptz"),
    (INSERTED_ON, "timestamptz"),
];

/// Those that make any other table one that handlers can follow. Only the deletion mark is optional.
pub const COMMON_SERVICE_COLUMNS: [(&str, &str); 3] = [
    (MERGED_ON, "timestamptz"),
    (INSERTED_ON, "timestamptz"),
    (IS_DELETED, "boolean NOT NULL DEFAULT false"),
];

/// PostgreSQL's limits on a table and on an index.
pub const MAX_COLUMNS: usize = 1600;
pub const MAX_KEY_COLUMNS: usize = 32;
/// An index entry holds 2,704 bytes, headers and padding included.
pub const MAX_KEY_BYTES: usize = 2500;
const MAX_HEAP_ROW_BYTES: usize = 8160;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ColumnType {
    Boolean,
    SmallInt,
    Integer,
    BigInt,
    Numeric,
    Text,
    Timestamp,
    Uuid,
    Jsonb,
    /// A type that 1C never gives, by the name that `format_type` prints.
    Other(&'static str),
}

impl ColumnType {
    /// The name as `format_type` prints it.
    pub fn sql(self) -> &'static str {
        match self {
            Self::Boolean => "boolean",
            Self::SmallInt => "smallint",
            Self::Integer => "integer",
            Self::BigInt => "bigint",
            Self::Numeric => "numeric",
            Self::Text => "text",
            Self::Timestamp => "timestamp without time zone",
            Self::Uuid => "uuid",
            Self::Jsonb => "jsonb",
            Self::Other(name) => name,
        }
    }

    pub fn is_integer(self) -> bool {
        matches!(self, Self::SmallInt | Self::Integer | Self::BigInt)
    }

    /// The type's own, and that of an array of it.
    pub fn oids(self) -> (u32, u32) {
        match self {
            Self::Boolean => (16, 1000),
            Self::SmallInt => (21, 1005),
            Self::Integer => (23, 1007),
            Self::BigInt => (20, 1016),
            Self::Numeric => (1700, 1231),
            Self::Text => (25, 1009),
            Self::Timestamp => (1114, 1115),
            Self::Uuid => (2950, 2951),
            Self::Jsonb => (3802, 3807),
            // PostgreSQL refuses these, and only rows from 1C are sent in arrays.
            Self::Other(_) => (0, 0),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Data,
    /// A register's amount, cleared when its row is deleted, so that sums stay right.
    Resource,
    /// Changes on every write in the source, so it alone does not count as a change.
    Version,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Column {
    /// The name in the source.
    pub origin: String,
    /// The name in the warehouse.
    pub name: String,
    pub ty: ColumnType,
    pub role: Role,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Table {
    /// The name in the source.
    pub origin: String,
    /// The name in the warehouse.
    pub name: String,
    /// Without the service columns.
    pub columns: Vec<Column>,
    /// Positions in `columns`.
    pub key: Vec<usize>,
    /// How many leading columns name the group of rows that one entry replaces: an object's key,
    /// a table part's owner, a record set's recorder.
    pub group_len: usize,
}

impl Table {
    pub fn key_names(&self) -> Vec<&str> {
        self.key.iter().map(|&at| self.columns[at].name.as_str()).collect()
    }

    pub fn group(&self) -> &[Column] {
        &self.columns[..self.group_len]
    }

    pub fn group_names(&self) -> Vec<&str> {
        self.group().iter().map(|column| column.name.as_str()).collect()
    }

    pub fn value_names(&self, test: impl Fn(Role) -> bool) -> Vec<&str> {
        let outside_key = self.columns.iter().enumerate().filter(|(at, _)| !self.key.contains(at));
        outside_key.filter(|(_, column)| test(column.role)).map(|(_, column)| column.name.as_str()).collect()
    }

    /// False where a row can pass from one group to another, as in an information register whose
    /// key does not include the recorder.
    pub fn key_holds_group(&self) -> bool {
        (0..self.group_len).all(|at| self.key.contains(&at))
    }

    /// The bytes of a heap row that are left for the columns after the group.
    pub fn room_in_row(&self) -> usize {
        let (header, service_columns, group) = (32 + self.columns.len() / 8, 40, 32 * self.group_len);
        MAX_HEAP_ROW_BYTES.saturating_sub(header + service_columns + group)
    }

    /// Why PostgreSQL cannot hold this table, if so.
    pub fn too_wide(&self) -> Option<String> {
        let columns = self.columns.len() + SERVICE_COLUMNS.len();
        let reason = if columns > MAX_COLUMNS {
            format!("it needs {columns} columns, and PostgreSQL allows {MAX_COLUMNS}")
        } else if self.key.len() > MAX_KEY_COLUMNS {
            format!("its key has more fields than the {MAX_KEY_COLUMNS} that PostgreSQL allows")
        } else {
            return None;
        };
        Some(format!("{} is too wide: {reason}", self.origin))
    }
}

/// A source's object: the unit that is locked, loaded and quarantined.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Object {
    /// The full name in the source, such as `Catalog_Номенклатура`.
    pub name: String,
    /// The object's own table first, then those of its table parts.
    pub tables: Vec<Table>,
}

impl Object {
    /// Only such an object can be marked for deletion.
    pub fn has_reference_key(&self) -> bool {
        matches!(self.tables[0].group(), [key] if key.origin == REF_KEY && key.ty == ColumnType::Uuid)
    }

    /// The columns that identify an entry, in the order of an [`EntryKey`].
    pub fn key_columns(&self) -> Vec<(usize, &Column)> {
        let mut columns: Vec<_> = self.tables[0].group().iter().enumerate().collect();
        columns.sort_by_key(|(_, column)| &column.origin);
        columns
    }
}

/// The canonical values that identify an entry. They are in the order of their fields' names,
/// which can be read from the entry alone when its object is not known yet.
pub type EntryKey = Vec<String>;

/// Fields of several tables, each by the source's names of its table and of itself.
pub type Fields = BTreeSet<(String, String)>;
