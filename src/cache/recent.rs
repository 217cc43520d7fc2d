//! Bytes kept in this process, within a budget. Whoever reads them judges their age.

use std::sync::Arc;

use moka::policy::EvictionPolicy;

use crate::Key;

/// Roughly what an entry takes besides its key name and its bytes.
const OVERHEAD: usize = 400;

/// Encoded bytes, with the reader's `note` on them.
#[derive(Clone)]
pub(crate) struct Kept<N> {
    pub(crate) bytes: Arc<[u8]>,
    pub(crate) note: N,
}

/// Drops the least recently used entries. Clones share them.
#[derive(Clone)]
pub(crate) struct Recent<N>(moka::sync::Cache<Key, Kept<N>>);

impl<N: Clone + Send + Sync + 'static> Recent<N> {
    pub(crate) fn new(max_bytes: u64) -> Self {
        let weight = |key: &Key, kept: &Kept<N>| {
            (key.size() + kept.bytes.len() + OVERHEAD).try_into().unwrap_or(u32::MAX)
        };
        let builder = moka::sync::Cache::builder().eviction_policy(EvictionPolicy::lru());
        Self(builder.max_capacity(max_bytes).weigher(weight).build())
    }

    pub(crate) fn get(&self, key: &Key) -> Option<Kept<N>> {
        self.0.get(key)
    }

    pub(crate) fn insert(&self, key: Key, kept: Kept<N>) {
        self.0.insert(key, kept);
        // Left to itself, moka evicts on the real clock, which a simulation cannot replay.
        self.0.run_pending_tasks();
    }

    pub(crate) fn remove(&self, key: &Key) {
        self.0.invalidate(key);
    }
}
