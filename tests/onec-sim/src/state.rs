//! What the server and the test's handle share.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::base::Base;
use crate::behaviour::Behaviour;
use crate::fault::{Fault, Faults};
use crate::replay::Recordings;
use crate::request::LoggedRequest;

/// Bounds the memory of a simulator that is left running.
const LOG_LIMIT: usize = 100_000;

pub(crate) struct Shared {
    /// The URL of the OData root.
    pub root: String,
    pub base: Lock<Base>,
    /// Apart from the base, so that a long read does not keep other requests from arriving.
    pub traffic: Lock<Traffic>,
    pub behaviour: Lock<Behaviour>,
    pub recordings: Option<Lock<Recordings>>,
}

#[derive(Default)]
pub(crate) struct Traffic {
    pub faults: Faults,
    pub log: VecDeque<LoggedRequest>,
}

impl Traffic {
    /// Logs a request and picks its fault.
    pub fn arrive(&mut self, request: LoggedRequest) -> Fault {
        let fault = self.faults.take(request.kind);
        if self.log.len() == LOG_LIMIT {
            self.log.pop_front();
        }
        self.log.push_back(request);
        fault
    }
}

/// A mutex that outlives a panic, so that a test's first failure is the one it reports.
#[derive(Default)]
pub(crate) struct Lock<T>(Mutex<T>);

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
