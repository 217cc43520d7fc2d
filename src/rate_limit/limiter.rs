//! `RateLimiter`, with which callers check for permits or wait for them.

use std::fmt;
use std::time::Duration;

use super::call::CallKind;
use super::named::NamedQuota;
use super::{Decision, Quota};
use crate::{Client, Error, Result};

impl Client {
    /// A limiter that gives each key its own `quota`, shared by every process that uses `name`.
    ///
    /// It costs no request, and all of a client's limiters share their state, so it can be made
    /// anew for each call. Two limits on one key, such as a minute's and a day's, need two names.
    pub fn rate_limiter(&self, name: impl AsRef<str>, quota: Quota) -> RateLimiter {
        RateLimiter { named: NamedQuota::new(self, name.as_ref(), quota), cost: 1 }
    }
}

/// Admits calls within a [`Quota`], by the store's clock. Cheap to clone.
///
/// A name is 1 to 1,000 bytes. A key is any text that is not empty.
///
/// A failure of the store is an error, never a verdict. A call that fails, or is dropped while its
/// write is under way, may use up its permits; it never adds any.
#[derive(Clone)]
pub struct RateLimiter {
    named: NamedQuota,
    cost: u64,
}

impl RateLimiter {
    /// Keeps the usage in Redis. A server that loses its data gives each key a full quota again.
    #[cfg(feature = "redis")]
    #[must_use]
    pub fn on_redis(self, redis: &crate::Redis) -> Self {
        Self { named: self.named.on_redis(redis), ..self }
    }

    /// The same limiter, with each call taking `permits` instead of one.
    ///
    /// A cost of 0 only looks. A cost above the quota is [`Error::Invalid`], as no wait would help.
    #[must_use]
    pub fn cost(&self, permits: u64) -> Self {
        Self { named: self.named.clone(), cost: permits }
    }

    /// The name under which processes share it.
    pub fn name(&self) -> &str {
        &self.named.name
    }

    /// What each key gets.
    pub fn quota(&self) -> Quota {
        self.named.quota
    }

    /// Takes the permits if `key` has them now.
    pub async fn check(&self, key: impl AsRef<str>) -> Result<Decision> {
        self.named.ask(key.as_ref(), self.cost, CallKind::Check).await.map_err(Error::into_failure)
    }

    /// Waits until `key` has the permits, and takes them. Waiting is no breach, and starts no block.
    ///
    /// The waiters of one client are served in order. Drop the future to stop waiting.
    pub async fn wait(&self, key: impl AsRef<str>) -> Result<()> {
        self.wait_timeout(key, Duration::MAX).await
    }

    /// As [`wait`](Self::wait), for `limit` at most. A write that is under way by then is awaited, for
    /// up to two seconds and four round trips.
    ///
    /// # Errors
    ///
    /// When the time is up, [`Error::RateLimited`], with no permit taken; or [`Error::Unavailable`] if
    /// the store is not answering.
    pub async fn wait_timeout(&self, key: impl AsRef<str>, limit: Duration) -> Result<()> {
        let key = key.as_ref();
        let decision = self.named.ask(key, self.cost, CallKind::Wait(limit)).await;
        require_admission(key, decision.map_err(Error::into_failure)?)
    }

    /// Gives `key` its whole quota back, and lifts its block. That holds at once for this client's
    /// calls and waiters, and within five seconds for those of other processes.
    ///
    /// # Errors
    ///
    /// After [`Error::OutcomeUnknown`], or if the future is dropped, the key was reset once or not at all.
    pub async fn reset(&self, key: impl AsRef<str>) -> Result<()> {
        self.named.ask(key.as_ref(), 0, CallKind::Reset).await.map(drop)
    }

    /// Runs `work` if `key` is admitted now, and otherwise returns [`Error::RateLimited`].
    /// The permits stay taken if `work` fails.
    pub async fn run<T, E, F>(&self, key: impl AsRef<str>, work: impl FnOnce() -> F) -> Result<T, E>
    where
        E: From<Error>,
        F: Future<Output = Result<T, E>>,
    {
        let key = key.as_ref();
        require_admission(key, self.check(key).await?)?;
        work().await
    }
}

fn require_admission(key: &str, decision: Decision) -> Result<()> {
    if decision.is_admitted() {
        return Ok(());
    }
    Err(Error::RateLimited { key: key.to_owned(), retry_after: decision.retry_after() })
}

impl fmt::Debug for RateLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let NamedQuota { name, quota, .. } = &self.named;
        f.debug_struct("RateLimiter")
            .field("name", name)
            .field("quota", quota)
            .field("cost", &self.cost)
            .finish()
    }
}
