//! A package or a page, decoded and ready to be staged. It is built with no database at hand, and
//! takes the same memory whatever its size.

mod entry_set;
mod pending;
mod spool;

use std::collections::{BTreeSet, HashMap};
use std::hash::BuildHasher;
use std::io::{self, Read};
use std::path::Path;

pub use entry_set::EntrySet;
use pending::{Pending, RowHead};
use rustc_hash::{FxBuildHasher, FxHashSet};
pub use spool::{Spool, StreamId};

use crate::model::copy;
use crate::model::table::{EntryKey, Object};

const PIECE_BYTES: u64 = 1 << 20;
/// Beyond so many entries, PostgreSQL looks for repeated keys.
const MOST_KEY_HASHES: usize = 200_000;
/// Each takes one of the server's locks. Only a reply full of made-up names has more.
const MOST_REJECTED_OBJECTS: usize = 2000;

/// What a staged row says. The number is its `pritok_kind`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RowKind {
    Present = 0,
    /// The group is empty, and this row stands for it where the warehouse has no such row.
    Placeholder = 1,
    /// The group is empty or deleted; only the group's columns have values.
    Gone = 2,
}

impl RowKind {
    const ALL: [Self; 3] = [Self::Present, Self::Placeholder, Self::Gone];
}

/// What all the rows of an entry share.
pub struct Group {
    pub key: EntryKey,
    /// The leading columns of each table, as `COPY` fields.
    pub fields: Vec<u8>,
    pub flagged: bool,
}

/// An entry on its way to quarantine.
#[derive(Debug, Clone)]
pub struct Reject {
    pub object: String,
    pub key: Option<EntryKey>,
    pub reason: String,
}

/// A `COPY` row of a table's stream: the entry's number, the kind, the flag, and then the table's columns.
#[derive(Clone, Copy)]
pub struct StagedRow<'a>(pub &'a [u8]);

impl<'a> StagedRow<'a> {
    /// What comes before the flag.
    pub const HEAD_BYTES: usize = 16;

    pub fn entry(self) -> u32 {
        u32::from_be_bytes([self.0[6], self.0[7], self.0[8], self.0[9]])
    }

    pub fn is(self, kind: RowKind) -> bool {
        self.0[15] == kind as u8
    }

    pub fn flag_and_columns(self) -> &'a [u8] {
        &self.0[Self::HEAD_BYTES..]
    }
}

#[derive(Debug, Clone, Copy)]
pub struct TableRows {
    pub stream: StreamId,
    pub has_gone: bool,
}

pub struct Batch {
    pub spool: Spool,
    pending: Pending,
    /// The objects that have rows here.
    pub objects: Vec<Object>,
    /// By object, then by table.
    pub rows: Vec<Vec<TableRows>>,
    positions: HashMap<String, usize>,
    /// `None` once two are equal, or there are too many.
    key_hashes: Option<FxHashSet<u64>>,
    /// A row for each entry: its number, object, key, and fault if any.
    pub arrivals: StreamId,
    /// The bytes of rejected entries: the entry's number, the piece's, and the piece.
    pub pieces: StreamId,
    /// All entries, whatever became of them.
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
            pending: Pending::new(spool_dir.to_owned()),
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

    /// The names of all objects that have entries here, sound or not.
    pub fn object_names(&self) -> BTreeSet<&str> {
        self.positions.keys().chain(&self.rejected_objects).map(String::as_str).collect()
    }

    /// False only if no two sound entries have one key.
    pub fn may_repeat_a_key(&self) -> bool {
        self.key_hashes.is_none()
    }

    /// Adds a row to the current entry. `fields` are the columns after the group's.
    pub fn add_row(&mut self, table: usize, kind: RowKind, flagged: bool, fields: &[u8]) -> io::Result<()> {
        self.pending.push(RowHead { table, kind, flagged }, fields)
    }

    /// Takes back the rows that the current entry has given a table so far.
    pub fn withdraw_rows(&mut self, table: usize) {
        self.pending.withdraw(table);
    }

    /// Ends the current entry, keeping its rows.
    pub fn accept(&mut self, object: &Object, group: &Group) -> io::Result<()> {
        let entry = self.arrive(&object.name, Some(&group.key), None)?;
        let position = self.position(object);
        let hash = FxBuildHasher.hash_one((position, &group.key));
        self.key_hashes.take_if(|hashes| !hashes.insert(hash) || hashes.len() > MOST_KEY_HASHES);
        let (spool, tables) = (&mut self.spool, &mut self.rows[position]);
        self.pending.drain(|head, fields, size| {
            tables[head.table].has_gone |= head.kind == RowKind::Gone;
            spool.append(tables[head.table].stream, |out| {
                copy::row(out, 3 + object.tables[head.table].columns.len());
                copy::bytes(out, &entry);
                copy::bytes(out, &(head.kind as i16).to_be_bytes());
                copy::boolean(out, head.flagged || group.flagged);
                out.extend_from_slice(&group.fields);
                let start = out.len();
                out.resize(start + size, 0);
                fields.read_exact(&mut out[start..])
            })
        })
    }

    /// Ends the current entry, dropping its rows and keeping its bytes.
    pub fn reject(&mut self, reject: Reject, mut bytes: impl Read) -> io::Result<()> {
        self.pending.clear();
        let entry = self.arrive(&reject.object, reject.key.as_ref(), Some(&reject.reason))?;
        self.rejected += 1;
        if self.rejected_objects.len() < MOST_REJECTED_OBJECTS {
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

    /// Numbers the entry, from 1, and gives that number as an integer's binary form.
    fn arrive(&mut self, object: &str, key: Option<&EntryKey>, fault: Option<&str>) -> io::Result<[u8; 4]> {
        self.entries += 1;
        let entry = self.entries.to_be_bytes();
        self.spool.append(self.arrivals, |out| {
            copy::row(out, 4);
            copy::bytes(out, &entry);
            copy::bytes(out, object.as_bytes());
            match key {
                Some(key) => copy::text_array(out, key),
                None => copy::null(out),
            }
            copy::optional_text(out, fault);
            Ok(())
        })?;
        Ok(entry)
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
