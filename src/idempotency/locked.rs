//! A transaction that runs once for its key, under a lock.
//!
//! It makes no claim. The lock keeps duplicates apart, and its commit writes the completed record
//! only if that is still as it was read.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::attempt::Verdict;
use super::call::{Call, OnWait, Start};
use super::record::{AttemptRecord, Completion, OperationRecord, Stage};
use super::{IfInterrupted, Operation, Outcome};
use crate::claim::{Claim, Interest, LATE_GRANTS, MAX_POLL};
use crate::host::Moment;
use crate::outage::{Outage, SharedOutage, read, urgency_until};
use crate::store::{Cell, Stamp};
use crate::{Error, Guard, Lock, Result, Transaction, nesting};

/// A free lock is granted in one round trip. A busy one also takes a read, and a place in its queue.
const BUSY_ROUND_TRIPS: u32 = 3;

/// How a call's wait has gone so far.
#[derive(Default)]
struct Wait {
    /// The call has found the record or the lock busy, so it outlasts an outage.
    has_begun: bool,
    outage: SharedOutage,
}

/// Why the transaction wrote nothing.
enum Unwritten<T, E> {
    Failed(E),
    NotKept(T),
    Refused(Error),
}

impl<T, E> From<Error> for Unwritten<T, E> {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl<T: Serialize + DeserializeOwned> Operation<T> {
    /// As [`transact`](Self::transact), under `lock`. The writes, the result and the lock's release
    /// are one commit.
    ///
    /// A duplicate waits for the lock, and then replays. [`wait_at_most`](Self::wait_at_most) bounds
    /// that wait too, which then ends in [`Error::Busy`].
    pub async fn transact_under<E: From<Error>>(
        self,
        lock: &Lock,
        work: impl AsyncFnOnce(&Transaction) -> Result<T, E>,
    ) -> Result<Outcome<T>, E> {
        let (call, on_wait, hooks) = self.into_call(true, IfInterrupted::Refuse)?;
        let link = &call.scope.client.link;
        nesting::refuse_inside_another(link)?;
        if !lock.is_of(&call.scope.client) {
            return Err(Error::Invalid("the lock and the idempotency key are of two clients".into()).into());
        }
        let (guard, cell) = match call.start(Box::pin(call.lock(lock, on_wait))).await? {
            Start::Done(completion) => return Ok(call.replay(completion)?),
            Start::Won(won) => *won,
        };
        let committed = guard.transact(async |transaction| {
            let value = work(transaction).await.map_err(Unwritten::Failed)?;
            let Verdict::Keep(result) = hooks.judge(&call.name, &value) else {
                return Err(Unwritten::NotKept(value));
            };
            let completion = Completion::new(call.attempt(&cell), call.scope.retention, result);
            transaction.include(link.write_over(&cell, &OperationRecord::Completed(completion.clone())));
            Ok((value, completion))
        });
        match committed.await {
            Ok((value, completion)) => {
                let outcome = Outcome::completed(value, completion.not_stored.clone());
                // The commit's own time is not known. An earlier one only shortens the copy's life.
                let copy = OperationRecord::Completed(Completion {
                    completed: completion.run.claim.since,
                    ..completion
                });
                call.scope.copy_result(&call.key, Some(&copy), cell.time(), call.asked);
                Ok(outcome)
            }
            Err(Unwritten::Failed(error)) => Err(error),
            Err(Unwritten::NotKept(value)) => Ok(Outcome::not_kept(value)),
            // A duplicate that did not take this lock may have got there first.
            Err(Unwritten::Refused(conflict @ Error::Conflict(_))) => {
                Ok(call.replay(call.completion_in(&link.read(call.key.clone()).await?)?.ok_or(conflict)?)?)
            }
            Err(Unwritten::Refused(error)) => Err(error.into()),
        }
    }
}

impl Call {
    /// The lock, and the record as it is under the lock, unless the record answers the call.
    async fn lock(
        &self,
        lock: &Lock,
        mut on_wait: Option<OnWait>,
    ) -> Result<Start<(Guard, Cell<OperationRecord>)>> {
        let host = &self.scope.client.link.host;
        self.scope.client.link.fail_if_down().await?;
        let mut looks_first = self.was_seen_before() || self.scope.expect_replays;
        let (mut wait, mut late_grants) = (Wait::default(), 0);
        loop {
            let looked = self.look((!looks_first).then_some(lock), &mut wait).await;
            wait.outage.note(host, &looked);
            let (guard, cell) = match looked {
                Err(error) if wait.has_begun && Outage::explains(&error) && host.now() < self.deadline => {
                    let next_try = wait.outage.lock().next_try();
                    self.pause_until(next_try, &wait).await?;
                    looks_first = true;
                    continue;
                }
                looked => looked?,
            };
            // An outage can use up the lock's lease and still let the read through.
            if wait.has_begun
                && guard.as_ref().is_some_and(|guard| !guard.is_held())
                && late_grants < LATE_GRANTS
            {
                late_grants += 1;
                continue;
            }
            let seen = cell.record().zip(cell.time());
            let is_free = seen.is_none_or(|(record, now)| matches!(record.stage(now), Stage::Free));
            looks_first = !is_free;
            match guard {
                Some(guard) if is_free => return Ok(Start::Won(Box::new((guard, cell)))),
                // Whoever has claimed the key may need the lock.
                Some(guard) => self.release(guard).await,
                None => {}
            }
            if let Some(completion) = self.completion_in(&cell)? {
                return Ok(Start::Done(completion));
            } else if let Some((record, now)) = seen.filter(|_| !is_free) {
                self.report(&mut on_wait, record, now);
                wait.has_begun = true;
                self.pause_until(host.after(MAX_POLL), &wait).await?;
            }
        }
    }

    /// Takes `lock`, if there is one, and reads the record.
    async fn look(
        &self,
        lock: Option<&Lock>,
        wait: &mut Wait,
    ) -> Result<(Option<Guard>, Cell<OperationRecord>)> {
        let link = &self.scope.client.link;
        let (host, asked) = (&link.host, link.host.now());
        let guard = match lock {
            None => None,
            Some(lock) if self.deadline == Duration::MAX => Some(lock.lock().await?),
            Some(lock) => Some(lock.lock_timeout(self.deadline.saturating_sub(asked)).await?),
        };
        wait.has_begun |= guard.is_some() && host.now() > asked + link.round_trip() * BUSY_ROUND_TRIPS;
        let how = wait.outage.watch(host, urgency_until(host, self.deadline));
        let gives_up = match wait.outage.lock().silent_at(link.round_trip()) {
            _ if !wait.has_begun => Moment::MAX,
            // A lock that was granted at the last moment is not given up for want of a read.
            Some(silent_at) if guard.is_some() => self.deadline.max(silent_at),
            _ => self.deadline,
        };
        let cell = host.before(gives_up, read(link, &self.key, how)).await;
        Ok((guard, cell.ok_or_else(|| self.time_is_up(wait))??))
    }

    /// A release that fails, or would use up the caller's wait, goes on in the background.
    async fn release(&self, guard: Guard) {
        let host = &self.scope.client.link.host;
        let left = self.deadline.saturating_sub(host.now());
        let patience = if left.is_zero() { Duration::MAX } else { left / 3 };
        host.before(host.after(patience), guard.release()).await;
    }

    async fn pause_until(&self, moment: Moment, wait: &Wait) -> Result<()> {
        self.scope.client.link.host.sleep_until(moment.min(self.deadline)).await;
        if moment <= self.deadline { Ok(()) } else { Err(self.time_is_up(wait)) }
    }

    fn time_is_up(&self, wait: &Wait) -> Error {
        let link = &self.scope.client.link;
        let outage = wait.outage.lock().error(link.host.now(), link.round_trip(), &self.question());
        outage.unwrap_or_else(|| self.in_progress())
    }

    /// What `cell` has to replay. It is an error if the call can neither replay nor ever run.
    fn completion_in(&self, cell: &Cell<OperationRecord>) -> Result<Option<Completion>> {
        let seen = cell.record().zip(cell.time());
        let answer = seen.filter(|(record, now)| self.intent.is_answered_by(record, *now));
        answer.map(|(record, now)| self.answer(record, now)).transpose()
    }

    /// The attempt that began when `cell` was read.
    fn attempt(&self, cell: &Cell<OperationRecord>) -> AttemptRecord {
        let (client, since) = (&self.scope.client, cell.time().map_or(Stamp::THIS_WRITE, Stamp::at));
        let (id, owner, lease) = (client.link.host.uid(), client.owner.to_string(), self.scope.lease);
        self.intent.attempt(1, Claim { id, owner, lease, since, renewed: since })
    }
}
