//! Turning one entry's properties into the rows of its object's tables.

use std::io::{self, Read};

use chrono::NaiveDateTime;
use quick_xml::events::BytesStart;

use super::address::EntryAddress;
use super::row::{Deviation, Mismatches, RowBuffer};
use super::row_keys::RowKeys;
use crate::error::Error;
use crate::model::{EntryKey, MAX_KEY_BYTES, REF_KEY, Table, Value, excerpt};
use crate::sources::onec::metadata::layout::{Collection, Form, Layout, PropertyUse, RowLayout};
use crate::sources::onec::xml::{self, Xml, XmlResult};
use crate::warehouse::{Batch, Group, RowKind};

/// Reads entry after entry with the same buffers. After an error it continues to the entry's end,
/// because the key may still come.
#[derive(Default)]
pub struct EntryReader {
    max_row_bytes: usize,
    head: RowBuffer,
    row: RowBuffer,
    row_keys: RowKeys,
    /// Which of the layout's collections the entry has held so far.
    collections_seen: Vec<bool>,
    fields: Vec<u8>,
    key: Vec<u8>,
    longest_row_key: usize,
    error: Option<String>,
    pub deviation: Deviation,
    /// Collected over all entries so far.
    pub mismatches: Mismatches,
}

enum EntryProperty {
    Known(PropertyUse),
    /// A column whose value is marked as null.
    Null(usize),
    Unknown(String),
}

fn property(tag: &BytesStart<'_>, layout: &RowLayout) -> EntryProperty {
    let has_attributes = !tag.attributes_raw().is_empty();
    let is_set = |name| xml::attribute(tag, name).is_some_and(|value| matches!(&*value, "true" | "1"));
    match layout.properties.get(xml::name(tag).as_bytes()) {
        Some(&PropertyUse::Column(at)) if has_attributes && (is_set("null") || is_set("nil")) => {
            EntryProperty::Null(at)
        }
        Some(&used_as) => EntryProperty::Known(used_as),
        None => EntryProperty::Unknown(excerpt(xml::name(tag), 120)),
    }
}

pub fn add_deletions(layout: &Layout, keys: &[EntryKey], batch: &mut Batch) -> crate::error::Result<()> {
    let (mut reader, columns) = (EntryReader::default(), layout.object.key_columns());
    for key in keys {
        let fields =
            columns.iter().zip(key).map(|((_, column), value)| (column.origin.clone(), value.clone()));
        let address = EntryAddress { object: layout.object.name.clone(), fields: Some(fields.collect()) };
        reader.begin(layout);
        let group = reader.delete(layout, &address, batch).map_err(Error::spool)?.map_err(Error::refused)?;
        batch.accept(&layout.object, &group).map_err(Error::spool)?;
    }
    Ok(())
}

impl EntryReader {
    pub fn new(max_row_bytes: usize) -> Self {
        Self { max_row_bytes, ..Self::default() }
    }

    pub fn begin(&mut self, layout: &Layout) {
        self.head.begin(&layout.head);
        self.collections_seen.clear();
        self.collections_seen.resize(layout.collections.len(), false);
        (self.longest_row_key, self.error, self.deviation) = (0, None, Deviation::None);
    }

    /// The first error is the one reported.
    fn fail(&mut self, error: String) {
        self.error.get_or_insert(error);
    }

    pub fn read(&mut self, xml: &mut Xml<impl Read>, layout: &Layout, batch: &mut Batch) -> XmlResult<()> {
        xml.take_stray_text();
        let (mut head, table) = (std::mem::take(&mut self.head), &layout.object.tables[0]);
        while let Some(property) = self.next_property(xml, &layout.head, table, &mut head)? {
            match property {
                EntryProperty::Known(PropertyUse::Collection(at)) => {
                    self.read_collection(xml, layout, at, batch)?
                }
                other => self.read_property(xml, other, table, &mut head)?,
            }
        }
        self.head = head;
        if xml.take_stray_text() {
            self.fail(format!("{} has text where elements should be", layout.object.name));
        }
        Ok(())
    }

    /// Takes plain values into the row, and enters the first property that is not plain.
    #[inline]
    fn next_property(
        &self,
        xml: &mut Xml<impl Read>,
        layout: &RowLayout,
        table: &Table,
        row: &mut RowBuffer,
    ) -> XmlResult<Option<EntryProperty>> {
        while xml.take_leaf(|name, text| match layout.properties.get(name) {
            Some(&PropertyUse::Column(at)) => row.set_if_plain(table, at, text, self.max_row_bytes),
            _ => false,
        }) {}
        xml.child(|tag| property(tag, layout))
    }

    #[inline]
    fn read_property(
        &mut self,
        xml: &mut Xml<impl Read>,
        property: EntryProperty,
        table: &Table,
        row: &mut RowBuffer,
    ) -> XmlResult<()> {
        match property {
            EntryProperty::Known(PropertyUse::Column(at)) => {
                if let Err(error) = row.read(xml, table, at, self.max_row_bytes, &mut self.mismatches)? {
                    self.fail(error);
                }
                return Ok(());
            }
            EntryProperty::Null(at) => row.set(at, ""),
            EntryProperty::Known(PropertyUse::Stream) => {
                if xml.text(&mut Vec::new(), 0)?.is_err() {
                    self.mismatches.add(table, "");
                    self.fail(format!("a stream of {} has data, but no column to store it in", table.origin));
                }
                return Ok(());
            }
            EntryProperty::Known(_) => {}
            EntryProperty::Unknown(name) => {
                self.mismatches.add(table, &name);
                self.fail(format!("the field {name} of {} is not in $metadata", table.origin))
            }
        }
        xml.skip()
    }

    fn read_collection(
        &mut self,
        xml: &mut Xml<impl Read>,
        layout: &Layout,
        at: usize,
        batch: &mut Batch,
    ) -> XmlResult<()> {
        let collection = &layout.collections[at];
        let table = &layout.object.tables[collection.table];
        if std::mem::replace(&mut self.collections_seen[at], true) {
            batch.withdraw_rows(collection.table);
        }
        self.row_keys.clear();
        let mut row = std::mem::take(&mut self.row);
        while let Some(is_row) = xml.child(|tag| xml::name(tag) == "element")? {
            if !is_row {
                self.mismatches.add(table, "");
                let (object, name) = (&layout.object.name, &collection.name);
                self.fail(format!("{object}.{name} holds something other than rows"));
            }
            row.begin(&collection.row);
            while let Some(property) = self.next_property(xml, &collection.row, table, &mut row)? {
                self.read_property(xml, property, table, &mut row)?;
            }
            if self.error.is_none() {
                match self.encode_row(&row, collection, table) {
                    Ok(is_deleted) => {
                        batch.add_row(collection.table, RowKind::Present, is_deleted, &self.fields)?
                    }
                    Err(error) => {
                        row.note_mismatches(table, &mut self.mismatches);
                        self.fail(error);
                    }
                }
            }
        }
        self.row = row;
        if self.row_keys.count == 0 {
            self.add_empty_collection(collection, table, batch)?;
        }
        Ok(())
    }

    /// Leaves the row's fields in `self.fields`, and tells whether it is deleted.
    fn encode_row(
        &mut self,
        row: &RowBuffer,
        collection: &Collection,
        table: &Table,
    ) -> Result<bool, String> {
        self.fields.clear();
        self.key.clear();
        let columns = table.group_len..table.columns.len();
        let found = row.encode(&collection.row, table, columns, &mut self.fields, &mut self.key)?;
        if !self.row_keys.insert(&self.key, found.line_number) {
            self.mismatches.add(table, "");
            let number = self.row_keys.count;
            return Err(format!("row {number} of {} repeats the key of an earlier row", table.origin));
        }
        self.longest_row_key = self.longest_row_key.max(self.key.len());
        self.deviation = self.deviation.max(found.deviation);
        Ok(found.is_deleted)
    }

    /// An empty collection is stored as a line 1 that is marked as deleted, and the next real line 1 overwrites it.
    /// Under any other key such a row would stay for ever, so there only the stored rows are marked as deleted.
    fn add_empty_collection(
        &mut self,
        collection: &Collection,
        table: &Table,
        batch: &mut Batch,
    ) -> io::Result<()> {
        let Some(line_at) = collection.row.line_number else {
            return self.add_deleted_group(collection.table, table, batch);
        };
        self.row.begin(&collection.row);
        self.row.set(line_at, "1");
        self.fields.clear();
        let columns = table.group_len..table.columns.len();
        match self.row.encode(&collection.row, table, columns, &mut self.fields, &mut Vec::new()) {
            Ok(_) => batch.add_row(collection.table, RowKind::Placeholder, true, &self.fields),
            Err(_) => self.add_deleted_group(collection.table, table, batch),
        }
    }

    fn add_deleted_group(&mut self, at: usize, table: &Table, batch: &mut Batch) -> io::Result<()> {
        self.fields.clear();
        for _ in table.group_len..table.columns.len() {
            Value::Null.encode(&mut self.fields);
        }
        batch.add_row(at, RowKind::Gone, true, &self.fields)
    }

    /// Adds what can be known only at the entry's end. An error is the reason for quarantine.
    pub fn finish(&mut self, layout: &Layout, batch: &mut Batch) -> io::Result<Result<Group, String>> {
        for (at, collection) in layout.collections.iter().enumerate() {
            if !self.collections_seen[at] {
                self.deviation = self.deviation.max(Deviation::MissingField);
                self.add_empty_collection(collection, &layout.object.tables[collection.table], batch)?;
            }
        }
        let mut group = match self.error.take().map_or_else(|| self.group(layout), Err) {
            Ok(group) if layout.form != Form::RecordSet => group,
            record_set_or_error => return Ok(record_set_or_error),
        };
        let table = &layout.object.tables[0];
        self.fields.clear();
        let columns = table.group_len..table.columns.len();
        let found = match self.head.encode(&layout.head, table, columns, &mut self.fields, &mut self.key) {
            Ok(found) => found,
            Err(error) => return Ok(Err(error)),
        };
        self.deviation = self.deviation.max(found.deviation);
        // The rows of an object that is marked for deletion are marked too.
        group.is_deleted = found.is_deleted;
        batch.add_row(0, RowKind::Present, found.is_deleted, &self.fields)?;
        Ok(Ok(group))
    }

    /// A deleted entry: its rows are marked as deleted in every table of the object.
    pub fn delete(
        &mut self,
        layout: &Layout,
        address: &EntryAddress,
        batch: &mut Batch,
    ) -> io::Result<Result<Group, String>> {
        let group_len = layout.object.tables[0].group_len;
        for (name, value) in address.fields.iter().flatten() {
            let at = if name.is_empty() && group_len == 1 { Some(0) } else { layout.head.column(name) };
            if let Some(at) = at {
                self.head.set(at, value);
            }
        }
        if self.key(layout).is_none() {
            return Ok(Err(format!("a deleted entry of {} does not give its whole key", layout.object.name)));
        }
        for (at, table) in layout.object.tables.iter().enumerate() {
            self.add_deleted_group(at, table, batch)?;
        }
        Ok(self.group(layout))
    }

    fn group(&mut self, layout: &Layout) -> Result<Group, String> {
        let table = &layout.object.tables[0];
        let key = self.key_values(layout).inspect_err(|_| self.mismatches.add(table, ""))?;
        let mut fields = Vec::new();
        self.key.clear();
        let found = self.head.encode(&layout.head, table, 0..table.group_len, &mut fields, &mut self.key)?;
        self.deviation = self.deviation.max(found.deviation);
        if self.key.len() + self.longest_row_key > MAX_KEY_BYTES {
            let origin = &table.origin;
            return Err(format!(
                "a key of {origin} is longer than the {MAX_KEY_BYTES} bytes that can be indexed"
            ));
        }
        Ok(Group { key, fields, is_deleted: false })
    }

    /// After an error: checks the entry's own properties against `$metadata`.
    pub fn note_mismatches(&mut self, layout: &Layout) {
        self.head.note_mismatches(&layout.object.tables[0], &mut self.mismatches);
    }

    pub fn date(&self, layout: &Layout, field: &str) -> Option<NaiveDateTime> {
        match self.head.value(&layout.head, &layout.object.tables[0], layout.head.column(field)?) {
            Ok(Value::Timestamp(date)) => Some(date),
            _ => None,
        }
    }

    pub fn key(&self, layout: &Layout) -> Option<EntryKey> {
        let whole = (0..layout.object.tables[0].group_len).all(|at| self.head.has(at));
        self.key_values(layout).ok().filter(|_| whole)
    }

    fn key_values(&self, layout: &Layout) -> Result<EntryKey, String> {
        let table = &layout.object.tables[0];
        let values = layout.object.key_columns().into_iter().map(|(at, column)| {
            // A dimension may be empty, if it is sent; a reference or a recorder may not.
            let is_needed = layout.form == Form::RecordSet || column.origin == REF_KEY;
            if (is_needed && self.head.is_blank(at)) || (layout.form == Form::Flat && !self.head.has(at)) {
                return Err(format!("an entry of {} has no {}", table.origin, column.origin));
            }
            Ok(self.head.value(&layout.head, table, at)?.canonical())
        });
        values.collect()
    }
}
