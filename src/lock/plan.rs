//! What a client writes next for one name. There is no I/O here.

pub(super) mod look;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use super::local::{Effects, Hold, Learnt, Local, Phase, Way};
use super::pace::renew_by;
use super::queue::{Action, Claim, Edit, WINDOW, Wish, delete, is_shortened, renew};
use super::record::{Entry, Holder, Mode, Place, Room, Ticket, Waiter};
use crate::host::Moment;
use crate::store::{Cell, Change, Haste, Key, Stamp, later};

/// After this many lost races for the record a caller takes a ticket, and a holder lets go without
/// handing over. Neither can lose again.
const MAX_RACES: u32 = 2;

/// The next commit, or else the client's own entities that have to be read for it.
#[derive(Default)]
pub(super) struct Plan {
    pub(super) edits: Vec<Edit>,
    pub(super) effects: Effects,
    pub(super) unread: Vec<Key>,
}

/// A hold under which the caller's data is committed, and whether that releases it.
#[derive(Clone, Copy)]
pub(super) struct Commit {
    pub(super) number: u64,
    pub(super) releases: bool,
}

impl Plan {
    pub(super) fn is_empty(&self) -> bool {
        self.edits.is_empty() && self.unread.is_empty()
    }
}

impl Local {
    /// The commit that brings the store closer to what the callers want.
    pub(super) fn plan(&self, commit: Option<Commit>) -> Plan {
        let unread = self.unread_own();
        if !unread.is_empty() || self.queue.record.lock().foreign {
            return Plan { unread, ..Plan::default() };
        }
        let callers = self.first_callers();
        let seats = self.next_seat..self.next_seat + callers.len() as u64;
        let (holds, mut effects) = self.actions(commit);
        effects.seats = seats.end - seats.start;
        let checked = commit
            .and_then(|commit| self.holds.iter().find(|hold| hold.number == commit.number))
            .map(|hold| hold.seat);
        let (must_write_record, mut shares) = self.own_changes(&holds, checked);
        let (record, now) = (self.queue.record.lock(), self.seen_at());
        let is_alone = self.races_lost == 0 && record.holders.iter().all(|holder| holder.session == self.id);
        let releases_shares = shares.iter().any(|(_, change)| matches!(change, Change::Delete));
        let is_joint = must_write_record || (is_alone && releases_shares);

        let heir = self.has_heir(&holds, commit);
        let claims = (is_joint || shares.is_empty()) && (heir || self.may_claim());
        let tickets = self.ticket_edits(seats.clone(), is_joint);
        let claim = self.place().zip(self.requests.front()).map(|(place, first)| Claim {
            place,
            terms: &first.terms,
            seats: if claims { seats.clone() } else { 0..0 },
            has_ticket: self.wants_ticket(is_joint),
            as_heir: heir,
        });
        let wish = Wish {
            session: self.id,
            holds,
            claim,
            hands_over: !is_joint || self.races_lost < MAX_RACES,
            keeps_mark: record.mark().is_some() && !self.is_recent(self.listed, self.list_from),
            expects_rival: self.expects_rival(),
            turn: self.turn(),
            clock: self.clock(),
        };
        let step = self.queue.step(&wish, now);
        let is_granted = !step.granted.is_empty() && (is_joint || !self.awaits_reads());
        // A holder's own record is no race, so the mark can go with its client's ticket.
        let marks = !tickets.is_empty()
            && is_alone
            && self.holds_exclusively()
            && self.wants_ticket(false)
            && record.mark().is_none();

        let mut edits = Vec::new();
        if is_joint || is_granted || marks || (shares.is_empty() && tickets.is_empty() && self.wants_upkeep())
        {
            let stepped: BTreeSet<_> = step.edits.iter().map(|(cell, _)| cell.key()).collect();
            shares.retain(|(share, _)| !stepped.contains(share.key()));
            edits = step.edits;
            if !step.granted.is_empty() {
                effects.bids = callers.iter().copied().zip(step.granted).collect();
                effects.way = if heir { Way::Heir { until: Moment::ZERO } } else { Way::Claim };
                let expired = |holder: &&Holder| {
                    !holder.released
                        && holder.session != self.id
                        && !self.queue.is_gone(holder)
                        && self.queue.standing(holder, now).is_none()
                };
                effects.taken_from =
                    record.holders.iter().filter(expired).map(|holder| holder.terms.owner.clone()).collect();
            }
        }
        edits.extend(shares);
        if effects.bids.is_empty() {
            if tickets.iter().any(|(_, change)| matches!(change, Change::Put(_))) {
                (effects.bids, effects.way) = (callers.into_iter().zip(seats).collect(), Way::Ticket);
            }
            edits.extend(tickets);
        }
        if edits.is_empty() && !self.requests.is_empty() && !self.awaits_reads() {
            edits = self.queue.sweep(self.id, now);
        }
        Plan { edits, effects, unread }
    }

    /// The requests that one write can grant together.
    fn first_callers(&self) -> Vec<u64> {
        let Some(first) = self.requests.front() else { return Vec::new() };
        let mut room = Room::default();
        let alike = self
            .requests
            .iter()
            .take_while(|request| request.terms == first.terms && room.admit(first.terms.mode));
        alike.map(|request| request.number).collect()
    }

    fn unread_own(&self) -> Vec<Key> {
        let own = self.queue.record.lock().holders.iter().filter(|holder| holder.session == self.id);
        let shares = own
            .filter(|holder| self.queue.share_of(holder).is_none())
            .filter_map(|holder| holder.share.as_ref());
        let tickets = self.own_tickets().filter(|(_, cell)| cell.version().is_none());
        shares.map(|name| self.queue.child(name)).chain(tickets.map(|(_, cell)| cell.key().clone())).collect()
    }

    pub(super) fn own_tickets(&self) -> impl Iterator<Item = (&Place, &Cell<Entry>)> {
        self.queue.tickets.iter().filter(|(place, _)| place.session == self.id)
    }

    fn actions(&self, commit: Option<Commit>) -> (BTreeMap<u64, Action>, Effects) {
        let (now, mut effects) = (self.link.host.now(), Effects::default());
        let action = |hold: &Hold| {
            let commit = commit.filter(|commit| commit.number == hold.number);
            let is_due = hold.extended.is_some()
                || (hold.terms.renews && (commit.is_some() || hold.lease.due_at() <= now));
            if matches!(hold.phase, Phase::Leaving { .. }) {
                effects.released.push(hold.seat);
                (hold.seat, Action::Release)
            } else if is_due && hold.is_valid() {
                let length = hold.lease.length();
                effects.renewed.push((hold.seat, length));
                (hold.seat, Action::Renew(length))
            } else {
                (hold.seat, Action::Keep)
            }
        };
        let heir = self.pending_heir().map(|(seat, _)| (seat, Action::Keep));
        (self.holds.iter().map(action).chain(heir).collect(), effects)
    }

    /// Whether `holds` take a write to the record, and their writes to shares. The hold in the
    /// `checked` seat is written even if it stays as it is.
    fn own_changes(&self, holds: &BTreeMap<u64, Action>, checked: Option<u64>) -> (bool, Vec<Edit>) {
        let (mut in_record, mut shares) = (false, Vec::new());
        for holder in self
            .queue
            .record
            .lock()
            .holders
            .iter()
            .filter(|holder| holder.session == self.id && !holder.released)
        {
            let share = self.queue.share_of(holder);
            match (holds.get(&holder.seat), share.map(|cell| (cell, cell.share()))) {
                (Some(Action::Keep), _) if checked != Some(holder.seat) => {}
                (_, None) => in_record = true,
                (_, Some((_, None))) => {}
                (Some(Action::Keep), Some((cell, Some(share)))) => {
                    shares.push((cell.clone(), Change::Put(Entry::Share(share.clone()))))
                }
                (Some(&Action::Renew(lease)), Some((cell, Some(share)))) => {
                    // The lease must not hang on a race, so waiters may learn of its end late.
                    in_record |= is_shortened(share.lease, lease) && self.races_lost == 0;
                    shares.push(renew(cell, lease));
                }
                (None | Some(Action::Release), Some((cell, _))) => shares.push(delete(cell)),
            }
        }
        (in_record, shares)
    }

    fn holds_exclusively(&self) -> bool {
        self.holds.iter().any(|hold| hold.is_valid() && hold.terms.mode == Mode::Exclusive)
    }

    /// Knowledge is recent for as long as it takes to read a little more and act on it.
    fn is_recent(&self, learnt: Learnt, from: u64) -> bool {
        learnt.asked.event > from
            && self.link.host.now() <= learnt.at + self.link.round_trip() + self.link.read_time() * 2
    }

    /// Whether a client that has just had a ticket may be back with the next.
    fn expects_rival(&self) -> bool {
        self.habit.rival_at.is_some_and(|seen| self.link.host.now() <= seen + WINDOW)
    }

    fn expects_tickets(&self) -> bool {
        self.queue.record.lock().mark().is_some() || self.expects_rival()
    }

    /// Whether the client knows enough of who is ahead to take the lock if there is room.
    fn may_claim(&self) -> bool {
        match self.has_ticket() {
            true => self.listed.asked.event > self.list_from && self.read.asked.event > self.read_from,
            false => {
                self.races_lost < MAX_RACES
                    && (!self.expects_tickets() || self.is_recent(self.listed, self.list_from))
            }
        }
    }

    /// The seat of the heir that is in the record, and until when it may start.
    pub(super) fn pending_heir(&self) -> Option<(u64, Moment)> {
        let bid = self.requests.front()?.bid.filter(|bid| self.holder(bid.seat).is_some())?;
        if let Way::Heir { until } = bid.way { Some((bid.seat, until)) } else { None }
    }

    /// Until when the client's holds are likely to end so soon that a ticket would be wasted.
    fn brief_until(&self) -> Option<Moment> {
        let granted = self.holds.iter().filter(|hold| hold.is_valid()).map(|hold| hold.granted).max();
        let until =
            self.pending_heir().map(|(_, until)| until).or(granted.map(|granted| granted + self.brief()));
        until.filter(|until| self.link.host.now() < *until)
    }

    /// Whether to write the next caller in while the present one works: holds are brief, and only local.
    fn has_heir(&self, holds: &BTreeMap<u64, Action>, commit: Option<Commit>) -> bool {
        let staying = |hold: &&Hold| holds.get(&hold.seat) != Some(&Action::Release);
        let (mut staying, Some(next)) = (self.holds.iter().filter(staying), self.requests.front()) else {
            return false;
        };
        let terms =
            [staying.next().filter(|hold| hold.is_valid()).map(|hold| &hold.terms), Some(&next.terms)];
        terms.iter().all(|terms| {
            terms.is_some_and(|terms| {
                terms.mode == Mode::Exclusive && terms.renews && terms.min_hold.is_zero()
            })
        }) && self.habit.last_hold.is_some_and(|(span, had_data)| span < self.brief() && !had_data)
            && (next.waits
                && commit.is_none()
                && self.pending_heir().is_none()
                && self.brief_until().is_some())
            && !(self.expects_tickets() || self.has_ticket())
    }

    /// Whether the first request needs a ticket, if the next commit does not grant it.
    fn wants_ticket(&self, is_writing_anyway: bool) -> bool {
        let (Some(place), now) = (self.place(), self.seen_at()) else { return false };
        if self.has_ticket() {
            return true;
        } else if self.queue.record.time().is_none() || self.queue.clash(place, now).is_some() {
            return false;
        } else if self.queue.has_room_for(place, now) {
            // Even a single try takes one then: it is not waiting for the lock, but for a write.
            return self.races_lost >= MAX_RACES || !self.ahead().is_empty() || !self.holds.is_empty();
        }
        let is_leaving = is_writing_anyway && !self.holds.iter().all(Hold::is_valid);
        self.requests[0].waits
            && self.pending_heir().is_none()
            && (is_leaving || self.brief_until().is_none())
    }

    fn ticket_edits(&self, seats: Range<u64>, is_writing_anyway: bool) -> Vec<Edit> {
        let wanted = self.place().filter(|_| self.wants_ticket(is_writing_anyway));
        let unwanted = self.own_tickets().filter(|(place, _)| Some(**place) != wanted);
        let mut edits: Vec<_> = unwanted.map(|(_, cell)| delete(cell)).collect();
        let Some((place, first)) = wanted.zip(self.requests.front()) else { return edits };
        let cell =
            self.queue.tickets.get(&place).cloned().unwrap_or_else(|| Cell::new(self.queue.child(place)));
        let is_current = |ticket: &Ticket| first.bid.is_some_and(|bid| ticket.seats.contains(&bid.seat));
        if !cell.ticket().is_some_and(|ticket| is_current(ticket) && !self.needs_renewal(place, ticket)) {
            let terms = (*first.terms).clone();
            let ticket =
                Ticket { seats, round_trip: self.link.round_trip(), renewed: Stamp::THIS_WRITE, terms };
            edits.push((cell, Change::Put(Entry::Ticket(ticket))));
        }
        edits
    }

    fn needs_renewal(&self, place: Place, ticket: &Ticket) -> bool {
        let (now, clock) = (self.seen_at(), self.clock());
        // The first waiter takes the lock itself, unless others keep winning the record.
        let is_passed_over = !self.ahead().is_empty() || self.races_lost > 0;
        let offered = self.queue.offered_since(now).filter(|_| is_passed_over);
        let is_next = offered.is_some() && self.queue.has_room_for(place, now);
        renew_by(ticket, offered, now) <= now
            || (is_next && !ticket.is_young(later(clock, WINDOW / 2)))
            || (!self.is_blocked_locally() && self.forecast(place).outlasts(ticket, clock))
    }

    /// What this client's last turn took. It may only double, so that one long hold sends nobody to sleep.
    fn turn(&self) -> Option<Duration> {
        let (held, _) = self.habit.last_hold?;
        let record = self.queue.record.lock();
        let held = if record.turn.is_zero() { held } else { held.min(record.turn.saturating_mul(2)) };
        // Whoever leaves a shared lock reads twice before it admits the next.
        let reads = if record.holders.iter().any(|holder| holder.share.is_some()) { 2 } else { 0 };
        Some(held + self.link.read_time() * reads + self.link.round_trip())
    }

    fn wants_mark(&self) -> bool {
        let has_waited = |place: Place| later(place.since, WINDOW / 2) <= self.seen_at();
        let is_its_turn = self.ahead().is_empty() || self.place().is_some_and(has_waited);
        self.queue.record.lock().mark().is_none() && self.has_ticket() && self.may_claim() && is_its_turn
    }

    /// Whether the record has holders whose shares are gone, an outdated mark, or nobody at all.
    fn is_untidy(&self) -> bool {
        let (record, now) = (self.queue.record.lock(), self.seen_at());
        let is_vacant = self.queue.record.version().is_some() && self.queue.holders(now).next().is_none();
        let is_its_concern = |holder: &Holder| {
            self.queue.is_gone(holder) && (holder.session == self.id || self.races_lost == 0)
        };
        // Readers behind a writer that has given up learn it from the mark.
        let is_held_up = |(mark, first): (&Waiter, &Place)| {
            mark.mode != first.mode && self.queue.room(now).has_space(first.mode)
        };
        record.holders.iter().any(is_its_concern)
            || record.mark().zip(self.queue.tickets.keys().next()).is_some_and(is_held_up)
            || (is_vacant && self.requests.is_empty() && self.queue.line(now).is_empty())
    }

    /// Whether tidying has to go by a listing: there may be more to clear away, and someone to admit.
    fn tidies_by_listing(&self) -> bool {
        let is_vacant =
            self.queue.record.version().is_some() && self.queue.holders(self.seen_at()).next().is_none();
        let has_shares = self.queue.record.lock().holders.iter().any(|holder| holder.share.is_some());
        self.tidy_from.is_some() && (is_vacant || has_shares)
    }

    fn is_ready_to_tidy(&self) -> bool {
        self.tidy_from.is_some_and(|from| {
            let is_listed = self.is_recent(self.listed, from) && !self.awaits_reads();
            self.is_recent(self.read, from) && (is_listed || !self.tidies_by_listing())
        })
    }

    /// Whether to enter a race for the record that no caller waits for.
    fn wants_upkeep(&self) -> bool {
        let marks = self.wants_mark() && self.is_recent(self.read, self.read_from);
        self.race_at <= self.link.host.now() && (marks || (self.is_ready_to_tidy() && self.is_untidy()))
    }

    /// Draws the conclusions that need no request.
    pub(super) fn conclude(&mut self) {
        self.settle();
        // A waiter does not leave an empty record behind.
        let has_shares = self.queue.record.lock().holders.iter().any(|holder| holder.share.is_some());
        if (self.is_ready_to_tidy() && !self.is_untidy()) || (self.has_ticket() && !has_shares) {
            self.tidy_from = None;
        }
        let Some((place, seen)) = self.place().zip(self.requests.front().and_then(|first| first.seen)) else {
            return self.judge(false);
        };
        let now = self.seen_at();
        let is_known = (self.listed.asked.event > seen || !self.judges_by_listing(place))
            && !self.awaits_reads()
            && self.queue.sweep(self.id, now).is_empty();
        let is_busy = is_known && !self.queue.has_room_for(place, now);
        // Whoever released a share clears it from the record, unless it dies first.
        let patience = if self.requests[0].waits { WINDOW / 2 } else { Duration::ZERO };
        let is_left = |cell: &Cell<Entry>| {
            cell.version().is_none() && (patience.is_zero() || later(cell.seen_at(), patience) <= now)
        };
        if is_busy && self.tidy_from.is_none() && self.is_untidy() && self.queue.shares.values().any(is_left)
        {
            self.tidy();
        }
        self.judge(is_busy);
    }

    /// Whether the record alone cannot tell that the lock is busy for `place`.
    fn judges_by_listing(&self, place: Place) -> bool {
        self.has_others_shares()
            || (self.expects_tickets() && self.queue.room(self.seen_at()).has_space(place.mode))
    }

    fn has_others_shares(&self) -> bool {
        self.queue
            .record
            .lock()
            .holders
            .iter()
            .any(|holder| holder.share.is_some() && holder.session != self.id)
    }

    /// The next moment at which there may be something to do, polls aside.
    pub(super) fn timers(&self) -> impl Iterator<Item = Moment> {
        let held = self.holds.iter().filter(|hold| hold.phase == Phase::Held);
        let leases = held
            .flat_map(|hold| [hold.terms.renews.then(|| hold.lease.renew_at()), hold.lease.deadline().ok()]);
        let races = (self.tidy_from.is_some() || self.wants_mark()).then_some(self.race_at);
        let near = self
            .until_near()
            .filter(|_| self.listed_early)
            .map(|time| self.link.host.after(time + Duration::from_millis(1)));
        leases.chain([near, self.brief_until().filter(|_| !self.requests.is_empty()), races]).flatten()
    }

    /// Whether a renewal cannot wait for an outage's pause to end.
    pub(super) fn must_renew(&self) -> bool {
        self.holds
            .iter()
            .any(|hold| hold.is_valid() && hold.terms.renews && hold.lease.renew_at() <= self.link.host.now())
    }

    /// How soon the callers need the next answer.
    pub(super) fn haste(&self) -> Haste {
        let lease_end = self
            .holds
            .iter()
            .filter(|hold| hold.phase == Phase::Held)
            .filter_map(|hold| hold.lease.deadline().ok())
            .min();
        let is_awaited = self.holds.iter().any(|hold| !hold.is_valid() || !hold.replies.is_empty())
            || self.requests.front().is_some_and(|first| first.number >= self.judged);
        // A grant or a release that takes a whole lease is of no use.
        let leases = self
            .holds
            .iter()
            .map(|hold| hold.lease.length())
            .chain(self.requests.front().map(|first| first.terms.lease));
        let deadlines = leases
            .map(|lease| self.link.host.after(lease))
            .chain(self.requests.iter().filter_map(|request| request.deadline));
        match lease_end {
            Some(end) if self.must_renew() && !is_awaited => Haste::Renewal(end),
            _ => deadlines.chain(lease_end).min().map_or(Haste::None, Haste::Until),
        }
    }
}
