//! Merging by a key that may hold NULLs, as the keys of marts do.
//!
//! `IS NOT DISTINCT FROM` can use neither an index nor a hash. So the staged keys are split by which
//! of their columns are NULL, and each such pattern is matched with plain `=` and `IS NULL`.

use sqlx::{AssertSqlSafe, PgConnection};

use super::{Counts, Merge, unflagged};
use crate::model::quote::ident;

impl Merge<'_> {
    /// Needs no unique index, so the caller keeps other writers of the target out. With `delete`,
    /// absent rows are removed instead of flagged.
    pub async fn run_nullable(&self, tx: &mut PgConnection, delete: bool) -> sqlx::Result<Counts> {
        let Self { target, stage, present, .. } = self;
        let matches = self.matches(tx).await?;
        let unmatched = |other: &str| -> String {
            matches.iter().map(|same| format!(" AND NOT EXISTS (SELECT FROM {other} AND {same})")).collect()
        };
        let mut counts = Counts::default();
        if let Some(absent) = &self.absent {
            let gone = format!("({}){}", absent.scope, unmatched(&format!("{stage} s WHERE {present}")));
            let statement = if delete {
                format!("DELETE FROM {target} t WHERE {gone}")
            } else {
                format!(
                    "UPDATE {target} t SET {} WHERE {gone} AND {}",
                    self.flagging(absent),
                    unflagged(&absent.cleared)
                )
            };
            counts.deleted = count(tx, statement).await?;
        }
        for same in matches.iter().filter(|_| !self.compared.is_empty()) {
            counts.updated += count(tx, self.update(same)).await?;
        }
        counts.inserted = count(tx, self.insert() + &unmatched(&format!("{target} t WHERE true"))).await?;
        Ok(counts)
    }

    /// For each pattern in the stage, the condition under which `t` and `s` have one key.
    async fn matches(&self, tx: &mut PgConnection) -> sqlx::Result<Vec<String>> {
        let tests: Vec<_> = self.key.iter().map(|name| format!("{} IS NULL", ident(name))).collect();
        let patterns = format!("SELECT DISTINCT ARRAY[{}] FROM {}", tests.join(", "), self.stage);
        let patterns: Vec<Vec<bool>> =
            sqlx::query_scalar(AssertSqlSafe(patterns)).persistent(false).fetch_all(tx).await?;
        let condition = |nulls: Vec<bool>| {
            let columns = self.key.iter().zip(nulls).map(|(name, null)| match null {
                true => format!("t.{0} IS NULL AND s.{0} IS NULL", ident(name)),
                false => format!("t.{0} = s.{0}", ident(name)),
            });
            columns.collect::<Vec<_>>().join(" AND ")
        };
        Ok(patterns.into_iter().map(condition).collect())
    }
}

/// The scope is a plugin's text; in this protocol the server takes one statement and no more.
async fn count(tx: &mut PgConnection, sql: String) -> sqlx::Result<u64> {
    Ok(sqlx::query(AssertSqlSafe(sql)).persistent(false).execute(tx).await?.rows_affected())
}
