//! How far the views and the sub-conto are behind the tables.

use chrono::{DateTime, TimeDelta, Utc};
use serde::Deserialize;

use crate::error::Result;
use crate::jobs::HeldLeases;
use crate::postgres::{Database, Lock, rows};

const LONG_LAG: TimeDelta = TimeDelta::seconds(60);
const LONG_QUEUE: i64 = 1000;

/// Work that follows the tables, and that has not caught up with them.
#[derive(Debug, Default, Deserialize)]
pub struct Backlog {
    pub schema: String,
    /// The register whose sub-conto wait. `None` for the views.
    pub register: Option<String>,
    /// All that the tables had at this time has been done.
    pub done_until: Option<DateTime<Utc>>,
    pub is_long: bool,
    #[serde(skip)]
    pub has_runner: bool,
}

/// `expects_views` is true if the settings ask for views, which may not have been made yet.
pub async fn read(db: &Database, held: &HeldLeases, expects_views: bool) -> Result<Vec<Backlog>> {
    let query = format!(
        "SELECT current_schema() AS schema, NULL AS register, caught_up_at AS done_until, false AS is_long
         FROM (SELECT) one LEFT JOIN pritok_views_state ON true
         WHERE CASE WHEN only_row IS NULL THEN {expects_views}
                    ELSE version <> pritok_views_version() OR EXISTS (TABLE pritok_reference_names_due) END
         UNION ALL
         SELECT current_schema(), object, min(arrived_at) - interval '1 microsecond',
                count(*) > {LONG_QUEUE} OR bool_or(key = '{{}}') OR min(arrived_at) < now() - interval '{} seconds'
         FROM pritok_followed_objects,
              LATERAL (SELECT key, arrived_at FROM pritok_followed_keys k WHERE k.object = pritok_followed_objects.object
                       ORDER BY id LIMIT {LONG_QUEUE} + 1) first
         GROUP BY object",
        LONG_LAG.num_seconds()
    );
    let mut backlogs: Vec<Backlog> = rows(db, &query).await?;
    for backlog in &mut backlogs {
        backlog.has_runner =
            held.contains(if backlog.register.is_some() { Lock::ExtDimensions } else { Lock::Views });
    }
    Ok(backlogs)
}

impl Backlog {
    pub fn summary(&self) -> String {
        match &self.register {
            Some(register) => format!("Not all sub-conto of {register} have been read"),
            None => "The views are behind the tables".to_owned(),
        }
    }
}
