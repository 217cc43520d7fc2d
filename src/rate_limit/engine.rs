//! Takes calls to the store. A key has one update under way at a time, and the calls that arrive
//! meanwhile share the next.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::known::{Known, Memory, TRUSTED};
use super::quota::{Algorithm, Quota};
use super::usage::{GRACE, Ruling, Standing};
use super::{Decision, KIND};
use crate::host::Moment;
use crate::store::{self, Cell, Change, Key, Link, Update, since};
use crate::{Error, Result};

/// After this long without a reply, the estimate of the store's clock could be off by much of [`GRACE`].
const CLOCK_TRUSTED: Duration = Duration::from_secs(3600);
/// Another process needs a read and a write with none of ours between. So after this many round
/// trips of writing without a break, a client rests for [`REST`] more.
const STINT: u32 = 8;
const REST: u32 = 2;
const WARY_ROUNDS: u8 = 8;
/// The shortest sleep that timers manage.
const TICK: Duration = Duration::from_millis(1);

/// Which Redis server, or `None` for the client's own store.
type Place = Option<[u8; 32]>;

/// What all the limiters and counters of one client share.
#[derive(Default)]
pub(crate) struct Registry(Mutex<BTreeMap<Place, Arc<Engine>>>);

impl Registry {
    pub(super) fn engine(&self, place: Place, link: impl FnOnce() -> Arc<Link>) -> Arc<Engine> {
        let new = || Arc::new(Engine { link: link(), memory: Memory::default(), state: Mutex::default() });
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
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// One for each running [`Driver`]. Never iterated.
    inboxes: HashMap<Slot, Inbox>,
    /// When a round last succeeded.
    heard: Option<Moment>,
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
            tokio::spawn(driver.run());
        }
        let stopped = || Error::OutcomeUnknown("the runtime that sent the request shut down".to_owned());
        answer.await.unwrap_or_else(|_| Err(stopped()))
    }

    /// Returns a driver if the slot has none yet.
    fn enqueue(self: &Arc<Self>, slot: Slot, call: Call) -> Option<Driver> {
        let mut state = self.state.lock();
        if let Some(inbox) = state.inboxes.get_mut(&slot) {
            inbox.calls.push(call);
            inbox.bell.notify_one();
            return None;
        }
        let bell = Arc::new(Notify::new());
        state.inboxes.insert(slot.clone(), Inbox { calls: vec![call], bell: bell.clone() });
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
            let busy_since = self.rest().await;
            let chore = host.chore();
            let answered = match self.update(busy_since).await {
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
                let mut state = self.engine.state.lock();
                self.retired = state.inboxes[&self.slot].calls.is_empty();
                if self.retired {
                    state.inboxes.remove(&self.slot);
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
        let calls = self
            .engine
            .state
            .lock()
            .inboxes
            .get_mut(&self.slot)
            .map(|inbox| std::mem::take(&mut inbox.calls));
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

    /// Leaves a gap for other processes if one is due. Returns when the current stint began.
    async fn rest(&mut self) -> Moment {
        let host = self.engine.link.host.clone();
        let now = host.now();
        let unbroken = |known: &&Arc<Known>| {
            known.wary == 0 && now.saturating_sub(known.answered) < known.round_trip() * REST
        };
        let Some(known) = self.known.as_ref().filter(unbroken) else { return now };
        if now.saturating_sub(known.busy_since) < known.round_trip().max(TICK) * STINT {
            return known.busy_since;
        }
        host.sleep(known.round_trip() * REST).await;
        self.collect();
        host.now()
    }

    async fn update(&self, busy_since: Moment) -> Result<(Ruling, Known)> {
        let (link, quota) = (&*self.engine.link, self.slot.quota);
        let key = || Key::new(KIND, &self.slot.record);
        let mut cells = [self.known.as_ref().map_or_else(|| Cell::new(key()), |known| known.cell.clone())];
        let mut asked = link.host.now();
        let mut wary = self.known.as_ref().map_or(0, |known| known.wary);
        let heard = self.engine.state.lock().heard;
        let may_guess = wary == 0 && heard.is_some_and(|heard| asked.saturating_sub(heard) < CLOCK_TRUSTED);
        let how = Update { contended: wary > 0, ..Update::default() };
        wary = wary.saturating_sub(1);
        let outcome = link.update(&mut cells, how, |view| {
            if view.untraceable && quota.algorithm == Algorithm::Counter {
                return Err(Error::OutcomeUnknown(format!(
                    "{} changed too often to tell whether an unanswered addition landed",
                    key()
                )));
            }
            let cell = &view.cells[0];
            if self.known.as_ref().is_some_and(|known| known.cell.version() != cell.version()) {
                wary = WARY_ROUNDS;
            }
            let now = cell.time().max(link.store_time()).filter(|_| view.fresh || may_guess);
            let ruling = now.map(|now| {
                let (waiters, checks) = (self.waiters.iter(), self.checks.iter());
                Standing::new(quota, cell.record(), now).rule(
                    now,
                    waiters.map(Call::live_cost),
                    checks.map(Call::live_cost),
                )
            });
            // A commit confirms a guess of the record, but only a read confirms the time of a refusal.
            let sure =
                |ruling: &Ruling| view.fresh || (ruling.record.is_some() && !ruling.checks.contains(&None));
            let step = match ruling.filter(sure) {
                None => store::Decision::Read,
                Some(ruling) => match ruling.record.clone() {
                    None => return Ok(store::Decision::Keep(ruling)),
                    Some(record) => store::Decision::Write(vec![Change::Put(record)], ruling),
                },
            };
            asked = link.host.now();
            Ok(step)
        });
        let ruling = outcome.await?.value;
        let [cell] = cells;
        let time = cell.time().unwrap_or(ruling.time);
        let delay = since(ruling.time, time);
        if quota.algorithm != Algorithm::Counter && ruling.record.is_some() && delay > GRACE {
            return Err(Error::Unavailable(format!(
                "a write to {} took {delay:.0?}, and may expire too soon to count",
                key()
            )));
        }
        let standing = Standing::new(quota, cell.record(), time);
        Ok((ruling, Known { cell, standing, time, asked, answered: link.host.now(), busy_since, wary }))
    }

    /// Answers the calls of a round, and returns how many there were.
    fn settle(&mut self, ruling: &Ruling, known: Known) -> usize {
        let (standing, time) = ruling.aftermath(self.slot.quota, known.cell.record());
        let known = self.known.insert(Arc::new(known));
        self.engine.state.lock().heard = Some(known.answered);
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
    /// A client can outlive a runtime. The next caller must then start a new driver.
    fn drop(&mut self) {
        if !self.retired {
            self.engine.state.lock().inboxes.remove(&self.slot);
        }
    }
}
