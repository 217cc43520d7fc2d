//! A named schedule: its options, its records, and its last run.

use std::time::Duration;

use jiff::Timestamp;

use super::plan::{IfMissed, Policy, RETENTION, Snapshot};
use super::record::{KIND, LastRun, ScheduleRecord};
use super::timetable::Timetable;
use crate::idempotency::{Idempotency, State};
use crate::limits::{check_lease, check_name, check_size};
use crate::store::Cell;
use crate::{Client, Error, Key, Lock, Result};

/// The idempotency scope of all ticks, and the start of all locks' names.
const SCOPE: &str = "dslock-schedule";
const MAX_NAME_BYTES: usize = 1000;
const DEFAULT_LEASE: Duration = Duration::from_secs(30);
const DEFAULT_ATTEMPTS: u32 = 5;

/// A named, recurring job. Every process that may do the job [runs](Self::run) the same schedule.
#[derive(Clone, Debug)]
#[must_use = "a schedule does nothing until it is run"]
pub struct Schedule {
    pub(super) client: Client,
    pub(super) name: String,
    pub(super) policy: Policy,
}

impl Client {
    /// The schedule with this name, of up to 1,000 bytes. Its first tick is the first one after
    /// any process has started to run it.
    pub fn schedule(&self, name: impl Into<String>, timetable: Timetable, if_missed: IfMissed) -> Schedule {
        let policy = Policy { timetable, if_missed, lease: DEFAULT_LEASE, max_attempts: DEFAULT_ATTEMPTS };
        Schedule { client: self.clone(), name: name.into(), policy }
    }
}

impl Schedule {
    /// The lease of a run, which is renewed while it lasts: how long a dead one keeps others
    /// waiting. From 100 ms to 30 days; 30 s by default.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.policy.lease = lease;
        self
    }

    /// How often [`RunAgain`](crate::idempotency::IfInterrupted::RunAgain) tries one tick, so that
    /// one that always fails does not hold up the rest. At least 1; 5 by default.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.policy.max_attempts = attempts;
        self
    }

    /// The run that is under way, or else the latest one, by any process. It takes one or two lookups.
    pub async fn last_run(&self) -> Result<Option<LastRun>> {
        self.check()?;
        let (_, Snapshot { record, status, .. }) = self.snapshot().await?;
        let Some(ScheduleRecord { through, last, .. }) = record else { return Ok(None) };
        match (status, last.map(LastRun::ended)) {
            (Some(status), _) => Ok(Some(LastRun::new(through, &status))),
            // It may have been resolved since.
            (None, Some(last)) if last.state == State::Interrupted => {
                let status = self.operations().status(&self.key_of(last.tick)).await?;
                Ok(Some(status.map(|status| LastRun::new(last.tick, &status)).unwrap_or(last)))
            }
            (None, last) => Ok(last),
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        check_size("schedule name", &self.name, MAX_NAME_BYTES)?;
        check_name("schedule name", self.name.trim())?;
        check_lease(self.policy.lease)?;
        if self.policy.max_attempts == 0 {
            return Err(Error::Invalid("a schedule with max_attempts of 0 would run nothing".to_owned()));
        }
        Ok(())
    }

    /// Reads the schedule's record, and the status of its open tick.
    pub(super) async fn snapshot(&self) -> Result<(Cell<ScheduleRecord>, Snapshot)> {
        let cell = self.client.link.read::<ScheduleRecord>(Key::new(KIND, &self.name)).await?;
        let (record, now) = (cell.record().cloned(), cell.time().expect("it has just been read"));
        let status = match record.as_ref().filter(|record| record.opened.is_some()) {
            Some(open) => self.operations().status(&self.key_of(open.through)).await?,
            None => None,
        };
        Ok((cell, Snapshot { record, status, now }))
    }

    pub(super) fn lock(&self) -> Lock {
        self.client.mutex(format!("{SCOPE}/{}", self.name)).ttl(self.policy.lease)
    }

    pub(super) fn operations(&self) -> Idempotency {
        self.client.idempotency(SCOPE).lease(self.policy.lease).retention(RETENTION)
    }

    pub(super) fn key_of(&self, tick: Timestamp) -> String {
        format!("{}@{tick}", self.name)
    }
}
