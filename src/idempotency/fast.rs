//! The fast level: copies of operations' results, in memory or in Redis, which spare a replay its request to
//! Datastore. It never decides who runs, and its failures are misses.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;

use super::record::Completion;
#[cfg(feature = "redis")]
use super::redis_copy;
use crate::Key;
use crate::claim::time_left;
use crate::host::{Host, Moment};
use crate::lru::{ByteCache, CachedBytes};

/// One scope's copies in this process. Clones share them.
#[derive(Clone)]
pub(super) struct LocalCopies {
    /// Each with the moment at which it expires.
    recent: ByteCache<(Completion, Moment)>,
    /// When a key was last forgotten. An answer that was asked for before may be out of date.
    forgotten: Arc<Mutex<Option<Moment>>>,
}

impl LocalCopies {
    pub(super) fn new(max_bytes: u64) -> Self {
        Self { recent: ByteCache::new(max_bytes), forgotten: Arc::default() }
    }

    fn keep(&self, key: &Key, completion: &Completion, asked: Moment, expires: Moment) {
        let forgotten = self.forgotten.lock();
        if forgotten.is_none_or(|moment| moment < asked) {
            let note = (completion.clone(), expires);
            self.recent.insert(key.clone(), CachedBytes { bytes: completion.result.clone(), note });
        }
    }

    pub(super) fn forget(&self, host: &Host, key: &Key) {
        let mut forgotten = self.forgotten.lock();
        *forgotten = Some(host.now());
        self.recent.remove(key);
    }
}

#[derive(Clone)]
pub(super) struct FastLevel {
    pub(super) storage: Storage,
    pub(super) retention: Duration,
}

#[derive(Clone)]
pub(super) enum Storage {
    Memory(LocalCopies),
    #[cfg(feature = "redis")]
    Redis(Arc<crate::store::Link>),
}

impl FastLevel {
    /// A copy in this process.
    pub(super) fn get_local(&self, host: &Host, key: &Key) -> Option<Completion> {
        match &self.storage {
            Storage::Memory(copies) => {
                let (completion, expires) = copies.recent.get(key)?.note;
                (host.now() < expires).then_some(completion)
            }
            #[cfg(feature = "redis")]
            Storage::Redis(_) => None,
        }
    }

    /// A copy on a server.
    #[cfg_attr(not(feature = "redis"), allow(unused_variables))]
    pub(super) async fn fetch(&self, key: &Key) -> Option<Completion> {
        match &self.storage {
            Storage::Memory(_) => None,
            #[cfg(feature = "redis")]
            Storage::Redis(link) => redis_copy::fetch(link, key).await,
        }
    }

    /// Copies what Datastore showed at its time `now`, in answer to a request sent after `asked`.
    /// The copy does not outlive the original.
    pub(super) fn keep(
        &self,
        host: &Arc<Host>,
        key: &Key,
        completion: &Completion,
        now: Timestamp,
        asked: Moment,
    ) {
        let left = time_left(now, completion.expires_at(now));
        let span = self.retention.min(left.saturating_sub(host.now().saturating_sub(asked)));
        match &self.storage {
            Storage::Memory(copies) => copies.keep(key, completion, asked, host.after(span)),
            #[cfg(feature = "redis")]
            Storage::Redis(link) => {
                drop(host.finish(redis_copy::keep(link.clone(), key.clone(), completion.clone(), span)))
            }
        }
    }
}
