//! The common core of a limiter and a counter: a name, a quota and a store. It checks each call's
//! arguments, and maps its key to the name of a record.

use std::sync::Arc;

use super::Decision;
use super::call::CallKind;
use super::engine::{Engine, Engines};
use super::last_seen::QuotaKey;
use super::quota::{Algorithm, Quota};
use super::turns::Turns;
use crate::hash::sha256_hex;
use crate::limits::{check_size, excerpt};
use crate::{Client, Error, Result};

const MAX_NAME_BYTES: usize = 1000;
/// Longer keys are stored as their hash.
const MAX_PLAIN_KEY_BYTES: usize = 400;

#[derive(Clone)]
pub(super) struct NamedQuota {
    #[cfg(feature = "redis")]
    client: Client,
    engine: Arc<Engine>,
    pub(super) name: Arc<str>,
    pub(super) quota: Quota,
    /// How the names of its records begin. The name's length says where it ends, so no two pairs of name
    /// and key share a record.
    prefix: Arc<str>,
}

impl NamedQuota {
    pub(super) fn new(client: &Client, name: &str, quota: Quota) -> Self {
        Self {
            #[cfg(feature = "redis")]
            client: client.clone(),
            engine: client
                .shared::<Engines>()
                .engine(None, || (client.link.clone(), Some(Turns::new(client)))),
            name: name.into(),
            quota,
            prefix: format!("{}:{}:{name}", noun(quota), name.len()).into(),
        }
    }

    #[cfg(feature = "redis")]
    pub(super) fn on_redis(self, redis: &crate::Redis) -> Self {
        let client = &self.client;
        let engine = client
            .shared::<Engines>()
            .engine(Some(redis.identity()), || (redis.link(client, client.link.timeouts), None));
        Self { engine, ..self }
    }

    pub(super) async fn ask(&self, key: &str, cost: u64, kind: CallKind) -> Result<Decision> {
        self.quota.check()?;
        let (what, name, limit) = (noun(self.quota), &*self.name, self.quota.capacity());
        if name.is_empty() {
            return Err(Error::Invalid(format!(
                "a {what}'s name is empty; it must be 1 to {MAX_NAME_BYTES} bytes"
            )));
        }
        check_size("name", name, MAX_NAME_BYTES)?;
        if key.is_empty() {
            return Err(Error::Invalid(format!("the key for the {what} {} is empty", excerpt(name))));
        }
        if cost > limit {
            return Err(Error::Invalid(format!(
                "a cost of {cost} can never fit: the {what} {} holds at most {limit}",
                excerpt(name)
            )));
        }
        self.engine.ask(QuotaKey { record: self.record_name(key), quota: self.quota }, cost, kind).await
    }

    fn record_name(&self, key: &str) -> String {
        match key.len() {
            ..=MAX_PLAIN_KEY_BYTES => [&self.prefix, ":", key].concat(),
            _ => format!("{}#{}", self.prefix, sha256_hex(key)),
        }
    }
}

fn noun(quota: Quota) -> &'static str {
    if quota.algorithm == Algorithm::Counter { "counter" } else { "limit" }
}
