//! The crate's one error type.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use crate::{Key, Mode, Status};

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

    /// The name is in use as another sort of lock, or as a semaphore of another size. That ends when
    /// its present holders and waiters have gone, as during a deployment that changes the size.
    #[error("{name:?} is in use as {}, and was asked for as {}; all clients must agree", sort(*in_use), sort(*wanted))]
    Mismatch {
        /// The lock's name.
        name: String,
        /// How others hold it, or wait for it.
        in_use: Mode,
        /// How the caller asked for it.
        wanted: Mode,
    },

    /// The client is set up wrongly: no project, a bad endpoint, a database that does not exist or is in
    /// Native mode.
    #[error(transparent)]
    Config(Cause),

    /// Credentials are missing, or do not permit the request.
    #[error(transparent)]
    Credentials(Cause),

    /// The store could not be reached, or refused the request. None of the caller's data was written.
    #[error(transparent)]
    Unavailable(Cause),

    /// A write was sent, and the store could not be asked whether it landed. It may still land.
    #[error("outcome unknown: {0}")]
    OutcomeUnknown(#[source] Cause),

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

/// The error of work whose task was dropped under it.
pub(crate) fn runtime_gone() -> Error {
    Error::OutcomeUnknown("the runtime shut down during a write".into())
}

fn sort(mode: Mode) -> String {
    match mode {
        Mode::Permit(permits) => format!("a semaphore of size {permits}"),
        _ => "a mutex or read-write lock".to_owned(),
    }
}

impl Error {
    /// Whether the same call, made again later, can succeed with nothing else changed.
    ///
    /// It does not say that your own work is safe to repeat. A `transact` that fails in one of these
    /// ways has written nothing; [`OutcomeUnknown`](Self::OutcomeUnknown) may have, so it is not one.
    pub fn is_retryable(&self) -> bool {
        match self {
            Self::Busy(_)
            | Self::Lost { .. }
            | Self::Mismatch { .. }
            | Self::Unavailable(_)
            | Self::Conflict(_)
            | Self::RateLimited { .. }
            | Self::InProgress { .. } => true,
            Self::Invalid(_)
            | Self::Config(_)
            | Self::Credentials(_)
            | Self::OutcomeUnknown(_)
            | Self::BadRecord { .. }
            | Self::Interrupted { .. }
            | Self::PayloadMismatch { .. }
            | Self::ResultNotStored { .. } => false,
        }
    }

    /// Its message, with its source.
    pub(crate) fn cause(&self) -> Cause {
        match self {
            Self::Config(cause)
            | Self::Credentials(cause)
            | Self::Unavailable(cause)
            | Self::OutcomeUnknown(cause) => cause.retold(self.to_string()),
            _ => self.to_string().into(),
        }
    }

    /// For a write that gives the caller nothing unless it is acknowledged, such as an acquire:
    /// whatever became of it, the call has simply failed.
    pub(crate) fn into_failure(self) -> Self {
        match self {
            Self::OutcomeUnknown(cause) => Self::Unavailable(cause),
            other => other,
        }
    }
}

/// Why a lock is no longer held.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LossReason {
    /// The lease ran out: it was fixed, or the process was paused or starved.
    Expired,
    /// The lease ran out while renewals were failing, with this error.
    RenewalFailed(String),
    /// The store no longer lists this holder: it was force-released, taken over or already released.
    Revoked,
    /// The holder let go. Only a guard that re-entered the lock can outlive that.
    Released,
    /// It has been held for as long as [`hold_at_most`](crate::Lock::hold_at_most) allows.
    HeldTooLong,
}

impl LossReason {
    pub(crate) fn label(&self) -> &'static str {
        match self {
            Self::Expired => "expired",
            Self::RenewalFailed(_) => "renewal_failed",
            Self::Revoked => "revoked",
            Self::Released => "released",
            Self::HeldTooLong => "held_too_long",
        }
    }
}

impl fmt::Display for LossReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Expired => f.write_str("its lease ran out"),
            Self::RenewalFailed(cause) => write!(f, "its lease could not be renewed in time: {cause}"),
            Self::Revoked => f.write_str("it was released or taken over"),
            Self::Released => f.write_str("its holder released it"),
            Self::HeldTooLong => f.write_str("it was held for longer than its limit"),
        }
    }
}

/// Why the store, or the way to it, failed. It reads as its message, which is safe to print, and its
/// `source()` is the error of the network, of Redis or of your token provider, if there was one.
#[derive(Clone)]
pub struct Cause {
    message: String,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Cause {
    /// A cause whose `source()` is `source`.
    pub fn new(
        message: impl Into<String>,
        source: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> Self {
        Self { message: message.into(), source: Some(source.into().into()) }
    }

    /// Another message for the same source.
    pub(crate) fn retold(&self, message: String) -> Self {
        Self { message, source: self.source.clone() }
    }
}

impl From<String> for Cause {
    fn from(message: String) -> Self {
        Self { message, source: None }
    }
}

impl From<&str> for Cause {
    fn from(message: &str) -> Self {
        message.to_owned().into()
    }
}

impl Deref for Cause {
    type Target = str;

    fn deref(&self) -> &str {
        &self.message
    }
}

/// Causes are equal if their messages are.
impl PartialEq for Cause {
    fn eq(&self, other: &Self) -> bool {
        self.message == other.message
    }
}

impl Eq for Cause {}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.message.fmt(f)
    }
}

/// Only the message, as the source's own text has not been cleared of secrets.
impl fmt::Debug for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.message, f)
    }
}

impl std::error::Error for Cause {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}
