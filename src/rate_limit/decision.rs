//! What a rate limiter tells a caller: whether it was admitted, what is left, and when to try again.

use std::time::Duration;

/// A limiter's answer. Its durations are rounded up to whole milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "a refusal is a decision, not an error: ask `is_admitted`"]
pub struct Decision {
    pub(super) limit: u64,
    pub(super) remaining: u64,
    pub(super) reset: Duration,
    /// Zero exactly when the call was admitted.
    pub(super) retry_after: Duration,
    pub(super) blocked: bool,
}

impl Decision {
    /// Whether the call got its permits. A refused call takes none.
    pub fn is_admitted(&self) -> bool {
        self.retry_after.is_zero()
    }

    /// Whether the call was refused, and the key is serving a [block](super::Quota::block_for).
    pub fn is_blocked(&self) -> bool {
        self.blocked
    }

    /// The most permits that the key can have: the quota, or a bucket's burst.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// The permits left after this call. A refusal that needed no request cannot know what other
    /// processes have taken since the last one.
    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    /// How long until the key has all its permits again, if it takes no more.
    pub fn reset(&self) -> Duration {
        self.reset
    }

    /// How long until the same call can be admitted, unless others come first. Zero if it was.
    pub fn retry_after(&self) -> Duration {
        self.retry_after
    }

    /// [`retry_after`](Self::retry_after) rounded up to whole seconds, as HTTP's `Retry-After` wants it.
    pub fn retry_after_secs(&self) -> u64 {
        whole_seconds(self.retry_after)
    }

    /// [`reset`](Self::reset) rounded up to whole seconds.
    pub fn reset_secs(&self) -> u64 {
        whole_seconds(self.reset)
    }
}

fn whole_seconds(span: Duration) -> u64 {
    span.as_secs() + u64::from(span.subsec_nanos() > 0)
}
