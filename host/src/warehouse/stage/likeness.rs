//! Whether merging an entry's rows into their stored group would change anything.

use bytes::Bytes;
use rustc_hash::FxHashMap;

use crate::warehouse::batch::{RowKind, StagedRow};

/// A larger group is left for the merge to compare.
const MOST_BYTES: usize = 2 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Likeness {
    New,
    Same,
    /// Also where equal values are only spelt differently.
    Differing,
}

/// Pairs off a group's stored rows, which come first, with the rows that were sent.
#[derive(Default)]
pub struct Pairing {
    pub entry: u32,
    pub sent_bytes: u64,
    stored_bytes: usize,
    /// Each with whether it is gone already.
    unpaired: FxHashMap<Bytes, bool>,
    differs: bool,
}

impl Pairing {
    pub fn begin(&mut self, entry: u32) {
        *self = Self { entry, unpaired: std::mem::take(&mut self.unpaired), ..Self::default() };
        self.unpaired.clear();
        // Or one large group would slow down the clearing of all that follow.
        self.unpaired.shrink_to(64);
    }

    pub fn add_stored(&mut self, row: Bytes) {
        self.stored_bytes += row.len();
        self.differs |= self.stored_bytes > MOST_BYTES;
        if !self.differs {
            let staged = StagedRow(&row);
            self.unpaired.insert(row.slice_ref(staged.flag_and_columns()), staged.is(RowKind::Gone));
        }
    }

    pub fn add_sent(&mut self, row: StagedRow<'_>) {
        self.sent_bytes += row.0.len() as u64;
        if !self.differs && !row.is(RowKind::Gone) {
            self.differs = self.unpaired.remove(row.flag_and_columns()).is_none();
        }
    }

    pub fn likeness(&self) -> Likeness {
        if self.stored_bytes == 0 {
            Likeness::New
        } else if self.differs || self.unpaired.values().any(|is_gone| !is_gone) {
            Likeness::Differing
        } else {
            Likeness::Same
        }
    }
}

#[cfg(test)]
mod tests {
    use RowKind::*;

    use super::*;
    use crate::model::copy;

    fn row(&(kind, text): &(RowKind, &str)) -> Vec<u8> {
        let mut row = Vec::new();
        copy::row(&mut row, 3);
        for field in [&1u32.to_be_bytes(), &(kind as i16).to_be_bytes()[..], text.as_bytes()] {
            copy::bytes(&mut row, field);
        }
        row
    }

    #[test]
    fn a_group_is_the_same_only_if_no_row_is_to_be_added_changed_or_flagged() {
        let large = "a".repeat(MOST_BYTES);
        let mut pairing = Pairing::default();
        for (stored, sent, likeness) in [
            (vec![], vec![(Present, "a")], Likeness::New),
            (vec![], vec![(Gone, "")], Likeness::New),
            (vec![(Present, "a"), (Present, "b")], vec![(Present, "b"), (Present, "a")], Likeness::Same),
            (vec![(Present, "a"), (Gone, "b")], vec![(Present, "a")], Likeness::Same),
            (vec![(Gone, "a")], vec![(Placeholder, "a")], Likeness::Same),
            (vec![(Gone, "a")], vec![(Gone, "")], Likeness::Same),
            (vec![(Present, "a")], vec![(Gone, "a")], Likeness::Differing),
            (vec![(Present, "a")], vec![(Present, "b")], Likeness::Differing),
            (vec![(Present, "a")], vec![(Present, "b"), (Present, "a")], Likeness::Differing),
            (vec![(Present, "a"), (Present, "b")], vec![(Present, "a")], Likeness::Differing),
            (vec![(Gone, "a")], vec![(Placeholder, "b")], Likeness::Differing),
            (vec![(Present, &large)], vec![(Gone, "")], Likeness::Differing),
        ] {
            pairing.begin(1);
            stored.iter().for_each(|stored| pairing.add_stored(row(stored).into()));
            sent.iter().for_each(|sent| pairing.add_sent(StagedRow(&row(sent))));
            assert_eq!(pairing.likeness(), likeness, "{sent:?}");
        }
    }
}
