//! The lease that a job runs under, whichever primitive it comes from.

use std::time::Duration;

use datastore_lock::idempotency::Attempt;
use datastore_lock::{LossReason, LossSignal};

pub enum Lease {
    Lock(LossSignal),
    Claim(Attempt),
    /// The watchdog of an enclosing run enforces it.
    Reentered,
}

impl Lease {
    /// The time that is safe from now. Renewals increase it.
    pub(super) fn valid_for(&self) -> Duration {
        match self {
            Self::Lock(signal) => signal.valid_for(),
            Self::Claim(attempt) => attempt.remaining(),
            Self::Reentered => Duration::MAX,
        }
    }

    pub(super) async fn lost(&self) -> LossReason {
        match self {
            Self::Lock(signal) => signal.lost().await,
            Self::Claim(attempt) => attempt.lost().await,
            Self::Reentered => std::future::pending().await,
        }
    }
}
