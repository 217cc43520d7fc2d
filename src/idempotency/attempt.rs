//! An attempt under way, and the three ways in which it ends.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use super::Idempotency;
use super::record::{Completion, Entry, Run};
use crate::cache::codec;
use crate::claim::Hold;
use crate::host::Host;
use crate::lease::Lease;
use crate::store::Write;
use crate::{Error, Key, LossReason, Result, Transaction};

/// An operation's result, and where it came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome<T> {
    value: T,
    origin: Origin,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Origin {
    Replayed,
    Completed { not_stored: Option<String> },
    NotKept,
}

impl<T> Outcome<T> {
    pub(super) fn replayed(value: T) -> Self {
        Self { value, origin: Origin::Replayed }
    }

    /// The result.
    pub fn value(&self) -> &T {
        &self.value
    }

    /// The result.
    pub fn into_value(self) -> T {
        self.value
    }

    /// Whether another call did the work.
    pub fn is_replay(&self) -> bool {
        self.origin == Origin::Replayed
    }

    /// Whether the operation is complete. It is not if [`keep_if`](super::Operation::keep_if)
    /// turned the result down.
    pub fn is_kept(&self) -> bool {
        self.origin != Origin::NotKept
    }

    /// Why the result could not be stored, for example its size. The operation is complete all the
    /// same, and later calls get [`Error::ResultNotStored`].
    pub fn not_stored(&self) -> Option<&str> {
        match &self.origin {
            Origin::Completed { not_stored } => not_stored.as_deref(),
            _ => None,
        }
    }
}

/// What the work may know of the attempt that it is. Clones watch the same lease.
#[derive(Clone)]
pub struct Attempt {
    number: u32,
    downstream_key: String,
    lease: Arc<Lease>,
    host: Arc<Host>,
}

impl Attempt {
    /// 1, plus the number of earlier attempts that were interrupted and are not resolved.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The idempotency key to pass to an outside system: 32 hex digits that depend only on the
    /// namespace, the scope and the key.
    pub fn downstream_key(&self) -> &str {
        &self.downstream_key
    }

    /// Whether no other attempt can have started.
    pub fn is_held(&self) -> bool {
        self.lease.deadline().is_ok()
    }

    /// How long that stays so if every renewal fails from now on. Zero once the lease is over.
    pub fn remaining(&self) -> Duration {
        self.lease.deadline().unwrap_or_default().saturating_sub(self.host.now())
    }

    /// Completes when the lease is over, even while a renewal hangs.
    pub async fn lost(&self) -> LossReason {
        self.lease.lost().await
    }
}

impl fmt::Debug for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attempt")
            .field("key", &self.lease.name())
            .field("number", &self.number)
            .finish_non_exhaustive()
    }
}

type Hook<T, U> = Option<Box<dyn FnOnce(&T) -> U + Send + Sync>>;

pub(super) struct Hooks<T> {
    pub(super) keep_if: Hook<T, bool>,
    pub(super) trim: Hook<T, T>,
}

/// An [`Attempt`] for the caller to end. Its lease is renewed until then, and dropping it
/// marks it as interrupted.
#[must_use = "dropping a running attempt marks it as interrupted"]
pub struct Running<T> {
    attempt: Attempt,
    scope: Idempotency,
    key: Key,
    run: Run,
    hold: Hold<Entry>,
    hooks: Hooks<T>,
}

impl<T> Running<T> {
    pub(super) fn new(scope: Idempotency, key: Key, mut hold: Hold<Entry>, hooks: Hooks<T>) -> Self {
        let Entry::Running(run) = hold.claimed().clone() else {
            unreachable!("only a running record has a claim")
        };
        hold.start((!run.transactional).then(|| Entry::Interrupted(run.clone())));
        let link = &scope.client.link;
        let hash = Sha256::digest(format!("{}/{}", link.namespace, key.name().unwrap_or_default()));
        let attempt = Attempt {
            number: run.attempt,
            downstream_key: format!("{hash:.32x}"),
            lease: hold.lease().clone(),
            host: link.host.clone(),
        };
        Self { attempt, scope, key, run, hold, hooks }
    }

    /// The work had no effect, or is safe to repeat: frees the key. If an earlier attempt was
    /// interrupted, the operation goes back to that state, as what it did is still unknown.
    pub async fn fail(self) -> Result<()> {
        self.hold.undo().await
    }

    /// The work stopped half-way. Unlike a drop, this waits until that is recorded.
    pub async fn interrupt(self) -> Result<()> {
        self.hold.end(Entry::Interrupted(self.run), Vec::new()).await.map(drop)
    }

    /// The output of `work`, unless the lease is lost first.
    pub(super) async fn while_held<U>(&self, work: impl Future<Output = U>) -> Result<U> {
        tokio::select! {
            biased;
            reason = self.lost() => Err(self.lease.error(reason)),
            output = work => Ok(output),
        }
    }

    /// The caller needs to hear of its own failure, more than of this one.
    async fn give_up(self) {
        if let Err(error) = self.fail().await {
            tracing::warn!(%error, "a failed attempt has not freed its key");
        }
    }
}

impl<T: Serialize + DeserializeOwned> Running<T> {
    /// Records the result. That succeeds even after the lease has run out, as long as nobody has
    /// run the operation again or resolved it; otherwise it fails with [`Error::Lost`].
    ///
    /// If the store is down, it keeps trying while the lease lasts, for about 30 s at most, and
    /// then fails with [`Error::OutcomeUnknown`]. The client goes on trying for ten minutes in the
    /// background. Until that succeeds the operation counts as running, then as interrupted.
    pub async fn complete(self, value: T) -> Result<Outcome<T>> {
        self.conclude(Ok(value), None).await
    }

    pub(super) async fn conclude<E: From<Error>>(
        mut self,
        worked: Result<T, E>,
        transaction: Option<&Transaction>,
    ) -> Result<Outcome<T>, E> {
        let writes = || transaction.map(Transaction::take_writes).transpose();
        let (value, writes) = match worked.and_then(|value| Ok((value, writes()?))) {
            Ok(done) => done,
            Err(error) => {
                self.give_up().await;
                return Err(error);
            }
        };
        if self.hooks.keep_if.take().is_some_and(|keep| !keep(&value)) {
            self.give_up().await;
            return Ok(Outcome { value, origin: Origin::NotKept });
        }
        let result =
            codec::encode(self.hooks.trim.take().map(|trim| trim(&value)).as_ref().unwrap_or(&value));
        let not_stored = result.as_ref().err().cloned();
        if let Some(reason) = &not_stored {
            tracing::warn!(
                key = self.lease.name(),
                reason,
                "the result cannot be stored; recording only completion"
            );
        }
        self.record(result, writes).await?;
        Ok(Outcome { value, origin: Origin::Completed { not_stored } })
    }

    async fn record(self, result: Result<Arc<[u8]>, String>, writes: Option<Vec<Write>>) -> Result<()> {
        let Self { attempt, scope, key, run, hold, .. } = self;
        let completed = Entry::Completed(Completion::new(run, scope.retention, result));
        let asked = attempt.host.now();
        let cell = match writes.filter(|writes| !writes.is_empty()) {
            Some(writes) => hold.end(completed, writes).await?,
            None => hold.end_insisting(completed).await.map_err(|error| match error {
                Error::Lost { .. } => error,
                _ => Error::OutcomeUnknown(format!(
                    "the operation {:?} ran, but its completion may not be recorded: {error}",
                    attempt.lease.name()
                )),
            })?,
        };
        scope.copy(&key, cell.record(), cell.time(), asked);
        Ok(())
    }
}

impl<T> Deref for Running<T> {
    type Target = Attempt;

    fn deref(&self) -> &Attempt {
        &self.attempt
    }
}

impl<T> fmt::Debug for Running<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Running").field(&self.attempt).finish()
    }
}
