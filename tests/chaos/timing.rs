//! The run's times. Faults and allowances are multiples of the lease, so they mean the same at any distance.

use std::{env, sync::LazyLock, time::Duration};

/// The whole number in the variable `name`, if that is set.
pub fn setting(name: &str) -> Option<u64> {
    let text = env::var(name).ok()?;
    Some(text.trim().parse().unwrap_or_else(|_| panic!("{name} is {text:?}, not a whole number")))
}

/// What the proxies add to each request and its reply together. Workers inherit the variable.
pub fn round_trip() -> Duration {
    static MILLIS: LazyLock<u64> = LazyLock::new(|| setting("DSLOCK_CHAOS_DELAY_MS").unwrap_or(0));
    Duration::from_millis(*MILLIS)
}

/// A second, beyond the round trips of the longest critical section: a grant, two reads and a commit.
pub fn lease() -> Duration {
    Duration::from_secs(1) + round_trip() * 4
}

/// The longest that a request is held back: enough for its lock to have changed hands.
pub fn latest() -> Duration {
    lease() * 3
}

/// How long a call waits for its turn.
pub fn patience() -> Duration {
    lease() * 5
}
