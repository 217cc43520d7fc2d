//! When to try again, following Google's table of errors.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

use super::{Failure, StoreError};
use crate::host::{Host, Moment};
use crate::{Error, Result};

const MIN_PAUSE: Duration = Duration::from_millis(20);
const MAX_PAUSE: Duration = Duration::from_secs(1);
/// How many times longer [`Timeouts::persisting`] is than the usual budget.
const PERSISTENCE: u32 = 6;
/// The least wait before a request is repeated while it is still under way. Any sooner would only double
/// the load on a store that is a little slow.
pub(super) const MIN_PATIENCE: Duration = Duration::from_millis(200);

/// How long to wait for the store.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timeouts {
    /// For one request.
    pub(crate) request: Duration,
    /// For an operation whose requests keep failing.
    pub(crate) retrying: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self { request: Duration::from_secs(5), retrying: Duration::from_secs(5) }
    }
}

impl Timeouts {
    /// The longer budget for losing races, and for learning what became of callers' data.
    pub(super) fn persisting(self) -> Duration {
        self.retrying.saturating_mul(PERSISTENCE)
    }
}

/// How soon an operation needs its answer. The most pressing sorts first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Urgency {
    /// It renews a lease that ends then, and no caller waits for it.
    Renewal(Moment),
    /// A caller needs it by `until`. It stays urgent after that, as a lease's renewal is queued behind it.
    AheadOfRenewal { lease_end: Moment, until: Moment },
    /// An answer is of little use after then.
    Until(Moment),
    #[default]
    None,
}

impl Urgency {
    /// How long to wait for one answer, or after one failure, and still have time for more tries.
    pub(super) fn patience(self, now: Moment) -> Option<Duration> {
        let end = match self {
            Self::AheadOfRenewal { until, .. } if now < until => until,
            Self::AheadOfRenewal { lease_end: end, .. } | Self::Renewal(end) | Self::Until(end) => end,
            Self::None => return None,
        };
        Some(end.checked_sub(now)? / 3)
    }

    /// When to suspect that a request sent `now` is lost. Its answer still counts after that.
    pub(super) fn overdue_at(self, now: Moment, round_trip: Duration) -> Option<Moment> {
        Some(now + self.patience(now)?.max(MIN_PATIENCE).max(round_trip * 2))
    }

    /// The same urgency, for a request that is not an unattended renewal.
    pub(crate) fn awaited(self) -> Self {
        if let Self::Renewal(end) = self { Self::Until(end) } else { self }
    }

    /// The same urgency, for an operation that holds up the renewal of a lease.
    pub(super) fn ahead_of(self, lease_end: Moment) -> Self {
        match self {
            Self::Renewal(_) => Self::Renewal(lease_end),
            Self::AheadOfRenewal { until, .. } | Self::Until(until) => {
                Self::AheadOfRenewal { lease_end, until: until.min(lease_end) }
            }
            Self::None => Self::AheadOfRenewal { lease_end, until: lease_end },
        }
    }

    pub(crate) fn is_renewal(self) -> bool {
        matches!(self, Self::Renewal(_))
    }
}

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
        self.after_with(error, sent, Urgency::None).await
    }

    /// The same, with a pause that leaves time for more tries.
    pub(super) async fn after_with(
        &mut self,
        error: StoreError,
        sent: Moment,
        urgency: Urgency,
    ) -> Result<()> {
        let host = self.host;
        let (since, pauses) = self.failing.get_or_insert_with(|| (sent, pauses(host)));
        self.failures += 1;
        let elapsed = host.now().saturating_sub(*since);
        let worth_it = match error.kind {
            Failure::Conflict | Failure::Unsent | Failure::Transient | Failure::Unanswered => true,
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
            return Err(Error::Unavailable(
                error.message.retold(format!("{error} (tried {tries} times in {elapsed:.1?})")),
            ));
        }
        tracing::debug!(%error, "request failed; trying again");
        let pause = pauses.next().unwrap_or_default();
        let pause = urgency.patience(host.now()).map_or(pause, |most| pause.min(most.max(MIN_PAUSE)));
        host.sleep(pause.min(self.budget.saturating_sub(elapsed))).await;
        Ok(())
    }
}

fn pauses(host: &Host) -> ExponentialBackoff {
    ExponentialBuilder::new()
        .with_min_delay(MIN_PAUSE)
        .with_max_delay(MAX_PAUSE)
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
            Failure::TooManyKeys => Self::Invalid(error.to_string()),
            _ => Self::Unavailable(error.message),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_renewal_goes_by_the_lease_that_now_ends_first() {
        // A guard with a shorter lease has started, or the one that ended first has been released.
        for lease_end in [SECOND * 3, SECOND * 60] {
            let urgency = Urgency::Renewal(SECOND * 30).ahead_of(lease_end);
            assert!(urgency.is_renewal());
            assert_eq!(urgency.patience(Moment::ZERO), Some(lease_end / 3));
        }
    }

    #[test]
    fn the_lease_takes_over_when_the_callers_time_is_up() {
        let urgency = Urgency::Until(SECOND * 3).ahead_of(SECOND * 30);
        assert_eq!(urgency.patience(Moment::ZERO), Some(SECOND));
        assert_eq!(urgency.patience(SECOND * 3), Some(SECOND * 9));
        assert_eq!(Urgency::Until(SECOND * 3).patience(SECOND * 4), None);
    }
}
