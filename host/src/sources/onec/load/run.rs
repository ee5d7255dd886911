//! One run of a full load: its pages, then the entries that are missing.

use std::slice;
use std::time::Instant;

use sqlx::{AssertSqlSafe, Connection, PgConnection};

use super::marking::{MissingCounts, mass_marking_error};
use super::{LoadReport, LoadTask, Loader, Trigger};
use crate::config::LoadOptions;
use crate::error::{Error, Result};
use crate::jobs;
use crate::jobs::progress::Progress;
use crate::model::quote::timestamptz;
use crate::model::{MERGED_ON, Period};
use crate::postgres::{Lock, locks};
use crate::sources::onec::atom;
use crate::sources::onec::metadata::layout::Form;
use crate::sources::onec::paging::Cursor;
use crate::sources::onec::paging::lookup::{self, Lookup};
use crate::sources::onec::parsed::{self, ParsedReply};
use crate::sources::onec::schema::{self, Readiness};
use crate::sources::onec::state::loads::{Load, LoadGoal, SequenceMark};
use crate::sources::onec::state::{objects, quarantine};
use crate::sources::onec::subject::Subject;
use crate::warehouse::{
    Batch, KeyList, LogRows, MergeInput, Signal, WriteTransaction, arrivals, groups, names, signals,
    table_names,
};

impl Loader {
    pub(super) async fn run(
        &self,
        conn: &mut PgConnection,
        subject: Subject,
        typed: &str,
        task: &LoadTask,
    ) -> Result<Option<LoadReport>> {
        let (db, mut options) = (&self.warehouse.db, task.options);
        let mut subject = self.make_tables(conn, subject).await?;
        let mut states = objects::load_states(conn, Some(subject.name())).await?;
        let state = states.remove(subject.name()).unwrap_or_default();
        let schedule = match &task.trigger {
            // Under another spelling, as after a change of case in 1C, the request would stay in the queue for ever.
            Trigger::Queue if typed != subject.name() => {
                return objects::cancel_request(db, typed, subject.name()).await.map(|()| None);
            }
            // Another process may have done the requested load while this one waited for the object.
            Trigger::Queue if !state.is_required => return Ok(None),
            Trigger::Queue => {
                options.mark_missing = state.marks_missing;
                None
            }
            Trigger::Schedule(name) => Some(name.as_str()),
            Trigger::Command => None,
        };
        let needs_first_load = self.settings.auto_full_load && state.last_load.is_none();
        if schedule.is_some() && needs_first_load && !subject.period.is_whole() {
            tracing::info!(
                "the object has never been loaded, so this load reads all of it, not only the period"
            );
            subject = Subject::find(&self.base, conn, subject.name(), &Period::default()).await?;
            // One that has begun may have kept no seen keys, and marking would start it over.
            options.mark_missing &= !state.is_under_way;
        }

        let (object, period) = (subject.name().to_owned(), subject.period.clone());
        let goal = LoadGoal { object, period, keeps_seen_keys: options.mark_missing };
        let load = Load::begin(db, conn, &goal, schedule).await?;
        let exchange = self.settings.plan.as_deref().unwrap_or_default();
        let log = LogRows::start(conn, exchange, slice::from_ref(&subject.layout.object), None).await?;
        // A cursor that another version wrote and this one cannot read only costs a new start.
        let cursor = match serde_json::from_value::<Cursor>(load.cursor.clone()) {
            Ok(mut cursor) => {
                tracing::info!("resuming the load ({}) after {} entries", subject.period, cursor.entries);
                cursor.resume(options.batch_size);
                cursor
            }
            Err(_) => {
                tracing::info!("starting a load ({})", subject.period);
                Cursor::start(&self.base, &subject, options.batch_size).await
            }
        };
        let report = LoadReport { object: goal.object, ..LoadReport::default() };
        let (subject, saved_at) = (&subject, Instant::now());
        let mut run = LoadRun { loader: self, conn, subject, exchange, load, log, cursor, saved_at, report };
        let finished = run.finish(options).await;
        let LoadRun { report, cursor, .. } = run;
        if finished.as_ref().is_err_and(jobs::is_stopped) {
            tracing::info!(
                "stopped after {} entries; unless it was cancelled, the load will continue from there",
                cursor.entries
            );
        }
        jobs::unless_stopped(finished.map(|()| Some(report)))
    }

    /// Before the first page, so that an empty object gets its tables too.
    async fn make_tables(&self, conn: &mut PgConnection, mut subject: Subject) -> Result<Subject> {
        let (start, mut is_fresh) = (Instant::now(), false);
        loop {
            self.base.save_metadata(conn).await?;
            let objects = slice::from_mut(&mut subject.layout.object);
            match schema::fit(&self.warehouse.db, conn, objects, is_fresh).await? {
                Readiness::Ready => {
                    schema::keep_history(&self.warehouse.db, conn, objects, &*self.base.metadata().await?)
                        .await?;
                    return objects::describe(conn, objects).await.map(|()| subject);
                }
                Readiness::Refused { reason, .. } => return Err(Error::refused(reason)),
                Readiness::NeedsFreshMetadata => {
                    self.base.metadata_since(start).await?;
                    is_fresh = true;
                }
                Readiness::Widened(_) => {}
            }
            subject = Subject::find(&self.base, conn, subject.name(), &subject.period).await?;
        }
    }
}

/// One run of a load. A load that is stopped or fails takes several runs.
struct LoadRun<'a> {
    loader: &'a Loader,
    conn: &'a mut PgConnection,
    subject: &'a Subject,
    exchange: &'a str,
    load: Load,
    log: LogRows,
    /// As far as pages are stored; the reader is one ahead.
    cursor: Cursor,
    saved_at: Instant,
    report: LoadReport,
}

impl LoadRun<'_> {
    async fn finish(&mut self, options: LoadOptions) -> Result<()> {
        let (db, start) = (&self.loader.warehouse.db, Instant::now());
        self.read_pages().await?;
        let missing = self.find_missing(options).await?;

        // Marks and completion are one transaction, so a load that fails marks nothing.
        let mut tx = self.conn.begin().await?;
        let mut write = WriteTransaction::begin_batch(db, &mut tx, Some(self.exchange), &missing).await?;
        // Also with nothing to mark: a package that is recording its keys for this load must end first.
        locks::take(db, &mut tx, &[Lock::Object(self.subject.name())]).await?;
        self.load.skip_seen(&mut tx).await?;
        self.report.marked_missing = arrivals::count_unskipped(&mut tx).await?;
        quarantine::record_batch(&mut tx, &missing, self.exchange, 0).await?;
        let merged = write.merge(&mut tx, MergeInput::Batch { batch: &missing, message_no: 0 }).await?;
        self.load.save(&mut tx, &serde_json::Value::Null, &merged, self.saved_at.elapsed()).await?;
        let unconfirmed = options.mark_missing.then_some(self.report.unconfirmed);
        let object = &self.subject.layout.object;
        let end = self.load.complete(&mut tx, object, unconfirmed).await?;
        self.report.rows_modified = end.rows_modified;
        self.log.record(&mut tx, &merged).await?;
        self.log.finish(&mut tx).await?;
        let tables = table_names(slice::from_ref(object));
        if end.rows_modified > 0 {
            signals::note_load(&mut tx, &tables, self.report.marked_missing > 0).await?;
        }
        if end.needs_rebuild {
            signals::raise(db, &mut tx, &tables, Signal::Rebuild).await?;
        }
        // A deletion is signalled even to the handlers that skip a load's history.
        write.commit(tx, Signal::Change).await?;

        self.report.entries = self.cursor.entries;
        let LoadReport { entries, rows_modified, marked_missing, .. } = self.report;
        tracing::info!(
            "loaded {entries} entries in {:.1?}: {rows_modified} rows modified, {marked_missing} entries marked missing",
            start.elapsed()
        );
        Ok(())
    }

    async fn read_pages(&mut self) -> Result<()> {
        let (Loader { base, warehouse, stop, .. }, subject) = (self.loader, self.subject);
        let mut progress = Progress::start(subject.name(), self.cursor.entries, self.cursor.total);
        let fetch = |mut cursor: Cursor| {
            jobs::until_stopped(stop, async move {
                let asked = SequenceMark::now(&warehouse.db).await?;
                Ok((cursor.next(base, subject).await?, asked, cursor))
            })
        };
        let mut fetched = fetch(self.cursor.clone()).await;
        loop {
            let (mut replies, asked, cursor) = fetched?;
            let Some(last) = replies.pop() else { return Ok(()) };
            // The cursor may be saved only with the last of the replies that it has passed.
            for earlier in replies {
                self.store(earlier, asked).await?;
            }
            self.cursor = cursor.clone();
            progress.reach(self.cursor.entries);
            // A page that 1C fails to give must not cancel the storing of the previous one.
            let next = async { Ok(fetch(cursor).await) };
            (fetched, ()) = tokio::try_join!(next, self.store(last, asked))?;
        }
    }

    /// Stores entries that 1C was asked for at `asked`, together with the load's progress.
    async fn store(&mut self, page: ParsedReply<'_>, asked: SequenceMark) -> Result<()> {
        let db = &self.loader.warehouse.db;
        let transaction = async |conn: &mut PgConnection, batch: &Batch| {
            let mut tx = conn.begin().await?;
            let mut write = WriteTransaction::begin_batch(db, &mut tx, Some(self.exchange), batch).await?;
            self.load.skip_newer(&mut tx, asked).await?;
            quarantine::record_batch(&mut tx, batch, self.exchange, 0).await?;
            let merged = write.merge(&mut tx, MergeInput::Batch { batch, message_no: 0 }).await?;
            let duration = std::mem::replace(&mut self.saved_at, Instant::now()).elapsed();
            self.load.save(&mut tx, &serde_json::json!(self.cursor), &merged, duration).await?;
            self.log.record(&mut tx, &merged).await?;
            write.commit(tx, Signal::FullLoad).await
        };
        let (batch, ()) = page.fit_tables_and_run(db, self.conn, transaction).await?;
        self.report.quarantined += u64::from(batch.rejected);
        parsed::report_rejects(&batch, "a page");
        Ok(())
    }

    /// Deleted entries for the keys whose deletion 1C has confirmed. A row that no page brought may only have
    /// moved to another page or date, so each is asked for by key first.
    async fn find_missing(&mut self, options: LoadOptions) -> Result<Batch> {
        let Loader { base, warehouse, stop, .. } = self.loader;
        let mut missing = Batch::new(&base.client.settings.spool_dir);
        if !options.mark_missing {
            return Ok(missing);
        }
        // The object may have changed its structure since the load began.
        let subject = Subject::find(base, self.conn, self.subject.name(), &self.subject.period).await?;
        let (mut candidates, mut counts) = self.candidates(&subject).await?;
        let mut control_keys = self.cursor.control_keys.clone();
        if control_keys.is_empty() && counts.candidates > 0 && subject.layout.form == Form::Reference {
            control_keys = lookup::any_control_key(base, &subject.layout).await?;
            counts.shows_nothing = control_keys.is_empty();
        }
        let mut first_unconfirmed = None;
        while let Some(keys) = candidates.next(self.conn).await? {
            let count = keys.len() as u64;
            let mut lookup = Lookup::new(base, &subject.layout, &control_keys, keys);
            loop {
                let asked = SequenceMark::now(&warehouse.db).await?;
                let Some(checked) = jobs::until_stopped(stop, lookup.next()).await? else { break };
                if let Some(alive) = checked.alive {
                    self.store(alive, asked).await?;
                }
                atom::add_deletions(&subject.layout, &checked.absent, &mut missing)?;
                counts.absent += checked.absent.len() as u64;
                self.report.unconfirmed += checked.unconfirmed.len() as u64;
                first_unconfirmed = first_unconfirmed.or(checked.unconfirmed.into_iter().next());
            }
            counts.checked += count;
            if let Some(expected) = counts.mass_marking().filter(|_| !options.allow_mass_marking) {
                self.load.abandon(&warehouse.db, self.conn, subject.name()).await?;
                return Err(mass_marking_error(expected, counts.in_period));
            }
        }
        if let Some((key, reason)) = first_unconfirmed {
            let count = self.report.unconfirmed;
            tracing::warn!(
                "{count} entries were on no page, but are not marked as missing: 1C did not confirm that they are deleted. For {}: {reason}",
                key.join(", ")
            );
        }
        names::look_up(self.conn, &mut missing.objects).await?;
        Ok(missing)
    }

    /// The entries of the period that are older than the load and that it has not seen.
    async fn candidates(&mut self, subject: &Subject) -> Result<(KeyList, MissingCounts)> {
        let (db, object) = (&self.loader.warehouse.db, &subject.layout.object);
        let existing = |period, condition: &str| groups::existing(db, object, period, condition);
        let older =
            existing(&subject.period, &format!("t.{MERGED_ON} < {}", timestamptz(self.load.started_at)));
        let unseen = format!("SELECT key FROM ({older}) older WHERE NOT {}", self.load.has_seen("key"));
        let candidates = KeyList::of(self.conn, &unseen).await?;
        let mut counts = MissingCounts { candidates: candidates.count, ..MissingCounts::default() };
        if counts.candidates > 0 {
            let mut count = async |period| {
                let sql = format!("SELECT count(*) FROM ({}) existing", existing(period, "true"));
                sqlx::query_scalar(AssertSqlSafe(sql)).fetch_one(&mut *self.conn).await.map(i64::unsigned_abs)
            };
            let whole = Period::default();
            counts.in_period = count(&subject.period).await?;
            counts.in_table =
                if subject.period.is_whole() { counts.in_period } else { count(&whole).await? };
        }
        Ok((candidates, counts))
    }
}
