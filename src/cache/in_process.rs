//! A cache's in-process level, which never goes back on this client's own writes.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;

use super::record::CachedValue;
use crate::Key;
use crate::claim::time_left;
use crate::hash::hash;
use crate::host::{Moment, less_drift};
use crate::lru::{ByteCache, CachedBytes};

/// Keys that share a stripe can only cost each other a copy.
const STRIPES: usize = 4096;

pub(super) struct InProcessLevel {
    values: ByteCache<Age>,
    writes: Mutex<RecentWrites>,
}

/// When this client's writes ended, counted in writes.
struct RecentWrites {
    count: u64,
    latest: Vec<u64>,
}

#[derive(Clone, Copy)]
struct Age {
    /// The value was the store's at some time after this.
    asked: Moment,
    expires: Moment,
}

/// Taken before a request, to judge its answer by.
#[derive(Clone, Copy)]
pub(super) struct RequestStart {
    asked: Moment,
    writes: u64,
}

/// A value that the store had at its time.
pub(super) type ValueAt<'a> = (&'a CachedValue, Timestamp);

impl InProcessLevel {
    pub(super) fn new(max_bytes: u64) -> Self {
        Self {
            values: ByteCache::new(max_bytes),
            writes: Mutex::new(RecentWrites { count: 0, latest: vec![0; STRIPES] }),
        }
    }

    pub(super) fn get(&self, key: &Key, now: Moment, staleness: Duration) -> Option<Arc<[u8]>> {
        let CachedBytes { bytes, note } = self.values.get(key)?;
        (now < note.expires && now.saturating_sub(note.asked) < less_drift(staleness)).then_some(bytes)
    }

    pub(super) fn start_request(&self, now: Moment) -> RequestStart {
        RequestStart { asked: now, writes: self.writes.lock().count }
    }

    /// Takes in what a read found.
    pub(super) fn read(&self, start: RequestStart, key: &Key, value: Option<ValueAt<'_>>) {
        self.apply_answer(&self.writes.lock(), Some(start), key, value, false);
    }

    /// Takes in writes that have ended, well or not, and spoils the reads that are under way.
    pub(super) fn wrote<'a>(&self, start: Option<RequestStart>, changes: &[(&'a Key, Option<ValueAt<'a>>)]) {
        let mut writes = self.writes.lock();
        for (key, value) in changes {
            self.apply_answer(&writes, start, key, *value, true);
        }
        writes.count += 1;
        for (key, _) in changes {
            writes.latest[stripe(key)] = writes.count;
        }
    }

    /// An answer may be older than any write that ended while it was on its way. Then a read
    /// leaves what that write left, and a write leaves nothing.
    fn apply_answer(
        &self,
        writes: &RecentWrites,
        start: Option<RequestStart>,
        key: &Key,
        value: Option<ValueAt<'_>>,
        wrote: bool,
    ) {
        match (start.filter(|start| writes.latest[stripe(key)] <= start.writes), value) {
            (Some(RequestStart { asked, .. }), Some((cached, now))) => {
                let left = time_left(now, cached.expires_at(now));
                let note = Age { asked, expires: asked.saturating_add(left) };
                self.values.insert(key.clone(), CachedBytes { bytes: cached.bytes.clone(), note });
            }
            (None, _) if !wrote => {}
            _ => self.values.remove(key),
        }
    }
}

fn stripe(key: &Key) -> usize {
    hash(key) as usize % STRIPES
}
