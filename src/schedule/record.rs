//! What is stored for a schedule: the latest tick that any process has reached, and the last run. Whether a
//! tick has run is in the record of its idempotent operation.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Entity;
use crate::idempotency::{State, Status};
use crate::store::{Record, Written, decode_state, encode_state};

pub(super) const KIND: &str = "dslock_schedules";

/// It never expires, since nothing else tells a missed tick from one before the schedule existed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct ScheduleRecord {
    /// No tick up to this time runs any more, except the open one.
    pub(super) through: Timestamp,
    /// When the tick at `through` was opened, until it is known to be over.
    pub(super) opened: Option<Timestamp>,
    /// The latest run of a tick that is no longer open.
    pub(super) last: Option<EndedRun>,
}

/// A run that is over, kept here because its own record expires.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct EndedRun {
    pub(super) tick: Timestamp,
    attempt: u32,
    owner: String,
    started: Timestamp,
    /// `None` if it was interrupted.
    completed: Option<Timestamp>,
}

impl EndedRun {
    pub(super) fn new(tick: Timestamp, status: &Status) -> Self {
        let (attempt, owner) = (status.attempt, status.owner.clone());
        Self { tick, attempt, owner, started: status.started_at, completed: status.completed_at }
    }
}

impl Record for ScheduleRecord {
    fn encode(&self, entity: &mut Entity) {
        encode_state(entity, self);
    }

    fn decode(entity: &Entity, _: Written) -> Result<Self, String> {
        decode_state(entity)
    }
}

/// A schedule's latest run. The times are the store's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LastRun {
    /// The tick that it is for.
    pub tick: Timestamp,
    /// How far it has got. A run that returned an error is interrupted.
    pub state: State,
    /// The number of its latest attempt.
    pub attempt: u32,
    /// The owner of the client that made that attempt.
    pub owner: String,
    /// When that attempt began.
    pub started_at: Timestamp,
    /// When it was completed, if it was.
    pub completed_at: Option<Timestamp>,
}

impl LastRun {
    pub(super) fn new(tick: Timestamp, status: &Status) -> Self {
        Self { state: status.state, ..Self::ended(EndedRun::new(tick, status)) }
    }

    pub(super) fn ended(EndedRun { tick, attempt, owner, started, completed }: EndedRun) -> Self {
        let state = if completed.is_some() { State::Completed } else { State::Interrupted };
        Self { tick, state, attempt, owner, started_at: started, completed_at: completed }
    }
}
