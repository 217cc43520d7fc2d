//! A bounded cache of the limiter records that a client last saw. It lets the client refuse a call
//! without a request, when the key cannot have its permits back yet.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

use super::turns::Rivals;
use super::usage::{Balance, UsageRecord};
use super::{Decision, Quota};
use crate::hash::hash;
use crate::host::{Moment, less_drift};
use crate::lru::Lru;
use crate::store::{Cell, later};

/// How long a record justifies refusals. Another process may reset it, and Redis may lose it.
const TRUSTED: Duration = Duration::from_secs(5);
/// Resets are counted in this many buckets, by hash of the record's name. A collision only costs a read.
const STRIPES: usize = 1024;
const MAX_BYTES: u64 = 32 << 20;
/// An upper bound for the size of an entry, without its name and its log.
const ENTRY_BYTES: usize = 1536;

/// A record's name, and the quota that it is read under. Two limiters of one name can differ in quota.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct QuotaKey {
    pub(super) record: String,
    pub(super) quota: Quota,
}

/// Leaves the quota out: every call pays for this hash, and a record seldom has two quotas.
impl Hash for QuotaKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.record.hash(state);
    }
}

/// A record as it was last seen.
pub(super) struct LastSeen {
    pub(super) cell: Cell<UsageRecord>,
    pub(super) balance: Balance,
    /// The store's time in the last reply. Its clock showed that between `asked` and `answered`.
    pub(super) time: Timestamp,
    pub(super) asked: Moment,
    pub(super) answered: Moment,
    pub(super) rivals: Rivals,
    /// The record's count of resets, kept here so that a refusal does not hash the name a second time.
    pub(super) resets: Arc<Resets>,
    /// That count when the record was read. If it has risen since, this entry is out of date.
    pub(super) resets_seen: u64,
}

impl LastSeen {
    /// The refusal of `cost`, if it is certain: short of a reset, others can only have added to the
    /// usage, and the store's clock cannot have gone far enough yet.
    pub(super) fn refusal(&self, now: Moment, cost: u64, waits: bool) -> Option<Decision> {
        let age = now.saturating_sub(self.asked);
        let latest = later(self.time, age + (age - less_drift(age)));
        let is_trusted = now < self.trusted_until() && self.resets_seen == self.resets.count();
        (is_trusted && self.balance.refuses_without_write(latest, cost, waits))
            .then(|| self.refuse(now, cost))
    }

    /// What a call of `cost` is told when it goes without its permits.
    pub(super) fn refuse(&self, now: Moment, cost: u64) -> Decision {
        let earliest = later(self.time, less_drift(now.saturating_sub(self.answered)));
        self.balance.refusal(earliest, cost)
    }

    pub(super) fn trusted_until(&self) -> Moment {
        self.asked + TRUSTED
    }

    pub(super) fn round_trip(&self) -> Duration {
        self.answered.saturating_sub(self.asked)
    }
}

/// Counts this client's resets of a record. A reset invalidates the cached record under every quota, and
/// also any reply that is on its way.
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
pub(super) struct SeenCache {
    seen: Lru<QuotaKey, Arc<LastSeen>>,
    resets: Vec<Arc<Resets>>,
}

impl Default for SeenCache {
    fn default() -> Self {
        // The name and the log are each held twice.
        let seen = Lru::sized_by(MAX_BYTES, |quota_key: &QuotaKey, seen: &Arc<LastSeen>| {
            ENTRY_BYTES + 2 * (quota_key.record.len() + seen.balance.weight())
        });
        Self { seen, resets: std::iter::repeat_with(Arc::default).take(STRIPES).collect() }
    }
}

impl SeenCache {
    pub(super) fn get(&self, quota_key: &QuotaKey) -> Option<Arc<LastSeen>> {
        self.seen.get(quota_key)
    }

    pub(super) fn put(&self, quota_key: &QuotaKey, seen: Arc<LastSeen>) {
        self.seen.insert(quota_key.clone(), seen);
    }

    pub(super) fn forget(&self, quota_key: &QuotaKey) {
        self.seen.remove(quota_key);
    }

    pub(super) fn resets(&self, quota_key: &QuotaKey) -> Arc<Resets> {
        self.resets[hash(&quota_key.record) as usize % STRIPES].clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Key;

    #[test]
    fn a_flood_of_keys_stays_within_the_bound_and_spares_a_key_in_use() {
        let quota = Quota::fixed_window(1, TRUSTED);
        let quota_key = |number: usize| QuotaKey { record: number.to_string(), quota };
        let seen = Arc::new(LastSeen {
            cell: Cell::new(Key::new("kind", "name")),
            balance: Balance::new(quota, None, Timestamp::UNIX_EPOCH),
            time: Timestamp::UNIX_EPOCH,
            asked: Moment::ZERO,
            answered: Moment::ZERO,
            rivals: Rivals::default(),
            resets: Arc::default(),
            resets_seen: 0,
        });
        let cache = SeenCache::default();
        for number in 0..30_000 {
            cache.put(&quota_key(number), seen.clone());
            assert!(number % 1000 != 0 || cache.get(&quota_key(0)).is_some());
        }
        assert!(cache.seen.entry_count() <= MAX_BYTES / ENTRY_BYTES as u64);
        assert!(cache.get(&quota_key(1)).is_none());
        assert!(size_of::<LastSeen>() + size_of::<QuotaKey>() < ENTRY_BYTES / 2);
    }
}
