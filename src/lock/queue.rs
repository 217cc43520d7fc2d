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
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::record::{
    Entry, Holder, LockRecord, MARK_SESSION, Place, Room, Share, TICKET_KIND, Terms, Ticket, Waiter,
};
use crate::Mode;
use crate::host::Uid;
use crate::outage::COMEBACK;
use crate::store::{self, Cell, Change, Key, Stamp, later};

/// How long a waiter is trusted to be alive after it has written its ticket, and how long it gets
/// to take its turn. A distant one gets four of its round trips more.
pub(super) const WINDOW: Duration = Duration::from_secs(2);
/// Readers can keep a lock for long, and a waiting writer keeps further ones out. So it has to show this often that
/// it is alive.
pub(super) const WRITER_PAUSE: Duration = Duration::from_secs(5);
/// No client on earth is further away, whatever its ticket says.
const MAX_ROUND_TRIP: Duration = Duration::from_secs(1);
/// Queries slow down over deleted keys, so they start only this long before the ticket that was
/// served last. A client that took longer than this to join has to take a later place.
pub(super) const LOOK_BACK: Duration = Duration::from_secs(10);

pub(super) type Edit = store::Edit<Entry>;

/// What a client knows of one name.
pub(super) struct Queue {
    pub(super) record: Cell<Entry>,
    /// As last listed. One that has not been read has an empty cell.
    pub(super) tickets: BTreeMap<Place, Cell<Entry>>,
    /// The holders' shares that have been read, also those that were gone.
    pub(super) shares: BTreeMap<String, Cell<Entry>>,
    /// From the start of the client's last outage until others that it has hit should be back.
    outage: Range<Timestamp>,
}

/// What one client wants of the record.
pub(super) struct Intent<'a> {
    pub(super) session: Uid,
    pub(super) action: &'a dyn Fn(&Holder) -> Action,
    pub(super) applicant: Option<Applicant<'a>>,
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
    /// Keep it, and fail the commit unless it is still a holder.
    Check,
    Renew(Duration),
    Release,
    /// Release it, and forget its minimum hold.
    Remove,
}

/// The client's first callers, whose terms are the same.
pub(super) struct Applicant<'a> {
    pub(super) place: Place,
    pub(super) terms: &'a Terms,
    /// Empty if the client only keeps its place for now.
    pub(super) serials: Range<u64>,
    /// Whether the place will have a ticket, unless it is granted.
    pub(super) has_ticket: bool,
    /// Write the first of them in beside the client's present holder, after which it is to start.
    /// That hides the commit's round trip behind the present hold.
    pub(super) as_heir: bool,
}

#[derive(Default)]
pub(super) struct Step {
    pub(super) edits: Vec<Edit>,
    /// The applicant's serials that are holders now.
    pub(super) granted: Range<u64>,
    /// The owners whose leases have run out.
    pub(super) expired: Vec<Arc<str>>,
    holders: Vec<Holder>,
}

impl<'a> Intent<'a> {
    /// That of a client that changes holders and knows nothing of waiters, who move up by themselves.
    pub(super) fn amending(action: &'a dyn Fn(&Holder) -> Action, clock: Timestamp) -> Self {
        let (session, hands_over, keeps_mark, expects_rival) = (MARK_SESSION, false, true, false);
        Self { session, action, applicant: None, hands_over, keeps_mark, expects_rival, turn: None, clock }
    }
}

impl Ticket {
    /// When its client stops counting as alive: a window after the ticket's last write, or after it was
    /// `asked` to renew that, whichever is later.
    pub(super) fn trusted_until(&self, asked: Timestamp) -> Timestamp {
        later(self.renewed.or(asked).max(asked), WINDOW + self.round_trip.min(MAX_ROUND_TRIP) * 4)
    }

    /// When a writer has to renew it, behind readers that have held since `readers_since`.
    pub(super) fn due_behind(&self, readers_since: Option<Timestamp>) -> Option<Timestamp> {
        let since = readers_since.filter(|_| self.terms.mode == Mode::Exclusive)?;
        Some(later(self.renewed.or(since).max(since), WRITER_PAUSE))
    }

    /// Only a young ticket is handed the lock, because a dead holder costs a whole lease.
    pub(super) fn is_young(&self, now: Timestamp) -> bool {
        now < self.trusted_until(Timestamp::MIN)
    }
}

impl Queue {
    pub(super) fn new(record: Cell<Entry>) -> Self {
        Self {
            record,
            tickets: BTreeMap::new(),
            shares: BTreeMap::new(),
            outage: Timestamp::MIN..Timestamp::MIN,
        }
    }

    /// The store's time when the record was seen. Everything below is judged as of then.
    pub(super) fn now(&self) -> Timestamp {
        self.record.seen_at()
    }

    pub(super) fn name(&self) -> &str {
        self.record.key().name().unwrap_or_default()
    }

    pub(super) fn child(&self, name: impl ToString) -> Key {
        self.record.key().child(TICKET_KIND, name.to_string())
    }

    pub(super) fn share_of(&self, holder: &Holder) -> Option<&Cell<Entry>> {
        self.shares.get(holder.share.as_ref()?)
    }

    /// Takes in a share, unless a later state of it is known. Each is created once, so one that has gone stays gone.
    pub(super) fn note_share(&mut self, name: &str, cell: &Cell<Entry>) {
        let stage = |cell: &Cell<Entry>| cell.version().unwrap_or(u64::MAX);
        if self.shares.get(name).is_none_or(|known| stage(known) <= stage(cell)) {
            self.shares.insert(name.to_owned(), cell.clone());
        }
    }

    pub(super) fn is_gone(&self, holder: &Holder) -> bool {
        self.share_of(holder).is_some_and(|cell| cell.version().is_none())
    }

    /// The holder with this id, unless it has been released or evicted. Its lease may have run out.
    pub(super) fn holder(&self, (session, serial): (Uid, u64)) -> Option<&Holder> {
        self.record.lock().held_by(session).find(|holder| holder.serial == serial && !self.is_gone(holder))
    }

    /// `holder` with its lease as last seen, or `None` if it is known to have ended.
    pub(super) fn standing<'a>(&self, holder: &'a Holder) -> Option<Cow<'a, Holder>> {
        let now = self.now();
        let Some(cell) = self.share_of(holder) else {
            return (holder.share.is_some() || holder.expires(now) > now).then_some(Cow::Borrowed(holder));
        };
        let Some(share) = cell.share() else {
            return holder.serves_minimum(now).then(|| Cow::Owned(holder.clone().into_released()));
        };
        // A lease that is made shorter is written to the record too, where waiters see it.
        let (stored, mut holder) = ((holder.renewed, holder.terms.lease), Cow::Borrowed(holder));
        if stored != (share.renewed, share.lease) && stored.0.or(now) <= share.renewed.or(now) {
            let holder = holder.to_mut();
            (holder.renewed, holder.terms.lease) = (share.renewed, share.lease);
        }
        (share.expires(now).max(holder.expires(now)) > cell.seen_at()).then_some(holder)
    }

    /// Whether the record gives the holder with this id a longer lease than its share has.
    pub(super) fn overstates(&self, id: (Uid, u64)) -> bool {
        let is_longer =
            |holder: &Holder| self.standing(holder).is_some_and(|seen| seen.terms.lease < holder.terms.lease);
        self.holder(id).is_some_and(is_longer)
    }

    pub(super) fn holders(&self) -> impl Iterator<Item = Cow<'_, Holder>> {
        self.record.lock().holders.iter().filter_map(|holder| self.standing(holder))
    }

    pub(super) fn room(&self) -> Room {
        Room::beside(self.holders())
    }

    /// Whether there is a record, and nobody holds it.
    pub(super) fn is_vacant(&self) -> bool {
        self.record.version().is_some() && self.holders().next().is_none()
    }

    /// The tickets and the waiters of version 0.1, in order.
    fn places(&self) -> Vec<Place> {
        let stored = self.record.lock().waiters.iter().filter(|waiter| waiter.session != MARK_SESSION);
        let mut places: Vec<_> = stored.map(Waiter::place).chain(self.tickets.keys().copied()).collect();
        places.sort();
        places
    }

    /// All that wait, in order. Waiters of version 0.1 are dropped when one has let a whole window pass.
    pub(super) fn waiting(&self) -> Vec<Place> {
        let (mut order, is_stored) = (self.places(), |place: &Place| !self.tickets.contains_key(place));
        let has_lapsed = || self.room_since().is_some_and(|offered| later(offered, WINDOW) <= self.now());
        if order.first().is_some_and(is_stored) && has_lapsed() {
            order.retain(|place| !is_stored(place));
        }
        order
    }

    /// Those of other sessions that come before `place`.
    pub(super) fn ahead(&self, place: Place) -> Vec<Place> {
        self.waiting().into_iter().filter(|other| *other < place && other.session != place.session).collect()
    }

    /// Whether `place` fits into `room` even if all that are ahead take their turns.
    pub(super) fn fits(&self, place: Place, mut room: Room) -> bool {
        self.ahead(place).iter().chain([&place]).all(|next| room.admit(next.mode))
    }

    /// The mode in use that `place` cannot be combined with, if any.
    pub(super) fn clash(&self, place: Place) -> Option<Mode> {
        let held = self.holders().filter(|_| !self.record.lock().foreign).map(|holder| holder.terms.mode);
        held.chain(self.ahead(place).iter().map(|other| other.mode))
            .find(|used| used.clashes_with(place.mode))
    }

    /// Since when the record has shown room for the first waiter. From then on, waiters must show that
    /// they are alive. They poll only the record, so a share that is gone does not count until it is cleared.
    pub(super) fn room_since(&self) -> Option<Timestamp> {
        let (record, listed, now) = (self.record.lock(), self.places().first()?.mode, self.now());
        let has_space =
            |room: Room| room.has_space(record.waiters.first().map_or(listed, |first| first.mode));
        let stays = |holder: &&Holder| self.is_gone(holder) || self.standing(holder).is_some();
        let (staying, expired): (Vec<_>, Vec<_>) = record.holders.iter().partition(stays);
        if self.record.version().is_none() || !has_space(Room::beside(staying)) {
            return None;
        } else if has_space(Room::beside(&record.holders)) {
            return Some(record.offer.as_ref().map_or(record.written, |offer| offer.at.or(now)));
        }
        let end = |holder: &Holder| match self.share_of(holder).and_then(Cell::share) {
            Some(share) => share.expires(now).max(holder.expires(now).min(now)),
            None => holder.expires(now),
        };
        expired.into_iter().map(end).chain([record.written]).max()
    }

    /// Since when the oldest of the record's readers has held.
    pub(super) fn readers_since(&self) -> Option<Timestamp> {
        let readers = self.record.lock().holders.iter().filter(|holder| holder.terms.mode == Mode::Shared);
        readers.map(|reader| reader.acquired.or(self.now())).min()
    }

    /// Tells when a ticket's window ends, if its client has to show that it is alive.
    pub(super) fn window_ends(&self) -> impl Fn(&Ticket) -> Option<Timestamp> {
        let (offered, readers_since) = (self.room_since(), self.readers_since());
        move |ticket| {
            let asked = offered.or_else(|| ticket.due_behind(readers_since))?;
            let end = ticket.trusted_until(asked);
            // The delete of the ticket can be the first request to fail. A later outage is no excuse, or a store that
            // keeps failing would keep the dead in the queue.
            let is_excused = self.outage.start <= later(end, WINDOW);
            Some(if is_excused { end.max(ticket.trusted_until(self.outage.end)) } else { end })
        }
    }

    /// Takes in that the client's requests have failed for `lasted`, until `now`.
    pub(super) fn note_outage(&mut self, now: Timestamp, lasted: Duration) {
        let start = now.saturating_sub(lasted).unwrap_or(now);
        let cuts_excuse_short =
            later(self.outage.start, WINDOW / 2) < start && now < later(self.outage.end, WINDOW);
        // A short failure makes no waiter miss its window.
        if lasted >= WINDOW / 2 && !cuts_excuse_short {
            self.outage = start..later(now, lasted.min(COMEBACK));
        }
    }

    pub(super) fn forget_outage(&mut self) {
        self.outage = Timestamp::MIN..Timestamp::MIN;
    }

    /// The tickets whose clients were seen to let a whole window pass. Live waiters renew theirs
    /// meanwhile, so any number of dead ones cost one window in all.
    pub(super) fn silent(&self) -> impl Iterator<Item = (&Place, &Cell<Entry>)> {
        let window_ends = self.window_ends();
        let is_silent = move |cell: &Cell<Entry>| {
            cell.ticket().and_then(&window_ends).is_some_and(|end| end <= cell.seen_at())
        };
        self.tickets.iter().filter(move |(_, cell)| is_silent(cell))
    }

    /// Whether the mark is of a waiter that has left, and hides that the first ticket has room.
    pub(super) fn has_stale_mark(&self) -> bool {
        let both = self.record.lock().mark().zip(self.tickets.keys().next());
        both.is_some_and(|(mark, first)| mark.mode != first.mode && self.room().has_space(first.mode))
    }

    /// The deletes of the silent tickets, other than the `own` session's.
    pub(super) fn sweep(&self, own: Uid) -> Vec<Edit> {
        self.silent().filter(|(place, _)| place.session != own).map(|(_, cell)| delete(cell)).collect()
    }

    /// The commit that carries out `action` on shares alone, or `None` if it takes a [step](Self::step).
    /// Waiters read a share only when it should have ended, so a lease that is made shorter goes into
    /// the record too, if the client `may_race` for that.
    pub(super) fn on_shares(&self, action: &dyn Fn(&Holder) -> Action, may_race: bool) -> Option<Vec<Edit>> {
        let (mut edits, mut voids_a_minimum) = (Vec::new(), false);
        for holder in self.record.lock().holders.iter().filter(|holder| action(holder) != Action::Keep) {
            // Leases are stored rounded up.
            if let (Some(share), Action::Renew(lease)) = (self.share_of(holder)?.share(), action(holder))
                && (may_race && lease + Duration::from_millis(1) <= share.lease)
            {
                return None;
            }
            if action(holder) == Action::Remove && !holder.terms.min_hold.is_zero() {
                voids_a_minimum = true;
            } else {
                edits.extend(self.on_share(holder, action(holder)));
            }
        }
        // Only the record can say that a minimum hold is void. Other shares do not wait for that race.
        (!voids_a_minimum || !(may_race || edits.is_empty())).then_some(edits)
    }

    fn on_share(&self, holder: &Holder, action: Action) -> Option<Edit> {
        let cell = self.share_of(holder)?;
        match (action, cell.share()?) {
            (Action::Keep, _) => None,
            (Action::Check, share) => Some((cell.clone(), Change::Put(Entry::Share(share.clone())))),
            (Action::Renew(lease), _) => Some(renew(cell, lease)),
            (Action::Release | Action::Remove, _) => Some(delete(cell)),
        }
    }

    /// The commit that gives a client its `intent`, and the lock to whoever is next.
    pub(super) fn step(&self, intent: &Intent<'_>) -> Step {
        let (record, mut step) = (self.record.lock(), Step::default());
        record.holders.iter().for_each(|holder| self.carry_over(holder, intent, &mut step));

        let mut order = self.waiting();
        order.retain(|place| place.session != intent.session);
        order.extend(intent.applicant.as_ref().map(|applicant| applicant.place));
        order.sort();
        let (served, waiting) =
            order.split_at(order.iter().take_while(|at| self.serve(**at, intent, &mut step)).count());

        let mut waiters = record.waiters.clone();
        waiters.retain(|waiter| waiting.contains(&waiter.place()));
        waiters.extend(self.next_mark(intent, served.last(), waiting, waiters.last()).map(Waiter::mark));
        waiters.sort_by_key(|waiter| waiter.since.or(self.now()));

        // The window goes on for as long as nobody moves up, whatever else is written.
        let offered = self.room_since().filter(|_| served.is_empty()).map_or(Stamp::THIS_WRITE, Stamp::at);
        let turn = if waiters.is_empty() { Duration::ZERO } else { intent.turn.unwrap_or(record.turn) };
        let next =
            LockRecord { holders: std::mem::take(&mut step.holders), waiters, turn, ..LockRecord::default() };
        step.edits.push((self.record.clone(), next.into_change(offered)));
        step
    }

    fn carry_over(&self, holder: &Holder, intent: &Intent<'_>, step: &mut Step) {
        let action = (intent.action)(holder);
        let next = match action {
            // A share that has not been read cannot be deleted, and its holder must not go without it.
            _ if holder.share.is_some() && self.share_of(holder).is_none() => Some(holder.clone()),
            Action::Remove => None,
            Action::Release => holder.serves_minimum(intent.clock).then(|| holder.clone().into_released()),
            Action::Renew(lease) if !self.is_gone(holder) => Some(holder.renewed_for(lease)),
            _ => self.standing(holder).map(Cow::into_owned),
        };
        if next.is_none() && action == Action::Keep && !holder.released && !self.is_gone(holder) {
            step.expired.push(holder.terms.owner.clone());
        }
        let keeps_share = next.as_ref().is_some_and(|next| next.share.is_some());
        step.edits.extend(self.on_share(holder, if keeps_share { action } else { Action::Remove }));
        step.holders.extend(next);
    }

    /// Makes holders of as many of the callers at `place` as there is room for, and tells if of any.
    fn serve(&self, place: Place, intent: &Intent<'_>, step: &mut Step) -> bool {
        let cell = self.tickets.get(&place).filter(|cell| cell.version().is_some());
        let applicant = intent.applicant.as_ref().filter(|applicant| applicant.place == place);
        let young =
            cell.and_then(Cell::ticket).filter(|ticket| intent.hands_over && ticket.is_young(intent.clock));
        let (terms, serials) = match (applicant, young) {
            (Some(applicant), _) => (applicant.terms, applicant.serials.clone()),
            (None, Some(ticket)) => (&ticket.terms, ticket.serials.clone()),
            (None, None) => return false,
        };
        let is_heir = applicant.is_some_and(|applicant| applicant.as_heir)
            && matches!(&step.holders[..], [holder] if holder.session == place.session && !holder.released);
        let mut room = if is_heir { Room::default() } else { Room::beside(&step.holders) };
        let serials =
            serials.start..serials.start + serials.take_while(|_| room.admit(terms.mode)).count() as u64;
        for serial in serials.clone() {
            let share = (terms.mode != Mode::Exclusive).then(|| place.share(serial));
            step.edits.extend(share.iter().map(|name| renew(&Cell::new(self.child(name)), terms.lease)));
            step.holders.push(Holder { share, ..Holder::new(place.session, serial, terms.clone()) });
        }
        step.edits.extend(cell.filter(|_| !serials.is_empty()).map(delete));
        if applicant.is_some() {
            step.granted = serials.clone();
        }
        !serials.is_empty()
    }

    /// The place that the next record's mark names, if there may be tickets. Others take the tickets
    /// before it as served, so it must not pass any that the client may not have seen.
    fn next_mark(
        &self,
        intent: &Intent<'_>,
        served: Option<&Place>,
        waiting: &[Place],
        stored: Option<&Waiter>,
    ) -> Option<Place> {
        let has_ticket =
            |place: &&Place| match intent.applicant.as_ref().filter(|applicant| applicant.place == **place) {
                Some(applicant) => applicant.has_ticket,
                None => self.tickets.contains_key(place),
            };
        let mut unseen = match served {
            Some(last) if intent.keeps_mark || intent.expects_rival => {
                Some(Place { since: Place::after(last.since), ..*last })
            }
            _ => self.record.lock().mark().filter(|_| intent.keeps_mark),
        };
        // Waiters of version 0.1 would give a mark a whole window, even if no ticket is behind it.
        if let (Some(unseen), Some(stored)) = (&mut unseen, stored) {
            unseen.since = unseen.since.max(Place::after(stored.place().since));
        }
        match (waiting.iter().find(has_ticket).copied(), unseen.filter(|_| intent.keeps_mark)) {
            (Some(first), Some(unseen)) => Some(Place { since: unseen.since.min(first.since), ..first }),
            (first, _) => first.or(unseen),
        }
    }
}

pub(super) fn delete(cell: &Cell<Entry>) -> Edit {
    (cell.clone(), Change::Delete)
}

/// The write that makes a share end `lease` after it.
pub(super) fn renew(share: &Cell<Entry>, lease: Duration) -> Edit {
    (share.clone(), Change::Put(Entry::Share(Share { renewed: Stamp::THIS_WRITE, lease })))
}

#[cfg(test)]
mod tests;
