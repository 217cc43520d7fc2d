//! Maps in this process that stay within a budget of bytes, by dropping the least recently used entries.

use std::hash::Hash;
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
        Self(lru(max_bytes, |key: &Key, kept: &Kept<N>| key.size() + kept.bytes.len() + OVERHEAD))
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

/// A map that drops its least recently used entries once their sizes add up to more than `max_bytes`.
pub(crate) fn lru<K, V>(max_bytes: u64, size: fn(&K, &V) -> usize) -> moka::sync::Cache<K, V>
where
    K: Hash + Eq + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    let weight = move |key: &K, value: &V| size(key, value).try_into().unwrap_or(u32::MAX);
    let builder = moka::sync::Cache::builder().eviction_policy(EvictionPolicy::lru());
    builder.max_capacity(max_bytes).weigher(weight).build()
}
