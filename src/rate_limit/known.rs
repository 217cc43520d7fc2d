//! The limiter records that a client last saw, in bounded memory. They let it refuse without a request.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use jiff::Timestamp;
use moka::sync::Cache;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

use super::turns::Rivals;
use super::usage::{Standing, Usage};
use super::{Decision, Quota};
use crate::hash::hash;
use crate::host::{Moment, less_drift};
use crate::lru::lru;
use crate::store::{Cell, later};

/// How long a record justifies refusals. Another process may reset it, and Redis may lose it.
const TRUSTED: Duration = Duration::from_secs(5);
/// Records that share a count of resets can only cost each other a read.
const STRIPES: usize = 1024;
const MAX_BYTES: u64 = 32 << 20;
/// An entry without its name and log, generously.
const ENTRY_BYTES: usize = 1536;

/// A record, as one quota reads it.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Slot {
    pub(super) record: String,
    pub(super) quota: Quota,
}

/// Every call hashes one, and a record seldom has two quotas.
impl Hash for Slot {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.record.hash(state);
    }
}

/// A record as it was last seen.
pub(super) struct Known {
    pub(super) cell: Cell<Usage>,
    pub(super) standing: Standing,
    /// The store's time in the last reply. Its clock showed that between `asked` and `answered`.
    pub(super) time: Timestamp,
    pub(super) asked: Moment,
    pub(super) answered: Moment,
    pub(super) rivals: Rivals,
    /// The record's, at hand so that a refusal does not hash its name a second time.
    pub(super) resets: Arc<Resets>,
    /// How many of those it takes into account.
    pub(super) resets_seen: u64,
}

impl Known {
    /// The refusal of `cost`, if it is certain: short of a reset, others can only have added to the
    /// usage, and the store's clock cannot have gone far enough yet.
    pub(super) fn refusal(&self, now: Moment, cost: u64, waits: bool) -> Option<Decision> {
        let age = now.saturating_sub(self.asked);
        let latest = later(self.time, age + (age - less_drift(age)));
        let is_trusted = now < self.trusted_until() && self.resets_seen == self.resets.count();
        (is_trusted && self.standing.simply_refuses(latest, cost, waits)).then(|| self.refuse(now, cost))
    }

    /// What a call of `cost` is told when it goes without its permits.
    pub(super) fn refuse(&self, now: Moment, cost: u64) -> Decision {
        let earliest = later(self.time, less_drift(now.saturating_sub(self.answered)));
        self.standing.refusal(earliest, cost)
    }

    pub(super) fn trusted_until(&self) -> Moment {
        self.asked + TRUSTED
    }

    pub(super) fn round_trip(&self) -> Duration {
        self.answered.saturating_sub(self.asked)
    }
}

/// This client's resets of a record. They outdate what it knows under every quota, and what is on
/// its way from the store.
#[derive(Default)]
pub(super) struct Resets {
    count: AtomicU64,
    added: Notify,
}

impl Resets {
    pub(super) fn count(&self) -> u64 {
        self.count.load(SeqCst)
    }

    pub(super) fn add(&self) {
        self.count.fetch_add(1, SeqCst);
        self.added.notify_waiters();
    }

    /// Completes at the first one after this call.
    pub(super) fn next(&self) -> Notified<'_> {
        self.added.notified()
    }
}

/// Forgets the least recently used keys.
pub(super) struct Memory {
    known: Cache<Slot, Arc<Known>>,
    resets: Vec<Arc<Resets>>,
}

impl Default for Memory {
    fn default() -> Self {
        // The name and the log are each held twice.
        let known = lru(MAX_BYTES, |slot: &Slot, known: &Arc<Known>| {
            ENTRY_BYTES + 2 * (slot.record.len() + known.standing.weight())
        });
        Self { known, resets: std::iter::repeat_with(Arc::default).take(STRIPES).collect() }
    }
}

impl Memory {
    pub(super) fn get(&self, slot: &Slot) -> Option<Arc<Known>> {
        self.known.get(slot)
    }

    pub(super) fn put(&self, slot: &Slot, known: Arc<Known>) {
        self.known.insert(slot.clone(), known);
        // Evicting now keeps the bound strict, and keeps moka's real clock out of a simulation.
        self.known.run_pending_tasks();
    }

    pub(super) fn forget(&self, slot: &Slot) {
        self.known.invalidate(slot);
    }

    pub(super) fn resets(&self, slot: &Slot) -> Arc<Resets> {
        self.resets[hash(&slot.record) as usize % STRIPES].clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Key;

    #[test]
    fn a_flood_of_keys_stays_within_the_bound_and_spares_a_key_in_use() {
        let quota = Quota::fixed_window(1, TRUSTED);
        let slot = |number: usize| Slot { record: number.to_string(), quota };
        let known = Arc::new(Known {
            cell: Cell::new(Key::new("kind", "name")),
            standing: Standing::new(quota, None, Timestamp::UNIX_EPOCH),
            time: Timestamp::UNIX_EPOCH,
            asked: Moment::ZERO,
            answered: Moment::ZERO,
            rivals: Rivals::default(),
            resets: Arc::default(),
            resets_seen: 0,
        });
        let memory = Memory::default();
        for number in 0..30_000 {
            memory.put(&slot(number), known.clone());
            assert!(number % 1000 != 0 || memory.get(&slot(0)).is_some());
        }
        assert!(memory.known.entry_count() <= MAX_BYTES / ENTRY_BYTES as u64);
        assert!(memory.get(&slot(1)).is_none());
        assert!(size_of::<Known>() + size_of::<Slot>() < ENTRY_BYTES / 2);
    }
}
