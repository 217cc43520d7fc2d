//! The lease that a command runs under, be it a lock's or that of a run-once job's claim.

use std::time::Duration;

use boot_time::Instant;
use datastore_lock::idempotency::Attempt;
use datastore_lock::{LossReason, LossSignal};

use super::deadlines::Deadlines;

pub enum Lease {
    /// Of `run`.
    Lock { signal: LossSignal, ttl: Duration },
    /// Of `once`.
    Claim { attempt: Attempt, ttl: Duration },
    /// The watchdog of an enclosing run enforces it.
    Reentered,
}

impl Lease {
    /// The job's deadlines as times since `origin`. Renewals move them on.
    pub(super) fn deadlines(&self, origin: Instant) -> Deadlines {
        // The clock is read first, so that a pause between the two readings errs on the safe side.
        let now = origin.elapsed();
        let (valid_for, ttl) = match self {
            Self::Lock { signal, ttl } => (signal.valid_for(), *ttl),
            Self::Claim { attempt, ttl } => (attempt.remaining(), *ttl),
            Self::Reentered => return Deadlines::NEVER,
        };
        now.checked_add(valid_for).map_or(Deadlines::NEVER, |expiry| Deadlines::before(expiry, ttl))
    }

    pub(super) async fn lost(&self) -> LossReason {
        match self {
            Self::Lock { signal, .. } => signal.lost().await,
            Self::Claim { attempt, .. } => attempt.lost().await,
            Self::Reentered => std::future::pending().await,
        }
    }
}
