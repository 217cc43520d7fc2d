//! Single flight: where a client's callers for one record meet, so that one request serves them all.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::record::PendingClaim;
use crate::host::{Moment, Uid};
use crate::lease::PerKey;
use crate::outage::SharedOutage;
use crate::store::Cell;
use crate::{Key, Result};

/// The store's address, and the record's key there.
type Address = (Arc<str>, Key);

/// The flights that have callers.
pub(crate) struct Flights<R>(Arc<PerKey<Address, Flight<R>>>);

impl<R> Default for Flights<R> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<R> Flights<R> {
    /// The flight for `key` in the `store` of that address.
    pub(crate) fn of(&self, store: Arc<str>, key: Key) -> Arc<Flight<R>> {
        let address = (store, key);
        let start = || {
            let progress =
                Progress { last_sequence: 0, changes: 0, observation: None, held: None, overwritten: 0 };
            Arc::new(Flight {
                all: self.0.clone(),
                address: address.clone(),
                update_lock: Arc::default(),
                outage: SharedOutage::default(),
                abandoned: Mutex::default(),
                changed: Notify::new(),
                progress: Mutex::new(progress),
            })
        };
        self.0.enter(&address, start, |_| ()).0
    }
}

pub(crate) struct Flight<R> {
    all: Arc<PerKey<Address, Self>>,
    address: Address,
    /// Taken for one update, never for a wait or for the caller's work.
    pub(super) update_lock: Arc<tokio::sync::Mutex<()>>,
    pub(super) outage: SharedOutage,
    /// Claims that may be in the record, or on their way, and that nobody will ever work under.
    pub(super) abandoned: Mutex<Vec<PendingClaim<R>>>,
    /// Wakes waiters in the order in which they came. A `watch` channel shuffles them.
    changed: Notify,
    progress: Mutex<Progress<R>>,
}

struct Progress<R> {
    last_sequence: u64,
    changes: u64,
    observation: Option<Observation<R>>,
    held: Option<Uid>,
    /// The highest sequence number of a caller that has written over the record.
    overwritten: u64,
}

/// What one update learnt. It can answer every caller whose sequence number is below its own: the
/// store was asked after they had come.
#[derive(Clone)]
pub(super) struct Observation<R> {
    pub(super) sequence: u64,
    pub(super) cell: Result<Cell<R>>,
    /// When those who find it busy look again, all together.
    pub(super) next_look: Moment,
}

impl<R: Clone> Flight<R> {
    pub(super) fn key(&self) -> &Key {
        &self.address.1
    }

    /// The next sequence number. They order callers and requests, which a clock can give one time.
    pub(crate) fn sequence(&self) -> u64 {
        let mut progress = self.progress.lock();
        progress.last_sequence += 1;
        progress.last_sequence
    }

    pub(super) fn latest(&self) -> Option<Observation<R>> {
        self.progress.lock().observation.clone()
    }

    pub(super) fn publish(&self, observation: Observation<R>) {
        let mut progress = self.progress.lock();
        if progress.observation.as_ref().is_none_or(|latest| latest.sequence < observation.sequence) {
            progress.observation = Some(observation);
        }
    }

    /// The caller with `sequence` has written over the record, whatever it held. Waiters look again.
    pub(crate) fn overwrote(&self, sequence: u64) {
        let mut progress = self.progress.lock();
        progress.overwritten = progress.overwritten.max(sequence);
        progress.changes += 1;
        self.changed.notify_waiters();
    }

    /// Whether a caller that came after `sequence` has written over the record.
    pub(crate) fn is_overtaken(&self, sequence: u64) -> bool {
        self.progress.lock().overwritten > sequence
    }

    pub(super) fn is_held_here(&self, id: Uid) -> bool {
        self.progress.lock().held == Some(id)
    }

    pub(super) fn begin_hold(&self, id: Uid) {
        self.progress.lock().held = Some(id);
    }

    pub(super) fn end_hold(&self, id: Uid) {
        let mut progress = self.progress.lock();
        progress.held.take_if(|held| *held == id);
        progress.changes += 1;
        self.changed.notify_waiters();
    }

    /// How often this client has changed the record.
    pub(super) fn changes(&self) -> u64 {
        self.progress.lock().changes
    }

    /// Completes once there have been more changes than `seen`, and catches that up.
    pub(super) async fn changed(&self, seen: &mut u64) {
        let changed = self.changed.notified();
        if self.changes() == *seen {
            changed.await;
        }
        *seen = self.changes();
    }
}

impl<R> Drop for Flight<R> {
    fn drop(&mut self) {
        self.all.retire(&self.address, self, || true);
    }
}
