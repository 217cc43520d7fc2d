//! What a line does next: the write that it wants, and when. There is no I/O here.

use std::time::Duration;

use super::local::{Local, Phase, Request, Seat};
use crate::host::Moment;
use crate::lease::attempt_timeout;
use crate::lock::pace::{Outlook, SLOW, poll_interval};
use crate::lock::state::{Action, Claim, MAX_HOLDERS, Mode, Need, Stance, State};
use crate::store::{Cell, Haste};

/// After this many lost races a line stops trying to give up its place; the place will lapse.
const MAX_LOSSES_LEAVING: u32 = 8;

/// A step, in terms of the line's callers.
pub(super) struct Plan {
    pub(super) next: State,
    pub(super) need: Need,
    pub(super) effects: Effects,
}

/// What a write means for the callers, if it lands. All are named by request number.
#[derive(Default)]
pub(super) struct Effects {
    /// With the seat's number in the record.
    pub(super) granted: Vec<(u64, u64)>,
    /// With the length of the lease.
    pub(super) renewed: Vec<(u64, Duration)>,
    pub(super) released: Vec<u64>,
    /// The request that the renewal is a spare for.
    pub(super) spare_for: Option<u64>,
    /// The owners whose expired leases the grants replace.
    pub(super) taken_from: Vec<String>,
}

pub(super) enum Duty {
    /// Run an update.
    Sync,
    /// Start a read, without holding up anything else.
    Poll,
    /// Nothing until then, or until a caller comes.
    Rest(Option<Moment>),
    /// Nothing is left to do.
    Done,
}

impl Local {
    /// The write that would bring `cell` into agreement with the callers.
    pub(super) fn plan(&mut self, cell: &Cell<State>) -> Plan {
        self.plan_with(cell, &[])
    }

    /// The same write, enrolling the lines of `notes` too.
    pub(super) fn plan_with(&mut self, cell: &Cell<State>, notes: &[Cell<State>]) -> Plan {
        let (now, stored) = (self.link.host.now(), cell.state());
        let first_seat = self.take_numbers(self.requests.len().min(MAX_HOLDERS) + 1);
        let candidates = self.candidates();
        let mut effects = Effects { spare_for: self.wants_spare(stored), ..Effects::default() };

        let mut seats = Vec::new();
        for seat in &self.seats {
            let due = effects.spare_for.is_some() || seat.renew_at().is_some_and(|moment| moment <= now);
            let action = match seat.phase {
                Phase::Held if due && seat.lease.deadline().is_ok() => {
                    let lease = seat.lease.length();
                    effects.renewed.push((seat.number, lease));
                    Action::Renew { lease, fence: seat.fence }
                }
                Phase::Held | Phase::Detached => Action::Keep,
                Phase::Leaving => Action::Release,
            };
            if action == Action::Release && stored.holder(self.id, seat.stored).is_some() {
                effects.released.push(seat.number);
            }
            seats.push((seat.stored, action));
        }

        let leaving = self.seats.iter().find(|seat| seat.phase == Phase::Leaving).map(|seat| &seat.terms);
        let lingering = self.rhythm.lingering.as_ref().map(|(terms, _)| terms);
        let claim = |(seat, request): (u64, &&'_ Request)| (request.number, seat);
        let numbers: Vec<_> = (first_seat..).zip(&candidates).map(claim).collect();
        let stance = Stance {
            line: self.id,
            seats,
            claims: (first_seat..)
                .zip(&candidates)
                .map(|(seat, request)| Claim { seat, terms: &request.terms, waits: request.waits })
                .collect(),
            ticket: self.ticket,
            gives_way: self.gives_way(),
            enrols: notes
                .iter()
                .filter_map(|note| note.state().applicant(note.now().max(cell.now())))
                .filter(|waiter| waiter.line != self.id)
                .collect(),
            standing: leaving.or(lingering).filter(|_| self.rhythm.looping).map(|terms| &**terms),
        };
        let step = stored.step(&stance, cell.now());
        effects.granted = numbers[..step.granted].to_vec();
        if step.granted > 0 {
            let expired = stored
                .holders
                .iter()
                .filter(|holder| !holder.released && holder.expires(cell.now()) <= cell.now());
            effects.taken_from = expired.map(|holder| holder.terms.owner.to_string()).collect();
        }
        // A crowd of newcomers can all think that they are first, so even their grants count as joins.
        let most = if self.is_jostled(cell) { Need::Queue } else { Need::Seats };
        let least = if self.wants_sweep(cell) { Need::Queue } else { Need::Nothing };
        Plan { next: step.next, need: step.need.clamp(least, most), effects }
    }

    /// The requests that one write could grant, and the first waiting one after them.
    fn candidates(&self) -> Vec<&Request> {
        let Some(first) = self.requests.front() else { return Vec::new() };
        let most = if first.terms.mode == Mode::Exclusive { 1 } else { MAX_HOLDERS };
        let alike = self
            .requests
            .iter()
            .take(most)
            .take_while(|request| request.terms.mode == first.terms.mode)
            .count();
        let mut requests = self.requests.iter();
        let mut candidates: Vec<_> = requests.by_ref().take(alike).collect();
        candidates.extend(requests.find(|request| request.waits));
        candidates
    }

    /// The request to renew the seat for ahead of time, if holds are brief and only local.
    fn wants_spare(&self, stored: &State) -> Option<u64> {
        let [seat] = &self.seats[..] else { return None };
        let young = self.link.host.now().saturating_sub(seat.granted) < self.brief();
        let wanted = self.rhythm.brief
            && !self.gives_way()
            && young
            && seat.phase == Phase::Held
            && seat.spare.is_none();
        self.heir(seat, stored).filter(|_| wanted).map(|request| request.number)
    }

    /// The request that could take `seat` over just as it is, without passing anyone.
    pub(super) fn heir(&self, seat: &Seat, stored: &State) -> Option<&Request> {
        let terms = &seat.terms;
        let plain = terms.mode == Mode::Exclusive
            && terms.renews
            && terms.min_hold.is_zero()
            && seat.lease.length() == terms.lease;
        let alone = stored.waiters.iter().all(|waiter| waiter.line == self.id);
        self.requests.front().filter(|request| plain && alone && request.waits && request.terms == *terms)
    }

    fn gives_way(&self) -> bool {
        self.link.host.now() < self.resumes_at()
    }

    fn resumes_at(&self) -> Moment {
        if self.contact.losses.has_knocked() { Moment::ZERO } else { self.contact.gives_way_until }
    }

    /// Whether a write that only changes the line's place may go out now.
    pub(super) fn may_queue(&self, cell: &Cell<State>) -> bool {
        self.contact.queue_at.max(self.resumes_at()) <= self.link.host.now()
            && !self.relies_on_note(cell)
            && !cell.state().wants_quiet(cell.now())
    }

    /// Whether the store has to be asked even though there is nothing to write.
    pub(super) fn needs_read(&self) -> bool {
        self.contact.unsure || self.requests.back().is_some_and(|last| last.number >= self.judged)
    }

    pub(super) fn next_duty(&mut self, polls_in_flight: usize) -> Duty {
        if self.contact.is_updating() {
            return Duty::Rest(None);
        }
        self.tidy();
        let now = self.link.host.now();
        let cell = self.cell.clone();
        let need = self.plan(&cell).need;
        let idle = self.requests.is_empty() && !self.holds();
        let given_up =
            idle && self.contact.failures > 0 && now >= self.contact.forget_at.max(self.contact.retry_at);
        let leaving = self.seats.iter().any(|seat| seat.phase == Phase::Leaving);

        let sync_at = if given_up && self.chore.is_none() {
            None
        } else if need == Need::Seats || leaving || self.needs_read() || self.has_needless_note() {
            Some(self.contact.retry_at)
        } else if need == Need::Queue && self.relies_on_note(&cell) {
            self.wants_note(&cell).then_some(self.contact.retry_at)
        } else if need == Need::Queue
            && self.rhythm.lingering.is_none()
            && !(idle && self.contact.queue_losses >= MAX_LOSSES_LEAVING)
        {
            let quiet = cell.state().wants_quiet(cell.now());
            let calm = if quiet { self.contact.answered + SLOW } else { Moment::ZERO };
            Some(self.contact.retry_at.max(self.contact.queue_at).max(self.resumes_at()).max(calm))
        } else {
            None
        };
        let poll_at = self.poll_at(polls_in_flight);
        if sync_at.is_some_and(|moment| moment <= now) {
            return Duty::Sync;
        }
        if poll_at.is_some_and(|moment| moment <= now) {
            return Duty::Poll;
        }

        let lingers = self.rhythm.lingering.as_ref().map(|(_, until)| *until);
        let owes_place = self.requests.is_empty()
            && cell.state().waiter(self.id).is_some()
            && sync_at.or(lingers).is_some();
        if !owes_place || self.contact.failures > 0 {
            self.chore = None;
        }
        let held = self.seats.iter().filter(|seat| seat.phase == Phase::Held);
        let timers = held
            .flat_map(|seat| [seat.renew_at().filter(|moment| *moment > now), seat.lease.deadline().ok()]);
        let resumes = Some(self.resumes_at()).filter(|until| *until > now && !idle);
        match timers.chain([sync_at, poll_at, lingers, resumes]).flatten().min() {
            None if idle => Duty::Done,
            moment => Duty::Rest(moment),
        }
    }

    fn poll_at(&self, polls_in_flight: usize) -> Option<Moment> {
        if self.requests.is_empty() {
            return None;
        }
        if self.blocked_locally() {
            // Only a force-release can free the lock behind this client's back.
            return (polls_in_flight == 0).then_some(self.contact.asked + SLOW);
        }
        let (state, now, round_trip) = (self.cell.current(), self.cell.now(), self.link.round_trip());
        let ahead = state.position(self.id, self.ticket, now);
        let interval = poll_interval(&state, now, Outlook { ahead, round_trip, moving: self.rhythm.moving });
        let interval = interval.max(self.least_poll_interval());
        // Reads overlap only to cut the delay at the head of a moving queue.
        let most = if interval < round_trip { 4 } else { 1 };
        (polls_in_flight < most).then_some(self.contact.asked + interval)
    }

    /// The shortest time that any lease concerned can spare for one request.
    pub(super) fn attempt_timeout(&self) -> Option<Duration> {
        let held =
            self.seats.iter().filter(|seat| seat.phase != Phase::Detached).map(|seat| seat.lease.length());
        held.chain(self.requests.front().map(|request| request.terms.lease)).min().map(attempt_timeout)
    }

    /// How soon the callers need the next update.
    pub(super) fn haste(&self, routine: bool) -> Haste {
        let held = self.seats.iter().filter(|seat| seat.phase == Phase::Held);
        let lease_end = held.filter_map(|seat| seat.lease.deadline().ok()).min();
        let awaited = self.seats.iter().any(|seat| seat.phase == Phase::Leaving || !seat.replies.is_empty())
            || !(self.requests.is_empty() || self.blocked_locally());
        let deadlines = self.requests.iter().filter_map(|request| request.deadline);
        let worthless_at = self.attempt_timeout().map(|timeout| self.link.host.after(timeout * 4));
        match lease_end {
            Some(end) if routine && !awaited => Haste::Renewal(end),
            _ => deadlines.chain(lease_end).chain(worthless_at).min().map_or(Haste::None, Haste::Until),
        }
    }

    pub(super) fn holds(&self) -> bool {
        self.seats.iter().any(|seat| seat.phase == Phase::Held)
    }
}

impl Seat {
    fn renew_at(&self) -> Option<Moment> {
        let scheduled = self.terms.renews.then(|| self.lease.renew_at());
        scheduled.into_iter().chain(self.renew_from).min()
    }
}
