//! Data of one entry or row, kept as wire text.

use std::cell::RefCell;
use std::collections::HashSet;
use std::sync::Arc;

use uuid::Uuid;

use crate::field::Property;
use crate::layout::RECORD_SET;

/// The empty reference.
pub const EMPTY_GUID: &str = "00000000-0000-0000-0000-000000000000";
/// The empty date.
pub const EMPTY_DATE: &str = "0001-01-01T00:00:00";

/// A guid that is always the same for `n`. Guids do not sort as their numbers do.
pub fn guid(n: u64) -> String {
    let scattered = n.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    Uuid::from_u64_pair(scattered, n).to_string()
}

pub(crate) fn guid_of_name(name: &str) -> String {
    guid(name.bytes().fold(7, |hash: u64, byte| hash.wrapping_mul(131).wrapping_add(byte.into())))
}

/// An object, a record set, or one row of either.
///
/// Values go by OData property name (`Номенклатура_Key`) and are not checked, so junk is sent as it
/// was written. An unset property is sent as its type's empty value; an undeclared one is not sent.
#[derive(Clone, Debug, Default)]
pub struct Record {
    values: Vec<(Arc<str>, Option<Box<str>>)>,
    parts: Vec<(Arc<str>, Vec<Record>)>,
}

impl Record {
    /// A row, an entry of an independent register, or a constant.
    pub fn new() -> Self {
        Self::default()
    }

    /// An item of a catalog, a document or any other entry keyed by `Ref_Key`.
    pub fn object(guid: &str) -> Self {
        Self::new().set("Ref_Key", guid)
    }

    /// The rows that the `document` with this `guid` has in a register. Rows are active unless they say not.
    pub fn record_set(document: &str, guid: &str, rows: impl IntoIterator<Item = Record>) -> Self {
        let activate = |row: Record| if row.cell("Active").is_some() { row } else { row.set("Active", true) };
        // Both forms of the recorder are kept: a register can gain a second recorder type later.
        Self::new()
            .reference("Recorder", document, guid)
            .set("Recorder_Key", guid)
            .part(RECORD_SET, rows.into_iter().map(activate))
    }

    /// Sets a property.
    pub fn set(self, name: &str, value: impl ToString) -> Self {
        self.with_cell(name, Some(value.to_string().into()))
    }

    /// Sets a property to a true null, sent as `m:null`.
    pub fn null(self, name: &str) -> Self {
        self.with_cell(name, None)
    }

    /// Sets a composite field and its `_Type`, such as `Edm.Double`.
    pub fn composite(self, name: &str, type_name: &str, value: impl ToString) -> Self {
        self.set(name, value).set(&format!("{name}_Type"), type_name)
    }

    /// Sets a composite field to a reference to `object`.
    pub fn reference(self, name: &str, object: &str, guid: &str) -> Self {
        self.composite(name, &format!("StandardODATA.{object}"), guid)
    }

    /// Gives an accounting entry a sub-conto, which only `RecordsWithExtDimensions` sends. `slot` is such as `Dr1`, or `1`
    /// where an entry has one side.
    pub fn ext_dimension(self, slot: &str, kind: &str, type_name: &str, value: &str) -> Self {
        self.set(&format!("ExtDimensionType{slot}_Key"), kind).composite(
            &format!("ExtDimension{slot}"),
            type_name,
            value,
        )
    }

    /// Replaces a table part. Rows without a `LineNumber` get that of their place.
    pub fn part(mut self, name: &str, rows: impl IntoIterator<Item = Record>) -> Self {
        let number = |(row, line): (Record, u64)| {
            let mut row = if row.cell("LineNumber").is_some() { row } else { row.set("LineNumber", line) };
            row.values.shrink_to_fit();
            row
        };
        self.parts.retain(|(part, _)| &**part != name);
        self.parts.push((intern(name), rows.into_iter().zip(1..).map(number).collect()));
        self
    }

    /// A property's text, if it is set and not null.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.cell(name).flatten()
    }

    /// The rows of a table part, or of `RecordSet`.
    pub fn rows(&self, part: &str) -> &[Record] {
        self.parts.iter().find(|(name, _)| &**name == part).map_or(&[], |(_, rows)| rows)
    }

    /// The value, the type's empty value if unset, or `None` for a null.
    pub(crate) fn value(&self, property: &Property) -> Option<&str> {
        self.cell(&property.name).unwrap_or(Some(property.empty_value()))
    }

    fn cell(&self, name: &str) -> Option<Option<&str>> {
        self.values.iter().find(|(known, _)| &**known == name).map(|(_, value)| value.as_deref())
    }

    fn with_cell(mut self, name: &str, value: Option<Box<str>>) -> Self {
        match self.values.iter_mut().find(|(known, _)| &**known == name) {
            Some(cell) => cell.1 = value,
            None => self.values.push((intern(name), value)),
        }
        self
    }
}

/// An entry, or a row together with the entry that owns it.
#[derive(Clone, Copy)]
pub(crate) struct Line<'a> {
    pub owner: &'a Record,
    pub row: &'a Record,
}

impl<'a> Line<'a> {
    pub fn entry(record: &'a Record) -> Self {
        Self { owner: record, row: record }
    }

    pub fn holder(self, property: &Property) -> &'a Record {
        if property.inherited { self.owner } else { self.row }
    }
}

/// A million rows share a handful of property names.
fn intern(name: &str) -> Arc<str> {
    thread_local!(static NAMES: RefCell<HashSet<Arc<str>>> = RefCell::default());
    NAMES.with_borrow_mut(|names| {
        names.get(name).cloned().unwrap_or_else(|| {
            let name = Arc::<str>::from(name);
            names.insert(name.clone());
            name
        })
    })
}
