//! What a client writes next for one name, and what it has to know first.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::mem::take;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::callers::{Hold, PendingGrant};
use super::pace::renew_by;
use super::queue::{Action, Applicant, Edit, Intent, WINDOW, WRITER_PAUSE, delete};
use super::record::{Entry, Holder, Place, Room, Terms, Ticket};
use super::state::{LastRead, SessionState};
use crate::Mode;
use crate::host::Moment;
use crate::store::{Cell, Change, Key, Stamp, later};

/// After this many lost races for the record a caller takes a ticket, and a holder lets go without
/// handing over. Neither can lose again.
pub(super) const MAX_RACES: u32 = 2;
/// This many clients may race to do one job for all. They hardly delay each other, and one is likely to be alive.
pub(super) const FEW: usize = 3;

/// The next commit, or else the client's own entities that have to be read for it.
#[derive(Default)]
pub(super) struct Plan {
    pub(super) edits: Vec<Edit>,
    pub(super) effects: Effects,
    pub(super) unread: Vec<Key>,
}

/// What a commit means for the callers, if it lands.
#[derive(Default)]
pub(super) struct Effects {
    /// By serial. Any other holder of the session is removed, which undoes cancelled and unacknowledged grants.
    pub(super) actions: BTreeMap<u64, Action>,
    pub(super) pending: Option<PendingGrant>,
    pub(super) grants: bool,
    /// The owners whose expired leases the grants replace.
    pub(super) expired: Vec<Arc<str>>,
    pub(super) writes_record: bool,
    /// Whether it inserts the client's ticket, and whether it deletes anything.
    pub(super) joins: bool,
    pub(super) deletes: bool,
}

impl Plan {
    pub(super) fn is_empty(&self) -> bool {
        self.edits.is_empty() && self.unread.is_empty()
    }
}

impl SessionState {
    /// The commit that brings the store closer to what the callers want. It writes the record only if it
    /// must, since that is a race. Otherwise it writes the client's shares and ticket, or if those are
    /// as they should be, deletes the tickets of dead waiters.
    pub(super) fn plan(&self) -> Plan {
        let (record, unread) = (self.queue.record.lock(), self.unread_own());
        if !unread.is_empty() || record.foreign {
            return Plan { unread, ..Plan::default() };
        }
        let actions = self.actions();
        // A holder whose share is gone has been released, and may have a minimum hold to serve out.
        let is_own =
            |holder: &Holder| holder.session == self.id && !holder.released && !self.queue.is_gone(holder);
        let action = |holder: &Holder| match is_own(holder) {
            true => actions.get(&holder.serial).copied().unwrap_or(Action::Remove),
            false => Action::Keep,
        };
        // With no other holder there is no race, so the record can go with the last share.
        let is_alone = self.race.lost == 0 && record.is_held_only_by(self.id);
        let shares =
            self.queue.on_shares(&action, self.race.lost == 0).filter(|edits| !(is_alone && deletes(edits)));
        let (needs_record, no_share_edits) = (shares.is_none(), shares.as_ref().is_none_or(Vec::is_empty));

        let (serials, as_heir) = (self.next_serials(), self.wants_heir(&actions));
        let (wanted, first) =
            (self.place().filter(|_| self.wants_ticket(needs_record)), self.callers.requests.front());
        let tickets = self.ticket_edits(wanted, serials.clone());
        // A waiter that keeps losing its races must not be taken for dead, so its renewal goes first.
        let renews_first = self.race.lost > 0 && self.must_show_life();
        let claims = no_share_edits && (as_heir || self.may_claim()) && !renews_first;
        let applicant = self.place().zip(first).map(|(place, first)| Applicant {
            place,
            terms: &first.options.terms,
            serials: if claims { serials.clone() } else { 0..0 },
            has_ticket: wanted.is_some(),
            as_heir,
        });
        // Tickets change too, so whoever needs the write for itself soon stops depending on them.
        let skips_hand_over = if needs_record {
            self.race.lost >= MAX_RACES
        } else {
            self.race.lost_to_a_child && self.ticket().is_some() && self.is_first()
        };
        let intent = Intent {
            session: self.id,
            action: &action,
            applicant,
            hands_over: !skips_hand_over,
            keeps_mark: record.mark().is_some() && !self.is_recent(&self.freshness.tickets),
            expects_rival: self.expects_rival(),
            turn: self.turn(),
            clock: self.clock(),
        };
        // Most plans are empty, and need no step.
        let mut step = LazyCell::new(|| self.queue.step(&intent));
        // A holder's own record is no race, so the mark can go with its client's ticket.
        let sets_mark = wanted.is_some() && is_alone && record.mark().is_none() && self.holds_exclusively();
        let writes_record = needs_record
            || (claims
                && !step.granted.is_empty()
                && !self.is_carried_along()
                && !self.is_far_back()
                && self.needed_reads().is_empty())
            || if tickets.is_empty() { no_share_edits && self.wants_upkeep() } else { sets_mark };
        let grants = writes_record && !step.granted.is_empty();
        let writes_ticket = !grants && tickets.iter().any(|(_, change)| matches!(change, Change::Put(_)));

        let mut edits = if writes_record { take(&mut step.edits) } else { shares.unwrap_or_default() };
        edits.extend(tickets.into_iter().filter(|_| !grants));
        if edits.is_empty() && first.is_some() && self.needed_reads().is_empty() {
            edits = self.sweep();
        }
        let pending = first.filter(|_| grants || writes_ticket).map(|first| PendingGrant {
            serials: if grants { step.granted.clone() } else { serials },
            terms: first.options.terms.clone(),
            not_before: Moment::ZERO,
            heir_until: (grants && as_heir).then_some(Moment::ZERO),
        });
        let (expired, joins) = (
            if grants { take(&mut step.expired) } else { Vec::new() },
            writes_ticket && self.ticket().is_none(),
        );
        let effects =
            Effects { actions, pending, grants, expired, writes_record, joins, deletes: deletes(&edits) };
        Plan { edits, effects, unread }
    }

    /// New serials for the requests that one write can grant together.
    fn next_serials(&self) -> Range<u64> {
        let (mut room, requests) = (Room::default(), &self.callers.requests);
        let alike = requests.iter().take_while(|next| {
            next.options.terms == requests[0].options.terms && room.admit(next.options.terms.mode)
        });
        self.callers.last_serial + 1..self.callers.last_serial + 1 + alike.count() as u64
    }

    fn own_tickets(&self) -> impl Iterator<Item = (&Place, &Cell<Entry>)> {
        self.queue.tickets.iter().filter(|(place, _)| place.session == self.id)
    }

    fn unread_own(&self) -> Vec<Key> {
        let holders =
            self.queue.record.lock().held_by(self.id).filter(|holder| self.queue.share_of(holder).is_none());
        let shares = holders.filter_map(|holder| Some(self.queue.child(holder.share.as_ref()?)));
        let tickets = self.own_tickets().filter(|(_, cell)| cell.version().is_none());
        shares.chain(tickets.map(|(_, cell)| cell.key().clone())).collect()
    }

    fn actions(&self) -> BTreeMap<u64, Action> {
        let is_committing = self.callers.committing().is_some();
        let action = |hold: &Hold| match hold.can_write_share() && (hold.is_writing_share || is_committing) {
            true => Action::Keep,
            false => hold.action(self.now()),
        };
        let heir = self.heir().map(|(serial, _)| (serial, Action::Keep));
        self.callers.holds.iter().map(|hold| (hold.serial, action(hold))).chain(heir).collect()
    }

    /// Whether the record has a grant that came too late for its caller, and that the next write removes.
    pub(super) fn has_unused_grant(&self) -> bool {
        let actions = self.actions();
        let mut own = self.queue.record.lock().held_by(self.id);
        own.any(|holder| !actions.contains_key(&holder.serial) && !self.queue.is_gone(holder))
    }

    fn holds_exclusively(&self) -> bool {
        self.callers.valid_holds().any(|hold| hold.terms.mode == Mode::Exclusive)
    }

    /// Knowledge is recent for as long as it takes to read a little more and act on it.
    pub(super) fn is_recent(&self, source: &LastRead) -> bool {
        source.asked.event > source.outdated
            && self.now() <= source.answered + self.link.round_trip() + self.link.read_time() * 2
    }

    /// Whether a client that has just had a ticket may be back with the next.
    pub(super) fn expects_rival(&self) -> bool {
        self.activity.rival_at.is_some_and(|seen| self.now() <= seen + WINDOW)
    }

    pub(super) fn expects_tickets(&self) -> bool {
        self.queue.record.lock().mark().is_some() || self.expects_rival()
    }

    /// Whether the client knows enough of who is ahead to take the lock if there is room.
    pub(super) fn may_claim(&self) -> bool {
        match self.ticket() {
            Some(_) => !self.freshness.tickets.is_outdated() && !self.freshness.record.is_outdated(),
            None => {
                self.race.lost < MAX_RACES
                    && (!self.expects_tickets() || self.is_recent(&self.freshness.tickets))
            }
        }
    }

    /// Whether the client waits behind others in a queue that is moving. Then they admit it, and clear away
    /// those who have left. If it tried that too, it would only get in their way.
    fn is_carried_along(&self) -> bool {
        self.ticket().is_some()
            && self.callers.requests[0].options.waits
            && self.queue.now() < later(self.queue.record.lock().written, WINDOW / 2)
            && !self.is_first()
    }

    /// Whether enough live waiters are ahead to get a stalled queue going. A commit that does that holds up
    /// the renewal of every ticket in it, so a crowd of them would make live waiters look dead.
    fn is_far_back(&self) -> bool {
        self.ticket().is_some_and(|own| {
            let silent = self.queue.silent().filter(|(place, _)| **place < own).count();
            self.queue.tickets.range(..own).count() - silent >= FEW
        })
    }

    /// The deletes of dead waiters' tickets, unless that is left to others.
    pub(super) fn sweep(&self) -> Vec<Edit> {
        // Without room, readers do not show that they are alive, so those ahead may be dead too.
        let is_left_to_others = self.is_far_back() && self.queue.room_since().is_some();
        if is_left_to_others { Vec::new() } else { self.queue.sweep(self.id) }
    }

    /// Until when the client's holds are likely to end so soon that a ticket would be wasted.
    pub(super) fn brief_until(&self) -> Option<Moment> {
        let last = self.callers.valid_holds().map(|hold| hold.granted + self.brief()).max();
        self.heir().map(|(_, until)| until).or(last).filter(|until| self.now() < *until)
    }

    /// The serial of the heir that is in the record, and until when it may start.
    fn heir(&self) -> Option<(u64, Moment)> {
        self.granted().and_then(|(pending, holder)| Some((holder.serial, pending.heir_until?)))
    }

    /// Whether to write the next caller in while the present one works: holds are brief, and only local.
    fn wants_heir(&self, actions: &BTreeMap<u64, Action>) -> bool {
        let is_plain =
            |terms: &Terms| terms.mode == Mode::Exclusive && terms.renews && terms.min_hold.is_zero();
        let mut staying = self.callers.holds.iter().filter(|hold| actions[&hold.serial] != Action::Release);
        staying.next().is_some_and(|hold| hold.is_valid() && hold.commit.is_none() && is_plain(&hold.terms))
            && self
                .callers
                .requests
                .front()
                .is_some_and(|next| next.options.waits && is_plain(&next.options.terms))
            && self.activity.last_hold.is_some_and(|(span, had_data)| span < self.brief() && !had_data)
            && self.brief_until().is_some()
            && !(self.granted().is_some() || self.expects_tickets() || self.ticket().is_some())
    }

    /// Whether the first request needs a ticket, if the next commit does not grant it.
    fn wants_ticket(&self, needs_record: bool) -> bool {
        let (Some(place), holds) = (self.place(), &self.callers.holds) else { return false };
        if self.ticket().is_some() || self.queue.record.time().is_none() || self.queue.clash(place).is_some()
        {
            return self.ticket().is_some();
        } else if self.has_room() {
            // Even a single try takes one then: it is not waiting for the lock, but for a write.
            return self.race.lost >= MAX_RACES || !self.is_first() || !holds.is_empty();
        }
        let is_leaving = needs_record && !holds.iter().all(Hold::is_valid);
        self.callers.requests[0].options.waits
            && self.heir().is_none()
            && (is_leaving || self.brief_until().is_none())
    }

    /// Leaves the client with a ticket at the `wanted` place, and no other.
    fn ticket_edits(&self, wanted: Option<Place>, serials: Range<u64>) -> Vec<Edit> {
        let unwanted = self.own_tickets().filter(|(place, _)| Some(**place) != wanted);
        let mut edits: Vec<_> = unwanted.map(|(_, cell)| delete(cell)).collect();
        let Some(place) = wanted else { return edits };
        let (cell, terms) = (self.queue.tickets.get(&place), &self.callers.requests[0].options.terms);
        let pending = self.callers.pending.as_ref().filter(|pending| pending.terms == *terms);
        let current = cell
            .and_then(Cell::ticket)
            .filter(|ticket| pending.is_some_and(|pending| pending.serials == ticket.serials));
        if current.is_none_or(|ticket| self.needs_renewal(place, ticket)) {
            // A pause in a client's first commit must not make others wait for it when it is dead.
            let (round_trip, terms) =
                (self.link.round_trip().min(self.link.read_time() * 8), Terms::clone(terms));
            let ticket =
                Entry::Ticket(Ticket { serials, round_trip, renewed: Stamp::THIS_WRITE, terms }.into());
            edits.push((
                cell.cloned().unwrap_or_else(|| Cell::new(self.queue.child(place))),
                Change::Put(ticket),
            ));
        }
        edits
    }

    /// Whether the client's ticket is due for the renewal that keeps others from deleting it.
    fn must_show_life(&self) -> bool {
        let (ticket, now) =
            (self.ticket().and_then(|place| self.queue.tickets[&place].ticket()), self.queue.now());
        ticket.is_some_and(|ticket| renew_by(ticket, self.queue.room_since(), now) <= now)
    }

    fn needs_renewal(&self, place: Place, ticket: &Ticket) -> bool {
        let (now, clock) = (self.queue.now(), self.clock());
        // The first waiter takes the lock itself, unless others keep winning the record.
        let offered =
            self.queue.room_since().filter(|_| !self.is_first() || !self.has_room() || self.race.lost > 0);
        renew_by(ticket, offered, now) <= now
            || ticket.due_behind(self.queue.readers_since()).is_some_and(|due| due <= now)
            || (offered.is_some() && self.has_room() && !ticket.is_young(later(clock, WINDOW / 2)))
            || (!self.callers.is_blocked() && self.forecast(place).outlasts(ticket, clock))
    }

    /// What this client's last turn took. It may only double, so that one long hold sends nobody to sleep.
    fn turn(&self) -> Option<Duration> {
        let ((held, _), record) = (self.activity.last_hold?, self.queue.record.lock());
        let held = if record.turn.is_zero() { held } else { held.min(record.turn.saturating_mul(2)) };
        // Whoever leaves a shared lock reads twice before it admits the next.
        let reads = if record.has_shares() { 2 } else { 0 };
        Some(held + self.link.read_time() * reads + self.link.round_trip())
    }

    /// Whether the record lacks a mark, or has one that shows room where the first waiter has none.
    pub(super) fn wants_mark(&self) -> bool {
        let (record, Some(place)) = (self.queue.record.lock(), self.ticket()) else { return false };
        let is_wrong = match record.mark() {
            None => self.is_first() || later(place.since, WINDOW / 2) <= self.queue.now(),
            Some(mark) => {
                mark.mode != place.mode
                    && self.is_first()
                    && self.queue.room().has_space(mark.mode)
                    && !self.has_room()
            }
        };
        is_wrong && self.may_claim()
    }

    /// Whether the record has holders whose shares are gone, an outdated mark or lease, or nobody at all.
    pub(super) fn is_untidy(&self) -> bool {
        let (queue, record) = (&self.queue, self.queue.record.lock());
        let is_its_concern = |holder: &Holder| holder.session == self.id || self.race.lost == 0;
        record.holders.iter().any(|holder| queue.is_gone(holder) && is_its_concern(holder))
            || queue.has_stale_mark()
            || self.callers.has_shortened_share()
            || (queue.is_vacant() && queue.waiting().is_empty())
    }

    /// Whether tidying has to go by a listing: there may be more to clear away, and someone to admit.
    pub(super) fn tidies_by_listing(&self) -> bool {
        self.race.must_tidy && (self.queue.is_vacant() || self.queue.record.lock().has_shares())
    }

    pub(super) fn is_ready_to_tidy(&self) -> bool {
        let is_listed = || self.is_recent(&self.freshness.tickets) && self.needed_reads().is_empty();
        self.race.must_tidy
            && self.is_recent(&self.freshness.record)
            && (!self.tidies_by_listing() || is_listed())
    }

    /// Whether to enter a race for the record that no caller waits for.
    fn wants_upkeep(&self) -> bool {
        let sets_mark = self.wants_mark() && self.is_recent(&self.freshness.record);
        self.race.at <= self.now() && (sets_mark || (self.is_ready_to_tidy() && self.is_untidy()))
    }

    /// Others' entities on which the next step depends.
    pub(super) fn needed_reads(&self) -> Vec<Key> {
        let (queue, now, place, unlisted) =
            (&self.queue, self.queue.now(), self.place(), &self.freshness.unlisted);
        let tidies = self.race.must_tidy && (self.race.left_to.is_none() || self.race.at <= self.now());
        if place.is_none() && !tidies {
            return Vec::new();
        }
        // A share has ended unless it was renewed. Those that will soon be as doubtful are read with it.
        let shared = || queue.holders().filter(|holder| holder.share.is_some());
        let is_overdue = shared().any(|holder| {
            let end = holder.expires(now);
            end <= now && queue.share_of(&holder).is_none_or(|cell| cell.seen_at() < end)
        });
        let reads_unlisted = !unlisted.is_empty() && (tidies || !self.is_carried_along());
        let mut keys: Vec<_> =
            unlisted.iter().filter(|_| reads_unlisted).map(|name| queue.child(name)).collect();
        if is_overdue && place.is_some() {
            let soon = |holder: &Holder| later(now, (holder.terms.lease / 2).max(self.link.read_time() * 2));
            let ending = shared().filter(|holder| holder.expires(now) <= soon(holder));
            keys.extend(ending.filter_map(|holder| Some(queue.child(holder.share.as_ref()?))));
        }

        let leads_others = place.is_some_and(|place| place.mode != Mode::Exclusive) && self.is_first();
        if leads_others || (tidies && self.is_untidy()) {
            let staying = queue
                .holders()
                .filter(|holder| holder.share.as_ref().is_none_or(|name| !unlisted.contains(name)));
            keys.extend(self.tickets_to_admit(Room::beside(staying), None, self.freshness.tickets.asked.at));
        }
        // The first ticket once its window is over, and all of them once that has proved to be dead.
        if place.is_some_and(|place| self.may_be_behind_the_dead(place)) {
            let most =
                if queue.sweep(self.id).is_empty() { usize::from(!self.is_first()) } else { usize::MAX };
            let others = queue.tickets.iter().filter(|(other, _)| other.session != self.id).take(most);
            let window_ends = queue.window_ends();
            let doubtful = others.filter(|(_, cell)| {
                let has_ended = |end| cell.seen_at() < end && end <= now;
                cell.ticket().is_none_or(|ticket| window_ends(ticket).is_some_and(has_ended))
            });
            keys.extend(doubtful.map(|(_, cell)| cell.key().clone()));
        }
        keys
    }

    /// Whether the first waiter has had a whole window to show that it is alive, and is all that may keep `place` out.
    fn may_be_behind_the_dead(&self, place: Place) -> bool {
        let as_reader = || {
            let writer = self.queue.tickets.keys().next().filter(|first| first.mode == Mode::Exclusive)?;
            let since = self.queue.readers_since().filter(|_| place.mode == Mode::Shared)?;
            Some(later(since.max(writer.since), WRITER_PAUSE))
        };
        self.queue
            .room_since()
            .or_else(as_reader)
            .is_some_and(|asked| later(asked, WINDOW) <= self.queue.now())
    }

    /// Of the first tickets `after` a place that fit into `room`, those that are not known to be
    /// young, unless they have been read since `moment`.
    pub(super) fn tickets_to_admit(&self, mut room: Room, after: Option<Place>, moment: Moment) -> Vec<Key> {
        let (clock, age) = (self.clock(), self.now().saturating_sub(moment) + self.link.read_time() * 2);
        let is_unknown = |cell: &Cell<Entry>| {
            cell.ticket().is_none_or(|ticket| !ticket.is_young(clock) && later(cell.seen_at(), age) < clock)
        };
        let behind = self.queue.tickets.iter().filter(|(place, _)| Some(**place) > after);
        let fitting = behind.take_while(|(place, _)| room.admit(place.mode));
        let unknown = fitting.filter(|(place, cell)| place.session != self.id && is_unknown(cell));
        unknown.map(|(_, cell)| cell.key().clone()).collect()
    }
}

fn deletes(edits: &[Edit]) -> bool {
    edits.iter().any(|(_, change)| matches!(change, Change::Delete))
}
