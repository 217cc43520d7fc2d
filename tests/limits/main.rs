//! Rate limits, counters and the Redis store, through the public API.

#[path = "../support/mod.rs"]
mod support;

mod crowds;
mod faults;
mod format;
mod input;
mod outages;
mod redis;
mod resets;
mod stores;
mod time;
mod timeouts;
mod turns;

use std::time::Duration;

use datastore_lock::rate_limit::{Quota, RateLimiter};

const MILLI: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_mins(1);
const HOUR: Duration = Duration::from_hours(1);
const DAY: Duration = Duration::from_hours(24);

const ALGORITHMS: [fn(u64, Duration) -> Quota; 3] =
    [Quota::fixed_window, Quota::sliding_window, Quota::token_bucket];

/// How many of `calls` calls, one after another, are admitted.
async fn admitted(limiter: &RateLimiter, key: &str, calls: usize) -> usize {
    let mut admitted = 0;
    for _ in 0..calls {
        admitted += usize::from(limiter.check(key).await.unwrap().is_admitted());
    }
    admitted
}
