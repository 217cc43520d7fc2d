//! One call: finding out whether to run, wait or replay.

use std::fmt;
use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use super::attempt::Hooks;
use super::record::{Completion, Entry, Intent, Standing};
use super::{Attempt, Idempotency, Outcome, Running, Status};
use crate::cache::codec;
use crate::cache::digest::is_finite;
use crate::claim::{Found, Hold, Seeker, Terms, Want};
use crate::{Error, Key, Result, Transaction};

/// What to do when an earlier attempt stopped half-way, and may or may not have had its effects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IfInterrupted {
    /// Run again. Pass [`Attempt::downstream_key`] to the outside system, so that it can tell.
    RunAgain,
    /// Fail with [`Error::Interrupted`] until someone [resolves](Idempotency::resolve) it.
    Refuse,
}

/// What [`Operation::begin`] found.
#[derive(Debug)]
#[must_use = "dropping a running attempt marks it as interrupted"]
pub enum Begun<T> {
    /// It has been done.
    Replay(Outcome<T>),
    /// It is the caller's to do.
    Run(Box<Running<T>>),
}

type OnWait = Box<dyn FnMut(&Status) + Send + Sync>;

/// A call that is about to be made. By default it waits for as long as a duplicate is running.
///
/// Besides the store's errors, a call can end in [`Error::PayloadMismatch`], [`Error::InProgress`],
/// [`Error::Interrupted`] and [`Error::ResultNotStored`]. None of those has run anything.
#[must_use = "nothing happens until `run`, `transact` or `begin`"]
pub struct Operation<T> {
    scope: Idempotency,
    name: String,
    fingerprint: Result<Option<String>>,
    wait: Duration,
    on_wait: Option<OnWait>,
    hooks: Hooks<T>,
}

enum Start {
    Done(Completion),
    Won(Box<Hold<Entry>>),
}

impl<T> Operation<T> {
    pub(super) fn new(scope: Idempotency, name: String) -> Self {
        let hooks = Hooks { keep_if: None, trim: None };
        Self { scope, name, fingerprint: Ok(None), wait: Duration::MAX, on_wait: None, hooks }
    }

    /// Ties the key to this payload. A call with another, or with none, is an error.
    ///
    /// The fingerprint is the SHA-256 of its JSON, with sorted keys. The order of a sequence
    /// counts, so use a `BTreeSet` and not a `HashSet`. NaN and the infinities have no JSON form, and
    /// make the call [`Error::Invalid`].
    pub fn payload(mut self, payload: &(impl Serialize + ?Sized)) -> Self {
        let json = serde_json::to_value(payload).map_err(|cause| cause.to_string()).and_then(|json| {
            // serde_json writes these as null, so different payloads would share a fingerprint.
            is_finite(payload).then_some(json).ok_or_else(|| "it holds NaN or an infinity".to_owned())
        });
        match json {
            Ok(mut json) => {
                json.sort_all_objects();
                self.payload_bytes(json.to_string())
            }
            Err(cause) => {
                self.fingerprint = Err(Error::Invalid(format!("the payload has no JSON form: {cause}")));
                self
            }
        }
    }

    /// As [`payload`](Self::payload), for exactly these bytes.
    pub fn payload_bytes(mut self, payload: impl AsRef<[u8]>) -> Self {
        self.fingerprint = Ok(Some(format!("{:x}", Sha256::digest(payload))));
        self
    }

    /// Fails with [`Error::InProgress`] if a duplicate is running.
    pub fn no_wait(self) -> Self {
        self.wait_at_most(Duration::ZERO)
    }

    /// Fails with [`Error::InProgress`] if a duplicate is still running after this long.
    pub fn wait_at_most(mut self, wait: Duration) -> Self {
        self.wait = wait;
        self
    }

    /// Calls `report` each time a duplicate is seen running, also before [`Error::InProgress`].
    pub fn on_wait(mut self, report: impl FnMut(&Status) + Send + Sync + 'static) -> Self {
        self.on_wait = Some(Box::new(report));
        self
    }

    /// Treats a result for which `keep` is false as a failure: the caller gets it, but the key is
    /// freed, and under [`transact`](Self::transact) nothing is written.
    pub fn keep_if(mut self, keep: impl FnOnce(&T) -> bool + Send + Sync + 'static) -> Self {
        self.hooks.keep_if = Some(Box::new(keep));
        self
    }

    /// Stores, and so replays, what `trim` makes of the result. The first caller gets all of it.
    pub fn trim(mut self, trim: impl FnOnce(&T) -> T + Send + Sync + 'static) -> Self {
        self.hooks.trim = Some(Box::new(trim));
        self
    }
}

impl<T: Serialize + DeserializeOwned> Operation<T> {
    /// Runs `work`, whose effects are outside Datastore, unless it has been done.
    ///
    /// An error from `work` frees the key, so it must mean that trying again is safe. A panic, or
    /// dropping this future while `work` runs, leaves the operation interrupted. So does losing
    /// the lease, which drops `work` and gives [`Error::Lost`]. See [`Running::complete`] for what
    /// can go wrong after `work`.
    pub async fn run<E: From<Error>>(
        self,
        if_interrupted: IfInterrupted,
        work: impl AsyncFnOnce(&Attempt) -> Result<T, E>,
    ) -> Result<Outcome<T>, E> {
        let running = match self.begin(if_interrupted).await? {
            Begun::Replay(outcome) => return Ok(outcome),
            Begun::Run(running) => running,
        };
        let worked = running.while_held(work(&running)).await?;
        running.conclude(worked, None).await
    }

    /// Runs `work` unless it has been done, and commits its writes and its result together:
    /// exactly once, whatever crashes.
    ///
    /// `work` must have no other effects, as an attempt that died is simply run again. If an entity
    /// that it read has changed, the call fails with [`Error::Conflict`] and frees the key. After
    /// [`Error::OutcomeUnknown`], call again: that replays the result if the commit landed.
    pub async fn transact<E: From<Error>>(
        self,
        work: impl AsyncFnOnce(&Transaction) -> Result<T, E>,
    ) -> Result<Outcome<T>, E> {
        let transaction = Transaction::new(self.scope.client.link.clone());
        let running = match self.begin_as(true, IfInterrupted::Refuse).await? {
            Begun::Replay(outcome) => return Ok(outcome),
            Begun::Run(running) => running,
        };
        let worked = running.while_held(work(&transaction)).await?;
        running.conclude(worked, Some(&transaction)).await
    }

    /// The first half of [`run`](Self::run), for a caller who stops the work itself when the lease
    /// is lost, or who decides how the attempt ends. Dropping this future leaves no trace.
    pub async fn begin(self, if_interrupted: IfInterrupted) -> Result<Begun<T>> {
        self.begin_as(false, if_interrupted).await
    }

    async fn begin_as(self, transactional: bool, if_interrupted: IfInterrupted) -> Result<Begun<T>> {
        let Self { scope, name, fingerprint, wait, on_wait, hooks } = self;
        let key = scope.record_key(&name)?;
        let intent = Intent { fingerprint: fingerprint?, transactional, if_interrupted };
        let call = Call { asked: scope.client.link.host.now(), scope, name, key, intent };
        let completion = match call.start(wait, on_wait).await? {
            Start::Done(completion) => completion,
            Start::Won(hold) => {
                return Ok(Begun::Run(Box::new(Running::new(call.scope, call.key, *hold, hooks))));
            }
        };
        if !call.intent.matches(&completion.run) {
            return Err(Error::PayloadMismatch { key: call.name });
        }
        if let Some(reason) = completion.not_stored {
            return Err(Error::ResultNotStored { key: call.name, reason: reason.escape_debug().to_string() });
        }
        match codec::decode(&completion.result) {
            Ok(value) => Ok(Begun::Replay(Outcome::replayed(value))),
            Err(problem) => {
                Err(Error::BadRecord { key: call.key, problem: format!("it has a result, but {problem}") })
            }
        }
    }
}

impl<T> fmt::Debug for Operation<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation")
            .field("scope", &self.scope.scope)
            .field("key", &self.name)
            .finish_non_exhaustive()
    }
}

/// The part of a call that is the same for every type of result.
struct Call {
    scope: Idempotency,
    name: String,
    key: Key,
    intent: Intent,
    asked: crate::host::Moment,
}

impl Call {
    /// Asks both levels. The first hit wins, and a claim that lost the race undoes itself.
    async fn start(&self, wait: Duration, on_wait: Option<OnWait>) -> Result<Start> {
        let Idempotency { client, fast, head_start, .. } = &self.scope;
        let host = &client.link.host;
        let Some(fast) = fast else { return self.ask_datastore(wait, on_wait).await };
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
            started = self.ask_datastore(wait, on_wait) => started,
        };
        match started {
            Err(error @ Error::Unavailable(_)) => copy.as_mut().await.map(Start::Done).ok_or(error),
            started => started,
        }
    }

    async fn ask_datastore(&self, wait: Duration, mut on_wait: Option<OnWait>) -> Result<Start> {
        let client = &self.scope.client;
        let (link, owner) = (client.link.clone(), client.owner.clone());
        let terms = Terms { link, owner, name: self.name.clone(), lease: self.scope.lease };
        let desk = client.operations.desks.of(Default::default(), self.key.clone());
        let mut seeker = Seeker::new(desk, terms, self.intent.clone());
        let (host, deadline) = (&client.link.host, self.asked.saturating_add(wait));
        let mut found = self.first_look(&mut seeker).await?;
        loop {
            let (entry, now) = match found {
                Found::Won(hold) => return Ok(Start::Won(Box::new(hold))),
                Found::Answer(entry, now) => return self.answer(&entry, now),
                Found::Busy(entry, now) => (entry, now),
            };
            if let Some((report, status)) = on_wait.as_mut().zip(Status::of(&self.key, &entry, now)) {
                report(&status);
            }
            let look_again = async {
                seeker.pause().await;
                seeker.look().await
            };
            let looked = if host.now() < deadline { host.before(deadline, look_again).await } else { None };
            found = looked.ok_or_else(|| Error::InProgress { key: self.name.clone() })??;
        }
    }

    /// A refused claim does not show the record, so one that is likely to exist is read first.
    async fn first_look(&self, seeker: &mut Seeker<Intent>) -> Result<Found<Entry>> {
        let client = &self.scope.client;
        let seen = client.operations.seen.lock().meet(&self.key);
        if seen {
            return seeker.read_first().await;
        } else if !self.scope.expect_replays {
            return seeker.look().await;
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
            found = seeker.look() => found,
        }
    }

    fn answer(&self, entry: &Entry, now: Timestamp) -> Result<Start> {
        let key = self.name.clone();
        match entry.standing(now) {
            Standing::Completed(completion) => {
                self.scope.copy(&self.key, Some(entry), Some(now), self.asked);
                Ok(Start::Done(completion.clone()))
            }
            Standing::Interrupted(run) if self.intent.matches(run) => {
                Err(Error::Interrupted { key, attempt: run.attempt })
            }
            _ => Err(Error::PayloadMismatch { key }),
        }
    }
}
