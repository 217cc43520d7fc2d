//! Named locks and their options.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tracing::Instrument;

use super::grant::Watcher;
use super::guard::Part;
use super::record::{MAX_HOLDERS, Terms};
use super::reentry::Lendable;
use super::session::Registry;
use super::{Guard, all, any};
use crate::host::Moment;
use crate::limits::{MAX_LEASE, MAX_OWNER_BYTES, MIN_LEASE, check_lease, check_name, check_size};
use crate::nesting::Enclosing;
use crate::{Client, Error, Mode, Result, Status, Transaction, telemetry};

const DEFAULT_LEASE: Duration = Duration::from_secs(30);
const MAX_DESCRIPTION_BYTES: usize = 1024;
const MAX_NAMES: usize = 500;

impl Client {
    /// A lock that has one holder at a time. Nothing is sent until it is taken.
    pub fn mutex(&self, name: impl AsRef<str>) -> Lock {
        Lock::new(self, [name], Mode::Exclusive)
    }

    /// A lock that has either one writer or up to 500 readers.
    pub fn rw_lock(&self, name: impl AsRef<str>) -> RwLock {
        RwLock(self.mutex(name))
    }

    /// A lock that has up to `permits` holders, from 1 to 500. Every permit is a lease of its own.
    /// While the name is in use, asking for it with another size is [`Error::Mismatch`].
    pub fn semaphore(&self, name: impl AsRef<str>, permits: u32) -> Lock {
        Lock::new(self, [name], Mode::Permit(permits))
    }

    /// The mutexes of up to 500 names as one lock: all or nothing, and free of deadlock in any order.
    pub fn lock_all(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Lock {
        Lock::new(self, names, Mode::Exclusive)
    }

    /// The mutex of any one of up to 500 names, such as a free shard. [`Guard::name`] tells which.
    ///
    /// It takes two requests however many names are busy. While all are, it reads them every 700 ms,
    /// and has no place in their queues. It never re-enters: a nested call takes another name.
    pub fn lock_any(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Lock {
        Lock { takes_any: true, ..self.lock_all(names) }
    }
}

/// A lock that can be taken: a mutex, a side of a read-write lock, a semaphore or a set of names.
///
/// Clients are served first come, first served, and so are the tasks of each client. Every way to
/// take it can be cancelled at any point: whatever had landed is undone in the background.
///
/// ```
/// # tokio::runtime::Runtime::new().unwrap().block_on(async {
/// # let client = datastore_lock::Client::in_memory();
/// let mutex = client.mutex("reports/daily").ttl(std::time::Duration::from_secs(30));
/// let guard = mutex.lock().await?;
/// assert!(mutex.try_lock().await?.is_none());
/// guard.release().await
/// # }).unwrap();
/// ```
#[derive(Clone)]
#[must_use = "a lock does nothing until it is taken"]
pub struct Lock {
    registry: Arc<Registry>,
    /// As given.
    names: Vec<Arc<str>>,
    takes_any: bool,
    terms: Terms,
    longest_hold: Option<Duration>,
    watcher: Option<Watcher>,
}

impl Lock {
    fn new(client: &Client, names: impl IntoIterator<Item = impl AsRef<str>>, mode: Mode) -> Self {
        let (registry, owner) = (client.locks.clone(), client.locks.owner.clone());
        let names = names.into_iter().map(|name| name.as_ref().into()).collect();
        Self {
            registry,
            names,
            terms: Terms { mode, owner, renews: true, ..Terms::fixed(DEFAULT_LEASE) },
            takes_any: false,
            longest_hold: None,
            watcher: None,
        }
    }

    /// The lease, which is renewed for as long as the guard lives. It is how long a crashed holder
    /// delays others, and a live one survives an outage of two thirds of it. From 100 ms to
    /// 30 days; the default is 30 s.
    pub fn ttl(mut self, lease: Duration) -> Self {
        (self.terms.lease, self.terms.renews) = (lease, true);
        self
    }

    /// A lease that is not renewed, except by [`Guard::extend`].
    pub fn fixed_lease(mut self, lease: Duration) -> Self {
        (self.terms.lease, self.terms.renews) = (lease, false);
        self
    }

    /// Who is shown as the holder, in up to 256 bytes. It grants nothing: two guards with one
    /// owner still exclude each other.
    pub fn owner(mut self, owner: impl AsRef<str>) -> Self {
        self.terms.owner = owner.as_ref().into();
        self
    }

    /// What the holder is doing, in up to 1,024 bytes.
    pub fn description(mut self, description: impl AsRef<str>) -> Self {
        self.terms.description = description.as_ref().into();
        self
    }

    /// Keeps the lock taken for at least this long after the grant, even if the holder releases
    /// or dies sooner. The release itself does not wait.
    pub fn hold_at_least(mut self, minimum: Duration) -> Self {
        self.terms.min_hold = minimum;
        self
    }

    /// Ends the hold this long after the grant, so that a holder that is stuck cannot renew for ever.
    /// Its guard then reports [`LossReason::HeldTooLong`](crate::LossReason), and the lock is released.
    /// It does not bind a [detached](Guard::detach) lock.
    pub fn hold_at_most(mut self, limit: Duration) -> Self {
        self.longest_hold = Some(limit);
        self
    }

    /// Calls `watcher` each time a waiting caller sees the lock busy. It costs no request.
    pub fn on_wait(mut self, watcher: impl Fn(&Status) + Send + Sync + 'static) -> Self {
        self.watcher = Some(Arc::new(watcher));
        self
    }

    /// Waits for the lock for as long as it is busy. An unreachable store is an error.
    ///
    /// This future, like those below, does not borrow the `Lock`, so it can be spawned or collected.
    pub fn lock(&self) -> impl Future<Output = Result<Guard>> + Send + use<> {
        self.clone().acquire(Duration::MAX)
    }

    /// Takes the lock if it is free or expired and nobody is waiting for it.
    pub fn try_lock(&self) -> impl Future<Output = Result<Option<Guard>>> + Send + use<> {
        self.lock_timeout(Duration::ZERO).map(|result| match result {
            Err(Error::Busy(_)) => Ok(None),
            result => result.map(Some),
        })
    }

    /// Waits for up to `limit`, and then fails with [`Error::Busy`]. Zero means one try.
    /// The store always gets two seconds for its first answer.
    pub fn lock_timeout(&self, limit: Duration) -> impl Future<Output = Result<Guard>> + Send + use<> {
        self.clone().acquire(limit)
    }

    /// Waits for the lock and calls [`Guard::run`].
    pub fn run<T, E, F>(&self, work: F) -> impl Future<Output = Result<T, E>> + use<T, E, F>
    where
        E: From<Error>,
        F: AsyncFnOnce(&Guard) -> Result<T, E>,
    {
        let locking = self.lock();
        async { locking.await?.run(work).await }
    }

    /// Waits for the lock and calls [`Guard::run_blocking`].
    pub fn run_blocking<T, E, F>(&self, work: F) -> impl Future<Output = Result<T, E>> + Send + use<T, E, F>
    where
        T: Send + 'static,
        E: From<Error> + Send + 'static,
        F: FnOnce(&Guard) -> Result<T, E> + Send + 'static,
    {
        let locking = self.lock();
        async { locking.await?.run_blocking(work).await }
    }

    /// Waits for the lock and calls [`Guard::transact`].
    pub fn transact<T, E, F>(&self, work: F) -> impl Future<Output = Result<T, E>> + use<T, E, F>
    where
        E: From<Error>,
        F: AsyncFnOnce(&Transaction) -> Result<T, E>,
    {
        let lock = self.clone();
        async {
            Enclosing::find(&lock.registry.link).map_or(Ok(()), |outer| outer.check_names(&lock.names))?;
            let guard = lock.acquire(Duration::MAX).await?;
            guard.transact(work).await
        }
    }

    async fn acquire(self, limit: Duration) -> Result<Guard> {
        let names = self.checked_names()?;
        let host = &self.registry.link.host;
        let started = host.now();
        let deadline = if limit.is_zero() { Moment::ZERO } else { started.saturating_add(limit) };
        let span = tracing::debug_span!("acquire", name = &*self.names[0], mode = ?self.terms.mode);
        let result = Box::pin(self.take(names, deadline)).instrument(span.clone()).await;
        let (waited, outcome) = (host.now().saturating_sub(started), outcome(&result));
        tracing::debug!(parent: &span, ?waited, outcome, fence = result.as_ref().ok().map(|guard| guard.fence().get()), "acquire ended");
        if telemetry::reports(&self.registry.kind) {
            telemetry::waited(waited, outcome);
        }
        result
    }

    async fn take(&self, names: Vec<Arc<str>>, deadline: Moment) -> Result<Guard> {
        let (mode, mut lenders, mut missing) = (self.terms.mode, Vec::new(), Vec::new());
        for name in names {
            match if self.takes_any { None } else { Lendable::enclosing(&self.registry, &name, mode)? } {
                Some(lender) => lenders.push(lender),
                None => missing.push(name),
            }
        }
        let acquire = async |names: &[Arc<str>]| {
            let (terms, watcher) = (Arc::new(self.terms.clone()), self.watcher.as_ref());
            let grants = match self.takes_any {
                true => vec![Box::pin(any::acquire(&self.registry, names, &terms, deadline, watcher)).await?],
                false => all::acquire(&self.registry, names, &terms, deadline, watcher).await?,
            };
            Ok::<Vec<_>, Error>(
                grants.into_iter().map(|grant| Part::owning(grant, self.longest_hold)).collect(),
            )
        };
        let mut parts = Vec::new();
        if !missing.is_empty() {
            self.registry.fail_if_down(&missing).await?;
            parts = acquire(&missing).await?;
        }
        for lender in lenders {
            match mode {
                // While the outer permit is lent, another will do as well.
                Mode::Permit(_) => tokio::select! {
                    biased;
                    hold = lender.borrow(mode, Moment::MAX) => parts.push(Part::borrowing(hold?)),
                    fresh = acquire(&self.names) => parts.extend(fresh?),
                },
                _ => parts.push(Part::borrowing(lender.borrow(mode, deadline).await?)),
            }
        }
        Ok(Guard::new(parts, &self.names[0]))
    }

    pub(crate) fn is_of(&self, client: &Client) -> bool {
        Arc::ptr_eq(&self.registry, &client.locks)
    }

    /// Checks all input, and returns the names in order, each once.
    fn checked_names(&self) -> Result<Vec<Arc<str>>> {
        let Terms { mode, owner, description, lease, min_hold, .. } = &self.terms;
        self.names.iter().try_for_each(|name| check_name("lock name", name))?;
        check_lease(*lease)?;
        check_size("owner", owner, MAX_OWNER_BYTES)?;
        check_size("description or value", description, MAX_DESCRIPTION_BYTES)?;
        let mut names = self.names.clone();
        names.sort();
        names.dedup();
        let longest = self.longest_hold.unwrap_or(Duration::MAX);
        let problem = match *mode {
            Mode::Permit(permits) if !(1..=MAX_HOLDERS).contains(&(permits as usize)) => {
                format!("a semaphore of {permits} permits is out of range; it must have 1 to {MAX_HOLDERS}")
            }
            _ if !(1..=MAX_NAMES).contains(&names.len()) => {
                format!("{} names cannot be locked together; it must be 1 to {MAX_NAMES}", names.len())
            }
            _ if *min_hold > MAX_LEASE => {
                format!("a minimum hold of {min_hold:?} is too long; the limit is 30 days")
            }
            _ if longest < MIN_LEASE.max(*min_hold) => {
                format!(
                    "a longest hold of {longest:?} is too short; it must be at least {MIN_LEASE:?}, and the minimum hold"
                )
            }
            _ => return Ok(names),
        };
        Err(Error::Invalid(problem))
    }
}

fn outcome(result: &Result<Guard>) -> &'static str {
    match result {
        Ok(_) => "granted",
        Err(Error::Busy(_)) => "busy",
        Err(_) => "error",
    }
}

impl fmt::Debug for Lock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lock").field("names", &self.names).field("terms", &self.terms).finish_non_exhaustive()
    }
}

/// A lock with a read side and a write side. Readers that come after a waiting writer wait behind
/// it, so writers do not starve. The write side is the mutex of the same name.
#[derive(Clone, Debug)]
pub struct RwLock(Lock);

impl RwLock {
    /// The side that readers share.
    pub fn read(&self) -> Lock {
        let mut lock = self.write();
        lock.terms.mode = Mode::Shared;
        lock
    }

    /// The side that excludes everyone else.
    pub fn write(&self) -> Lock {
        self.0.clone()
    }
}
