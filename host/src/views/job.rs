//! The job that makes the views fit the tables, and keeps the names of references current.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use sqlx::{Connection, PgConnection};

use super::catalog::{self, Catalog};
use super::object::{ObjectKind, ViewObject, label};
use super::plan::Planner;
use super::{apply, reference_names, report};
use crate::config::DatabaseSettings;
use crate::error::{Error, ErrorKind, Result};
use crate::jobs::{self, Job, JobContext, JobId, JobKind, Lease, Mode, Next, health};
use crate::postgres::{Database, Lock};
use crate::warehouse::{history, writes};

const POLL: Duration = Duration::from_millis(250);
/// The shortest time after which a view that could not be made is tried again.
const RETRY_AFTER: Duration = Duration::from_secs(3);
/// A backend's caches grow with each view that it makes.
const OBJECTS_IN_A_SESSION: usize = 500;

pub struct ViewsJob<'a> {
    db: &'a Database,
    settings: &'a DatabaseSettings,
    /// Of the tables that the views were last made for.
    version: Option<String>,
    /// Why not all of them could be made, and when to try again.
    failure: Option<(Error, Instant)>,
}

impl Job for ViewsJob<'_> {
    type Output = ();

    fn id(&self) -> Option<JobId> {
        Some(JobId(JobKind::Views, "names of references".to_owned()))
    }

    fn interval(&self) -> Duration {
        RETRY_AFTER
    }

    async fn step(&mut self, context: &mut JobContext) -> Result<Next<()>> {
        let stop = context.stop.clone();
        let work = async |lease: &mut Lease| jobs::until_stopped(&stop, self.update(&mut lease.conn)).await;
        let result = context.with_lease(Lock::Views, work).await;
        // Another process can have the lease meanwhile, with other settings.
        let wait = result.inspect_err(|_| self.version = None)?;
        match (context.mode, &self.failure) {
            (Mode::Loop, _) => Ok(Next::Succeeded(wait)),
            (Mode::Once, None) => Ok(Next::Done(())),
            (Mode::Once, Some((error, _))) => Err(error.clone()),
        }
    }

    /// A view that cannot be made has a record of its own.
    fn is_failure(&self, error: &Error) -> bool {
        ![ErrorKind::DatabaseUnreachable, ErrorKind::SchemaBlocked].contains(&error.kind())
    }
}

impl<'a> ViewsJob<'a> {
    pub fn new(db: &'a Database, settings: &'a DatabaseSettings) -> Self {
        Self { db, settings, version: None, failure: None }
    }

    /// Returns the time until the next step, so that looking for changes takes only a small share of the time.
    async fn update(&mut self, conn: &mut PgConnection) -> Result<Duration> {
        let (started, started_at) = (Instant::now(), writes::clock(conn).await?);
        let check = sqlx::query_as(
            "SELECT pritok_views_version(), EXISTS (
                 SELECT FROM pritok_views v WHERE error IS NULL
                   AND NOT EXISTS (SELECT FROM pg_class WHERE oid = object_id) AND NOT EXISTS (SELECT FROM pg_proc WHERE oid = object_id))",
        );
        let (version, is_damaged): (String, bool) = check.fetch_one(&mut *conn).await?;
        let wait = POLL.max(20 * started.elapsed());
        let is_retry_due = self.failure.as_ref().is_some_and(|(_, at)| *at <= Instant::now());
        let is_due = is_damaged || is_retry_due || self.version.as_ref() != Some(&version);
        if is_due {
            self.fit_views(conn).await?;
        }
        if reference_names::update(self.db, conn).await? || is_due {
            let save = sqlx::query(
                "INSERT INTO pritok_views_state (version, caught_up_at) VALUES ($1, $2)
                 ON CONFLICT (only_row) DO UPDATE SET version = $1, caught_up_at = $2",
            );
            save.bind(&self.version).bind(started_at).execute(conn).await?;
        }
        Ok(wait.max(started.elapsed().min(Duration::from_secs(5))))
    }

    async fn fit_views(&mut self, conn: &mut PgConnection) -> Result<()> {
        let (started, catalog) = (Instant::now(), Catalog::read(self.db, conn).await?);
        if self.version.is_none() {
            report::unmatched_settings(&catalog, self.settings)
                .iter()
                .for_each(|warning| tracing::warn!("{warning}"));
        }
        reference_names::set_sources(conn, &catalog, self.settings).await?;
        let mut pass = Pass {
            db: self.db,
            conn: None,
            role: self.settings.views.role.as_deref(),
            made: 0,
            errors: Vec::new(),
        };
        let role = sqlx::query("SELECT FROM pg_roles WHERE rolname = $1").bind(pass.role);
        if let (Some(name), None) = (pass.role, role.fetch_optional(&mut *conn).await?) {
            pass.errors.push(format!(
                "the role {name} of views_role does not exist: create it, or correct the setting"
            ));
            pass.role = None;
        }
        pass.run(conn, &catalog, self.settings).await?;
        if pass.made > 0 {
            tracing::info!("made {} views and functions in {:.1?}", pass.made, started.elapsed());
        }
        let error = pass.errors.first().map(|first| {
            let more = pass.errors.len() - 1;
            let more =
                if more > 0 { format!(". `pritok views list` shows {more} more") } else { String::new() };
            Error::new(ErrorKind::SchemaBlocked, format!("{}{more}", first.trim_end_matches('.')))
        });
        if let Some(error) = error
            .as_ref()
            .filter(|new| self.failure.as_ref().is_none_or(|(old, _)| old.to_string() != new.to_string()))
        {
            tracing::warn!("{error}");
        }
        health::record(self.db, &JobId(JobKind::Views, "views".to_owned()), RETRY_AFTER, error.as_ref())
            .await;
        self.failure = error.map(|error| {
            (error, Instant::now() + RETRY_AFTER.max(10 * started.elapsed()).min(20 * RETRY_AFTER))
        });
        self.version = Some(catalog.version);
        Ok(())
    }
}

/// One walk over all tables. An object that fails holds up no other.
struct Pass<'a> {
    db: &'a Database,
    conn: Option<PgConnection>,
    role: Option<&'a str>,
    made: usize,
    errors: Vec<String>,
}

impl Pass<'_> {
    async fn run(
        &mut self,
        conn: &mut PgConnection,
        catalog: &Catalog,
        settings: &DatabaseSettings,
    ) -> Result<()> {
        let mut stored = apply::read_stored(conn).await?;
        let mut planner = Planner::new(catalog, settings, catalog::read_names(conn).await?);
        let (mut totals, mut seen) = (BTreeSet::new(), BTreeSet::new());
        for (table, meaning) in planner.tables() {
            if catalog.has_history(table, &settings.history) {
                match history::keep(self.db, conn, &table.name, None).await {
                    Err(error) if error.kind() == ErrorKind::DatabaseConflict => {
                        self.errors.push(format!(
                            "cannot start the history of {}: it is busy. Pritok tries again soon",
                            table.name
                        ));
                    }
                    kept => kept?,
                }
            }
            let (plan, mut failed) = (planner.plan(table, meaning), Vec::new());
            catalog::save_names(conn, &mut planner.names).await?;
            totals.extend(plan.totals);
            for object in &plan.objects {
                if !seen.insert(object.key()) {
                    if object.is_view() {
                        let name = label(&object.key());
                        self.errors.push(format!(
                            "cannot make {name} for {}: another table has this view. Rename its target_table",
                            table.name
                        ));
                    }
                    continue;
                }
                let old = stored.remove(&object.key());
                if old.is_some_and(|old| old.error.is_none() && old.digest == Some(object.digest(self.role)))
                {
                    continue;
                }
                if let Some(error) = self.make(object, &failed).await? {
                    apply::record(conn, &object.key(), Some(&error)).await?;
                    self.errors.push(format!("cannot make {}: {error}", label(&object.key())));
                    failed.push(object.relation());
                }
            }
        }
        // What is no longer wanted stays until `pritok views drop`, since people may still read it.
        for (key, _) in stored.iter().filter(|(_, old)| !old.is_ours) {
            apply::remove(conn, key).await?;
        }
        apply::renew_ids(conn).await?;
        for name in
            catalog.totals.difference(&totals).filter(|_| self.errors.is_empty() && settings.views.is_on)
        {
            if let Err(error) = apply::remove_totals(self.db, conn, name).await {
                tracing::info!(
                    "the monthly totals {name} are no longer used, and cannot be dropped now: {error}"
                );
            }
        }
        match self.conn.take() {
            Some(own) => Ok(own.close().await?),
            None => Ok(()),
        }
    }

    /// Returns why it could not be made. `failed` are the views of the same table that could not.
    async fn make(&mut self, object: &ViewObject, failed: &[String]) -> Result<Option<String>> {
        if let ObjectKind::Inlined { over } = &object.kind
            && failed.contains(over)
        {
            return Ok(Some(format!("it needs the view {over}")));
        }
        let mut conn = match self.conn.take() {
            Some(conn) => conn,
            None => self.db.connect("views").await?,
        };
        let error = match apply::create(self.db, &mut conn, object, self.role).await {
            Ok(()) => None,
            Err(error) => Some(match error.kind() {
                ErrorKind::DatabaseUnreachable => return Err(error),
                ErrorKind::DatabaseConflict => "a query is reading it. Pritok tries again soon".to_owned(),
                ErrorKind::DatabaseDenied => format!(
                    "{error}. Pritok's login needs the right CREATE in the database and in this schema"
                ),
                _ => error.to_string(),
            }),
        };
        if error.is_some() {
            // A dropped transaction is rolled back only with the connection's next statement.
            conn.ping().await?;
        }
        self.made += usize::from(error.is_none());
        if error.is_none() && self.made.is_multiple_of(OBJECTS_IN_A_SESSION) {
            conn.close().await?;
        } else {
            self.conn = Some(conn);
        }
        Ok(error)
    }
}
