//! One process's part in a schedule: sleeping until a tick, and taking a turn at it.
//!
//! The lock keeps runs apart, and is held for every change of the schedule's record. The tick's
//! idempotent operation tells whether it has run, is running or was interrupted.

use std::fmt::Display;
use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use jiff::Timestamp;

use super::named::Schedule;
use super::plan::NextStep;
use super::record::ScheduleRecord;
use crate::host::less_drift;
use crate::idempotency::{Attempt, IfInterrupted, State};
use crate::outage::Outage;
use crate::store::{Cell, Decision, Update, View, since};
use crate::{Error, Fence, Guard, Result};

/// Spreads the fleet's wake-ups, so that its processes do not all write the lock at once.
const JITTER: Duration = Duration::from_millis(200);
/// A longer sleep ends early and is checked against the store's clock, as this host's can drift.
const EXACT_SLEEP: Duration = Duration::from_secs(100);
const MAX_SLEEP: Duration = Duration::from_hours(1);
/// The pause after a turn that came to nothing doubles within these bounds.
const MIN_PAUSE: Duration = Duration::from_millis(250);
const MAX_PAUSE: Duration = Duration::from_secs(4);

/// What a job may know of the run that it is.
#[derive(Clone, Debug)]
pub struct Tick {
    time: Timestamp,
    attempt: Attempt,
    fence: Fence,
}

impl Tick {
    /// When it was due. A late run should go by this, and not by the present.
    pub fn time(&self) -> Timestamp {
        self.time
    }

    /// 1, plus the number of earlier attempts at this tick that were interrupted.
    pub fn attempt(&self) -> u32 {
        self.attempt.number()
    }

    /// The idempotency key to pass to an outside system. All attempts at one tick have the same.
    pub fn downstream_key(&self) -> &str {
        self.attempt.downstream_key()
    }

    /// The fence of the schedule's lock, which rises from each attempt to the next.
    pub fn fence(&self) -> Fence {
        self.fence
    }
}

impl Schedule {
    /// Calls `job` for each tick that falls to this process, for as long as the future lives.
    /// Each run gets a clone of it.
    ///
    /// An error from `job` is logged and leaves the tick interrupted. So does a panic, which ends
    /// this future, dropping the future during a run, or losing the lease, which drops the run.
    /// [`IfInterrupted::RunAgain`] then repeats the tick, up to [`max_attempts`](Self::max_attempts).
    /// [`IfInterrupted::Refuse`] leaves it to be resolved. Later ticks run in either case.
    ///
    /// # Errors
    ///
    /// It outlasts any outage, and returns only with an error that no retry mends: bad settings or
    /// credentials, or a record that it cannot read.
    pub async fn run<E: Display>(
        self,
        if_interrupted: IfInterrupted,
        job: impl AsyncFn(Tick) -> Result<(), E> + Clone,
    ) -> Result<()> {
        self.run_until(std::future::pending(), if_interrupted, job).await
    }

    /// As [`run`](Self::run), until `stop` completes. A run that is under way ends first.
    pub async fn run_until<E: Display>(
        self,
        stop: impl Future<Output = ()>,
        if_interrupted: IfInterrupted,
        job: impl AsyncFn(Tick) -> Result<(), E> + Clone,
    ) -> Result<()> {
        // A spawned task's result is easily overlooked, and a job that never runs makes no noise.
        let served = self.serve(stop, if_interrupted, job).await;
        served.inspect_err(|error| tracing::error!(schedule = self.name, %error, "the schedule has ended"))
    }

    async fn serve<E: Display>(
        &self,
        stop: impl Future<Output = ()>,
        if_interrupted: IfInterrupted,
        job: impl AsyncFn(Tick) -> Result<(), E> + Clone,
    ) -> Result<()> {
        self.check()?;
        let (host, mut stop) = (&self.client.link.host, pin!(stop));
        let mut runner = Runner { schedule: self, if_interrupted, pause: MIN_PAUSE, reported: None };
        let (mut outage, mut wake) = (Outage::default(), host.now());
        loop {
            let waited = tokio::select! {
                biased;
                () = &mut stop => return Ok(()),
                waited = host.sleep_until(wake).then(|()| Box::pin(runner.wait_for_turn())) => waited,
            };
            let turn = match waited {
                // The compiler cannot prove a call through a reference `Send` if `job` borrows anything.
                Ok(guard) => Box::pin(runner.take_turn(guard, job.clone())).await,
                Err(error) => Err(error),
            };
            match turn {
                Ok(()) => outage.answered(),
                Err(error) if Outage::explains(&error) || is_race(&error) => {
                    if !outage.has_begun() {
                        tracing::warn!(schedule = self.name, %error, "the schedule is held up, and keeps trying");
                    }
                    outage.failed(host, &error);
                    wake = outage.next_try();
                }
                Err(error) => return Err(error),
            }
        }
    }
}

/// Whether another process acted first. Reading the schedule again then shows what to do.
fn is_race(error: &Error) -> bool {
    matches!(
        error,
        Error::Lost { .. }
            | Error::InProgress { .. }
            | Error::Interrupted { .. }
            | Error::ResultNotStored { .. }
    )
}

struct Runner<'a> {
    schedule: &'a Schedule,
    if_interrupted: IfInterrupted,
    pause: Duration,
    /// The start of the latest attempt that was logged as interrupted.
    reported: Option<Timestamp>,
}

/// Why an attempt did not complete.
enum AttemptError {
    Job(String),
    Store(Error),
}

impl From<Error> for AttemptError {
    fn from(error: Error) -> Self {
        Self::Store(error)
    }
}

impl Runner<'_> {
    /// Sleeps until there is something to do, and takes the lock. It polls instead of queueing, because
    /// whoever holds the lock does the work, and leaves none for a waiter.
    async fn wait_for_turn(&mut self) -> Result<Guard> {
        let host = &self.schedule.client.link.host;
        loop {
            let sleep = match self.read_and_plan().await? {
                (_, NextStep::Wait(until), now) => {
                    self.pause = MIN_PAUSE;
                    let left = since(now, until);
                    if left > EXACT_SLEEP { less_drift(left).min(MAX_SLEEP) } else { left }
                }
                _ => match self.schedule.lock().try_lock().await? {
                    Some(guard) => return Ok(guard),
                    None => {
                        let next = (self.pause * 2).min(MAX_PAUSE);
                        std::mem::replace(&mut self.pause, next)
                    }
                },
            };
            host.sleep(sleep + host.jitter(JITTER)).await;
        }
    }

    /// Runs at most one attempt, and releases the lock.
    async fn take_turn<E: Display>(
        &mut self,
        guard: Guard,
        job: impl AsyncFnOnce(Tick) -> Result<(), E>,
    ) -> Result<()> {
        let turn = async |guard: &Guard| {
            let (cell, step, _) = self.read_and_plan().await?;
            let tick = match step {
                NextStep::Wait(_) => return Ok(()),
                NextStep::Write(next) => return self.write(cell, next).await.map(drop),
                NextStep::Run(tick) => tick,
                NextStep::Open(next) => match self.write(cell, next.clone()).await? {
                    true => next.through,
                    false => return Ok(()),
                },
            };
            self.attempt(tick, guard, job).await?;
            if let (cell, NextStep::Write(closed), _) = self.read_and_plan().await? {
                self.write(cell, closed).await?;
            }
            Ok(())
        };
        guard.run(turn).await
    }

    async fn attempt<E: Display>(
        &self,
        time: Timestamp,
        guard: &Guard,
        job: impl AsyncFnOnce(Tick) -> Result<(), E>,
    ) -> Result<()> {
        let schedule = self.schedule;
        let work = async |attempt: &Attempt| {
            // If the lock was lost, other processes may have moved past this tick, so it must not start.
            if !guard.is_held() {
                attempt.nothing_happened();
                return Err(Error::Lost { name: schedule.name.clone(), reason: guard.lost().await }.into());
            }
            let tick = Tick { time, attempt: attempt.clone(), fence: guard.fence() };
            job(tick).await.map_err(|error| AttemptError::Job(error.to_string()))
        };
        let operation = schedule.operations().key::<()>(schedule.key_of(time)).no_wait();
        match operation.run(self.if_interrupted, work).await {
            Ok(_) => {}
            Err(AttemptError::Job(error)) => {
                tracing::warn!(schedule = schedule.name, tick = %time, error, "a scheduled run failed");
            }
            Err(AttemptError::Store(error)) => return Err(error),
        }
        Ok(())
    }

    /// The record, what to do about it, and the store's time.
    async fn read_and_plan(&mut self) -> Result<(Cell<ScheduleRecord>, NextStep, Timestamp)> {
        let (cell, snapshot) = self.schedule.snapshot().await?;
        if let Some(status) = snapshot.status.as_ref().filter(|status| status.state == State::Interrupted)
            && self.reported.replace(status.started_at) != Some(status.started_at)
        {
            tracing::warn!(key = status.key, attempt = status.attempt, "a scheduled run was interrupted");
        }
        Ok((cell, self.schedule.policy.next_step(&snapshot, self.if_interrupted)?, snapshot.now))
    }

    /// Writes `next` if the record is still as `cell` has it, and tells whether it did. A write that
    /// is abandoned or lands late does no harm: it leaves a tick open for the next holder, or closes
    /// one that was over or missed.
    async fn write(&self, cell: Cell<ScheduleRecord>, next: ScheduleRecord) -> Result<bool> {
        let base = cell.version();
        let decide = |view: &View<'_, ScheduleRecord>| {
            Ok(match view.cells[0].version() == base {
                true => Decision::Put(next.clone(), true),
                false => Decision::Keep(false),
            })
        };
        Ok(self.schedule.client.link.update(&mut vec![cell], Update::default(), decide).await?.value)
    }
}
