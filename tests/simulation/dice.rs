//! Seeded choices.

use std::ops::RangeInclusive;
use std::time::Duration;

use parking_lot::Mutex;

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub struct Dice(Mutex<fastrand::Rng>);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(Mutex::new(fastrand::Rng::with_seed(seed)))
    }

    pub fn seed(&self) -> u64 {
        self.0.lock().u64(..)
    }

    pub fn chance(&self, probability: f64) -> bool {
        self.0.lock().f64() < probability
    }

    pub fn number(&self, range: RangeInclusive<usize>) -> usize {
        self.0.lock().usize(range)
    }

    pub fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.number(0..=choices.len() - 1)].clone()
    }

    /// Whole milliseconds, which is what tokio's timers can tell apart.
    pub fn up_to(&self, most: Duration) -> Duration {
        ms(self.0.lock().u64(..=most.as_millis() as u64))
    }

    /// At least one of `choices`. Leaving things out lets the rest meet more often.
    pub fn some_of<T: Clone>(&self, choices: &[T]) -> Vec<T> {
        let share = self.pick(&[0.0, 0.3, 0.6]);
        let mut chosen = vec![self.pick(choices)];
        chosen.extend(choices.iter().filter(|_| self.chance(share)).cloned());
        chosen
    }
}
