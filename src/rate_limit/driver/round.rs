//! One round of a rate-limited key: a single conditional write that takes the permits of all its queued
//! calls. If other clients keep winning that race, the round first queues for a turn at the key.

use std::cell::LazyCell;

use super::Driver;
use crate::host::Moment;
use crate::rate_limit::call::Call;
use crate::rate_limit::last_seen::LastSeen;
use crate::rate_limit::quota::Algorithm;
use crate::rate_limit::turns::{Rivals, Round, Turns};
use crate::rate_limit::usage::{Allocation, Balance, GRACE, KIND, UsageRecord};
use crate::store::{self, Cell, Key, Update, View, since};
use crate::{Error, Guard, Result};

impl Driver {
    /// Allocates permits to the queued calls, after waiting for a turn if other clients are in the way.
    pub(super) async fn round(&mut self) -> Result<(Allocation, LastSeen)> {
        let (engine, quota) = (self.engine.clone(), self.quota_key.quota);
        let (host, key) = (&engine.link.host, Key::new(KIND, &self.quota_key.record));
        // Calls that arrived during a failed round have sent nothing yet, so they may fail quickly like
        // new ones.
        if self.outage.has_begun() {
            engine.link.fail_if_down().await?;
        }
        let (mut cells, mut rivals) = (vec![Cell::new(key.clone())], Rivals::default());
        let (resets, resets_seen) = (self.all_resets.clone(), self.all_resets.count());
        if let Some(seen) = self.seen.clone() {
            (cells[0], rivals) = (seen.cell.clone(), seen.rivals.clone());
            if engine.turns.is_none() {
                let rest = rivals.rest(seen.round_trip(), |most| host.jitter(most));
                host.sleep((seen.answered + rest).saturating_sub(host.now())).await;
                self.collect();
            }
        }
        let (mut round, mut turn) = (Round { started: host.now(), queued: 0 }, None);
        let (allocation, asked) = loop {
            if let Some(done) = self.update(&mut cells, &mut rivals, round, turn.take()).await? {
                break done;
            } else if let Some(turns) = &engine.turns {
                turn = tokio::select! {
                    biased;
                    turn = turns.take(key.name().unwrap_or_default()) => turn,
                    never = self.end_waits_in_queue(&key) => never,
                };
                round.queued += 1;
            }
        };
        let (cell, answered) = (cells.swap_remove(0), host.now());
        if let (true, Some(turns)) = (rivals.count_round(round.started, answered), &engine.turns) {
            turns.probe(&self.quota_key.record, &rivals);
        }
        let time = cell.time().unwrap_or(allocation.time);
        let delay = since(allocation.time, time);
        if quota.algorithm != Algorithm::Counter && allocation.record.is_some() && delay > GRACE {
            return Err(Error::Unavailable(
                format!("a write to {key} took {delay:.0?}, and may expire too soon to count").into(),
            ));
        }
        let balance = Balance::new(quota, cell.record(), time);
        Ok((allocation, LastSeen { cell, balance, time, asked, answered, rivals, resets, resets_seen }))
    }

    /// One run of the update loop. Returns the allocation and when its last request was sent, or `None`
    /// if nothing was written and the round has to queue for a turn.
    async fn update(
        &mut self,
        cells: &mut Vec<Cell<UsageRecord>>,
        rivals: &mut Rivals,
        round: Round,
        turn: Option<Guard>,
    ) -> Result<Option<(Allocation, Moment)>> {
        let (link, has_turns) = (self.engine.link.clone(), self.engine.turns.is_some());
        let (contended, mut asked, mut is_in_use) = (rivals.share_the_key(), link.host.now(), false);
        if contended {
            let mutex = (has_turns && round.queued == 0).then(|| Turns::key(&self.quota_key.record));
            let keys: Vec<_> = [cells[0].key().clone()].into_iter().chain(mutex).collect();
            let found = link.lookup(&keys).await?;
            cells[0] = Cell::from_reading(cells[0].key().clone(), &found[0])?;
            is_in_use = found.get(1).is_some_and(|mutex| mutex.stored.is_some());
        }
        // Calls that arrived while the round queued share its write. They may be younger than the read
        // above, so that read cannot justify refusing them.
        let mut is_fresh = contended && round.queued == 0;
        if round.queued > 0 {
            self.collect();
        }
        let guesses = link.knows_store_time();
        // Backing off during a turn would waste it. On Redis, which has no turns, it would leave the key
        // to the last winner.
        let how = Update { contended, skips_backoff: turn.is_some() || !has_turns, ..Update::default() };
        let turn = turn.filter(|_| !round.hands_over_early(link.host.now(), link.round_trip()));
        let mut conflicts = 0;
        let outcome = link.update(cells, how, |view| {
            let view = &View { fresh: std::mem::take(&mut is_fresh) || view.fresh, ..*view };
            let version = view.cells[0].version();
            let races_lost = view.conflicts.saturating_sub((guesses && !contended).into());
            if races_lost > 0 || self.seen.as_ref().is_some_and(|seen| seen.cell.version() != version) {
                rivals.note_rival(round.queued > 0);
            }
            if view.conflicts > std::mem::replace(&mut conflicts, view.conflicts) && races_lost > 0 {
                self.end_waits_behind_rivals(&view.cells[0]);
            }
            // Nothing can stop an unanswered insert from landing late, so the update may not break off
            // before the record exists.
            let may_queue = has_turns && version.is_some() && !turn.as_ref().is_some_and(Guard::is_held);
            let queues = may_queue && round.should_queue(link.host.now(), is_in_use, races_lost);
            let step = match if view.fresh || guesses { self.decide(view)? } else { store::Decision::Read } {
                store::Decision::Put(..) if queues => store::Decision::Keep(None),
                step => step.map(Some),
            };
            if !matches!(step, store::Decision::Keep(_)) {
                asked = link.host.now();
            }
            Ok(step)
        });
        Ok(outcome.await?.value.map(|allocation| (allocation, asked)))
    }

    fn decide(&self, view: &View<'_, UsageRecord>) -> Result<store::Decision<UsageRecord, Allocation>> {
        let (cell, quota) = (&view.cells[0], self.quota_key.quota);
        // An unanswered write may have landed. A limiter can write again: at worst it wastes permits. But
        // a counter would count twice, and a second reset would give back what others have taken since
        // the first.
        let is_reset = !self.resets.is_empty();
        if view.untraceable && (is_reset || quota.algorithm == Algorithm::Counter) {
            let (key, write) = (cell.key(), if is_reset { "reset" } else { "addition" });
            return Err(Error::OutcomeUnknown(
                format!("{key} changed too often to tell whether an unanswered {write} landed").into(),
            ));
        }
        let Some(now) = cell.time().max(self.engine.link.store_time()) else {
            return Ok(store::Decision::Read);
        };
        let (waiters, checks) =
            (self.waiters.iter().map(Call::live_cost), self.checks.iter().map(Call::live_cost));
        let mut allocation =
            Balance::new(quota, cell.record().filter(|_| !is_reset), now).allocate(now, waiters, checks);
        if is_reset && cell.record().is_some() {
            allocation.record.get_or_insert(UsageRecord::NONE);
        }
        // An admission may rest on a guess, which the commit checks. A refusal also depends on the
        // store's time, so it needs a fresh read.
        Ok(match allocation.record.clone() {
            Some(record) if view.fresh || !allocation.checks.contains(&None) => {
                store::Decision::Put(record, allocation)
            }
            None if view.fresh => store::Decision::Keep(allocation),
            _ => store::Decision::Read,
        })
    }

    /// While this client queues for its turn, refuses the waiters that fall due. It reads the record for
    /// that, which also tells a long queue from an outage.
    async fn end_waits_in_queue<T>(&mut self, key: &Key) -> T {
        let link = self.engine.link.clone();
        loop {
            self.collect();
            if link.host.before(self.next_due, self.inbox.wake.notified()).await.is_some() {
                continue;
            }
            match link.read(key.clone()).await {
                Ok(cell) => self.end_waits_behind_rivals(&cell),
                Err(_) => return std::future::pending().await,
            }
        }
    }

    /// Refuses the waiters that are due while other clients keep the key busy. `cell` has just been read.
    ///
    /// They stay in the queue, because an unanswered write may yet turn out to have landed, and its
    /// allocation refers to the waiters by position.
    fn end_waits_behind_rivals(&mut self, cell: &Cell<UsageRecord>) {
        let (now, time) = (self.engine.link.host.now(), cell.time().expect("it has just been read"));
        let balance = LazyCell::new(|| Balance::new(self.quota_key.quota, cell.record(), time));
        let ahead = self.waiters.iter().find(|call| call.is_live()).map_or(0, |head| head.cost);
        let mut uncollected = self.inbox.calls.lock();
        for call in self.waiters.iter_mut().chain(&mut *uncollected).filter(|call| call.due() <= now) {
            call.answer(Ok(balance.refusal(time, call.cost.max(ahead))));
        }
        let live = self.waiters.iter().filter(|call| call.is_live());
        self.next_due = live.map(Call::due).min().unwrap_or(Moment::MAX);
    }
}
