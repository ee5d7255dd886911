//! Retries with growing delays.

use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::shutdown::until_stopped;
use crate::config::Mode;
use crate::error::{Error, Result, Retry};

/// Makes up to `attempts` attempts, while `should_retry` accepts the error. The first delay is at most `interval`.
pub async fn retry<T, E: AsRef<Error>>(
    attempts: u32,
    interval: Duration,
    mut should_retry: impl FnMut(&E) -> bool,
    mut attempt: impl AsyncFnMut() -> Result<T, E>,
) -> Result<T, E> {
    let mut backoff = Backoff::new(interval);
    for _ in 1..attempts {
        match attempt().await {
            Err(error) if should_retry(&error) => {
                tokio::time::sleep(backoff.after_error(error.as_ref()).ok_or(error)?).await;
            }
            result => return result,
        }
    }
    attempt().await
}

/// For what a job needs before its first step, such as an open warehouse. A single cycle makes one attempt.
pub async fn retry_in_loop_mode<T>(
    mode: Mode,
    interval: Duration,
    stop: &CancellationToken,
    attempt: impl AsyncFnMut() -> Result<T>,
) -> Result<T> {
    until_stopped(stop, retry(u32::MAX, interval, |_| mode == Mode::Loop, attempt)).await
}

#[derive(Debug)]
pub struct Backoff {
    interval: Duration,
    failures: u32,
}

impl Backoff {
    /// `interval` is how often the job runs when all is well. The first delay is never longer.
    pub fn new(interval: Duration) -> Self {
        Self { interval, failures: 0 }
    }

    pub fn failures(&self) -> u32 {
        self.failures
    }

    pub fn reset(&mut self) {
        self.failures = 0;
    }

    /// Counts a failure, and gives the delay before the next attempt. `None` if there is none.
    pub fn next_delay(&mut self, retry: Retry) -> Option<Duration> {
        let (first, longest) = match retry {
            Retry::Soon => (Duration::from_secs(1), Duration::from_secs(60)),
            Retry::Slowly => (Duration::from_secs(60), Duration::from_secs(600)),
            Retry::Never => return None,
        };
        let growth = 2u32.saturating_pow(self.failures);
        self.failures = self.failures.saturating_add(1);
        Some(first.min(self.interval).saturating_mul(growth).min(longest))
    }

    /// The same for an error, which is logged if it will be retried.
    pub(super) fn after_error(&mut self, error: &Error) -> Option<Duration> {
        let retry = error.kind().policy().retry;
        (retry != Retry::Never).then(|| self.log_and_delay(error, retry))
    }

    pub(super) fn log_and_delay(&mut self, error: &Error, retry: Retry) -> Duration {
        let delay = self.next_delay(retry).unwrap_or_default();
        let line = format!("{}. Trying again in {delay:.1?}.", error.explain().trim_end_matches('.'));
        match retry {
            Retry::Soon => tracing::warn!("{line}"),
            _ => tracing::error!("{line}"),
        }
        delay
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    fn delays(retry: Retry, count: usize) -> Vec<u64> {
        let mut backoff = Backoff::new(Duration::from_secs(60));
        (0..count).filter_map(|_| backoff.next_delay(retry)).map(|delay| delay.as_secs()).collect()
    }

    #[test]
    fn delays_double_up_to_a_limit() {
        assert_eq!(delays(Retry::Soon, 8), [1, 2, 4, 8, 16, 32, 60, 60]);
        assert_eq!(delays(Retry::Slowly, 6), [60, 120, 240, 480, 600, 600]);
        assert_eq!(delays(Retry::Soon, 100).last(), Some(&60));
    }

    #[test]
    fn bad_settings_are_not_retried() {
        assert!(delays(ErrorKind::Settings.policy().retry, 1).is_empty());
    }
}
