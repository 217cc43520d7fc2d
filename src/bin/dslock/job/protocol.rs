//! What dslock and its watchdog say to each other: lines of JSON on a socket pair.

use std::fmt;
use std::io::{self, BufRead, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The longest time between TERM and KILL.
pub const MAX_GRACE: Duration = Duration::from_secs(10);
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

/// The first message: run the command.
#[derive(Serialize, Deserialize)]
pub struct Start {
    pub variables: Vec<(String, String)>,
    pub deadlines: Deadlines,
}

/// The later ones.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Extend(Deadlines),
    /// dslock received the signal of this number.
    Signal(i32),
    /// The lease is lost.
    End,
}

/// The watchdog's only message, sent once the job is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    Exited(u8),
    /// The signal of this number killed the command.
    Killed(i32),
    /// The job was ended, or never begun, because its lease was lost or about to expire.
    Cut,
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited(code) => write!(f, "exited with {code}"),
            Self::Killed(number) => write!(f, "was killed by signal {number}"),
            Self::Cut => f.write_str("was stopped"),
        }
    }
}

pub fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    socket.write_all(&line)
}

/// `None` once the other process is gone.
pub fn receive<T: DeserializeOwned>(socket: &mut impl BufRead) -> Option<T> {
    serde_json::from_str(&socket.lines().next()?.ok()?).ok()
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
