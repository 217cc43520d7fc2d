//! Maps in this process that stay within a budget of bytes, by dropping the least recently used entries.

use std::hash::Hash;
use std::sync::Arc;

use moka::policy::EvictionPolicy;

use crate::Key;

/// Roughly what an entry of a [`ByteCache`] takes besides its key name and its bytes.
const OVERHEAD: usize = 400;

/// A map that drops its least recently used entries once their sizes add up to more than a limit.
/// Clones share the entries.
#[derive(Clone)]
pub(crate) struct Lru<K, V>(moka::sync::Cache<K, V>);

impl<K: Hash + Eq + Send + Sync + 'static, V: Clone + Send + Sync + 'static> Lru<K, V> {
    pub(crate) fn sized_by(max_bytes: u64, size: fn(&K, &V) -> usize) -> Self {
        let weight = move |key: &K, value: &V| size(key, value).try_into().unwrap_or(u32::MAX);
        let builder = moka::sync::Cache::builder().eviction_policy(EvictionPolicy::lru());
        Self(builder.max_capacity(max_bytes).weigher(weight).build())
    }

    pub(crate) fn get(&self, key: &K) -> Option<V> {
        self.0.get(key)
    }

    pub(crate) fn insert(&self, key: K, value: V) {
        self.0.insert(key, value);
        // Evicting now keeps the bound strict. Left to itself, moka evicts on the real clock, which a
        // simulation cannot replay.
        self.0.run_pending_tasks();
    }

    pub(crate) fn remove(&self, key: &K) {
        self.0.invalidate(key);
    }

    #[cfg(test)]
    pub(crate) fn entry_count(&self) -> u64 {
        self.0.entry_count()
    }
}

/// An encoded value, with whatever its user needs to know about it, such as its age.
#[derive(Clone)]
pub(crate) struct CachedBytes<N> {
    pub(crate) bytes: Arc<[u8]>,
    pub(crate) note: N,
}

/// In-process copies of stored values, by the keys of their records.
pub(crate) type ByteCache<N> = Lru<Key, CachedBytes<N>>;

impl<N: Clone + Send + Sync + 'static> ByteCache<N> {
    pub(crate) fn new(max_bytes: u64) -> Self {
        Self::sized_by(max_bytes, |key, cached| key.size() + cached.bytes.len() + OVERHEAD)
    }
}
