//! The part of [`crate::fuzz`] that reads what 1C sends.

use std::collections::HashMap;
use std::sync::LazyLock;

use super::atom::{self, Address, Expected, Feed, Rules};
use super::complaint::Complaint;
use super::metadata::Metadata;
use super::reply::Reply;
use super::xml::XmlResult;
use crate::warehouse::batch::Batch;

const FEED: &[u8] = include_bytes!("../../samples/feed");
static METADATA: LazyLock<Metadata> =
    LazyLock::new(|| Metadata::read(&include_bytes!("../../samples/metadata")[..]).expect("a sound sample"));

fn read(feed: &[u8], metadata: &Metadata, expected: &Expected) -> XmlResult<Feed> {
    let rules = Rules { metadata, refused: &HashMap::new(), max_row_bytes: 1000, expected };
    atom::read(Reply::of(feed)?.reader(), &rules, Batch::new(&std::env::temp_dir()))
}

pub fn feed(input: &[u8]) {
    for expected in [Expected::Page(Some("Date".into())), Expected::Entry] {
        if let Ok(Feed { batch, notes, .. }) = read(input, &METADATA, &expected) {
            assert_eq!(notes.keys.len(), batch.entries as usize, "every entry is stored or quarantined");
        }
    }
    Complaint::read(input);
}

pub fn metadata(input: &[u8]) {
    let Ok(metadata) = Metadata::read(input) else { return };
    metadata.objects().for_each(|object| drop(metadata.layout(object)));
    let feed =
        read(FEED, &metadata, &Expected::Package).expect("no description makes a sound feed unreadable");
    assert_eq!(feed.batch.entries, 5);
}

pub fn entity_key(input: &[u8]) {
    if let Some(key) = Address::parse(&String::from_utf8_lossy(input)).and_then(|address| address.key()) {
        assert!(key.iter().all(|value| !value.contains('\0')), "PostgreSQL can hold the key");
    }
}

#[test]
fn the_samples_fit_each_other() {
    let Feed { batch, drifted, .. } = read(FEED, &METADATA, &Expected::Package).unwrap();
    assert_eq!((batch.entries, batch.first_reject.map(|reject| reject.reason), drifted.len()), (5, None, 0));
}
