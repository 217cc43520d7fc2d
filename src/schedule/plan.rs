//! Decides what a schedule does next: wait, run a tick, or record that one is over. Pure.
//!
//! Before a tick runs, it is *opened*: written into the schedule's record. Any process can then find the
//! idempotent operation that says how far that tick has got. The record only moves forwards, and never
//! past a tick that is running.

use std::ops::Range;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::record::{EndedRun, ScheduleRecord};
use super::timetable::Timetable;
use crate::Result;
use crate::idempotency::{IfInterrupted, State, Status};
use crate::store::{later, since};

/// How long a tick's completion is kept.
pub(super) const RETENTION: Duration = Duration::from_hours(30 * 24);
/// For this long after a tick was opened, having no record proves that it has not run.
const ABSENCE_TRUSTED: Duration = Duration::from_hours(29 * 24);
/// A tick is missed once it is this late, beyond the lease by which a dead process can delay it.
const GRACE: Duration = Duration::from_mins(1);
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_mins(5);

/// What to do about ticks that passed while every process was down, the store was out of reach, or
/// an earlier run was still going.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IfMissed {
    /// Leave them out. The latest still runs if it is late by at most a minute and one lease.
    Skip,
    /// Run the latest of them, however late.
    RunLatest,
    /// Run each of them, oldest first.
    RunAll,
}

#[derive(Clone, Debug)]
pub(super) struct Policy {
    pub(super) timetable: Timetable,
    pub(super) if_missed: IfMissed,
    pub(super) lease: Duration,
    pub(super) max_attempts: u32,
}

/// A schedule's state in the store, at the store's time `now`.
pub(super) struct Snapshot {
    pub(super) record: Option<ScheduleRecord>,
    /// The status of the open tick's operation, read after the record.
    pub(super) status: Option<Status>,
    pub(super) now: Timestamp,
}

pub(super) enum NextStep {
    /// Sleep until this time on the store's clock.
    Wait(Timestamp),
    /// Write this, and run nothing.
    Write(ScheduleRecord),
    /// Write this, and run the tick that it opens.
    Open(ScheduleRecord),
    /// Run the tick that is open.
    Run(Timestamp),
}

impl Policy {
    pub(super) fn next_step(&self, snapshot: &Snapshot, if_interrupted: IfInterrupted) -> Result<NextStep> {
        let now = snapshot.now;
        let Some(record) = &snapshot.record else {
            return Ok(NextStep::Write(ScheduleRecord { through: now, opened: None, last: None }));
        };
        let (tick, slot) = (record.through, self.timetable.slot(now)?);
        let ended = snapshot.status.as_ref().map(|status| EndedRun::new(tick, status));
        let closed =
            ScheduleRecord { through: tick, opened: None, last: ended.or_else(|| record.last.clone()) };
        let open = |due| {
            NextStep::Open(ScheduleRecord { through: due, opened: Some(now), last: closed.last.clone() })
        };
        let move_on = || Ok(self.due_after(tick, now, &slot)?.map_or(NextStep::Wait(slot.end), open));
        let Some(opened) = record.opened else { return move_on() };
        let Some(status) = &snapshot.status else {
            // Its process died before it began, or someone has resolved it as not done.
            let is_unrun = since(opened, now) < ABSENCE_TRUSTED;
            let just_before = tick.saturating_sub(SignedDuration::from_secs(1)).unwrap_or(tick);
            let is_due = is_unrun && self.due_after(just_before, now, &slot)? == Some(tick);
            return Ok(if is_due { NextStep::Run(tick) } else { NextStep::Write(closed) });
        };
        let may_retry = if_interrupted == IfInterrupted::RunAgain && status.attempt < self.max_attempts;
        match status.state {
            State::Running => Ok(NextStep::Wait(status.expires_at.unwrap_or(now).min(slot.end))),
            State::Interrupted if may_retry => {
                let retry_at = later(status.started_at, backoff(status.attempt));
                Ok(if now < retry_at { NextStep::Wait(retry_at) } else { NextStep::Run(tick) })
            }
            // It stays open until the next tick, so that resolving it can still let it run.
            State::Interrupted => move_on(),
            State::Completed => Ok(match move_on()? {
                NextStep::Wait(_) => NextStep::Write(closed),
                next => next,
            }),
        }
    }

    /// The tick after `through` that should run at `now`, which lies in `slot`.
    fn due_after(
        &self,
        through: Timestamp,
        now: Timestamp,
        slot: &Range<Timestamp>,
    ) -> Result<Option<Timestamp>> {
        Ok(match self.if_missed {
            _ if slot.start <= through => None,
            IfMissed::Skip if since(slot.start, now) > GRACE + self.lease => None,
            IfMissed::Skip | IfMissed::RunLatest => Some(slot.start),
            IfMissed::RunAll => Some(self.timetable.slot(through)?.end),
        })
    }
}

/// From the start of one attempt to the start of the next, at least.
fn backoff(attempt: u32) -> Duration {
    FIRST_BACKOFF.saturating_mul(4_u32.saturating_pow(attempt.saturating_sub(1))).min(MAX_BACKOFF)
}
