//! How the lock's state is stored.

use std::time::Duration;

use jiff::Timestamp;

use super::state::{Holder, Mode, Note, State, Terms, Waiter};
use crate::host::Uid;
use crate::store::{
    Cell, Change, Entity, Key, Reading, Receipt, Record, Stamp, Written, decode_state, encode_state,
};

impl Record for State {
    fn encode(&self, entity: &mut Entity) {
        // Copies for people who look at the console. Only `state` is read back.
        if let Some(holder) = self.holders.first() {
            entity.set_unindexed("owner", &*holder.terms.owner);
            if !holder.terms.description.is_empty() {
                entity.set_unindexed("description", &*holder.terms.description);
            }
        }
        encode_state(entity, self);
    }

    fn decode(entity: &Entity, written: Written) -> Result<Self, String> {
        let mut state: Self = decode_state(entity)?;
        for holder in &mut state.holders {
            holder.fence.get_or_insert(written.version);
            holder.acquired.settle(written);
            holder.renewed.settle(written);
        }
        state.waiters.iter_mut().for_each(|waiter| waiter.since.settle(written));
        state.note.iter_mut().for_each(|note| note.at.settle(written));
        state.offer.iter_mut().for_each(|offer| offer.at.settle(written));
        // A client keeps the record of each lock that it holds, and most have one holder.
        state.holders.shrink_to_fit();
        state.date_offer(written.time);
        Ok(state)
    }

    fn discard_at(&self, now: Timestamp) -> Option<Timestamp> {
        Receipt.discard_at(now).filter(|_| self.note.is_some())
    }

    fn foreign(entity: &Entity) -> Option<Self> {
        let text = |name| entity.get::<String>(name).ok().flatten().unwrap_or_default();
        let created = entity.get("dateCreated").ok().flatten().or_else(|| text("dateCreated").parse().ok());
        let acquired = created.map_or(Stamp::THIS_WRITE, Stamp::at);
        let terms = Terms {
            mode: Mode::Exclusive,
            owner: text("owner").into(),
            description: text("description").into(),
            lease: Duration::MAX,
            renews: false,
            min_hold: Duration::ZERO,
        };
        let holder = Holder {
            line: Uid(0),
            seat: 0,
            fence: None,
            acquired,
            renewed: acquired,
            released: false,
            terms,
        };
        Some(Self { holders: vec![holder], foreign: true, ..Self::default() })
    }
}

impl State {
    pub(super) fn note(waiter: Waiter) -> Self {
        Self { waiters: vec![waiter], note: Some(Note { at: Stamp::THIS_WRITE }), ..Self::default() }
    }

    /// A lock that nobody holds or wants has no record, so that the next acquire is one insert.
    pub(super) fn into_change(self) -> Change<Self> {
        if self.is_empty() { Change::Delete } else { Change::Put(self) }
    }
}

impl Cell<State> {
    /// The record as it was written.
    pub(super) fn state(&self) -> &State {
        static FREE: State =
            State { holders: Vec::new(), waiters: Vec::new(), offer: None, foreign: false, note: None };
        self.record().unwrap_or(&FREE)
    }

    /// The store's time that goes with the record. Nothing expires in one that is only supposed.
    pub(super) fn now(&self) -> Timestamp {
        self.time().unwrap_or(Timestamp::UNIX_EPOCH)
    }

    /// The record as it stood when it was last seen.
    pub(super) fn current(&self) -> State {
        self.state().at(self.now())
    }

    /// `holder`, with the record's version if the record has nothing else in it.
    pub(super) fn entry(&self, holder: &Holder) -> (Holder, Option<u64>) {
        let State { holders, waiters, .. } = self.state();
        (holder.clone(), self.version().filter(|_| holders.len() == 1 && waiters.is_empty()))
    }
}

/// Whether this is a lock record of ours in which every holder and waiter has expired.
pub(crate) fn is_garbage(key: Key, reading: &Reading) -> bool {
    Cell::<State>::from_reading(key, reading)
        .is_ok_and(|cell| cell.record().is_some() && cell.current().is_empty())
}
