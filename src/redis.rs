//! A Redis server, for what may be lost: cached values, quotas and copies of results.

use std::fmt;
use std::sync::Arc;

use crate::store::redis::{RedisStore, Server};
use crate::store::{Link, Timeouts};
use crate::{Client, Result};

/// A Redis server, version 5 or later and not in cluster mode. On Google Cloud that is Memorystore.
///
/// It can hold caches, rate limits, counters and idempotency's fast level. It cannot hold locks or
/// idempotency claims, because a failover can lose a write.
///
/// Make one for a process: clones share one connection, which is opened by the first request and
/// again after a failure. Every key starts with `dslock:`, and carries the project, database and
/// namespace of the client that uses it.
///
/// ```
/// let redis = datastore_lock::Redis::new("redis://:secret@127.0.0.1:6379")?;
/// assert_eq!(format!("{redis:?}"), r#"Redis("127.0.0.1:6379/0")"#);
/// # Ok::<(), datastore_lock::Error>(())
/// ```
#[derive(Clone)]
pub struct Redis {
    server: Arc<Server>,
}

impl Redis {
    /// Names the server, as `redis://[[user]:password@]host[:port][/database]`, or `rediss://` for TLS.
    ///
    /// # Errors
    ///
    /// [`Error::Config`](crate::Error::Config) if `url` is not of that form, or asks for TLS on a system
    /// without CA certificates. No message shows the password.
    pub fn new(url: &str) -> Result<Self> {
        Ok(Self { server: Arc::new(Server::new(url, None)?) })
    }

    /// As [`new`](Self::new), for a `rediss://` server whose certificate comes from a private
    /// authority, as Memorystore's does. Only the certificates in `pem` are trusted.
    pub fn with_certificate_authority(url: &str, pem: &[u8]) -> Result<Self> {
        Ok(Self { server: Arc::new(Server::new(url, Some(pem))?) })
    }

    /// This server as a store for `client`'s namespace.
    pub(crate) fn link(&self, client: &Client, timeouts: Timeouts) -> Arc<Link> {
        let Link { host, namespace, .. } = &*client.link;
        let store = RedisStore::new(self.server.clone(), &client.database, namespace);
        Link::new(Arc::new(store), host.clone(), timeouts, namespace.clone())
    }

    /// Tells this server and database from others, and holds no password.
    pub(crate) fn address(&self) -> &str {
        &self.server.address
    }

    /// As [`address`](Self::address), but it also tells one password from another.
    pub(crate) fn identity(&self) -> [u8; 32] {
        self.server.identity
    }
}

impl fmt::Debug for Redis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Redis").field(&self.address()).finish()
    }
}
