//! `run`: a command under a lock that it takes, re-enters, or has the handle of.

use std::time::Duration;

use datastore_lock::{Client, Error, Fence, Guard, Lock, LossReason, Mode, Result};

use super::reentry::{self, Enclosing, OuterRun};
use super::{handle, lock};
use crate::args::Run;
use crate::exit::{self, Failure, Outcome};
use crate::job::{Ending, Job, Lease, Report, process, system};
use crate::messages::note;
use crate::signals::Signals;
use crate::waiting::Waiting;

const DEFAULT_TTL: Duration = Duration::from_secs(30);

pub async fn run(client: &Client, args: &Run, job: &mut Job, signals: &mut Signals) -> Outcome {
    let mut runner = Runner { client, args, job, signals };
    if let Some(handle) = &args.handle {
        return runner.with_handle(handle).await;
    }
    let guard = match runner.outer_run().await? {
        None => lock::acquire(runner.lock(), &args.wait, runner.signals).await?,
        Some(outer) => match runner.turn_or_permit(&outer).await? {
            Admission::Turn => return runner.reenter(outer.fence).await,
            Admission::Permit(guard) => guard,
        },
    };
    runner.with_guard(guard).await
}

/// What lets a nested run start.
enum Admission {
    /// To use the outer run's hold.
    Turn,
    /// A further one, while the outer run's is in use.
    Permit(Guard),
}

struct Runner<'a> {
    client: &'a Client,
    args: &'a Run,
    job: &'a mut Job,
    signals: &'a mut Signals,
}

impl Runner<'_> {
    fn ttl(&self) -> Duration {
        self.args.ttl.unwrap_or(DEFAULT_TTL)
    }

    fn lock(&self) -> Lock {
        let Run { name, hold, command, .. } = self.args;
        let description = hold.description.clone().unwrap_or_else(|| command.name());
        hold.lock(self.client, name).ttl(self.ttl()).description(description)
    }

    /// The run around this one that holds the lock already.
    async fn outer_run(&mut self) -> Result<Option<OuterRun>, Failure> {
        let (Run { name, hold, .. }, enclosing) = (self.args, Enclosing::from_env());
        if !enclosing.mentions(self.client, name) {
            return Ok(None);
        }
        // Before the check, so that the outer run cannot end between that and the command.
        system::rename(process::NESTED_NAME);
        match self.signals.unless_fatal(enclosing.outer_run(self.client, name)).await?? {
            Some(outer) if outer.mode == Mode::Exclusive || outer.mode == hold.mode() => Ok(Some(outer)),
            Some(outer) => Err(reentry::deadlock(name, outer.mode, hold.mode())),
            None => {
                system::rename(process::PLAIN_NAME);
                Ok(None)
            }
        }
    }

    /// Waits until the other runs nested in `outer` leave room, or its semaphore has another permit.
    async fn turn_or_permit(&mut self, outer: &OuterRun) -> Result<Admission, Failure> {
        let (Run { name, wait, hold, .. }, lock) = (self.args, self.lock());
        let waiting = Waiting::new();
        let permit_or_timeout = async {
            if matches!(outer.mode, Mode::Permit(_)) {
                let guard = lock::request(lock, wait, &waiting).await?;
                system::rename(process::PLAIN_NAME);
                return Ok(Admission::Permit(guard));
            }
            let reason =
                format!("the lock {name:?} is in use by another dslock run inside the enclosing one");
            waiting.set_reason(&reason);
            tokio::time::sleep(wait.limit()).await;
            Err(Failure::Busy(reason))
        };
        let turn = self.job.take_turn(outer.watchdog, hold.shared);
        let admission = async {
            tokio::select! {
                biased;
                taken = turn => Ok(taken.map(|()| Admission::Turn)?),
                other = permit_or_timeout => other,
            }
        };
        waiting.during(self.signals.unless_fatal(admission)).await?
    }

    async fn reenter(mut self, fence: Fence) -> Outcome {
        let report = self.run_job(fence, Lease::Reentered).await?;
        self.outcome(report)
    }

    async fn with_guard(mut self, guard: Guard) -> Outcome {
        let (client, Run { name, hold, .. }, fence) = (self.client, self.args, guard.fence());
        let report =
            self.run_job(fence, Lease::Lock { signal: guard.loss_signal(), ttl: self.ttl() }).await?;
        let release = async {
            guard.release().await?;
            if report.started { Ok(()) } else { hold.lift_minimum(client, name, fence).await }
        };
        self.finish(report, release, "may stay taken until its lease ends").await
    }

    async fn with_handle(mut self, text: &str) -> Outcome {
        let (client, handle) = (self.client, handle::parse(text, &self.args.name)?);
        let renewal = self.signals.unless_fatal(client.keep_renewed(&handle, self.args.ttl)).await??;
        let lease = Lease::Lock { signal: renewal.loss_signal(), ttl: renewal.lease() };
        let report = self.run_job(handle.fence(), lease).await?;
        drop(renewal);
        // The next step gets a whole lease, and a force-release does not go unnoticed.
        let renew = async { client.renew(&handle, None).await.map(drop) };
        self.finish(report, renew, "was not renewed after the command").await
    }

    async fn run_job(&mut self, fence: Fence, lease: Lease) -> std::io::Result<Report> {
        let (Run { name, hold, .. }, watchdog) = (self.args, self.job.watchdog());
        let variables = vec![
            ("DSLOCK_NAME", name.clone()),
            ("DSLOCK_FENCE", fence.to_string()),
            Enclosing::from_env().variable_with(self.client, name, Some(fence), hold.shared, watchdog),
        ];
        self.job.run(variables, &lease, self.signals).await
    }

    /// Makes the `last_write` to the lock, whose failure has this `consequence`.
    async fn finish(
        self,
        report: Report,
        last_write: impl Future<Output = Result<()>>,
        consequence: &str,
    ) -> Outcome {
        if report.ending == Ending::LeaseLost {
            return self.outcome(report);
        }
        match self.signals.unless_fatal(last_write).await {
            // Someone else may have been let in while the command ran.
            Ok(Err(error @ Error::Lost { reason: LossReason::Revoked, .. })) => {
                return Err(Failure::Error(exit::LOST, format!("{error}; the command {}", report.ending)));
            }
            // Otherwise the watchdog saw the command end within the lease.
            Ok(Err(Error::Lost { .. }) | Ok(())) | Err(_) => {}
            Ok(Err(error)) => note(format_args!("{:?} {consequence}: {error}", self.args.name)),
        }
        self.outcome(report)
    }

    fn outcome(&self, report: Report) -> Outcome {
        self.job.outcome(report, &format!("the lock {:?}", self.args.name))
    }
}
