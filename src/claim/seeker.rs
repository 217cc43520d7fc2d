//! Claiming a record, or waiting for whoever has.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::desk::{Desk, Sight};
use super::hold::{Bid, Hold, Keeper, abandon, withdraw};
use super::{Claim, Claimable, Want, runtime_gone};
use crate::host::Moment;
use crate::lease::Lease;
use crate::outage::{Outage, haste_until, read};
use crate::store::{Cell, Decision, Haste, Link, Outcome, Stamp, Update, View, since};
use crate::{Error, Result};

const MIN_POLL: Duration = Duration::from_millis(10);
pub(crate) const MAX_POLL: Duration = Duration::from_millis(500);
/// A holder in this client wakes its waiters, so they look only in case it has lost its claim.
const LOCAL_POLL: Duration = Duration::from_secs(10);
/// How many claims in a row may be over by the time their reply arrives.
pub(crate) const LATE_GRANTS: u32 = 3;

/// Who claims, where, and for how long at a time.
#[derive(Clone)]
pub(crate) struct Terms {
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
    Won(Hold<R>),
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
pub(crate) struct Seeker<W: Want> {
    errand: Errand<W>,
    changes_seen: u64,
    /// Sights up to this ticket are too old, or have been used.
    ticket: u64,
    /// What this caller read by itself.
    guess: Option<Cell<W::Record>>,
    next_look: Moment,
}

impl<W: Want> Seeker<W> {
    pub(crate) fn new(desk: Arc<Desk<W::Record>>, terms: Terms, want: W) -> Self {
        Self {
            changes_seen: desk.changes(),
            ticket: desk.ticket(),
            guess: None,
            next_look: Moment::ZERO,
            errand: Errand { desk, terms, want },
        }
    }

    /// Reads the record without waiting for a turn, and only then [looks](Self::look), if it must.
    /// That is quicker where the record probably has the answer.
    pub(crate) async fn read_first(&mut self) -> Result<Found<W::Record>> {
        let Errand { desk, terms: Terms { link, deadline, .. }, .. } = &self.errand;
        link.fail_if_down().await?;
        let how = Update { haste: haste_until(&link.host, *deadline), ..Update::default() };
        let cell = read(link, desk.key(), how).await?;
        desk.outage.lock().answered();
        self.next_look = self.errand.next_look(&cell);
        let found = self.judge(&cell);
        self.guess = Some(cell);
        if let Some(found) = found { Ok(found) } else { self.claim().await }
    }

    /// A call's first look: it claims the record if it can. Dropping the future gives up any claim
    /// that it still wins.
    pub(crate) async fn look(&mut self) -> Result<Found<W::Record>> {
        self.errand.terms.link.fail_if_down().await?;
        self.claim().await
    }

    async fn claim(&mut self) -> Result<Found<W::Record>> {
        for _ in 1..LATE_GRANTS {
            match self.take_turn().await.and_then(Found::in_time) {
                Err(Error::Lost { .. }) => {}
                looked => return looked,
            }
        }
        self.take_turn().await?.in_time()
    }

    /// After [`Found::Busy`], looks again once that is worth its while, and through any outage.
    pub(crate) async fn wait(&mut self) -> Result<Found<W::Record>> {
        let (desk, host) = (self.errand.desk.clone(), self.errand.terms.link.host.clone());
        loop {
            match self.look_again().await {
                Err(error) if Outage::explains(&error) => {
                    self.next_look = desk.outage.lock().next_try().max(host.after(MIN_POLL));
                }
                looked => return looked,
            }
        }
    }

    /// As [`wait`](Self::wait), but an outage ends it.
    pub(crate) async fn look_again(&mut self) -> Result<Found<W::Record>> {
        let Errand { desk, terms, .. } = &self.errand;
        terms.link.host.before(self.next_look, desk.changed(&mut self.changes_seen)).await;
        self.claim().await
    }

    /// As [`Outage::error`], for a caller whose time ran out in a [`wait`](Self::wait).
    pub(crate) fn outage(&self, doubt: &str) -> Option<Error> {
        let Errand { desk, terms: Terms { link, .. }, .. } = &self.errand;
        desk.outage.lock().error(link.host.now(), link.round_trip(), doubt)
    }

    /// An abandoned claim says nothing. The caller's own turn withdraws it.
    fn judge(&self, cell: &Cell<W::Record>) -> Option<Found<W::Record>> {
        let is_abandoned =
            |record: &W::Record| self.errand.desk.abandoned.lock().iter().any(|bid| record.carries(bid.id));
        self.errand.judge(cell).filter(|_| !cell.record().is_some_and(is_abandoned))
    }

    async fn take_turn(&mut self) -> Result<Found<W::Record>> {
        let desk = self.errand.desk.clone();
        let turn = desk.turn.clone().lock_owned().await;
        if let Some(sight) = desk.latest() {
            if sight.ticket > self.ticket {
                (self.ticket, self.next_look) = (sight.ticket, sight.next_look);
                if let Some(found) = self.judge(sight.cell.as_ref().map_err(Error::clone)?) {
                    return Ok(found);
                }
                self.guess = None;
            }
            self.guess = self.guess.take().or(sight.cell.ok());
        }
        let guess = self.guess.take().unwrap_or_else(|| Cell::new(desk.key().clone()));
        let (errand, ticket) = (self.errand.clone(), desk.ticket());
        self.ticket = ticket;
        let asked = self.errand.terms.link.host.finish(async move {
            let _turn = turn;
            errand.ask(guess, ticket).await
        });
        let (found, next_look) = asked.await.ok_or_else(|| runtime_gone().into_failure())??;
        self.next_look = next_look;
        Ok(found)
    }
}

#[derive(Clone)]
struct Errand<W: Want> {
    desk: Arc<Desk<W::Record>>,
    terms: Terms,
    want: W,
}

enum Verdict<R: Claimable> {
    Stands(Found<R>),
    /// The bid of this index.
    Claimed(usize),
}

impl<W: Want> Errand<W> {
    /// What `cell` says to this caller; `None` if it is there to be claimed.
    fn judge(&self, cell: &Cell<W::Record>) -> Option<Found<W::Record>> {
        let (record, now) = cell.record().zip(cell.time())?;
        if self.want.is_answered_by(record, now) {
            return Some(Found::Answer(record.clone(), now));
        }
        record.claim().filter(|claim| claim.is_live(now)).map(|_| Found::Busy(record.clone(), now))
    }

    fn decide(
        &self,
        view: &View<'_, W::Record>,
        bids: &mut Vec<Bid<W::Record>>,
    ) -> Decision<W::Record, Verdict<W::Record>> {
        let cell = &view.cells[0];
        match self.judge(cell) {
            Some(found) if view.fresh => Decision::Keep(Verdict::Stands(found)),
            Some(_) => Decision::Read,
            None => {
                let Terms { link, owner, lease, .. } = &self.terms;
                let (id, now) = (link.host.uid(), Stamp::THIS_WRITE);
                let claim = Claim { id, owner: owner.to_string(), lease: *lease, since: now, renewed: now };
                let mut stake = self.want.stake(cell.record(), claim);
                if !link.knows_store_time() {
                    stake.claimed.leave_undated();
                }
                bids.push(Bid { id, base: cell.version(), stake: stake.clone() });
                Decision::Put(stake.claimed, Verdict::Claimed(bids.len() - 1))
            }
        }
    }

    /// One update, whose result the other callers get to see.
    async fn ask(self, guess: Cell<W::Record>, ticket: u64) -> Result<(Found<W::Record>, Moment)> {
        let Self { desk, terms: Terms { link, name, lease: length, deadline, .. }, .. } = &self;
        let (host, mut cells, mut bids) = (&link.host, vec![guess], Vec::new());
        let how =
            || desk.outage.watch(host, haste_until(host, *deadline).min(Haste::Until(host.after(*length))));
        // Otherwise this client could take its own claim for an attempt that died.
        let updated = match withdraw(link, desk, &mut cells, how).await {
            Ok(()) => link.update(&mut cells, how(), |view| Ok(self.decide(view, &mut bids))).await,
            Err(error) => Err(error.into_failure()),
        };
        let (is_in_doubt, updated) =
            (matches!(updated, Err(Error::OutcomeUnknown(_))), updated.map_err(Error::into_failure));
        desk.outage.note(host, &updated);
        let cell = cells.swap_remove(0);
        let found = match updated {
            Ok(Outcome { value: Verdict::Stands(found), .. }) => found,
            Ok(Outcome { value: Verdict::Claimed(index), sent, .. }) => {
                let lease = Lease::new(host.clone(), name.clone(), sent.unwrap_or_default(), *length);
                let (link, desk, cells) = (link.clone(), desk.clone(), vec![cell.clone()]);
                let hold = Hold::new(Keeper { link, desk, cells, lease, bid: bids.swap_remove(index) });
                // Before the other callers get to see it.
                Found::Won(hold).in_time()?
            }
            Err(error) => {
                if is_in_doubt {
                    abandon(link.clone(), desk.clone(), cell, bids);
                }
                desk.publish(Sight { ticket, cell: Err(error.clone()), next_look: Moment::ZERO });
                return Err(error);
            }
        };
        let next_look = self.next_look(&cell);
        desk.publish(Sight { ticket, cell: Ok(cell), next_look });
        Ok((found, next_look))
    }

    /// Soon after a claim was made, and more rarely the longer it lasts.
    fn next_look(&self, cell: &Cell<W::Record>) -> Moment {
        let link = &self.terms.link;
        let pause = cell.record().and_then(Claimable::claim).zip(cell.time()).map(|(claim, now)| {
            let pause = match self.desk.is_held_here(claim.id) {
                true => LOCAL_POLL,
                false => (since(claim.since.or(now), now) / 4).max(link.round_trip()).min(MAX_POLL),
            };
            pause.min(since(now, claim.expires_at(now))).max(MIN_POLL)
        });
        link.host.after(pause.unwrap_or_default())
    }
}
