//! What a client reads next for one name.

use std::time::Duration;

use jiff::Timestamp;

use super::MAX_RACES;
use crate::host::Moment;
use crate::lock::local::{Hold, Local, Phase};
use crate::lock::pace::{SLOWEST, is_worth_handing_over, next_event};
use crate::lock::queue::{LOOK_BACK, WINDOW};
use crate::lock::record::{Entry, Holder, Mode, Place, Room};
use crate::store::{Cell, Key, later, since};

/// A waiter further back than this polls slowly anyway, and counts again when it has moved up.
const LISTED_TICKETS: usize = 64;
/// The record's first waiter has up to this many reads under way, so that it starts soon after its grant.
const OVERLAPPING_POLLS: usize = 3;

/// A request that changes nothing.
pub(in crate::lock) enum Look {
    Poll,
    Read(Vec<Key>),
    List { from: String, limit: usize },
}

/// The looks that are under way.
#[derive(Default)]
pub(in crate::lock) struct Looking {
    pub(in crate::lock) polls: usize,
    pub(in crate::lock) polled_at: Moment,
    pub(in crate::lock) reads: bool,
    pub(in crate::lock) lists: bool,
}

impl Local {
    pub(super) fn awaits_reads(&self) -> bool {
        !self.needed_reads().is_empty()
    }

    /// Others' entities on which the next step depends.
    fn needed_reads(&self) -> Vec<Key> {
        let (queue, now, place) = (&self.queue, self.seen_at(), self.place());
        if place.is_none() && self.tidy_from.is_none() {
            return Vec::new();
        }
        let ahead = self.ahead();
        let overdue = place.map(|place| queue.overdue_shares(&ahead, place, now)).unwrap_or_default();
        let mut keys: Vec<_> = overdue.iter().chain(&queue.unlisted).map(|name| queue.child(name)).collect();

        let is_first = place.is_some_and(|place| place.mode != Mode::Exclusive) && ahead.is_empty();
        if is_first || (self.tidy_from.is_some() && self.is_untidy()) {
            let is_listed =
                |holder: &Holder| holder.share.as_ref().is_none_or(|name| !queue.unlisted.contains(name));
            let staying =
                queue.holders(now).filter(|holder| is_listed(holder)).map(|holder| holder.terms.mode);
            keys.extend(self.tickets_to_admit(Room::holding(staying), .., self.listed.asked.at));
        }
        if let Some(offered) = queue.offered_since(now).filter(|offered| later(*offered, WINDOW) <= now) {
            let is_doubtful = |cell: &&Cell<Entry>| {
                let end = cell.ticket().map(|ticket| ticket.trusted_until(offered));
                end.is_none_or(|end| cell.seen_at() < end && end <= now)
            };
            // All of them only once the first has proved to be dead.
            let most = if queue.sweep(self.id, now).is_empty() { ahead.len().min(1) } else { usize::MAX };
            let others =
                queue.tickets.iter().filter(|(other, _)| place.is_some() && other.session != self.id);
            let cells = others.map(|(_, cell)| cell).take(most);
            keys.extend(cells.filter(is_doubtful).map(|cell| cell.key().clone()));
        }
        keys
    }

    /// Of the first tickets in `range` that fit into `room`, those that are not known to be young,
    /// unless they have been read since `moment`.
    fn tickets_to_admit(
        &self,
        mut room: Room,
        range: impl std::ops::RangeBounds<Place>,
        moment: Moment,
    ) -> Vec<Key> {
        let clock = self.clock();
        let time = clock
            .saturating_sub(self.link.host.now().saturating_sub(moment) + self.link.read_time() * 2)
            .unwrap_or(clock);
        let fitting = self.queue.tickets.range(range).take_while(|(place, _)| room.admit(place.mode));
        let is_unknown = |cell: &&Cell<Entry>| {
            cell.ticket().is_none_or(|ticket| !ticket.is_young(clock) && cell.seen_at() < time)
        };
        let others = fitting.filter(|(place, _)| place.session != self.id).map(|(_, cell)| cell);
        others.filter(is_unknown).map(|cell| cell.key().clone()).collect()
    }

    /// The tickets that this client is about to hand over to, so that its release needs no read.
    fn successors(&self) -> Vec<Key> {
        let is_alone = self.queue.record.lock().holders.iter().all(|holder| holder.session == self.id);
        match (self.holds.iter().find(|hold| hold.phase != Phase::Detached), self.place()) {
            _ if !is_worth_handing_over(self.queue.record.lock().turn, self.link.round_trip()) => Vec::new(),
            (Some(hold), _) if is_alone => self.tickets_to_admit(Room::default(), .., hold.granted),
            (None, Some(place))
                if place.mode == Mode::Exclusive && self.has_ticket() && !self.listed_early =>
            {
                use std::ops::Bound::{Excluded, Unbounded};
                self.tickets_to_admit(Room::default(), (Excluded(place), Unbounded), Moment::ZERO)
            }
            _ => Vec::new(),
        }
    }

    /// Until when a release waits for the reads that tell whom to hand over to. Where a commit takes
    /// longer than those, that is quicker than leaving the next waiter to take the lock itself.
    pub(in crate::lock) fn holds_back_until(&self, looking: &Looking) -> Option<Moment> {
        let ([hold], reads) = (&self.holds[..], self.link.read_time() * 3) else { return None };
        let is_looking = looking.lists || looking.reads || !self.successors().is_empty();
        let pays = self.expects_rival()
            && hold.terms.mode == Mode::Exclusive
            && reads * 2 / 3 < self.link.round_trip();
        Some(hold.granted + reads)
            .filter(|until| is_looking && pays && !hold.is_valid() && self.link.host.now() < *until)
    }

    /// The next request that reads, if one is due.
    pub(in crate::lock) fn next_look(&self, looking: &Looking) -> Option<Look> {
        let is_racing = self.race_at <= self.link.host.now() && !self.is_about_to_write;
        let unjudged = self.requests.front().filter(|first| first.number >= self.judged);
        let needs_record = self.read.asked.event < self.read_from
            || unjudged
                .is_some_and(|first| first.seen.is_none() && !self.is_writing && !self.is_about_to_write)
            || (is_racing && self.wants_mark() && !self.is_recent(self.read, self.read_from))
            || (is_racing && self.tidy_from.is_some_and(|from| !self.is_recent(self.read, from)));
        if (needs_record && looking.polls == 0)
            || self.poll_at(looking).is_some_and(|due| due <= self.link.host.now())
        {
            return Some(Look::Poll);
        } else if looking.reads {
            return None;
        }
        let mut keys = self.needed_reads();
        // A commit is likely to follow, and its chance is best on a record that has just been read.
        keys.extend((!keys.is_empty()).then(|| self.queue.record.key().clone()));
        keys.extend(self.successors());
        keys.sort();
        keys.dedup();
        match keys.is_empty() {
            true => (!looking.lists && self.needs_listing(is_racing)).then(|| self.listing()),
            false => Some(Look::Read(keys)),
        }
    }

    fn listing(&self) -> Look {
        let (record, clock) = (self.queue.record.lock(), self.clock());
        let times = record
            .mark()
            .map(|mark| mark.since.or(clock))
            .into_iter()
            .chain(self.place().map(|place| place.since));
        let tickets =
            Place::bound(times.fold(clock, Timestamp::min).saturating_sub(LOOK_BACK).unwrap_or(clock));
        let shares: Vec<_> = record.holders.iter().filter_map(|holder| holder.share.clone()).collect();
        Look::List {
            limit: shares.len() + LISTED_TICKETS,
            from: shares.into_iter().fold(tickets, String::min),
        }
    }

    fn needs_listing(&self, is_racing: bool) -> bool {
        let now = self.seen_at();
        let for_caller = |place: Place| {
            let unjudged = self.requests[0].seen.filter(|_| self.requests[0].number >= self.judged);
            let for_verdict =
                unjudged.is_some_and(|seen| self.listed.asked.event < seen) && self.judges_by_listing(place);
            let for_claim = !self.has_ticket()
                && self.races_lost < MAX_RACES
                && !self.may_claim()
                && self.queue.has_room_for(place, now);
            // The record does not show that a waiter has left.
            let is_stalled =
                self.ahead().first().is_some_and(|first| self.queue.room(now).has_space(first.mode));
            // Nor that a share was released by a client that did not get to clear it away.
            let is_behind_shares = self.has_ticket() && self.ahead().is_empty() && self.has_others_shares();
            (!self.is_writing && !self.is_about_to_write && (for_verdict || for_claim))
                || (is_behind_shares && self.listed.asked.at + WINDOW < self.read.asked.at)
                || (is_stalled && self.listed.asked.at + SLOWEST / 2 < self.read.asked.at)
        };
        (self.has_ticket() && self.listed.asked.event <= self.list_from)
            || (self.holds.iter().any(Hold::is_valid) && self.listed.asked.event < self.list_from)
            || self.place().is_some_and(for_caller)
            || (is_racing
                && self.tidies_by_listing()
                && self.tidy_from.is_some_and(|from| !self.is_recent(self.listed, from)))
    }

    pub(in crate::lock) fn poll_at(&self, looking: &Looking) -> Option<Moment> {
        let place = self.place().filter(|_| self.queue.record.time().is_some() && !self.is_about_to_write)?;
        let last = looking.polled_at.max(self.read.asked.at);
        // Only a force-release can free the lock behind this client's back.
        if self.is_blocked_locally() || self.queue.record.lock().foreign || !self.has_ticket() {
            return (looking.polls == 0).then_some(last + SLOWEST);
        }
        let time = later(self.seen_at(), last - self.read.asked.at);
        let interval = self.forecast(place).interval(time, self.link.read_time());
        let until_event =
            next_event(&self.queue, time).map(|event| since(time, event).max(Duration::from_millis(1)));
        let overlaps = interval < self.link.read_time() && self.ahead().is_empty();
        let may_start = looking.polls < if overlaps { OVERLAPPING_POLLS } else { 1 };
        may_start.then_some(last + until_event.map_or(interval, |until| until.min(interval)))
    }
}
