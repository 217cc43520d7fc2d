//! What a line concludes from the record, and tells its callers. There is no I/O here.

use std::time::Duration;

use super::Registry;
use super::local::{LINGER, Local, Phase, Request, Seat, Spare};
use super::plan::Effects;
use crate::host::Moment;
use crate::lease::Lease;
use crate::lock::knock::{Ear, PATIENCE};
use crate::lock::state::{Mode, State};
use crate::lock::status::Fence;
use crate::store::Cell;
use crate::{Error, LossReason, telemetry};

const MAX_STALE_GRANTS: u32 = 3;
const MAX_QUEUE_BACKOFF: Duration = Duration::from_secs(2);

impl Local {
    /// Takes in a write that landed. `cell` is the record as it was then, or later.
    pub(super) fn landed(
        &mut self,
        cell: &Cell<State>,
        effects: Effects,
        sent: Moment,
        maybe_released: bool,
    ) {
        let state = cell.state();
        self.sweep_after_write();
        (self.contact.queue_losses, self.contact.losses) = Default::default();
        for (number, length) in effects.renewed {
            let id = self.id;
            let Some(seat) = self.seat(number).filter(|seat| state.holder(id, seat.stored).is_some()) else {
                continue;
            };
            seat.lease.renewed(sent, length);
            tracing::trace!(name = seat.lease.name(), "renewed");
            seat.spare =
                effects.spare_for.zip(cell.version()).map(|(request, fence)| Spare { request, fence, sent });
            // An extension that was asked for meanwhile needs a write of its own.
            if seat.phase == Phase::Held && length == seat.lease.length() && seat.extended_at <= sent {
                seat.renew_from = None;
                seat.answer(&seat.lease.check());
            }
        }
        let with_others = state.lines().any(|line| line != self.id);
        for number in effects.released {
            let Some(mut seat) = self.take_seat(number) else { continue };
            seat.answer(&Ok(()));
            (self.rhythm.moving, self.ticket) = (true, None);
            if with_others && self.requests.is_empty() {
                self.rhythm.lingering = Some((seat.terms, self.link.host.after(LINGER)));
            }
        }
        // Guards that the record has lost must know it before anyone is granted in their stead.
        self.notice_losses(state, maybe_released);
        for owner in effects.taken_from {
            tracing::info!(name = self.name(), from = owner, "took over an expired lock");
            telemetry::takeover();
        }
        for (number, stored) in effects.granted {
            self.grant(cell, number, stored, sent);
        }
    }

    fn take_seat(&mut self, number: u64) -> Option<Seat> {
        let index = self.seats.iter().position(|seat| seat.number == number)?;
        Some(self.seats.remove(index))
    }

    /// Hands a stored seat to its request. If that does not happen, the next write removes it.
    fn grant(&mut self, cell: &Cell<State>, number: u64, stored: u64, sent: Moment) {
        let Some(holder) = cell.state().holder(self.id, stored) else { return };
        let (age, length) = (self.link.host.now().saturating_sub(sent), holder.terms.lease);
        if age > length / 2 && self.contact.stale_grants < MAX_STALE_GRANTS {
            self.contact.stale_grants += 1;
            self.ticket.get_or_insert(holder.acquired.or(cell.now()));
            return;
        }
        let Some(request) = self.take_request(number) else { return };
        (self.ticket, self.contact.stale_grants) = (None, 0);
        if age < crate::lease::less_drift(length) {
            return self.install(request, stored, holder.fence.unwrap_or_default(), sent, None);
        }
        let name = self.name();
        let _ = request.reply.send(Err(Error::Unavailable(format!(
            "the store took {age:.1?} to grant {name:?}, longer than its lease of {length:?}; use a longer lease"
        ))));
    }

    fn install(
        &mut self,
        request: Request,
        stored: u64,
        fence: u64,
        sent: Moment,
        renew_from: Option<Moment>,
    ) {
        let Request { number, terms, reply, .. } = request;
        let lease = Lease::new(self.link.host.clone(), self.name().to_owned(), sent, terms.lease);
        let _ = reply.send(Ok((Fence(fence), lease.clone())));
        let (granted, phase, replies) = (self.link.host.now(), Phase::Held, Vec::new());
        // Most lines have one seat and no queue, and a client may hold a great many.
        if self.seats.is_empty() {
            self.seats.reserve_exact(1);
        }
        if self.requests.is_empty() {
            self.requests.shrink_to_fit();
        }
        let extended_at = Moment::ZERO;
        self.seats.push(Seat {
            number,
            stored,
            terms,
            fence,
            lease,
            granted,
            phase,
            replies,
            renew_from,
            extended_at,
            spare: None,
        });
    }

    /// Ends the seats that the record no longer has. With `maybe_released`, one of our own
    /// releases may have done that.
    fn notice_losses(&mut self, state: &State, maybe_released: bool) {
        for mut seat in self.seats.extract_if(.., |seat| state.holder(self.id, seat.stored).is_none()) {
            seat.lease.end(LossReason::Revoked);
            seat.answer(&match seat.phase {
                Phase::Leaving if maybe_released => Ok(()),
                Phase::Leaving => Err(seat.lease.error(LossReason::Revoked)),
                _ => seat.lease.check(),
            });
        }
    }

    /// Takes in a record that was read or written after request number `horizon - 1` came.
    pub(super) fn observe(&mut self, cell: Cell<State>, horizon: u64, maybe_released: bool) {
        let turn = |cell: &Cell<State>| {
            cell.state().holders.last().map(|holder| (holder.line, holder.seat, holder.fence))
        };
        let changed_hands = self.cell.time().is_some() && turn(&self.cell) != turn(&cell);
        self.rhythm.moving |= changed_hands;
        self.notice_losses(cell.state(), maybe_released);
        let contact = &mut self.contact;
        (contact.answered, contact.trouble, contact.failures) = (self.link.host.now(), None, 0);
        contact.unanswered_since = None;
        if cell.version().is_none() {
            contact.ear = Ear::default();
        } else if changed_hands {
            contact.ear.record_changed(contact.answered);
        }
        self.cell = cell.clone();
        self.notice_enrolment(&cell);
        if self.is_jostled(&cell) || self.plan(&cell).effects.granted.is_empty() {
            self.judge(horizon);
        }
        self.ticket = match cell.state().waiter(self.id) {
            _ if self.requests.is_empty() => None,
            Some(place) => Some(place.since.or(cell.now())),
            None => self.ticket.or(cell.time()),
        };
    }

    /// Marks the requests below `horizon`, and all that are behind another, as having found the
    /// lock busy. Those that do not wait get their answer.
    pub(super) fn judge(&mut self, horizon: u64) {
        let mut from = self.requests.partition_point(|request| request.number < self.judged);
        let behind = |local: &Self, from| from > 0 || local.blocked_locally();
        if horizon == 0 && !behind(self, from) {
            return;
        }
        let state = self.cell.current();
        // A waiter may find that the name has become something else while it waited.
        while horizon > 0 && from > 0 && state.clash(self.requests[0].terms.mode).is_some() {
            self.refuse(0);
            from -= 1;
        }
        while let Some(request) =
            self.requests.get(from).filter(|request| request.number < horizon || behind(self, from))
        {
            self.judged = request.number + 1;
            if request.waits && state.clash(request.terms.mode).is_none() {
                tracing::debug!(name = self.name(), behind = from, "waiting");
                from += 1;
            } else {
                self.refuse(from);
            }
        }
    }

    pub(super) fn refusal_of(&self, wanted: Mode) -> Error {
        let clash = self.cell.current().clash(wanted);
        clash.map_or_else(|| self.refusal(), |used| mismatch(self.name(), used, wanted))
    }

    fn refuse(&mut self, index: usize) {
        let error = self.refusal_of(self.requests[index].terms.mode);
        if let Some(request) = self.requests.remove(index) {
            let _ = request.reply.send(Err(error));
        }
    }

    /// Acts on what has happened without the store: leases that ran out, and local hand-offs.
    pub(super) fn tidy(&mut self) {
        let now = self.link.host.now();
        self.rhythm.lingering.take_if(|(_, until)| *until <= now);
        let lapsed =
            self.seats.iter().filter(|seat| seat.phase == Phase::Held && seat.lease.deadline().is_err());
        for number in lapsed.map(|seat| seat.number).collect::<Vec<_>>() {
            self.leave(number, None);
        }

        let [seat @ Seat { phase: Phase::Leaving, spare: Some(spare), .. }] = &self.seats[..] else { return };
        let fresh =
            !self.contact.unsure && now.saturating_sub(spare.sent) < self.brief().min(seat.terms.lease / 3);
        let heir =
            self.heir(seat, self.cell.state()).filter(|request| fresh && request.number == spare.request);
        if heir.is_some() && seat.lease.deadline() == Err(LossReason::Released) {
            let (spare, mut seat) = (*spare, self.seats.remove(0));
            seat.answer(&Ok(()));
            self.ticket = None;
            if let Some(request) = self.requests.pop_front() {
                // If the hold lasts, a renewal soon puts the new fence in the record.
                self.install(request, seat.stored, spare.fence, spare.sent, Some(now + LINGER));
            }
        }
    }

    /// Another writer got in first. A write `for_seats` is repeated at once; one for a place backs off.
    pub(super) fn lost_race(&mut self, registry: &Registry, name: &str, for_seats: bool, now_has: &State) {
        let patience = self.attempt_timeout().map_or(PATIENCE, |timeout| PATIENCE.min(timeout / 4));
        let (host, round_trip, contact) = (&self.link.host, self.link.round_trip(), &mut self.contact);
        if for_seats {
            contact.ear.record_changed(host.now());
        }
        let quiet_from = contact.losses.count(registry, name, patience);
        // Where nobody else is queued, backing off leaves room for no one, and no one reads notes.
        if !for_seats && !now_has.waiters.is_empty() {
            let most = round_trip * ((1 << contact.queue_losses.min(12)) - 1);
            contact.queue_losses += 1;
            contact.queue_at =
                quiet_from.unwrap_or_else(|| host.after(host.jitter(most.min(MAX_QUEUE_BACKOFF))));
        }
    }

    /// One request failed; its update goes on.
    pub(super) fn troubled(&mut self, cause: &str) {
        self.contact.trouble = Some(cause.to_owned());
        for seat in self.seats.iter().filter(|seat| seat.phase == Phase::Held && seat.terms.renews) {
            seat.lease.renewal_failed(&cause);
        }
    }

    /// An update or a poll gave up. Callers that wait get the error; holders keep trying.
    pub(super) fn failed(&mut self, error: &Error) {
        let longest = (self.seats.iter().map(|seat| seat.lease.length()))
            .chain(self.requests.iter().map(|request| request.terms.lease))
            .max();
        self.troubled(&error.to_string());
        for request in self.requests.drain(..) {
            let _ = request.reply.send(Err(error.clone().into_failure()));
        }
        self.seats.iter_mut().for_each(|seat| seat.answer(&Err(error.clone())));
        self.ticket = None;

        let holding = self.holds();
        let pause = match self.attempt_timeout() {
            Some(timeout) if holding => (timeout / 4).min(Duration::from_secs(1)),
            _ => Duration::from_secs((self.contact.failures + 1).min(30).into()),
        };
        let (host, contact) = (&self.link.host, &mut self.contact);
        if contact.failures == 0 || holding {
            contact.forget_at = host.after(longest.unwrap_or_default());
        }
        contact.failures += 1;
        contact.retry_at = host.after(pause);
        self.chore = None;
    }
}

pub(in crate::lock) fn mismatch(name: &str, used: Mode, wanted: Mode) -> Error {
    let describe = |mode| match mode {
        Mode::Permit(permits) => format!("a semaphore of size {permits}"),
        _ => "a mutex or read-write lock".to_owned(),
    };
    let (used, wanted) = (describe(used), describe(wanted));
    Error::Invalid(format!(
        "{name:?} is in use as {used}, and was asked for as {wanted}; all clients must agree"
    ))
}
