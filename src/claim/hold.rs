//! Keeping a claim, and ending it. A task does both, so that no dropped future can stop either.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use super::desk::{Desk, Sight};
use super::seeker::Bid;
use super::{Claimable, LINGER, runtime_gone};
use crate::host::{Chore, Moment, Uid};
use crate::lease::Lease;
use crate::store::{Cell, Change, Decision, Haste, Link, Stamp, Update, View, Write};
use crate::{Error, LossReason, Result};

/// The longest that a caller waits for an outage to pass, with a result in hand.
const INSIST: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_secs(1);

/// A claim that this client has won. Dropping it undoes it, unless it has [started](Self::start).
pub(crate) struct Hold<R: Claimable> {
    link: Arc<Link>,
    lease: Arc<Lease>,
    claimed: R,
    if_dropped: Option<R>,
    /// Until a caller has taken it, a shutdown must wait for it to be dropped and undone.
    unstarted: Option<Chore>,
    keeper: Option<oneshot::Sender<Ending<R>>>,
}

struct Ending<R> {
    /// `None` undoes the claim.
    next: Option<R>,
    data: Vec<Write>,
    /// If `next` fails, the claim is undone in its place.
    perishable: bool,
    /// A passing failure is not reported before this.
    insist_until: Moment,
    caller: Caller<R>,
}

/// Whoever waits for a write: its caller if it is still there, and `Client::shutdown`.
struct Caller<R> {
    reply: Option<oneshot::Sender<Result<Cell<R>>>>,
    chore: Option<Chore>,
}

impl<R> Caller<R> {
    fn tell(&mut self, result: Result<Cell<R>>) {
        if let Some(reply) = self.reply.take() {
            let _ = reply.send(result);
        }
        self.chore = None;
    }
}

impl<R: Claimable> Hold<R> {
    pub(super) fn new(
        link: Arc<Link>,
        desk: Arc<Desk<R>>,
        cell: Cell<R>,
        lease: Arc<Lease>,
        Bid { id, stake, .. }: Bid<R>,
    ) -> Self {
        let claimed = cell.record().filter(|record| carries(*record, id)).cloned().unwrap_or(stake.claimed);
        let (sender, ending) = oneshot::channel();
        desk.begin_hold(id);
        let keeper = Keeper { link: link.clone(), desk, cells: [cell], lease: lease.clone(), id };
        link.host.spawn(keeper.run(ending, stake.undone));
        Self {
            unstarted: Some(link.host.chore()),
            link,
            lease,
            claimed,
            if_dropped: None,
            keeper: Some(sender),
        }
    }

    pub(crate) fn lease(&self) -> &Arc<Lease> {
        &self.lease
    }

    /// The record as it was claimed.
    pub(crate) fn claimed(&self) -> &R {
        &self.claimed
    }

    /// The work begins. From now on a drop writes `if_dropped`, if there is one.
    pub(crate) fn start(&mut self, if_dropped: Option<R>) {
        self.if_dropped = if_dropped;
        self.unstarted = None;
    }

    /// Ends the claim as if it had never been made.
    pub(crate) async fn undo(self) -> Result<()> {
        let ending = self.ending(None);
        self.end_with(ending).await.map(drop)
    }

    /// Replaces the claim by `next`, along with `data`. That needs no live lease, only that nobody
    /// has touched the claim. After a failure the client goes on trying in the background; but
    /// where there was `data`, it undoes the claim instead.
    pub(crate) async fn end(self, next: R, data: Vec<Write>) -> Result<Cell<R>> {
        let ending = Ending { data, ..self.ending(Some(next)) };
        self.end_with(ending).await
    }

    /// As [`end`](Self::end), for a `next` that must not be written late: a failure undoes the claim.
    pub(crate) async fn end_or_undo(self, next: R) -> Result<Cell<R>> {
        let ending = Ending { perishable: true, ..self.ending(Some(next)) };
        self.end_with(ending).await
    }

    /// As [`end`](Self::end), and sits out an outage while the lease lasts.
    pub(crate) async fn end_insisting(self, next: R) -> Result<Cell<R>> {
        let until = self.lease.deadline().unwrap_or_default().min(self.link.host.after(INSIST));
        let ending = Ending { insist_until: until, ..self.ending(Some(next)) };
        self.end_with(ending).await
    }

    fn ending(&self, next: Option<R>) -> Ending<R> {
        let caller = Caller { reply: None, chore: Some(self.link.host.chore()) };
        Ending { next, data: Vec::new(), perishable: false, insist_until: Moment::ZERO, caller }
    }

    async fn end_with(mut self, mut ending: Ending<R>) -> Result<Cell<R>> {
        let (reply, answer) = oneshot::channel();
        ending.caller.reply = Some(reply);
        self.hand_over(ending);
        answer.await.unwrap_or_else(|_| Err(runtime_gone()))
    }

    fn hand_over(&mut self, ending: Ending<R>) {
        if let Some(keeper) = self.keeper.take() {
            self.lease.end(LossReason::Released);
            let _ = keeper.send(ending);
        }
    }
}

impl<R: Claimable> Drop for Hold<R> {
    fn drop(&mut self) {
        let next = self.if_dropped.take();
        self.hand_over(self.ending(next));
    }
}

struct Keeper<R> {
    link: Arc<Link>,
    desk: Arc<Desk<R>>,
    cells: [Cell<R>; 1],
    lease: Arc<Lease>,
    id: Uid,
}

impl<R: Claimable> Keeper<R> {
    async fn run(mut self, ending: oneshot::Receiver<Ending<R>>, undone: R) {
        // Abandoning a renewal does no harm: it expects the same version as the ending does.
        let ending = tokio::select! {
            biased;
            ending = ending => ending,
            never = self.keep_renewing() => match never {},
        };
        let Ok(Ending { mut next, data, perishable, insist_until, mut caller }) = ending else { return };
        let mut data_error = None;
        if !data.is_empty() {
            match self.replace(next.as_ref().unwrap_or(&undone), data).await {
                Ok(cell) => return self.report(&mut caller, Ok(cell)),
                Err(error) => (next, data_error) = (None, Some(error)),
            }
        } else if perishable && let Some(next) = next.take() {
            let result = self.replace(&next, Vec::new()).await;
            let is_over = matches!(result, Ok(_) | Err(Error::Lost { .. }));
            self.report(&mut caller, result);
            if is_over {
                return;
            }
        }
        let next = next.unwrap_or(undone);
        let mut outage = Outage::new(&self.link);
        loop {
            let result = self.replace(&next, Vec::new()).await;
            let passing = result.as_ref().is_err_and(may_pass);
            if caller.chore.is_some() && !(passing && self.link.host.now() < insist_until) {
                // Trying to undo the claim can show that the data did land.
                let landed = self.cells[0].record().is_some_and(|record| record.was_completed_by(self.id));
                self.report(&mut caller, data_error.take().filter(|_| !landed).map_or(result, Err));
            }
            if !passing || !outage.sit_out(&self.link).await {
                return;
            }
        }
    }

    fn report(&self, caller: &mut Caller<R>, result: Result<Cell<R>>) {
        self.desk.end_hold(self.id);
        caller.tell(result);
    }

    async fn keep_renewing(&mut self) -> Infallible {
        let (lease, host) = (self.lease.clone(), self.link.host.clone());
        let renewals = async {
            loop {
                host.sleep_until(lease.renew_at()).await;
                if let Err(error) = self.renew().await {
                    lease.renewal_failed(&error);
                    host.sleep(PAUSE.min(lease.length() / 10)).await;
                }
                if lease.check().is_err() {
                    break;
                }
            }
        };
        tokio::select! {
            biased;
            _ = lease.lost() => {}
            () = renewals => {}
        }
        std::future::pending().await
    }

    async fn renew(&mut self) -> Result<()> {
        let Self { link, cells, lease, id, .. } = self;
        let told = lease.clone();
        let how = Update {
            on_trouble: Some(Box::new(move |cause| told.renewal_failed(&cause))),
            haste: lease.deadline().map_or(Haste::None, Haste::Renewal),
            urgent: true,
            ..Update::default()
        };
        let decide = |view: &View<'_, R>| {
            let mut next = view.cells[0].record().filter(|record| carries(*record, *id)).cloned();
            if let Some(claim) = next.as_mut().and_then(R::claim_mut) {
                claim.renewed = Stamp::THIS_WRITE;
            }
            Ok(put_or_confirm(view, next))
        };
        match link.update(cells, how, decide).await?.sent {
            Some(sent) => lease.renewed(sent, lease.length()),
            None => lease.end(LossReason::Revoked),
        }
        Ok(())
    }

    /// Writes `next` over this claim, and shows the waiters in this client what came of it.
    async fn replace(&mut self, next: &R, data: Vec<Write>) -> Result<Cell<R>> {
        let Self { link, desk, cells, lease, id } = self;
        let (ticket, haste) = (desk.ticket(), Haste::Until(link.host.after(lease.length())));
        let decide = |view: &View<'_, R>| {
            let ours = view.cells[0].record().is_some_and(|record| carries(record, *id));
            Ok(put_or_confirm(view, ours.then(|| next.clone())))
        };
        let outcome =
            link.update(cells, Update { data, haste, urgent: true, ..Update::default() }, decide).await?;
        let cell = cells[0].clone();
        desk.publish(Sight { ticket, cell: Ok(cell.clone()), next_look: Moment::ZERO });
        // An earlier try may have landed after it had given up.
        match outcome.sent.is_some() || cell.record().is_some_and(|record| record.was_completed_by(*id)) {
            true => Ok(cell),
            false => Err(lease.error(LossReason::Revoked)),
        }
    }
}

/// Undoes, or shuts out, claims whose writes got no answer. Nobody holds them, and one that
/// stayed would look like work that died half-way.
pub(super) fn withdraw<R: Claimable>(link: Arc<Link>, cell: Cell<R>, bids: Vec<Bid<R>>) {
    let mut chore = Some(link.host.chore());
    link.host.clone().spawn(async move {
        let decide = |view: &View<'_, R>| {
            let cell = &view.cells[0];
            let concerns = |bid: &&Bid<R>| {
                cell.version() == bid.base || cell.record().is_some_and(|record| carries(record, bid.id))
            };
            Ok(put_or_confirm(view, bids.iter().find(concerns).map(|bid| bid.stake.undone.clone())))
        };
        let (mut cells, mut outage) = ([cell], Outage::new(&link));
        while link.update(&mut cells, Update::default(), &decide).await.is_err_and(|error| may_pass(&error)) {
            chore.take();
            if !outage.sit_out(&link).await {
                break;
            }
        }
    });
}

fn carries<R: Claimable>(record: &R, id: Uid) -> bool {
    record.claim().is_some_and(|claim| claim.id == id)
}

/// Writes `next`. Having nothing to write counts only on a record that was just read.
fn put_or_confirm<R>(view: &View<'_, R>, next: Option<R>) -> Decision<R, ()> {
    match next {
        Some(next) => Decision::Write(vec![Change::Put(next)], ()),
        None if view.fresh => Decision::Keep(()),
        None => Decision::Read,
    }
}

fn may_pass(error: &Error) -> bool {
    matches!(error, Error::Unavailable(_) | Error::OutcomeUnknown(_))
}

/// Spaces out the updates that tell the store, once it is back, how a claim ended.
struct Outage {
    began: Moment,
}

impl Outage {
    fn new(link: &Link) -> Self {
        Self { began: link.host.now() }
    }

    /// Whether to try again.
    async fn sit_out(&mut self, link: &Link) -> bool {
        let lasted = link.host.now().saturating_sub(self.began);
        link.host.sleep(PAUSE.max(lasted / 10)).await;
        lasted < LINGER
    }
}
