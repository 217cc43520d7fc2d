//! Starting and ending guards, so that they agree with the record.

use std::collections::BTreeSet;
use std::time::Duration;

use super::callers::{Hold, Phase, Request};
use super::plan::FEW;
use super::queue::{LOOK_BACK, WINDOW};
use super::record::{Entry, Holder, Place, Room};
use super::state::{SessionState, Tidiers};
use crate::host::less_drift;
use crate::lease::Lease;
use crate::store::{Cell, later, since};
use crate::{Error, LossReason};
use crate::{Fence, Mode};

/// A grant that arrives with less than half of its lease is made again, up to this often.
const MAX_STALE_GRANTS: u32 = 3;
/// A client that takes a name, or commits under it, again and again leaves rivals no time to mark the record.
/// After this long it looks for their tickets: often if it leaves no gaps, in which they could get in.
const FIRST_LOOK: Duration = Duration::from_millis(100);
const LOOK_WITHOUT_GAPS: Duration = Duration::from_millis(250);
const LOOK_WITH_GAPS: Duration = Duration::from_secs(1);
/// Without gaps it also rests for three round trips now and then, which costs it 3%. That lets in a
/// writer of the record that has no ticket, such as a waiter of version 0.1.
const GRANTS_BETWEEN_RESTS: u32 = 100;

impl SessionState {
    /// Draws the conclusions that need no request. No commit may be under way.
    pub(super) fn reconcile(&mut self) {
        if let Some((_, places)) = self.race.late_inserts.take_if(|(due, _)| *due <= self.link.host.now()) {
            self.reread(&places);
        }
        // Guards that the store has lost must know it before anyone is granted in their stead.
        self.end_holds();
        while self.start_hold() {}
        self.take_place();
        // A single try that fits has a ticket and is never told "busy". It has no time for others to come back.
        let is_try = self.callers.requests.front().is_some_and(|first| !first.options.waits);
        if is_try && self.ticket().is_some() && self.has_room() {
            self.queue.forget_outage();
        }
        self.choose_who_tidies();
        // A waiter does not leave an empty record behind.
        let is_plain_waiter = || {
            self.ticket().is_some() && !self.queue.record.lock().has_shares() && !self.queue.has_stale_mark()
        };
        if (self.is_ready_to_tidy() && !self.is_untidy()) || is_plain_waiter() {
            self.race.must_tidy = false;
        }
        let is_busy = self.is_known_to_be_busy();
        // Whoever released a share clears it from the record, unless it dies first.
        let is_left = |holder: &Holder| {
            let (gone, now) =
                (self.queue.share_of(holder).filter(|cell| cell.version().is_none()), self.queue.now());
            let has_waited =
                |cell: &Cell<Entry>| later(cell.seen_at(), WINDOW / 2).min(holder.expires(now)) <= now;
            gone.is_some_and(|cell| has_waited(cell) || !self.callers.requests[0].options.waits)
        };
        // Until the record shows the room that they have left, no dead waiter ahead is ever found out.
        let is_held_up = || {
            self.ticket().is_some()
                && self.has_room()
                && !self.is_first()
                && self.queue.room_since().is_none()
        };
        let is_unswept = || (is_busy || is_held_up()) && self.queue.record.lock().holders.iter().any(is_left);
        if !self.race.must_tidy && (is_unswept() || (is_held_up() && self.queue.has_stale_mark())) {
            self.race.lost = 0;
            self.tidy();
        }
        self.tell_if_busy(is_busy);
    }

    /// An update has ended, or was dropped.
    pub(super) fn end_write(&mut self) {
        self.freshness.is_writing = false;
        if self.callers.committing().is_some_and(|hold| hold.is_valid() && hold.terms.mode == Mode::Exclusive)
        {
            let (now, is_marked) = (self.now(), self.queue.record.lock().mark().is_some());
            let is_streak =
                self.activity.committed_at.replace(now).is_some_and(|last| now < last + LOOK_WITH_GAPS);
            if is_streak && !is_marked {
                self.look_if_due(LOOK_WITH_GAPS);
            }
        }
        self.callers.holds.iter_mut().for_each(|hold| hold.commit = None);
        self.reconcile();
        if let Some(index) = self.callers.requests.iter().position(|request| request.options.is_joint) {
            self.dequeue(index);
        }
    }

    fn end_holds(&mut self) {
        let lapsed = |hold: &&Hold| hold.phase == Phase::Held && !hold.is_valid();
        while let Some(hold) = self.callers.holds.iter().find(lapsed) {
            self.give_up(hold.number, hold.lease.is_used());
        }
        let own = || self.queue.record.lock().held_by(self.id);
        let serials: BTreeSet<_> =
            own().filter(|holder| !self.queue.is_gone(holder)).map(|holder| holder.serial).collect();
        for mut hold in self.callers.holds.extract_if(.., |hold| {
            !(serials.contains(&hold.serial) || (hold.is_writing_share && hold.can_write_share()))
        }) {
            hold.end();
        }
        // The record still has a share whose delete got no answer, and the old lease of a shortened one.
        if (own().count() > serials.len() || self.callers.has_shortened_share()) && !self.race.must_tidy {
            self.tidy();
        }
    }

    /// Starts the first request if its pending grant is in the record. If it cannot, the next write removes that.
    fn start_hold(&mut self) -> bool {
        let (Some((pending, holder)), now, read) = (self.granted(), self.now(), &self.freshness.record)
        else {
            return false;
        };
        let (serial, length, fence) =
            (holder.serial, holder.terms.lease, Fence(holder.fence.unwrap_or_default()));
        // The lease began no earlier than the last request that did not show the grant, nor than the stored
        // age before this read was sent. The earlier of the two is safe even if the store's times are coarse.
        let stored_age = since(holder.renewed.or(self.queue.now()), self.queue.now());
        let began = pending.not_before.min(read.asked.at.saturating_sub(stored_age));
        let age = now.saturating_sub(began);
        let is_stale = age > length / 2 && self.activity.stale_grants < MAX_STALE_GRANTS;
        // A grant that was seen before the caller came may have been revoked since.
        let fits = |first: &Request| first.options.terms == pending.terms && first.number < read.asked.event;
        if is_stale
            || pending.heir_until.is_some_and(|until| until <= now)
            || !self.callers.requests.front().is_some_and(fits)
        {
            (self.callers.pending, self.activity.stale_grants) =
                (None, self.activity.stale_grants + u32::from(is_stale));
            return false;
        }
        // An heir waits for its predecessor's guard, and for what that has left going on.
        let goes_on = |hold: &Hold| {
            hold.terms.mode == Mode::Exclusive && (hold.phase == Phase::Detached || hold.commit.is_some())
        };
        if self.callers.is_blocked() || self.callers.holds.iter().any(goes_on) {
            return false;
        }
        let Some(Request { number, options, reply, .. }) = self.dequeue(0) else { return false };
        self.callers.pending.iter_mut().for_each(|pending| pending.serials.start += 1);
        (self.callers.since, self.race.lost, self.activity.stale_grants) = (None, 0, 0);
        if age >= less_drift(length) {
            let _ = reply
                .send(Err(Error::Lost { name: self.queue.name().to_owned(), reason: LossReason::Expired }));
            return true;
        }
        let lease = Lease::new(self.link.host.clone(), self.queue.name().to_owned(), began, length);
        lease.set_reported(crate::telemetry::reports(self.queue.record.key().kind()));
        let _ = reply.send(Ok((fence, lease.clone())));
        self.look_for_successors();
        // Most sessions have one hold and no queue, and a client may have a great many.
        self.callers.holds.reserve_exact(usize::from(self.callers.holds.is_empty()));
        self.callers.requests.shrink_to(self.callers.requests.len() * 4);
        let (terms, phase, (commit, is_writing_share, extended, is_shortened, replies)) =
            (options.terms, Phase::Held, Default::default());
        self.callers.holds.push(Hold {
            number,
            serial,
            terms,
            lease,
            granted: now,
            phase,
            commit,
            is_writing_share,
            extended,
            is_shortened,
            replies,
        });
        true
    }

    /// A new holder lists the tickets if it has reason to expect some, so that it can hand over.
    fn look_for_successors(&mut self) {
        let has_gaps = self.callers.holds.is_empty() && self.callers.requests.is_empty();
        self.activity.grants = self.activity.grants.wrapping_add(1);
        let record = self.queue.record.lock();
        let is_only_writer = !has_gaps && !record.has_shares() && !self.expects_tickets();
        if is_only_writer && self.activity.grants.is_multiple_of(GRANTS_BETWEEN_RESTS) {
            self.activity.rests_until = self.link.host.after(self.link.round_trip() * 3);
        }
        let is_expected = record.mark().is_some() && self.queue.tickets.is_empty();
        if std::mem::take(&mut self.freshness.listed_early) {
            self.freshness.tickets.outdated = self.event();
        }
        if std::mem::take(&mut self.activity.has_missed_a_holder) || is_expected {
            self.look();
        }
        if self.activity.grants > 1 {
            self.look_if_due(if has_gaps { LOOK_WITH_GAPS } else { LOOK_WITHOUT_GAPS });
        }
    }

    fn look_if_due(&mut self, interval: Duration) {
        let due = match self.activity.looks {
            0 => self.activity.began + FIRST_LOOK,
            // Rivals that came at the same moment may have raced once more before they took their tickets.
            1 => Duration::ZERO,
            _ => self.freshness.tickets.asked.at + interval,
        };
        if due <= self.now() {
            self.activity.looks = self.activity.looks.saturating_add(1);
            self.look();
        }
    }

    /// Has the tickets listed, unless that is under way.
    fn look(&mut self) {
        if !self.freshness.tickets.is_outdated() {
            self.freshness.tickets.outdated = self.event();
        }
    }

    /// Gives the first request its time in the queue, once the record has been read.
    fn take_place(&mut self) {
        let (record, first) = (self.queue.record.lock(), self.callers.requests.front());
        let room = Room::beside(self.queue.holders().filter(|holder| holder.session != self.id));
        // Another program's lock comes with no tickets.
        let is_kept_out = !record.foreign
            && first.is_some_and(|first| first.options.waits && !room.has_space(first.options.terms.mode));
        self.activity.has_missed_a_holder |= self.race.lost > 0
            && self.queue.record.version().is_none()
            && first.is_some_and(|first| first.options.waits);
        if is_kept_out || self.queue.tickets.keys().any(|place| place.session != self.id) {
            self.activity.rival_at = Some(self.now());
        }
        if first.is_none() || self.queue.record.time().is_none() {
            return;
        }
        // Nobody's query reaches back further. Without a mark, that matters only if marking fails.
        let clock = self.clock();
        let horizon = record.mark().map(|mark| mark.since).or((self.race.lost > 1).then_some(clock));
        let place = self.callers.since.get_or_insert_with(|| Place::after(clock));
        if let Some(horizon) = horizon.filter(|horizon| later(*place, LOOK_BACK) < *horizon) {
            *place = Place::after(horizon - LOOK_BACK / 2);
        }
        let (event, first) = (self.event(), &mut self.callers.requests[0]);
        first.seen = first.seen.or((first.number < self.freshness.record.asked.event).then_some(event));
        // Near the front, count once more, and see who is behind.
        if self.freshness.listed_early && self.until_near().is_none() {
            (self.freshness.tickets.outdated, self.freshness.listed_early) = (event, false);
        }
    }

    /// Of the holders that leave together, the first few in the record tidy: if all raced, their refused commits
    /// would keep it busy. The others watch for that, and more of them step in for as long as it does not come.
    fn choose_who_tidies(&mut self) {
        if !self.race.must_tidy {
            return;
        }
        let (queue, unlisted) = (&self.queue, &self.freshness.unlisted);
        let has_left = |holder: &&Holder| {
            queue.is_gone(holder) || holder.share.as_ref().is_some_and(|name| unlisted.contains(name))
        };
        let left: Vec<_> = queue.record.lock().holders.iter().filter(has_left).collect();
        let is_own = |holder: &&Holder| holder.session == self.id && queue.is_gone(holder);
        let Some(rank) = left.iter().position(is_own) else {
            self.race.must_tidy = self.race.left_to.take().is_none();
            return;
        };
        let first = left[0].id();
        let count = match self.race.left_to {
            Some(known) if known.first == first => {
                if rank < known.count || self.now() < self.race.at {
                    return;
                }
                self.freshness.record.outdated = self.event();
                known.count * FEW
            }
            _ if rank >= FEW => FEW,
            Some(_) => return (self.race.left_to, self.race.at) = (None, self.now()),
            None => return,
        };
        // Tidying takes a listing, a lookup and a commit.
        let patience = self.link.round_trip() * 2;
        self.race.left_to = Some(Tidiers { first, count });
        self.race.at = self.link.host.after(patience + self.link.host.jitter(patience));
    }

    fn is_known_to_be_busy(&self) -> bool {
        let Some(seen) = self.callers.requests.front().and_then(|first| first.seen) else { return false };
        (self.freshness.tickets.asked.event > seen || !self.verdict_needs_listing())
            && !self.has_room()
            && !self.has_unused_grant()
            && self.needed_reads().is_empty()
            && self.sweep().is_empty()
    }

    /// Whether the record alone cannot tell that the lock is busy for the first request.
    pub(super) fn verdict_needs_listing(&self) -> bool {
        let has_space = self.place().is_some_and(|place| self.queue.room().has_space(place.mode));
        self.has_others_shares() || (self.expects_tickets() && has_space)
    }

    /// Whether there are shares that another process can release, as it can a detached one.
    pub(super) fn has_others_shares(&self) -> bool {
        let is_detached = |hold: &Hold| hold.phase == Phase::Detached && hold.terms.mode != Mode::Exclusive;
        let is_others = |holder: &Holder| holder.share.is_some() && holder.session != self.id;
        self.queue.record.lock().holders.iter().any(is_others) || self.callers.holds.iter().any(is_detached)
    }
}
