//! Keeps track of the locks that the running work holds. A nested call for one of them borrows it instead of
//! waiting for ever, and the client's writes are committed under them.
//!
//! A scope belongs to a future or a closure, not to a task or a thread, so neither a future beside it nor a
//! task spawned from it inherits anything.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::grant::HoldRef;
use super::record::MAX_HOLDERS;
use super::session::Registry;
use crate::host::Moment;
use crate::{Error, Mode, Result};

/// One for each reader that a hold can be lent to. Anyone else borrows them all.
const SHARES: u32 = MAX_HOLDERS as u32;

tokio::task_local! {
    static SCOPE: Arc<Scope>;
}

/// One guard whose work is running, and those of the work around it.
pub(super) struct Scope {
    outer: Option<Arc<Scope>>,
    lenders: Vec<Arc<Lendable>>,
    /// Blocking work can outlast the guards and the transaction around it, so it re-enters nothing.
    is_blocking: bool,
}

impl Scope {
    /// Runs `work` as the holder of `lenders`.
    pub(super) async fn run<T>(lenders: Vec<Arc<Lendable>>, work: impl Future<Output = T>) -> T {
        SCOPE.scope(Arc::new(Self { outer: Self::current(), lenders, is_blocking: false }), work).await
    }

    /// Wraps `work` so that it runs as the holder of `lenders` and of the caller's locks, on any thread.
    pub(super) fn blocking<T>(lenders: Vec<Arc<Lendable>>, work: impl FnOnce() -> T) -> impl FnOnce() -> T {
        let scope = Arc::new(Self { outer: Self::current(), lenders, is_blocking: true });
        || SCOPE.sync_scope(scope, work)
    }

    /// The running work's holds in `registry`, lost ones too. A commit can check only one hold of a name,
    /// so of several permits this gives the innermost.
    pub(super) fn holds(registry: &Arc<Registry>) -> Vec<Arc<Lendable>> {
        let mut by_name = BTreeMap::new();
        for scope in Self::innermost_first() {
            for lender in scope.lenders_in(registry) {
                by_name.entry(lender.hold.session.name.clone()).or_insert_with(|| lender.clone());
            }
        }
        by_name.into_values().collect()
    }

    fn current() -> Option<Arc<Self>> {
        SCOPE.try_with(Arc::clone).ok()
    }

    fn innermost_first() -> impl Iterator<Item = Arc<Self>> {
        std::iter::successors(Self::current(), |scope| scope.outer.clone())
    }

    fn lenders_in(&self, registry: &Arc<Registry>) -> impl Iterator<Item = &Arc<Lendable>> {
        self.lenders.iter().filter(|lender| Arc::ptr_eq(&lender.hold.session.registry, registry))
    }
}

/// One name of a guard. Nested calls borrow it, and exclude each other as they would outside.
pub(super) struct Lendable {
    pub(super) hold: HoldRef,
    /// As its caller asked for it: a reader can have borrowed a writer's hold.
    mode: Mode,
    shares: Arc<Semaphore>,
    /// What it was borrowed from, for as long as it, or any borrower of its own, lasts.
    _loan: Option<(OwnedSemaphorePermit, Arc<Lendable>)>,
}

impl Lendable {
    pub(super) fn new(hold: HoldRef) -> Arc<Self> {
        Self::with_loan(hold.mode, hold, None)
    }

    fn with_loan(mode: Mode, hold: HoldRef, loan: Option<(OwnedSemaphorePermit, Arc<Self>)>) -> Arc<Self> {
        Arc::new(Self { hold, mode, shares: Arc::new(Semaphore::new(SHARES as usize)), _loan: loan })
    }

    /// The running future's hold on `name`, if it has one that can be lent in `wanted` mode.
    pub(super) fn enclosing(registry: &Arc<Registry>, name: &str, wanted: Mode) -> Result<Option<Arc<Self>>> {
        let find = |scope: Arc<Scope>| {
            scope.lenders_in(registry).find(|lender| *lender.hold.session.name == *name).cloned()
        };
        let mut scopes = Scope::innermost_first().take_while(|scope| !scope.is_blocking);
        let Some(lender) = scopes.find_map(find) else { return Ok(None) };
        lender.hold.lease.check()?;
        match (lender.mode, wanted) {
            (Mode::Shared, Mode::Exclusive) => Err(Error::Invalid(format!(
                "the write side of {name:?} was asked for inside its read side, which would wait for ever"
            ))),
            // No retry can help while the caller itself is the holder.
            (in_use, wanted) if in_use.clashes_with(wanted) => {
                Err(Error::Invalid(Error::Mismatch { name: name.to_owned(), in_use, wanted }.to_string()))
            }
            _ => Ok(Some(lender)),
        }
    }

    /// Borrows this hold, once the calls beside the caller have left room.
    pub(super) async fn borrow(self: &Arc<Self>, mode: Mode, deadline: Moment) -> Result<Arc<Self>> {
        let (HoldRef { session, lease, .. }, wanted) =
            (&self.hold, if mode == Mode::Shared { 1 } else { SHARES });
        let shares = match self.shares.clone().try_acquire_many_owned(wanted) {
            Ok(shares) => shares,
            Err(_) => tokio::select! {
                biased;
                reason = lease.lost() => return Err(lease.error(reason)),
                Ok(shares) = self.shares.clone().acquire_many_owned(wanted) => shares,
                () = session.registry.link.host.sleep_until(deadline) => return Err(self.hold.busy()),
            },
        };
        Ok(Self::with_loan(mode, self.hold.clone(), Some((shares, self.clone()))))
    }
}
