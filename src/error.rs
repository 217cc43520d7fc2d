//! The crate's one error type.

use std::time::Duration;

use crate::{Key, LossReason, Status};

/// A result whose error defaults to [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Everything that can go wrong. No case is ever reported as another.
///
/// Names, owners and other stored text appear quoted and escaped in the messages.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Someone else had the lock for as long as the caller was willing to wait.
    #[error("{0}")]
    Busy(Box<Status>),

    /// The lock or claim is no longer the caller's. A `transact` or `checkpoint` that returns this
    /// wrote nothing; what the work of a `run` had committed before stays.
    #[error("lost the lock {name:?}: {reason}")]
    Lost {
        /// The lock's name, or the claim's key.
        name: String,
        /// How it was lost.
        reason: LossReason,
    },

    /// The caller's input is wrong, and trying again will not help.
    #[error("{0}")]
    Invalid(String),

    /// The client is set up wrongly: no project, a bad endpoint, a database that does not exist or is in
    /// Native mode.
    #[error("{0}")]
    Config(String),

    /// Credentials are missing, or do not permit the request.
    #[error("{0}")]
    Credentials(String),

    /// The store could not be reached, or refused the request. None of the caller's data was written.
    #[error("{0}")]
    Unavailable(String),

    /// A write was sent, and the store could not be asked whether it landed. It may still land.
    #[error("outcome unknown: {0}")]
    OutcomeUnknown(String),

    /// An entity of a transaction was changed or created by someone else. Nothing was written.
    #[error("nothing was written: {0} was changed or created outside this transaction")]
    Conflict(Key),

    /// A stored record is damaged, of another type, or from a newer release. It was left as it is.
    #[error("cannot read {key}: {problem}")]
    BadRecord {
        /// Where the record is.
        key: Key,
        /// What is wrong with it.
        problem: String,
    },

    /// A rate limiter did not admit the call.
    #[error("the rate limit of {key:?} is used up; retry in {retry_after:?}")]
    RateLimited {
        /// The limited key.
        key: String,
        /// How long until the same call can be admitted.
        retry_after: Duration,
    },

    /// Another caller is running the idempotent operation right now.
    #[error("the operation {key:?} is in progress elsewhere")]
    InProgress {
        /// The idempotency key.
        key: String,
    },

    /// An earlier attempt died half-way, so its outside effects may or may not have happened.
    #[error(
        "attempt {attempt} of the operation {key:?} was interrupted; find out what it did, then resolve it"
    )]
    Interrupted {
        /// The idempotency key.
        key: String,
        /// The number of the attempt that died, counted from 1.
        attempt: u32,
    },

    /// The idempotency key was used before with another payload.
    #[error("the idempotency key {key:?} was already used with a different payload")]
    PayloadMismatch {
        /// The idempotency key.
        key: String,
    },

    /// The operation has completed and will not run again, but there is no result to replay.
    #[error("the operation {key:?} has completed, but its result is not stored: {reason}")]
    ResultNotStored {
        /// The idempotency key.
        key: String,
        /// Why not.
        reason: String,
    },
}

impl Error {
    /// For a write that gives the caller nothing unless it is acknowledged, such as an acquire:
    /// whatever became of it, the call has simply failed.
    pub(crate) fn into_failure(self) -> Self {
        match self {
            Self::OutcomeUnknown(cause) => Self::Unavailable(cause),
            other => other,
        }
    }
}
