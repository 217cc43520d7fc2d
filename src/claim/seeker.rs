//! Claiming a record, or waiting for whoever has.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::desk::{Desk, Sight};
use super::hold::{Hold, withdraw};
use super::{Claim, Claimable, Stake, Want, runtime_gone};
use crate::host::{Moment, Uid};
use crate::lease::Lease;
use crate::store::{Cell, Change, Decision, Haste, Link, Outcome, Stamp, Update, View, since};
use crate::{Error, Result};

const MIN_POLL: Duration = Duration::from_millis(10);
pub(crate) const MAX_POLL: Duration = Duration::from_millis(500);
/// A holder in this client wakes its waiters, so they look only in case it has lost its claim.
const LOCAL_POLL: Duration = Duration::from_secs(10);
/// How many claims in a row may be over by the time their reply arrives.
const LATE_GRANTS: u32 = 3;

/// Who claims, where, and for how long at a time.
#[derive(Clone)]
pub(crate) struct Terms {
    pub(crate) link: Arc<Link>,
    pub(crate) owner: Arc<str>,
    /// The caller's key, for messages.
    pub(crate) name: String,
    pub(crate) lease: Duration,
}

/// What a look came to. The times are the store's.
pub(crate) enum Found<R: Claimable> {
    Answer(R, Timestamp),
    Busy(R, Timestamp),
    Won(Hold<R>),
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
        let cell = self.errand.terms.link.read(self.errand.desk.key().clone()).await?;
        self.next_look = self.errand.next_look(&cell);
        let found = self.errand.judge(&cell);
        self.guess = Some(cell);
        match found {
            Some(found) => Ok(found),
            None => self.look().await,
        }
    }

    /// Claims the record if it can. Dropping the future gives up any claim that it still wins.
    pub(crate) async fn look(&mut self) -> Result<Found<W::Record>> {
        let mut late_grants = 0;
        loop {
            match self.take_turn().await? {
                Found::Won(hold) => match hold.lease().check() {
                    Ok(()) => return Ok(Found::Won(hold)),
                    Err(lost) => {
                        hold.undo().await.or_else(|error| match error {
                            Error::Lost { .. } => Ok(()),
                            other => Err(other.into_failure()),
                        })?;
                        late_grants += 1;
                        if late_grants == LATE_GRANTS {
                            return Err(lost);
                        }
                    }
                },
                other => return Ok(other),
            }
        }
    }

    /// After [`Found::Busy`], waits until another look is worth its while.
    pub(crate) async fn pause(&mut self) {
        let Errand { desk, terms, .. } = &self.errand;
        terms.link.host.before(self.next_look, desk.changed(&mut self.changes_seen)).await;
    }

    async fn take_turn(&mut self) -> Result<Found<W::Record>> {
        let desk = self.errand.desk.clone();
        let turn = desk.turn.clone().lock_owned().await;
        if let Some(sight) = desk.latest() {
            if sight.ticket > self.ticket {
                (self.ticket, self.next_look) = (sight.ticket, sight.next_look);
                if let Some(found) = self.errand.judge(sight.cell.as_ref().map_err(Error::clone)?) {
                    return Ok(found);
                }
                self.guess = None;
            }
            self.guess = self.guess.take().or(sight.cell.ok());
        }
        let guess = self.guess.take().unwrap_or_else(|| Cell::new(desk.key().clone()));
        let (errand, ticket) = (self.errand.clone(), desk.ticket());
        let asked = self.errand.terms.link.host.finish(async move {
            let _turn = turn;
            errand.ask(guess, ticket).await
        });
        let (found, next_look) = asked.await.ok_or_else(|| runtime_gone().into_failure())??;
        (self.ticket, self.next_look) = (ticket, next_look);
        Ok(found)
    }
}

#[derive(Clone)]
struct Errand<W: Want> {
    desk: Arc<Desk<W::Record>>,
    terms: Terms,
    want: W,
}

/// A write that tried to claim.
pub(super) struct Bid<R> {
    pub(super) id: Uid,
    /// The version that it would replace.
    pub(super) base: Option<u64>,
    pub(super) stake: Stake<R>,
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
                let stake = self.want.stake(cell.record(), claim);
                let change = Change::Put(stake.claimed.clone());
                bids.push(Bid { id, base: cell.version(), stake });
                Decision::Write(vec![change], Verdict::Claimed(bids.len() - 1))
            }
        }
    }

    /// One update, whose result the other callers get to see.
    async fn ask(self, guess: Cell<W::Record>, ticket: u64) -> Result<(Found<W::Record>, Moment)> {
        let Terms { link, name, lease: length, .. } = &self.terms;
        let (mut cells, mut bids) = ([guess], Vec::new());
        let how = Update { haste: Haste::Until(link.host.after(*length)), ..Update::default() };
        let updated = link.update(&mut cells, how, |view| Ok(self.decide(view, &mut bids))).await;
        let [cell] = cells;
        let found = match updated {
            Ok(Outcome { value: Verdict::Stands(found), .. }) => found,
            Ok(Outcome { value: Verdict::Claimed(index), sent }) => {
                let lease = Lease::new(link.host.clone(), name.clone(), sent.unwrap_or_default(), *length);
                let bid = bids.swap_remove(index);
                Found::Won(Hold::new(link.clone(), self.desk.clone(), cell.clone(), lease, bid))
            }
            Err(error) => {
                if matches!(error, Error::OutcomeUnknown(_)) {
                    withdraw(link.clone(), cell, bids);
                }
                let error = error.into_failure();
                self.desk.publish(Sight { ticket, cell: Err(error.clone()), next_look: Moment::ZERO });
                return Err(error);
            }
        };
        let next_look = self.next_look(&cell);
        self.desk.publish(Sight { ticket, cell: Ok(cell), next_look });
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
