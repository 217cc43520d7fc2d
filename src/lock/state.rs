//! The locking protocol, as pure functions of the record and the store's time.
//!
//! A record lists holders and waiters. Each client's engine for one name is a *line*: it can have
//! several *seats* among the holders and one place among the waiters. A line says what it wants
//! in a [`Stance`], and [`State::step`] returns the record that follows. Every write is
//! conditional on the record that it was computed from, so the steps form one sequence.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::host::Uid;
use crate::store::{Stamp, later, millis, since};

/// With the limits on text, these keep the record well below Datastore's 1 MB.
pub(super) const MAX_HOLDERS: usize = 500;
pub(super) const MAX_WAITERS: usize = 256;
/// An offer this old suggests a dead head, and the other waiters say that they are alive.
pub(super) const ROLL_CALL: Duration = Duration::from_millis(700);
/// At this age the offer lapses, and everyone who has stayed silent is dropped at once.
pub(super) const OFFER_WINDOW: Duration = Duration::from_secs(2);
const MAX_QUIET: Duration = Duration::from_secs(2);

/// How a lock is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Mode {
    /// Alone: a mutex, the write side of a read-write lock, or leadership.
    Exclusive,
    /// With other readers.
    Shared,
    /// As one permit of a semaphore that has this many.
    Permit(u32),
}

impl Mode {
    /// Whether one more holder of this mode fits beside `count` holders of mode `held`.
    pub(super) fn fits_beside(self, held: Option<Self>, count: usize) -> bool {
        let room = match self {
            Self::Exclusive => 1,
            Self::Shared => MAX_HOLDERS,
            Self::Permit(permits) => permits as usize,
        };
        held.is_none_or(|held| held == self && count < room)
    }

    /// Whether the two disagree on what the name is, so that neither can wait for the other.
    pub(super) fn clashes_with(self, other: Self) -> bool {
        self != other && (matches!(self, Self::Permit(_)) || matches!(other, Self::Permit(_)))
    }
}

/// What a caller asks for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Terms {
    pub(super) mode: Mode,
    pub(super) owner: Arc<str>,
    pub(super) description: Arc<str>,
    #[serde(rename = "lease_ms", with = "millis")]
    pub(super) lease: Duration,
    pub(super) renews: bool,
    #[serde(rename = "min_hold_ms", with = "millis")]
    pub(super) min_hold: Duration,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct State {
    pub(super) holders: Vec<Holder>,
    /// In order of `since`.
    pub(super) waiters: Vec<Waiter>,
    /// Present exactly when the first waiter could take the lock.
    pub(super) offer: Option<Offer>,
    /// Another program wrote the record. It is held for ever, and we never write it.
    #[serde(skip)]
    pub(super) foreign: bool,
    /// If it is no lock but one waiter's request to be enrolled in one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) note: Option<Note>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Holder {
    pub(super) line: Uid,
    /// New for each attempt, so that an insert that lands late is never taken for a live grant.
    pub(super) seat: u64,
    /// `None` stands for the version that this write gets.
    pub(super) fence: Option<u64>,
    pub(super) acquired: Stamp,
    pub(super) renewed: Stamp,
    /// It has let go, and stays only to serve out its minimum hold.
    pub(super) released: bool,
    #[serde(flatten)]
    pub(super) terms: Terms,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Waiter {
    pub(super) line: Uid,
    pub(super) mode: Mode,
    pub(super) owner: Arc<str>,
    pub(super) since: Stamp,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Offer {
    pub(super) to: Uid,
    pub(super) at: Stamp,
    /// The waiters that have written since.
    pub(super) present: Vec<Uid>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Note {
    pub(super) at: Stamp,
}

/// Everything that one line wants. Whatever else of that line's is in the record is removed,
/// which is how cancelled and unacknowledged grants are undone.
pub(super) struct Stance<'a> {
    pub(super) line: Uid,
    pub(super) seats: Vec<(u64, Action)>,
    /// The local queue's front, in order.
    pub(super) claims: Vec<Claim<'a>>,
    /// Since when the line has waited, in case the record does not say.
    pub(super) ticket: Option<Timestamp>,
    /// Keep a place behind other waiters although no caller is waiting yet.
    pub(super) standing: Option<&'a Terms>,
    /// Leave claims that can wait in the queue for now, although it may be their turn.
    pub(super) gives_way: bool,
    /// Other lines to put in the queue, each by its own time.
    pub(super) enrols: Vec<&'a Waiter>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Keep,
    Renew { lease: Duration, fence: u64 },
    Release,
}

pub(super) struct Claim<'a> {
    pub(super) seat: u64,
    pub(super) terms: &'a Terms,
    /// Whether it joins the queue if it is not granted.
    pub(super) waits: bool,
}

pub(super) struct Step {
    pub(super) next: State,
    /// How many claims, from the front, are holders in `next`.
    pub(super) granted: usize,
    pub(super) need: Need,
}

/// Why a step has to be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Need {
    Nothing,
    /// Only the line's place changes. That can wait.
    Queue,
    Seats,
}

impl Holder {
    pub(super) fn expires(&self, now: Timestamp) -> Timestamp {
        later(self.renewed.or(now), self.terms.lease).max(later(self.acquired.or(now), self.terms.min_hold))
    }

    fn is_at(&self, line: Uid, seat: u64) -> bool {
        self.line == line && self.seat == seat && !self.released
    }
}

impl State {
    pub(super) fn is_empty(&self) -> bool {
        self.holders.is_empty() && self.waiters.is_empty()
    }

    pub(super) fn holder(&self, line: Uid, seat: u64) -> Option<&Holder> {
        self.holders.iter().find(|holder| holder.is_at(line, seat))
    }

    pub(super) fn waiter(&self, line: Uid) -> Option<&Waiter> {
        self.waiters.iter().find(|waiter| waiter.line == line)
    }

    /// Whom this note asks to enrol. The line of an old one has joined by itself, or is dead; were
    /// those enrolled a page at a time, each page would cost everyone an offer.
    pub(super) fn applicant(&self, now: Timestamp) -> Option<&Waiter> {
        self.waiters
            .first()
            .filter(|_| self.note.is_some_and(|note| since(note.at.or(now), now) < OFFER_WINDOW))
    }

    /// The line of each holder and waiter.
    pub(super) fn lines(&self) -> impl Iterator<Item = Uid> {
        self.holders.iter().map(|holder| holder.line).chain(self.waiters.iter().map(|waiter| waiter.line))
    }

    /// The mode in use that `mode` cannot be combined with, if any.
    pub(super) fn clash(&self, mode: Mode) -> Option<Mode> {
        let held = self.holders.iter().filter(|_| !self.foreign).map(|holder| holder.terms.mode);
        held.chain(self.waiters.iter().map(|waiter| waiter.mode)).find(|other| mode.clashes_with(*other))
    }

    /// How many other lines are ahead of one that has waited since `ticket`.
    pub(super) fn position(&self, line: Uid, ticket: Option<Timestamp>, now: Timestamp) -> usize {
        let stored = self.waiters.iter().position(|waiter| waiter.line == line);
        let later_one = || {
            self.waiters.iter().position(|waiter| ticket.is_some_and(|ticket| waiter.since.or(now) > ticket))
        };
        stored.or_else(later_one).unwrap_or(self.waiters.len())
    }

    /// Whether a holder is late with its renewal. Waiters then hold their writes back for a
    /// while, so that however many come and go, they cannot starve it.
    pub(super) fn wants_quiet(&self, now: Timestamp) -> bool {
        self.holders.iter().filter(|holder| holder.terms.renews).any(|holder| {
            let (age, lease) = (since(holder.renewed.or(now), now), holder.terms.lease);
            (lease / 2..lease / 2 + (lease / 4).min(MAX_QUIET)).contains(&age)
        })
    }

    /// The record as it stands at `now`: without expired holders and silent waiters. Every reader
    /// comes to the same result, so the passing of time needs no write.
    pub(super) fn at(&self, now: Timestamp) -> Self {
        let mut state = self.clone();
        if self.foreign {
            return state;
        }
        let freed = self.holders.iter().map(|holder| holder.expires(now)).filter(|end| *end <= now).max();
        state.holders.retain(|holder| holder.expires(now) > now);
        state.make_offer(Stamp::at(freed.unwrap_or(now)));
        while let Some(offer) = state.offer.take_if(|offer| later(offer.at.or(now), OFFER_WINDOW) <= now) {
            state.waiters.retain(|waiter| offer.present.contains(&waiter.line));
            // The new head may have had to wait for an expiry that the old one did not.
            let lapsed = later(offer.at.or(now), OFFER_WINDOW);
            state.make_offer(Stamp::at(freed.map_or(lapsed, |freed| freed.max(lapsed))));
        }
        state
    }

    /// A writer with an old view of the time keeps holders that have expired. If nobody else is
    /// left in the way, the offer counts from that write: dated from their expiry, it could have
    /// lapsed before any waiter saw it.
    pub(super) fn date_offer(&mut self, written: Timestamp) {
        let is_live = |holder: &Holder| holder.expires(written) > written;
        if self.offer.is_none() && !self.holders.iter().all(is_live) {
            let mut live = self.clone();
            live.holders.retain(is_live);
            live.make_offer(Stamp::at(written));
            self.offer = live.offer;
        }
    }

    /// The record that follows from a line's stance.
    pub(super) fn step(&self, stance: &Stance<'_>, now: Timestamp) -> Step {
        let current = self.at(now);
        if self.foreign {
            return Step { next: current, granted: 0, need: Need::Nothing };
        }
        let mut next = current.clone();
        next.holders.retain(|holder| {
            holder.line != stance.line
                || holder.released
                || stance.seats.iter().any(|(seat, _)| *seat == holder.seat)
        });
        for (seat, action) in &stance.seats {
            next.act(stance.line, *seat, *action, now);
        }
        stance.enrols.iter().for_each(|waiter| next.enrol(waiter, now));
        let granted = next.admit_and_queue(stance, now);
        next.make_offer(Stamp::THIS_WRITE);
        next.answer_roll_call(&current, stance.line, now);

        let need = if !self.seats(stance.line).eq(next.seats(stance.line)) {
            Need::Seats
        } else if [self, &current].iter().any(|old| old.place(stance.line) != next.place(stance.line)) {
            Need::Queue
        } else {
            Need::Nothing
        };
        Step { next, granted, need }
    }

    /// The record after `action` on one seat, by whoever has its handle.
    pub(super) fn after(&self, line: Uid, seat: u64, action: Action, now: Timestamp) -> Self {
        let mut next = self.at(now);
        next.act(line, seat, action, now);
        next.make_offer(Stamp::THIS_WRITE);
        next
    }

    /// The record without `victims`, if any of them is still in it.
    pub(super) fn evicting(&self, victims: &[Holder], now: Timestamp) -> Option<Self> {
        let is_victim = |holder: &Holder| {
            victims.iter().any(|victim| (victim.line, victim.seat) == (holder.line, holder.seat))
        };
        self.holders.iter().any(is_victim).then(|| {
            let mut next = self.at(now);
            next.holders.retain(|holder| !is_victim(holder));
            next.make_offer(Stamp::THIS_WRITE);
            next
        })
    }

    fn act(&mut self, line: Uid, seat: u64, action: Action, now: Timestamp) {
        let Some(holder) = self.holders.iter_mut().find(|holder| holder.is_at(line, seat)) else { return };
        match action {
            Action::Keep => {}
            Action::Renew { lease, fence } => {
                (holder.renewed, holder.terms.lease) = (Stamp::THIS_WRITE, lease);
                // The seat has passed from one of the line's callers to the next.
                if holder.fence < Some(fence) {
                    (holder.fence, holder.acquired) = (Some(fence), Stamp::THIS_WRITE);
                }
            }
            Action::Release => {
                // `now` may be old. Were the seat to end before this write, the offer that follows
                // it could have lapsed before any waiter saw it.
                (holder.released, holder.renewed) = (true, Stamp::THIS_WRITE);
                (holder.terms.lease, holder.terms.renews) = (Duration::ZERO, false);
                let rests = |holder: &Holder| !holder.terms.min_hold.is_zero() && holder.expires(now) > now;
                self.holders.retain(|holder| !holder.released || rests(holder));
            }
        }
    }

    fn enrol(&mut self, waiter: &Waiter, now: Timestamp) {
        if self.waiter(waiter.line).is_none() && self.clash(waiter.mode).is_none() {
            self.waiters.insert(self.position(waiter.line, Some(waiter.since.or(now)), now), waiter.clone());
            self.waiters.truncate(MAX_WAITERS);
        }
    }

    /// Grants the claims whose turn it is, and leaves the line a place if it still needs one.
    fn admit_and_queue(&mut self, stance: &Stance<'_>, now: Timestamp) -> usize {
        let line = stance.line;
        let mut position = self.position(line, stance.ticket, now);
        let mut since = self.waiter(line).map(|waiter| waiter.since).or(stance.ticket.map(Stamp::at));
        self.waiters.retain(|waiter| waiter.line != line);

        let mut granted = 0;
        for Claim { seat, terms, .. } in
            stance.claims.iter().take_while(|claim| !(claim.waits && stance.gives_way))
        {
            // A line's readers share one turn. For anything else it goes to the back again.
            let ahead =
                if granted == 0 || terms.mode == Mode::Shared { position } else { self.waiters.len() };
            if !self.admits(terms.mode, ahead) || self.clash(terms.mode).is_some() {
                break;
            }
            let (acquired, renewed, terms) = (Stamp::THIS_WRITE, Stamp::THIS_WRITE, (*terms).clone());
            self.holders.push(Holder {
                line,
                seat: *seat,
                fence: None,
                acquired,
                renewed,
                released: false,
                terms,
            });
            granted += 1;
        }
        if granted > 0 {
            (position, since) = (self.waiters.len(), None);
        }

        let waiting = stance.claims[granted..].iter().find(|claim| claim.waits).map(|claim| claim.terms);
        let standing = stance.standing.filter(|_| !self.waiters.is_empty());
        if let Some(Terms { mode, owner, .. }) =
            waiting.or(standing).filter(|terms| self.clash(terms.mode).is_none())
        {
            let since = since.unwrap_or(Stamp::THIS_WRITE);
            self.waiters.insert(position, Waiter { line, mode: *mode, owner: owner.clone(), since });
            // Whoever falls off the end remembers its ticket, and comes back in when there is room.
            self.waiters.truncate(MAX_WAITERS);
        }
        granted
    }

    /// Whether `mode` fits beside the holders even if the first `ahead` waiters take their turns.
    fn admits(&self, mode: Mode, ahead: usize) -> bool {
        let (mut held, mut count) =
            (self.holders.first().map(|holder| holder.terms.mode), self.holders.len());
        self.waiters[..ahead].iter().map(|waiter| waiter.mode).chain([mode]).all(|next| {
            let fits = next.fits_beside(held, count);
            (held, count) = (Some(next), count + 1);
            fits
        })
    }

    /// An offer stands as long as it is to the same waiter, whatever else is written.
    fn make_offer(&mut self, at: Stamp) {
        let head = self.waiters.first().filter(|head| self.admits(head.mode, 0)).map(|head| head.line);
        if self.offer.as_ref().map(|offer| offer.to) != head {
            self.offer = head.map(|to| Offer { to, at, present: Vec::new() });
        }
    }

    /// Joining counts as an answer. Those already in the queue wait for the roll call.
    fn answer_roll_call(&mut self, before: &Self, line: Uid, now: Timestamp) {
        let waits = self.waiter(line).is_some();
        let Some(offer) = &mut self.offer else { return };
        let called = before.waiter(line).is_none() || since(offer.at.or(now), now) >= ROLL_CALL;
        if !waits {
            offer.present.retain(|present| *present != line);
        } else if called && !offer.present.contains(&line) {
            offer.present.push(line);
        }
    }

    fn seats(&self, line: Uid) -> impl Iterator<Item = &Holder> {
        self.holders.iter().filter(move |holder| holder.line == line && !holder.released)
    }

    fn place(&self, line: Uid) -> Option<(&Waiter, bool)> {
        let present = self.offer.as_ref().is_some_and(|offer| offer.present.contains(&line));
        self.waiter(line).map(|waiter| (waiter, present))
    }
}

#[cfg(test)]
mod tests;
