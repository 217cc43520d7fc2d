//! How clients share a hot key. A conditional write needs a round trip with no other write in it,
//! which a nearer client may never leave. So one that keeps losing takes a mutex, and its rivals
//! queue for that while it is in use. The mutex is advisory: no verdict depends on it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crate::host::Moment;
use crate::store::Key;
use crate::telemetry::TURN_KIND;
use crate::{Client, Guard};

/// A key counts as shared for this many rounds after another client wrote it.
const SHARED_ROUNDS: u8 = 8;
/// The same, if that came to a queue: a near client makes many rounds between a distant one's turns.
const QUEUED_ROUNDS: u8 = 32;
/// A pause in which a client anywhere on earth can read and write.
const BREAK: Duration = Duration::from_secs(1);
/// A burst of fewer rounds than this, within a [`BREAK`], holds nobody up for long and needs no look.
const BURST: u32 = 12;
/// Looks are at least this much time and this many rounds apart, which bounds their cost.
const PROBE_EVERY: (Duration, u32) = (Duration::from_millis(250), 4);
/// A queue that stands still for longer than the farthest client's turn is not worth waiting in.
const STALL: Duration = Duration::from_secs(3);
/// For a queue that moves, but never reaches this client.
const MAX_WAIT: Duration = Duration::from_secs(60);
/// In round trips of waiting.
const LONG_QUEUE: u32 = 32;

/// The work of answering one batch of calls.
#[derive(Clone, Copy)]
pub(super) struct Round {
    pub(super) started: Moment,
    /// How often it has waited for a turn.
    pub(super) queued: u32,
}

impl Round {
    /// One lost race is chance, and a retry is cheaper than a turn, except from afar. After three
    /// turns in vain the round is left to the update loop, which gives up in the end.
    pub(super) fn should_queue(self, now: Moment, is_in_use: bool, races_lost: u32) -> bool {
        let is_slow = self.queued == 0 && now > self.started + PROBE_EVERY.0;
        (is_in_use || races_lost > u32::from(!is_slow)) && self.queued < 3
    }

    /// Whether to release the mutex beside the write, and not after it. A queue then moves half as
    /// fast again, but a slow write costs some their turns, so it pays only in a long one.
    pub(super) fn hands_over_early(self, now: Moment, round_trip: Duration) -> bool {
        self.queued == 1 && now > self.started + round_trip * LONG_QUEUE
    }
}

/// What a client knows of the others that write a key.
#[derive(Clone, Default)]
pub(super) struct Rivals {
    shared_rounds: u8,
    /// Set by a look that finds the mutex in use.
    waiting: Arc<AtomicBool>,
    last_round: Option<Moment>,
    rounds_since_break: u32,
    next_probe: Moment,
}

impl Rivals {
    /// Whether a guess of the record is likely to be wrong, or to take another's turn.
    pub(super) fn share_the_key(&self) -> bool {
        self.shared_rounds > 0 || self.waiting.load(Relaxed)
    }

    pub(super) fn note_rival(&mut self, has_queued: bool) {
        self.shared_rounds = self.shared_rounds.max(if has_queued { QUEUED_ROUNDS } else { SHARED_ROUNDS });
    }

    /// Returns whether to look at the mutex: a client that writes without a break sees nothing
    /// else of those who keep losing to it.
    pub(super) fn count_round(&mut self, started: Moment, ended: Moment) -> bool {
        let has_met = self.waiting.swap(false, Relaxed);
        self.shared_rounds = if has_met { QUEUED_ROUNDS } else { self.shared_rounds.saturating_sub(1) };
        if self.last_round.replace(ended).is_none_or(|last| started >= last + BREAK) {
            (self.rounds_since_break, self.next_probe) = (0, ended + BREAK);
        }
        self.rounds_since_break = self.rounds_since_break.wrapping_add(1);
        let rounds = self.rounds_since_break;
        let is_due = rounds == BURST || (self.next_probe <= ended && rounds.is_multiple_of(PROBE_EVERY.1));
        self.next_probe = if is_due { ended + PROBE_EVERY.0 } else { self.next_probe };
        is_due && self.shared_rounds == 0
    }

    /// The gap after a round on Redis, where no mutex lets the losers in. It takes two round trips
    /// to get in, and with less than eight afterwards, one of two busy clients gets most turns.
    pub(super) fn rest(&self, round_trip: Duration, jitter: impl FnOnce(Duration) -> Duration) -> Duration {
        match self.shared_rounds {
            0 if self.rounds_since_break.is_multiple_of(SHARED_ROUNDS.into()) => round_trip * 2,
            0 => Duration::ZERO,
            _ => jitter(round_trip * 8),
        }
    }
}

/// The mutexes of one client's limiters and counters.
pub(super) struct Turns(Client);

impl Turns {
    pub(super) fn new(client: &Client) -> Self {
        Self(client.with_lock_kind(TURN_KIND))
    }

    /// A mutex has a record only while it is in use, or after a crash, which the next turn clears up.
    pub(super) fn key(record: &str) -> Key {
        Key::new(TURN_KIND, record)
    }

    /// Finds out in the background whether any of `rivals` is waiting.
    pub(super) fn probe(&self, record: &str, rivals: &Rivals) {
        let (link, key, waiting) = (self.0.link.clone(), Self::key(record), rivals.waiting.clone());
        self.0.link.host.spawn(async move {
            waiting.fetch_or(link.lookup(&[key]).await.is_ok_and(|found| found[0].stored.is_some()), Relaxed)
        });
    }

    /// Waits for a turn, or returns `None` if the mutex fails or stalls, as it does in an outage.
    pub(super) async fn take(&self, record: &str) -> Option<Guard> {
        let (link, key) = (&self.0.link, [Self::key(record)]);
        // Enough to learn of the turn and to write, with retries until a busy rival has looked.
        let lease = BREAK + link.round_trip() * 8;
        let mutex = self.0.mutex(record).fixed_lease(lease);
        let stalled = async {
            let mut seen = None;
            loop {
                link.host.sleep(STALL).await;
                let found = link.host.before(link.host.after(lease), link.lookup(&key)).await?.ok()?;
                let version = found[0].stored.as_ref()?.version;
                if seen.replace(version) == Some(version) {
                    return None;
                }
            }
        };
        tokio::select! {
            biased;
            turn = mutex.lock_timeout(MAX_WAIT) => turn.ok(),
            none = stalled => none,
        }
    }
}
