//! Fairness between clients that write the same rate-limited key.
//!
//! A conditional write succeeds only if nobody else writes during its round trip, so a busy client near
//! the database can starve a distant one. A client that keeps losing therefore takes a mutex, and the
//! others queue for that mutex while it is in use. Holding it is called a turn. The mutex is advisory:
//! the limit holds without it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crate::host::Moment;
use crate::store::Key;
use crate::telemetry::TURN_KIND;
use crate::{Client, Guard};

/// A key counts as shared for this many rounds after another client wrote it.
const SHARED_ROUNDS: u8 = 8;
/// The same, after a client had to queue. It is longer, as a near client makes many rounds between a
/// distant one's turns.
const QUEUED_ROUNDS: u8 = 32;
/// A pause in which a client anywhere on earth can read and write.
const BREAK: Duration = Duration::from_secs(1);
/// A client first probes the mutex after this many rounds without a [`BREAK`]. A shorter burst holds
/// nobody up for long.
const BURST: u32 = 12;
/// Probes of the mutex are at least this much time and this many rounds apart, which bounds their cost.
const PROBE_EVERY: (Duration, u32) = (Duration::from_millis(250), 4);
/// A queue that stands still for longer than the farthest client's turn is not worth waiting in.
const STALL: Duration = Duration::from_secs(3);
/// The longest wait in a queue that moves, but never reaches this client.
const MAX_WAIT: Duration = Duration::from_mins(1);
/// A queue counts as long after a wait of this many round trips.
const LONG_QUEUE: u32 = 32;

/// The work of answering one batch of calls.
#[derive(Clone, Copy)]
pub(super) struct Round {
    pub(super) started: Moment,
    /// How often it has waited for a turn.
    pub(super) queued: u32,
}

impl Round {
    /// Whether to queue for a turn: if others already do, or after two lost races. After one, a retry is
    /// cheaper, unless the round has been slow. After three turns without success the round stops
    /// queueing, and the update loop retries until it gives up.
    pub(super) fn should_queue(self, now: Moment, is_in_use: bool, races_lost: u32) -> bool {
        let is_slow = self.queued == 0 && now > self.started + PROBE_EVERY.0;
        (is_in_use || races_lost > u32::from(!is_slow)) && self.queued < 3
    }

    /// Whether to release the mutex while the write is under way, instead of after it. The queue then
    /// moves about 50% faster, but a slow write can make the next client lose its race, so it pays only
    /// in a long queue.
    pub(super) fn hands_over_early(self, now: Moment, round_trip: Duration) -> bool {
        self.queued == 1 && now > self.started + round_trip * LONG_QUEUE
    }
}

/// What a client knows of the others that write a key.
#[derive(Clone, Default)]
pub(super) struct Rivals {
    shared_rounds: u8,
    /// Set by a probe that finds the mutex in use.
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

    /// Counts a finished round, and returns whether to probe the mutex. A client that wins every race has
    /// no other way to learn that others keep losing.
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

    /// The pause before the next round on Redis, which has no mutex. A client that has seen no rival
    /// leaves a gap of two round trips now and then, enough for another to read and write. Once it has
    /// seen one, it pauses at random for up to eight: with less, one of two busy clients wins most races.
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
