//! Whether the warehouse holds all that the sources had at some moment, for `pritok wait`. No I/O.

use std::collections::HashMap;

use chrono::{DateTime, TimeDelta, Utc};

use super::backlog::Backlog;
use super::gaps;
use super::report::Status;
use crate::handlers::control::HandlerStatus;
use crate::jobs::JobKind;

/// A process that has just started, or a standby, needs this long to take its jobs.
const START_TIME: TimeDelta = TimeDelta::seconds(15);
/// The same for a handler, whose plugin may have to be compiled first.
const HANDLER_START_TIME: TimeDelta = TimeDelta::seconds(60);
/// No waiting removes these problems.
const NEED_A_PERSON: [&str; 4] = ["old_format", "quarantine", "repair_needed", "doubt_unqueued"];
const NEED_A_PROCESS: [&str; 5] =
    ["not_set_up", "source_unread", "table_unread", "load_unrun", "views_unrun"];

#[derive(Debug, PartialEq, Eq)]
pub enum WaitState {
    Done,
    /// With what is still missing.
    Waiting(String),
    Impossible(String),
}

pub struct CatchUpWait {
    since: DateTime<Utc>,
    /// False where Pritok runs one cycle at a time, so that a process may come later.
    expects_daemon: bool,
    /// Since when the tables have held all that the sources had.
    copied_at: Option<DateTime<Utc>>,
    /// Whether the views and the sub-conto have caught up too.
    has_sources: bool,
    /// Since when some work has had no process, without a break.
    unrun_since: Option<DateTime<Utc>>,
    /// By schema and name: since when all that the handler reads has been there, and whether it has handled that.
    handlers: HashMap<(String, String), (DateTime<Utc>, bool)>,
}

impl CatchUpWait {
    pub fn new(since: DateTime<Utc>, expects_daemon: bool) -> Self {
        Self {
            since,
            expects_daemon,
            copied_at: None,
            has_sources: false,
            unrun_since: None,
            handlers: HashMap::new(),
        }
    }

    /// A status is not read at one instant, so each stage is judged by a later status than the stage before it.
    pub fn check(&mut self, status: &Status) -> WaitState {
        let missing = match self.copied_at {
            _ if self.has_sources => self.missing_handler(status),
            None => self.missing_source(status).or_else(|| {
                self.copied_at = Some(status.at);
                Some(WaitState::Waiting("the views have not been checked".to_owned()))
            }),
            Some(copied_at) => missing_views(status, copied_at),
        };
        let problem_among = |codes: &[&str]| {
            let problem = status.problems.iter().find(|problem| codes.contains(&problem.code))?;
            Some(format!("{}. {}", problem.summary, problem.remedy))
        };
        if let Some(reason) = problem_among(&NEED_A_PERSON) {
            return WaitState::Impossible(reason);
        }
        let unrun = if self.has_sources {
            let is_unrun = |one: &&HandlerStatus| one.enabled && !one.has_runner && one.last_error.is_none();
            let handler = status.handlers.iter().filter(is_unrun).find(|one| !one.has_handled(status.at));
            handler.map(|one| (format!("no process is running the handler {}", one.name), HANDLER_START_TIME))
        } else {
            problem_among(&NEED_A_PROCESS).map(|reason| (reason, START_TIME))
        };
        self.unrun_since = unrun.as_ref().and(self.unrun_since.or(Some(status.at)));
        if let (Some((reason, limit)), Some(since), Some(_)) = (unrun, self.unrun_since, &missing)
            && self.expects_daemon
            && status.at >= since + limit
        {
            return WaitState::Impossible(reason);
        }
        match missing {
            Some(state) => state,
            None if std::mem::replace(&mut self.has_sources, true) => WaitState::Done,
            None => WaitState::Waiting("the handlers have not been checked".to_owned()),
        }
    }

    fn missing_source(&self, status: &Status) -> Option<WaitState> {
        let waiting = |what: String, error: Option<&String>| {
            WaitState::Waiting(error.map_or(what.clone(), |error| format!("{what}: {error}")))
        };
        if let Some(problem) = status.problems.iter().find(|problem| problem.code == "not_set_up") {
            return Some(waiting(problem.summary.clone(), None));
        }
        if let Some(source) = status.sources.iter().find(|source| source.caught_up_at < Some(self.since)) {
            return Some(waiting(
                format!("the exchange {} has not caught up", source.plan),
                source.error.as_ref(),
            ));
        }
        let mut tables = status.tables.iter().map(|table| &table.state);
        if let Some(table) = tables.find(|table| table.enabled && table.last_success_at < Some(self.since)) {
            return Some(waiting(
                format!("{} has not been copied", table.source_table),
                table.error.as_ref(),
            ));
        }
        if let Some(object) = status.objects.iter().find(|object| object.is_queued) {
            return Some(waiting(
                format!("the load of {} has not ended", object.object),
                object.error.as_ref(),
            ));
        }
        gaps::find(status).first().map(|gap| waiting(gap.finding().2, gap.reason))
    }

    fn missing_handler(&mut self, status: &Status) -> Option<WaitState> {
        let key = |handler: &HandlerStatus| (handler.schema.clone(), handler.name.clone());
        let is_done = |known: &HashMap<_, (_, bool)>, handler| {
            known.get(&key(handler)).is_some_and(|(_, is_done)| *is_done)
        };
        let (before, mut missing) = (self.handlers.clone(), None);
        for handler in status.handlers.iter().filter(|handler| !is_done(&before, handler)) {
            let feeds = |other: &&HandlerStatus| {
                other.schema == handler.schema
                    && other.name != handler.name
                    && other.writes.iter().any(|table| handler.on.contains(table))
            };
            let name = &handler.name;
            if !status.handlers.iter().filter(feeds).all(|other| is_done(&before, other)) {
                missing.get_or_insert(WaitState::Waiting(format!("the handler {name} has not caught up")));
                continue;
            }
            let (ready_at, has_handled) = self.handlers.entry(key(handler)).or_insert((status.at, false));
            *has_handled = handler.has_handled(*ready_at);
            let reason = match &handler.last_error {
                _ if *has_handled => continue,
                _ if !handler.enabled => format!("the handler {name} is disabled"),
                Some(error) => format!("the handler {name} is failing: {error}"),
                _ if !handler.has_runner => format!("no process is running the handler {name}"),
                _ if !handler.waiting_for.is_empty() => format!("the handler {name} is {}", handler.status),
                _ => format!("the handler {name} has not caught up"),
            };
            if !handler.enabled {
                return Some(WaitState::Impossible(reason));
            }
            missing = Some(WaitState::Waiting(reason));
        }
        missing
    }
}

fn missing_views(status: &Status, copied_at: DateTime<Utc>) -> Option<WaitState> {
    let failing = status.jobs.iter().find(|job| job.kind == JobKind::Views.label() && job.error.is_some());
    let behind = status.backlogs.iter().find(|backlog| backlog.done_until < Some(copied_at));
    failing.and_then(|job| job.error.clone()).or(behind.map(Backlog::summary)).map(WaitState::Waiting)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_time_without_a_process_does_not_end_the_wait() {
        let at = |seconds| DateTime::UNIX_EPOCH + TimeDelta::seconds(seconds);
        let mut wait = CatchUpWait::new(at(0), true);
        for (now, has_runner, gives_up) in [
            (0, true, false),
            (1, true, false),
            (100, false, false),
            (159, true, false),
            (200, false, false),
            (260, false, true),
        ] {
            let handler =
                HandlerStatus { enabled: true, is_due: true, has_runner, ..HandlerStatus::default() };
            let state = wait.check(&Status { at: at(now), handlers: vec![handler], ..Status::default() });
            assert_eq!(matches!(state, WaitState::Impossible(_)), gives_up, "at {now}: {state:?}");
        }
    }

    #[test]
    fn a_handler_is_judged_only_after_the_handlers_that_feed_it() {
        let at = |seconds| DateTime::UNIX_EPOCH + TimeDelta::seconds(seconds);
        let handler = |name: &str, on: &str, last_run: i64| HandlerStatus {
            name: name.into(),
            on: vec![on.into()],
            writes: vec![name.into()],
            enabled: true,
            has_runner: true,
            // The source keeps changing.
            is_due: true,
            last_run_at: Some(at(last_run)),
            ..HandlerStatus::default()
        };
        let mut wait = CatchUpWait::new(at(0), true);
        for (now, first_ran, second_ran, is_done) in [
            (0, 0, 0, false),
            (1, 0, 0, false),
            (2, 1, 1, false),
            (4, 3, 3, false),
            (5, 3, 4, false),
            (7, 6, 6, true),
        ] {
            let handlers =
                vec![handler("second", "first", second_ran), handler("first", "source", first_ran)];
            let state = wait.check(&Status { at: at(now), handlers, ..Status::default() });
            assert_eq!(state == WaitState::Done, is_done, "at {now}: {state:?}");
        }
    }
}
