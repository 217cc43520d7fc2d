//! Where a client's callers for one key meet, so that they can queue in memory and share requests.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

/// At most one value for each key. It does not keep them alive: their tasks or callers do.
pub(crate) struct PerKey<K, V>(Mutex<HashMap<K, Weak<V>>>);

impl<K, V> Default for PerKey<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Clone + Eq + Hash, V> PerKey<K, V> {
    pub(crate) fn get(&self, key: &K) -> Option<Arc<V>> {
        self.0.lock().get(key)?.upgrade()
    }

    /// Calls `join` with the value for `key`, which `start` makes if there is none. The value cannot
    /// [retire](Self::retire) before `join` has returned.
    pub(crate) fn enter<T>(
        &self,
        key: &K,
        start: impl FnOnce() -> Arc<V>,
        join: impl FnOnce(&V) -> T,
    ) -> (Arc<V>, T) {
        let mut values = self.0.lock();
        let value = values.get(key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let value = start();
            values.insert(key.clone(), Arc::downgrade(&value));
            value
        });
        let joined = join(&value);
        (value, joined)
    }

    /// If `is_idle` says so, makes the next caller for `key` start afresh, unless one has replaced
    /// `value` already. Returns what `is_idle` said.
    pub(crate) fn retire(&self, key: &K, value: &V, is_idle: impl FnOnce() -> bool) -> bool {
        let (mut values, retires) = (self.0.lock(), is_idle());
        if retires && values.get(key).is_some_and(|current| std::ptr::eq(current.as_ptr(), value)) {
            values.remove(key);
        }
        retires
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn callers_share_a_value_until_it_retires_and_it_cannot_retire_its_successor() {
        let values = PerKey::default();
        let enter = |new: u32| values.enter(&"key", || Arc::new(new), |value| *value);
        let (first, _) = enter(1);
        assert!(!values.retire(&"key", &first, || false));
        assert_eq!(enter(2).1, 1);

        assert!(values.retire(&"key", &first, || true));
        let (second, _) = enter(3);
        values.retire(&"key", &first, || true);
        assert_eq!(values.get(&"key"), Some(second));
    }
}
