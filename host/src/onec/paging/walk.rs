//! Which page to ask for next. A walk is plain data, saved with each page, and does no I/O.

use std::time::Duration;

use chrono::NaiveDateTime;
use serde::{Deserialize, Serialize};

use super::overlap::Overlap;
use super::size::PageSize;
use super::window::{HOUR, Window, seconds};
use crate::model::period::Period;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Terrain {
    /// No date to go by: `$skip` alone.
    Undated,
    /// 1C sorts by the date, so each page's last date bounds the next and `$skip` serves only ties.
    Ordered,
    /// 1C ignores the order and loads all that matches: a window should fit in one page.
    RecordSets,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ask {
    pub from: Option<NaiveDateTime>,
    pub until: Option<NaiveDateTime>,
    pub skip: u64,
    pub top: u64,
}

/// What a page turned out to hold.
pub struct Answer<'a> {
    /// A hash of each entry's key.
    pub keys: &'a [u64],
    /// The dates that could be read, in the entries' order.
    pub dates: &'a [NaiveDateTime],
    pub bytes: u64,
    pub took: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// Use the page; so many of its entries were not on the one before.
    Keep(u64),
    /// Its entries will come again.
    Discard,
    /// Pages never join up, so the end would never be reached.
    Stuck,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Walk {
    terrain: Terrain,
    window: Window,
    overlap: Overlap,
    size: PageSize,
    /// Nothing has been read since 1C last found a page too heavy.
    overloaded: bool,
    done: bool,
}

impl Walk {
    /// `count` is how many entries the period holds, if 1C says.
    pub fn new(terrain: Terrain, period: &Period, now: NaiveDateTime, most: u64, count: Option<u64>) -> Self {
        let (mut window, size) = (Window::over(period, now), PageSize::new(most));
        if terrain == Terrain::RecordSets && count.is_none_or(|count| count >= size.get()) {
            window.begin_gently();
        }
        Self { terrain, window, overlap: Overlap::default(), size, overloaded: false, done: false }
    }

    pub fn limit(&mut self, most: u64) {
        self.size.limit(most);
    }

    /// `None` once the last page has been read.
    pub fn ask(&self) -> Option<Ask> {
        let (from, until) = self.window.bounds();
        (!self.done).then_some(Ask { from, until, skip: self.overlap.skip, top: self.top() })
    }

    /// Pages can overlap only from two entries on.
    fn top(&self) -> u64 {
        self.size.get().max(2)
    }

    /// Where 1C can send only one entry at a time, a page takes two requests. The overlap goes last, so
    /// that it vouches for the other.
    pub fn requests(&self, ask: Ask) -> Vec<Ask> {
        match self.size.get() {
            1 => [ask.skip + 1, ask.skip].map(|skip| Ask { skip, top: 1, ..ask }).into(),
            _ => vec![ask],
        }
    }

    pub fn take(&mut self, answer: &Answer<'_>) -> Verdict {
        let (top, entries) = (self.top(), answer.keys.len() as u64);
        // More than was asked for is all there is.
        let full = entries == top;
        self.size.observe(entries, answer.bytes, answer.took);
        self.overloaded &= entries == 0;

        if full && self.terrain == Terrain::RecordSets && self.overlap.skip == 0 {
            if self.top() > top {
                return Verdict::Discard;
            }
            if self.window.width() > HOUR {
                self.window.narrow(2);
                return Verdict::Discard;
            }
        }
        let read = self.overlap.skip + entries;
        let new = self.overlap.take(answer.keys, self.top().min(top));
        match new {
            _ if self.overlap.is_stuck() => return Verdict::Stuck,
            None => return Verdict::Discard,
            Some(_) if !full => self.leave_window(read),
            Some(_) if self.cut_window(answer.dates) => self.overlap.restart(),
            Some(_) => self.overlap.advance(entries, self.top()),
        }
        Verdict::Keep(new.unwrap_or(0))
    }

    /// After a page that was too much for 1C. False if nothing smaller can be asked.
    pub fn lighten(&mut self) -> bool {
        let first_time = !std::mem::replace(&mut self.overloaded, true);
        if self.terrain == Terrain::RecordSets && self.window.narrow(4) {
            self.overlap.restart();
            // Windows are sized by the page, so this is also what keeps later ones narrow.
            if first_time {
                self.size.shrink();
            }
            return true;
        }
        self.size.shrink()
    }

    /// Only if 1C really sorted and filtered the page: otherwise its last date says nothing.
    fn cut_window(&mut self, dates: &[NaiveDateTime]) -> bool {
        let (Some(&newest), Some(&oldest)) = (dates.first(), dates.last()) else { return false };
        let (newest, oldest) = (seconds(newest), seconds(oldest));
        let sound = dates.is_sorted_by(|one, next| one >= next)
            && self.window.holds(newest)
            && self.window.holds(oldest);
        let pages = 2.0 * self.top() as f64 / dates.len() as f64;
        self.terrain == Terrain::Ordered
            && sound
            && self.window.cut_after(oldest, ((newest - oldest) as f64 * pages) as i64)
    }

    fn leave_window(&mut self, entries: u64) {
        let filled = entries as f64 / self.top() as f64;
        self.overlap.restart();
        match self.terrain {
            _ if self.window.is_last() => self.done = true,
            Terrain::RecordSets => self.window.pass_gently(filled),
            _ => self.window.pass((2.0 / filled).clamp(1.0, 16.0)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use chrono::TimeDelta;

    use super::*;

    fn time(text: &str) -> NaiveDateTime {
        text.parse().unwrap()
    }

    /// Rows of a key and a date, as a 1C would page them.
    struct Rows {
        terrain: Terrain,
        rows: Vec<(u64, NaiveDateTime)>,
        seen: HashSet<u64>,
        scanned: u64,
        requests: u64,
    }

    impl Rows {
        fn new(terrain: Terrain, dates: impl IntoIterator<Item = NaiveDateTime>) -> Self {
            Self { terrain, rows: (0..).zip(dates).collect(), seen: HashSet::new(), scanned: 0, requests: 0 }
        }

        fn walk(&mut self, most: u64, mut meddle: impl FnMut(&mut Vec<(u64, NaiveDateTime)>)) -> Verdict {
            let mut walk =
                Walk::new(self.terrain, &Period::default(), time("2026-07-01T00:00:00"), most, None);
            while let Some(ask) = walk.ask() {
                meddle(&mut self.rows);
                let within = |date| {
                    ask.from.is_none_or(|from| date >= from) && ask.until.is_none_or(|until| date < until)
                };
                let mut matching: Vec<_> =
                    self.rows.iter().copied().filter(|(_, date)| within(*date)).collect();
                if self.terrain == Terrain::Ordered {
                    matching.sort_by_key(|(_, date)| std::cmp::Reverse(*date));
                }
                self.scanned += matching.len() as u64;
                self.requests += 1;
                assert!(ask.top <= most && self.requests < 5000);
                let (keys, dates): (Vec<_>, Vec<_>) =
                    matching.into_iter().skip(ask.skip as usize).take(ask.top as usize).unzip();
                match walk.take(&Answer { keys: &keys, dates: &dates, bytes: 1, took: Duration::ZERO }) {
                    Verdict::Keep(_) => self.seen.extend(keys),
                    Verdict::Discard => {}
                    Verdict::Stuck => return Verdict::Stuck,
                }
            }
            Verdict::Keep(self.seen.len() as u64)
        }
    }

    fn spread(count: i64, minutes: i64) -> impl Iterator<Item = NaiveDateTime> {
        (0..count).map(move |at| time("2025-01-01T00:00:00") - TimeDelta::minutes(at * minutes))
    }

    #[test]
    fn junk_years_and_crowded_seconds_are_all_reached_in_few_requests() {
        for terrain in [Terrain::Undated, Terrain::Ordered, Terrain::RecordSets] {
            let odd =
                ["0001-01-01T00:00:00", "0209-05-01T00:00:00", "2024-12-31T23:59:59", "3999-12-31T23:59:59"];
            let mut rows = Rows::new(terrain, spread(300, 900).chain(odd.map(time).repeat(120)));
            assert_eq!(rows.walk(50, |_| {}), Verdict::Keep(780), "{terrain:?}");
            assert!(rows.requests < 300, "{terrain:?}: {}", rows.requests);
        }
    }

    #[test]
    fn the_rows_that_windows_match_grow_in_line_with_the_object() {
        for terrain in [Terrain::Ordered, Terrain::RecordSets] {
            let [small, large] = [2000, 20_000].map(|count| {
                let mut rows = Rows::new(terrain, spread(count, 60));
                assert_eq!(rows.walk(100, |_| {}), Verdict::Keep(count as u64));
                rows.scanned
            });
            assert!(large < 12 * small, "{terrain:?}: {small} and {large}");
        }
    }

    #[test]
    fn no_unchanged_row_is_missed_however_the_others_shift() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let terrain = [Terrain::Undated, Terrain::Ordered, Terrain::RecordSets][seed as usize % 3];
            let mut rows = Rows::new(terrain, spread(200, random.i64(0..2)));
            let mut next_key = 1000..;
            let verdict = rows.walk(random.u64(6..40), |rows| {
                for _ in 0..random.usize(0..12) * random.usize(0..2) {
                    // Only odd keys are ever deleted or added.
                    let at = random.usize(0..rows.len());
                    match random.u8(0..4) {
                        0 => rows.insert(at, (next_key.next().unwrap() * 2 + 1, rows[at].1)),
                        _ if rows[at].0 % 2 == 1 => drop(rows.remove(at)),
                        _ => {}
                    }
                }
            });
            assert_ne!(verdict, Verdict::Stuck, "seed {seed}");
            assert!((0..200).step_by(2).all(|key| rows.seen.contains(&key)), "seed {seed}");
        }
    }

    #[test]
    fn an_order_that_never_repeats_fails_rather_than_loops() {
        let mut random = fastrand::Rng::with_seed(1);
        assert_eq!(
            Rows::new(Terrain::Undated, spread(5000, 1)).walk(10, |rows| random.shuffle(rows)),
            Verdict::Stuck
        );
    }

    #[test]
    fn lightening_ends_when_nothing_smaller_can_be_asked() {
        for terrain in [Terrain::Undated, Terrain::RecordSets] {
            let mut walk = Walk::new(terrain, &Period::default(), time("2026-07-01T00:00:00"), 1000, None);
            assert!((0..40).any(|_| !walk.lighten()));
            assert!(walk.requests(walk.ask().unwrap()).iter().all(|request| request.top == 1));
        }
    }
}
