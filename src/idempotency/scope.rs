//! A scope of idempotent operations, and its settings.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;

use super::fast::{FastLevel, LocalCopies, Storage};
use super::record::{KIND, OperationRecord};
use super::seen::SeenKeys;
use crate::claim::{DEFAULT_LEASE, Flights, Retention, scope_prefix, scoped_key};
use crate::host::Moment;
use crate::limits::{check_lease, excerpt};
use crate::{Client, Error, Key, Result};

const DEFAULT_RETENTION: Duration = Duration::from_hours(30 * 24);

/// What all handles of one client have in common.
#[derive(Default)]
pub(super) struct Shared {
    pub(super) flights: Flights<OperationRecord>,
    pub(super) seen: Mutex<SeenKeys>,
    /// By scope.
    pub(super) copies: Mutex<BTreeMap<String, LocalCopies>>,
}

/// The operations of one scope, and how they are kept. Cheap to make and to clone.
///
/// Settings are checked when they are first used, before any request.
#[derive(Clone)]
pub struct Idempotency {
    pub(super) client: Client,
    pub(super) shared: Arc<Shared>,
    pub(super) scope: String,
    pub(super) lease: Duration,
    pub(super) retention: Retention,
    pub(super) fast: Option<FastLevel>,
    pub(super) head_start: Duration,
    pub(super) expect_replays: bool,
}

impl Client {
    /// Idempotent operations whose keys are apart from those of other scopes.
    pub fn idempotency(&self, scope: impl Into<String>) -> Idempotency {
        Idempotency {
            client: self.clone(),
            shared: self.shared(),
            scope: scope.into(),
            lease: DEFAULT_LEASE,
            retention: Retention::For(DEFAULT_RETENTION),
            fast: None,
            head_start: Duration::ZERO,
            expect_replays: false,
        }
    }
}

impl Idempotency {
    /// The lease of an attempt, which is renewed while it runs: how long a dead one keeps others
    /// waiting. From 100 ms to 30 days; 30 s by default.
    #[must_use]
    pub fn lease(mut self, lease: Duration) -> Self {
        self.lease = lease;
        self
    }

    /// How long after its completion an operation is replayed; 30 days by default. After that its
    /// key runs again. A record keeps the retention that it was completed with.
    #[must_use]
    pub fn retention(mut self, retention: Duration) -> Self {
        self.retention = Retention::For(retention);
        self
    }

    /// Completed operations never expire, as a migration must not.
    #[must_use]
    pub fn keep_forever(mut self) -> Self {
        self.retention = Retention::Forever;
        self
    }

    /// Keeps copies of results in this process for `retention`, and replays those with no request.
    /// A client's handles of one scope share the copies, and the first one's `max_bytes`.
    #[must_use]
    pub fn fast_level_in_memory(mut self, max_bytes: u64, retention: Duration) -> Self {
        let copies = self
            .shared
            .copies
            .lock()
            .entry(self.scope.clone())
            .or_insert_with(|| LocalCopies::new(max_bytes))
            .clone();
        self.fast = Some(FastLevel { storage: Storage::Memory(copies), retention });
        self
    }

    /// Keeps copies of results in Redis for `retention`. Redis and Datastore are asked at once,
    /// and the first hit wins, so an outage of Redis delays nobody.
    #[cfg(feature = "redis")]
    #[must_use]
    pub fn fast_level_in_redis(mut self, redis: &crate::Redis, retention: Duration) -> Self {
        let link = redis.link(&self.client, super::redis_copy::TIMEOUTS);
        self.fast = Some(FastLevel { storage: Storage::Redis(link), retention });
        self
    }

    /// Asks Datastore only once Redis has missed, or has had this long. A hit then costs no
    /// Datastore request, and every other call up to this much time. By default it is zero.
    #[cfg(feature = "redis")]
    #[must_use]
    pub fn redis_head_start(mut self, head_start: Duration) -> Self {
        self.head_start = head_start;
        self
    }

    /// For a key that this client has not met, sends a lookup beside the claim. Replaying what
    /// another process ran then takes one round trip instead of two, and costs one more request,
    /// as does a first run.
    #[must_use]
    pub fn expect_replays(mut self) -> Self {
        self.expect_replays = true;
        self
    }

    /// The time on the store's clock, for keys that name a time slot. It costs one lookup.
    pub async fn store_time(&self) -> Result<Timestamp> {
        // No record has this name, as it lacks a slash.
        Ok(self.client.link.lookup(&[Key::new(KIND, "clock")]).await?[0].time)
    }

    pub(super) fn prefix(&self) -> Result<String> {
        scope_prefix("idempotency scope", &self.scope)
    }

    /// Checks the settings too.
    pub(super) fn record_key(&self, key: &str) -> Result<Key> {
        check_lease(self.lease)?;
        if matches!(self.retention, Retention::For(Duration::ZERO)) {
            return Err(Error::Invalid("a retention of zero would replay nothing".to_owned()));
        }
        if !key.is_empty() && key.trim().is_empty() {
            return Err(Error::Invalid(format!(
                "the idempotency key {} is empty but for spaces",
                excerpt(key)
            )));
        }
        scoped_key(KIND, "idempotency key", &self.prefix()?, key)
    }

    pub(super) fn copy_result(
        &self,
        key: &Key,
        record: Option<&OperationRecord>,
        now: Option<Timestamp>,
        asked: Moment,
    ) {
        if let (Some(fast), Some(OperationRecord::Completed(completion)), Some(now)) =
            (&self.fast, record, now)
        {
            fast.keep(&self.client.link.host, key, completion, now, asked);
        }
    }
}

impl fmt::Debug for Idempotency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Idempotency").field("scope", &self.scope).finish_non_exhaustive()
    }
}
