//! One client's state for one name: its callers, and how fresh its knowledge of the lock is.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::callers::{Callers, PendingGrant, Phase, Reply, Request, RequestOptions};
use super::pace::Forecast;
use super::queue::Queue;
use super::record::{Holder, Place};
use crate::host::{Moment, Uid};
use crate::lease::Lease;
use crate::outage::Outage;
use crate::store::{Cell, Key, Link};
use crate::{Error, Fence, LossReason, Status};

/// The longest that a hold counts as brief. It bounds how long after a force-release an heir can start.
const MAX_BRIEF: Duration = Duration::from_millis(250);

pub(super) struct SessionState {
    pub(super) link: Arc<Link>,
    pub(super) id: Uid,
    pub(super) queue: Queue,
    pub(super) callers: Callers,
    pub(super) freshness: Freshness,
    pub(super) activity: Activity,
    pub(super) race: Race,
    /// Numbers requests to the store and callers' requests in one sequence, as a clock can give two one time.
    events: u64,
    pub(super) outage: Outage,
    /// Reads can be answered while commits are not.
    pub(super) commits: Outage,
}

/// The client's part in the races for the record.
#[derive(Default)]
pub(super) struct Race {
    /// How many it has lost in a row, and when to enter the next.
    pub(super) lost: u32,
    pub(super) at: Moment,
    /// It has lost one although the record is still the same, so a ticket or a share had changed.
    pub(super) lost_to_a_child: bool,
    /// The record may need clearing up after this client.
    pub(super) must_tidy: bool,
    /// Until `at`, that is left to others.
    pub(super) left_to: Option<Tidiers>,
    /// When to look for what an unanswered commit may have inserted late, and at which places.
    pub(super) late_inserts: Option<(Moment, Vec<Place>)>,
}

/// The first `count` of the holders that have just left, in the record's order.
#[derive(Clone, Copy)]
pub(super) struct Tidiers {
    pub(super) first: (Uid, u64),
    pub(super) count: usize,
}

impl Race {
    pub(super) fn is_left_to_others(&self) -> bool {
        self.must_tidy && self.left_to.is_some()
    }
}

/// When a request to the store was sent.
#[derive(Clone, Copy, Default)]
pub(super) struct Asked {
    pub(super) event: u64,
    pub(super) at: Moment,
}

/// The requests that tell of the record, or of the tickets.
#[derive(Default)]
pub(super) struct LastRead {
    /// The latest that was answered, and when that was.
    pub(super) asked: Asked,
    pub(super) answered: Moment,
    /// One from before this event no longer tells enough.
    pub(super) outdated: u64,
    pub(super) under_way: usize,
}

/// How fresh the queue is.
#[derive(Default)]
pub(super) struct Freshness {
    pub(super) record: LastRead,
    pub(super) tickets: LastRead,
    pub(super) polled_at: Moment,
    pub(super) is_reading_children: bool,
    pub(super) is_writing: bool,
    /// The events at which the last commit was sent, and the last one of the record.
    pub(super) wrote: u64,
    pub(super) wrote_record: u64,
    /// The event at which the record was last seen to change.
    pub(super) changed: u64,
    /// Whether the last listing was made long before the client's turn, so that another will follow.
    pub(super) listed_early: bool,
    /// Shares that a listing did not show. Only a lookup is trusted to say that they are gone.
    pub(super) unlisted: BTreeSet<String>,
}

/// How the lock has been used of late. It affects only speed and order.
#[derive(Default)]
pub(super) struct Activity {
    pub(super) began: Moment,
    pub(super) grants: u32,
    /// How often it has looked for tickets unasked.
    pub(super) looks: u8,
    /// When data was last committed under a mutex that stayed held.
    pub(super) committed_at: Option<Moment>,
    /// Grants in a row that came too late to use.
    pub(super) stale_grants: u32,
    /// Until when the record is left alone, for the sake of other writers.
    pub(super) rests_until: Moment,
    /// How long the last hold lasted, and whether it ended in a commit of data.
    pub(super) last_hold: Option<(Duration, bool)>,
    /// When another client was last known to wait, or to be waited for.
    pub(super) rival_at: Option<Moment>,
    /// It lost a race to a holder that was gone before it could be read. Others may have queued behind that.
    pub(super) has_missed_a_holder: bool,
    /// When a caller last came or went, and whether that was since the last failure.
    pub(super) used_at: Moment,
    pub(super) is_urged: bool,
    /// After an outage this long, all that the client left behind has expired.
    pub(super) longest_lease: Duration,
}

impl LastRead {
    pub(super) fn is_outdated(&self) -> bool {
        self.asked.event < self.outdated
    }
}

impl SessionState {
    pub(super) fn new(link: Arc<Link>, key: Key) -> Self {
        Self {
            id: link.host.uid(),
            activity: Activity { began: link.host.now(), used_at: link.host.now(), ..Activity::default() },
            link,
            queue: Queue::new(Cell::new(key)),
            callers: Callers::default(),
            freshness: Freshness::default(),
            race: Race::default(),
            events: 0,
            outage: Outage::default(),
            commits: Outage::default(),
        }
    }

    pub(super) fn now(&self) -> Moment {
        self.link.host.now()
    }

    pub(super) fn event(&mut self) -> u64 {
        self.events += 1;
        self.events
    }

    /// A time that the store has reached. Before its first answer, one that only labels.
    pub(super) fn clock(&self) -> Timestamp {
        self.link.store_time().unwrap_or_else(|| self.link.host.wall()).max(self.queue.now())
    }

    /// The first request's place in the queue.
    pub(super) fn place(&self) -> Option<Place> {
        let mode = self.callers.requests.front()?.options.terms.mode;
        Some(Place { since: self.callers.since.unwrap_or_else(|| self.clock()), session: self.id, mode })
    }

    /// That place, if it has a ticket. It cannot before it has been given its time in the queue.
    pub(super) fn ticket(&self) -> Option<Place> {
        self.callers.since.and_then(|_| self.place()).filter(|place| self.queue.tickets.contains_key(place))
    }

    pub(super) fn is_first(&self) -> bool {
        self.place().is_none_or(|place| self.queue.ahead(place).is_empty())
    }

    pub(super) fn has_room(&self) -> bool {
        self.place().is_some_and(|place| self.queue.fits(place, self.queue.room()))
    }

    pub(super) fn forecast(&self, place: Place) -> Forecast {
        Forecast::new(&self.queue, place, self.link.round_trip())
    }

    /// The time until the client's turn is near, unless it is already.
    pub(super) fn until_near(&self) -> Option<Duration> {
        Some(self.forecast(self.ticket()?).until_near(self.clock(), self.link.read_time()))
            .filter(|time| !time.is_zero())
    }

    /// Whether the next request need not wait for an outage's pause to end.
    pub(super) fn may_try(&self) -> bool {
        self.activity.is_urged || self.outage.next_try() <= self.now()
    }

    /// A hold that is over within this time is not worth a ticket for the client's next caller.
    pub(super) fn brief(&self) -> Duration {
        (self.link.round_trip() * 4).min(MAX_BRIEF)
    }

    /// The pending grant and its holder, if the record has that and no caller has it yet.
    pub(super) fn granted(&self) -> Option<(&PendingGrant, &Holder)> {
        let pending = self.callers.pending.as_ref().filter(|pending| !pending.serials.is_empty())?;
        Some((pending, self.queue.holder((self.id, pending.serials.start))?))
    }

    pub(super) fn enqueue(&mut self, options: RequestOptions, reply: Reply<(Fence, Arc<Lease>)>) -> u64 {
        let number = self.event();
        self.touch(options.terms.lease);
        self.callers.requests.extend((!self.callers.is_closed).then_some(Request {
            number,
            options,
            seen: None,
            reply,
        }));
        self.tell_if_busy(false);
        number
    }

    /// Undoes a request that its caller no longer wants, whether or not it was granted.
    pub(super) fn withdraw(&mut self, number: u64) {
        for hold in self.callers.holds.extract_if(.., |hold| hold.number == number) {
            hold.lease.end(LossReason::Released);
        }
        self.callers.index_of(number).map(|index| self.dequeue(index));
        self.owe_cleanup();
    }

    /// Ends a hold in the background. One that no caller has used serves no minimum hold.
    pub(super) fn give_up(&mut self, number: u64, is_used: bool) {
        if is_used { self.leave(number, None) } else { self.withdraw(number) }
    }

    pub(super) fn dequeue(&mut self, index: usize) -> Option<Request> {
        self.callers.since.take_if(|_| self.callers.requests.len() == 1);
        self.callers.requests.remove(index)
    }

    /// A request's time is up. If the lock is not known to be busy, it becomes a single try.
    pub(super) fn stop_waiting(&mut self, number: u64) {
        match self.callers.index_of(number) {
            Some(index) if number < self.callers.told_busy_below => self.refuse(index),
            Some(index) => self.callers.requests[index].options.waits = false,
            None => {}
        }
    }

    /// Starts to release a hold. The reply comes once the store agrees.
    pub(super) fn leave(&mut self, number: u64, reply: Option<Reply<()>>) {
        let now = self.now();
        let Some(hold) = self.callers.hold(number).filter(|hold| hold.phase != Phase::Detached) else {
            return;
        };
        if hold.phase == Phase::Held {
            hold.lease.end(LossReason::Released);
            hold.answer(&hold.lease.check());
            hold.phase = Phase::Releasing;
            self.activity.last_hold = Some((now.saturating_sub(hold.granted), hold.commit.is_some()));
        }
        hold.replies.extend(reply);
        self.owe_cleanup();
    }

    pub(super) fn extend(&mut self, number: u64, length: Duration, reply: Reply<()>) {
        let now = self.now();
        if let Some(hold) = self.callers.hold(number).filter(|hold| hold.phase == Phase::Held) {
            hold.is_shortened |= length < hold.lease.length();
            hold.lease.set_length(length);
            hold.extended = Some(now);
            hold.replies.push(reply);
            if hold.is_shortened {
                self.owe_cleanup();
            }
            self.touch(length);
        }
    }

    /// A caller has come or gone, with a lease of this length.
    pub(super) fn touch(&mut self, lease: Duration) {
        (self.activity.is_urged, self.activity.used_at) = (true, self.now());
        self.activity.longest_lease = self.activity.longest_lease.max(lease);
    }

    fn owe_cleanup(&mut self) {
        self.touch(Duration::ZERO);
        if !self.callers.is_closed {
            self.callers.shutdown_guard.get_or_insert_with(|| self.link.host.delay_shutdown());
        }
    }

    /// From now on, only a later request tells enough of the record, or of the tickets.
    pub(super) fn outdate(&mut self) {
        let event = self.event();
        (self.freshness.record.outdated, self.freshness.tickets.outdated) = (event, event);
    }

    /// Has the lock read again, and cleared of holders and marks that nobody needs.
    pub(super) fn tidy(&mut self) {
        self.outdate();
        (self.race.must_tidy, self.race.left_to) = (true, None);
    }

    /// As `tidy`, for a change that was made outside the session. Like a caller's, it is waited for.
    pub(super) fn follow_up(&mut self) {
        self.tidy();
        self.owe_cleanup();
    }

    /// What a request is waiting behind, once that is known.
    pub(super) fn status_for(&self, number: u64) -> Option<Status> {
        self.callers
            .index_of(number)
            .filter(|_| number < self.callers.told_busy_below)
            .map(|_| Status::of(&self.queue))
    }

    /// The error for a caller whose time is up, if a request that it waits for is not being answered.
    pub(super) fn outage_error(&self) -> Option<Error> {
        let unknown = format!("the lock {:?} is free", self.queue.name());
        let error = |outage: &Outage| outage.error(self.now(), self.link.round_trip(), &unknown);
        let (of_any, of_commits) = (error(&self.outage), error(&self.commits));
        // A commit of data can be slow on a healthy store. Unless the client has shares, no poll beside it shows that.
        let is_failing = of_any.is_some() && (self.outage.is_troubled() || self.callers.has_shares());
        let is_committing = self.callers.committing().is_some_and(|hold| !hold.lease.is_past_deadline());
        if is_committing && !self.has_room() && !is_failing {
            return of_any.or(of_commits).map(|_| self.busy());
        }
        of_any.or(of_commits.filter(|_| self.has_room()))
    }

    pub(super) fn busy(&self) -> Error {
        Error::Busy(Box::new(Status::of(&self.queue)))
    }

    fn clash(&self, index: usize) -> Option<Error> {
        let mode = self.callers.requests.get(index)?.options.terms.mode;
        let in_use = self.queue.clash(Place { mode, ..self.place()? })?;
        Some(Error::Mismatch { name: self.queue.name().to_owned(), in_use, wanted: mode })
    }

    /// Tells a request why it does not get the lock. An outage is not "busy".
    fn refuse(&mut self, index: usize) {
        // For a single try, one failed poll does not outweigh what the waiter ahead of it has seen.
        let is_seen_ahead =
            index > 0 && !self.callers.requests[index].options.waits && !self.outage.has_begun();
        let is_known = self.callers.is_blocked() || is_seen_ahead;
        let error = self.clash(index).or_else(|| self.outage_error().filter(|_| !is_known));
        let error = error.unwrap_or_else(|| self.busy());
        self.dequeue(index).map(|request| request.reply.send(Err(error)));
        self.owe_cleanup();
    }

    /// Answers the requests that find the lock busy and cannot wait for it: the first if the
    /// `store_showed_busy`, and any that is behind a waiting one or one of the client's own guards.
    pub(super) fn tell_if_busy(&mut self, mut store_showed_busy: bool) {
        if store_showed_busy && self.clash(0).is_some() {
            self.refuse(0);
            store_showed_busy = false;
        }
        let mut next =
            self.callers.requests.partition_point(|request| request.number < self.callers.told_busy_below);
        while let Some(Request { number, options, .. }) = self.callers.requests.get(next) {
            let is_behind = next > 0 && (!options.waits || !self.outage.has_begun());
            if !(is_behind
                || (next == 0 && std::mem::take(&mut store_showed_busy))
                || self.callers.is_blocked())
            {
                break;
            }
            self.callers.told_busy_below = number + 1;
            if options.waits && self.clash(next).is_none() {
                tracing::debug!(name = self.queue.name(), behind = next, "waiting");
                next += 1;
            } else {
                self.refuse(next);
            }
        }
    }
}
