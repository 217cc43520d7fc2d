//! How many requests of each sort a client has under way at once.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Key;
use crate::host::Moment;

/// A connection to Google carries 100 requests at once, and queues the rest. These two stay below
/// that together, so a renewal never waits behind other work.
const ORDINARY_STREAMS: usize = 68;
const RENEWAL_STREAMS: usize = 28;
/// No two lanes can use up a pool between them.
const ORDINARY_LANE: usize = 32;
const RENEWAL_LANE: usize = 12;
/// After this long, nobody is trying again.
const SILENCE_REMEMBERED: Duration = Duration::from_secs(600);

/// A share of the connection, which its lanes divide.
pub(super) struct Pool {
    streams: Arc<Semaphore>,
    lane_width: usize,
}

impl Pool {
    pub(super) fn ordinary() -> Self {
        Self { streams: Arc::new(Semaphore::new(ORDINARY_STREAMS)), lane_width: ORDINARY_LANE }
    }

    pub(super) fn for_renewals() -> Self {
        Self { streams: Arc::new(Semaphore::new(RENEWAL_STREAMS)), lane_width: RENEWAL_LANE }
    }

    pub(super) fn lane(&self) -> Lane {
        let width = self.lane_width;
        Lane { width, own: Arc::new(Semaphore::new(width)), pool: self.streams.clone() }
    }
}

/// Room for one sort of request.
#[derive(Clone)]
pub(super) struct Lane {
    width: usize,
    own: Arc<Semaphore>,
    pool: Arc<Semaphore>,
}

/// Room for one request, until it is dropped.
pub(super) struct Stream {
    _permits: [Option<OwnedSemaphorePermit>; 2],
}

impl Lane {
    pub(super) async fn stream(&self) -> Stream {
        let own = self.own.clone().acquire_owned().await.ok();
        Stream { _permits: [own, self.pool.clone().acquire_owned().await.ok()] }
    }

    pub(super) fn in_use(&self) -> usize {
        self.width - self.own.available_permits()
    }
}

/// For each key, how many commits in a row have had no answer. It keeps hashes: a collision only
/// makes a request smaller.
#[derive(Default)]
pub(super) struct Silences(HashMap<u64, (usize, Moment)>);

impl Silences {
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
        self.0.retain(|_, (_, sent)| now < *sent + SILENCE_REMEMBERED);
    }
}

fn hash(key: &Key) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(key)
}
