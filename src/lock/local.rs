//! One client's callers for one name, and what they are told as it learns about the lock.
//! There is no I/O here.

mod learn;
mod settle;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::oneshot;

use super::pace::Forecast;
use super::queue::Queue;
use super::record::{Holder, Mode, Place, Room, Terms};
use super::status::{Fence, Status};
use crate::host::{Chore, Moment, Uid};
use crate::lease::Lease;
use crate::outage::Outage;
use crate::store::{Cell, Key, Link};
use crate::{Error, LossReason, Result};

/// The longest that a hold counts as brief. It bounds how long after a force-release an heir can start.
const MAX_BRIEF: Duration = Duration::from_millis(250);
pub(super) type Reply<T> = oneshot::Sender<Result<T>>;

/// When a request was sent. Events are numbered, as a clock can give two of them one time.
#[derive(Clone, Copy, Default)]
pub(super) struct Asked {
    pub(super) event: u64,
    pub(super) at: Moment,
}

/// The request that brought some knowledge, and when it was answered.
#[derive(Clone, Copy, Default)]
pub(super) struct Learnt {
    pub(super) asked: Asked,
    pub(super) at: Moment,
}

pub(super) struct Local {
    pub(super) link: Arc<Link>,
    pub(super) id: Uid,
    /// Numbers events and requests.
    counter: u64,
    /// The first seat that no commit has asked for.
    pub(super) next_seat: u64,

    /// In order of number. Those below `judged` have found the lock busy.
    pub(super) requests: VecDeque<Request>,
    pub(super) judged: u64,
    /// Since when the first request has waited, on the store's clock.
    since: Option<Timestamp>,
    pub(super) holds: Vec<Hold>,

    pub(super) queue: Queue,
    pub(super) read: Learnt,
    pub(super) listed: Learnt,
    /// Requests from before these events no longer tell enough of the record, or of the tickets.
    pub(super) read_from: u64,
    pub(super) list_from: u64,
    /// The record's highest version, and the event at which it was last seen to change.
    newest: (u64, u64),
    /// Whether the last listing was made long before the client's turn, so that another will follow.
    pub(super) listed_early: bool,
    /// Since this event the record may need cleaning up after this client.
    pub(super) tidy_from: Option<u64>,

    pub(super) is_writing: bool,
    pub(super) is_about_to_write: bool,
    /// The task is gone.
    pub(super) is_closed: bool,
    /// Races for the record that were lost in a row, and when to enter the next.
    pub(super) races_lost: u32,
    pub(super) race_at: Moment,
    pub(super) outage: Outage,
    /// Reads can be answered while commits are not.
    pub(super) commits: Outage,
    /// A caller has come since the last failure, so the next try need not wait.
    pub(super) is_urged: bool,
    /// After an outage this long, all that the client left behind has expired.
    pub(super) longest_lease: Duration,
    pub(super) habit: Habit,
    /// Present while something that a caller walked away from is still stored.
    pub(super) chore: Option<Chore>,
}

/// How the lock has been used of late. It affects only speed and order.
#[derive(Default)]
pub(super) struct Habit {
    grants: u32,
    stale_grants: u32,
    /// How long the last hold lasted, and whether it ended in a commit of data.
    pub(super) last_hold: Option<(Duration, bool)>,
    /// When another client was last known to wait, or to be waited for.
    pub(super) rival_at: Option<Moment>,
    /// When a caller last came or went.
    pub(super) used_at: Moment,
}

pub(super) struct Request {
    pub(super) number: u64,
    pub(super) terms: Arc<Terms>,
    pub(super) waits: bool,
    pub(super) deadline: Option<Moment>,
    /// Names its share if it is granted before the store has told the time.
    came: Timestamp,
    /// The event at which the record was first read for it.
    pub(super) seen: Option<u64>,
    pub(super) bid: Option<Bid>,
    reply: Reply<(Fence, Arc<Lease>)>,
}

/// The seat that a write has asked for on a request's behalf.
#[derive(Clone, Copy)]
pub(super) struct Bid {
    pub(super) seat: u64,
    /// The grant cannot have landed before this.
    not_before: Moment,
    pub(super) way: Way,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Way {
    #[default]
    Claim,
    Ticket,
    /// It starts when the present hold ends, unless that is later than `until`.
    Heir {
        until: Moment,
    },
}

pub(super) struct Hold {
    /// Of the request that it was granted to.
    pub(super) number: u64,
    pub(super) seat: u64,
    pub(super) terms: Arc<Terms>,
    pub(super) lease: Arc<Lease>,
    pub(super) granted: Moment,
    pub(super) phase: Phase,
    is_committing: bool,
    /// When `extend` was called, until a renewal that was sent since then has landed.
    pub(super) extended: Option<Moment>,
    /// Callers that wait for that renewal, or for the release.
    pub(super) replies: Vec<Reply<()>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Held,
    /// If it is `maybe_gone`, an unanswered release may be why the record no longer has it.
    Leaving {
        maybe_gone: bool,
    },
    /// A handle has it now. The client neither renews nor removes it.
    Detached,
}

/// What a commit means for the callers, if it lands.
#[derive(Default)]
pub(super) struct Effects {
    /// Requests, with their seats.
    pub(super) bids: Vec<(u64, u64)>,
    pub(super) way: Way,
    /// How many seats it uses up, whether or not it lands.
    pub(super) seats: u64,
    /// Seats, with the lengths of their leases.
    pub(super) renewed: Vec<(u64, Duration)>,
    pub(super) released: Vec<u64>,
    /// The owners whose expired leases the grants replace.
    pub(super) taken_from: Vec<Arc<str>>,
}

impl Effects {
    pub(super) fn grants(&self, request: u64) -> bool {
        self.way == Way::Claim && self.bids.iter().any(|(number, _)| *number == request)
    }
}

impl Hold {
    pub(super) fn is_valid(&self) -> bool {
        self.phase == Phase::Held && self.lease.deadline().is_ok()
    }

    fn answer(&mut self, result: &Result<()>) {
        self.replies.drain(..).for_each(|reply| drop(reply.send(result.clone())));
    }
}

impl Local {
    pub(super) fn new(link: Arc<Link>, key: Key) -> Self {
        Self {
            id: link.host.uid(),
            link,
            counter: 0,
            next_seat: 1,
            requests: VecDeque::new(),
            judged: 0,
            since: None,
            holds: Vec::new(),
            queue: Queue::new(Cell::new(key)),
            read: Learnt::default(),
            listed: Learnt::default(),
            read_from: 0,
            list_from: 0,
            newest: (0, 0),
            listed_early: false,
            tidy_from: None,
            is_writing: false,
            is_about_to_write: false,
            is_closed: false,
            races_lost: 0,
            race_at: Moment::ZERO,
            outage: Outage::default(),
            commits: Outage::default(),
            is_urged: false,
            longest_lease: Duration::ZERO,
            habit: Habit::default(),
            chore: None,
        }
    }

    pub(super) fn name(&self) -> &str {
        self.queue.record.key().name().unwrap_or_default()
    }

    pub(super) fn event(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    pub(super) fn ask(&mut self) -> Asked {
        let at = self.link.host.now();
        self.outage.asked(at);
        Asked { event: self.event(), at }
    }

    /// The store's time when the record was seen.
    pub(super) fn seen_at(&self) -> Timestamp {
        self.queue.record.seen_at()
    }

    /// A time that the store has reached. Before its first answer, one that only labels.
    pub(super) fn clock(&self) -> Timestamp {
        self.link.store_time().unwrap_or_else(|| self.link.host.wall()).max(self.seen_at())
    }

    /// The first request's place in the queue.
    pub(super) fn place(&self) -> Option<Place> {
        let first = self.requests.front()?;
        Some(Place { since: self.since.unwrap_or(first.came), session: self.id, mode: first.terms.mode })
    }

    pub(super) fn ahead(&self) -> Vec<Place> {
        self.place().map_or_else(Vec::new, |place| self.queue.ahead(place, self.seen_at()))
    }

    pub(super) fn forecast(&self, place: Place) -> Forecast {
        Forecast::new(&self.queue, place, self.link.round_trip())
    }

    pub(super) fn until_near(&self) -> Option<Duration> {
        let place = self.place().filter(|_| self.has_ticket())?;
        Some(self.forecast(place).until_near(self.clock(), self.link.read_time()))
    }

    pub(super) fn has_ticket(&self) -> bool {
        self.place().is_some_and(|place| self.queue.tickets.contains_key(&place))
    }

    pub(super) fn hold(&mut self, number: u64) -> Option<&mut Hold> {
        self.holds.iter_mut().find(|hold| hold.number == number)
    }

    pub(super) fn holder(&self, seat: u64) -> Option<&Holder> {
        self.queue.record.lock().holder(self.id, seat)
    }

    /// Whether the first request has to wait for this client's own guards, whatever the store says.
    pub(super) fn is_blocked_locally(&self) -> bool {
        let room =
            Room::holding(self.holds.iter().filter(|hold| hold.is_valid()).map(|hold| hold.terms.mode));
        self.requests.front().is_some_and(|first| !room.has_space(first.terms.mode))
    }

    /// A hold that is over within this time is not worth a ticket for the client's next caller.
    pub(super) fn brief(&self) -> Duration {
        (self.link.round_trip() * 4).min(MAX_BRIEF)
    }

    fn index_of(&self, number: u64) -> Option<usize> {
        self.requests.binary_search_by_key(&number, |request| request.number).ok()
    }

    pub(super) fn enqueue(
        &mut self,
        terms: Arc<Terms>,
        waits: bool,
        deadline: Option<Moment>,
        reply: Reply<(Fence, Arc<Lease>)>,
    ) -> u64 {
        let (number, came) = (self.event(), self.clock());
        if self.is_closed {
            return number;
        }
        self.longest_lease = self.longest_lease.max(terms.lease);
        self.requests.push_back(Request {
            number,
            terms,
            waits,
            deadline,
            came,
            seen: None,
            bid: None,
            reply,
        });
        self.touch();
        self.judge(false);
        number
    }

    /// Undoes a request that its caller no longer wants, whether or not it was granted.
    pub(super) fn withdraw(&mut self, number: u64) {
        for hold in self.holds.extract_if(.., |hold| hold.number == number) {
            hold.lease.end(LossReason::Released);
        }
        self.drop_request(number);
        self.owe_cleanup();
    }

    pub(super) fn drop_request(&mut self, number: u64) -> Option<Request> {
        let request = self.requests.remove(self.index_of(number)?);
        self.since = self.since.filter(|_| !self.requests.is_empty());
        request
    }

    /// A request's time is up. If the lock is not known to be busy, it becomes a single try.
    pub(super) fn stop_waiting(&mut self, number: u64) {
        match self.index_of(number) {
            Some(index) if number < self.judged => self.refuse(index),
            Some(index) => self.requests[index].waits = false,
            None => {}
        }
    }

    /// Starts to release a hold. The reply comes once the store agrees.
    pub(super) fn leave(&mut self, number: u64, reply: Option<Reply<()>>) {
        let now = self.link.host.now();
        let Some(hold) = self.hold(number).filter(|hold| hold.phase != Phase::Detached) else { return };
        let held_for = (hold.phase == Phase::Held).then(|| now.saturating_sub(hold.granted));
        if held_for.is_some() {
            hold.lease.end(LossReason::Released);
            hold.answer(&hold.lease.check());
            hold.phase = Phase::Leaving { maybe_gone: false };
        }
        hold.replies.extend(reply);
        self.habit.last_hold = held_for.map(|span| (span, false)).or(self.habit.last_hold);
        self.owe_cleanup();
    }

    pub(super) fn extend(&mut self, number: u64, length: Duration, reply: Reply<()>) {
        let now = self.link.host.now();
        if let Some(hold) = self.hold(number).filter(|hold| hold.phase == Phase::Held) {
            hold.lease.set_length(length);
            hold.extended = Some(now);
            hold.replies.push(reply);
            self.longest_lease = self.longest_lease.max(length);
            self.touch();
        }
    }

    pub(super) fn detach(&mut self, number: u64) {
        if let Some(hold) = self.hold(number) {
            hold.phase = Phase::Detached;
            hold.lease.end(LossReason::Released);
        }
    }

    /// Has the record read again, and cleared of holders and marks that nobody needs.
    pub(super) fn tidy(&mut self) {
        self.read_from = self.event();
        self.tidy_from = Some(self.read_from);
        self.owe_cleanup();
    }

    fn touch(&mut self) {
        (self.is_urged, self.habit.used_at) = (true, self.link.host.now());
    }

    fn owe_cleanup(&mut self) {
        self.touch();
        if !self.is_closed {
            self.chore.get_or_insert_with(|| self.link.host.chore());
        }
    }

    /// Lets everyone know that nothing more will happen here.
    pub(super) fn close(&mut self) {
        (self.is_closed, self.chore) = (true, None);
        self.requests.clear();
        self.holds.clear();
    }

    /// A commit of the caller's data begins. If it `releases` the hold, the guard is over now, but
    /// no heir starts before the data has landed.
    pub(super) fn begin_commit(&mut self, number: u64, releases: bool) {
        if releases {
            self.leave(number, None);
            self.habit.last_hold = self.habit.last_hold.map(|(span, _)| (span, true));
        }
        self.hold(number).into_iter().for_each(|hold| hold.is_committing = true);
    }

    pub(super) fn end_commit(&mut self, number: u64) {
        self.hold(number).into_iter().for_each(|hold| hold.is_committing = false);
    }

    pub(super) fn is_in_use(&self) -> bool {
        !self.requests.is_empty() || self.holds.iter().any(Hold::is_valid)
    }

    /// What a request is waiting behind, once that is known.
    pub(super) fn status_for(&self, number: u64) -> Option<Status> {
        (number < self.judged && self.index_of(number).is_some()).then(|| Status::of(&self.queue))
    }

    /// The error for a caller whose time is up, if the store is not answering.
    pub(super) fn outage_error(&self) -> Option<Error> {
        let doubt = format!("the lock {:?} is free", self.name());
        let error = |outage: &Outage| outage.error(self.link.host.now(), self.link.round_trip(), &doubt);
        let has_room = self.place().is_some_and(|place| self.queue.has_room_for(place, self.seen_at()));
        error(&self.outage).or_else(|| error(&self.commits).filter(|_| has_room))
    }

    fn clash(&self, mode: Mode) -> Option<Error> {
        let used = self.queue.clash(Place { mode, ..self.place()? }, self.seen_at())?;
        Some(mismatch(self.name(), used, mode))
    }

    /// Tells a request why it does not get the lock. An outage is not "busy".
    fn refuse(&mut self, index: usize) {
        let Request { terms, waits, .. } = &self.requests[index];
        // For a single try, one failed poll does not outweigh what the waiter ahead of it has seen.
        let is_known = self.is_blocked_locally() || (index > 0 && !waits && !self.outage.has_begun());
        let error = (self.clash(terms.mode))
            .or_else(|| self.outage_error().filter(|_| !is_known))
            .unwrap_or_else(|| Error::Busy(Box::new(Status::of(&self.queue))));
        self.drop_request(self.requests[index].number).map(|request| request.reply.send(Err(error)));
        self.owe_cleanup();
    }

    /// Answers the requests that find the lock busy and cannot wait for it: the first if the store
    /// has `shown` that, and any that is behind a waiting one or one of the client's own guards.
    pub(super) fn judge(&mut self, mut shown: bool) {
        while shown && self.requests.front().is_some_and(|first| self.clash(first.terms.mode).is_some()) {
            self.refuse(0);
            shown = false;
        }
        let mut next = self.requests.partition_point(|request| request.number < self.judged);
        while let Some(request) = self.requests.get(next) {
            let is_behind = next > 0 && (!request.waits || !self.outage.has_begun());
            if !(is_behind || (next == 0 && std::mem::take(&mut shown)) || self.is_blocked_locally()) {
                break;
            }
            self.judged = request.number + 1;
            if request.waits && self.clash(request.terms.mode).is_none() {
                tracing::debug!(name = self.name(), behind = next, "waiting");
                next += 1;
            } else {
                self.refuse(next);
            }
        }
    }
}

pub(super) fn mismatch(name: &str, used: Mode, wanted: Mode) -> Error {
    let describe = |mode| match mode {
        Mode::Permit(permits) => format!("a semaphore of size {permits}"),
        _ => "a mutex or read-write lock".to_owned(),
    };
    let (used, wanted) = (describe(used), describe(wanted));
    Error::Invalid(format!(
        "{name:?} is in use as {used}, and was asked for as {wanted}; all clients must agree"
    ))
}
