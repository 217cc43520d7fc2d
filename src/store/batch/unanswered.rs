//! Remembers which keys' commits go unanswered, so that they stop holding up the keys that they share a
//! request with.

use std::collections::HashMap;
use std::time::Duration;

use crate::Key;
use crate::hash::hash;
use crate::host::Moment;

/// After this long, no caller is still retrying the key.
const REMEMBERED: Duration = Duration::from_mins(10);

/// For each key, how many commits in a row have had no answer. It keeps hashes: a collision only
/// makes a request smaller.
#[derive(Default)]
pub(super) struct UnansweredCommits(HashMap<u64, (usize, Moment)>);

impl UnansweredCommits {
    pub(super) fn of(&self, key: &Key) -> usize {
        self.0.get(&hash(key)).map_or(0, |(count, _)| *count)
    }

    /// A commit counts from when it is sent, as its caller may try again before it has timed out.
    pub(super) fn sent(&mut self, key: &Key, now: Moment) {
        self.0.insert(hash(key), (self.of(key) + 1, now));
    }

    pub(super) fn answered(&mut self, key: &Key) {
        self.0.remove(&hash(key));
    }

    pub(super) fn forget_old(&mut self, now: Moment) {
        self.0.retain(|_, (_, sent)| now < *sent + REMEMBERED);
    }
}
