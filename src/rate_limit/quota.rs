//! How much a key may use, and how that is counted.

use std::time::Duration;

use crate::{Error, Result};

/// Enough to count bytes, and small enough that permits times nanoseconds fit in 128 bits.
pub(super) const MAX_PERMITS: u64 = 1_000_000_000_000_000;
const MIN_SPAN: Duration = Duration::from_millis(1);
const MAX_SPAN: Duration = Duration::from_hours(3660 * 24);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Algorithm {
    FixedWindow,
    SlidingWindow,
    TokenBucket,
    /// A fixed window whose total is the answer, so nothing may be added to it twice.
    Counter,
}

/// How many permits each key of a limiter gets, in what time.
///
/// Permits range from 1 to 10^15, and durations from a millisecond to ten years. A quota outside
/// that is [`Error::Invalid`] when it is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quota {
    pub(super) algorithm: Algorithm,
    pub(super) permits: u64,
    pub(super) period: Duration,
    burst: Option<u64>,
    pub(super) block: Option<Duration>,
}

impl Quota {
    /// `permits` in each window of `period`. A key's window opens with its first permit.
    ///
    /// The end of one window and the start of the next can pass almost twice `permits` together.
    pub const fn fixed_window(permits: u64, period: Duration) -> Self {
        Self::new(Algorithm::FixedWindow, permits, period)
    }

    /// Never more than `permits` in any interval of `period`.
    ///
    /// Up to 1,000 permits, each comes back exactly one period after it was taken. Above that it can
    /// come back later by a 500th of the period, which keeps the record small.
    pub const fn sliding_window(permits: u64, period: Duration) -> Self {
        Self::new(Algorithm::SlidingWindow, permits, period)
    }

    /// A bucket that starts full and refills evenly, by `permits` in each `period`. It holds
    /// `permits`, unless [`burst`](Self::burst) says otherwise.
    ///
    /// One period can pass a full bucket and its refill.
    pub const fn token_bucket(permits: u64, period: Duration) -> Self {
        Self::new(Algorithm::TokenBucket, permits, period)
    }

    /// How many permits a token bucket holds. Windows have no such setting.
    #[must_use]
    pub const fn burst(mut self, permits: u64) -> Self {
        self.burst = Some(permits);
        self
    }

    /// After a call is refused, refuses the key for `block` from then on. Calls during the block do
    /// not extend it. A `block` of zero is none.
    #[must_use]
    pub const fn block_for(mut self, block: Duration) -> Self {
        self.block = if block.is_zero() { None } else { Some(block) };
        self
    }

    /// The permits in each [`period`](Self::period).
    pub const fn permits(&self) -> u64 {
        self.permits
    }

    /// The length of a window, or the time in which a bucket gains its [`permits`](Self::permits).
    pub const fn period(&self) -> Duration {
        self.period
    }

    pub(super) const fn counter(life: Duration) -> Self {
        Self::new(Algorithm::Counter, MAX_PERMITS, life)
    }

    const fn new(algorithm: Algorithm, permits: u64, period: Duration) -> Self {
        Self { algorithm, permits, period, burst: None, block: None }
    }

    /// The most that can be in use at once.
    pub(super) fn capacity(&self) -> u64 {
        self.burst.unwrap_or(self.permits)
    }

    /// The longest that usage can take to drain away.
    pub(super) fn drain_time(&self) -> Duration {
        let refill = (self.period.as_nanos() * u128::from(self.capacity())).div_ceil(self.permits.into());
        Duration::from_nanos(refill.try_into().unwrap_or(u64::MAX)).max(self.period)
    }

    pub(super) fn check(&self) -> Result<()> {
        check_permits("a quota", self.permits)?;
        check_span(
            if self.algorithm == Algorithm::Counter { "a counter's life" } else { "a period" },
            self.period,
        )?;
        self.block.map_or(Ok(()), |block| check_span("a block", block))?;
        let Some(burst) = self.burst else { return Ok(()) };
        if self.algorithm != Algorithm::TokenBucket {
            return Err(Error::Invalid(format!(
                "a burst of {burst} needs a token bucket; a window has none"
            )));
        }
        check_permits("a burst", burst)?;
        check_span("a bucket's refill time", self.drain_time())
    }
}

fn check_permits(what: &str, permits: u64) -> Result<()> {
    if (1..=MAX_PERMITS).contains(&permits) {
        return Ok(());
    }
    Err(Error::Invalid(format!("{what} of {permits} permits is out of range; it must be from 1 to 10^15")))
}

fn check_span(what: &str, span: Duration) -> Result<()> {
    if (MIN_SPAN..=MAX_SPAN).contains(&span) {
        return Ok(());
    }
    Err(Error::Invalid(format!("{what} of {span:?} is out of range; it must be from 1ms to 10 years")))
}
