//! What a handler does next. No I/O: the runner passes in the state and the time.

use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};

use super::checkpoint::{ReadSoFar, Window};
use super::{Description, RebuildMode};
use crate::model::Crontab;
use crate::warehouse::writes::Boundary;

#[derive(Debug, Clone, Default, serde::Deserialize)]
pub struct HandlerState {
    pub enabled: bool,
    pub last_run_at: Option<DateTime<Utc>>,
    pub update_is_required: bool,
    pub full_rebuild_is_required: bool,
    pub rebuild_cursor: Option<String>,
    /// The number of rebuild requests when the running rebuild began.
    pub rebuild_answers: Option<i64>,
    pub rebuild_started_at: Option<DateTime<Utc>>,
    /// How many rebuilds people have requested.
    pub rebuild_orders: i64,
    pub signal_count: i64,
    /// How many times the structure of its tables has changed.
    pub shape_count: i64,
    /// A table that it writes was dropped or emptied.
    pub has_damaged_table: bool,
    /// The window that it has ended early.
    pub checkpoint: Option<Window>,
    pub is_timer_due: bool,
    /// The times of its timetable up to this one have had their call.
    pub timetable_done_at: Option<DateTime<Utc>>,
    /// By the database's clock.
    pub read_at: DateTime<Utc>,
}

impl HandlerState {
    /// Grows with every rebuild request, from a person or from a change of table structure.
    pub fn rebuild_requests(&self) -> i64 {
        self.rebuild_orders + self.shape_count
    }

    pub fn wants_rebuild(&self) -> bool {
        self.full_rebuild_is_required || self.rebuild_cursor.is_some() || self.last_run_at.is_none()
    }

    /// The stored window that `step` continues, if there is one.
    pub fn unfinished_window(&self, step: &Step) -> Option<&Window> {
        let requests = (*step == Step::Rebuild).then(|| self.rebuild_requests());
        let is_same =
            |window: &&Window| (window.last_run_at, window.rebuild_requests) == (self.last_run_at, requests);
        self.checkpoint.as_ref().filter(is_same).filter(|_| step.is_handle())
    }

    /// The running rebuild's cursor, unless it must start over.
    fn resume_from(&self) -> Option<String> {
        let current = self.rebuild_answers.is_none_or(|answers| answers == self.rebuild_requests());
        self.rebuild_cursor.clone().filter(|_| current && self.last_run_at.is_some())
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Step {
    Setup,
    Increment,
    /// A rebuild in one call.
    Rebuild,
    /// The block after this label, or the first.
    RebuildBlock(Option<String>),
    /// Clears a rebuild request without calling the handler.
    DeclineRebuild,
}

impl Step {
    /// Whether `last_run_at` moves to the step's boundary.
    pub fn closes_window(&self, state: &HandlerState) -> bool {
        match self {
            Self::Setup => false,
            Self::Increment | Self::Rebuild => true,
            Self::RebuildBlock(_) | Self::DeclineRebuild => state.last_run_at.is_none(),
        }
    }

    /// Whether it is a call of `handle`.
    pub fn is_handle(&self) -> bool {
        matches!(self, Self::Increment | Self::Rebuild)
    }

    pub fn rebuilds(&self) -> bool {
        matches!(self, Self::Rebuild | Self::RebuildBlock(_))
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Plan {
    Take(Step),
    /// An increment is due after this long.
    Wait(Duration),
    Idle,
}

/// What one runner remembers between steps. None of it is stored.
#[derive(Debug, Clone, Default)]
pub struct Planner {
    mode: RebuildMode,
    min_interval: Duration,
    timetable: Option<Crontab>,
    /// The `shape_count` for which setup has run.
    set_up_for: Option<i64>,
    /// The `signal_count` of the last window; `None` until the run at start.
    handled_signals: Option<i64>,
    last_window: Option<Instant>,
    /// Blocks and increments take turns, so that one that keeps failing does not stop the other.
    after_block: bool,
    pause: Option<Pause>,
}

/// After a call that has done only a part of its work.
#[derive(Debug, Clone, Copy)]
struct Pause {
    /// The counts of signals and of rebuild requests that the call saw.
    counts: (i64, i64),
    since: Instant,
    length: Duration,
}

impl Planner {
    pub fn new(Description { rebuild, min_interval, timetable, .. }: &Description) -> Self {
        Self { mode: *rebuild, min_interval: *min_interval, timetable: timetable.clone(), ..Self::default() }
    }

    pub fn plan(&self, state: &HandlerState, now: Instant) -> Plan {
        if !state.enabled {
            return Plan::Idle;
        }
        // Before setup, which waits for tables: their first rows must fall after the first boundary.
        if state.wants_rebuild() && self.mode == RebuildMode::Never {
            return Plan::Take(Step::DeclineRebuild);
        }
        if self.set_up_for != Some(state.shape_count) || state.has_damaged_table {
            return Plan::Take(Step::Setup);
        }
        if let Some(Pause { counts, since, length }) = self.pause {
            let has_news = counts != (state.signal_count, state.rebuild_requests());
            let until = since + if has_news { length.min(self.min_interval) } else { length };
            if now < until {
                return Plan::Wait(until - now);
            }
        }
        let increment = self.increment(state, now);
        match self.mode {
            _ if !state.wants_rebuild() => increment,
            RebuildMode::Blocks if self.after_block && matches!(increment, Plan::Take(_)) => increment,
            RebuildMode::Blocks => Plan::Take(Step::RebuildBlock(state.resume_from())),
            _ => Plan::Take(Step::Rebuild),
        }
    }

    fn increment(&self, state: &HandlerState, now: Instant) -> Plan {
        if state.unfinished_window(&Step::Increment).is_some() {
            return Plan::Take(Step::Increment);
        }
        let is_due = self.handled_signals.is_none() || state.update_is_required || self.is_time_due(state);
        if state.last_run_at.is_none() || !is_due {
            return Plan::Idle;
        }
        let elapsed = self.last_window.map_or(Duration::MAX, |at| now.duration_since(at));
        match self.min_interval.saturating_sub(elapsed) {
            Duration::ZERO => Plan::Take(Step::Increment),
            left => Plan::Wait(left),
        }
    }

    fn has_timetable_fired(&self, state: &HandlerState) -> bool {
        let done_at = self.timetable.as_ref().zip(state.timetable_done_at.or(state.last_run_at));
        done_at.is_some_and(|(timetable, done_at)| timetable.fires_between(done_at, state.read_at))
    }

    fn is_time_due(&self, state: &HandlerState) -> bool {
        state.is_timer_due || self.has_timetable_fired(state)
    }

    /// Whether this runner has begun a window itself, and not only continued that of an earlier one.
    pub fn has_begun_window(&self) -> bool {
        self.handled_signals.is_some()
    }

    /// The flag is still set only because the same write holds the boundary back: nothing is new.
    pub fn would_repeat(&self, state: &HandlerState, boundary: Boundary) -> bool {
        self.handled_signals == Some(state.signal_count)
            && state.last_run_at == Some(boundary.at)
            && !self.is_time_due(state)
    }

    pub fn new_window(
        &self,
        step: &Step,
        state: &HandlerState,
        Boundary { at, held_back }: Boundary,
    ) -> Window {
        Window {
            last_run_at: state.last_run_at,
            rebuild_requests: (*step == Step::Rebuild).then(|| state.rebuild_requests()),
            boundary: at,
            held_back,
            signal_count: state.signal_count,
            is_for_timetable: step.is_handle() && self.has_timetable_fired(state),
            is_for_timer: step.is_handle() && state.is_timer_due,
            read: ReadSoFar::default(),
        }
    }

    pub fn sources(&self, step: &Step, state: &HandlerState, window: &Window) -> Vec<&'static str> {
        let is_continued = state.unfinished_window(step).is_some();
        let at_start = self.handled_signals.is_none() && !is_continued;
        let reasons = [
            ("startup", at_start && (*step == Step::Setup || step.closes_window(state))),
            ("db_signal", *step == Step::Increment && state.update_is_required && !is_continued),
            ("full_rebuild", step.rebuilds()),
            ("timetable", window.is_for_timetable),
            ("timer", window.is_for_timer),
            ("checkpoint", is_continued),
        ];
        reasons.into_iter().filter(|(_, holds)| *holds).map(|(word, _)| word).collect()
    }

    pub fn attempted(&mut self, step: &Step) {
        self.after_block = matches!(step, Step::RebuildBlock(_));
    }

    /// In place of [`Self::succeeded`], after a call that has done only a part of its work.
    pub fn left_unfinished(&mut self, state: &HandlerState, since: Instant, length: Duration) {
        self.pause = Some(Pause { counts: (state.signal_count, state.rebuild_requests()), since, length });
        self.handled_signals = None;
    }

    /// `state` is the one that the step was planned from.
    pub fn succeeded(&mut self, step: &Step, state: &HandlerState, started: Instant) {
        self.pause = None;
        if *step == Step::Setup {
            self.set_up_for = Some(state.shape_count);
        } else if *step != Step::DeclineRebuild
            && step.closes_window(state)
            && state.unfinished_window(step).is_none()
        {
            (self.handled_signals, self.last_window) = (Some(state.signal_count), Some(started));
        }
    }
}

#[cfg(test)]
mod tests {
    use RebuildMode::{Blocks, Never, Whole};

    use super::*;

    const EPOCH: DateTime<Utc> = DateTime::UNIX_EPOCH;

    fn state(facts: &str) -> HandlerState {
        let has = |fact| facts.split(' ').any(|word| word == fact);
        HandlerState {
            enabled: !has("disabled"),
            last_run_at: (!has("new")).then_some(EPOCH),
            update_is_required: has("signalled"),
            full_rebuild_is_required: has("requested") || has("midway"),
            rebuild_cursor: has("midway").then(|| "b".to_owned()),
            rebuild_answers: has("midway").then_some(0),
            rebuild_orders: has("requested").into(),
            shape_count: has("altered").into(),
            has_damaged_table: has("dropped"),
            is_timer_due: has("timer"),
            checkpoint: has("checkpoint").then(|| Window { last_run_at: Some(EPOCH), ..Window::default() }),
            ..HandlerState::default()
        }
    }

    fn after(mode: RebuildMode, steps: &[Step], start: Instant) -> Planner {
        let mut planner = Planner::new(&Description { rebuild: mode, ..Description::default() });
        for step in steps {
            planner.attempted(step);
            planner.succeeded(step, &state(""), start);
        }
        planner
    }

    #[test]
    fn the_next_step_follows_from_the_state_and_the_steps_before() {
        use Step::{DeclineRebuild, Increment, RebuildBlock, Setup};
        let (set_up, started) = (&[Setup][..], &[Setup, Increment][..]);
        let in_blocks = &[Setup, Increment, RebuildBlock(None)][..];
        let resume = || Some(RebuildBlock(Some("b".into())));
        for (mode, steps, facts, expected) in [
            (Whole, &[][..], "new", Some(Setup)),
            (Whole, &[], "new disabled", None),
            (Whole, set_up, "new", Some(Step::Rebuild)),
            (Whole, set_up, "", Some(Increment)),
            (Whole, started, "", None),
            (Whole, started, "signalled", Some(Increment)),
            (Whole, started, "signalled disabled", None),
            (Whole, started, "signalled requested", Some(Step::Rebuild)),
            (Whole, started, "altered requested", Some(Setup)),
            (Whole, started, "dropped", Some(Setup)),
            (Whole, started, "timer", Some(Increment)),
            (Whole, started, "timer disabled", None),
            (Whole, started, "checkpoint", Some(Increment)),
            (Whole, started, "checkpoint requested", Some(Step::Rebuild)),
            (Blocks, set_up, "new", Some(RebuildBlock(None))),
            (Blocks, set_up, "midway", resume()),
            (Blocks, in_blocks, "midway", resume()),
            (Blocks, in_blocks, "midway signalled", Some(Increment)),
            (Blocks, started, "midway signalled", resume()),
            (Blocks, started, "midway requested", Some(RebuildBlock(None))),
            (Blocks, in_blocks, "midway new signalled", Some(RebuildBlock(None))),
            (Never, &[], "new", Some(DeclineRebuild)),
            (Never, started, "requested", Some(DeclineRebuild)),
            (Never, &[DeclineRebuild, Setup], "", Some(Increment)),
        ] {
            let now = Instant::now();
            let plan = after(mode, steps, now).plan(&state(facts), now);
            assert_eq!(plan, expected.map_or(Plan::Idle, Plan::Take), "{mode:?} after {steps:?}, {facts}");
        }
    }

    #[test]
    fn the_minimum_interval_delays_increments_but_not_rebuilds_or_the_rest_of_a_window() {
        let (start, seconds) = (Instant::now(), Duration::from_secs);
        let planner =
            Planner { min_interval: seconds(10), ..after(Whole, &[Step::Setup, Step::Increment], start) };
        assert_eq!(planner.plan(&state("signalled"), start + seconds(4)), Plan::Wait(seconds(6)));
        assert_eq!(planner.plan(&state("signalled"), start + seconds(10)), Plan::Take(Step::Increment));
        assert_eq!(planner.plan(&state("requested"), start), Plan::Take(Step::Rebuild));
        assert_eq!(planner.plan(&state("checkpoint"), start), Plan::Take(Step::Increment));
    }

    #[test]
    fn a_held_back_window_is_repeated_only_for_something_new() {
        let planner = after(Whole, &[Step::Setup, Step::Increment], Instant::now());
        let held = Boundary { at: EPOCH, held_back: true };
        assert!(planner.would_repeat(&state("signalled"), held));
        assert!(!planner.would_repeat(&state("signalled timer"), held));
        assert!(!planner.would_repeat(&HandlerState { signal_count: 1, ..state("signalled") }, held));
        assert!(!planner.would_repeat(&state("signalled"), Boundary { at: Utc::now(), ..held }));
    }
}
