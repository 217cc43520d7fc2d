//! A cache's optional copies of values in this process, which save a request.
//!
//! A slow read could bring back a value that this client has overwritten meanwhile. So the client numbers
//! its writes, and an answer is kept only if no write of its key has ended since the request began.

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

/// Writes are tracked in this many buckets, by hash of the key. A collision only costs a local copy.
const STRIPES: usize = 4096;

pub(super) struct InProcessLevel {
    values: ByteCache<Age>,
    writes: Mutex<RecentWrites>,
}

/// How many writes of this client have ended, and for each stripe the number of the latest.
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

/// The time and the count of writes when a request began, which show later whether its answer is
/// outdated.
#[derive(Clone, Copy)]
pub(super) struct RequestStart {
    asked: Moment,
    writes: u64,
}

/// A value, and the store's time at which it was current.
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

    /// Keeps what a read found.
    pub(super) fn read(&self, start: RequestStart, key: &Key, value: Option<ValueAt<'_>>) {
        self.apply_answer(&self.writes.lock(), Some(start), key, value, false);
    }

    /// Notes writes that have ended, also in failure. The answers to reads that are under way will not be
    /// kept.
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

    /// Keeps or removes the copy of `key`. If another write ended while the request was under way, the
    /// answer may be older than that write. A read's answer is then ignored, and a write's removes the
    /// copy, as the order of the two writes is unknown.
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
