//! Paging by `$skip` through rows that may shift. 1C has no snapshot and no cursor: a deletion
//! moves every later row forward, past the reader. So pages overlap, and when a page does not begin
//! in the one before, the reader steps back until one does.

use serde::{Deserialize, Serialize};

const MAX_OVERLAP: u64 = 50;
const MAX_ANCHORS: usize = 1000;
const MAX_SETBACKS: u32 = 20;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Overlap {
    pub skip: u64,
    /// The next page should begin with a known key.
    expects_anchor: bool,
    /// Hashes of the last keys that were read with no gap before them.
    anchors: Vec<u64>,
    furthest: u64,
    stepping_back: bool,
    /// Since the reader last got further than before.
    #[serde(skip)]
    setbacks: u32,
}

fn overlap(size: u64) -> u64 {
    (size / 20).clamp(2, MAX_OVERLAP).min(size / 2)
}

impl Overlap {
    /// For another query. The anchors stay, to tell which of its entries are new.
    pub fn restart(&mut self) {
        *self = Self { anchors: std::mem::take(&mut self.anchors), ..Self::default() };
    }

    fn known(&self, keys: &[u64]) -> usize {
        let anchors: rustc_hash::FxHashSet<_> = self.anchors.iter().collect();
        keys.iter().filter(|key| anchors.contains(key)).count()
    }

    /// Takes a page and tells how many of its entries are new. `None` if rows may have slipped
    /// past before it; the next page then lies further back.
    pub fn take(&mut self, keys: &[u64], size: u64) -> Option<u64> {
        let known = self.known(keys);
        // One known key in the middle proves nothing: that very row may have been renamed.
        let anchored = !self.expects_anchor
            || self.skip == 0
            || known >= 2
            || keys.first().is_some_and(|first| self.anchors.contains(first));
        if !anchored {
            self.setbacks += u32::from(!std::mem::replace(&mut self.stepping_back, true));
            self.skip = self.skip.saturating_sub(size - overlap(size));
            return None;
        }
        self.stepping_back = false;
        self.setbacks += u32::from(known == keys.len());
        if !keys.is_empty() {
            self.anchors = keys[keys.len().saturating_sub(MAX_ANCHORS)..].to_vec();
        }
        let end = self.skip + keys.len() as u64;
        let new = ((keys.len() - known) as u64).min(end.saturating_sub(self.furthest));
        if new > 0 {
            (self.furthest, self.setbacks) = (end, 0);
        }
        Some(new)
    }

    /// Goes on after a full page of `entries`, to one of `size`.
    pub fn advance(&mut self, entries: u64, size: u64) {
        let overlap = overlap(size).min(entries / 2);
        self.skip += entries - overlap;
        self.expects_anchor = overlap > 0;
    }

    /// The order is not steady enough, or `$skip` has no effect.
    pub fn is_stuck(&self) -> bool {
        self.setbacks > MAX_SETBACKS
    }
}
