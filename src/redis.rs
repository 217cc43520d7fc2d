//! A Redis server, for what may be lost: cached values, quotas and copies of results.

use std::fmt;
use std::sync::Arc;

use crate::Client;
use crate::store::{Link, Patience, Store};

/// A connection to Redis. Cheap to clone.
#[derive(Clone)]
pub struct Redis {
    store: Arc<dyn Store>,
}

impl Redis {
    /// Names the server, as `redis://host:port`.
    pub fn new(url: &str) -> crate::Result<Self> {
        Err(crate::Error::Config(format!("this build has no Redis store for {url}")))
    }

    /// This server as a store for `client`'s namespace.
    pub(crate) fn link(&self, client: &Client, patience: Patience) -> Arc<Link> {
        Link::new(self.store.clone(), client.link.host.clone(), patience, client.link.namespace.clone())
    }
}

impl fmt::Debug for Redis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Redis").finish_non_exhaustive()
    }
}
