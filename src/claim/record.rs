//! What a claim stores, and what it needs to know of the record that carries it. All of it is pure.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::host::{Uid, less_drift};
use crate::store::{Record, Stamp, Written, later, millis, since};

/// The lease of a claim, unless the caller sets another.
pub(crate) const DEFAULT_LEASE: Duration = Duration::from_secs(30);

/// How long a record stays after it has ceased to matter. An unanswered insert may still be on
/// its way, and would land if the record were gone. Datastore gives up on a commit after 270 s.
pub(super) const LINGER: Duration = Duration::from_mins(10);

/// When a TTL policy may delete a record that matters until `end`. The end of time is never.
pub(crate) fn linger_after(end: Timestamp) -> Option<Timestamp> {
    Some(later(end, LINGER)).filter(|time| *time < Timestamp::MAX)
}

/// The least time that this host's clock counts between the store's `now` and `end`, if there is one.
pub(crate) fn time_left(now: Timestamp, end: Option<Timestamp>) -> Duration {
    end.map_or(Duration::MAX, |end| less_drift(since(now, end)))
}

/// A claim as its record stores it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Claim {
    /// New for each write that tries to claim, so that a late one is nobody's.
    pub(crate) id: Uid,
    pub(crate) owner: String,
    #[serde(rename = "lease_ms", with = "millis")]
    pub(crate) lease: Duration,
    pub(crate) since: Stamp,
    pub(crate) renewed: Stamp,
}

impl Claim {
    pub(crate) fn settle(&mut self, written: Written) {
        self.since.settle(written);
        self.renewed.settle(written);
    }

    pub(crate) fn expires_at(&self, now: Timestamp) -> Timestamp {
        later(self.renewed.or(now), self.lease)
    }

    pub(crate) fn is_live(&self, now: Timestamp) -> bool {
        now < self.expires_at(now)
    }
}

/// How long the outcome of a claim counts. Stored as milliseconds, or as null.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Retention {
    For(#[serde(with = "millis")] Duration),
    Forever,
}

impl Retention {
    pub(crate) fn end(self, start: Timestamp) -> Option<Timestamp> {
        match self {
            Self::For(span) => Some(later(start, span)),
            Self::Forever => None,
        }
    }
}

/// A record that can carry a claim.
pub(crate) trait Claimable: Record {
    /// The claim that has not ended yet, live or not.
    fn claim(&self) -> Option<&Claim>;

    fn claim_mut(&mut self) -> Option<&mut Claim>;

    /// Drops any expiry that the record can do without, for a writer that does not know the store's time.
    fn leave_undated(&mut self) {}

    fn carries(&self, id: Uid) -> bool {
        self.claim().is_some_and(|claim| claim.id == id)
    }

    /// Whether this is what the holder of claim `id` wrote last, as far as the record tells.
    fn was_completed_by(&self, _id: Uid) -> bool {
        false
    }
}

/// What a caller wants of a record. Both answers are pure.
pub(crate) trait Interest: Clone + Send + Sync + 'static {
    type Record: Claimable;

    /// Whether `record` leaves nothing to claim or to wait for.
    fn is_answered_by(&self, record: &Self::Record, now: Timestamp) -> bool;

    /// Puts `claim` on a record that neither answers the caller nor has a live claim.
    fn claim_on(&self, record: Option<&Self::Record>, claim: Claim) -> ClaimWrites<Self::Record>;
}

#[derive(Clone)]
pub(crate) struct ClaimWrites<R> {
    pub(crate) claimed: R,
    /// What to write if the claim comes to nothing.
    pub(crate) undone: R,
}

/// A write that tried to claim.
#[derive(Clone)]
pub(super) struct PendingClaim<R> {
    pub(super) id: Uid,
    /// The version that it would replace.
    pub(super) base: Option<u64>,
    pub(super) writes: ClaimWrites<R>,
}
