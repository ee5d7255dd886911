//! The job that deletes what the service tables no longer need.

use std::time::Duration;

use sqlx::Connection;

use super::loads;
use crate::error::Result;
use crate::jobs::{self, Job, JobContext, JobId, JobKind, Mode, Next};
use crate::postgres::Database;
use crate::warehouse::history;

/// Deletes abandoned loads, old log rows and versions, old resolved quarantine entries, and the
/// deleted keys that no handler needs.
pub struct RetentionJob<'a>(pub &'a Database);

impl Job for RetentionJob<'_> {
    type Output = ();

    fn id(&self) -> Option<JobId> {
        Some(JobId(JobKind::Retention, "service tables".to_owned()))
    }

    fn interval(&self) -> Duration {
        Duration::from_secs(3600)
    }

    async fn step(&mut self, context: &mut JobContext) -> Result<Next<()>> {
        let deleted = jobs::until_stopped(&context.stop, delete_old_rows(self.0)).await;
        deleted.map_err(|error| error.during("deleting old rows of the service tables"))?;
        Ok(if context.mode == Mode::Loop { Next::Succeeded(self.interval()) } else { Next::Done(()) })
    }
}

async fn delete_old_rows(db: &Database) -> Result<()> {
    let mut conn = db.connect("retention").await?;
    if let Some(retention) = db.settings().log_retention {
        let delete = sqlx::query(
                "WITH resolved AS (DELETE FROM pritok_quarantine WHERE resolved_at < now() - make_interval(secs => $1))
                 DELETE FROM replicator_1c_log WHERE started_at < now() - make_interval(secs => $1)",
            );
        delete.bind(retention.as_secs_f64()).execute(&mut conn).await?;
    }
    let seen_by_all = sqlx::query(
        "DELETE FROM pritok_deleted_rows d WHERE NOT EXISTS (
             SELECT FROM handlers_1c WHERE table_name = ANY(update_on) AND (last_run_at >= d.merged_on) IS NOT TRUE)",
    );
    seen_by_all.execute(&mut conn).await?;
    history::delete_old(db, &mut conn).await?;
    // A process that is run without the daemon's settings must not leave a gap in every history.
    if !db.settings().history.is_empty() {
        history::stop_unlisted(db, &mut conn).await?;
    }
    loads::delete_abandoned(db, &mut conn).await?;
    Ok(conn.close().await?)
}
