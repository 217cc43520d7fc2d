//! The entry point. Each primitive adds its own constructors to [`Client`].

use std::any::{Any, TypeId};
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::host::{Clock, Host, TokioClock};
use crate::lock;
use crate::store::{Link, MemoryStore, Store, Timeouts};
use crate::thread::Thread;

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
    /// Names this process in the claims that it writes.
    pub(crate) owner: Arc<str>,
    /// What each of the other primitives keeps for this client, by type.
    shared: Arc<Mutex<BTreeMap<TypeId, Arc<dyn Any + Send + Sync>>>>,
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
    pub(crate) timeouts: Timeouts,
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
            timeouts: Timeouts::default(),
            // Ids must differ between processes that start alike, so this comes from the system.
            seed: getrandom::u64().expect("the operating system supplies random numbers"),
            thread: None,
        }
    }
}

impl Client {
    /// A client on an empty store in this process's memory, for tests. It runs on the caller's
    /// tokio runtime, follows its paused time, and protects nothing from other processes.
    pub fn in_memory() -> Self {
        MemoryStore::new().client()
    }

    pub(crate) fn assemble(store: Arc<dyn Store>, clock: Arc<dyn Clock>, settings: Settings) -> Self {
        let Settings { database, namespace, kind, owner, timeouts, seed, thread } = settings;
        let address = format!("{database}/{namespace}/{kind}");
        let link = Link::new(store, Host::new(clock, thread, seed), timeouts, namespace);
        Self {
            owner: owner.as_str().into(),
            locks: lock::Registry::new(link.clone(), kind, owner, address),
            shared: Arc::default(),
            #[cfg(feature = "redis")]
            database: database.into(),
            link,
        }
    }

    /// This client's one `T`. It must not own the client.
    pub(crate) fn shared<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        let value =
            self.shared.lock().entry(TypeId::of::<T>()).or_insert_with(|| Arc::new(T::default())).clone();
        value.downcast().expect("it is filed under its type")
    }

    /// A client on the same connection whose locks are of another `kind`. It shares nothing else.
    pub(crate) fn with_lock_kind(&self, kind: &str) -> Self {
        let (owner, address) = (self.owner.to_string(), format!("{}/{kind}", self.address()));
        let locks = lock::Registry::new(self.link.clone(), kind.to_owned(), owner, address);
        Self { locks, shared: Arc::default(), ..self.clone() }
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
        self.link.host.background_work_done().await;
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
