//! One attempt at an operation's work: what the work sees of it, and how it is recorded as completed,
//! failed or interrupted.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Idempotency;
use super::record::{AttemptRecord, Completion, OperationRecord};
use crate::claim::HeldClaim;
use crate::codec;
use crate::hash::sha256_hex;
use crate::lease::Lease;
use crate::store::Write;
use crate::{Error, Key, LossReason, LossSignal, Result, Transaction};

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

    pub(super) fn completed(value: T, not_stored: Option<String>) -> Self {
        Self { value, origin: Origin::Completed { not_stored } }
    }

    pub(super) fn not_kept(value: T) -> Self {
        Self { value, origin: Origin::NotKept }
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
    without_effect: Arc<AtomicBool>,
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

    /// Says that this attempt has had no effect, so that its failure frees the key. Any other
    /// failure counts as an interruption. Call it just before you return the error.
    pub fn nothing_happened(&self) {
        self.without_effect.store(true, Ordering::Relaxed);
    }

    /// False once [`nothing_happened`](Self::nothing_happened) has been called on any clone.
    pub fn may_have_had_effect(&self) -> bool {
        !self.without_effect.load(Ordering::Relaxed)
    }

    /// Whether no other attempt can have started.
    pub fn is_held(&self) -> bool {
        self.lease.deadline().is_ok()
    }

    /// How long that stays so if every renewal fails from now on. Zero once the lease is over.
    pub fn remaining(&self) -> Duration {
        self.lease.time_left()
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

/// What becomes of a result.
pub(super) enum Verdict {
    /// As it is stored, or why it cannot be.
    Keep(Result<Arc<[u8]>, String>),
    Reject,
}

impl<T: Serialize + DeserializeOwned> Hooks<T> {
    pub(super) fn judge(self, key: &str, value: &T) -> Verdict {
        if self.keep_if.is_some_and(|keep| !keep(value)) {
            return Verdict::Reject;
        }
        let result = codec::encode(self.trim.map(|trim| trim(value)).as_ref().unwrap_or(value));
        if let Err(reason) = &result {
            tracing::warn!(key, reason, "the result cannot be stored; recording only completion");
        }
        Verdict::Keep(result)
    }
}

impl<T> Default for Hooks<T> {
    fn default() -> Self {
        Self { keep_if: None, trim: None }
    }
}

/// An [`Attempt`] for the caller to end. Its lease is renewed until then, and dropping it
/// marks it as interrupted.
#[must_use = "dropping a running attempt marks it as interrupted"]
pub struct Running<T> {
    attempt: Attempt,
    scope: Idempotency,
    key: Key,
    run: AttemptRecord,
    claim: HeldClaim<OperationRecord>,
    hooks: Hooks<T>,
}

impl<T> Running<T> {
    pub(super) fn new(
        scope: Idempotency,
        key: Key,
        mut claim: HeldClaim<OperationRecord>,
        hooks: Hooks<T>,
    ) -> Self {
        let OperationRecord::Running(run) = claim.claimed().clone() else {
            unreachable!("only a running record has a claim")
        };
        claim.start((!run.transactional).then(|| OperationRecord::Interrupted(run.clone())));
        let link = &scope.client.link;
        let hash = sha256_hex(format!("{}/{}", link.namespace, key.name().unwrap_or_default()));
        let attempt = Attempt {
            number: run.attempt,
            downstream_key: format!("{hash:.32}"),
            lease: claim.lease().clone(),
            without_effect: Arc::default(),
        };
        Self { attempt, scope, key, run, claim, hooks }
    }

    /// The work had no effect, or is safe to repeat: frees the key. If an earlier attempt was
    /// interrupted, the operation goes back to that state, as what it did is still unknown.
    pub async fn fail(self) -> Result<()> {
        self.claim.undo().await
    }

    /// The work stopped half-way. Unlike a drop, this waits until that is recorded.
    pub async fn interrupt(self) -> Result<()> {
        self.claim.end(OperationRecord::Interrupted(self.run), Vec::new()).await.map(drop)
    }

    /// The output of `work`, or `None` if it takes longer than `limit`. It needs no particular runtime.
    ///
    /// # Errors
    ///
    /// [`Error::Lost`] as soon as the lease is over. `work` is then dropped, as it is at the limit.
    pub async fn supervise<U>(&self, limit: Duration, work: impl Future<Output = U>) -> Result<Option<U>> {
        let host = &self.scope.client.link.host;
        self.while_held(host.before(host.after(limit), work)).await
    }

    /// The output of `work`, unless the lease is lost first.
    pub(super) async fn while_held<U>(&self, work: impl Future<Output = U>) -> Result<U> {
        LossSignal([self.lease.clone()].into()).supervise(work).await
    }

    /// Ends an attempt whose work did not succeed. Its caller needs to hear of that, more than of
    /// a failure here.
    async fn give_up(self, interrupted: bool) {
        if let Err(error) = if interrupted { self.interrupt().await } else { self.fail().await } {
            tracing::warn!(%error, "the end of a failed attempt is not recorded");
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
        let writes = || transaction.map(Transaction::finish).transpose();
        let (value, writes) = match worked.and_then(|value| Ok((value, writes()?))) {
            Ok(done) => done,
            Err(error) => {
                let interrupted = transaction.is_none() && self.may_have_had_effect();
                self.give_up(interrupted).await;
                return Err(error);
            }
        };
        let Verdict::Keep(result) = std::mem::take(&mut self.hooks).judge(self.lease.name(), &value) else {
            self.give_up(false).await;
            return Ok(Outcome::not_kept(value));
        };
        let not_stored = result.as_ref().err().cloned();
        self.commit(result, writes).await?;
        Ok(Outcome::completed(value, not_stored))
    }

    async fn commit(self, result: Result<Arc<[u8]>, String>, writes: Option<Vec<Write>>) -> Result<()> {
        let Self { attempt, scope, key, run, claim, .. } = self;
        let completed = OperationRecord::Completed(Completion::new(run, scope.retention, result));
        let asked = scope.client.link.host.now();
        let cell = match writes.filter(|writes| !writes.is_empty()) {
            Some(writes) => claim.end(completed, writes).await?,
            None => claim.end_insisting(completed).await.map_err(|error| match error {
                Error::Lost { .. } => error,
                _ => Error::OutcomeUnknown(
                    format!(
                        "the operation {:?} ran, but its completion may not be recorded: {error}",
                        attempt.lease.name()
                    )
                    .into(),
                ),
            })?,
        };
        scope.copy_result(&key, cell.record(), cell.time(), asked);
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
