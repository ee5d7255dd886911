//! Tables, values and names. Nothing here does I/O.

pub mod copy;
mod crontab;
mod digest;
mod excerpt;
mod exclusions;
mod meaning;
mod names;
mod object_name;
mod period;
pub mod quote;
mod reference_rule;
mod suggest;
mod table;
mod value;

pub use crontab::Crontab;
pub use digest::sha256;
pub use excerpt::excerpt;
pub use exclusions::{ExcludedFields, Exclusion, Exclusions};
pub use meaning::{EXT_DIMENSIONS, Meaning};
pub use names::{
    MAX_NAME_BYTES, NameScope, SERVICE_TABLES, STAGE_ENTRY, STAGE_KIND, database_name, is_service_table,
    with_suffix,
};
pub use object_name::{CLASSES, NameList, Pattern, is_pattern, odata_name};
pub use period::{Bound, Bounds, Period};
pub use reference_rule::ReferenceRule;
pub use suggest::{hint, hint_or, nearest};
pub use table::{
    COMMON_SERVICE_COLUMNS, Column, ColumnType, EntryKey, Fields, INSERTED_ON, IS_DELETED, MAX_COLUMNS,
    MAX_KEY_BYTES, MAX_KEY_COLUMNS, MERGED_ON, MESSAGE_NO, Object, REF_KEY, Role, SERVICE_COLUMNS, Table,
};
pub use value::{TIME_FORMAT, Value, as_text};
