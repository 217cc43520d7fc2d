//! Records the crate's metrics, if the `metrics` feature is on. No label holds a lock's name or a key, so
//! the number of time series stays bounded.
#![cfg_attr(not(feature = "metrics"), allow(unused_variables))]

use std::time::Duration;

/// The kind of the mutexes with which limiters take turns. Each has the name of its limiter's record.
pub(crate) const TURN_KIND: &str = "dslock_turns";

/// Whether to log and measure locks of `kind`. The rate limiter's internal mutexes are left out, as
/// waiting for one or losing it is routine.
pub(crate) fn reports(kind: &str) -> bool {
    kind != TURN_KIND
}

pub(crate) fn request(method: &'static str, succeeded: bool) {
    #[cfg(feature = "metrics")]
    metrics::counter!(
        "dslock_requests_total",
        "method" => method,
        "result" => if succeeded { "ok" } else { "error" },
    )
    .increment(1);
}

pub(crate) fn waited(time: Duration, result: &'static str) {
    #[cfg(feature = "metrics")]
    metrics::histogram!("dslock_wait_seconds", "result" => result).record(time);
}

pub(crate) fn held(time: Duration) {
    #[cfg(feature = "metrics")]
    metrics::histogram!("dslock_hold_seconds").record(time);
}

pub(crate) fn takeover() {
    #[cfg(feature = "metrics")]
    metrics::counter!("dslock_takeovers_total").increment(1);
}

pub(crate) fn loss(reason: &'static str) {
    #[cfg(feature = "metrics")]
    metrics::counter!("dslock_losses_total", "reason" => reason).increment(1);
}
