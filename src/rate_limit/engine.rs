//! Answers the calls of limiters and counters, from memory or through the store. A key has one update under
//! way at a time, and the calls that arrive meanwhile share the next.

use std::cell::LazyCell;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::call::{Call, Verb};
use super::known::{Known, Memory, Resets, Slot};
use super::quota::Algorithm;
use super::turns::{Rivals, Round, Turns};
use super::usage::{GRACE, Ruling, Standing, Usage};
use super::{Decision, KIND};
use crate::error::runtime_gone;
use crate::host::Moment;
use crate::lease::PerKey;
use crate::outage::Outage;
use crate::store::{self, Cell, Key, Link, Update, View, since};
use crate::{Error, Guard, Result};

/// The shortest sleep that timers manage.
const TICK: Duration = Duration::from_millis(1);

/// What an outage keeps a waiter from knowing.
const QUESTION: &str = "the key has its permits";

/// Which Redis server, or `None` for the client's own store.
type Server = Option<[u8; 32]>;

/// What all the limiters and counters of one client share.
#[derive(Default)]
pub(super) struct Registry(Mutex<BTreeMap<Server, Arc<Engine>>>);

impl Registry {
    pub(super) fn engine(
        &self,
        server: Server,
        parts: impl FnOnce() -> (Arc<Link>, Option<Turns>),
    ) -> Arc<Engine> {
        let new = || {
            let (link, turns) = parts();
            Arc::new(Engine { link, turns, memory: Memory::default(), inboxes: PerKey::default() })
        };
        self.0.lock().entry(server).or_insert_with(new).clone()
    }
}

pub(super) struct Engine {
    link: Arc<Link>,
    /// `None` on Redis, which holds no locks.
    turns: Option<Turns>,
    memory: Memory,
    /// One for each running [`Driver`].
    inboxes: PerKey<Slot, Inbox>,
}

#[derive(Default)]
struct Inbox {
    calls: Mutex<Vec<Call>>,
    wake: Notify,
}

impl Engine {
    pub(super) async fn ask(self: &Arc<Self>, slot: Slot, cost: u64, verb: Verb) -> Result<Decision> {
        let known = self.memory.get(&slot).filter(|_| verb != Verb::Reset);
        match self.refusal(known.as_deref(), cost, verb != Verb::Check) {
            Some(refusal) if verb == Verb::Check => Ok(refusal),
            // Boxed, so that a refusal from memory does not have to move a large future.
            refusal => Box::pin(self.ask_store(slot, cost, verb, refusal.is_some())).await,
        }
    }

    async fn ask_store(
        self: &Arc<Self>,
        slot: Slot,
        cost: u64,
        verb: Verb,
        must_wait: bool,
    ) -> Result<Decision> {
        let (link, host) = (&self.link, &self.link.host);
        let (call, answer) = Call::new(cost, verb, host.now());
        if !must_wait {
            link.fail_if_down().await?;
        }
        // The driver ends a wait, so that no permit is wasted. This is for a request that hangs.
        let mut last_request = Outage::default();
        last_request.asked(call.deadline());
        if let Some(driver) = self.enqueue(slot, call) {
            host.spawn(driver.run());
        }
        match host.before(last_request.silent_at(link.round_trip()).unwrap_or(Moment::MAX), answer).await {
            Some(answer) => answer.unwrap_or_else(|_| Err(runtime_gone())),
            None => Err(Error::Unavailable(
                format!("cannot tell in time whether {QUESTION}: the store is not answering").into(),
            )),
        }
    }

    fn refusal(&self, known: Option<&Known>, cost: u64, waits: bool) -> Option<Decision> {
        known?.refusal(self.link.host.now(), cost, waits)
    }

    /// Returns a driver if the slot has none yet.
    fn enqueue(self: &Arc<Self>, slot: Slot, call: Call) -> Option<Driver> {
        let mut is_new = false;
        let start = || {
            is_new = true;
            Arc::default()
        };
        let (inbox, ()) = self.inboxes.enter(&slot, start, |inbox| inbox.calls.lock().push(call));
        if !is_new {
            inbox.wake.notify_one();
            return None;
        }
        Some(Driver {
            engine: self.clone(),
            known: self.memory.get(&slot),
            all_resets: self.memory.resets(&slot),
            slot,
            inbox,
            checks: Vec::new(),
            waiters: VecDeque::new(),
            resets: Vec::new(),
            waiters_swept: 0,
            next_due: Moment::MAX,
            outage: Outage::default(),
        })
    }
}

/// The task that serves one slot for as long as it has callers. None of them can cancel an update.
struct Driver {
    engine: Arc<Engine>,
    slot: Slot,
    inbox: Arc<Inbox>,
    known: Option<Arc<Known>>,
    /// Of the record, under any quota.
    all_resets: Arc<Resets>,
    checks: Vec<Call>,
    waiters: VecDeque<Call>,
    /// They take effect in the next round, before its other calls.
    resets: Vec<Call>,
    /// How many waiters were left when the cancelled ones were last removed.
    waiters_swept: usize,
    /// No waiter is due earlier.
    next_due: Moment,
    outage: Outage,
}

impl Driver {
    async fn run(mut self) {
        let host = self.engine.link.host.clone();
        while self.await_work().await {
            let shutdown_guard = host.delay_shutdown();
            let mut round = self.round().await;
            // After an error too, as the write may have landed.
            if !self.resets.is_empty() {
                self.all_resets.add();
                round.iter_mut().for_each(|(_, known)| known.resets_seen += 1);
            }
            let answered = match round {
                Ok((ruling, known)) => self.settle(&ruling, known),
                Err(error) => self.fail(&error),
            };
            drop(shutdown_guard);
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
        let (engine, resets) = (self.engine.clone(), self.all_resets.clone());
        let (link, host) = (&engine.link, &engine.link.host);
        loop {
            let reset = resets.next();
            self.collect();
            self.end_overdue_waits();
            if !self.checks.is_empty() || !self.resets.is_empty() {
                return true;
            }
            let Some(head) = self.waiters.front() else {
                if engine.inboxes.retire(&self.slot, &self.inbox, || self.inbox.calls.lock().is_empty()) {
                    return false;
                }
                continue;
            };
            let refusal = engine.refusal(self.known.as_deref(), head.cost, true);
            // A newcomer is owed its answer, or its error, at once.
            let sits_out = self.outage.has_begun() && self.waiters.back().is_some_and(|call| call.is_waiting);
            let pause = match refusal.zip(self.known.as_ref()) {
                Some((refusal, known)) => {
                    refusal.retry_after().min(known.trusted_until().saturating_sub(host.now()))
                }
                None if sits_out => self.outage.next_try().saturating_sub(host.now()),
                None => return true,
            };
            self.mark_waiting();
            // A read probes the store, because a new call can interrupt that, and not a round.
            let probe = async {
                host.sleep(pause).await;
                if sits_out { Some(link.lookup(&[Key::new(KIND, &self.slot.record)]).await) } else { None }
            };
            tokio::select! {
                biased;
                () = self.inbox.wake.notified() => {}
                () = self.waiters[0].ended() => {}
                () = reset, if !sits_out => {}
                () = host.sleep_until(self.next_due) => {}
                read = probe => match read {
                    Some(Ok(_)) => return true,
                    Some(Err(error)) => _ = self.fail(&error),
                    None => {}
                },
            }
        }
    }

    /// Empties the inbox, and answers the checks that the last round has made hopeless.
    fn collect(&mut self) {
        let calls = std::mem::take(&mut *self.inbox.calls.lock());
        for mut call in calls.into_iter().filter(Call::is_live) {
            self.next_due = self.next_due.min(call.due());
            match call.verb {
                Verb::Wait(_) => self.waiters.push_back(call),
                Verb::Reset => self.resets.push(call),
                Verb::Check => match self.engine.refusal(self.known.as_deref(), call.cost, false) {
                    Some(refusal) => call.answer(Ok(refusal)),
                    None => self.checks.push(call),
                },
            }
        }
        while self.waiters.pop_front_if(|call| !call.is_live()).is_some() {}
        if self.waiters.len() > 2 * self.waiters_swept {
            self.waiters.retain(Call::is_live);
            self.waiters_swept = self.waiters.len();
        }
    }

    /// Refuses the waiters whose time is up. A newcomer gets one ruling, however short its limit.
    fn end_overdue_waits(&mut self) {
        let (link, now) = (&self.engine.link, self.engine.link.host.now());
        if now < self.next_due {
            return;
        }
        // Nobody is served before the head of the line.
        let ahead = self.waiters.front().map_or(0, |head| head.cost);
        let overdue: VecDeque<_>;
        (overdue, self.waiters) =
            self.waiters.drain(..).partition(|call| call.is_waiting && call.due() <= now);
        self.next_due = self.waiters.iter().map(Call::due).min().unwrap_or(Moment::MAX);
        for mut call in overdue {
            let refusal = self.known.as_ref().map(|known| known.refuse(now, call.cost.max(ahead)));
            let outage = || self.outage.error(now, link.round_trip(), QUESTION).unwrap_or_else(runtime_gone);
            call.answer(refusal.ok_or_else(outage));
        }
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
    /// They stay in their places, by which an unanswered write's ruling counts them.
    fn end_waits_behind_rivals(&mut self, cell: &Cell<Usage>) {
        let (now, time) = (self.engine.link.host.now(), cell.time().expect("it has just been read"));
        let standing = LazyCell::new(|| Standing::new(self.slot.quota, cell.record(), time));
        let ahead = self.waiters.iter().find(|call| call.is_live()).map_or(0, |head| head.cost);
        let mut uncollected = self.inbox.calls.lock();
        for call in self.waiters.iter_mut().chain(&mut *uncollected).filter(|call| call.due() <= now) {
            call.answer(Ok(standing.refusal(time, call.cost.max(ahead))));
        }
        let live = self.waiters.iter().filter(|call| call.is_live());
        self.next_due = live.map(Call::due).min().unwrap_or(Moment::MAX);
    }

    /// The head of the line has no permits yet, so everyone in it has to wait.
    fn mark_waiting(&mut self) {
        for newcomer in self.waiters.iter_mut().rev().take_while(|call| !call.is_waiting) {
            newcomer.is_waiting = true;
            self.next_due = self.next_due.min(newcomer.due());
        }
    }

    /// Rules on all the calls, after waiting for a turn if other clients are in the way.
    async fn round(&mut self) -> Result<(Ruling, Known)> {
        let (engine, quota) = (self.engine.clone(), self.slot.quota);
        let (host, key) = (&engine.link.host, Key::new(KIND, &self.slot.record));
        // Calls that came during a round that failed have not begun either.
        if self.outage.has_begun() {
            engine.link.fail_if_down().await?;
        }
        let (mut cells, mut rivals) = (vec![Cell::new(key.clone())], Rivals::default());
        let (resets, resets_seen) = (self.all_resets.clone(), self.all_resets.count());
        if let Some(known) = self.known.clone() {
            (cells[0], rivals) = (known.cell.clone(), known.rivals.clone());
            if engine.turns.is_none() {
                let rest = rivals.rest(known.round_trip(), |most| host.jitter(most));
                host.sleep((known.answered + rest).saturating_sub(host.now())).await;
                self.collect();
            }
        }
        let (mut round, mut turn) = (Round { started: host.now(), queued: 0 }, None);
        let (ruling, asked) = loop {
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
            turns.look(&self.slot.record, &rivals);
        }
        let time = cell.time().unwrap_or(ruling.time);
        let delay = since(ruling.time, time);
        if quota.algorithm != Algorithm::Counter && ruling.record.is_some() && delay > GRACE {
            return Err(Error::Unavailable(
                format!("a write to {key} took {delay:.0?}, and may expire too soon to count").into(),
            ));
        }
        let standing = Standing::new(quota, cell.record(), time);
        Ok((ruling, Known { cell, standing, time, asked, answered, rivals, resets, resets_seen }))
    }

    /// Returns the ruling and when its last request was sent, or `None` if nothing was written and
    /// the round has to queue.
    async fn update(
        &mut self,
        cells: &mut Vec<Cell<Usage>>,
        rivals: &mut Rivals,
        round: Round,
        turn: Option<Guard>,
    ) -> Result<Option<(Ruling, Moment)>> {
        let (link, has_turns) = (self.engine.link.clone(), self.engine.turns.is_some());
        let (contended, mut asked, mut is_in_use) = (rivals.share_the_key(), link.host.now(), false);
        if contended {
            let mutex = (has_turns && round.queued == 0).then(|| Turns::key(&self.slot.record));
            let keys: Vec<_> = [cells[0].key().clone()].into_iter().chain(mutex).collect();
            let found = link.lookup(&keys).await?;
            cells[0] = Cell::from_reading(cells[0].key().clone(), &found[0])?;
            is_in_use = found.get(1).is_some_and(|mutex| mutex.stored.is_some());
        }
        // Calls that came during the wait share the write. To them, that read is only a guess.
        let mut is_fresh = contended && round.queued == 0;
        if round.queued > 0 {
            self.collect();
        }
        let guesses = link.knows_store_time();
        // Backing off would waste a turn. Without turns, it would leave the key to the last winner.
        let how = Update { contended, skips_backoff: turn.is_some() || !has_turns, ..Update::default() };
        let turn = turn.filter(|_| !round.hands_over_early(link.host.now(), link.round_trip()));
        let mut conflicts = 0;
        let outcome = link.update(cells, how, |view| {
            let view = &View { fresh: std::mem::take(&mut is_fresh) || view.fresh, ..*view };
            let version = view.cells[0].version();
            let races_lost = view.conflicts.saturating_sub((guesses && !contended).into());
            if races_lost > 0 || self.known.as_ref().is_some_and(|known| known.cell.version() != version) {
                rivals.meet(round.queued > 0);
            }
            if view.conflicts > std::mem::replace(&mut conflicts, view.conflicts) && races_lost > 0 {
                self.end_waits_behind_rivals(&view.cells[0]);
            }
            // An unanswered insert cannot be shut out, so its update goes on until there is a record.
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
        Ok(outcome.await?.value.map(|ruling| (ruling, asked)))
    }

    fn decide(&self, view: &View<'_, Usage>) -> Result<store::Decision<Usage, Ruling>> {
        let (cell, quota) = (&view.cells[0], self.slot.quota);
        // A limiter goes on: at worst it wastes the permits that it takes twice.
        // A second reset, though, would give away what others have taken since the first.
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
        let mut ruling =
            Standing::new(quota, cell.record().filter(|_| !is_reset), now).rule(now, waiters, checks);
        if is_reset && cell.record().is_some() {
            ruling.record.get_or_insert(Usage::NONE);
        }
        // A commit confirms a guess of the record, but only a read confirms the time of a refusal.
        Ok(match ruling.record.clone() {
            Some(record) if view.fresh || !ruling.checks.contains(&None) => {
                store::Decision::Put(record, ruling)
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
        self.waiters.drain(..ruling.waiters).for_each(|mut call| call.answer(Ok(admission)));
        self.mark_waiting();
        self.outage.answered();
        let mut spent_after: u64 = ruling.checks.iter().flatten().sum();
        for (mut call, taken) in self.checks.drain(..).zip(&ruling.checks) {
            spent_after -= taken.unwrap_or(0);
            let decision = match taken {
                Some(_) => Decision { remaining: admission.remaining + spent_after, ..admission },
                None => standing.refusal(time, call.cost),
            };
            call.answer(Ok(decision));
        }
        let resets = self.resets.drain(..).map(|mut call| call.answer(Ok(admission))).count();
        ruling.waiters + ruling.checks.len() + resets
    }

    fn fail(&mut self, error: &Error) -> usize {
        self.known = None;
        self.engine.memory.forget(&self.slot);
        self.outage.failed(&self.engine.link.host, error);
        let staying = self.waiters.partition_point(|call| call.is_waiting && Outage::explains(error));
        let failed = self.checks.drain(..).chain(self.resets.drain(..)).chain(self.waiters.drain(staying..));
        failed.map(|mut call| call.answer(Err(error.clone()))).count()
    }
}

impl Drop for Driver {
    /// A client in memory can outlive a runtime. The next caller must then start a new driver.
    fn drop(&mut self) {
        self.engine.inboxes.retire(&self.slot, &self.inbox, || true);
    }
}
