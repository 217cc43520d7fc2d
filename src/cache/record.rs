//! What is stored for a cache key (nothing, a loader's claim or a value), and when it may be replaced.
//! Pure.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::claim::{Claim, ClaimWrites, Claimable, Interest, Retention, linger_after};
use crate::store::{Cell, Decision, Reading, Record, Stamp, View, Written, decode_state, encode_state};
use crate::{Entity, Error, Key, Result};

pub(crate) const KIND: &str = "dslock_cache";
const VALUE: &str = "value";

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "status", rename_all = "snake_case")]
pub(super) enum CacheRecord {
    /// Written in place of a delete, because after a delete a delayed insert could bring an old value
    /// back.
    Empty,
    Loading {
        claim: Claim,
    },
    Filled(CachedValue),
    /// Of our format, but unreadable. Unlike other bad records it can be written over.
    Damaged {
        problem: String,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct CachedValue {
    stored: Stamp,
    #[serde(rename = "ttl_ms")]
    ttl: Retention,
    /// Has a property of its own.
    #[serde(skip)]
    pub(super) bytes: Arc<[u8]>,
}

impl CachedValue {
    pub(super) fn new(bytes: Arc<[u8]>, ttl: Option<Duration>) -> Self {
        Self { stored: Stamp::THIS_WRITE, ttl: ttl.map_or(Retention::Forever, Retention::For), bytes }
    }

    pub(super) fn expires_at(&self, now: Timestamp) -> Option<Timestamp> {
        self.ttl.end(self.stored.or(now))
    }
}

impl CacheRecord {
    /// The value at `now`, in the record at `key`.
    pub(super) fn value(&self, key: &Key, now: Timestamp) -> Result<Option<&CachedValue>> {
        match self {
            Self::Damaged { problem } => Err(Error::BadRecord { key: key.clone(), problem: problem.clone() }),
            _ => Ok(self.current(now)),
        }
    }

    fn current(&self, now: Timestamp) -> Option<&CachedValue> {
        match self {
            Self::Filled(cached) if cached.expires_at(now).is_none_or(|end| now < end) => Some(cached),
            _ => None,
        }
    }

    pub(super) fn size(&self) -> usize {
        match self {
            Self::Filled(cached) => cached.bytes.len(),
            _ => 0,
        }
    }

    /// Makes this the record, whatever was there. `first` is the version that the writer read
    /// first, and it is `overtaken` if a call that began later has written.
    pub(super) fn overwrite(
        &self,
        view: &View<'_, Self>,
        first: Option<u64>,
        overtaken: bool,
    ) -> Result<Decision<Self, ()>> {
        let cell = &view.cells[0];
        match (self, cell.record()) {
            // It counts as written just before the later one.
            _ if overtaken => Ok(Decision::Keep(())),
            // Someone else has emptied it since this call began, which is as good.
            (Self::Empty, Some(Self::Empty)) if cell.version() != first => Ok(Decision::Keep(())),
            // A second write could bring back a value that was stored, and invalidated since.
            (Self::Filled(_), _) if view.untraceable => Err(Error::OutcomeUnknown(
                format!("a write to {} got no answer, and others have written there since", cell.key())
                    .into(),
            )),
            _ => Ok(Decision::Put(self.clone(), ())),
        }
    }

    fn read(entity: &Entity, written: Written) -> Result<Self, String> {
        let mut entry = decode_state(entity)?;
        match &mut entry {
            Self::Empty => {}
            Self::Loading { claim } => claim.settle(written),
            Self::Filled(cached) => {
                cached.stored.settle(written);
                let bytes: Option<Vec<u8>> = entity.get(VALUE).ok().flatten();
                cached.bytes = bytes.ok_or("its `value` is missing or not a blob")?.into();
            }
            Self::Damaged { .. } => return Err("its `state` is damaged".to_owned()),
        }
        Ok(entry)
    }
}

/// Whether this is a sound cache record that has expired.
pub(crate) fn is_garbage(key: Key, reading: &Reading) -> bool {
    Cell::<CacheRecord>::expired(key, reading)
        .is_some_and(|entry| !matches!(entry, CacheRecord::Damaged { .. }))
}

impl Record for CacheRecord {
    fn encode(&self, entity: &mut Entity) {
        encode_state(entity, self);
        if let Self::Filled(cached) = self {
            entity.set_unindexed(VALUE, crate::Value::Blob(cached.bytes.to_vec()));
        }
    }

    fn decode(entity: &Entity, written: Written) -> Result<Self, String> {
        Ok(Self::read(entity, written).unwrap_or_else(|problem| Self::Damaged { problem }))
    }

    fn discard_at(&self, now: Timestamp) -> Option<Timestamp> {
        let end = match self {
            Self::Empty | Self::Damaged { .. } => now,
            Self::Loading { claim } => claim.expires_at(now),
            Self::Filled(cached) => cached.expires_at(now)?,
        };
        linger_after(end)
    }
}

impl Claimable for CacheRecord {
    fn claim(&self) -> Option<&Claim> {
        match self {
            Self::Loading { claim } => Some(claim),
            _ => None,
        }
    }

    fn claim_mut(&mut self) -> Option<&mut Claim> {
        match self {
            Self::Loading { claim } => Some(claim),
            _ => None,
        }
    }
}

/// Tells the claim protocol what `get_with` waits for: any value that has not expired.
#[derive(Clone)]
pub(super) struct AnyValue;

impl Interest for AnyValue {
    type Record = CacheRecord;

    fn is_answered_by(&self, entry: &CacheRecord, now: Timestamp) -> bool {
        matches!(entry, CacheRecord::Damaged { .. }) || entry.current(now).is_some()
    }

    fn claim_on(&self, _: Option<&CacheRecord>, claim: Claim) -> ClaimWrites<CacheRecord> {
        ClaimWrites { claimed: CacheRecord::Loading { claim }, undone: CacheRecord::Empty }
    }
}

#[cfg(test)]
mod tests;
