//! Copies of operations' results in Redis. A copy is written after the original in Datastore has been
//! committed, and never outlives it.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::record::Completion;
use crate::store::{
    Cell, Decision, Link, Record, Stamp, Timeouts, Update, View, Written, decode_state, encode_state, later,
    millis,
};
use crate::{Entity, Error, Key, Result};

/// Nothing depends on an answer, so none is awaited for long.
pub(super) const TIMEOUTS: Timeouts = Timeouts { request: Duration::from_secs(1), retrying: Duration::ZERO };

/// How long a tombstone shuts out the copies that were on their way.
const TOMBSTONE_LIFE: Duration = Duration::from_mins(10);

#[derive(Clone, Serialize, Deserialize)]
struct CopyRecord {
    /// Its times are Datastore's, and all settled. A tombstone has none.
    of: Option<Completion>,
    /// What was completed up to this time of Datastore's is not copied any more.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    forgotten: Option<Timestamp>,
    copied: Stamp,
    #[serde(rename = "keep_ms", with = "millis")]
    keep: Duration,
}

impl CopyRecord {
    fn expires_at(&self, now: Timestamp) -> Timestamp {
        later(self.copied.or(now), self.keep)
    }

    /// The second test catches a copy that landed late. Skewed clocks can only make it a miss.
    fn is_current(&self, now: Timestamp) -> bool {
        now < self.expires_at(now) && self.of.as_ref().is_some_and(|of| of.is_retained(now))
    }
}

impl Record for CopyRecord {
    fn encode(&self, entity: &mut Entity) {
        encode_state(entity, self);
        self.of.iter().for_each(|of| of.encode_result(entity));
    }

    fn decode(entity: &Entity, written: Written) -> Result<Self, String> {
        let mut copy: Self = decode_state(entity)?;
        copy.copied.settle(written);
        copy.of.iter_mut().try_for_each(|of| of.decode_result(entity)).map(|()| copy)
    }

    fn discard_at(&self, now: Timestamp) -> Option<Timestamp> {
        Some(self.expires_at(now)).filter(|time| *time < Timestamp::MAX)
    }
}

fn current(cell: &Cell<CopyRecord>) -> Option<&Completion> {
    cell.record().zip(cell.time()).filter(|(copy, now)| copy.is_current(*now))?.0.of.as_ref()
}

pub(super) async fn fetch(link: &Arc<Link>, key: &Key) -> Option<Completion> {
    let read = link.read(key.clone()).await;
    let cell = read.inspect_err(|error| tracing::warn!(%error, "the fast level was not read")).ok()?;
    current(&cell).cloned()
}

pub(super) async fn keep(link: Arc<Link>, key: Key, of: Completion, keep: Duration) {
    let decide = |view: &View<'_, CopyRecord>| {
        let cell = &view.cells[0];
        let forgotten = cell.record().and_then(|copy| copy.forgotten);
        let is_forgotten = forgotten.is_some_and(|time| of.completed.or(time) <= time);
        if is_forgotten || current(cell).is_some_and(|other| other.run.claim.id == of.run.claim.id) {
            return Ok(Decision::Keep(()));
        }
        let copy = CopyRecord { of: Some(of.clone()), forgotten, copied: Stamp::THIS_WRITE, keep };
        Ok(Decision::Put(copy, ()))
    };
    if let Err(error) = link.update(&mut vec![Cell::new(key)], Update::default(), decide).await {
        tracing::warn!(%error, "the fast level was not written");
    }
}

/// Puts a tombstone in the copy's place. A delete would let a copy that is on its way land.
pub(super) async fn forget(link: &Link, key: Key, time: Timestamp) -> Result<()> {
    let decide = |view: &View<'_, CopyRecord>| {
        let forgotten = view.cells[0].record().and_then(|copy| copy.forgotten).max(Some(time));
        let tombstone = CopyRecord { of: None, forgotten, copied: Stamp::THIS_WRITE, keep: TOMBSTONE_LIFE };
        Ok(Decision::Put(tombstone, ()))
    };
    let written = link.update(&mut vec![Cell::new(key)], Update::default(), decide).await;
    written.map(drop).map_err(|error| {
        Error::OutcomeUnknown(
            format!("the operation is forgotten in Datastore, but Redis may still replay it: {error}").into(),
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_tombstone_is_still_read() {
        let state = r#"{"of":null,"forgotten":"2027-01-02T08:00:00Z","copied":null,"keep_ms":600000}"#;
        let (mut entity, time) = (Entity::embedded(), "2027-01-02T08:00:00Z".parse().unwrap());
        entity.set_unindexed("state", state);
        let tombstone = CopyRecord::decode(&entity, Written { version: 1, time }).unwrap();
        assert!(tombstone.forgotten == Some(time) && !tombstone.is_current(time));
    }

    #[test]
    fn a_captured_copy_is_still_read() {
        let state = r#"{"of":{"attempt":1,"fingerprint":null,"transactional":false,"claim":{
            "id":"199bd538065b7701","owner":"worker-1:4242","lease_ms":30000,"since":"2027-01-02T08:00:00Z",
            "renewed":"2027-01-02T08:00:00Z"},"completed":"2027-01-02T08:00:01Z","retention_ms":7200000},
            "copied":null,"keep_ms":3600000}"#;
        let mut entity = Entity::embedded();
        entity.set_unindexed("state", state).set_unindexed("result", vec![7_u8]);
        let at = |time: &str| format!("2027-01-02T{time}:00Z").parse::<Timestamp>().unwrap();
        let copied_at = |time| CopyRecord::decode(&entity, Written { version: 1, time: at(time) }).unwrap();
        assert_eq!(*copied_at("08:01").of.unwrap().result, [7]);
        assert!(copied_at("08:01").is_current(at("09:00")) && !copied_at("08:01").is_current(at("09:01")));
        assert!(!copied_at("09:59").is_current(at("10:01")));
    }
}
