//! Watching leases from elsewhere, and stopping work when one ends.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_all;

use super::deadline::Lease;
use crate::{LossReason, Result};

/// Tells whether a guard's lock is still held, wherever the guard itself cannot go. It does not keep
/// the lock, and once the guard is gone it reports [`LossReason::Released`].
#[derive(Clone)]
pub struct LossSignal(pub(crate) Arc<[Arc<Lease>]>);

impl LossSignal {
    /// As [`Guard::is_held`](crate::Guard::is_held).
    pub fn is_held(&self) -> bool {
        self.check().is_ok()
    }

    /// As [`Guard::valid_for`](crate::Guard::valid_for).
    pub fn valid_for(&self) -> Duration {
        self.0.iter().map(|lease| lease.time_left()).min().unwrap_or_default()
    }

    /// As [`Guard::lost`](crate::Guard::lost).
    pub async fn lost(&self) -> LossReason {
        self.first_lost().await.1
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.0.iter().try_for_each(|lease| lease.check())
    }

    /// The output of `work`, which is polled only while every lease lasts.
    pub(crate) async fn supervise<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            (lease, reason) = self.first_lost() => Err(lease.error(reason)),
            output = work => Ok(output),
        }
    }

    async fn first_lost(&self) -> (&Lease, LossReason) {
        let (reason, index, _) = select_all(self.0.iter().map(|lease| Box::pin(lease.lost()))).await;
        (&self.0[index], reason)
    }
}

impl fmt::Debug for LossSignal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LossSignal").field("held", &self.is_held()).finish()
    }
}
