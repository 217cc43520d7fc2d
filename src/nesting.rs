//! Keeps track of the transaction that the running future is inside. Another that is started there joins it,
//! or is refused.
//!
//! Were it to commit by itself, a retry of the outer one would repeat its writes. It can join if
//! the outer commit checks all of its locks anyway.

use std::sync::Arc;

use crate::lease::Lease;
use crate::store::Link;
use crate::{Error, Result, Transaction};

tokio::task_local! {
    /// One for each client, innermost first.
    static ENCLOSING: Vec<Enclosing>;
}

/// A transaction whose work is running.
#[derive(Clone)]
pub(crate) struct Enclosing {
    transaction: Arc<Transaction>,
    /// The locks that its commit checks.
    leases: Arc<[Arc<Lease>]>,
}

impl Enclosing {
    /// The transaction of the client with `link` that the running future is part of.
    pub(crate) fn find(link: &Arc<Link>) -> Option<Self> {
        let find = |all: &Vec<Self>| all.iter().find(|one| one.transaction.belongs_to(link)).cloned();
        ENCLOSING.try_with(find).ok().flatten().filter(Self::is_open)
    }

    /// A new transaction, which those under some of `leases` can join.
    pub(crate) fn begin(link: &Arc<Link>, leases: Arc<[Arc<Lease>]>) -> Self {
        Self { transaction: Arc::new(Transaction::new(link.clone())), leases }
    }

    /// A transaction under `leases` that is part of this one.
    pub(crate) fn join(&self, leases: &[Arc<Lease>]) -> Result<Self> {
        if !leases.iter().all(|lease| self.leases.iter().any(|own| Arc::ptr_eq(own, lease))) {
            return Err(refusal());
        }
        Ok(Self {
            transaction: Arc::new(Transaction::nested(&self.transaction)),
            leases: self.leases.clone(),
        })
    }

    /// Refuses early what [`join`](Self::join) would, before anyone waits for a lock.
    pub(crate) fn check_names(&self, names: &[Arc<str>]) -> Result<()> {
        let is_held = |name: &Arc<str>| self.leases.iter().any(|lease| lease.name() == &**name);
        if names.iter().all(is_held) { Ok(()) } else { Err(refusal()) }
    }

    pub(crate) fn transaction(&self) -> &Transaction {
        &self.transaction
    }

    pub(crate) fn is_open(&self) -> bool {
        self.transaction.is_open()
    }

    /// Runs the transaction's own work. Nothing can join once that has ended.
    pub(crate) async fn run<T>(&self, work: impl AsyncFnOnce(&Transaction) -> T) -> T {
        struct Close<'a>(&'a Transaction);
        impl Drop for Close<'_> {
            fn drop(&mut self) {
                self.0.close();
            }
        }
        let _close = Close(&self.transaction);
        // Boxed, or each level of nesting would multiply the size of the future.
        within(Some(self.clone()), Box::pin(async { work(&self.transaction).await })).await
    }
}

/// Runs `work` as a part of `enclosing`, if there is one.
pub(crate) async fn within<T>(enclosing: Option<Enclosing>, work: impl Future<Output = T>) -> T {
    let outer = ENCLOSING.try_with(Vec::clone).unwrap_or_default();
    ENCLOSING.scope(enclosing.into_iter().chain(outer).collect(), work).await
}

/// Runs `work`, whose end is recorded at once. A transaction inside it must not join an outer one,
/// which could still fail.
pub(crate) async fn apart<T>(link: &Arc<Link>, work: impl Future<Output = T>) -> T {
    within(Enclosing::find(link).map(|outer| Enclosing { leases: Arc::default(), ..outer }), work).await
}

/// For a transaction that can join no other.
pub(crate) fn refuse_inside_another(link: &Arc<Link>) -> Result<()> {
    Enclosing::find(link).map_or(Ok(()), |_| Err(refusal()))
}

pub(crate) fn refusal() -> Error {
    Error::Invalid(
        "this transaction was started inside another that it cannot join, and would commit by itself; \
         make them one, with `client.lock_all([a, b]).transact(..)` for several locks, or \
         `idempotency.key(k).transact_under(&lock, ..)` for a key and a lock"
            .to_owned(),
    )
}
