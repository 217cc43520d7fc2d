//! Claiming a record, or waiting for whoever has.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::flight::{Flight, Observation};
use super::held::{HeldClaim, Renewer, abandon, withdraw};
use super::record::{Claim, Claimable, Interest, PendingClaim};
use crate::error::runtime_gone;
use crate::host::Moment;
use crate::lease::{Lease, lease_too_short};
use crate::outage::{Outage, read, urgency_until};
use crate::store::{Cell, Decision, Link, Stamp, Update, Updated, Urgency, View, since};
use crate::{Error, Result};

const MIN_POLL: Duration = Duration::from_millis(10);
pub(crate) const MAX_POLL: Duration = Duration::from_millis(500);
/// A holder in this client wakes its waiters, so they look only in case it has lost its claim.
const LOCAL_POLL: Duration = Duration::from_secs(10);
/// How many claims in a row may be over by the time their reply arrives.
pub(crate) const LATE_GRANTS: u32 = 3;

/// Who claims, where, and for how long at a time.
#[derive(Clone)]
pub(crate) struct ClaimOptions {
    pub(crate) link: Arc<Link>,
    pub(crate) owner: Arc<str>,
    /// The caller's key, for messages.
    pub(crate) name: String,
    pub(crate) lease: Duration,
    /// When the caller stops waiting.
    pub(crate) deadline: Moment,
}

/// What a look came to. The times are the store's.
pub(crate) enum Found<R: Claimable> {
    Answer(R, Timestamp),
    Busy(R, Timestamp),
    Won(HeldClaim<R>),
}

impl<R: Claimable> Found<R> {
    /// Abandons a claim whose lease is over already.
    fn in_time(self) -> Result<Self> {
        if let Self::Won(hold) = &self {
            hold.lease().check()?;
        }
        Ok(self)
    }
}

/// One call's dealings with a record. Nothing that it reports was read before it was made.
pub(crate) struct Claimant<W: Interest> {
    inquiry: Inquiry<W>,
    changes_seen: u64,
    /// Observations up to this sequence number are too old, or have been used.
    sequence: u64,
    /// What this caller read by itself.
    guess: Option<Cell<W::Record>>,
    next_look: Moment,
}

impl<W: Interest> Claimant<W> {
    pub(crate) fn new(flight: Arc<Flight<W::Record>>, options: ClaimOptions, interest: W) -> Self {
        Self {
            changes_seen: flight.changes(),
            sequence: flight.sequence(),
            guess: None,
            next_look: Moment::ZERO,
            inquiry: Inquiry { flight, options, interest },
        }
    }

    /// Reads the record without waiting for other callers, and only then [looks](Self::look), if it must.
    /// That is quicker where the record probably has the answer.
    pub(crate) async fn read_first(&mut self) -> Result<Found<W::Record>> {
        let Inquiry { flight, options: ClaimOptions { link, deadline, .. }, .. } = &self.inquiry;
        link.fail_if_down().await?;
        let how = Update { urgency: urgency_until(&link.host, *deadline), ..Update::default() };
        let cell = read(link, flight.key(), how).await?;
        flight.outage.lock().answered();
        self.next_look = self.inquiry.next_look(&cell);
        let found = self.judge(&cell);
        self.guess = Some(cell);
        if let Some(found) = found {
            Ok(found)
        } else {
            self.claim().await.map_err(|error| self.explain(error))
        }
    }

    /// A call's first look: it claims the record if it can. Dropping the future gives up any claim
    /// that it still wins.
    pub(crate) async fn look(&mut self) -> Result<Found<W::Record>> {
        self.inquiry.options.link.fail_if_down().await?;
        self.claim().await.map_err(|error| self.explain(error))
    }

    /// [`Error::Lost`] means that several claims in a row had expired on arrival.
    async fn claim(&mut self) -> Result<Found<W::Record>> {
        for _ in 1..LATE_GRANTS {
            match self.observe().await.and_then(Found::in_time) {
                Err(Error::Lost { .. }) => {}
                looked => return looked,
            }
        }
        self.observe().await?.in_time()
    }

    fn explain(&self, error: Error) -> Error {
        let ClaimOptions { name, lease, .. } = &self.inquiry.options;
        if matches!(error, Error::Lost { .. }) { lease_too_short(name, *lease) } else { error }
    }

    /// After [`Found::Busy`], looks again once that is worth its while, and through any outage.
    pub(crate) async fn wait(&mut self) -> Result<Found<W::Record>> {
        let (flight, host) = (self.inquiry.flight.clone(), self.inquiry.options.link.host.clone());
        loop {
            self.pause().await;
            match self.claim().await {
                Err(error) if Outage::explains(&error) => {
                    self.next_look = flight.outage.lock().next_try().max(host.after(MIN_POLL));
                }
                looked => return looked.map_err(|error| self.explain(error)),
            }
        }
    }

    /// As [`wait`](Self::wait), but an outage ends it.
    pub(crate) async fn look_again(&mut self) -> Result<Found<W::Record>> {
        self.pause().await;
        self.claim().await.map_err(|error| self.explain(error))
    }

    async fn pause(&mut self) {
        let Inquiry { flight, options, .. } = &self.inquiry;
        options.link.host.before(self.next_look, flight.changed(&mut self.changes_seen)).await;
    }

    /// As [`Outage::error`], for a caller whose time ran out in a [`wait`](Self::wait).
    pub(crate) fn outage(&self, unknown: &str) -> Option<Error> {
        let Inquiry { flight, options: ClaimOptions { link, .. }, .. } = &self.inquiry;
        flight.outage.lock().error(link.host.now(), link.round_trip(), unknown)
    }

    /// An abandoned claim says nothing. The caller's own update withdraws it.
    fn judge(&self, cell: &Cell<W::Record>) -> Option<Found<W::Record>> {
        let is_abandoned = |record: &W::Record| {
            self.inquiry.flight.abandoned.lock().iter().any(|pending| record.carries(pending.id))
        };
        self.inquiry.judge(cell).filter(|_| !cell.record().is_some_and(is_abandoned))
    }

    async fn observe(&mut self) -> Result<Found<W::Record>> {
        let flight = self.inquiry.flight.clone();
        let update_lock = flight.update_lock.clone().lock_owned().await;
        if let Some(observation) = flight.latest() {
            if observation.sequence > self.sequence {
                (self.sequence, self.next_look) = (observation.sequence, observation.next_look);
                if let Some(found) = self.judge(observation.cell.as_ref().map_err(Error::clone)?) {
                    return Ok(found);
                }
                self.guess = None;
            }
            self.guess = self.guess.take().or(observation.cell.ok());
        }
        let guess = self.guess.take().unwrap_or_else(|| Cell::new(flight.key().clone()));
        let (inquiry, sequence) = (self.inquiry.clone(), flight.sequence());
        self.sequence = sequence;
        let asked = self.inquiry.options.link.host.finish(async move {
            let _guard = update_lock;
            inquiry.ask(guess, sequence).await
        });
        let (found, next_look) = asked.await.ok_or_else(|| runtime_gone().into_failure())??;
        self.next_look = next_look;
        Ok(found)
    }
}

#[derive(Clone)]
struct Inquiry<W: Interest> {
    flight: Arc<Flight<W::Record>>,
    options: ClaimOptions,
    interest: W,
}

enum Verdict<R: Claimable> {
    Stands(Found<R>),
    /// The pending claim of this index.
    Claimed(usize),
}

impl<W: Interest> Inquiry<W> {
    /// What `cell` says to this caller; `None` if it is there to be claimed.
    fn judge(&self, cell: &Cell<W::Record>) -> Option<Found<W::Record>> {
        let (record, now) = cell.record().zip(cell.time())?;
        if self.interest.is_answered_by(record, now) {
            return Some(Found::Answer(record.clone(), now));
        }
        record.claim().filter(|claim| claim.is_live(now)).map(|_| Found::Busy(record.clone(), now))
    }

    fn decide(
        &self,
        view: &View<'_, W::Record>,
        pending_claims: &mut Vec<PendingClaim<W::Record>>,
    ) -> Decision<W::Record, Verdict<W::Record>> {
        let cell = &view.cells[0];
        match self.judge(cell) {
            Some(found) if view.fresh => Decision::Keep(Verdict::Stands(found)),
            Some(_) => Decision::Read,
            None => {
                let ClaimOptions { link, owner, lease, .. } = &self.options;
                let (id, now) = (link.host.uid(), Stamp::THIS_WRITE);
                let claim = Claim { id, owner: owner.to_string(), lease: *lease, since: now, renewed: now };
                let mut writes = self.interest.claim_on(cell.record(), claim);
                if !link.knows_store_time() {
                    writes.claimed.leave_undated();
                }
                pending_claims.push(PendingClaim { id, base: cell.version(), writes: writes.clone() });
                Decision::Put(writes.claimed, Verdict::Claimed(pending_claims.len() - 1))
            }
        }
    }

    /// One update, whose result the other callers get to see.
    async fn ask(self, guess: Cell<W::Record>, sequence: u64) -> Result<(Found<W::Record>, Moment)> {
        let Self { flight, options: ClaimOptions { link, name, lease: length, deadline, .. }, .. } = &self;
        let (host, mut cells, mut pending_claims) = (&link.host, vec![guess], Vec::new());
        let how = || {
            flight.outage.watch(host, urgency_until(host, *deadline).min(Urgency::Until(host.after(*length))))
        };
        // Otherwise this client could take its own claim for an attempt that died.
        let updated = match withdraw(link, flight, &mut cells, how).await {
            Ok(()) => link.update(&mut cells, how(), |view| Ok(self.decide(view, &mut pending_claims))).await,
            Err(error) => Err(error.into_failure()),
        };
        let (may_have_landed, updated) =
            (matches!(updated, Err(Error::OutcomeUnknown(_))), updated.map_err(Error::into_failure));
        flight.outage.note(host, &updated);
        let cell = cells.swap_remove(0);
        let found = match updated {
            Ok(Updated { value: Verdict::Stands(found), .. }) => found,
            Ok(Updated { value: Verdict::Claimed(index), sent, .. }) => {
                let lease = Lease::new(host.clone(), name.clone(), sent.unwrap_or_default(), *length);
                let (link, flight, cells) = (link.clone(), flight.clone(), vec![cell.clone()]);
                let hold = HeldClaim::new(Renewer {
                    link,
                    flight,
                    cells,
                    lease,
                    pending: pending_claims.swap_remove(index),
                });
                // Before the other callers get to see it.
                Found::Won(hold).in_time()?
            }
            Err(error) => {
                if may_have_landed {
                    abandon(link.clone(), flight.clone(), cell, pending_claims);
                }
                flight.publish(Observation { sequence, cell: Err(error.clone()), next_look: Moment::ZERO });
                return Err(error);
            }
        };
        let next_look = self.next_look(&cell);
        flight.publish(Observation { sequence, cell: Ok(cell), next_look });
        Ok((found, next_look))
    }

    /// Soon after a claim was made, and more rarely the longer it lasts.
    fn next_look(&self, cell: &Cell<W::Record>) -> Moment {
        let link = &self.options.link;
        let pause = cell.record().and_then(Claimable::claim).zip(cell.time()).map(|(claim, now)| {
            let pause = match self.flight.is_held_here(claim.id) {
                true => LOCAL_POLL,
                false => (since(claim.since.or(now), now) / 4).max(link.round_trip()).min(MAX_POLL),
            };
            pause.min(since(now, claim.expires_at(now))).max(MIN_POLL)
        });
        link.host.after(pause.unwrap_or_default())
    }
}
