//! Finds out whether a call of an idempotent operation runs the work, waits for a duplicate, or replays
//! the stored result.

use std::pin::pin;

use futures_util::FutureExt;
use jiff::Timestamp;
use serde::de::DeserializeOwned;

use super::record::{Completion, Intent, OperationRecord, Stage};
use super::{Idempotency, Outcome, Status};
use crate::claim::{ClaimOptions, Claimant, Found, HeldClaim, Interest};
use crate::codec;
use crate::host::Moment;
use crate::{Error, Key, Result};

pub(super) type OnWait = Box<dyn FnMut(&Status) + Send + Sync>;

/// What a call finds, once it need wait no longer.
pub(super) enum Start<W> {
    /// There is a result to replay.
    Done(Completion),
    /// The call may run the work: `W` is its claim, or its lock.
    Won(Box<W>),
}

/// The part of a call that is the same for every type of result.
pub(super) struct Call {
    pub(super) scope: Idempotency,
    pub(super) name: String,
    pub(super) key: Key,
    pub(super) intent: Intent,
    pub(super) asked: Moment,
    /// When it stops waiting.
    pub(super) deadline: Moment,
}

impl Call {
    /// Asks the fast level beside `datastore`. The first hit wins, and a claim that lost the race
    /// undoes itself.
    pub(super) async fn start<W>(
        &self,
        datastore: impl Future<Output = Result<Start<W>>>,
    ) -> Result<Start<W>> {
        let Idempotency { client, fast, head_start, .. } = &self.scope;
        let host = &client.link.host;
        let Some(fast) = fast else { return datastore.await };
        if let Some(completion) = fast.get_local(host, &self.key) {
            return Ok(Start::Done(completion));
        }
        let mut copy = pin!(fast.fetch(&self.key).shared());
        if !head_start.is_zero() {
            host.before(host.after(*head_start), copy.clone()).await;
        }
        let started = tokio::select! {
            biased;
            Some(completion) = copy.clone() => return Ok(Start::Done(completion)),
            started = datastore => started,
        };
        match started {
            Err(error @ Error::Unavailable(_)) => copy.as_mut().await.map(Start::Done).ok_or(error),
            started => started,
        }
    }

    pub(super) async fn claim(
        &self,
        mut on_wait: Option<OnWait>,
    ) -> Result<Start<HeldClaim<OperationRecord>>> {
        let client = &self.scope.client;
        let (host, deadline) = (&client.link.host, self.deadline);
        let (link, owner) = (client.link.clone(), client.owner.clone());
        let options =
            ClaimOptions { link, owner, name: self.name.clone(), lease: self.scope.lease, deadline };
        let flight = self.scope.shared.flights.of(Default::default(), self.key.clone());
        let mut claimant = Claimant::new(flight, options, self.intent.clone());
        let mut found = self.first_look(&mut claimant).await?;
        loop {
            let (record, now) = match found {
                Found::Won(claim) => return Ok(Start::Won(Box::new(claim))),
                Found::Answer(record, now) => return self.answer(&record, now).map(Start::Done),
                Found::Busy(record, now) => (record, now),
            };
            self.report(&mut on_wait, &record, now);
            if host.now() >= deadline {
                return Err(self.in_progress());
            }
            let looked = host.before(deadline, claimant.wait()).await;
            found = looked
                .ok_or_else(|| claimant.outage(&self.question()).unwrap_or_else(|| self.in_progress()))??;
        }
    }

    /// A refused claim does not show the record, so one that is likely to exist is read first.
    async fn first_look(&self, claimant: &mut Claimant<Intent>) -> Result<Found<OperationRecord>> {
        let client = &self.scope.client;
        if self.was_seen_before() {
            return claimant.read_first().await;
        } else if !self.scope.expect_replays {
            return claimant.look().await;
        }
        let replay = async {
            let cell = client.link.read::<OperationRecord>(self.key.clone()).await.ok()?;
            let (record, now) = cell.record().zip(cell.time())?;
            let done =
                matches!(record, OperationRecord::Completed(_)) && self.intent.is_answered_by(record, now);
            done.then(|| Found::Answer(record.clone(), now))
        };
        tokio::select! {
            biased;
            Some(found) = replay => Ok(found),
            found = claimant.look() => found,
        }
    }

    /// Remembers the key, and tells whether this client had seen it before.
    pub(super) fn was_seen_before(&self) -> bool {
        self.scope.shared.seen.lock().remember(&self.key)
    }

    pub(super) fn report(&self, on_wait: &mut Option<OnWait>, record: &OperationRecord, now: Timestamp) {
        if let Some((report, status)) = on_wait.as_mut().zip(Status::of(&self.key, record, now)) {
            report(&status);
        }
    }

    pub(super) fn in_progress(&self) -> Error {
        Error::InProgress { key: self.name.clone() }
    }

    /// What an outage keeps a waiter from knowing.
    pub(super) fn question(&self) -> String {
        format!("the operation {:?} has completed", self.name)
    }

    pub(super) fn replay<T: DeserializeOwned>(&self, completion: Completion) -> Result<Outcome<T>> {
        let key = self.name.clone();
        if !self.intent.matches(&completion.run) {
            return Err(Error::PayloadMismatch { key });
        }
        if let Some(reason) = completion.not_stored {
            return Err(Error::ResultNotStored { key, reason: reason.escape_debug().to_string() });
        }
        codec::decode(&completion.result).map(Outcome::replayed).map_err(|problem| Error::BadRecord {
            key: self.key.clone(),
            problem: format!("it has a result, but {problem}"),
        })
    }

    pub(super) fn answer(&self, record: &OperationRecord, now: Timestamp) -> Result<Completion> {
        let key = self.name.clone();
        match record.stage(now) {
            Stage::Completed(completion) => {
                self.scope.copy_result(&self.key, Some(record), Some(now), self.asked);
                Ok(completion.clone())
            }
            Stage::Interrupted(run) if self.intent.matches(run) => {
                Err(Error::Interrupted { key, attempt: run.attempt })
            }
            _ => Err(Error::PayloadMismatch { key }),
        }
    }
}
