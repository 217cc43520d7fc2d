//! A transaction that runs once for its key, under a lock.
//!
//! It makes no claim. The lock keeps duplicates apart, and its commit writes the completed record
//! only if that is still as it was read.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::attempt::Verdict;
use super::call::{Call, OnWait, Start};
use super::record::{Completion, Entry, Run, Standing};
use super::{IfInterrupted, Operation, Outcome};
use crate::claim::{Claim, MAX_POLL, Want};
use crate::store::{Cell, Stamp};
use crate::{Error, Guard, Lock, Result, Transaction, nesting};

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
            let completion = Completion::new(call.run(&cell), call.scope.retention, result);
            transaction.include(link.write_over(&cell, &Entry::Completed(completion.clone())));
            Ok((value, completion))
        });
        match committed.await {
            Ok((value, completion)) => {
                let outcome = Outcome::completed(value, completion.not_stored.clone());
                // The commit's own time is not known. An earlier one only shortens the copy's life.
                let copy =
                    Entry::Completed(Completion { completed: completion.run.claim.since, ..completion });
                call.scope.copy(&call.key, Some(&copy), cell.time(), call.asked);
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
    async fn lock(&self, lock: &Lock, mut on_wait: Option<OnWait>) -> Result<Start<(Guard, Cell<Entry>)>> {
        let link = &self.scope.client.link;
        let mut looks_first = self.is_met_again() || self.scope.expect_replays;
        loop {
            let guard = match self.deadline.saturating_sub(link.host.now()) {
                _ if looks_first => None,
                _ if self.deadline == Duration::MAX => Some(lock.lock().await?),
                left => Some(lock.lock_timeout(left).await?),
            };
            let cell = link.read::<Entry>(self.key.clone()).await?;
            let seen = cell.record().zip(cell.time());
            let is_free = seen.is_none_or(|(entry, now)| matches!(entry.standing(now), Standing::Free));
            looks_first = !is_free;
            match guard {
                Some(guard) if is_free => return Ok(Start::Won(Box::new((guard, cell)))),
                // Whoever has claimed the key may need the lock. A failed release goes on in the background.
                Some(guard) => drop(guard.release().await),
                None => {}
            }
            if let Some(completion) = self.completion_in(&cell)? {
                return Ok(Start::Done(completion));
            } else if let Some((entry, now)) = seen.filter(|_| !is_free) {
                self.report(&mut on_wait, entry, now);
                let pause = link.host.before(self.deadline, link.host.sleep(MAX_POLL)).await;
                pause.ok_or_else(|| self.in_progress())?;
            }
        }
    }

    /// What `cell` has to replay. It is an error if the call can neither replay nor ever run.
    fn completion_in(&self, cell: &Cell<Entry>) -> Result<Option<Completion>> {
        let seen = cell.record().zip(cell.time());
        let answer = seen.filter(|(entry, now)| self.intent.is_answered_by(entry, *now));
        answer.map(|(entry, now)| self.answer(entry, now)).transpose()
    }

    /// The attempt that began when `cell` was read.
    fn run(&self, cell: &Cell<Entry>) -> Run {
        let (client, since) = (&self.scope.client, cell.time().map_or(Stamp::THIS_WRITE, Stamp::at));
        let (id, owner, lease) = (client.link.host.uid(), client.owner.to_string(), self.scope.lease);
        self.intent.run(1, Claim { id, owner, lease, since, renewed: since })
    }
}
