//! The idempotency keys that a client has seen lately. They probably have records, so a call reads those
//! first instead of sending an insert that would be refused.

use std::collections::BTreeSet;

use crate::Key;
use crate::hash::hash;

/// At least this many are remembered, and at most twice as many.
const GENERATION: usize = 100_000;

#[derive(Default)]
pub(super) struct SeenKeys {
    young: BTreeSet<u64>,
    old: BTreeSet<u64>,
}

impl SeenKeys {
    /// Remembers `key`, and tells whether it was known. A wrong answer only costs a request.
    pub(super) fn remember(&mut self, key: &Key) -> bool {
        let hash = hash(key);
        let known = !self.young.insert(hash) || self.old.contains(&hash);
        if self.young.len() >= GENERATION {
            self.old = std::mem::take(&mut self.young);
        }
        known
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_keys_are_remembered_and_the_oldest_forgotten() {
        let mut seen = SeenKeys::default();
        let key = |number: usize| Key::new("k", number.to_string());
        assert!((0..GENERATION * 5 / 2).all(|number| !seen.remember(&key(number))));
        assert!(seen.young.len() + seen.old.len() <= 2 * GENERATION);
        assert!(seen.remember(&key(GENERATION * 3 / 2)));
        assert!(!seen.remember(&key(0)));
    }
}
