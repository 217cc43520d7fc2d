//! A circuit breaker: while the store is down, new calls fail quickly instead of each using up its
//! retries.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::retry::MIN_PATIENCE;
use super::{Failure, StoreError};
use crate::Cause;
use crate::host::{Host, Moment};

/// A failure is forgotten once it is older than a request's timeout plus this.
const FAILURE_REMEMBERED: Duration = Duration::from_secs(5);
/// A probe goes on for this many times as long as its callers wait, as it may have to open a connection.
const PROBE_LIFE: u32 = 5;

/// The store counts as down once every request, including a retry, has failed for as long as one
/// operation keeps trying. Only calls that have not begun consult this; no request is held back.
pub(super) struct Health {
    timeout: Duration,
    /// When the store last answered, and the failures since.
    failures: Mutex<(Moment, Option<Failures>)>,
    answered: Notify,
}

/// An unbroken run of requests that have failed.
struct Failures {
    /// When the first was made, and when it failed.
    asked: Moment,
    first: Moment,
    last: Moment,
    /// Whether one was made after the first had failed. Without that, they may all be one failed request
    /// that several calls shared.
    was_retried: bool,
    cause: Cause,
    /// Until when new calls wait for the latest probe.
    probe_ends: Moment,
    /// Until when the latest probe with a full timeout runs. Such a probe finds a store that is only
    /// slow. There is one at a time, as more would take the streams that waiters need for their reads.
    long_probe_ends: Moment,
}

impl Health {
    pub(super) fn new(timeout: Duration) -> Self {
        Self { timeout, failures: Mutex::default(), answered: Notify::new() }
    }

    /// Takes note of what became of a request that was made at `asked`.
    pub(super) fn note(&self, asked: Moment, now: Moment, error: Option<&StoreError>) {
        use Failure::{Internal, Transient, Unanswered, Unsent};
        let (last_answer, failures) = &mut *self.failures.lock();
        match error.filter(|error| matches!(error.kind, Unsent | Transient | Unanswered | Internal)) {
            // The store has answered a later request.
            Some(_) if asked < *last_answer => {}
            Some(error) => {
                failures.take_if(|streak| self.is_stale(streak, asked));
                let is_retry = failures.as_ref().is_some_and(|streak| asked >= streak.first);
                let streak = failures.get_or_insert_with(|| Failures {
                    asked,
                    first: now,
                    last: now,
                    was_retried: false,
                    cause: error.message.clone(),
                    probe_ends: now,
                    long_probe_ends: now,
                });
                (streak.last, streak.was_retried) = (now, streak.was_retried || is_retry);
                streak.cause.clone_from(&error.message);
            }
            None => {
                *last_answer = now;
                if failures.take().is_some() {
                    self.answered.notify_waiters();
                }
            }
        }
    }

    /// Lets a new call begin, unless the store has been failing for `budget` and does not answer a
    /// probe promptly either. So the first call after a recovery goes through. `probe` sends one,
    /// and gives it up at the given moment.
    pub(super) async fn admit(
        &self,
        host: &Host,
        budget: Duration,
        round_trip: impl FnOnce() -> Duration,
        probe: impl FnOnce(Moment),
    ) -> Result<(), Cause> {
        let answered = self.answered.notified();
        let (until, new_probe, cause) = {
            let failures = &mut self.failures.lock().1;
            let Some(streak) = failures else { return Ok(()) };
            let (now, lasted) = (host.now(), streak.last.saturating_sub(streak.asked));
            if !streak.was_retried || lasted < budget || self.is_stale(streak, now) {
                return Ok(());
            }
            let new_probe = (now >= streak.probe_ends).then(|| {
                let wait = MIN_PATIENCE.max(round_trip() * 2);
                streak.probe_ends = now + wait;
                if now < streak.long_probe_ends {
                    return now + wait * PROBE_LIFE;
                }
                streak.long_probe_ends = now.saturating_add(self.timeout);
                Moment::MAX
            });
            let cause =
                format!("the store is down: every request for {lasted:.1?} has failed: {}", streak.cause);
            (streak.probe_ends, new_probe, streak.cause.retold(cause))
        };
        if let Some(end) = new_probe {
            probe(end);
        }
        host.before(until, answered).await.ok_or(cause)
    }

    fn is_stale(&self, streak: &Failures, now: Moment) -> bool {
        now.saturating_sub(streak.last) > self.timeout.saturating_add(FAILURE_REMEMBERED)
    }
}
