//! Where a client's callers for one record meet, so that one request serves them all.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::hold::Bid;
use crate::host::{Moment, Uid};
use crate::outage::SharedOutage;
use crate::store::Cell;
use crate::{Key, Result};

/// The store's address, and the record's key there.
type Place = (Arc<str>, Key);
type Register<R> = Mutex<BTreeMap<Place, Weak<Desk<R>>>>;

/// The desks that are in use.
pub(crate) struct Desks<R>(Arc<Register<R>>);

impl<R> Default for Desks<R> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<R> Desks<R> {
    /// The desk for `key` in the store at `address`.
    pub(crate) fn of(&self, address: Arc<str>, key: Key) -> Arc<Desk<R>> {
        let place = (address, key);
        let mut register = self.0.lock();
        register.get(&place).and_then(Weak::upgrade).unwrap_or_else(|| {
            let desk = Arc::new(Desk {
                register: self.0.clone(),
                place: place.clone(),
                turn: Arc::default(),
                outage: SharedOutage::default(),
                abandoned: Mutex::default(),
                changed: Notify::new(),
                notes: Mutex::new(Notes { tickets: 0, changes: 0, sight: None, held: None, overwritten: 0 }),
            });
            register.insert(place, Arc::downgrade(&desk));
            desk
        })
    }
}

pub(crate) struct Desk<R> {
    register: Arc<Register<R>>,
    place: Place,
    /// Taken for one update, never for a wait or for the caller's work.
    pub(super) turn: Arc<tokio::sync::Mutex<()>>,
    pub(super) outage: SharedOutage,
    /// Claims that may be in the record, or on their way, and that nobody will ever work under.
    pub(super) abandoned: Mutex<Vec<Bid<R>>>,
    /// Wakes waiters in the order in which they came. A `watch` channel shuffles them.
    changed: Notify,
    notes: Mutex<Notes<R>>,
}

struct Notes<R> {
    tickets: u64,
    changes: u64,
    sight: Option<Sight<R>>,
    held: Option<Uid>,
    /// The newest ticket of a caller that has written over the record.
    overwritten: u64,
}

/// What one update learnt. It can answer every caller whose ticket is older than its own: the
/// store was asked after they had come.
#[derive(Clone)]
pub(super) struct Sight<R> {
    pub(super) ticket: u64,
    pub(super) cell: Result<Cell<R>>,
    /// When those who find it busy look again, all together.
    pub(super) next_look: Moment,
}

impl<R: Clone> Desk<R> {
    pub(super) fn key(&self) -> &Key {
        &self.place.1
    }

    /// Places a caller, or a request, after all that have taken one.
    pub(crate) fn ticket(&self) -> u64 {
        let mut notes = self.notes.lock();
        notes.tickets += 1;
        notes.tickets
    }

    pub(super) fn latest(&self) -> Option<Sight<R>> {
        self.notes.lock().sight.clone()
    }

    pub(super) fn publish(&self, sight: Sight<R>) {
        let mut notes = self.notes.lock();
        if notes.sight.as_ref().is_none_or(|latest| latest.ticket < sight.ticket) {
            notes.sight = Some(sight);
        }
    }

    /// The caller with `ticket` has written over the record, whatever it held. Waiters look again.
    pub(crate) fn overwrote(&self, ticket: u64) {
        let mut notes = self.notes.lock();
        notes.overwritten = notes.overwritten.max(ticket);
        notes.changes += 1;
        self.changed.notify_waiters();
    }

    /// Whether a caller that came after `ticket` has written over the record.
    pub(crate) fn is_overtaken(&self, ticket: u64) -> bool {
        self.notes.lock().overwritten > ticket
    }

    pub(super) fn is_held_here(&self, id: Uid) -> bool {
        self.notes.lock().held == Some(id)
    }

    pub(super) fn begin_hold(&self, id: Uid) {
        self.notes.lock().held = Some(id);
    }

    pub(super) fn end_hold(&self, id: Uid) {
        let mut notes = self.notes.lock();
        notes.held.take_if(|held| *held == id);
        notes.changes += 1;
        self.changed.notify_waiters();
    }

    /// How often this client has changed the record.
    pub(super) fn changes(&self) -> u64 {
        self.notes.lock().changes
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

impl<R> Drop for Desk<R> {
    fn drop(&mut self) {
        let mut register = self.register.lock();
        // A newcomer may have set up a new desk since the last caller left this one.
        if register.get(&self.place).is_some_and(|desk| desk.strong_count() == 0) {
            register.remove(&self.place);
        }
    }
}
