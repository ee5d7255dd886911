//! What a handler keeps from one call to the next, besides its tables: its state, its timer and its place in a window.
//!
//! The daemon's own login reads it, and `pritok_commit_run` writes it. So a handler's login needs no right for it.

use std::collections::BTreeMap;
use std::time::Duration;

use chrono::{DateTime, Utc};
use sqlx::types::Json;

use super::checkpoint::{ReadSoFar, Reading};
use super::failure;
use crate::error::Result;
use crate::postgres::{Database, with_timeout};

const MAX_STATE_BYTES: usize = 1 << 20;

type Values = BTreeMap<String, String>;

pub struct Progress {
    db: Database,
    handler: String,
    /// Read when it is first used.
    state: Option<State>,
    /// The value of each key that this call has set, as it was before the call.
    replaced: BTreeMap<String, Option<String>>,
    timer: Option<Option<DateTime<Utc>>>,
    /// `None` outside `handle`.
    reading: Option<Reading>,
    /// Set in `handle` by a handler that stores its own progress, and has done only a part of the window.
    pub(super) unfinished: Option<Unfinished>,
}

/// The call is committed, but `last_run_at` and a rebuild request stay as they are.
#[derive(Debug)]
pub struct Unfinished {
    /// Until the next call. A signal or a request ends the wait.
    pub wait: Duration,
    /// Why a part cannot be done.
    pub error: Option<String>,
}

#[derive(Default)]
struct State {
    values: Values,
    bytes: usize,
}

/// What a call leaves to be committed with its transaction.
#[derive(Debug, Default)]
pub struct CallOutcome {
    /// The label of the block that it finished.
    pub block: Option<String>,
    /// It has ended its window early, after this much.
    pub checkpoint: Option<ReadSoFar>,
    /// `None` removes a key.
    pub state_changes: BTreeMap<String, Option<String>>,
    /// `Some(None)` cancels the timer.
    pub timer: Option<Option<DateTime<Utc>>>,
    pub unfinished: Option<Unfinished>,
}

impl CallOutcome {
    pub fn is_finished(&self) -> bool {
        self.checkpoint.is_none() && self.unfinished.is_none()
    }

    pub fn error(&self) -> Option<&str> {
        self.unfinished.as_ref()?.error.as_deref()
    }
}

impl Progress {
    /// Without `reads_stored`, the state starts empty.
    pub(super) fn new(db: &Database, handler: &str, reads_stored: bool) -> Self {
        Self {
            db: db.clone(),
            handler: handler.to_owned(),
            state: (!reads_stored).then(State::default),
            replaced: BTreeMap::new(),
            timer: None,
            reading: None,
            unfinished: None,
        }
    }

    pub(super) fn begin_window(&mut self, read: ReadSoFar, tables: &[String]) {
        self.reading = Some(Reading::after(read, tables));
    }

    pub fn reading(&mut self) -> Result<&mut Reading> {
        self.reading.as_mut().ok_or_else(|| failure("changes and checkpoints can be used only in `handle`"))
    }

    pub fn call_at(&mut self, time: Option<DateTime<Utc>>) {
        self.timer = Some(time);
    }

    pub async fn values(&mut self) -> Result<&Values> {
        Ok(&self.state().await?.values)
    }

    pub async fn set(&mut self, key: String, value: Option<String>) -> Result<()> {
        if key.contains('\0') || value.as_ref().is_some_and(|value| value.contains('\0')) {
            return Err(failure("its state cannot hold the character U+0000: encode such a text"));
        }
        let size = |value: &Option<String>| value.as_ref().map_or(0, |value| key.len() + value.len());
        let (added, state) = (size(&value), self.state().await?);
        let old = match value {
            Some(value) => state.values.insert(key.clone(), value),
            None => state.values.remove(&key),
        };
        state.bytes = state.bytes + added - size(&old);
        if added > 0 && state.bytes > MAX_STATE_BYTES {
            let limit = MAX_STATE_BYTES >> 20;
            return Err(failure(format!("its state is larger than {limit} MiB: keep large data in a table")));
        }
        let now = state.values.get(&key).cloned();
        if *self.replaced.entry(key.clone()).or_insert(old) == now {
            self.replaced.remove(&key);
        }
        Ok(())
    }

    async fn state(&mut self) -> Result<&mut State> {
        let state = match self.state.take() {
            Some(state) => state,
            None => {
                let read = sqlx::query_scalar(
                    "SELECT coalesce(jsonb_object_agg(key, value), '{}')
                     FROM handlers_1c, jsonb_each_text(plugin_state) WHERE name = $1 AND value IS NOT NULL",
                );
                let Json(values): Json<Values> =
                    with_timeout(read.bind(&self.handler).fetch_one(self.db.pool())).await?;
                State { bytes: values.iter().map(|(key, value)| key.len() + value.len()).sum(), values }
            }
        };
        Ok(self.state.insert(state))
    }

    pub(super) fn finish_call(&mut self, block: Option<String>) -> Result<CallOutcome> {
        let current = |key: String| {
            let value = self.state.as_ref().and_then(|state| state.values.get(&key).cloned());
            (key, value)
        };
        let state_changes: BTreeMap<_, _> =
            std::mem::take(&mut self.replaced).into_keys().map(current).collect();
        let reading = self.reading.take().unwrap_or_default();
        let checkpoint = reading.finish(!state_changes.is_empty()).map_err(failure)?;
        Ok(CallOutcome {
            block,
            checkpoint,
            state_changes,
            timer: self.timer.take(),
            unfinished: self.unfinished.take(),
        })
    }
}
