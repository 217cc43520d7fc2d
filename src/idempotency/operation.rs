//! The public builder of one idempotent call: its key, payload and options, and the ways to run it.

use std::fmt;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::attempt::Hooks;
use super::call::{Call, OnWait, Start};
use super::record::Intent;
use super::{Attempt, Idempotency, IfInterrupted, Outcome, Running, Status};
use crate::codec::is_finite;
use crate::hash::sha256_hex;
use crate::nesting::{self, Enclosing};
use crate::{Error, Result, Transaction};

/// A request that carries its own idempotency key. All that it serializes is its payload.
pub trait Idempotent: Serialize {
    /// The same for every delivery of this request, and for no other request.
    fn idempotency_key(&self) -> String;
}

impl Idempotency {
    /// The operation with this key, whose result is a `T`.
    pub fn key<T>(&self, key: impl Into<String>) -> Operation<T> {
        Operation::new(self.clone(), key.into())
    }

    /// The operation that `request` asks for, with the request as its [payload](Operation::payload).
    pub fn request<T>(&self, request: &impl Idempotent) -> Operation<T> {
        self.request_by(request, Idempotent::idempotency_key)
    }

    /// As [`request`](Self::request), with a closure to find the key.
    pub fn request_by<'r, T, R: Serialize, K: Into<String>>(
        &self,
        request: &'r R,
        key: impl FnOnce(&'r R) -> K,
    ) -> Operation<T> {
        self.key(key(request)).payload(request)
    }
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

/// A call that is about to be made. By default it waits for as long as a duplicate is running.
/// Once it has seen one, an outage of the store does not end the wait.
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

impl<T> Operation<T> {
    fn new(scope: Idempotency, name: String) -> Self {
        let hooks = Hooks::default();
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
        self.fingerprint = Ok(Some(sha256_hex(payload)));
        self
    }

    /// Fails with [`Error::InProgress`] if a duplicate is running.
    pub fn no_wait(self) -> Self {
        self.wait_at_most(Duration::ZERO)
    }

    /// Fails with [`Error::InProgress`] if a duplicate is still running after this long, or with
    /// [`Error::Unavailable`] if an outage of the store hides that.
    pub fn wait_at_most(mut self, wait: Duration) -> Self {
        self.wait = wait;
        self
    }

    /// Calls `report` each time a duplicate is seen running, also before [`Error::InProgress`].
    pub fn on_wait(mut self, report: impl FnMut(&Status) + Send + Sync + 'static) -> Self {
        self.on_wait = Some(Box::new(report));
        self
    }

    /// Takes a result for which `keep` is false to mean that nothing happened: the caller gets it,
    /// but the key is freed, and under [`transact`](Self::transact) nothing is written.
    pub fn keep_if(mut self, keep: impl FnOnce(&T) -> bool + Send + Sync + 'static) -> Self {
        self.hooks.keep_if = Some(Box::new(keep));
        self
    }

    /// Stores, and so replays, what `trim` makes of the result. The first caller gets all of it.
    pub fn trim(mut self, trim: impl FnOnce(&T) -> T + Send + Sync + 'static) -> Self {
        self.hooks.trim = Some(Box::new(trim));
        self
    }

    pub(super) fn into_call(
        self,
        transactional: bool,
        if_interrupted: IfInterrupted,
    ) -> Result<(Call, Option<OnWait>, Hooks<T>)> {
        let Self { scope, name, fingerprint, wait, on_wait, hooks } = self;
        let (key, asked) = (scope.record_key(&name)?, scope.client.link.host.now());
        let intent = Intent { fingerprint: fingerprint?, transactional, if_interrupted };
        Ok((Call { scope, name, key, intent, asked, deadline: asked.saturating_add(wait) }, on_wait, hooks))
    }
}

impl<T: Serialize + DeserializeOwned> Operation<T> {
    /// Runs `work`, whose effects are outside Datastore, unless it has been done.
    ///
    /// An error from `work` leaves the operation interrupted, as it may have come after the effect,
    /// unless `work` has called [`Attempt::nothing_happened`]. So does a panic, dropping this future
    /// while `work` runs, or losing the lease, which drops `work` and gives [`Error::Lost`]. See
    /// [`Running::complete`] for what can go wrong after `work`.
    pub async fn run<E: From<Error>>(
        self,
        if_interrupted: IfInterrupted,
        work: impl AsyncFnOnce(&Attempt) -> Result<T, E>,
    ) -> Result<Outcome<T>, E> {
        let link = self.scope.client.link.clone();
        let running = match self.begin(if_interrupted).await? {
            Begun::Replay(outcome) => return Ok(outcome),
            Begun::Run(running) => running,
        };
        let worked =
            running.while_held(nesting::apart(&link, Box::pin(async { work(&running).await }))).await?;
        running.conclude(worked, None).await
    }

    /// Runs `work` unless it has been done, and commits its writes and its result together:
    /// exactly once, whatever crashes.
    ///
    /// `work` must have no other effects, as an attempt that died is simply run again. If an entity
    /// that it read has changed, the call fails with [`Error::Conflict`] and frees the key. After
    /// [`Error::OutcomeUnknown`], call again: that replays the result if the commit landed.
    ///
    /// It cannot be nested with another transaction, and its commit checks no lock, even inside that
    /// lock's `run`. For that, use [`transact_under`](Self::transact_under).
    pub async fn transact<E: From<Error>>(
        self,
        work: impl AsyncFnOnce(&Transaction) -> Result<T, E>,
    ) -> Result<Outcome<T>, E> {
        nesting::refuse_inside_another(&self.scope.client.link)?;
        let own = Enclosing::begin(&self.scope.client.link, Default::default());
        let running = match self.begin_as(true, IfInterrupted::Refuse).await? {
            Begun::Replay(outcome) => return Ok(outcome),
            Begun::Run(running) => running,
        };
        let worked = running.while_held(own.run(work)).await?;
        running.conclude(worked, Some(own.transaction())).await
    }

    /// The first half of [`run`](Self::run), for a caller who stops the work itself when the lease
    /// is lost, or who decides how the attempt ends. Dropping this future leaves no trace.
    pub async fn begin(self, if_interrupted: IfInterrupted) -> Result<Begun<T>> {
        self.begin_as(false, if_interrupted).await
    }

    async fn begin_as(self, transactional: bool, if_interrupted: IfInterrupted) -> Result<Begun<T>> {
        let (call, on_wait, hooks) = self.into_call(transactional, if_interrupted)?;
        match call.start(Box::pin(call.claim(on_wait))).await? {
            Start::Done(completion) => call.replay(completion).map(Begun::Replay),
            Start::Won(claim) => Ok(Begun::Run(Box::new(Running::new(call.scope, call.key, *claim, hooks)))),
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
