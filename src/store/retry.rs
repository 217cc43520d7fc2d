//! When to try again, following Google's table of errors.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

use super::{Failure, StoreError};
use crate::host::{Host, Moment};
use crate::{Error, Result};

/// The failures of one operation so far.
pub(super) struct Retry<'a> {
    host: &'a Host,
    budget: Duration,
    /// When the first failed attempt was sent, and the pauses from then on.
    failing: Option<(Moment, ExponentialBackoff)>,
    failures: u32,
    had_internal: bool,
}

impl<'a> Retry<'a> {
    pub(super) fn new(host: &'a Host, budget: Duration) -> Self {
        Self { host, budget, failing: None, failures: 0, had_internal: false }
    }

    pub(super) fn allow(&mut self, budget: Duration) {
        self.budget = self.budget.max(budget);
    }

    /// Waits until the attempt sent at `sent` may be repeated, or gives up.
    pub(super) async fn after(&mut self, error: StoreError, sent: Moment) -> Result<()> {
        let host = self.host;
        let (since, pauses) = self.failing.get_or_insert_with(|| (sent, pauses(host)));
        self.failures += 1;
        let elapsed = host.now().saturating_sub(*since);
        let worth_it = match error.kind {
            Failure::Conflict | Failure::Transient | Failure::Unanswered => true,
            Failure::Internal => !std::mem::replace(&mut self.had_internal, true),
            Failure::Refused
            | Failure::Denied
            | Failure::TooManyKeys
            | Failure::Credentials
            | Failure::Config => {
                return Err(error.into());
            }
        };
        // A first failure always gets a second try: the process may have slept through the budget.
        if !worth_it || (elapsed >= self.budget && self.failures > 1) {
            let tries = self.failures;
            return Err(Error::Unavailable(format!("{error} (tried {tries} times in {elapsed:.1?})")));
        }
        tracing::debug!(%error, "request failed; trying again");
        let pause = pauses.next().unwrap_or_default();
        host.sleep(pause.min(self.budget.saturating_sub(elapsed))).await;
        Ok(())
    }
}

fn pauses(host: &Host) -> ExponentialBackoff {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(20))
        .with_max_delay(Duration::from_millis(400))
        .without_max_times()
        .with_jitter()
        .with_jitter_seed(host.uid().0)
        .build()
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        match error.kind {
            Failure::Credentials => Self::Credentials(error.message),
            Failure::Config => Self::Config(error.message),
            Failure::TooManyKeys => Self::Invalid(error.message),
            _ => Self::Unavailable(error.message),
        }
    }
}
