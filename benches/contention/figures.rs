//! What a run records, and the figures that follow from it.

use std::fmt;
use std::time::Duration;

use datastore_lock::testing::Usage;

/// List prices, in dollars for a million.
const READ: f64 = 0.3;
const WRITE: f64 = 0.9;
const DELETE: f64 = 0.1;
/// Calls that are made within this many round trips of each other may be served in any order.
const TIE: u32 = 5;

#[derive(Default)]
pub struct Log {
    /// How many hold a lock now.
    pub holders: u32,
    /// In the order in which they were granted.
    pub calls: Vec<Call>,
    pub releases: Vec<Duration>,
    pub errors: u32,
}

/// Its times run from the start.
pub struct Call {
    pub asked: Duration,
    pub granted: Duration,
}

/// A figure that has nothing to go on is not finite, and so meets no target.
pub struct Figures {
    /// Grants a second.
    pub rate: f64,
    /// The 99th percentiles, in seconds.
    pub wait: f64,
    pub release: f64,
    /// The percentage of grants that passed a clearly earlier call.
    pub passed: f64,
    /// For one grant.
    pub requests: f64,
    /// For a million grants.
    pub dollars: f64,
    /// Failed calls and lost leases, and one more if the run did not finish.
    pub errors: u32,
}

impl Figures {
    pub const HEAD: &str = "Grants/s | Wait, p99 | Release, p99 | Passed | Requests | Dollars | Errors";
    pub const LEGEND: &str = "Requests are for one grant, and dollars for a million. \
        A grant has passed if a call made five round trips before its own is served later.";

    /// The rate counts the grants of the first `span`.
    pub fn new(log: &Log, usages: &[Usage], span: Duration, round_trip: Duration) -> Self {
        let grants = log.calls.len() as f64;
        let total = |count: fn(&Usage) -> u64| usages.iter().map(count).sum::<u64>() as f64;
        let bill = READ * total(|usage| usage.reads)
            + WRITE * total(|usage| usage.writes)
            + DELETE * total(|usage| usage.deletes);
        Self {
            rate: log.calls.iter().filter(|call| call.granted <= span).count() as f64 / span.as_secs_f64(),
            wait: p99(log.calls.iter().map(|call| call.granted - call.asked).collect()),
            release: p99(log.releases.clone()),
            passed: 100.0 * count_passing(&log.calls, round_trip.saturating_mul(TIE)) as f64 / grants,
            requests: total(|usage| usage.requests) / grants,
            dollars: bill / grants,
            errors: log.errors,
        }
    }

    /// The cells under [`HEAD`](Self::HEAD).
    pub fn cells(&self) -> String {
        let Self { rate, wait, release, passed, requests, dollars, errors } = *self;
        let cells = [
            (rate, format!("{rate:.2}")),
            (wait, format!("{wait:.2} s")),
            (release, format!("{release:.2} s")),
            (passed, format!("{passed:.1}%")),
            (requests, format!("{requests:.1}")),
            (dollars, format!("${dollars:.2}")),
            (errors.into(), errors.to_string()),
        ];
        cells.map(|(figure, text)| if figure.is_finite() { text } else { "-".into() }).join(" | ")
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rate, wait, release, passed, requests, dollars, errors } = self;
        write!(
            f,
            "rate={rate:.2} wait={wait:.2} release={release:.2} passed={passed:.1} requests={requests:.1} \
             dollars={dollars:.2} errors={errors}"
        )
    }
}

fn p99(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times.get(times.len() * 99 / 100).map_or(f64::INFINITY, Duration::as_secs_f64)
}

/// How many calls were granted before one that was made more than `tie` earlier.
fn count_passing(calls: &[Call], tie: Duration) -> usize {
    let (mut earliest_behind, mut passing) = (Duration::MAX, 0);
    for call in calls.iter().rev() {
        passing += usize::from(earliest_behind.saturating_add(tie) < call.asked);
        earliest_behind = earliest_behind.min(call.asked);
    }
    passing
}
