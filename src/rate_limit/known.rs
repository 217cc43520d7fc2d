//! What a client remembers of the keys it has used, in bounded memory.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use moka::sync::Cache;

use super::Decision;
use super::engine::Slot;
use super::turns::Rivals;
use super::usage::{Standing, Usage};
use crate::cache::recent::lru;
use crate::host::Moment;
use crate::lease::less_drift;
use crate::store::{Cell, later};

/// How long a record justifies refusals. An operator may delete it, and Redis may lose it.
pub(super) const TRUSTED: Duration = Duration::from_secs(60);
const MAX_BYTES: u64 = 32 << 20;
/// An entry without its name and log, generously.
const ENTRY_BYTES: usize = 1536;

/// A record as it was last seen.
pub(super) struct Known {
    pub(super) cell: Cell<Usage>,
    pub(super) standing: Standing,
    /// The store's time in the last reply. Its clock showed that between `asked` and `answered`.
    pub(super) time: Timestamp,
    pub(super) asked: Moment,
    pub(super) answered: Moment,
    pub(super) rivals: Rivals,
}

impl Known {
    /// The refusal of `cost`, if it is certain: others can only have added to the usage, and the
    /// store's clock cannot have gone far enough yet.
    pub(super) fn refusal(&self, now: Moment, cost: u64, waits: bool) -> Option<Decision> {
        let age = now.saturating_sub(self.asked);
        let latest = later(self.time, age + (age - less_drift(age)));
        let earliest = later(self.time, less_drift(now.saturating_sub(self.answered)));
        (age < TRUSTED && self.standing.simply_refuses(latest, cost, waits))
            .then(|| self.standing.refusal(earliest, cost))
    }

    pub(super) fn round_trip(&self) -> Duration {
        self.answered.saturating_sub(self.asked)
    }
}

/// Forgets the least recently used keys.
pub(super) struct Memory(Cache<Slot, Arc<Known>>);

impl Default for Memory {
    fn default() -> Self {
        // The name and the log are each held twice.
        Self(lru(MAX_BYTES, |slot: &Slot, known: &Arc<Known>| {
            ENTRY_BYTES + 2 * (slot.record.len() + known.standing.weight())
        }))
    }
}

impl Memory {
    pub(super) fn get(&self, slot: &Slot) -> Option<Arc<Known>> {
        self.0.get(slot)
    }

    pub(super) fn put(&self, slot: &Slot, known: Arc<Known>) {
        self.0.insert(slot.clone(), known);
        // Evicting now keeps the bound strict, and keeps moka's real clock out of a simulation.
        self.0.run_pending_tasks();
    }

    pub(super) fn forget(&self, slot: &Slot) {
        self.0.invalidate(slot);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Key;
    use crate::rate_limit::Quota;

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
        });
        let memory = Memory::default();
        for number in 0..30_000 {
            memory.put(&slot(number), known.clone());
            assert!(number % 1000 != 0 || memory.get(&slot(0)).is_some());
        }
        assert!(memory.0.entry_count() <= MAX_BYTES / ENTRY_BYTES as u64);
        assert!(memory.get(&slot(1)).is_none());
        assert!(size_of::<Known>() + size_of::<Slot>() < ENTRY_BYTES / 2);
    }
}
