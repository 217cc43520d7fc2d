//! The guard of a held lock, and the ways to run work and commit data under it.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use super::grant::{Grant, HoldRef, commit, detach, release_together};
use super::handle::Handle;
use super::reentry::{Lendable, Scope};
use super::session::stopped;
use crate::limits::check_lease;
use crate::nesting::{self, Enclosing};
use crate::store::{Link, Write};
use crate::{Client, Error, Fence, LossReason, LossSignal, Result, Transaction};

/// A guard's hold on one name.
pub(super) struct Part {
    lendable: Arc<Lendable>,
    /// `None` if it re-entered the lock.
    grant: Option<Grant>,
}

impl Part {
    pub(super) fn owning(grant: Grant, longest_hold: Option<Duration>) -> Self {
        let (HoldRef { session, lease, .. }, now) =
            (&grant.hold, grant.hold.session.registry.link.host.now());
        if let Some(longest) = longest_hold {
            session.update(|_| lease.limit_to(now.saturating_add(longest)));
        }
        lease.begin_use();
        Self { lendable: Lendable::new(grant.hold.clone()), grant: Some(grant) }
    }

    pub(super) fn borrowing(lendable: Arc<Lendable>) -> Self {
        Self { lendable, grant: None }
    }

    fn hold(&self) -> &HoldRef {
        &self.lendable.hold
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
    /// The part of the first name given.
    first: usize,
    signal: LossSignal,
    /// The transaction in which it re-entered the lock. It stays part of that, also on another task.
    taken_in: Option<Enclosing>,
}

impl Guard {
    pub(super) fn new(mut parts: Vec<Part>, first_name: &str) -> Self {
        parts.sort_by(|a, b| a.hold().session.name.cmp(&b.hold().session.name));
        parts.shrink_to_fit();
        let holds = || parts.iter().map(Part::hold);
        let reentered = parts.iter().any(|part| part.grant.is_none());
        Self {
            first: holds().position(|hold| *hold.session.name == *first_name).unwrap_or(0),
            signal: LossSignal(holds().map(|hold| hold.lease.clone()).collect()),
            taken_in: Enclosing::find(&parts[0].hold().session.registry.link).filter(|_| reentered),
            parts,
        }
    }

    /// A guard for all the locks of `client` that the running work holds, if there are any. It waits for
    /// no other caller, and releases nothing.
    pub(crate) fn of_running_work(client: &Client) -> Option<Self> {
        let parts: Vec<_> = Scope::holds(&client.locks).into_iter().map(Part::borrowing).collect();
        let first_name = parts.first()?.hold().session.name.clone();
        Some(Self::new(parts, &first_name))
    }

    /// The name that is held. For `lock_all`, the first one given.
    pub fn name(&self) -> &str {
        &self.parts[self.first].hold().session.name
    }

    /// The fence of this grant. For `lock_all`, that of the first name given.
    pub fn fence(&self) -> Fence {
        self.parts[self.first].hold().fence
    }

    /// The fence for one of the names held. Fences of different names cannot be compared.
    pub fn fence_of(&self, name: &str) -> Option<Fence> {
        self.holds().find(|hold| *hold.session.name == *name).map(|hold| hold.fence)
    }

    /// Whether the lease is still safe. It sends no request, so a force-release shows only after
    /// the next renewal. Once false, it stays false.
    pub fn is_held(&self) -> bool {
        self.signal.is_held()
    }

    /// How long the lease is safe if it is never renewed again.
    pub fn valid_for(&self) -> Duration {
        self.signal.valid_for()
    }

    /// Completes when the lock is lost: before anyone else can take it, unless it was force-released.
    pub async fn lost(&self) -> LossReason {
        self.signal.lost().await
    }

    /// Those three checks as a value of their own, for another task or thread.
    pub fn loss_signal(&self) -> LossSignal {
        self.signal.clone()
    }

    /// Makes the lease end `lease` from now. Later automatic renewals use that length too.
    pub async fn extend(&self, lease: Duration) -> Result<()> {
        check_lease(lease)?;
        self.signal.check()?;
        let answers: Vec<_> = self.holds().map(|hold| hold.extend(lease)).collect();
        join_all(answers).await.into_iter().collect()
    }

    /// Releases the lock. A guard that re-entered it only checks that it is still held.
    ///
    /// # Errors
    ///
    /// [`Error::Lost`] if the lock was lost before this call, so that the work may not have been
    /// exclusive. After a store error the release is retried in the background.
    pub async fn release(self) -> Result<()> {
        let intact = self.signal.check();
        let owned = self.parts.iter().filter(|part| part.grant.is_some()).map(|part| part.hold().clone());
        intact.and(release_together(owned.collect()).await)
    }

    /// Runs `work`, and releases the lock after it has ended, also on an error or a panic.
    /// If the lock is lost, `work` is dropped at the point where it is waiting.
    ///
    /// Inside `work`, taking the same name again re-enters it, and the client's [`put`](Client::put),
    /// `save` and `delete` land only while the lock is held. Work that finished under a valid
    /// lease is a success even if the store then fails to take the release.
    pub async fn run<T, E: From<Error>>(
        self,
        work: impl AsyncFnOnce(&Guard) -> Result<T, E>,
    ) -> Result<T, E> {
        let ended = self.supervise(Box::pin(async { work(&self).await })).await;
        outcome(ended, self.release().await)
    }

    /// Runs `work` on a thread where it may block, and releases the lock after it has ended.
    ///
    /// Nothing can stop a thread, so the lock is kept and renewed until `work` returns, even if this
    /// future is dropped; [`Client::shutdown`](crate::Client::shutdown) waits for that. Long work
    /// should ask [`is_held`](Self::is_held) as it goes. If the lock was lost, the result is [`Error::Lost`].
    /// The client's writes that `work` blocks on land only while the lock is held.
    pub async fn run_blocking<T: Send + 'static, E: From<Error> + Send + 'static>(
        self,
        work: impl FnOnce(&Guard) -> Result<T, E> + Send + 'static,
    ) -> Result<T, E> {
        self.owned_holds("run blocking work, which could outlast the outer guard")?;
        let (host, (reply, answer)) = (self.link().host.clone(), oneshot::channel());
        let shutdown_guard = host.delay_shutdown();
        let run = Scope::blocking(self.lendables(), move || {
            let ended = catch_unwind(AssertUnwindSafe(|| {
                self.signal.check().map_err(E::from).and_then(|()| work(&self))
            }));
            // The release does not wait for the caller. If that has gone, its result is dropped here.
            let released = self.link().host.clone().finish(self.release());
            drop((reply.send((ended, released)), shutdown_guard));
        });
        host.spawn(async { drop(spawn_blocking(run)) });
        let (ended, released) = answer.await.map_err(|_| stopped())?;
        outcome(ended, released.await.unwrap_or_else(|| Err(stopped())))
    }

    /// Runs `work` once, and commits its writes in the request that releases the lock.
    ///
    /// The writes land only if this guard is still the holder and nothing that `work` read has
    /// changed. After an error or a panic nothing is written, with one exception that has its own
    /// error: [`Error::OutcomeUnknown`]. Dropping the future during the commit does not stop it.
    ///
    /// Inside a `transact` that holds the same locks, the writes join that transaction. Inside any
    /// other transaction of this client it is [`Error::Invalid`], and `work` does not run. Inside a
    /// `run`, the writes are committed at once and the lock stays held.
    pub async fn transact<T, E: From<Error>>(
        self,
        work: impl AsyncFnOnce(&Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        let own = match self.enclosing() {
            Some(outer) => outer.join(&self.signal.0)?,
            None => Enclosing::begin(self.link(), self.signal.0.clone()),
        };
        let ended = self.supervise(own.run(work)).await;
        let writes = if matches!(ended, Ok(Ok(_))) { own.transaction().finish() } else { Ok(Vec::new()) };
        let committed = match writes {
            Ok(writes) if !writes.is_empty() => self.commit(writes, true).await,
            nothing => nothing.and(self.release().await.or_else(only_loss)),
        };
        let value = ended.unwrap_or_else(|panic| resume_unwind(panic))?;
        committed?;
        Ok(value)
    }

    /// Like [`transact`](Self::transact), but commits at once and keeps the lock. So it cannot be
    /// part of another transaction.
    pub async fn checkpoint<T, E: From<Error>>(
        &self,
        work: impl AsyncFnOnce(&Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        if self.enclosing().is_some() {
            return Err(nesting::refusal().into());
        }
        let own = Enclosing::begin(self.link(), self.signal.0.clone());
        let ended = self.supervise(own.run(work)).await;
        let value = ended.unwrap_or_else(|panic| resume_unwind(panic))?;
        self.commit_and_keep(own.transaction().finish()?).await?;
        Ok(value)
    }

    /// Commits `writes` if this guard is still the holder, and keeps the lock.
    pub(crate) async fn commit_and_keep(&self, writes: Vec<Write>) -> Result<()> {
        if writes.is_empty() { Ok(()) } else { self.commit(writes, false).await }
    }

    /// Runs `work` as this lock's holder: taking the lock inside re-enters, and the client's writes land
    /// only while it is held. This is how a guard is passed to another task on purpose.
    pub async fn scope<T>(&self, work: impl Future<Output = T>) -> T {
        Scope::run(self.lendables(), nesting::within(self.enclosing(), work)).await
    }

    /// Stops renewing, and leaves the lock held until its lease ends. Any process can renew or
    /// release it with the handle.
    pub async fn detach(self) -> Result<Handle> {
        detach(self.owned_holds("be detached")?).await
    }

    /// For a `purpose` that only the lock's owner has the right to.
    fn owned_holds(&self, purpose: &str) -> Result<Vec<HoldRef>> {
        let grants =
            self.parts.iter().map(|part| Some(part.grant.as_ref()?.hold.clone())).collect::<Option<_>>();
        grants.ok_or_else(|| Error::Invalid(format!("a guard that re-entered a lock cannot {purpose}")))
    }

    fn holds(&self) -> impl Iterator<Item = &HoldRef> {
        self.parts.iter().map(Part::hold)
    }

    fn lendables(&self) -> Vec<Arc<Lendable>> {
        self.parts.iter().map(|part| part.lendable.clone()).collect()
    }

    fn link(&self) -> &Arc<Link> {
        &self.parts[0].hold().session.registry.link
    }

    fn enclosing(&self) -> Option<Enclosing> {
        Enclosing::find(self.link()).or_else(|| self.taken_in.clone().filter(Enclosing::is_open))
    }

    async fn commit(&self, writes: Vec<Write>, releases: bool) -> Result<()> {
        let hold = |part: &Part| (part.hold().clone(), releases && part.grant.is_some());
        let holds = self.parts.iter().map(hold).collect();
        commit(holds, writes).await
    }

    /// Runs `work` until it ends, panics or loses the lock. It has been dropped when this returns.
    async fn supervise<T, E: From<Error>>(
        &self,
        work: impl Future<Output = Result<T, E>>,
    ) -> std::thread::Result<Result<T, E>> {
        let work = pin!(AssertUnwindSafe(self.scope(work)).catch_unwind());
        self.signal.supervise(work).await.unwrap_or_else(|lost| {
            let unknown = || format!("{lost}, while a commit made under it awaited its answer");
            let hides_commit = self.holds().any(HoldRef::has_unreported_commit);
            Ok(Err(if hides_commit { Error::OutcomeUnknown(unknown().into()) } else { lost }.into()))
        })
    }
}

/// What work comes to that has `ended`, and whose lock was then `released`.
fn outcome<T, E: From<Error>>(
    ended: std::thread::Result<Result<T, E>>,
    released: Result<()>,
) -> Result<T, E> {
    let value = ended.unwrap_or_else(|panic| resume_unwind(panic))?;
    released.or_else(only_loss)?;
    Ok(value)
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
        let fences: Vec<_> = self.holds().map(|hold| (&hold.session.name, hold.fence)).collect();
        f.debug_struct("Guard").field("fences", &fences).field("held", &self.is_held()).finish()
    }
}
