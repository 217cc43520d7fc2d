//! When a command and its processes must get TERM and KILL, so that they have ended before the lease does.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The longest time between TERM and KILL.
const MAX_GRACE: Duration = Duration::from_secs(10);
/// The most that is set aside for KILL to take effect.
const MAX_MARGIN: Duration = Duration::from_secs(2);

/// When the job gets TERM and KILL, as times since an instant that both processes know.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deadlines {
    pub term: Duration,
    pub kill: Duration,
}

impl Deadlines {
    pub const NEVER: Self = Self { term: Duration::MAX, kill: Duration::MAX };

    /// For a lease of length `ttl` that is safe until `expiry`. Renewal starts with two thirds of
    /// the lease left and TERM comes with under a quarter, so a renewal has time to fail and retry.
    pub fn before(expiry: Duration, ttl: Duration) -> Self {
        let kill = expiry.saturating_sub((ttl / 15).min(MAX_MARGIN));
        Self { term: kill.saturating_sub((ttl / 6).min(MAX_GRACE)), kill }
    }

    /// When KILL follows a TERM that is sent ahead of time, at `now`.
    pub fn kill_after_term_at(self, now: Duration) -> Duration {
        let grace = if self == Self::NEVER { MAX_GRACE } else { self.kill - self.term };
        self.kill.min(now + grace)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn secs(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    #[test]
    fn grace_and_margin_fit_between_a_renewal_and_the_expiry() {
        assert_eq!(Deadlines::before(secs(30), secs(30)), Deadlines { term: secs(23), kill: secs(28) });
        for ttl in [Duration::from_millis(100), secs(1), secs(3600), secs(30 * 86_400)] {
            let Deadlines { term, kill } = Deadlines::before(ttl, ttl);
            assert!(ttl * 3 / 4 < term && term < kill && kill < ttl, "{ttl:?}");
        }
    }

    #[test]
    fn an_early_term_never_postpones_the_kill() {
        let deadlines = Deadlines::before(secs(30), secs(30));
        assert_eq!(deadlines.kill_after_term_at(secs(1)), secs(6));
        assert_eq!(deadlines.kill_after_term_at(secs(27)), secs(28));
        assert_eq!(Deadlines::NEVER.kill_after_term_at(secs(1)), secs(11));
    }
}
