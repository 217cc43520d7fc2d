//! The state that a client's limiters and counters share, for each store that they use.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Decision;
use super::call::Call;
use super::last_seen::{LastSeen, QuotaKey, SeenCache};
use super::turns::Turns;
use crate::lease::PerKey;
use crate::store::Link;

/// Which Redis server, or `None` for the client's own store.
type Server = Option<[u8; 32]>;

/// A client's engines: one for its own store, and one for each Redis server.
#[derive(Default)]
pub(super) struct Engines(Mutex<BTreeMap<Server, Arc<Engine>>>);

impl Engines {
    pub(super) fn engine(
        &self,
        server: Server,
        parts: impl FnOnce() -> (Arc<Link>, Option<Turns>),
    ) -> Arc<Engine> {
        let new = || {
            let (link, turns) = parts();
            Arc::new(Engine { link, turns, cache: SeenCache::default(), inboxes: PerKey::default() })
        };
        self.0.lock().entry(server).or_insert_with(new).clone()
    }
}

pub(super) struct Engine {
    pub(super) link: Arc<Link>,
    /// `None` on Redis, which holds no locks.
    pub(super) turns: Option<Turns>,
    pub(super) cache: SeenCache,
    /// One for each key that has calls. A driver task empties it.
    pub(super) inboxes: PerKey<QuotaKey, Inbox>,
}

/// The calls for one key that its driver has not picked up yet.
#[derive(Default)]
pub(super) struct Inbox {
    pub(super) calls: Mutex<Vec<Call>>,
    pub(super) wake: Notify,
}

impl Engine {
    /// The refusal of `cost`, if what was last seen makes that certain without a request.
    pub(super) fn refusal(&self, seen: Option<&LastSeen>, cost: u64, waits: bool) -> Option<Decision> {
        seen?.refusal(self.link.host.now(), cost, waits)
    }
}
