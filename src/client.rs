//! The entry point. Each primitive adds its own constructors to [`Client`].

use std::fmt;
use std::sync::Arc;

use crate::host::{Clock, Host, TokioClock};
use crate::store::{Link, MemoryStore, Patience, Store};
use crate::thread::Thread;
use crate::{ClientBuilder, Result, cache, idempotency, lock, rate_limit};

/// The kind of lock records, unless the builder names another.
pub(crate) const DEFAULT_KIND: &str = "locks";

/// A connection to one Datastore database and namespace. Make one for a process: clones are cheap,
/// and share connections, queues and requests.
///
/// It renews leases and talks to Datastore on a thread of its own, which ends with its last clone
/// and guard. Its futures need no particular runtime.
#[derive(Clone)]
pub struct Client {
    pub(crate) link: Arc<Link>,
    pub(crate) locks: Arc<lock::Registry>,
    pub(crate) operations: Arc<idempotency::Shared>,
    pub(crate) caches: Arc<cache::Shared>,
    /// Names this process in the claims that it writes.
    pub(crate) owner: Arc<str>,
    pub(crate) limiters: Arc<rate_limit::Registry>,
    /// The project and database. They keep this client's Redis keys apart from others'.
    #[cfg(feature = "redis")]
    pub(crate) database: Arc<str>,
}

/// What a client needs to know besides its store.
pub(crate) struct Settings {
    /// The project and database, for people and for telling one database's handles from another's.
    pub(crate) database: String,
    pub(crate) namespace: String,
    pub(crate) kind: String,
    pub(crate) owner: String,
    pub(crate) patience: Patience,
    pub(crate) seed: u64,
    pub(crate) thread: Option<Thread>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            database: "memory".to_owned(),
            namespace: String::new(),
            kind: DEFAULT_KIND.to_owned(),
            owner: format!("{}:{}", gethostname::gethostname().to_string_lossy(), std::process::id()),
            patience: Patience::default(),
            // Ids must differ between processes that start alike, so this comes from the system.
            seed: getrandom::u64().expect("the operating system supplies random numbers"),
            thread: None,
        }
    }
}

impl Client {
    /// A client for the database that the environment names. It never falls back to memory.
    ///
    /// See [`ClientBuilder`] for the variables.
    pub async fn from_env() -> Result<Self> {
        ClientBuilder::from_env().build().await
    }

    /// A builder that starts from nothing. [`ClientBuilder::from_env`] starts from the environment.
    pub fn builder() -> ClientBuilder {
        ClientBuilder::default()
    }

    /// A client on an empty store in this process's memory, for tests. It runs on the caller's
    /// tokio runtime, follows its paused time, and protects nothing from other processes.
    pub fn in_memory() -> Self {
        MemoryStore::new().client()
    }

    pub(crate) fn assemble(store: Arc<dyn Store>, clock: Arc<dyn Clock>, settings: Settings) -> Self {
        let Settings { database, namespace, kind, owner, patience, seed, thread } = settings;
        let address = format!("{database}/{namespace}/{kind}");
        let link = Link::new(store, Host::new(clock, thread, seed), patience, namespace);
        Self {
            operations: Arc::default(),
            caches: Arc::default(),
            owner: owner.as_str().into(),
            locks: lock::Registry::new(link.clone(), kind, owner, address),
            limiters: Arc::default(),
            #[cfg(feature = "redis")]
            database: database.into(),
            link,
        }
    }

    /// The project, database, namespace and kind, as one text. Clients share their locks exactly
    /// when it is equal and they use the same server.
    pub fn address(&self) -> &str {
        &self.locks.address
    }

    /// Finishes the work that dropped guards and cancelled calls left to the background.
    /// Call it before the process exits, or those locks stay taken until their leases end.
    ///
    /// Guards that are still alive keep their locks, and the client remains usable.
    pub async fn shutdown(&self) {
        self.link.host.chores_done().await;
        self.link.discard_receipts().await;
    }
}

impl MemoryStore {
    /// A new client on this store, as separate from the others as another process would be.
    pub fn client(&self) -> Client {
        Client::assemble(Arc::new(self.clone()), Arc::new(TokioClock::new()), Settings::default())
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.locks.address).finish()
    }
}
