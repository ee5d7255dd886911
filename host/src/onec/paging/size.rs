//! How many entries to ask for. One entry can weigh a kilobyte or megabytes, so pages start small
//! and follow what they turn out to cost.

use std::time::Duration;

use serde::{Deserialize, Serialize};

const FIRST: u64 = 20;
const GROWTH: u64 = 4;
const TARGET_BYTES: u64 = 16 << 20;
const TARGET_TIME: Duration = Duration::from_secs(10);
/// A page's time is partly fixed, so slowness alone must not shrink pages to nothing.
const LEAST_FOR_TIME: u64 = 50;
/// After so many good pages, a size that once failed may be tried again.
const PAGES_TO_FORGET: u32 = 32;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PageSize {
    entries: u64,
    /// The user's upper bound.
    most: u64,
    /// What 1C has been able to bear.
    ceiling: u64,
    good_pages: u32,
}

impl PageSize {
    pub fn new(most: u64) -> Self {
        Self { entries: FIRST.min(most), most, ceiling: u64::MAX, good_pages: 0 }
    }

    pub fn get(&self) -> u64 {
        self.entries
    }

    pub fn limit(&mut self, most: u64) {
        (self.most, self.entries) = (most, self.entries.min(most));
    }

    pub fn observe(&mut self, entries: u64, bytes: u64, took: Duration) {
        if entries == 0 {
            return;
        }
        self.good_pages += 1;
        if self.good_pages == PAGES_TO_FORGET {
            (self.good_pages, self.ceiling) = (0, self.ceiling.saturating_mul(2));
        }
        let by_bytes = TARGET_BYTES * entries / bytes.max(1);
        let by_time = (TARGET_TIME.as_secs_f64() / took.as_secs_f64().max(0.001) * entries as f64) as u64;
        let by_time = by_time.max(self.entries / 2).max(LEAST_FOR_TIME.min(self.entries));
        // Only as far as entries were really seen.
        let grown = self.entries.max(entries * GROWTH);
        self.entries = grown.min(by_bytes).min(by_time).min(self.ceiling).min(self.most).max(1);
    }

    /// After a page that was too much for 1C. False if there is no smaller one.
    pub fn shrink(&mut self) -> bool {
        let was = self.entries;
        self.entries = (was / 2).max(1);
        (self.ceiling, self.good_pages) = (self.entries, 0);
        was > 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes(mut size: PageSize, entry_bytes: u64, entry_time: Duration, pages: usize) -> Vec<u64> {
        let mut next = || {
            size.observe(size.get(), size.get() * entry_bytes, entry_time * size.get() as u32);
            size.get()
        };
        (0..pages).map(|_| next()).collect()
    }

    #[test]
    fn pages_grow_to_whichever_limit_comes_first() {
        let (quick, slow) = (Duration::from_micros(10), Duration::from_millis(50));
        assert_eq!(sizes(PageSize::new(1000), 100, quick, 4), [80, 320, 1000, 1000]);
        assert_eq!(sizes(PageSize::new(1000), 4 << 20, quick, 2), [4, 4]);
        assert_eq!(sizes(PageSize::new(1000), 64 << 20, quick, 1), [1]);
        assert_eq!(sizes(PageSize::new(1000), 100, slow, 3), [80, 200, 200]);
        assert_eq!(sizes(PageSize::new(1000), 100, Duration::from_secs(60), 2), [20, 20]);
    }

    #[test]
    fn a_size_that_failed_is_remembered_for_a_while() {
        let mut size = PageSize::new(1000);
        assert!(size.shrink());
        let after = sizes(size, 100, Duration::ZERO, 33);
        assert_eq!((after[30], after[32]), (10, 20));
        assert!(!PageSize::new(1).shrink());
    }
}
