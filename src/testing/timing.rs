//! How long a database takes, as one client sees it.

use std::time::Duration;

/// Each delay is drawn evenly from this far below its figure to this far above.
const SPREAD: f64 = 0.25;
/// A slow commit takes this many times as long.
const SLOWDOWN: u32 = 10;
const SLOW_SHARE: f64 = 0.01;

/// The delays of a [`TimedStore`](super::TimedStore). Each is drawn from 0.75 to 1.25 times its
/// figure, and rounded to a millisecond.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Timing {
    /// From the client to the database, and as long back.
    pub one_way: Duration,
    /// A lookup or a scan, in the database. A commit that is refused takes a quarter of this.
    pub read: Duration,
    /// For how long a commit that applies occupies its entities.
    pub commit: Duration,
    /// The share of commits, from 0 to 1, that take ten times as long.
    pub slow_share: f64,
}

impl Timing {
    /// An emulator behind a relay that adds 10 ms each way. No commit is slow.
    pub const RELAY: Self = Self::from_millis(10, 1, 1).with_slow_share(0.0);
    /// A database in the client's region: a read is answered in 14 ms, and a commit in 44 ms.
    pub const REGION: Self = Self::from_millis(2, 10, 40);
    /// A database on another continent: a read is answered in 165 ms, and a commit in 230 ms.
    pub const FAR: Self = Self::from_millis(75, 15, 80);

    /// These delays, with 1% of commits slow.
    pub const fn new(one_way: Duration, read: Duration, commit: Duration) -> Self {
        Self { one_way, read, commit, slow_share: SLOW_SHARE }
    }

    const fn from_millis(one_way: u64, read: u64, commit: u64) -> Self {
        Self::new(Duration::from_millis(one_way), Duration::from_millis(read), Duration::from_millis(commit))
    }

    /// The same database from another distance.
    #[must_use]
    pub const fn with_one_way(self, one_way: Duration) -> Self {
        Self { one_way, ..self }
    }

    /// The same delays, with this share of commits slow.
    #[must_use]
    pub const fn with_slow_share(self, slow_share: f64) -> Self {
        Self { slow_share, ..self }
    }

    /// The usual time to the answer of a commit, or of a read if that takes longer.
    pub fn round_trip(&self) -> Duration {
        self.one_way.saturating_mul(2).saturating_add(self.commit.max(self.read))
    }

    /// For how long a slow commit usually occupies its entities.
    pub fn slow_commit(&self) -> Duration {
        self.commit.saturating_mul(SLOWDOWN)
    }
}

/// A delay near `figure`, in whole milliseconds, since tokio's timers would round any other up.
pub(super) fn draw(figure: Duration, random: &mut fastrand::Rng) -> Duration {
    let factor = 1.0 - SPREAD + 2.0 * SPREAD * random.f64();
    Duration::from_millis((figure.as_secs_f64() * 1e3 * factor).round() as u64)
}
