//! The fast level: copies of committed results. It never decides who runs, and its failures are misses.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::record::Completion;
use crate::Key;
use crate::cache::recent::{Kept, Recent};
use crate::claim::time_left;
use crate::host::{Host, Moment};

/// Each copy with the moment at which it expires.
pub(super) type Copies = Recent<(Completion, Moment)>;

#[derive(Clone)]
pub(super) struct FastLevel {
    pub(super) place: Place,
    pub(super) retention: Duration,
}

#[derive(Clone)]
pub(super) enum Place {
    Memory(Copies),
    #[cfg(feature = "redis")]
    Redis(Arc<crate::store::Link>),
}

impl FastLevel {
    /// A copy in this process.
    pub(super) fn at_hand(&self, host: &Host, key: &Key) -> Option<Completion> {
        match &self.place {
            Place::Memory(copies) => {
                let (completion, expires) = copies.get(key)?.note;
                (host.now() < expires).then_some(completion)
            }
            #[cfg(feature = "redis")]
            Place::Redis(_) => None,
        }
    }

    /// A copy on a server.
    #[cfg_attr(not(feature = "redis"), allow(unused_variables))]
    pub(super) async fn fetch(&self, key: &Key) -> Option<Completion> {
        match &self.place {
            Place::Memory(_) => None,
            #[cfg(feature = "redis")]
            Place::Redis(link) => remote::fetch(link, key).await,
        }
    }

    /// Copies what Datastore showed at its time `now`, in answer to a request sent after `asked`.
    /// The copy does not outlive the original.
    pub(super) fn keep(
        &self,
        host: &Arc<Host>,
        key: &Key,
        completion: &Completion,
        now: Timestamp,
        asked: Moment,
    ) {
        let left = time_left(now, completion.expires_at(now));
        let span = self.retention.min(left.saturating_sub(host.now().saturating_sub(asked)));
        match &self.place {
            Place::Memory(copies) => {
                let note = (completion.clone(), host.after(span));
                copies.insert(key.clone(), Kept { bytes: completion.result.clone(), note });
            }
            #[cfg(feature = "redis")]
            Place::Redis(link) => {
                drop(host.finish(remote::keep(link.clone(), key.clone(), completion.clone(), span)))
            }
        }
    }
}

#[cfg(feature = "redis")]
pub(super) mod remote {
    use std::sync::Arc;
    use std::time::Duration;

    use jiff::Timestamp;
    use serde::{Deserialize, Serialize};

    use super::Completion;
    use crate::store::{
        Cell, Change, Decision, Link, Patience, Record, Stamp, Update, View, Written, decode_state,
        encode_state, later, millis,
    };
    use crate::{Entity, Key};

    /// Nothing depends on an answer, so none is awaited for long.
    pub(in crate::idempotency) const PATIENCE: Patience =
        Patience { request: Duration::from_secs(1), retrying: Duration::ZERO };

    #[derive(Clone, Serialize, Deserialize)]
    struct Copy {
        /// Its times are Datastore's, and all settled.
        of: Completion,
        copied: Stamp,
        #[serde(rename = "keep_ms", with = "millis")]
        keep: Duration,
    }

    impl Copy {
        fn expires_at(&self, now: Timestamp) -> Timestamp {
            later(self.copied.or(now), self.keep)
        }

        /// The second test catches a copy that landed late. Skewed clocks can only make it a miss.
        fn is_current(&self, now: Timestamp) -> bool {
            now < self.expires_at(now) && self.of.is_retained(now)
        }
    }

    impl Record for Copy {
        fn encode(&self, entity: &mut Entity) {
            encode_state(entity, self);
            self.of.encode_result(entity);
        }

        fn decode(entity: &Entity, written: Written) -> Result<Self, String> {
            let mut copy: Self = decode_state(entity)?;
            copy.copied.settle(written);
            copy.of.decode_result(entity).map(|()| copy)
        }

        fn discard_at(&self, now: Timestamp) -> Option<Timestamp> {
            Some(self.expires_at(now)).filter(|time| *time < Timestamp::MAX)
        }
    }

    fn current(cell: &Cell<Copy>) -> Option<&Copy> {
        cell.record().zip(cell.time()).filter(|(copy, now)| copy.is_current(*now)).map(|(copy, _)| copy)
    }

    pub(super) async fn fetch(link: &Link, key: &Key) -> Option<Completion> {
        let read = link.read(key.clone()).await;
        let cell = read.inspect_err(|error| tracing::warn!(%error, "the fast level was not read")).ok()?;
        current(&cell).map(|copy| copy.of.clone())
    }

    pub(super) async fn keep(link: Arc<Link>, key: Key, of: Completion, keep: Duration) {
        let copy = Copy { of, copied: Stamp::THIS_WRITE, keep };
        let decide = |view: &View<'_, Copy>| {
            Ok(match current(&view.cells[0]) {
                Some(other) if other.of.run.claim.id == copy.of.run.claim.id => Decision::Keep(()),
                _ => Decision::Write(vec![Change::Put(copy.clone())], ()),
            })
        };
        if let Err(error) = link.update(&mut [Cell::new(key)], Update::default(), decide).await {
            tracing::warn!(%error, "the fast level was not written");
        }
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
        let copied_at = |time| Copy::decode(&entity, Written { version: 1, time: at(time) }).unwrap();
        assert_eq!(*copied_at("08:01").of.result, [7]);
        assert!(copied_at("08:01").is_current(at("09:00")) && !copied_at("08:01").is_current(at("09:01")));
        assert!(!copied_at("09:59").is_current(at("10:01")));
    }
}
