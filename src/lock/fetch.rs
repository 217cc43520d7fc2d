//! What a client reads next for one name, and when it has to think again.

use std::time::Duration;

use jiff::Timestamp;

use super::callers::{Hold, Phase};
use super::pace::{SLOWEST, is_worth_handing_over, next_event};
use super::plan::MAX_RACES;
use super::queue::{Action, LOOK_BACK, WINDOW};
use super::record::{Entry, Place, Room};
use super::state::{Asked, SessionState};
use crate::Mode;
use crate::host::Moment;
use crate::store::{Cell, Key, Update, Urgency, later, since};

/// A waiter further back than this polls slowly anyway, and counts again when it has moved up.
const LISTED_TICKETS: usize = 64;
/// The first waiter has up to this many reads under way, so that it starts soon after its grant.
const OVERLAPPING_POLLS: usize = 3;
/// A session outlasts its last caller by two round trips, and at least by this, so that one who
/// comes straight back finds what it has learnt.
const MIN_LINGER: Duration = Duration::from_millis(50);
/// `shutdown` does not wait for more lost races than this. Their winners tidy up too.
const RACES_AWAITED: u32 = 6;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Next {
    Write,
    Wait,
    Retire,
}

/// A request that changes nothing.
pub(super) enum Fetch {
    Poll,
    Lookup(Vec<Key>),
    List { from: String, limit: usize },
}

impl SessionState {
    pub(super) fn next(&mut self) -> Next {
        let (now, has_work) = (self.now(), !self.freshness.is_writing && !self.plan().is_empty());
        let is_writing =
            self.freshness.is_writing || self.callers.holds.iter().any(|hold| hold.is_writing_share);
        let owes = is_writing || has_work || self.race.late_inserts.is_some();
        self.callers
            .shutdown_guard
            .take_if(|_| !owes && (!self.race.must_tidy || self.race.lost >= RACES_AWAITED));
        let has_expired =
            !self.activity.is_urged && now > self.activity.used_at + self.activity.longest_lease;
        if self
            .lingers_until()
            .is_some_and(|end| has_expired || (!owes && !self.race.must_tidy && end <= now))
        {
            Next::Retire
        } else if has_work && ((self.may_try() && self.holds_back_until() <= now) || self.must_renew()) {
            Next::Write
        } else {
            Next::Wait
        }
    }

    fn lingers_until(&self) -> Option<Moment> {
        self.callers.is_idle().then(|| self.activity.used_at + MIN_LINGER.max(self.link.round_trip() * 2))
    }

    /// The next fetch, if one is due. Beside a commit only a listing is of use, unless that is one of shares.
    pub(super) fn next_fetch(&self, next: Next) -> Option<Fetch> {
        if next == Next::Retire || !self.may_try() {
            return None;
        }
        let may_read = next == Next::Wait && (!self.freshness.is_writing || self.callers.has_shares());
        let (record, is_racing) = (&self.freshness.record, may_read && self.race.at <= self.now());
        // A claim that is only held back will tell as much as a read.
        let is_untold = self.callers.first_untold().is_some_and(|first| record.asked.event < first.number);
        let needs_record = (is_untold && self.holds_back_until() <= self.now())
            || (record.is_outdated() && (!self.callers.is_idle() || self.race.is_left_to_others()))
            // A share's renewal does not tell that the record itself has gone.
            || (self.callers.has_shares() && !self.freshness.is_writing && record.asked.event < self.freshness.wrote)
            || (is_racing && (self.race.must_tidy || self.wants_mark()) && !self.is_recent(record));
        if may_read
            && ((needs_record && record.under_way == 0)
                || self.poll_at().is_some_and(|due| due <= self.now()))
        {
            return Some(Fetch::Poll);
        } else if self.freshness.is_reading_children {
            return None;
        }
        let mut keys = self.needed_reads();
        // A commit is likely to follow, and its chance is best on a record that has just been read.
        keys.extend((!keys.is_empty()).then(|| self.queue.record.key().clone()));
        keys.extend(self.successors());
        keys.sort();
        keys.dedup();
        if may_read && !keys.is_empty() {
            return Some(Fetch::Lookup(keys));
        }
        (self.freshness.tickets.under_way == 0 && self.needs_listing(may_read, is_racing))
            .then(|| self.listing())
    }

    pub(super) fn begin_fetch(&mut self, fetch: &Fetch) -> Asked {
        match fetch {
            Fetch::Poll => {
                (self.freshness.record.under_way, self.freshness.polled_at) =
                    (self.freshness.record.under_way + 1, self.now())
            }
            Fetch::Lookup(_) => self.freshness.is_reading_children = true,
            Fetch::List { .. } => self.freshness.tickets.under_way += 1,
        }
        self.begin_request()
    }

    pub(super) fn end_fetch(&mut self, fetch: &Fetch) {
        match fetch {
            Fetch::Poll => self.freshness.record.under_way -= 1,
            Fetch::Lookup(_) => self.freshness.is_reading_children = false,
            Fetch::List { .. } => self.freshness.tickets.under_way -= 1,
        }
    }

    /// The holds that need a write while another commits data, with their shares.
    pub(super) fn begin_share_writes(&mut self) -> Vec<(u64, Cell<Entry>, Update)> {
        let (now, may_try, is_committing) = (self.now(), self.may_try(), self.callers.committing().is_some());
        let begin = |hold: &mut Hold| {
            let share = self.queue.share_of(self.queue.holder((self.id, hold.serial))?)?;
            hold.is_writing_share = true;
            Some((hold.number, share.clone(), hold.lease.renewal()))
        };
        let ready = self
            .callers
            .holds
            .iter_mut()
            .filter(|hold| is_committing && hold.can_write_share() && !hold.is_writing_share);
        ready
            .filter(|hold| hold.is_due(now) || (may_try && hold.action(now) != Action::Keep))
            .filter_map(begin)
            .collect()
    }

    /// The tickets that this client is about to hand over to, so that its release needs no read.
    fn successors(&self) -> Vec<Key> {
        let record = self.queue.record.lock();
        let is_alone = record.is_held_only_by(self.id);
        let (after, moment) =
            match (self.callers.holds.iter().find(|hold| hold.phase != Phase::Detached), self.ticket()) {
                _ if !is_worth_handing_over(record.turn, self.link.round_trip()) => return Vec::new(),
                (Some(hold), _) if is_alone => (None, hold.granted),
                (None, Some(place)) if place.mode == Mode::Exclusive && !self.freshness.listed_early => {
                    (Some(place), Moment::ZERO)
                }
                _ => return Vec::new(),
            };
        self.tickets_to_admit(Room::default(), after, moment)
    }

    fn listing(&self) -> Fetch {
        let (record, clock) = (self.queue.record.lock(), self.clock());
        let first = record
            .mark()
            .into_iter()
            .chain(self.place())
            .map(|place| place.since)
            .fold(clock, Timestamp::min);
        let tickets = Place::bound(first.saturating_sub(LOOK_BACK).unwrap_or(clock));
        Fetch::List {
            limit: record.shares().count() + LISTED_TICKETS,
            from: record.shares().cloned().fold(tickets, String::min),
        }
    }

    fn needs_listing(&self, may_read: bool, is_racing: bool) -> bool {
        let (listed, has_ticket) = (&self.freshness.tickets, self.ticket().is_some());
        let age = self.freshness.record.asked.at.saturating_sub(listed.asked.at);
        let for_caller = |place: Place| {
            let seen = self.callers.first_untold().and_then(|first| first.seen);
            let for_verdict =
                seen.is_some_and(|seen| listed.asked.event < seen) && self.verdict_needs_listing();
            let for_claim = !has_ticket && self.race.lost < MAX_RACES && !self.may_claim() && self.has_room();
            let is_stalled = match self.queue.ahead(place).first() {
                // The record does not show that a waiter has left.
                Some(first) => {
                    age > SLOWEST / 2
                        && (self.queue.room().has_space(first.mode) || self.queue.room_since().is_some())
                }
                // Nor that a share was released by a client that did not get to clear it away.
                None => age > WINDOW && has_ticket && self.has_others_shares(),
            };
            is_stalled || (may_read && (for_verdict || for_claim))
        };
        (listed.is_outdated() && (has_ticket || self.callers.valid_holds().next().is_some()))
            || self.place().is_some_and(for_caller)
            || (is_racing && self.tidies_by_listing() && !self.is_recent(listed))
    }

    fn poll_at(&self) -> Option<Moment> {
        let (read, _) = (&self.freshness.record, self.place().and(self.queue.record.time())?);
        let last = self.freshness.polled_at.max(read.asked.at);
        // Only a force-release can free the lock behind this client's back.
        let Some(place) =
            self.ticket().filter(|_| !self.callers.is_blocked() && !self.queue.record.lock().foreign)
        else {
            return (read.under_way == 0).then_some(last + SLOWEST);
        };
        let time = later(self.queue.now(), last - read.asked.at);
        let mut interval = self.forecast(place).interval(time, self.link.read_time());
        // A hand-over's lease runs while its waiter sleeps, and one that is half gone is asked for again.
        let young = self.queue.tickets[&place].ticket().filter(|ticket| ticket.is_young(time));
        if let Some(ticket) = young.filter(|_| self.until_near().is_none()) {
            interval = interval.min((ticket.terms.lease / 6).max(self.link.read_time()));
        }
        let until_event =
            next_event(&self.queue, time).map(|event| since(time, event).max(Duration::from_millis(1)));
        let most = if interval < self.link.read_time() && self.is_first() { OVERLAPPING_POLLS } else { 1 };
        (read.under_way < most).then_some(last + until_event.map_or(interval, |until| until.min(interval)))
    }

    /// Until when a write that can wait does so. A claim waits for a look for rivals that is late. A
    /// release waits for the reads that tell whom to hand over to, where that is quicker than the commit
    /// with which the next waiter would take the lock.
    fn holds_back_until(&self) -> Moment {
        let (read, is_listing) = (self.link.read_time(), self.freshness.tickets.under_way > 0);
        let hold = match &self.callers.holds[..] {
            [] if is_listing && !self.expects_tickets() => {
                return self
                    .activity
                    .rests_until
                    .max(self.freshness.record.answered + self.link.round_trip());
            }
            [hold] => hold,
            _ => return self.activity.rests_until,
        };
        let pays =
            self.expects_rival() && hold.terms.mode == Mode::Exclusive && read * 2 < self.link.round_trip();
        let is_fetching =
            || is_listing || self.freshness.is_reading_children || !self.successors().is_empty();
        if pays && !hold.is_valid() && is_fetching() {
            hold.granted + read * 3
        } else {
            self.activity.rests_until
        }
    }

    /// The moments at which there may be something to do.
    pub(super) fn timers(&self) -> impl Iterator<Item = Moment> {
        let held = self.callers.holds.iter().filter(|hold| hold.phase == Phase::Held);
        let leases = held
            .flat_map(|hold| [hold.terms.renews.then(|| hold.lease.renew_at()), hold.lease.deadline().ok()]);
        let nears = |place| {
            self.freshness.listed_early && self.forecast(place).nears_by_itself(self.link.read_time())
        };
        let near = self.ticket().is_some_and(nears).then(|| self.until_near()).flatten();
        let others = [
            self.poll_at(),
            near.map(|time| self.link.host.after(time + Duration::from_millis(1))),
            self.brief_until().filter(|_| !self.callers.requests.is_empty()),
            (self.race.must_tidy || self.wants_mark()).then_some(self.race.at),
            self.race.late_inserts.as_ref().map(|(due, _)| *due),
            Some(self.holds_back_until()),
            Some(self.outage.next_try()),
            self.lingers_until(),
        ];
        leases.chain(others).flatten()
    }

    /// Whether a renewal cannot wait for any pause to end.
    fn must_renew(&self) -> bool {
        self.callers.holds.iter().any(|hold| hold.is_due(self.now()))
    }

    /// How soon the callers need the next answer.
    pub(super) fn urgency(&self) -> Urgency {
        let (holds, requests) = (&self.callers.holds, &self.callers.requests);
        let lease_end = self.callers.first_lease_end(|_| true);
        let is_awaited = |hold: &Hold| !hold.is_valid() || !hold.replies.is_empty() || hold.commit.is_some();
        if let Some(end) = lease_end.filter(|_| {
            self.must_renew() && !holds.iter().any(is_awaited) && self.callers.first_untold().is_none()
        }) {
            return Urgency::Renewal(end);
        }
        // A grant or a release that takes a whole lease is of no use.
        let leases = holds
            .iter()
            .map(|hold| hold.lease.length())
            .chain(requests.front().map(|first| first.options.terms.lease));
        let deadlines = requests.iter().filter_map(|request| request.options.deadline).chain(lease_end);
        leases
            .map(|lease| self.link.host.after(lease))
            .chain(deadlines)
            .min()
            .map_or(Urgency::None, Urgency::Until)
    }

    /// The same for a commit. One of data can be slow, so only its own lease may cut it short.
    pub(super) fn commit_urgency(&self) -> Urgency {
        let Some(Hold { lease, .. }) = self.callers.committing() else { return self.urgency() };
        Urgency::Until(lease.deadline().unwrap_or_else(|_| self.link.host.after(lease.length())))
    }
}
