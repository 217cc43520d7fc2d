//! The keys that a client has met lately. They probably have records, so a claim would be refused.

use std::collections::BTreeSet;

use crate::Key;
use crate::hash::hash;

/// At least this many are remembered, and at most twice as many.
const GENERATION: usize = 100_000;

#[derive(Default)]
pub(super) struct Seen {
    young: BTreeSet<u64>,
    old: BTreeSet<u64>,
}

impl Seen {
    /// Remembers `key`, and tells whether it was known. A wrong answer only costs a request.
    pub(super) fn meet(&mut self, key: &Key) -> bool {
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
        let mut seen = Seen::default();
        let key = |number: usize| Key::new("k", number.to_string());
        assert!((0..GENERATION * 5 / 2).all(|number| !seen.meet(&key(number))));
        assert!(seen.young.len() + seen.old.len() <= 2 * GENERATION);
        assert!(seen.meet(&key(GENERATION * 3 / 2)));
        assert!(!seen.meet(&key(0)));
    }
}
