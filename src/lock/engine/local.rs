//! A line's own state, and what callers do to it. There is no I/O here.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::oneshot;

use super::lobby::Lobby;
use crate::host::{Chore, Moment, Uid};
use crate::lease::Lease;
use crate::lock::knock::{Ear, Losses};
use crate::lock::state::{State, Terms};
use crate::lock::status::{Fence, Status};
use crate::store::{Cell, Key, Link};
use crate::{Error, LossReason, Result};

/// A caller that is back within this time is taken to be in a loop.
pub(super) const LINGER: Duration = Duration::from_millis(50);

/// A store that has been silent for this long no longer vouches for "busy".
const OVERDUE: Duration = Duration::from_secs(2);

pub(super) type Reply<T> = oneshot::Sender<Result<T>>;

pub(super) struct Local {
    pub(super) link: Arc<Link>,
    pub(super) id: Uid,
    pub(super) cell: Cell<State>,
    /// In order of number.
    pub(super) requests: VecDeque<Request>,
    pub(super) seats: Vec<Seat>,
    /// Numbers both requests and stored seats.
    pub(super) next_number: u64,
    /// Requests below this number are known to have found the lock busy.
    pub(super) judged: u64,
    /// Since when the line has waited for its next grant, on the store's clock.
    pub(super) ticket: Option<Timestamp>,
    pub(super) contact: Contact,
    pub(super) rhythm: Rhythm,
    pub(super) lobby: Lobby,
    /// Present while something that a caller walked away from is still in the record.
    pub(super) chore: Option<Chore>,
    pub(super) users: usize,
    /// The task is gone.
    pub(super) closed: bool,
}

/// How talking to the store is going.
#[derive(Default)]
pub(super) struct Contact {
    /// Rises as each update starts and ends, so it is odd during one. A poll that overlaps an
    /// update may show an older record, and is ignored.
    pub(super) epoch: u64,
    /// When the latest read or write was sent, and when one was last answered.
    pub(super) asked: Moment,
    pub(super) answered: Moment,
    pub(super) unanswered_since: Option<Moment>,
    pub(super) trouble: Option<String>,
    /// The cell may be out of date in a way that matters, so read even if nothing is to be written.
    pub(super) unsure: bool,
    /// Updates that failed in a row, when to try again, and when the leases have run out anyway.
    pub(super) failures: u32,
    pub(super) retry_at: Moment,
    pub(super) forget_at: Moment,
    /// Races lost in a row over the line's place, and when to try again.
    pub(super) queue_losses: u32,
    pub(super) queue_at: Moment,
    /// Grants in a row that arrived with too little of their lease left.
    pub(super) stale_grants: u32,
    pub(super) losses: Losses,
    pub(super) ear: Ear,
    /// Someone has knocked, and grants wait until then.
    pub(super) gives_way_until: Moment,
}

/// What the line has learned about how the lock is used. It affects only speed.
#[derive(Default)]
pub(super) struct Rhythm {
    /// The lock has changed hands while the line watched.
    pub(super) moving: bool,
    /// The last hold here was over within a few round trips.
    pub(super) brief: bool,
    /// The terms of a hold that has just ended with others in the record, and until when that is news.
    pub(super) lingering: Option<(Arc<Terms>, Moment)>,
    /// The caller came straight back last time, so the release keeps it a place in the queue.
    pub(super) looping: bool,
}

pub(super) struct Request {
    pub(super) number: u64,
    pub(super) terms: Arc<Terms>,
    pub(super) waits: bool,
    pub(super) deadline: Option<Moment>,
    pub(super) reply: Reply<(Fence, Arc<Lease>)>,
}

pub(super) struct Seat {
    /// The request that it was granted to.
    pub(super) number: u64,
    /// Its number in the record.
    pub(super) stored: u64,
    pub(super) terms: Arc<Terms>,
    pub(super) fence: u64,
    pub(super) lease: Arc<Lease>,
    pub(super) granted: Moment,
    pub(super) phase: Phase,
    /// Callers that wait for a renewal, or for the release.
    pub(super) replies: Vec<Reply<()>>,
    /// Renew from this moment, ahead of the schedule.
    pub(super) renew_from: Option<Moment>,
    /// When `extend` was last called. Only a renewal sent since then answers it.
    pub(super) extended_at: Moment,
    pub(super) spare: Option<Spare>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Held,
    Leaving,
    /// A handle has it now. The line neither renews nor removes it.
    Detached,
}

/// A renewal made for the next local caller while the present one works. Its version is that
/// caller's fence, so the seat can be passed on without waiting for another write.
#[derive(Clone, Copy)]
pub(super) struct Spare {
    pub(super) request: u64,
    pub(super) fence: u64,
    pub(super) sent: Moment,
}

impl Contact {
    pub(super) fn is_updating(&self) -> bool {
        self.epoch % 2 == 1
    }

    pub(super) fn ask(&mut self, now: Moment) {
        self.asked = now;
        self.unanswered_since.get_or_insert(now);
    }
}

impl Seat {
    pub(super) fn answer(&mut self, result: &Result<()>) {
        for reply in self.replies.drain(..) {
            let _ = reply.send(result.clone());
        }
    }
}

impl Local {
    pub(super) fn new(link: Arc<Link>, key: Key) -> Self {
        Self {
            id: link.host.uid(),
            link,
            cell: Cell::new(key),
            requests: VecDeque::new(),
            seats: Vec::new(),
            next_number: 0,
            judged: 0,
            ticket: None,
            contact: Contact::default(),
            rhythm: Rhythm::default(),
            lobby: Lobby::default(),
            chore: None,
            users: 0,
            closed: false,
        }
    }

    pub(super) fn name(&self) -> &str {
        self.cell.key().name().unwrap_or_default()
    }

    pub(super) fn take_numbers(&mut self, count: usize) -> u64 {
        self.next_number += count as u64;
        self.next_number - count as u64
    }

    pub(super) fn seat(&mut self, number: u64) -> Option<&mut Seat> {
        self.seats.iter_mut().find(|seat| seat.number == number)
    }

    fn index_of(&self, number: u64) -> Option<usize> {
        self.requests.binary_search_by_key(&number, |request| request.number).ok()
    }

    pub(super) fn take_request(&mut self, number: u64) -> Option<Request> {
        self.requests.remove(self.index_of(number)?)
    }

    /// Whether the first request has to wait for this client's own guards, whatever the store says.
    pub(super) fn blocked_locally(&self) -> bool {
        let mut live =
            self.seats.iter().filter(|seat| seat.phase == Phase::Held && seat.lease.deadline().is_ok());
        let held = live.next().map(|seat| seat.terms.mode);
        self.requests.front().is_some_and(|first| !first.terms.mode.fits_beside(held, 1 + live.count()))
    }

    pub(super) fn enqueue(
        &mut self,
        terms: Arc<Terms>,
        waits: bool,
        deadline: Option<Moment>,
        reply: Reply<(Fence, Arc<Lease>)>,
    ) -> u64 {
        let (number, now) = (self.take_numbers(1), self.link.host.now());
        if self.closed {
            return number;
        }
        if self.requests.is_empty() {
            self.rhythm.looping = self.rhythm.lingering.take().is_some_and(|(_, until)| now < until);
            (self.contact.queue_losses, self.contact.losses) = Default::default();
            // Behind a brief local hold, the hand-off will write the place, or make it needless.
            self.contact.queue_at =
                if self.rhythm.brief && !self.seats.is_empty() { now + LINGER } else { now };
        }
        self.requests.push_back(Request { number, terms, waits, deadline, reply });
        self.contact.retry_at = now;
        self.judge(0);
        number
    }

    /// Undoes a request that its caller no longer wants, whether or not it was granted.
    pub(super) fn withdraw(&mut self, number: u64) {
        self.take_request(number);
        if let Some(seat) = self.seat(number) {
            seat.lease.end(LossReason::Released);
        }
        self.seats.retain(|seat| seat.number != number);
        self.owe_cleanup();
    }

    /// A request's time is up. If the lock is not known to be busy, it becomes a single try.
    pub(super) fn stop_waiting(&mut self, number: u64) {
        if number >= self.judged {
            self.index_of(number).into_iter().for_each(|index| self.requests[index].waits = false);
        } else {
            // While the request is still in the queue, as the reason depends on what it waits behind.
            let refusal = self.refusal();
            if let Some(request) = self.take_request(number) {
                let _ = request.reply.send(Err(refusal));
            }
        }
    }

    /// What a request is waiting behind, once that is known.
    pub(super) fn status_for(&self, number: u64) -> Option<Status> {
        let waiting =
            self.requests.front().is_some_and(|first| first.number <= number) && number < self.judged;
        waiting.then(|| Status::of(&self.cell))
    }

    /// Why a request that has found the lock busy does not get it. An outage is not "busy".
    pub(super) fn refusal(&self) -> Error {
        let overdue = |since| self.link.host.now() > since + OVERDUE + self.link.round_trip() * 2;
        let cut_off = self.contact.trouble.is_some() || self.contact.unanswered_since.is_some_and(overdue);
        if cut_off && !self.blocked_locally() {
            self.outage()
        } else {
            Error::Busy(Box::new(Status::of(&self.cell)))
        }
    }

    pub(super) fn outage(&self) -> Error {
        let cause = self
            .contact
            .trouble
            .as_deref()
            .unwrap_or("the store has not answered; check the network and the endpoint");
        Error::Unavailable(format!("cannot tell whether the lock {:?} is free: {cause}", self.name()))
    }

    /// Starts to release a seat. The reply comes once the record agrees.
    pub(super) fn leave(&mut self, number: u64, reply: Option<Reply<()>>) {
        let (now, brief) = (self.link.host.now(), self.brief());
        let Some(seat) =
            self.seats.iter_mut().find(|seat| seat.number == number && seat.phase != Phase::Detached)
        else {
            return;
        };
        if seat.phase == Phase::Held {
            seat.lease.end(LossReason::Released);
            seat.answer(&seat.lease.check());
            seat.phase = Phase::Leaving;
            self.rhythm.brief = now.saturating_sub(seat.granted) < brief;
        }
        seat.replies.extend(reply);
        self.contact.retry_at = now;
        self.owe_cleanup();
    }

    /// Readies a seat for a commit of the caller's data, which releases it if there is a `release`.
    pub(super) fn prepare_commit(&mut self, number: u64, release: Option<Reply<()>>) {
        let now = self.link.host.now();
        if let Some(seat) = self.seat(number) {
            // The seat must not be passed on before the data has landed.
            seat.spare = None;
            seat.renew_from = seat.terms.renews.then_some(now).or(seat.renew_from);
        }
        if release.is_some() {
            self.leave(number, release);
            // The commit hands the lock on anyway, so a spare would be a wasted write.
            self.rhythm.brief = false;
        }
    }

    /// Checks that a commit built on `cell` would be made by a holder.
    pub(super) fn may_commit(&mut self, number: u64, cell: &Cell<State>) -> Result<()> {
        let id = self.id;
        match self.seat(number).filter(|seat| cell.current().holder(id, seat.stored).is_some()) {
            Some(seat) if seat.phase == Phase::Held => seat.lease.check(),
            Some(_) => Ok(()),
            None => Err(Error::Lost { name: self.name().to_owned(), reason: LossReason::Revoked }),
        }
    }

    /// Holds shorter than this are worth a [`Spare`], and a spare is good for this long.
    pub(super) fn brief(&self) -> Duration {
        (self.link.round_trip() * 4).min(Duration::from_millis(250))
    }

    pub(super) fn extend(&mut self, number: u64, length: Duration, reply: Reply<()>) {
        let now = self.link.host.now();
        if let Some(seat) = self.seat(number).filter(|seat| seat.phase == Phase::Held) {
            seat.lease.set_length(length);
            (seat.renew_from, seat.extended_at, seat.spare) = (Some(now), now, None);
            seat.replies.push(reply);
            self.contact.retry_at = now;
        }
    }

    pub(super) fn detach(&mut self, number: u64) {
        if let Some(seat) = self.seat(number) {
            (seat.phase, seat.spare) = (Phase::Detached, None);
            seat.lease.end(LossReason::Released);
        }
    }

    pub(super) fn distrust(&mut self) {
        self.contact.unsure = true;
    }

    /// Lets everyone know that nothing more will happen here.
    pub(super) fn close(&mut self) {
        self.closed = true;
        self.requests.clear();
        self.seats.clear();
        self.chore = None;
    }

    fn owe_cleanup(&mut self) {
        if self.requests.is_empty() {
            self.ticket = None;
        }
        if !self.closed && self.contact.retry_at <= self.link.host.now() {
            self.chore.get_or_insert_with(|| self.link.host.chore());
        }
    }
}
