//! `run`: a command under a lock that it takes, re-enters, or has the handle of.

use std::time::Duration;

use datastore_lock::{Client, Error, Fence, LossReason, Mode, Result};

use super::reentry::{self, Enclosing};
use super::{handle, lock};
use crate::args::Run;
use crate::exit::{self, Failure, Outcome};
use crate::job::{Ending, Job, Lease, Report, tree};
use crate::messages::note;
use crate::signals::Signals;

const DEFAULT_TTL: Duration = Duration::from_secs(30);

pub async fn run(client: &Client, args: &Run, job: &mut Job, signals: &mut Signals) -> Outcome {
    let mut runner = Runner { client, args, job, signals };
    if let Some(handle) = &args.handle {
        return runner.with_handle(handle).await;
    }
    match runner.enclosing_fence().await? {
        Some(fence) => {
            let report = runner.run_job(fence, Lease::Reentered, DEFAULT_TTL).await?;
            runner.outcome(report)
        }
        None => runner.with_own_lock().await,
    }
}

struct Runner<'a> {
    client: &'a Client,
    args: &'a Run,
    job: &'a mut Job,
    signals: &'a mut Signals,
}

impl Runner<'_> {
    /// The fence of a run around this one that holds the lock already.
    async fn enclosing_fence(&mut self) -> Result<Option<Fence>, Failure> {
        let (Run { name, hold, .. }, enclosing) = (self.args, Enclosing::from_env());
        if !enclosing.mentions(self.client, name) {
            return Ok(None);
        }
        // Before the check, so that the outer run cannot end between that and the command.
        tree::rename(tree::NESTED_NAME);
        match self.signals.unless_fatal(enclosing.holder(self.client, name)).await?? {
            Some(outer) if outer.mode == Mode::Exclusive || outer.mode == hold.mode() => {
                Ok(Some(outer.fence))
            }
            Some(outer) => Err(reentry::deadlock(name, outer.mode, hold.mode())),
            None => {
                tree::rename(c"dslock");
                Ok(None)
            }
        }
    }

    async fn with_own_lock(mut self) -> Outcome {
        let (client, Run { name, ttl, wait, hold, command, .. }) = (self.client, self.args);
        let (ttl, description) = (ttl.unwrap_or(DEFAULT_TTL), hold.description.clone());
        let lock =
            hold.lock(client, name).ttl(ttl).description(description.unwrap_or_else(|| command.name()));
        let guard = lock::acquire(lock, wait, self.signals).await?;
        let fence = guard.fence();
        let report = self.run_job(fence, Lease::Lock(guard.loss_signal()), ttl).await?;
        let release = async {
            guard.release().await?;
            if report.started { Ok(()) } else { hold.lift_minimum(client, name, fence).await }
        };
        self.finish(report, release, "may stay taken until its lease ends").await
    }

    async fn with_handle(mut self, text: &str) -> Outcome {
        let (client, handle) = (self.client, handle::parse(text, &self.args.name)?);
        let renewal = self.signals.unless_fatal(client.keep_renewed(&handle, self.args.ttl)).await??;
        let report =
            self.run_job(handle.fence(), Lease::Lock(renewal.loss_signal()), renewal.lease()).await?;
        drop(renewal);
        // The next step gets a whole lease, and a force-release does not go unnoticed.
        let renew = async { client.renew(&handle, None).await.map(drop) };
        self.finish(report, renew, "was not renewed after the command").await
    }

    async fn run_job(&mut self, fence: Fence, lease: Lease, ttl: Duration) -> std::io::Result<Report> {
        let name = &self.args.name;
        let mut variables = vec![("DSLOCK_NAME", name.clone()), ("DSLOCK_FENCE", fence.to_string())];
        if !matches!(lease, Lease::Reentered) {
            variables.push(Enclosing::from_env().and(
                self.client,
                name,
                Some(fence.get()),
                self.job.watchdog(),
            ));
        }
        self.job.run(variables, &lease, ttl, self.signals).await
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
