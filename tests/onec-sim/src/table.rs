//! The stored entries of one object.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::layout::{Layout, RECORD_SET};
use crate::object::Object;
use crate::record::Record;

/// Values of the key properties, in their declared order.
pub(crate) type Key = Arc<[String]>;

pub(crate) struct Table {
    pub object: Object,
    pub layout: Layout,
    pub entries: BTreeMap<Key, Arc<Record>>,
}

impl Table {
    pub fn new(object: &Object) -> Self {
        Self { object: object.clone(), layout: Layout::of(object), entries: BTreeMap::new() }
    }

    pub fn put(&mut self, record: Arc<Record>) -> Key {
        let key = self.layout.key_of(&record);
        self.remove(&key);
        // A record set is nothing but its rows.
        if !self.object.has_recorder() || !record.rows(RECORD_SET).is_empty() {
            self.entries.insert(key.clone(), record);
        }
        key
    }

    pub fn remove(&mut self, key: &Key) {
        self.entries.remove(key);
    }
}
