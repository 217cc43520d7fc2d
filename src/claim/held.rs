//! Keeping a claim, and ending it. A task does both, so that no dropped future can stop either.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use super::flight::{Flight, Observation};
use super::record::{Claimable, LINGER, PendingClaim};
use crate::error::runtime_gone;
use crate::host::{Moment, ShutdownGuard};
use crate::lease::Lease;
use crate::outage::Outage;
use crate::store::{Cell, Decision, Link, Stamp, Update, Urgency, View, Write};
use crate::{Error, LossReason, Result};

/// The longest that a caller waits for an outage to pass, with a result in hand.
const INSIST: Duration = Duration::from_secs(30);

/// A claim that this client has won. Dropping it undoes it, unless it has [started](Self::start).
pub(crate) struct HeldClaim<R: Claimable> {
    /// As it was at the grant. Boxed, since callers' futures carry the hold.
    renewer: Box<Renewer<R>>,
    if_dropped: Option<R>,
    /// Until a caller has taken it, a shutdown must wait for it to be dropped and undone.
    unstarted: Option<ShutdownGuard>,
    ending: Option<oneshot::Sender<Ending<R>>>,
}

struct Ending<R> {
    /// `None` undoes the claim.
    next: Option<R>,
    data: Vec<Write>,
    /// If `next` fails, the claim is undone in its place.
    perishable: bool,
    /// A passing failure is not reported before this.
    insist_until: Moment,
    /// The caller, if it is still there.
    reply: Option<oneshot::Sender<Result<Cell<R>>>>,
    /// `Client::shutdown` waits for as long as a caller would.
    shutdown_guard: Option<ShutdownGuard>,
}

impl<R> Ending<R> {
    fn new(next: Option<R>) -> Self {
        Self {
            next,
            data: Vec::new(),
            perishable: false,
            insist_until: Moment::ZERO,
            reply: None,
            shutdown_guard: None,
        }
    }
}

impl<R: Claimable> HeldClaim<R> {
    pub(super) fn new(renewer: Renewer<R>) -> Self {
        let (sender, ending) = oneshot::channel();
        renewer.flight.begin_hold(renewer.pending.id);
        renewer.link.host.spawn(renewer.clone().run(ending));
        let unstarted = Some(renewer.link.host.delay_shutdown());
        Self { unstarted, renewer: Box::new(renewer), if_dropped: None, ending: Some(sender) }
    }

    pub(crate) fn lease(&self) -> &Arc<Lease> {
        &self.renewer.lease
    }

    /// The record as it was claimed.
    pub(crate) fn claimed(&self) -> &R {
        let Renewer { cells, pending, .. } = &*self.renewer;
        cells[0].record().filter(|record| record.carries(pending.id)).unwrap_or(&pending.writes.claimed)
    }

    /// The work begins. From now on a drop writes `if_dropped`, if there is one.
    pub(crate) fn start(&mut self, if_dropped: Option<R>) {
        self.if_dropped = if_dropped;
        self.unstarted = None;
    }

    /// Ends the claim as if it had never been made.
    pub(crate) async fn undo(self) -> Result<()> {
        self.end_with(Ending::new(None)).await.map(drop)
    }

    /// Replaces the claim by `next`, along with `data`. That needs no live lease, only that nobody
    /// has touched the claim. After a failure the client goes on trying in the background; but
    /// where there was `data`, it undoes the claim instead.
    pub(crate) async fn end(self, next: R, data: Vec<Write>) -> Result<Cell<R>> {
        self.end_with(Ending { data, ..Ending::new(Some(next)) }).await
    }

    /// As [`end`](Self::end), for a `next` that must not be written late: a failure undoes the claim.
    pub(crate) async fn end_or_undo(self, next: R) -> Result<Cell<R>> {
        self.end_with(Ending { perishable: true, ..Ending::new(Some(next)) }).await
    }

    /// As [`end`](Self::end), and sits out an outage while the lease lasts.
    pub(crate) async fn end_insisting(self, next: R) -> Result<Cell<R>> {
        let until = self.lease().deadline().unwrap_or_default().min(self.renewer.link.host.after(INSIST));
        self.end_with(Ending { insist_until: until, ..Ending::new(Some(next)) }).await
    }

    async fn end_with(mut self, ending: Ending<R>) -> Result<Cell<R>> {
        let (reply, answer) = oneshot::channel();
        self.hand_over(Ending { reply: Some(reply), ..ending });
        answer.await.unwrap_or_else(|_| Err(runtime_gone()))
    }

    fn hand_over(&mut self, ending: Ending<R>) {
        let Some(sender) = self.ending.take() else { return };
        let Renewer { link, flight, cells, lease, pending } = &*self.renewer;
        lease.end(LossReason::Released);
        if self.unstarted.is_some() && ending.reply.is_none() {
            abandon(link.clone(), flight.clone(), cells[0].clone(), vec![pending.clone()]);
            flight.end_hold(pending.id);
        } else {
            let _ = sender.send(Ending { shutdown_guard: Some(link.host.delay_shutdown()), ..ending });
        }
    }
}

impl<R: Claimable> Drop for HeldClaim<R> {
    fn drop(&mut self) {
        let next = self.if_dropped.take();
        self.hand_over(Ending::new(next));
    }
}

#[derive(Clone)]
pub(super) struct Renewer<R> {
    pub(super) link: Arc<Link>,
    pub(super) flight: Arc<Flight<R>>,
    pub(super) cells: Vec<Cell<R>>,
    pub(super) lease: Arc<Lease>,
    pub(super) pending: PendingClaim<R>,
}

impl<R: Claimable> Renewer<R> {
    async fn run(mut self, mut ending: oneshot::Receiver<Ending<R>>) {
        let (lease, id, undone) = (self.lease.clone(), self.pending.id, self.pending.writes.undone.clone());
        // Abandoning a renewal does no harm: it expects the same version as the ending does.
        let ending = tokio::select! {
            biased;
            ending = &mut ending => ending,
            _ = lease.lost() => ending.await,
            () = self.keep_renewing() => ending.await,
        };
        let Ok(mut ending) = ending else { return };
        let (mut next, data, mut data_error) = (ending.next.take(), std::mem::take(&mut ending.data), None);
        if !data.is_empty() {
            match self.replace(next.as_ref().unwrap_or(&undone), data).await {
                Ok(cell) => return self.report(&mut ending, Ok(cell)),
                Err(error) => (next, data_error) = (None, Some(error)),
            }
        } else if ending.perishable
            && let Some(next) = next.take()
        {
            let result = self.replace(&next, Vec::new()).await;
            let is_over = matches!(result, Ok(_) | Err(Error::Lost { .. }));
            self.report(&mut ending, result);
            if is_over {
                return;
            }
        }
        let (next, mut outage) = (next.unwrap_or(undone), Outage::default());
        let gives_up = self.link.host.after(LINGER);
        loop {
            let result = self.replace(&next, Vec::new()).await;
            let insists =
                result.as_ref().is_err_and(Outage::explains) && self.link.host.now() < ending.insist_until;
            if ending.shutdown_guard.is_some() && !insists {
                let landed = self.cells[0].record().is_some_and(|record| record.was_completed_by(id));
                let reported =
                    data_error.take().filter(|_| !landed).map(|error| in_hindsight(error, &result));
                self.report(&mut ending, reported.map_or(result.clone(), Err));
            }
            let Err(error) = result else { return };
            if outage.sit_out(&self.link.host, error, gives_up).await.is_err() {
                return;
            }
        }
    }

    fn report(&self, ending: &mut Ending<R>, result: Result<Cell<R>>) {
        self.flight.end_hold(self.pending.id);
        let _ = ending.reply.take().map(|reply| reply.send(result));
        ending.shutdown_guard = None;
    }

    async fn keep_renewing(&mut self) {
        let Self { link, cells, lease, pending: PendingClaim { id, .. }, .. } = self;
        let decide = |view: &View<'_, R>| {
            let mut next = view.cells[0].record().filter(|record| record.carries(*id)).cloned();
            if let Some(claim) = next.as_mut().and_then(R::claim_mut) {
                claim.renewed = Stamp::THIS_WRITE;
            }
            Ok(put_or_confirm(view, next))
        };
        while let Some(how) = lease.next_renewal().await {
            let updated = link.update(cells, how, &decide).await;
            lease.end_renewal(
                updated.and_then(|outcome| outcome.sent.ok_or_else(|| lease.error(LossReason::Revoked))),
            );
        }
    }

    /// Writes `next` over this claim, and shows the waiters in this client what came of it.
    async fn replace(&mut self, next: &R, data: Vec<Write>) -> Result<Cell<R>> {
        let Self { link, flight, cells, lease, pending: PendingClaim { id, .. } } = self;
        let (sequence, urgency) = (flight.sequence(), Urgency::Until(link.host.after(lease.length())));
        let decide = |view: &View<'_, R>| {
            let ours = view.cells[0].record().is_some_and(|record| record.carries(*id));
            Ok(put_or_confirm(view, ours.then(|| next.clone())))
        };
        let outcome = link
            .update(cells, Update { data, urgency, skips_backoff: true, ..Update::default() }, decide)
            .await?;
        let cell = cells[0].clone();
        flight.publish(Observation { sequence, cell: Ok(cell.clone()), next_look: Moment::ZERO });
        // An earlier try may have landed after it had given up.
        match outcome.sent.is_some() || cell.record().is_some_and(|record| record.was_completed_by(*id)) {
            true => Ok(cell),
            false => Err(lease.error(LossReason::Revoked)),
        }
    }
}

/// The `error` of a commit of data that was not seen to land, once the claim has been `undone`.
fn in_hindsight<T>(error: Error, undone: &Result<T>) -> Error {
    match (error, undone) {
        // The data was conditional on the claim, so it can no longer land.
        (error, Ok(_)) => error.into_failure(),
        // The claim's successor may be what changed the data.
        (Error::Conflict(_), Err(lost @ Error::Lost { .. })) => lost.clone(),
        (error, _) => error,
    }
}

/// Gives up claims that nobody holds. One that stayed would look like work that died half-way.
pub(super) fn abandon<R: Claimable>(
    link: Arc<Link>,
    flight: Arc<Flight<R>>,
    cell: Cell<R>,
    pending_claims: Vec<PendingClaim<R>>,
) {
    flight.abandoned.lock().extend(pending_claims);
    let mut shutdown_guard = Some(link.host.delay_shutdown());
    link.host.clone().spawn(async move {
        let (mut cells, mut outage, gives_up) = (vec![cell], Outage::default(), link.host.after(LINGER));
        while let Err(error) = withdraw(&link, &flight, &mut cells, Update::default).await {
            drop(shutdown_guard.take());
            if outage.sit_out(&link.host, error, gives_up).await.is_err() {
                break;
            }
        }
    });
}

/// Undoes the flight's abandoned claims, or shuts them out. With none, it sends nothing.
pub(super) async fn withdraw<R: Claimable>(
    link: &Link,
    flight: &Flight<R>,
    cells: &mut Vec<Cell<R>>,
    how: impl Fn() -> Update,
) -> Result<()> {
    let pending_claims = flight.abandoned.lock().clone();
    let decide = |view: &View<'_, R>| {
        let cell = &view.cells[0];
        let concerns = |pending: &&PendingClaim<R>| {
            cell.version() == pending.base || cell.record().is_some_and(|record| record.carries(pending.id))
        };
        Ok(put_or_confirm(
            view,
            pending_claims.iter().find(concerns).map(|pending| pending.writes.undone.clone()),
        ))
    };
    if !pending_claims.is_empty() {
        Box::pin(link.update(cells, how(), decide)).await?;
        flight.abandoned.lock().retain(|later| pending_claims.iter().all(|pending| pending.id != later.id));
    }
    Ok(())
}

/// Writes `next`. Having nothing to write counts only on a record that was just read.
fn put_or_confirm<R>(view: &View<'_, R>, next: Option<R>) -> Decision<R, ()> {
    match next {
        Some(next) => Decision::Put(next, ()),
        None if view.fresh => Decision::Keep(()),
        None => Decision::Read,
    }
}
