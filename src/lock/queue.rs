//! The locking protocol, as pure functions of what a client has read and of the store's time.
//!
//! - The **record** alone decides who holds. [`Queue::step`] computes the one that follows, and its
//!   commit is conditional on every entity that it replaces or deletes.
//! - A waiting client has a **ticket** below the record. Tickets decide only the order.
//! - A grant to a ticket deletes it, so whoever frees the lock hands it over in the same commit.
//! - A reader or a permit renews and releases its own **share**. It is in the record until the
//!   share is seen to be gone, or is deleted by the commit that takes it out.
//!
//! So nobody's lease, release or place depends on winning a race for an entity that others write.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::record::{
    Entry, Holder, LockRecord, Mode, Place, Room, Share, TICKET_KIND, TICKETS, Terms, Ticket, Waiter,
};
use crate::host::Uid;
use crate::store::{Cell, Change, Key, Stamp, later};

/// How long a waiter is trusted to be alive after it has written its ticket, and how long it gets
/// to take its turn. A distant one gets four of its round trips more.
pub(super) const WINDOW: Duration = Duration::from_secs(2);
/// Queries slow down over deleted keys, so they start only this long before the ticket that was
/// served last. A client that took longer than this to join has to take a later place.
pub(super) const LOOK_BACK: Duration = Duration::from_secs(10);

/// A change to one entity, if that is still as the cell has it.
pub(super) type Edit = (Cell<Entry>, Change<Entry>);

/// What a client knows of one name.
pub(super) struct Queue {
    pub(super) record: Cell<Entry>,
    /// As last listed. One that has not been read has an empty cell.
    pub(super) tickets: BTreeMap<Place, Cell<Entry>>,
    /// The holders' shares that have been read, also those that were gone.
    pub(super) shares: BTreeMap<String, Cell<Entry>>,
    /// Shares that a listing did not show. Only a lookup is trusted to say that they are gone.
    pub(super) unlisted: BTreeSet<String>,
}

/// What one client wants of the record. Any other holder of its session is removed, which is how
/// cancelled and unacknowledged grants are undone.
pub(super) struct Wish<'a> {
    pub(super) session: Uid,
    /// By seat.
    pub(super) holds: BTreeMap<u64, Action>,
    pub(super) claim: Option<Claim<'a>>,
    /// Whether the step may grant others' tickets, and so depend on their staying as they are.
    pub(super) hands_over: bool,
    /// Whether there may be tickets that the client has not seen.
    pub(super) keeps_mark: bool,
    /// Whether more tickets are likely to follow a grant.
    pub(super) expects_rival: bool,
    pub(super) turn: Option<Duration>,
    /// A time that the store has reached. It can be well after the record was seen.
    pub(super) clock: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Keep,
    Renew(Duration),
    Release,
}

/// The client's first callers, whose terms are the same.
pub(super) struct Claim<'a> {
    pub(super) place: Place,
    pub(super) terms: &'a Terms,
    /// Empty if the client only keeps its place for now.
    pub(super) seats: Range<u64>,
    /// Whether the place will have a ticket, unless it is granted.
    pub(super) has_ticket: bool,
    /// Write the first of them in beside the client's present holder, after which it is to start.
    /// That hides the commit's round trip behind the present hold.
    pub(super) as_heir: bool,
}

pub(super) struct Step {
    /// The record's change comes first.
    pub(super) edits: Vec<Edit>,
    /// The claim's seats that are holders now.
    pub(super) granted: Range<u64>,
}

/// How the queue has moved between two reads of the record.
pub(super) struct Moves {
    pub(super) has_new_holder: bool,
    /// The mark has passed a ticket. It was served in between, unless the mark's writer had missed it.
    pub(super) has_unseen_grant: bool,
}

impl Ticket {
    /// When its client stops counting as alive, if it had to say so from `asked` on.
    pub(super) fn trusted_until(&self, asked: Timestamp) -> Timestamp {
        later(self.renewed.or(asked).max(asked), WINDOW.saturating_add(self.round_trip.saturating_mul(4)))
    }

    /// Only a young ticket is handed the lock, because a dead holder costs a whole lease.
    pub(super) fn is_young(&self, now: Timestamp) -> bool {
        now < self.trusted_until(Timestamp::MIN)
    }
}

impl Queue {
    pub(super) fn new(record: Cell<Entry>) -> Self {
        Self { record, tickets: BTreeMap::new(), shares: BTreeMap::new(), unlisted: BTreeSet::new() }
    }

    pub(super) fn child(&self, name: impl ToString) -> Key {
        self.record.key().child(TICKET_KIND, name.to_string())
    }

    pub(super) fn share_of(&self, holder: &Holder) -> Option<&Cell<Entry>> {
        self.shares.get(holder.share.as_ref()?)
    }

    /// `holder` with its lease as last seen, or `None` if it is known to have ended by `now`.
    pub(super) fn standing<'a>(&self, holder: &'a Holder, now: Timestamp) -> Option<Cow<'a, Holder>> {
        let Some(cell) = self.share_of(holder) else {
            return (holder.share.is_some() || holder.expires(now) > now).then_some(Cow::Borrowed(holder));
        };
        let mut holder = holder.clone();
        let Some(share) = cell.share() else { return holder.into_released(now).map(Cow::Owned) };
        // A lease that is made shorter is written to the record too, where waiters see it.
        if holder.renewed.or(now) <= share.renewed.or(now) {
            (holder.renewed, holder.terms.lease) = (share.renewed, share.lease);
        }
        let seen_to_end =
            later(share.renewed.or(now), share.lease).max(holder.expires(now)) <= cell.seen_at();
        (!seen_to_end).then_some(Cow::Owned(holder))
    }

    pub(super) fn holders(&self, now: Timestamp) -> impl Iterator<Item = Cow<'_, Holder>> {
        self.record.lock().holders.iter().filter_map(move |holder| self.standing(holder, now))
    }

    pub(super) fn room(&self, now: Timestamp) -> Room {
        Room::holding(self.holders(now).map(|holder| holder.terms.mode))
    }

    /// A holder as last seen, and the record's version if deleting that releases it.
    pub(super) fn entry(&self, session: Uid, seat: u64) -> Option<(Holder, Option<u64>)> {
        let record = self.record.lock();
        let holder = self.standing(record.holder(session, seat)?, self.record.seen_at())?.into_owned();
        let is_all = record.holders.len() == 1 && record.waiters.is_empty() && holder.share.is_none();
        let version = self.record.version().filter(|_| is_all && holder.terms.min_hold.is_zero());
        (!holder.released).then_some((holder, version))
    }

    /// The seats of `session` that nobody has released or evicted.
    pub(super) fn seats_of(&self, session: Uid) -> impl Iterator<Item = u64> {
        let own = self
            .record
            .lock()
            .holders
            .iter()
            .filter(move |holder| holder.session == session && !holder.released);
        own.filter(|holder| !self.is_gone(holder)).map(|holder| holder.seat)
    }

    /// Drops the tickets and shares that have gone since the record was `before`. A ticket of the
    /// `own` session goes only if it is seen to be granted.
    pub(super) fn forget_served(&mut self, before: &LockRecord, own: Uid) -> Moves {
        let (record, now) = (self.record.lock(), self.record.seen_at());
        let [from, until] = [before, record].map(|record| record.mark().map(|mark| mark.since.or(now)));
        let is_passed = |place: &Place| Some(place.since) >= from && Some(place.since) < until;
        let known: BTreeSet<_> = before.holders.iter().map(|holder| (holder.session, holder.seat)).collect();
        let is_new = |holder: &&Holder| !known.contains(&(holder.session, holder.seat));
        let granted: BTreeMap<_, _> =
            record.holders.iter().filter(is_new).map(|holder| (holder.session, holder)).collect();
        let mut has_unseen_grant = false;
        self.tickets.retain(|place, cell| match (granted.get(&place.session), cell.ticket()) {
            (Some(holder), Some(ticket)) if ticket.seats.contains(&holder.seat) => false,
            (Some(holder), _) if place.session != own && place.since <= holder.acquired.or(now) => false,
            _ if place.session == own || !is_passed(place) => true,
            _ => {
                has_unseen_grant = true;
                false
            }
        });
        let shares: BTreeSet<_> = record.holders.iter().filter_map(|holder| holder.share.as_ref()).collect();
        self.shares.retain(|name, _| shares.contains(name));
        self.unlisted.retain(|name| shares.contains(name));
        Moves { has_new_holder: granted.values().any(|holder| !holder.released), has_unseen_grant }
    }

    /// The tickets and the waiters of version 0.1, in order.
    fn places(&self) -> Vec<Place> {
        let stored = self.record.lock().waiters.iter().filter(|waiter| waiter.session != TICKETS);
        let mut places: Vec<_> = stored.map(place_of).chain(self.tickets.keys().copied()).collect();
        places.sort();
        places
    }

    /// All that wait, in order. Waiters of version 0.1 are dropped when one has let a whole window pass.
    pub(super) fn line(&self, now: Timestamp) -> Vec<Place> {
        let mut line = self.places();
        let is_stored = |place: &Place| !self.tickets.contains_key(place);
        let has_lapsed = || self.offered_since(now).is_some_and(|offered| later(offered, WINDOW) <= now);
        if line.first().is_some_and(is_stored) && has_lapsed() {
            line.retain(|place| !is_stored(place));
        }
        line
    }

    /// Those of other sessions that come before `place`.
    pub(super) fn ahead(&self, place: Place, now: Timestamp) -> Vec<Place> {
        self.line(now).into_iter().filter(|other| *other < place && other.session != place.session).collect()
    }

    /// Whether `place` fits beside the holders even if all that are ahead take their turns.
    pub(super) fn has_room_for(&self, place: Place, now: Timestamp) -> bool {
        let mut room = self.room(now);
        self.ahead(place, now).iter().chain([&place]).all(|next| room.admit(next.mode))
    }

    /// The mode in use that `place` cannot be combined with, if any.
    pub(super) fn clash(&self, place: Place, now: Timestamp) -> Option<Mode> {
        let held = self.holders(now).filter(|_| !self.record.lock().foreign).map(|holder| holder.terms.mode);
        held.chain(self.ahead(place, now).iter().map(|other| other.mode))
            .find(|used| used.clashes_with(place.mode))
    }

    pub(super) fn is_gone(&self, holder: &Holder) -> bool {
        self.share_of(holder).is_some_and(|cell| cell.version().is_none())
    }

    /// The shares that have to be read, because they end unless they have been renewed. A waiter
    /// leaves that to those `ahead` unless it would itself get in, or no holder is known to be alive.
    pub(super) fn overdue_shares(&self, ahead: &[Place], place: Place, now: Timestamp) -> Vec<String> {
        let is_overdue = |holder: &Cow<'_, Holder>| {
            let end = holder.expires(now);
            end <= now && self.share_of(holder).is_none_or(|cell| cell.seen_at() < end)
        };
        let (overdue, alive): (Vec<_>, Vec<_>) = self.holders(now).partition(is_overdue);
        let mut room = Room::holding(alive.iter().map(|holder| holder.terms.mode));
        let matters = alive.is_empty() || ahead.iter().chain([&place]).all(|next| room.admit(next.mode));
        overdue.iter().filter(|_| matters).filter_map(|holder| holder.share.clone()).collect()
    }

    /// Since when every waiter can have seen that there is room for the first. A share that is gone
    /// does not count, as only the record is polled.
    pub(super) fn offered_since(&self, now: Timestamp) -> Option<Timestamp> {
        let (record, first) = (self.record.lock(), self.places().first()?.mode);
        let has_space = |holders: &[&Holder]| {
            let room = Room::holding(holders.iter().map(|holder| holder.terms.mode));
            // The mark's ticket may be gone, but the others do not know that.
            room.has_space(first) && record.mark().is_none_or(|mark| room.has_space(mark.mode))
        };
        let is_listed = |holder: &&Holder| self.is_gone(holder) || self.standing(holder, now).is_some();
        let (staying, expired): (Vec<_>, Vec<_>) = record.holders.iter().partition(is_listed);
        if self.record.version().is_none() || !has_space(&staying) {
            return None;
        } else if has_space(&[staying, expired.clone()].concat()) {
            return Some(record.offer.as_ref().map_or(record.written, |offer| offer.at.or(now)));
        }
        let end = |holder: &Holder| match self.share_of(holder).and_then(|cell| cell.share()) {
            Some(share) => later(share.renewed.or(now), share.lease).max(holder.expires(now).min(now)),
            None => holder.expires(now),
        };
        expired.into_iter().map(end).chain([record.written]).max()
    }

    /// Tells whether a ticket's client was seen to let a whole window pass. Live waiters renew theirs
    /// meanwhile, so any number of dead ones cost one window in all.
    pub(super) fn is_silent(&self, now: Timestamp) -> impl Fn(&Cell<Entry>) -> bool + use<> {
        let offered = self.offered_since(now);
        move |cell| {
            cell.ticket().zip(offered).is_some_and(|(ticket, at)| ticket.trusted_until(at) <= cell.seen_at())
        }
    }

    /// The deletes of the silent tickets, other than the `own` session's.
    pub(super) fn sweep(&self, own: Uid, now: Timestamp) -> Vec<Edit> {
        let is_silent = self.is_silent(now);
        let silent = self.tickets.iter().filter(|(place, cell)| place.session != own && is_silent(cell));
        silent.map(|(_, cell)| delete(cell)).collect()
    }

    /// The commit that gives a client its `wish`, and the lock to whoever is next.
    pub(super) fn step(&self, wish: &Wish<'_>, now: Timestamp) -> Step {
        let record = self.record.lock();
        let mut next =
            Next { queue: self, holders: Vec::new(), children: Vec::new(), now, clock: wish.clock };
        record.holders.iter().for_each(|holder| next.carry_over(holder, wish));

        let mut line = self.line(now);
        line.retain(|place| place.session != wish.session);
        line.extend(wish.claim.as_ref().map(|claim| claim.place));
        line.sort();
        let (mut granted, mut served) = (0..0, 0);
        for &place in &line {
            let seated = match wish.claim.as_ref().filter(|claim| claim.place == place) {
                Some(claim) => {
                    granted = next.claim(claim);
                    !granted.is_empty()
                }
                None => wish.hands_over && next.hand_over(place),
            };
            if !seated {
                break;
            }
            served += 1;
        }

        let unserved = &line[served..];
        let mut waiters = record.waiters.clone();
        waiters.retain(|waiter| unserved.contains(&place_of(waiter)));
        let own_ticket = wish.claim.as_ref().filter(|claim| claim.has_ticket).map(|claim| claim.place);
        let has_ticket = |place: &&Place| match place.session == wish.session {
            true => own_ticket.is_some(),
            false => self.tickets.contains_key(place),
        };
        let after_last = line[..served].last().map(|last| Place { since: Place::after(last.since), ..*last });
        let unseen = (after_last.filter(|_| wish.keeps_mark || wish.expects_rival))
            .or(record.mark().filter(|_| wish.keeps_mark).map(place_of));
        // Waiters of version 0.1 would give a mark a whole window, even if no ticket is behind it.
        let behind_stored = waiters.last().map(|last| Place::after(place_of(last).since));
        let unseen = unseen
            .map(|place| Place { since: place.since.max(behind_stored.unwrap_or(place.since)), ..place });
        // Others take the tickets before the mark as served, so it must not pass any that may be unseen.
        let first = unserved.iter().find(has_ticket).map(|first| match unseen.filter(|_| wish.keeps_mark) {
            Some(unseen) if served == 0 => unseen.min(*first),
            Some(unseen) => Place { since: unseen.since.min(first.since), ..*first },
            None => *first,
        });
        waiters.extend(first.or(unseen).map(mark));
        waiters.sort_by_key(|waiter| waiter.since.or(now));

        let Next { holders, children, .. } = next;
        // The window goes on for as long as nobody moves up, whatever else is written.
        let offered = self.offered_since(now).filter(|_| served == 0).map_or(Stamp::THIS_WRITE, Stamp::at);
        let turn = if waiters.is_empty() { Duration::ZERO } else { wish.turn.unwrap_or(record.turn) };
        let change = LockRecord { holders, waiters, turn, ..LockRecord::default() }.offering(offered);
        Step { edits: [(self.record.clone(), change)].into_iter().chain(children).collect(), granted }
    }
}

/// The holders of the next record, and what has to change beside it.
struct Next<'a> {
    queue: &'a Queue,
    holders: Vec<Holder>,
    children: Vec<Edit>,
    now: Timestamp,
    clock: Timestamp,
}

impl Next<'_> {
    fn carry_over(&mut self, holder: &Holder, wish: &Wish<'_>) {
        let is_own = holder.session == wish.session && !holder.released;
        let action = if is_own { wish.holds.get(&holder.seat).copied() } else { Some(Action::Keep) };
        let share = self.queue.share_of(holder);
        let next = match action {
            // A share that has not been read cannot be deleted, and its holder must not go without it.
            _ if holder.share.is_some() && share.is_none() => Some(holder.clone()),
            None => None,
            Some(Action::Release) => holder.clone().into_released(self.clock),
            Some(Action::Renew(lease)) if share.is_none_or(|cell| cell.share().is_some()) => {
                self.children.extend(share.map(|cell| renew(cell, lease)));
                let terms = Terms { lease, ..holder.terms.clone() };
                Some(Holder { renewed: Stamp::THIS_WRITE, terms, ..holder.clone() })
            }
            Some(_) => self.queue.standing(holder, self.now).map(Cow::into_owned),
        };
        if next.as_ref().is_none_or(|next| next.share.is_none()) {
            self.children.extend(share.filter(|cell| cell.version().is_some()).map(delete));
        }
        self.holders.extend(next);
    }

    fn claim(&mut self, claim: &Claim<'_>) -> Range<u64> {
        let Claim { place, terms, seats, as_heir, .. } = claim;
        let is_alone =
            matches!(&self.holders[..], [holder] if holder.session == place.session && !holder.released);
        if *as_heir && is_alone {
            self.holders.push(Holder::new(place.session, seats.start, Terms::clone(terms)));
            return seats.start..seats.start + 1;
        }
        let granted = self.seat(*place, terms, seats.clone());
        let ticket = self.queue.tickets.get(place).filter(|cell| cell.version().is_some());
        self.children.extend(ticket.filter(|_| !granted.is_empty()).map(delete));
        granted
    }

    fn hand_over(&mut self, place: Place) -> bool {
        let Some(cell) = self.queue.tickets.get(&place) else { return false };
        let young = cell.ticket().filter(|ticket| ticket.is_young(self.clock));
        let seated =
            young.is_some_and(|ticket| !self.seat(place, &ticket.terms, ticket.seats.clone()).is_empty());
        self.children.extend(seated.then(|| delete(cell)));
        seated
    }

    /// Makes holders of as many of `seats` as there is room for.
    fn seat(&mut self, place: Place, terms: &Terms, seats: Range<u64>) -> Range<u64> {
        let mut room = Room::holding(self.holders.iter().map(|holder| holder.terms.mode));
        let count = seats.clone().take_while(|_| room.admit(terms.mode)).count() as u64;
        let seated = seats.start..seats.start + count;
        for seat in seated.clone() {
            let share = (terms.mode != Mode::Exclusive).then(|| place.share(seat));
            self.children
                .extend(share.iter().map(|name| renew(&Cell::new(self.queue.child(name)), terms.lease)));
            self.holders.push(Holder { share, ..Holder::new(place.session, seat, terms.clone()) });
        }
        seated
    }
}

pub(super) fn delete(cell: &Cell<Entry>) -> Edit {
    (cell.clone(), Change::Delete)
}

/// The write that makes a share end `lease` after it.
pub(super) fn renew(share: &Cell<Entry>, lease: Duration) -> Edit {
    (share.clone(), Change::Put(Entry::Share(Share { renewed: Stamp::THIS_WRITE, lease })))
}

/// Waiters read a share only when it should have ended, so a shorter lease goes into the record too.
pub(super) fn is_shortened(stored: Duration, lease: Duration) -> bool {
    // Leases are stored rounded up.
    lease + Duration::from_millis(1) <= stored
}

fn place_of(waiter: &Waiter) -> Place {
    Place { since: waiter.since.or(Timestamp::MAX), session: waiter.session, mode: waiter.mode }
}

/// To version 0.1 the mark is one waiter, so old and new clients take turns.
fn mark(first: Place) -> Waiter {
    Waiter { session: TICKETS, mode: first.mode, owner: Arc::default(), since: Stamp::at(first.since) }
}

#[cfg(test)]
mod tests;
