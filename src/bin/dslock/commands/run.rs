//! `run`: a command under a lock.

use std::time::Duration;

use datastore_lock::{Client, Error, Guard, LossReason, Mode};
use futures_util::FutureExt;

use super::reentry::{self, Enclosing};
use super::take::take;
use crate::args::Run;
use crate::exit::{self, Failure, Outcome};
use crate::job::{self, Job, Lease, NESTED_NAME, tree};
use crate::output::note;
use crate::signals::Signals;

pub async fn run(client: &Client, args: &Run, job: &mut Job, signals: &mut Signals) -> Outcome {
    let Run { name, ttl, wait, hold, .. } = args;
    let enclosing = Enclosing::from_env();
    if enclosing.mentions(client, name) {
        // Before the check, so that the outer run cannot end between that and the command.
        tree::rename(NESTED_NAME);
        if let Some(outer) = signals.unless_fatal(enclosing.holder(client, name)).await?? {
            if outer.mode != Mode::Exclusive && outer.mode != hold.mode() {
                return Err(reentry::deadlock(name, outer.mode, hold.mode()));
            }
            let ending = job.run(variables(name, outer.fence.get()), &Reentered, *ttl, signals).await?;
            return job.outcome(ending).unwrap_or(Ok(exit::LOST));
        }
        tree::rename(c"dslock");
    }

    let guard = take(hold.lock(client, name).ttl(*ttl), wait, signals).await?;
    let fence = guard.fence().get();
    let mut variables = variables(name, fence);
    variables.push(enclosing.and(client, name, Some(fence), job.watchdog()));
    let ending = job.run(variables, &guard, *ttl, signals).await?;

    let Some(outcome) = job.outcome(ending) else {
        return Err(job::cut(&format!("the lock {name:?}"), guard.lost().now_or_never()));
    };
    match signals.unless_fatal(guard.release()).await {
        // Someone else may have been let in while the command ran.
        Ok(Err(error @ Error::Lost { reason: LossReason::Revoked, .. })) => {
            Err(Failure::Said(exit::LOST, format!("{error}; the command {ending}")))
        }
        // Otherwise the watchdog saw the command end within the lease.
        Ok(Err(Error::Lost { .. }) | Ok(())) | Err(_) => outcome,
        Ok(Err(error)) => {
            note(format_args!("{name:?} may stay taken until its lease ends: {error}"));
            outcome
        }
    }
}

fn variables(name: &str, fence: u64) -> Vec<(&'static str, String)> {
    vec![("DSLOCK_NAME", name.to_owned()), ("DSLOCK_FENCE", fence.to_string())]
}

impl Lease for Guard {
    fn valid_for(&self) -> Duration {
        Guard::valid_for(self)
    }

    async fn lost(&self) {
        Guard::lost(self).await;
    }
}

/// The outer run's watchdog enforces the lease.
struct Reentered;

impl Lease for Reentered {
    fn valid_for(&self) -> Duration {
        Duration::MAX
    }

    async fn lost(&self) {
        std::future::pending().await
    }
}
