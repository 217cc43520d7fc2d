//! A held lock.

use std::fmt;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{join_all, select_all};
use tokio::sync::OwnedMutexGuard;

use super::engine::{Ending, Grant, Seated, commit, release_together};
use super::state::Mode;
use super::{Fence, Handle, reentry};
use crate::limits::check_lease;
use crate::store::{Link, Write};
use crate::{Error, LossReason, Result, Transaction};

/// Makes nested calls of `run` and `transact` that sit side by side go one at a time.
pub(super) type Turn = Arc<tokio::sync::Mutex<()>>;

/// A guard's hold on one name.
pub(super) struct Part {
    pub(super) seat: Seated,
    pub(super) turn: Turn,
    tenure: Tenure,
}

enum Tenure {
    Owned(Grant),
    /// With the turn of the guard that it re-entered.
    Reentered(Turn),
}

impl Part {
    pub(super) fn owning(mut grant: Grant) -> Self {
        grant.used_since = Some(grant.seat.line.registry.link.host.now());
        Self { seat: grant.seat.clone(), turn: Turn::default(), tenure: Tenure::Owned(grant) }
    }

    pub(super) fn reentering(seat: Seated, outer: Turn) -> Self {
        Self { seat, turn: Turn::default(), tenure: Tenure::Reentered(outer) }
    }

    fn grant(&self) -> Option<&Grant> {
        match &self.tenure {
            Tenure::Owned(grant) => Some(grant),
            Tenure::Reentered(_) => None,
        }
    }
}

/// Proof of holding a lock. Dropping it releases the lock in the background, and never blocks.
///
/// A lease can be lost at any time, and no check can rule out a pause right after it. Use
/// [`transact`](Self::transact) for data in Datastore, and [`fence`](Self::fence) for data elsewhere.
#[must_use = "dropping the guard releases the lock"]
pub struct Guard {
    /// In order of name; never empty.
    parts: Vec<Part>,
    fence: Fence,
}

impl Guard {
    pub(super) fn new(mut parts: Vec<Part>, first_name: &str) -> Self {
        parts.sort_by(|a, b| a.seat.line.name.cmp(&b.seat.line.name));
        parts.shrink_to_fit();
        let first = parts.iter().find(|part| *part.seat.line.name == *first_name).unwrap_or(&parts[0]);
        Self { fence: first.seat.fence, parts }
    }

    /// The fence of this grant. For `lock_all`, that of the first name given.
    pub fn fence(&self) -> Fence {
        self.fence
    }

    /// The fence for one of the names held. Fences of different names cannot be compared.
    pub fn fence_of(&self, name: &str) -> Option<Fence> {
        self.seats().find(|seat| *seat.line.name == *name).map(|seat| seat.fence)
    }

    /// Whether the lease is still safe. It sends no request, so a force-release shows only after
    /// the next renewal. Once false, it stays false.
    pub fn is_held(&self) -> bool {
        self.check().is_ok()
    }

    /// How long the lease is safe if it is never renewed again.
    pub fn valid_for(&self) -> Duration {
        let deadline = self.seats().map(|seat| seat.lease.deadline().unwrap_or_default()).min();
        deadline.unwrap_or_default().saturating_sub(self.link().host.now())
    }

    /// Completes when the lock is lost: before anyone else can take it, unless it was force-released.
    pub async fn lost(&self) -> LossReason {
        select_all(self.seats().map(|seat| Box::pin(seat.lease.lost()))).await.0
    }

    /// Makes the lease end `lease` from now. Later automatic renewals use that length too.
    pub async fn extend(&self, lease: Duration) -> Result<()> {
        check_lease(lease)?;
        self.check()?;
        let answers: Vec<_> = self.seats().map(|seat| seat.extend(lease)).collect();
        join_all(answers).await.into_iter().collect()
    }

    /// Releases the lock. A guard that re-entered it only checks that it is still held.
    ///
    /// # Errors
    ///
    /// [`Error::Lost`] if the lock was lost before this call, so that the work may not have been
    /// exclusive. After a store error the release is retried in the background.
    pub async fn release(self) -> Result<()> {
        let intact = self.check();
        let owned = self.parts.iter().filter(|part| part.grant().is_some()).map(|part| part.seat.clone());
        intact.and(release_together(owned.collect()).await)
    }

    /// Runs `work`, and releases the lock after it has ended, also on an error or a panic.
    /// If the lock is lost, `work` is dropped at the point where it is waiting.
    ///
    /// Inside `work`, taking the same name again re-enters it. Work that finished under a valid
    /// lease is a success even if the store then fails to take the release.
    pub async fn run<T, E: From<Error>>(
        self,
        work: impl AsyncFnOnce(&Guard) -> Result<T, E>,
    ) -> Result<T, E> {
        let turns = self.wait_for_siblings().await;
        let ended = self.supervise(None, async { work(&self).await }).await;
        drop(turns);
        let released = self.release().await;
        let value = ended.unwrap_or_else(|panic| resume_unwind(panic))?;
        released.or_else(only_loss)?;
        Ok(value)
    }

    /// Runs `work` once, and commits its writes in the request that releases the lock.
    ///
    /// The writes land only if this guard is still the holder and nothing that `work` read has
    /// changed. After an error or a panic nothing is written, with one exception that has its own
    /// error: [`Error::OutcomeUnknown`]. Dropping the future during the commit does not stop it.
    ///
    /// Nested in a `transact` of the same lock, the writes join that transaction. Nested in a
    /// `run`, they are committed at once and the lock stays held.
    pub async fn transact<T, E: From<Error>>(
        self,
        work: impl AsyncFnOnce(&Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        let _turns = self.wait_for_siblings().await;
        let outer = reentry::transaction_covering(&self.parts);
        let transaction =
            outer.as_ref().map_or_else(|| Transaction::new(self.link().clone()), Transaction::nested);
        let ended = self.supervise(Some(transaction.share()), async { work(&transaction).await }).await;
        let writes = match (&ended, outer) {
            (Ok(Ok(_)), Some(outer)) => outer.absorb(&transaction).map(|()| Vec::new()),
            (Ok(Ok(_)), None) => transaction.take_writes(),
            _ => Ok(Vec::new()),
        };
        let committed = match writes {
            Ok(writes) if !writes.is_empty() => self.commit(writes, Ending::Release).await,
            nothing => nothing.and(self.release().await.or_else(only_loss)),
        };
        let value = ended.unwrap_or_else(|panic| resume_unwind(panic))?;
        committed?;
        Ok(value)
    }

    /// Like [`transact`](Self::transact), but commits at once and keeps the lock.
    pub async fn checkpoint<T, E: From<Error>>(
        &self,
        work: impl AsyncFnOnce(&Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        let transaction = Transaction::new(self.link().clone());
        let ended = self.supervise(Some(transaction.share()), async { work(&transaction).await }).await;
        let value = ended.unwrap_or_else(|panic| resume_unwind(panic))?;
        let writes = transaction.take_writes()?;
        if !writes.is_empty() {
            self.commit(writes, Ending::Keep).await?;
        }
        Ok(value)
    }

    /// Runs `work` as this lock's holder, so that taking it inside re-enters. This is how a guard
    /// is passed to another task on purpose.
    pub async fn scope<T>(&self, work: impl Future<Output = T>) -> T {
        reentry::within(&self.parts, None, work).await
    }

    /// Stops renewing, and leaves the lock held until its lease ends. Any process can renew or
    /// release it with the handle.
    pub async fn detach(self) -> Result<Handle> {
        let grants = self.parts.iter().map(Part::grant).collect::<Option<Vec<_>>>();
        let grants = grants
            .ok_or_else(|| Error::Invalid("a guard that re-entered a lock cannot be detached".to_owned()))?;
        let entries = Grant::detach(&grants).await?;
        Ok(Handle::new(
            &self.parts[0].seat.line.registry,
            self.seats().map(|seat| &*seat.line.name).zip(entries),
        ))
    }

    fn seats(&self) -> impl Iterator<Item = &Seated> {
        self.parts.iter().map(|part| &part.seat)
    }

    fn link(&self) -> &Arc<Link> {
        &self.parts[0].seat.line.registry.link
    }

    fn check(&self) -> Result<()> {
        self.seats().try_for_each(|seat| seat.lease.check())
    }

    async fn commit(&self, writes: Vec<Write>, ending: Ending) -> Result<()> {
        let seat =
            |part: &Part| (part.seat.clone(), if part.grant().is_some() { ending } else { Ending::Keep });
        let seats = self.parts.iter().map(seat).collect();
        commit(seats, writes).await
    }

    async fn wait_for_siblings(&self) -> Vec<OwnedMutexGuard<()>> {
        let mut turns = Vec::new();
        for part in &self.parts {
            if let (Tenure::Reentered(outer), Mode::Exclusive) = (&part.tenure, part.seat.mode) {
                turns.push(outer.clone().lock_owned().await);
            }
        }
        turns
    }

    /// Runs `work` until it ends, panics or loses the lock. It has been dropped when this returns.
    async fn supervise<T, E: From<Error>>(
        &self,
        transaction: Option<Transaction>,
        work: impl Future<Output = Result<T, E>>,
    ) -> std::thread::Result<Result<T, E>> {
        let mut work = pin!(AssertUnwindSafe(reentry::within(&self.parts, transaction, work)).catch_unwind());
        let mut lost = pin!(self.lost().fuse());
        poll_fn(|context| {
            // The timer only wakes us. After a pause it may be late, so the clock decides.
            let _ = lost.as_mut().poll(context);
            match self.check() {
                Ok(()) => work.as_mut().poll(context),
                Err(lost) if self.seats().any(Seated::has_unreported_commit) => {
                    let unknown = format!("{lost}, while a commit made under it awaited its answer");
                    Poll::Ready(Ok(Err(Error::OutcomeUnknown(unknown).into())))
                }
                Err(lost) => Poll::Ready(Ok(Err(lost.into()))),
            }
        })
        .await
    }
}

/// A release that the store failed to take is retried in the background, and harms no work.
fn only_loss(error: Error) -> Result<()> {
    if matches!(error, Error::Lost { .. }) {
        return Err(error);
    }
    tracing::warn!(%error, "the work has ended, and the release is being retried");
    Ok(())
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fences: Vec<_> = self.seats().map(|seat| (&seat.line.name, seat.fence)).collect();
        f.debug_struct("Guard").field("fences", &fences).field("held", &self.is_held()).finish()
    }
}
