//! A machine's clocks: the monotonic one drifts, and the wall clock jumps.

use std::sync::Arc;
use std::time::Duration;

use datastore_lock::Timestamp;
use datastore_lock::testing::Clock;
use futures_util::future::BoxFuture;
use jiff::SignedDuration;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::dice::{Dice, secs};
use crate::world::EPOCH;

const MILLION: u128 = 1_000_000;
/// Just inside the 1% that the library allows.
const DRIFTS: [u128; 4] = [MILLION - 9_990, MILLION - 9_990, MILLION, MILLION + 9_990];
/// Code that reads the clock this often while no time passes is in a loop.
const MOST_READINGS: u32 = 500_000;

#[derive(Clone)]
pub struct MachineClock(Arc<Inner>);

struct Inner {
    started: Instant,
    /// What it read at the start.
    uptime: Duration,
    /// Its microseconds in a true second.
    rate: u128,
    wall_error: Mutex<SignedDuration>,
    /// The true time of the latest reading, and how many were made then.
    readings: Mutex<(Duration, u32)>,
}

impl MachineClock {
    pub fn new(dice: &Dice, drifts: bool) -> Self {
        Self(Arc::new(Inner {
            started: Instant::now(),
            uptime: dice.up_to(dice.pick(&[secs(0), secs(1000)])),
            rate: if drifts { dice.pick(&DRIFTS) } else { MILLION },
            wall_error: Mutex::default(),
            readings: Mutex::default(),
        }))
    }

    pub fn set_wall_error(&self, error: SignedDuration) {
        *self.0.wall_error.lock() = error;
    }

    /// How long it really takes for this clock to advance by `span`.
    pub fn true_span(&self, span: Duration) -> Duration {
        Duration::from_nanos((span.as_nanos() * MILLION).div_ceil(self.0.rate).try_into().unwrap_or(u64::MAX))
    }

    fn count_reading(&self, time: Duration) {
        let mut readings = self.0.readings.lock();
        *readings = (time, if readings.0 == time { readings.1 + 1 } else { 0 });
        assert!(readings.1 != MOST_READINGS, "a busy loop: the clock is read over and over at {time:?}");
    }
}

impl Clock for MachineClock {
    fn now(&self) -> Duration {
        let time = self.0.started.elapsed();
        self.count_reading(time);
        self.0.uptime + Duration::from_nanos((time.as_nanos() * self.0.rate / MILLION) as u64)
    }

    fn sleep_until(&self, moment: Duration) -> BoxFuture<'static, ()> {
        let due = self.true_span(moment.saturating_sub(self.0.uptime));
        Box::pin(tokio::time::sleep_until(self.0.started + due))
    }

    fn wall(&self) -> Timestamp {
        EPOCH + self.0.started.elapsed() + *self.0.wall_error.lock()
    }
}
