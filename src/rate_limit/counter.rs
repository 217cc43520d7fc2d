//! `Counter`: a count for each key that expires. It is a fixed-window limiter whose usage is the answer.

use std::fmt;
use std::time::Duration;

use super::call::CallKind;
use super::named::NamedQuota;
use super::{Decision, Quota};
use crate::limits::excerpt;
use crate::{Client, Error, Result};

impl Client {
    /// A count for each key, shared by every process that uses `name`. It returns to zero `life`
    /// after its first addition.
    pub fn counter(&self, name: impl AsRef<str>, life: Duration) -> Counter {
        Counter { named: NamedQuota::new(self, name.as_ref(), Quota::counter(life)) }
    }
}

/// Counts that expire. Cheap to clone. Names and keys are as for a [`RateLimiter`](super::RateLimiter).
#[derive(Clone)]
pub struct Counter {
    named: NamedQuota,
}

/// One key's count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Count {
    /// The sum of the additions since the count was last zero.
    pub value: u64,
    /// How long until it is zero again.
    pub expires_in: Duration,
}

impl Counter {
    /// Keeps the counts in Redis. A server that loses its data starts them again from zero.
    #[cfg(feature = "redis")]
    #[must_use]
    pub fn on_redis(self, redis: &crate::Redis) -> Self {
        Self { named: self.named.on_redis(redis) }
    }

    /// Adds `amount`, once, and returns the count that this addition made.
    ///
    /// # Errors
    ///
    /// After [`Error::OutcomeUnknown`], or if the future is dropped, it was added once or not at
    /// all. After any other error it was not added. A count cannot pass 10^15.
    pub async fn add(&self, key: impl AsRef<str>, amount: u64) -> Result<Count> {
        let key = key.as_ref();
        let decision = self.named.ask(key, amount, CallKind::Check).await?;
        let Decision { limit, remaining, reset, .. } = decision;
        let value = limit - remaining;
        if !decision.is_admitted() {
            let key = excerpt(key);
            return Err(Error::Invalid(format!(
                "cannot add {amount} to {key}: it is {value}, and the limit is {limit}"
            )));
        }
        Ok(Count { value, expires_in: reset })
    }

    /// The count now.
    pub async fn get(&self, key: impl AsRef<str>) -> Result<Count> {
        self.add(key, 0).await.map_err(Error::into_failure)
    }
}

impl fmt::Debug for Counter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let NamedQuota { name, quota, .. } = &self.named;
        f.debug_struct("Counter").field("name", name).field("life", &quota.period).finish()
    }
}
