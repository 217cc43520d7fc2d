//! What the running future holds already, and how it lends that to the calls nested in it.
//!
//! The scope belongs to a future, not to a task or a thread, so neither a future beside it nor a
//! task spawned from it inherits anything.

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

struct Scope {
    outer: Option<Arc<Scope>>,
    lenders: Vec<Arc<Lendable>>,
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
        let find = |innermost: &Arc<Scope>| {
            let scopes = std::iter::successors(Some(&**innermost), |scope| scope.outer.as_deref());
            let mut lenders = scopes.flat_map(|scope| &scope.lenders);
            let is_it = |Self { hold, .. }: &Self| {
                Arc::ptr_eq(&hold.session.registry, registry) && *hold.session.name == *name
            };
            lenders.find(|lender| is_it(lender)).cloned()
        };
        let Some(lender) = SCOPE.try_with(find).ok().flatten() else { return Ok(None) };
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

/// Runs `work` as the holder of `lenders`.
pub(super) async fn within<T>(lenders: Vec<Arc<Lendable>>, work: impl Future<Output = T>) -> T {
    SCOPE.scope(Arc::new(Scope { outer: SCOPE.try_with(Arc::clone).ok(), lenders }), work).await
}
