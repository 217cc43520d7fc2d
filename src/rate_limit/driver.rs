//! The task that serves one rate-limited key: it queues the calls, times out waiters, and delivers the
//! answers.
//!
//! A key has one update of its record under way at a time, which is called a round. The calls that arrive
//! meanwhile share the next round, so a hot key costs one write for many calls.

mod round;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::call::{Call, CallKind};
use super::engine::{Engine, Inbox};
use super::last_seen::{LastSeen, QuotaKey, Resets};
use super::usage::Allocation;
use super::{Decision, KIND};
use crate::error::runtime_gone;
use crate::host::Moment;
use crate::outage::Outage;
use crate::{Error, Key};

/// The shortest sleep that timers manage.
const TICK: Duration = Duration::from_millis(1);

/// Completes the error "cannot tell whether ...", for a wait that ends during an outage.
pub(super) const QUESTION: &str = "the key has its permits";

/// Runs for as long as its key has calls. It is a task of its own, so that no caller can cancel an
/// update.
pub(super) struct Driver {
    engine: Arc<Engine>,
    quota_key: QuotaKey,
    inbox: Arc<Inbox>,
    seen: Option<Arc<LastSeen>>,
    /// Counts this client's resets of the record, including those made under another quota.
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
    pub(super) fn new(engine: Arc<Engine>, quota_key: QuotaKey, inbox: Arc<Inbox>) -> Self {
        Self {
            seen: engine.cache.get(&quota_key),
            all_resets: engine.cache.resets(&quota_key),
            quota_key,
            inbox,
            engine,
            checks: Vec::new(),
            waiters: VecDeque::new(),
            resets: Vec::new(),
            waiters_swept: 0,
            next_due: Moment::MAX,
            outage: Outage::default(),
        }
    }

    pub(super) async fn run(mut self) {
        let host = self.engine.link.host.clone();
        while self.await_work().await {
            let shutdown_guard = host.delay_shutdown();
            let mut round = self.round().await;
            // A reset invalidates the cache even if the round failed, as its write may have landed.
            if !self.resets.is_empty() {
                self.all_resets.add();
                round.iter_mut().for_each(|(_, seen)| seen.resets_seen += 1);
            }
            let answered = match round {
                Ok((allocation, seen)) => self.answer_round(&allocation, seen),
                Err(error) => self.fail(&error),
            };
            drop(shutdown_guard);
            // Callers in a loop call again at once. Without a moment's wait they would miss the next
            // round, and split into two groups that use alternate rounds.
            match &self.seen {
                Some(seen) if answered > 1 && seen.round_trip() >= 4 * TICK => host.sleep(TICK).await,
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
                if engine.inboxes.retire(&self.quota_key, &self.inbox, || self.inbox.calls.lock().is_empty())
                {
                    return false;
                }
                continue;
            };
            let refusal = engine.refusal(self.seen.as_deref(), head.cost, true);
            // During an outage, waiters pause between tries. A new call does not: it gets its answer or
            // its error at once.
            let waits_out_outage =
                self.outage.has_begun() && self.waiters.back().is_some_and(|call| call.is_waiting);
            let pause = match refusal.zip(self.seen.as_ref()) {
                Some((refusal, seen)) => {
                    refusal.retry_after().min(seen.trusted_until().saturating_sub(host.now()))
                }
                None if waits_out_outage => self.outage.next_try().saturating_sub(host.now()),
                None => return true,
            };
            self.mark_waiting();
            // The store is probed with a read, because a new call can interrupt a read, but not a round.
            let probe = async {
                host.sleep(pause).await;
                if waits_out_outage {
                    Some(link.lookup(&[Key::new(KIND, &self.quota_key.record)]).await)
                } else {
                    None
                }
            };
            tokio::select! {
                biased;
                () = self.inbox.wake.notified() => {}
                () = self.waiters[0].ended() => {}
                () = reset, if !waits_out_outage => {}
                () = host.sleep_until(self.next_due) => {}
                read = probe => match read {
                    Some(Ok(_)) => return true,
                    Some(Err(error)) => _ = self.fail(&error),
                    None => {}
                },
            }
        }
    }

    /// Empties the inbox. Checks that the last round's result is certain to refuse are answered here.
    fn collect(&mut self) {
        let calls = std::mem::take(&mut *self.inbox.calls.lock());
        for mut call in calls.into_iter().filter(Call::is_live) {
            self.next_due = self.next_due.min(call.due());
            match call.kind {
                CallKind::Wait(_) => self.waiters.push_back(call),
                CallKind::Reset => self.resets.push(call),
                CallKind::Check => match self.engine.refusal(self.seen.as_deref(), call.cost, false) {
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

    /// Refuses the waiters whose time is up. A new waiter first gets one round, however short its limit.
    fn end_overdue_waits(&mut self) {
        let (link, now) = (&self.engine.link, self.engine.link.host.now());
        if now < self.next_due {
            return;
        }
        // A waiter cannot be served before the first in the queue, so its `retry_after` allows for that
        // one's cost too.
        let ahead = self.waiters.front().map_or(0, |head| head.cost);
        let overdue: VecDeque<_>;
        (overdue, self.waiters) =
            self.waiters.drain(..).partition(|call| call.is_waiting && call.due() <= now);
        self.next_due = self.waiters.iter().map(Call::due).min().unwrap_or(Moment::MAX);
        for mut call in overdue {
            let refusal = self.seen.as_ref().map(|seen| seen.refuse(now, call.cost.max(ahead)));
            let outage = || self.outage.error(now, link.round_trip(), QUESTION).unwrap_or_else(runtime_gone);
            call.answer(refusal.ok_or_else(outage));
        }
    }

    /// Notes that the first waiter has no permits yet, so that all behind it have to wait too.
    fn mark_waiting(&mut self) {
        for newcomer in self.waiters.iter_mut().rev().take_while(|call| !call.is_waiting) {
            newcomer.is_waiting = true;
            self.next_due = self.next_due.min(newcomer.due());
        }
    }

    /// Answers the calls of a round, and returns how many there were.
    fn answer_round(&mut self, allocation: &Allocation, seen: LastSeen) -> usize {
        let (balance, time) = allocation.balance_after(self.quota_key.quota, seen.cell.record());
        let seen = self.seen.insert(Arc::new(seen));
        self.engine.cache.put(&self.quota_key, seen.clone());
        let admission = balance.admission(time);
        self.waiters.drain(..allocation.waiters).for_each(|mut call| call.answer(Ok(admission)));
        self.mark_waiting();
        self.outage.answered();
        let mut spent_after: u64 = allocation.checks.iter().flatten().sum();
        for (mut call, taken) in self.checks.drain(..).zip(&allocation.checks) {
            spent_after -= taken.unwrap_or(0);
            let decision = match taken {
                Some(_) => Decision { remaining: admission.remaining + spent_after, ..admission },
                None => balance.refusal(time, call.cost),
            };
            call.answer(Ok(decision));
        }
        let resets = self.resets.drain(..).map(|mut call| call.answer(Ok(admission))).count();
        allocation.waiters + allocation.checks.len() + resets
    }

    /// Fails the calls of a round, and returns how many. Those that were already waiting outlast an
    /// outage.
    fn fail(&mut self, error: &Error) -> usize {
        self.seen = None;
        self.engine.cache.forget(&self.quota_key);
        self.outage.failed(&self.engine.link.host, error);
        let staying = self.waiters.partition_point(|call| call.is_waiting && Outage::explains(error));
        let failed = self.checks.drain(..).chain(self.resets.drain(..)).chain(self.waiters.drain(staying..));
        failed.map(|mut call| call.answer(Err(error.clone()))).count()
    }
}

impl Drop for Driver {
    /// An in-memory client can outlive the runtime that this task ran on. Removing the inbox makes the
    /// next caller start a new driver.
    fn drop(&mut self) {
        self.engine.inboxes.retire(&self.quota_key, &self.inbox, || true);
    }
}
