//! Starting and ending guards, so that they agree with the record.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;

use super::{Bid, Hold, Local, Phase, Request, Way};
use crate::lease::{Lease, less_drift};
use crate::lock::queue::LOOK_BACK;
use crate::lock::record::{Mode, Place, Room};
use crate::lock::status::Fence;
use crate::store::{later, since};
use crate::{Error, LossReason};

/// A grant that arrives with less than half of its lease is made again, up to this often.
const MAX_STALE_GRANTS: u32 = 3;
/// A client that takes a name again and again leaves rivals no time to mark the record. From this
/// grant on it looks for their tickets: often if it leaves no gaps, in which they could get in.
const STREAK: u32 = 4;
const LOOK_WITHOUT_GAPS: Duration = Duration::from_millis(250);
const LOOK_WITH_GAPS: Duration = Duration::from_secs(1);

impl Local {
    /// Tells the callers what has become of their holds and bids. No commit may be under way.
    pub(in crate::lock) fn settle(&mut self) {
        let lapsed = self.holds.iter().filter(|hold| hold.phase == Phase::Held && !hold.is_valid());
        lapsed
            .map(|hold| hold.number)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|number| self.leave(number, None));
        // Guards that the store has lost must know it before anyone is granted in their stead.
        let stored: BTreeSet<u64> = self.queue.seats_of(self.id).collect();
        let gone: Vec<_> = self.holds.extract_if(.., |hold| !stored.contains(&hold.seat)).collect();
        // A share whose delete got no answer is still in the record.
        if gone.iter().any(|hold| self.holder(hold.seat).is_some_and(|holder| !holder.released)) {
            self.tidy();
        }
        for mut hold in gone {
            hold.lease.end(LossReason::Revoked);
            hold.answer(&match hold.phase {
                Phase::Leaving { maybe_gone: true } => Ok(()),
                Phase::Leaving { .. } => Err(hold.lease.error(LossReason::Revoked)),
                _ => hold.lease.check(),
            });
        }
        while self
            .requests
            .front()
            .and_then(|first| first.bid)
            .is_some_and(|bid| stored.contains(&bid.seat) && self.start(bid))
        {}

        let others = self.queue.holders(self.seen_at()).filter(|holder| holder.session != self.id);
        let room = Room::holding(others.map(|holder| holder.terms.mode));
        let is_kept_out =
            self.requests.front().is_some_and(|first| first.waits && !room.has_space(first.terms.mode));
        // Another program's lock comes with no tickets.
        if (is_kept_out && !self.queue.record.lock().foreign)
            || self.queue.tickets.keys().any(|place| place.session != self.id)
        {
            self.habit.rival_at = Some(self.link.host.now());
        }
        if self.requests.is_empty() || self.queue.record.time().is_none() {
            return;
        }
        let (event, clock) = (self.event(), self.clock());
        let unseen = self.requests.iter_mut().take(1).filter(|first| first.number < self.read.asked.event);
        unseen.for_each(|first| first.seen = first.seen.or(Some(event)));
        // Nobody's query reaches back further. Without a mark, that matters only if marking fails.
        let served_until = self.queue.record.lock().mark().map(|mark| mark.since.or(clock));
        let horizon = served_until.or((self.races_lost > 1).then_some(clock)).unwrap_or(Timestamp::MIN);
        let place = self.since.get_or_insert_with(|| Place::after(clock));
        if later(*place, LOOK_BACK) < horizon {
            *place = Place::after(horizon - LOOK_BACK / 2);
        }
        // Near the front, count once more, and see who is behind.
        if self.listed_early && self.until_near().is_none_or(|time| time.is_zero()) {
            (self.list_from, self.listed_early) = (event, false);
        }
    }

    /// Starts the first request, whose `bid` is a holder. If it does not, the next write removes that.
    fn start(&mut self, bid: Bid) -> bool {
        let (now, Some(holder)) = (self.link.host.now(), self.holder(bid.seat)) else { return false };
        let (length, fence) = (holder.terms.lease, Fence(holder.fence.unwrap_or_default()));
        let mut began = bid.not_before;
        if bid.way == Way::Ticket {
            // Either bound would do if the store's times are exact, and one of them holds if not.
            let age = since(holder.renewed.or(self.seen_at()), self.seen_at());
            began = began.min(self.read.asked.at.saturating_sub(age));
        }
        let age = now.saturating_sub(began);
        let is_stale = age > length / 2 && self.habit.stale_grants < MAX_STALE_GRANTS;
        if is_stale || matches!(bid.way, Way::Heir { until } if until <= now) {
            self.habit.stale_grants += u32::from(is_stale);
            self.requests[0].bid = None;
            return false;
        } else if self.is_blocked_locally() || self.is_behind_own_holder() {
            return false;
        }
        let Some(Request { number, terms, reply, .. }) = self.requests.pop_front() else { return false };
        (self.since, self.races_lost, self.habit.stale_grants) = (None, 0, 0);
        if std::mem::take(&mut self.listed_early) {
            self.list_from = self.event();
        }
        if age >= less_drift(length) {
            let name = self.name();
            let _ = reply.send(Err(Error::Unavailable(format!(
                "the store took {age:.1?} to grant {name:?}, longer than its lease of {length:?}; use a longer lease"
            ))));
            return true;
        }
        let lease = Lease::new(self.link.host.clone(), self.name().to_owned(), began, length);
        let _ = reply.send(Ok((fence, lease.clone())));
        self.look_for_successors();
        // Most sessions have one hold and no queue, and a client may have a great many.
        self.holds.reserve_exact(usize::from(self.holds.is_empty()));
        if self.requests.is_empty() {
            self.requests.shrink_to_fit();
        }
        let (seat, phase, replies) = (bid.seat, Phase::Held, Vec::new());
        self.holds.push(Hold {
            number,
            seat,
            terms,
            lease,
            granted: now,
            phase,
            is_committing: false,
            extended: None,
            replies,
        });
        true
    }

    /// Whether an heir's predecessor goes on without a valid guard.
    fn is_behind_own_holder(&self) -> bool {
        let goes_on = |hold: &Hold| hold.phase == Phase::Detached || hold.is_committing;
        self.holds.iter().any(|hold| hold.terms.mode == Mode::Exclusive && goes_on(hold))
    }

    /// A new holder lists the tickets if it has reason to expect some, so that it can hand over.
    fn look_for_successors(&mut self) {
        self.habit.grants += 1;
        let has_gaps = self.holds.is_empty() && self.requests.is_empty();
        let interval = if has_gaps { LOOK_WITH_GAPS } else { LOOK_WITHOUT_GAPS };
        let is_due = self.listed.asked.event == 0 || self.listed.asked.at + interval <= self.link.host.now();
        let is_expected = self.queue.record.lock().mark().is_some() && self.queue.tickets.is_empty();
        if (is_expected || (self.habit.grants >= STREAK && is_due))
            && self.listed.asked.event >= self.list_from
        {
            self.list_from = self.event();
        }
    }
}
