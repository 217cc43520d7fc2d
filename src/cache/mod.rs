//! A typed cache that processes share, on Datastore or on Redis.
//!
//! ```
//! use std::time::Duration;
//!
//! use datastore_lock::{Client, Error};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Error> {
//! let prices = Client::in_memory().cache::<u32>("prices");
//! let price = prices.get_with("tea", Duration::from_mins(1), async || Ok::<_, Error>(3)).await?;
//! assert_eq!(prices.get("tea").await?, Some(price));
//! prices.invalidate("tea").await?;
//! assert_eq!(prices.get("tea").await?, None);
//! # Ok(()) }
//! ```

mod in_process;
mod raw;
mod record;

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use raw::{RawCache, ValueOrClaim};
use record::{CacheRecord, CachedValue};
pub(crate) use record::{KIND, is_garbage};

use crate::claim::DEFAULT_LEASE;
use crate::limits::excerpt;
use crate::{Client, Error, Key, Result, codec};

/// Values of type `T` by key. Cheap to make and to clone.
///
/// A put or an invalidation has taken effect when it returns: no read that starts later gives an
/// older value, except from another client's [in-process level](Self::in_process).
///
/// Wherever a method takes a `ttl`, that is a `Duration`, or `None` for no expiry.
pub struct Cache<T> {
    raw: RawCache,
    values: PhantomData<fn(T) -> T>,
}

impl Client {
    /// The cache called `name`, on Datastore. Its keys are apart from those of other caches.
    pub fn cache<T>(&self, name: impl Into<String>) -> Cache<T> {
        let raw = RawCache {
            client: self.clone(),
            shared: self.shared(),
            link: self.link.clone(),
            address: Arc::default(),
            name: name.into(),
            lease: DEFAULT_LEASE,
            in_process: None,
            fails_open: false,
        };
        Cache { raw, values: PhantomData }
    }
}

impl<T> Cache<T> {
    /// Keeps the values in Redis, and not in Datastore.
    #[cfg(feature = "redis")]
    #[must_use]
    pub fn on_redis(mut self, redis: &crate::Redis) -> Self {
        let client = &self.raw.client;
        let connect = || redis.link(client, client.link.timeouts);
        self.raw.link = self.raw.shared.links.lock().entry(redis.identity()).or_insert_with(connect).clone();
        self.raw.address = redis.address().into();
        self
    }

    /// Also keeps values in this process. A read may then miss what another client wrote less than
    /// `staleness` ago, and nothing older. It never misses this client's own writes, nor an expiry.
    ///
    /// A client's handles of one cache share the level, and the first one's `max_bytes`.
    #[must_use]
    pub fn in_process(mut self, max_bytes: u64, staleness: Duration) -> Self {
        self.raw.in_process = Some((max_bytes, staleness));
        self
    }

    /// The lease of a loader, which is renewed while it runs: how long a dead one keeps others
    /// waiting. From 100 ms to 30 days; 30 s by default.
    #[must_use]
    pub fn lease(mut self, lease: Duration) -> Self {
        self.raw.lease = lease;
        self
    }

    /// Lets [`get_with`](Self::get_with) carry on while the store is [unavailable](Error::Unavailable):
    /// each caller then runs its own loader, and nothing is stored. Other calls still fail.
    #[must_use]
    pub fn fail_open(mut self) -> Self {
        self.raw.fails_open = true;
        self
    }

    /// Removes a value. A load that is under way will not store its own.
    pub async fn invalidate(&self, key: &str) -> Result<()> {
        self.invalidate_many(&[key]).await
    }

    /// Removes values, with shared requests. It is not atomic: after an error some may be gone.
    pub async fn invalidate_many(&self, keys: &[impl AsRef<str>]) -> Result<()> {
        let changes = self.raw.keys(keys)?.into_iter().map(|key| (key, CacheRecord::Empty)).collect();
        self.raw.write(changes).await
    }
}

impl<T: Serialize + DeserializeOwned> Cache<T> {
    /// The value for `key`, unless there is none or it has expired.
    ///
    /// # Errors
    ///
    /// [`Error::BadRecord`] if the stored value is not a `T`. A put or an invalidation mends that.
    pub async fn get(&self, key: &str) -> Result<Option<T>> {
        Ok(self.get_many(&[key]).await?.pop().flatten())
    }

    /// The values for `keys`, in their order, with one request for each 1,000.
    pub async fn get_many(&self, keys: &[impl AsRef<str>]) -> Result<Vec<Option<T>>> {
        let keys = self.raw.keys(keys)?;
        let found = self.raw.read(&keys).await?;
        keys.iter()
            .zip(found)
            .map(|(key, bytes)| bytes.map(|bytes| decode(key, &bytes)).transpose())
            .collect()
    }

    /// Stores a value. A load that is under way will not store its own.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if it is over 1,000,000 bytes encoded, or would not read back as it is.
    pub async fn put(&self, key: &str, value: &T, ttl: impl Into<Option<Duration>>) -> Result<()> {
        let change = self.change(key, value, checked(ttl)?)?;
        self.raw.write([change].into()).await
    }

    /// Stores values, with shared requests. All are checked before any is sent, and of two with
    /// one key the later wins. It is not atomic: after a store's error some may be stored.
    pub async fn put_many(
        &self,
        entries: &[(impl AsRef<str>, T)],
        ttl: impl Into<Option<Duration>>,
    ) -> Result<()> {
        let (ttl, mut changes) = (checked(ttl)?, BTreeMap::new());
        for (key, value) in entries {
            changes.extend([self.change(key.as_ref(), value, ttl)?]);
        }
        self.raw.write(changes).await
    }

    /// The value for `key`. If there is none, one caller across all processes runs its `load` and
    /// stores the value, while the others wait for it, through any outage of the store unless the
    /// cache [fails open](Self::fail_open).
    ///
    /// If `load` fails, panics or is dropped, the next caller runs its own. A loaded value that
    /// a put or an invalidation overtook is returned to this caller alone. So is one that
    /// [`put`](Self::put) would refuse or that the store failed to take, with a warning through `tracing`.
    pub async fn get_with<E: From<Error>>(
        &self,
        key: &str,
        ttl: impl Into<Option<Duration>>,
        load: impl AsyncFnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        let (record_key, ttl) = (self.raw.key(key)?, checked(ttl)?);
        let hold = match self.raw.read_or_claim(key, &record_key).await {
            Ok(ValueOrClaim::Value(bytes)) => return Ok(decode(&record_key, &bytes)?),
            Ok(ValueOrClaim::Claim(hold)) => Some(hold),
            Err(error @ Error::Unavailable(_)) if self.raw.fails_open => {
                tracing::warn!(cache = self.raw.name, %error, "loading without the cache");
                None
            }
            Err(error) => return Err(error.into()),
        };
        let loaded = load().await;
        let Some(hold) = hold else { return loaded };
        if self.raw.goes_without_store().await {
            tracing::warn!(cache = self.raw.name, "a load was not recorded: the store is down");
            return loaded;
        }
        let value = match loaded {
            Ok(value) => value,
            Err(error) => {
                // If this fails, the client keeps trying in the background. The caller needs the loader's
                // error.
                let _ = hold.undo().await;
                return Err(error);
            }
        };
        self.raw.fill(*hold, filled(key, &value, ttl)).await;
        Ok(value)
    }

    fn change(&self, key: &str, value: &T, ttl: Option<Duration>) -> Result<(Key, CacheRecord)> {
        Ok((self.raw.key(key)?, filled(key, value, ttl)?))
    }
}

fn checked(ttl: impl Into<Option<Duration>>) -> Result<Option<Duration>> {
    match ttl.into() {
        Some(Duration::ZERO) => {
            Err(Error::Invalid("a ttl of zero would keep nothing; `None` is no expiry".to_owned()))
        }
        ttl => Ok(ttl),
    }
}

fn filled<T: Serialize + DeserializeOwned>(
    key: &str,
    value: &T,
    ttl: Option<Duration>,
) -> Result<CacheRecord> {
    let bytes = codec::encode(value)
        .map_err(|flaw| Error::Invalid(format!("cannot cache the value for {}: {flaw}", excerpt(key))))?;
    Ok(CacheRecord::Filled(CachedValue::new(bytes, ttl)))
}

fn decode<T: DeserializeOwned>(key: &Key, bytes: &[u8]) -> Result<T> {
    codec::decode(bytes).map_err(|problem| Error::BadRecord {
        key: key.clone(),
        problem: format!("it has a value, but {problem}"),
    })
}

impl<T> Clone for Cache<T> {
    fn clone(&self) -> Self {
        Self { raw: self.raw.clone(), values: PhantomData }
    }
}

impl<T> fmt::Debug for Cache<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("name", &self.raw.name).finish_non_exhaustive()
    }
}
