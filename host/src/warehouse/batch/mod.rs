//! A package or a page, decoded and ready to be staged. It is built without a database, and
//! takes the same memory whatever its size.

mod entry_buffer;
mod spool;

use std::collections::{BTreeSet, HashMap};
use std::hash::BuildHasher;
use std::io::{self, Read};
use std::path::Path;

use entry_buffer::{EntryBuffer, RowHead};
use rustc_hash::{FxBuildHasher, FxHashSet};
pub use spool::{RowKind, Spool, StagedRow, StreamId, rows_of};

use crate::error::Error;
use crate::model::{EntryKey, Object, copy};

const PIECE_BYTES: u64 = 1 << 20;
/// With more entries than this, PostgreSQL looks for repeated keys.
const MAX_KEY_HASHES: usize = 200_000;
/// Each takes one of the server's locks. Only a reply full of unknown names has more.
const MAX_REJECTED_OBJECTS: usize = 2000;
/// The table, up to three indexes, its TOAST table and that table's index, and its object.
const LOCKS_PER_TABLE: usize = 7;

pub fn table_names(objects: &[Object]) -> Vec<&str> {
    objects.iter().flat_map(|object| &object.tables).map(|table| table.name.as_str()).collect()
}

/// What all the rows of an entry share. In each table they replace the stored rows that have this key.
pub struct Group {
    pub key: EntryKey,
    /// The leading columns of each table, as `COPY` fields.
    pub fields: Vec<u8>,
    pub is_deleted: bool,
}

/// An entry that goes to quarantine.
#[derive(Debug, Clone)]
pub struct Reject {
    pub object: String,
    pub key: Option<EntryKey>,
    pub reason: String,
}

#[derive(Debug, Clone, Copy)]
pub struct TableRows {
    pub stream: StreamId,
    pub has_gone: bool,
}

pub struct Batch {
    pub spool: Spool,
    current_entry: EntryBuffer,
    /// The objects that have rows here.
    pub objects: Vec<Object>,
    /// By object, then by table.
    pub rows: Vec<Vec<TableRows>>,
    positions: HashMap<String, usize>,
    /// `None` once two are equal, or there are too many.
    key_hashes: Option<FxHashSet<u64>>,
    /// A row for each entry: its number, object, key, and error if it has one.
    pub arrivals: StreamId,
    /// The bytes of rejected entries: the entry's number, the piece's, and the piece.
    pub pieces: StreamId,
    /// All entries, accepted or rejected.
    pub entries: u32,
    pub rejected: u32,
    pub rejected_objects: BTreeSet<String>,
    pub first_reject: Option<Reject>,
    /// What a rejected entry needs around it to be read again.
    pub envelope: String,
}

impl Batch {
    pub fn new(spool_dir: &Path) -> Self {
        let mut spool = Spool::new(spool_dir.to_owned());
        Self {
            arrivals: spool.open_stream(),
            pieces: spool.open_stream(),
            spool,
            current_entry: EntryBuffer::new(spool_dir.to_owned()),
            objects: Vec::new(),
            rows: Vec::new(),
            positions: HashMap::new(),
            key_hashes: Some(FxHashSet::default()),
            entries: 0,
            rejected: 0,
            rejected_objects: BTreeSet::new(),
            first_reject: None,
            envelope: String::new(),
        }
    }

    /// The names of all objects that have entries here, accepted or rejected.
    pub fn object_names(&self) -> BTreeSet<&str> {
        self.positions.keys().chain(&self.rejected_objects).map(String::as_str).collect()
    }

    /// False only if no two accepted entries have one key.
    pub fn may_repeat_a_key(&self) -> bool {
        self.key_hashes.is_none()
    }

    /// When the server runs out of locks, it does not say how many are needed. Other errors stay as they are.
    pub(super) fn explain_lock_shortage(&self, error: Error) -> Error {
        if error.sqlstate().as_deref() != Some("53200") {
            return error;
        }
        let tables = table_names(&self.objects).len();
        error.during(format!(
            "writing {tables} tables needs up to {} locks (max_locks_per_transaction times max_connections must be above that)",
            tables * LOCKS_PER_TABLE
        ))
    }

    /// Adds a row to the current entry. `fields` are the columns after the group's.
    pub fn add_row(
        &mut self,
        table: usize,
        kind: RowKind,
        is_deleted: bool,
        fields: &[u8],
    ) -> io::Result<()> {
        self.current_entry.push(RowHead { table, kind, is_deleted }, fields)
    }

    /// Takes back the rows that the current entry has given a table so far.
    pub fn withdraw_rows(&mut self, table: usize) {
        self.current_entry.withdraw(table);
    }

    /// Ends the current entry, keeping its rows.
    pub fn accept(&mut self, object: &Object, group: &Group) -> io::Result<()> {
        let entry = self.next_entry();
        let position = self.position(object);
        let hash = FxBuildHasher.hash_one((position, &group.key));
        if let Some(hashes) = &mut self.key_hashes
            && (!hashes.insert(hash) || hashes.len() > MAX_KEY_HASHES)
        {
            self.key_hashes = None;
        }
        let (spool, tables) = (&mut self.spool, &mut self.rows[position]);
        let mut marked_lines = vec![0_u32; if group.is_deleted { tables.len() } else { 0 }];
        self.current_entry.drain(|head, fields, size| {
            if let Some(lines) = marked_lines.get_mut(head.table) {
                *lines += u32::from(head.kind == RowKind::Present);
            }
            tables[head.table].has_gone |= head.kind == RowKind::Gone;
            spool.append(tables[head.table].stream, |out| {
                copy::row(out, 3 + object.tables[head.table].columns.len());
                copy::bytes(out, &entry);
                copy::bytes(out, &(head.kind as i16).to_be_bytes());
                copy::boolean(out, head.is_deleted || group.is_deleted);
                out.extend_from_slice(&group.fields);
                let start = out.len();
                out.resize(start + size, 0);
                fields.read_exact(&mut out[start..])
            })
        })?;
        self.add_arrival(&object.name, Some(&group.key), None, &marked_lines)
    }

    /// Ends the current entry, dropping its rows and keeping its bytes.
    pub fn reject(&mut self, reject: Reject, mut bytes: impl Read) -> io::Result<()> {
        self.current_entry.clear();
        let entry = self.next_entry();
        self.add_arrival(&reject.object, reject.key.as_ref(), Some(&reject.reason), &[])?;
        self.rejected += 1;
        if self.rejected_objects.len() < MAX_REJECTED_OBJECTS {
            self.rejected_objects.insert(reject.object.clone());
        }
        self.first_reject.get_or_insert(reject);
        let mut piece = Vec::new();
        for number in 0i32.. {
            piece.clear();
            if (&mut bytes).take(PIECE_BYTES).read_to_end(&mut piece)? == 0 {
                break;
            }
            self.spool.append(self.pieces, |out| {
                copy::row(out, 3);
                for field in [&entry, &number.to_be_bytes(), piece.as_slice()] {
                    copy::bytes(out, field);
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Numbers the entry, from 1, and returns that number as an integer's binary form.
    fn next_entry(&mut self) -> [u8; 4] {
        self.entries += 1;
        self.entries.to_be_bytes()
    }

    /// `marked_lines` are its rows in each table, if it is marked for deletion.
    fn add_arrival(
        &mut self,
        object: &str,
        key: Option<&EntryKey>,
        error: Option<&str>,
        marked_lines: &[u32],
    ) -> io::Result<()> {
        let (entry, marked_lines) =
            (self.entries.to_be_bytes(), Vec::from_iter(marked_lines.iter().map(u32::to_string)));
        self.spool.append(self.arrivals, |out| {
            copy::row(out, 5);
            copy::bytes(out, &entry);
            copy::bytes(out, object.as_bytes());
            let array = |out: &mut Vec<u8>, items: Option<&Vec<String>>| match items {
                Some(items) => copy::text_array(out, items),
                None => copy::null(out),
            };
            array(out, key);
            copy::optional_text(out, error);
            array(out, Some(&marked_lines).filter(|lines| !lines.is_empty()));
            Ok(())
        })
    }

    fn position(&mut self, object: &Object) -> usize {
        if let Some(&position) = self.positions.get(&object.name) {
            return position;
        }
        let tables =
            object.tables.iter().map(|_| TableRows { stream: self.spool.open_stream(), has_gone: false });
        self.rows.push(tables.collect());
        self.objects.push(object.clone());
        self.positions.insert(object.name.clone(), self.objects.len() - 1);
        self.objects.len() - 1
    }
}
