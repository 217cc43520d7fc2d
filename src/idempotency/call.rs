//! One call: finding out whether to run, wait or replay.

use std::pin::pin;

use futures_util::FutureExt;
use jiff::Timestamp;
use serde::de::DeserializeOwned;

use super::record::{Completion, Entry, Intent, Standing};
use super::{Idempotency, Outcome, Status};
use crate::claim::{ClaimOptions, Claimant, Found, HeldClaim, Interest};
use crate::codec;
use crate::host::Moment;
use crate::{Error, Key, Result};

pub(super) type OnWait = Box<dyn FnMut(&Status) + Send + Sync>;

pub(super) enum Start<W> {
    Done(Completion),
    /// With the caller's right to run it.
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
        if let Some(completion) = fast.at_hand(host, &self.key) {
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

    pub(super) async fn claim(&self, mut on_wait: Option<OnWait>) -> Result<Start<HeldClaim<Entry>>> {
        let client = &self.scope.client;
        let (host, deadline) = (&client.link.host, self.deadline);
        let (link, owner) = (client.link.clone(), client.owner.clone());
        let options =
            ClaimOptions { link, owner, name: self.name.clone(), lease: self.scope.lease, deadline };
        let flight = self.scope.shared.flights.of(Default::default(), self.key.clone());
        let mut claimant = Claimant::new(flight, options, self.intent.clone());
        let mut found = self.first_look(&mut claimant).await?;
        loop {
            let (entry, now) = match found {
                Found::Won(hold) => return Ok(Start::Won(Box::new(hold))),
                Found::Answer(entry, now) => return self.answer(&entry, now).map(Start::Done),
                Found::Busy(entry, now) => (entry, now),
            };
            self.report(&mut on_wait, &entry, now);
            if host.now() >= deadline {
                return Err(self.in_progress());
            }
            let looked = host.before(deadline, claimant.wait()).await;
            found = looked
                .ok_or_else(|| claimant.outage(&self.unknown()).unwrap_or_else(|| self.in_progress()))??;
        }
    }

    /// A refused claim does not show the record, so one that is likely to exist is read first.
    async fn first_look(&self, claimant: &mut Claimant<Intent>) -> Result<Found<Entry>> {
        let client = &self.scope.client;
        if self.is_met_again() {
            return claimant.read_first().await;
        } else if !self.scope.expect_replays {
            return claimant.look().await;
        }
        let replay = async {
            let cell = client.link.read::<Entry>(self.key.clone()).await.ok()?;
            let (entry, now) = cell.record().zip(cell.time())?;
            let done = matches!(entry, Entry::Completed(_)) && self.intent.is_answered_by(entry, now);
            done.then(|| Found::Answer(entry.clone(), now))
        };
        tokio::select! {
            biased;
            Some(found) = replay => Ok(found),
            found = claimant.look() => found,
        }
    }

    /// Remembers the key, and tells whether this client had met it before.
    pub(super) fn is_met_again(&self) -> bool {
        self.scope.shared.seen.lock().meet(&self.key)
    }

    pub(super) fn report(&self, on_wait: &mut Option<OnWait>, entry: &Entry, now: Timestamp) {
        if let Some((report, status)) = on_wait.as_mut().zip(Status::of(&self.key, entry, now)) {
            report(&status);
        }
    }

    pub(super) fn in_progress(&self) -> Error {
        Error::InProgress { key: self.name.clone() }
    }

    /// What an outage keeps a waiter from knowing.
    pub(super) fn unknown(&self) -> String {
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

    pub(super) fn answer(&self, entry: &Entry, now: Timestamp) -> Result<Completion> {
        let key = self.name.clone();
        match entry.standing(now) {
            Standing::Completed(completion) => {
                self.scope.copy(&self.key, Some(entry), Some(now), self.asked);
                Ok(completion.clone())
            }
            Standing::Interrupted(run) if self.intent.matches(run) => {
                Err(Error::Interrupted { key, attempt: run.attempt })
            }
            _ => Err(Error::PayloadMismatch { key }),
        }
    }
}
