//! Counts usage for fixed windows, sliding windows and token buckets. Pure.
//!
//! Each spend goes onto all three meters, in permits, and the quota says which one to read. So usage
//! keeps its meaning when the quota or the algorithm changes, even while old and new run side by side.
//!
//! Between spends, usage only falls. What fits at one time therefore fits at every later time,
//! which is why a write may land as late as it likes.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::quota::{Algorithm, Quota};
use crate::store::{later, since};

/// The longest log of a sliding window.
const EXACT_LOG: usize = 1000;
/// The longest log of the other algorithms, which keep one only for a later change of algorithm.
const ROUGH_LOG: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Meters {
    /// The time of the latest spend.
    as_of: Timestamp,
    window: Window,
    bucket: Bucket,
    /// Nanoseconds before `as_of`, and the permits spent then. Oldest first.
    log: Vec<(u64, u64)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Window {
    start: Timestamp,
    used: u64,
}

/// What the bucket lacks at `as_of`: `used + part / parts` permits, with nothing lost to rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Bucket {
    used: u64,
    part: u64,
    parts: u64,
}

impl Meters {
    pub(super) fn spend(&mut self, quota: &Quota, time: Timestamp, cost: u64) {
        if cost == 0 {
            return;
        }
        let time = time.max(self.as_of);
        match self.window_used(quota, time) {
            0 => self.window = Window { start: time, used: cost },
            used => self.window.used = used.saturating_add(cost),
        }
        if quota.algorithm != Algorithm::Counter {
            let (debt, period) = (self.debt(quota, time), quota.period.as_nanos());
            let used = narrow(debt / period).saturating_add(cost);
            self.bucket = Bucket { used, part: narrow(debt % period), parts: narrow(period) };
            self.log_spend(quota, time, cost);
        }
        self.as_of = time;
    }

    /// The permits in use at `now`. It can exceed a quota that has been lowered.
    pub(super) fn used(&self, quota: &Quota, now: Timestamp) -> u64 {
        match quota.algorithm {
            Algorithm::FixedWindow | Algorithm::Counter => self.window_used(quota, now),
            Algorithm::TokenBucket => narrow(self.debt(quota, now).div_ceil(quota.period.as_nanos())),
            Algorithm::SlidingWindow => {
                let oldest = narrow(quota.period.saturating_sub(since(self.as_of, now)).as_nanos());
                let live = self.log.iter().filter(|(age, _)| *age < oldest);
                live.fold(0, |sum, (_, cost)| sum.saturating_add(*cost))
            }
        }
    }

    /// How long from `now` until no more than `level` permits are in use.
    pub(super) fn time_to(&self, quota: &Quota, now: Timestamp, level: u64) -> Duration {
        let time = match quota.algorithm {
            Algorithm::FixedWindow | Algorithm::Counter => {
                (self.window.used > level).then(|| later(self.window.start, quota.period))
            }
            Algorithm::TokenBucket => {
                let excess =
                    self.debt(quota, self.as_of).saturating_sub(u128::from(level) * quota.period.as_nanos());
                let refill = Duration::from_nanos(narrow(excess.div_ceil(quota.permits.into())));
                (excess > 0).then(|| later(self.as_of, refill))
            }
            Algorithm::SlidingWindow => {
                let mut newer = 0_u64;
                let last_to_leave = self.log.iter().rev().find(|(_, cost)| {
                    newer = newer.saturating_add(*cost);
                    newer > level
                });
                last_to_leave.map(|(age, _)| {
                    later(self.as_of, quota.period.saturating_sub(Duration::from_nanos(*age)))
                })
            }
        };
        time.map_or(Duration::ZERO, |time| since(now, time))
    }

    /// Roughly its bytes on the heap.
    pub(super) fn weight(&self) -> usize {
        self.log.capacity() * size_of::<(u64, u64)>()
    }

    fn window_used(&self, quota: &Quota, now: Timestamp) -> u64 {
        if since(self.window.start, now) < quota.period { self.window.used } else { 0 }
    }

    /// What the bucket lacks at `now`, in permits times the period's nanoseconds.
    fn debt(&self, quota: &Quota, now: Timestamp) -> u128 {
        let (Bucket { used, part, parts }, period) = (self.bucket, quota.period.as_nanos());
        let debt = u128::from(used) * period + (u128::from(part) * period).div_ceil(parts.max(1).into());
        // A bucket that has been made smaller is at worst empty.
        let debt = debt.min(u128::from(quota.capacity()) * period);
        debt.saturating_sub(since(self.as_of, now).as_nanos() * u128::from(quota.permits))
    }

    fn log_spend(&mut self, quota: &Quota, time: Timestamp, cost: u64) {
        let (passed, period) = (narrow(since(self.as_of, time).as_nanos()), narrow(quota.period.as_nanos()));
        self.log.retain_mut(|(age, _)| {
            *age = age.saturating_add(passed);
            *age < period
        });
        self.log.push((0, cost));
        let longest = if quota.algorithm == Algorithm::SlidingWindow { EXACT_LOG } else { ROUGH_LOG };
        if self.log.len() <= longest {
            return;
        }
        // Spends in one slice of time all move to the latest of them. The slices are fixed, so no
        // number of merges delays a permit by more than one slice, and none ever hastens it.
        let slice =
            |age: u64| (time.as_nanosecond() - i128::from(age)) / i128::from(period / (longest as u64 / 2));
        self.log.dedup_by(|newer, older| {
            let together = slice(newer.0) == slice(older.0);
            if together {
                *older = (newer.0, older.1.saturating_add(newer.1));
            }
            together
        });
    }
}

fn narrow(number: u128) -> u64 {
    number.try_into().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_hours(1);
    const NANO: Duration = Duration::from_nanos(1);

    fn start() -> Timestamp {
        "2027-01-01T00:00:00.000000123Z".parse().unwrap()
    }

    #[test]
    fn time_to_names_the_first_nanosecond_at_which_usage_is_that_low() {
        let mut random = fastrand::Rng::with_seed(1);
        for algorithm in [Quota::fixed_window, Quota::sliding_window, Quota::token_bucket].repeat(100) {
            let quota = algorithm(random.u64(1..20), Duration::from_nanos(random.u64(1_000_000..9_000_000)));
            let (mut meters, mut now) = (Meters::default(), start());
            for _ in 0..30 {
                let cost = random.u64(1..=quota.permits);
                let level = quota.permits - cost;
                let wait = meters.time_to(&quota, now, level);
                assert!(wait.is_zero() || meters.used(&quota, later(now, wait - NANO)) > level, "{quota:?}");
                now = later(now, wait);
                assert!(meters.used(&quota, now) <= level, "{quota:?}");
                now = later(now, Duration::from_nanos(random.u64(..500_000)));
                meters.spend(&quota, now, cost);
            }
        }
    }

    #[test]
    fn a_bucket_loses_nothing_to_rounding() {
        let quota = Quota::token_bucket(7, Duration::from_secs(1));
        let mut meters = Meters::default();
        for step in 0..7 {
            meters.spend(&quota, later(start(), Duration::from_nanos(step * 1_234_567)), 1);
        }
        assert_eq!(meters.time_to(&quota, start(), 0), Duration::from_secs(1));
    }

    #[test]
    fn a_sliding_window_of_a_thousand_returns_each_permit_exactly_on_time() {
        let (quota, mut meters) = (Quota::sliding_window(1000, HOUR), Meters::default());
        for step in 0..1000 {
            meters.spend(&quota, later(start(), NANO * step), 1);
        }
        let now = later(start(), HOUR);
        assert_eq!(meters.used(&quota, now), 999);
        meters.spend(&quota, now, 1);
        assert_eq!(meters.time_to(&quota, now, 999), NANO);
    }

    #[test]
    fn a_large_sliding_window_stays_small_and_strict_and_is_late_by_one_slice_at_most() {
        let quota = Quota::sliding_window(100_000, HOUR);
        let (mut meters, mut now, mut spends) = (Meters::default(), start(), Vec::new());
        let mut random = fastrand::Rng::with_seed(2);
        for step in 0..12_000 {
            now = later(now, Duration::from_micros(random.u64(..1_500_000)));
            meters.spend(&quota, now, 20);
            spends.push(now);
            assert!(meters.log.len() <= EXACT_LOG);
            if step % 50 == 0 {
                let within =
                    |span| 20 * (spends.len() - spends.partition_point(|time| since(*time, now) >= span));
                let used = meters.used(&quota, now) as usize;
                assert!((within(HOUR)..=within(HOUR + HOUR / 500)).contains(&used));
                assert!(serde_json::to_string(&meters).unwrap().len() < 22_000);
            }
        }
    }

    #[test]
    fn a_clock_that_steps_back_returns_no_permit() {
        for algorithm in [Quota::fixed_window, Quota::sliding_window, Quota::token_bucket] {
            let (quota, mut meters) = (algorithm(2, HOUR), Meters::default());
            meters.spend(&quota, later(start(), HOUR * 5), 1);
            meters.spend(&quota, start(), 1);
            assert_eq!(meters.used(&quota, start()), 2);
            assert_eq!(meters.time_to(&quota, start(), 2), Duration::ZERO);
            assert_eq!(meters.used(&quota, later(start(), HOUR * 5)), 2);
        }
    }

    #[test]
    fn the_largest_stored_numbers_overflow_nothing() {
        let (most, time) = (u64::MAX, Timestamp::MIN);
        let longest = HOUR * 24 * 3660;
        for algorithm in [Quota::fixed_window, Quota::sliding_window, Quota::token_bucket] {
            let quota = algorithm(super::super::quota::MAX_PERMITS, longest);
            let mut meters = Meters {
                as_of: time,
                window: Window { start: time, used: most },
                bucket: Bucket { used: most, part: most, parts: 0 },
                log: vec![(most, most), (0, most), (0, most)],
            };
            assert!(meters.used(&quota, time) >= quota.permits);
            assert_eq!(meters.time_to(&quota, time, 0), longest);
            meters.spend(&quota, time, most);
            assert_eq!(meters.used(&quota, Timestamp::MAX), 0);
        }
    }
}
