//! Limits how many requests a client has under way, so that no sort of request can starve another.
//!
//! Each request takes one HTTP/2 stream. The streams are divided into two pools, one of them reserved for
//! lease renewals. Each sort of request has a lane, which may use only a part of its pool.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A connection to Google carries 100 requests at once, and queues the rest. These two stay below
/// that together, so a renewal never waits behind other work.
const ORDINARY_STREAMS: usize = 68;
const RENEWAL_STREAMS: usize = 28;
/// The most streams of one lane: less than half of its pool, so two stalled lanes leave room for a third.
const ORDINARY_LANE: usize = 32;
const RENEWAL_LANE: usize = 12;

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
pub(super) struct StreamPermit {
    _permits: [Option<OwnedSemaphorePermit>; 2],
}

impl Lane {
    pub(super) async fn stream(&self) -> StreamPermit {
        let own = self.own.clone().acquire_owned().await.ok();
        StreamPermit { _permits: [own, self.pool.clone().acquire_owned().await.ok()] }
    }

    pub(super) fn in_use(&self) -> usize {
        self.width - self.own.available_permits()
    }
}
