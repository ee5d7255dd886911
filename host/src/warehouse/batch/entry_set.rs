//! Some of a batch's entries, by their numbers, at a bit each.

use sqlx::{AssertSqlSafe, PgConnection};

use crate::error::Result;

#[derive(Debug, Clone, Default)]
pub struct EntrySet(Vec<u64>);

impl EntrySet {
    /// Those for which `query` gives a row with an `entry`.
    pub async fn select(tx: &mut PgConnection, query: &str) -> Result<Self> {
        let words =
            format!("SELECT entry / 64, bit_or(1::bigint << entry % 64) FROM ({query}) chosen GROUP BY 1");
        let words: Vec<(i32, i64)> =
            sqlx::query_as(AssertSqlSafe(words)).persistent(false).fetch_all(tx).await?;
        let mut set = vec![0; words.iter().map(|(at, _)| *at as usize + 1).max().unwrap_or(0)];
        words.into_iter().for_each(|(at, word)| set[at as usize] = word.cast_unsigned());
        Ok(Self(set))
    }

    pub fn insert(&mut self, entry: u32) {
        let at = entry as usize / 64;
        self.0.resize(self.0.len().max(at + 1), 0);
        self.0[at] |= 1 << (entry % 64);
    }

    pub fn contains(&self, entry: u32) -> bool {
        self.0.get(entry as usize / 64).is_some_and(|word| word >> (entry % 64) & 1 == 1)
    }
}
