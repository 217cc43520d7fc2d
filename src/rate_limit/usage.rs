//! The stored usage of one limited key, and which calls it admits. Pure.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Decision;
use super::meters::Meters;
use super::quota::Quota;
use crate::store::{
    Cell, Entity, Key, Reading, Record, Stamp, Written, decode_state, encode_state, later, millis, since,
};

/// The kind of limiters' and counters' records.
pub(crate) const KIND: &str = "dslock_limits";
/// A record outlives its usage by this much, as its expiry is set before its write lands.
pub(super) const GRACE: Duration = Duration::from_mins(5);

/// The stored record. Its latest spend stands apart from the meters, because it counts from the
/// time that its write lands, and in whichever window that is. Only a reader knows that time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct UsageRecord {
    spent: u64,
    spent_at: Stamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    before: Option<Meters>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    block: Option<Block>,
    /// For how long after the write the record matters.
    #[serde(with = "millis", rename = "keep_ms")]
    keep: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Block {
    since: Stamp,
    #[serde(with = "millis", rename = "for_ms")]
    span: Duration,
}

impl UsageRecord {
    /// What a reset leaves. Deleting the record would lose the write ids by which unanswered commits are
    /// recognised, and would let a delayed insert land.
    pub(super) const NONE: Self =
        Self { spent: 0, spent_at: Stamp::THIS_WRITE, before: None, block: None, keep: Duration::ZERO };
}

/// Whether this is a sound record of usage that no longer counts.
pub(crate) fn is_garbage(key: Key, reading: &Reading) -> bool {
    Cell::<UsageRecord>::expired(key, reading).is_some()
}

impl Record for UsageRecord {
    fn encode(&self, entity: &mut Entity) {
        encode_state(entity, self);
    }

    fn decode(entity: &Entity, written: Written) -> Result<Self, String> {
        let mut usage: Self = decode_state(entity)?;
        usage.spent_at.settle(written);
        usage.block.iter_mut().for_each(|block| block.since.settle(written));
        Ok(usage)
    }

    fn discard_at(&self, now: Timestamp) -> Option<Timestamp> {
        Some(later(now, self.keep.saturating_add(GRACE)))
    }
}

/// Which of the calls that share one write get their permits.
pub(super) struct Allocation {
    /// The time it was made for. Its write lands no earlier.
    pub(super) time: Timestamp,
    /// How many waiters, from the front of the queue, are admitted.
    pub(super) waiters: usize,
    /// For each check, the permits it takes, or `None` if it is refused.
    pub(super) checks: Vec<Option<u64>>,
    /// The next record, if anything changes.
    pub(super) record: Option<UsageRecord>,
}

impl Allocation {
    /// The key's balance right after this allocation, and the time of that. `stored` is the record as
    /// last seen, which can include later writes of others if this one's reply was lost.
    pub(super) fn balance_after(&self, quota: Quota, stored: Option<&UsageRecord>) -> (Balance, Timestamp) {
        let Some(record) = &self.record else { return (Balance::new(quota, stored, self.time), self.time) };
        let own = stored.filter(|stored| (stored.spent, &stored.before) == (record.spent, &record.before));
        let time = own.map_or(self.time, |own| own.spent_at.or(self.time));
        (Balance::new(quota, Some(record), time), time)
    }
}

/// A key's used permits and its block, measured against one quota.
pub(super) struct Balance {
    quota: Quota,
    meters: Option<Meters>,
    block: Option<Block>,
}

impl Balance {
    /// `written` is the time of a record that has not been stored yet.
    pub(super) fn new(quota: Quota, record: Option<&UsageRecord>, written: Timestamp) -> Self {
        let meters = record.map(|record| {
            let mut meters = record.before.clone().unwrap_or_default();
            meters.spend(&quota, record.spent_at.or(written), record.spent);
            meters
        });
        Self { quota, meters, block: record.and_then(|record| record.block) }
    }

    /// Allocates permits to the costs of `waiters`, who go first and in order, and then to those of
    /// `checks`. A check that does not fit starts the quota's block, if it has one. A waiter never does.
    pub(super) fn allocate(
        self,
        now: Timestamp,
        waiters: impl Iterator<Item = u64>,
        checks: impl Iterator<Item = u64>,
    ) -> Allocation {
        if !self.block_left(now).is_zero() {
            return Allocation {
                time: now,
                waiters: 0,
                checks: checks.map(|_| None).collect(),
                record: None,
            };
        }
        let (free, mut spent, mut block) = (self.free(now), 0, None);
        let mut take = |cost: u64| {
            let fits = cost <= free - spent;
            spent += if fits { cost } else { 0 };
            fits
        };
        let waiters = waiters.take_while(|cost| take(*cost)).count();
        let checks = checks.map(|cost| {
            let admitted = block.is_none() && take(cost);
            if !admitted {
                block = self.quota.block.map(|span| Block { since: Stamp::THIS_WRITE, span });
            }
            admitted.then_some(cost)
        });
        let checks = checks.collect();
        let record = (spent > 0 || block.is_some()).then(|| UsageRecord {
            spent,
            spent_at: Stamp::THIS_WRITE,
            before: self.meters,
            block,
            keep: self.quota.drain_time().max(block.map_or(Duration::ZERO, |block| block.span)),
        });
        Allocation { time: now, waiters, checks, record }
    }

    /// Whether `cost` is refused at `now` with nothing to write, and so at every earlier time too.
    pub(super) fn refuses_without_write(&self, now: Timestamp, cost: u64, waits: bool) -> bool {
        !self.block_left(now).is_zero() || ((waits || self.quota.block.is_none()) && cost > self.free(now))
    }

    /// The answer to the last call that a write admitted.
    pub(super) fn admission(&self, now: Timestamp) -> Decision {
        Decision {
            limit: self.quota.capacity(),
            remaining: self.free(now),
            reset: whole_millis(self.time_to(now, 0)),
            retry_after: Duration::ZERO,
            blocked: false,
        }
    }

    pub(super) fn refusal(&self, now: Timestamp, cost: u64) -> Decision {
        let (limit, block_left) = (self.quota.capacity(), self.block_left(now));
        let room = if cost == 0 { Duration::ZERO } else { self.time_to(now, limit - cost) };
        Decision {
            limit,
            remaining: if block_left.is_zero() { self.free(now) } else { 0 },
            reset: whole_millis(self.time_to(now, 0).max(block_left)),
            retry_after: whole_millis(room.max(block_left).max(Duration::from_nanos(1))),
            blocked: !block_left.is_zero(),
        }
    }

    /// Roughly its bytes on the heap.
    pub(super) fn weight(&self) -> usize {
        self.meters.as_ref().map_or(0, Meters::weight)
    }

    fn free(&self, now: Timestamp) -> u64 {
        let used = self.meters.as_ref().map_or(0, |meters| meters.used(&self.quota, now));
        self.quota.capacity().saturating_sub(used)
    }

    fn time_to(&self, now: Timestamp, level: u64) -> Duration {
        self.meters.as_ref().map_or(Duration::ZERO, |meters| meters.time_to(&self.quota, now, level))
    }

    fn block_left(&self, now: Timestamp) -> Duration {
        self.block.map_or(Duration::ZERO, |block| since(now, later(block.since.or(now), block.span)))
    }
}

fn whole_millis(span: Duration) -> Duration {
    Duration::new(span.as_secs(), span.subsec_nanos().next_multiple_of(1_000_000))
}

#[cfg(test)]
mod tests;
