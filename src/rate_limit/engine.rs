//! Takes calls to the store. A key has one update under way at a time, and the calls that arrive
//! meanwhile share the next.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::known::{Known, Memory, TRUSTED};
use super::pace::{Round, TICK};
use super::quota::{Algorithm, Quota};
use super::usage::{GRACE, Ruling, Standing, Usage};
use super::{Decision, KIND};
use crate::claim::runtime_gone;
use crate::store::{self, Cell, Change, Key, Link, Update, View, since};
use crate::{Error, Result};

/// Which Redis server, or `None` for the client's own store.
type Place = Option<[u8; 32]>;

/// What all the limiters and counters of one client share.
#[derive(Default)]
pub(crate) struct Registry(Mutex<BTreeMap<Place, Arc<Engine>>>);

impl Registry {
    pub(super) fn engine(&self, place: Place, link: impl FnOnce() -> Arc<Link>) -> Arc<Engine> {
        let new = || Arc::new(Engine { link: link(), memory: Memory::default(), inboxes: Mutex::default() });
        self.0.lock().entry(place).or_insert_with(new).clone()
    }
}

/// A record, as one quota reads it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Slot {
    pub(super) record: String,
    pub(super) quota: Quota,
}

pub(super) struct Engine {
    link: Arc<Link>,
    memory: Memory,
    /// One for each running [`Driver`]. Never iterated.
    inboxes: Mutex<HashMap<Slot, Inbox>>,
}

#[derive(Default)]
struct Inbox {
    calls: Vec<Call>,
    bell: Arc<Notify>,
}

struct Call {
    cost: u64,
    waits: bool,
    reply: oneshot::Sender<Result<Decision>>,
}

impl Call {
    /// A caller that has gone takes nothing.
    fn live_cost(&self) -> u64 {
        if self.reply.is_closed() { 0 } else { self.cost }
    }

    fn answer(self, answer: Result<Decision>) {
        let _ = self.reply.send(answer);
    }
}

impl Engine {
    /// A call that `waits` is never refused.
    pub(super) async fn ask(self: &Arc<Self>, slot: Slot, cost: u64, waits: bool) -> Result<Decision> {
        let known = self.memory.get(&slot).filter(|_| !waits);
        if let Some(refusal) = known.and_then(|known| known.refusal(self.link.host.now(), cost, waits)) {
            return Ok(refusal);
        }
        let (reply, answer) = oneshot::channel();
        if let Some(driver) = self.enqueue(slot, Call { cost, waits, reply }) {
            self.link.host.spawn(driver.run());
        }
        answer.await.unwrap_or_else(|_| Err(runtime_gone()))
    }

    /// Returns a driver if the slot has none yet.
    fn enqueue(self: &Arc<Self>, slot: Slot, call: Call) -> Option<Driver> {
        let mut inboxes = self.inboxes.lock();
        if let Some(inbox) = inboxes.get_mut(&slot) {
            inbox.calls.push(call);
            inbox.bell.notify_one();
            return None;
        }
        let bell = Arc::new(Notify::new());
        inboxes.insert(slot.clone(), Inbox { calls: vec![call], bell: bell.clone() });
        Some(Driver {
            engine: self.clone(),
            known: self.memory.get(&slot),
            slot,
            bell,
            checks: Vec::new(),
            waiters: VecDeque::new(),
            waiters_swept: 0,
            retired: false,
        })
    }
}

/// The task that serves one slot for as long as it has callers. None of them can cancel an update.
struct Driver {
    engine: Arc<Engine>,
    slot: Slot,
    bell: Arc<Notify>,
    known: Option<Arc<Known>>,
    checks: Vec<Call>,
    waiters: VecDeque<Call>,
    /// How many waiters were left when the cancelled ones were last removed.
    waiters_swept: usize,
    retired: bool,
}

impl Driver {
    async fn run(mut self) {
        let host = self.engine.link.host.clone();
        while self.await_work().await {
            self.rest().await;
            let chore = host.chore();
            let answered = match self.update().await {
                Ok((ruling, known)) => self.settle(&ruling, known),
                Err(error) => self.fail(&error),
            };
            drop(chore);
            // Callers in a loop come straight back. Without a moment for that, they would split
            // into two groups that take turns.
            match &self.known {
                Some(known) if answered > 1 && known.round_trip() >= 4 * TICK => host.sleep(TICK).await,
                _ if answered > 1 => tokio::task::yield_now().await,
                _ => {}
            }
        }
    }

    /// Returns once a call needs the store, or `false` when no call is left.
    async fn await_work(&mut self) -> bool {
        let host = self.engine.link.host.clone();
        loop {
            self.collect();
            if !self.checks.is_empty() {
                return true;
            }
            let Some(head) = self.waiters.front_mut() else {
                let mut inboxes = self.engine.inboxes.lock();
                self.retired = inboxes[&self.slot].calls.is_empty();
                if self.retired {
                    inboxes.remove(&self.slot);
                    return false;
                }
                continue;
            };
            let refusal = self.known.as_ref().and_then(|known| known.refusal(host.now(), head.cost, true));
            let Some(refusal) = refusal else { return true };
            tokio::select! {
                biased;
                () = self.bell.notified() => {}
                () = head.reply.closed() => {}
                () = host.sleep(refusal.retry_after().min(TRUSTED)) => {}
            }
        }
    }

    /// Empties the inbox, and answers the checks that the last round has made hopeless.
    fn collect(&mut self) {
        let calls =
            self.engine.inboxes.lock().get_mut(&self.slot).map(|inbox| std::mem::take(&mut inbox.calls));
        let now = self.engine.link.host.now();
        for call in calls.into_iter().flatten().filter(|call| !call.reply.is_closed()) {
            if call.waits {
                self.waiters.push_back(call);
            } else if let Some(refusal) =
                self.known.as_ref().and_then(|known| known.refusal(now, call.cost, false))
            {
                call.answer(Ok(refusal));
            } else {
                self.checks.push(call);
            }
        }
        while self.waiters.pop_front_if(|call| call.reply.is_closed()).is_some() {}
        if self.waiters.len() > 2 * self.waiters_swept {
            self.waiters.retain(|call| !call.reply.is_closed());
            self.waiters_swept = self.waiters.len();
        }
    }

    /// Leaves the gap for other processes that the last round made due.
    async fn rest(&mut self) {
        let host = self.engine.link.host.clone();
        if let Some(end) =
            self.known.as_ref().map(|known| known.pace.rest_until).filter(|end| *end > host.now())
        {
            host.sleep_until(end).await;
            self.collect();
        }
    }

    async fn update(&self) -> Result<(Ruling, Known)> {
        let (link, quota) = (&*self.engine.link, self.slot.quota);
        let key = Key::new(KIND, &self.slot.record);
        let mut cells =
            [self.known.as_ref().map_or_else(|| Cell::new(key.clone()), |known| known.cell.clone())];
        let pace = self.known.as_ref().map(|known| known.pace).unwrap_or_default();
        let started = link.host.now();
        let guesses = link.knows_store_time() && !pace.is_shared();
        let mut round =
            Round { started, asked: started, answered: started, met_others: false, races_lost: 0 };
        let how = Update { contended: pace.is_shared(), ..Update::default() };
        let outcome = link.update(&mut cells, how, |view| {
            round.met_others |=
                self.known.as_ref().is_some_and(|known| known.cell.version() != view.cells[0].version());
            round.races_lost = view.conflicts.saturating_sub(guesses.into());
            let step = if view.fresh || guesses { self.decide(view)? } else { store::Decision::Read };
            if !matches!(step, store::Decision::Keep(_)) {
                round.asked = link.host.now();
            }
            Ok(step)
        });
        let ruling = outcome.await?.value;
        round.answered = link.host.now();
        let [cell] = cells;
        let time = cell.time().unwrap_or(ruling.time);
        let delay = since(ruling.time, time);
        if quota.algorithm != Algorithm::Counter && ruling.record.is_some() && delay > GRACE {
            return Err(Error::Unavailable(format!(
                "a write to {key} took {delay:.0?}, and may expire too soon to count"
            )));
        }
        let (standing, pace) =
            (Standing::new(quota, cell.record(), time), pace.after(&round, |most| link.host.jitter(most)));
        Ok((ruling, Known { cell, standing, time, asked: round.asked, answered: round.answered, pace }))
    }

    fn decide(&self, view: &View<'_, Usage>) -> Result<store::Decision<Usage, Ruling>> {
        let (cell, quota) = (&view.cells[0], self.slot.quota);
        // A limiter goes on: at worst it wastes the permits that it takes twice.
        if view.untraceable && quota.algorithm == Algorithm::Counter {
            let key = cell.key();
            return Err(Error::OutcomeUnknown(format!(
                "{key} changed too often to tell whether an unanswered addition landed"
            )));
        }
        let Some(now) = cell.time().max(self.engine.link.store_time()) else {
            return Ok(store::Decision::Read);
        };
        let (waiters, checks) =
            (self.waiters.iter().map(Call::live_cost), self.checks.iter().map(Call::live_cost));
        let ruling = Standing::new(quota, cell.record(), now).rule(now, waiters, checks);
        // A commit confirms a guess of the record, but only a read confirms the time of a refusal.
        Ok(match ruling.record.clone() {
            Some(record) if view.fresh || !ruling.checks.contains(&None) => {
                store::Decision::Write(vec![Change::Put(record)], ruling)
            }
            None if view.fresh => store::Decision::Keep(ruling),
            _ => store::Decision::Read,
        })
    }

    /// Answers the calls of a round, and returns how many there were.
    fn settle(&mut self, ruling: &Ruling, known: Known) -> usize {
        let (standing, time) = ruling.aftermath(self.slot.quota, known.cell.record());
        let known = self.known.insert(Arc::new(known));
        self.engine.memory.put(&self.slot, known.clone());
        let admission = standing.admission(time);
        self.waiters.drain(..ruling.waiters).for_each(|call| call.answer(Ok(admission)));
        let mut spent_after: u64 = ruling.checks.iter().flatten().sum();
        for (call, taken) in self.checks.drain(..).zip(&ruling.checks) {
            spent_after -= taken.unwrap_or(0);
            let decision = match taken {
                Some(_) => Decision { remaining: admission.remaining + spent_after, ..admission },
                None => standing.refusal(time, call.cost),
            };
            call.answer(Ok(decision));
        }
        ruling.waiters + ruling.checks.len()
    }

    fn fail(&mut self, error: &Error) -> usize {
        self.known = None;
        self.engine.memory.forget(&self.slot);
        self.checks
            .drain(..)
            .chain(self.waiters.drain(..))
            .map(|call| call.answer(Err(error.clone())))
            .count()
    }
}

impl Drop for Driver {
    /// A client in memory can outlive a runtime. The next caller must then start a new driver.
    fn drop(&mut self) {
        if !self.retired {
            self.engine.inboxes.lock().remove(&self.slot);
        }
    }
}
