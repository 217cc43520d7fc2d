//! `once`: runs a command on one host, and records how it ended.

use std::ops::RangeInclusive;

use datastore_lock::idempotency::{Attempt, Begun, Idempotency, IfInterrupted, Running, State};
use datastore_lock::{Client, Error};

use super::every::{self, JobRecord};
use super::reentry::Enclosing;
use super::scopes;
use crate::args::Once;
use crate::describe;
use crate::exit::{self, Failure, Outcome};
use crate::job::{Ending, Job, Lease, Report};
use crate::messages::{self, note, routine};
use crate::signals::Signals;
use crate::waiting::Waiting;

/// How a wrapper shell reports that a signal killed its child.
const KILLED_CHILD: RangeInclusive<u8> = 129..=192;

pub async fn once(client: &Client, args: &Once, job: &mut Job, signals: &mut Signals) -> Outcome {
    let record = signals.unless_fatal(every::locate(client, args)).await??;
    let waiting = Waiting::new();
    let claimed = waiting.during(signals.unless_fatal(claim(client, &record, args, &waiting))).await??;
    let (key, running) = match claimed {
        Claim::Won { key, running } => (key, running),
        Claim::Done(when_and_where) => {
            routine(format_args!("skipped: {when_and_where}"));
            return Ok(exit::OK);
        }
    };

    let mut variables = vec![
        ("DSLOCK_KEY", key.clone()),
        ("DSLOCK_ATTEMPT", running.number().to_string()),
        Enclosing::from_env().variable_with(client, &key, None, false, job.watchdog()),
    ];
    variables.extend(record.slot_start.map(|start| ("DSLOCK_SLOT", start)));
    let lease = Lease::Claim { attempt: Attempt::clone(&running), ttl: args.ttl };
    let report = job.run(variables, &lease, signals).await?;
    let recorded = match verdict(report) {
        Verdict::Completed => {
            running.complete(()).await?;
            if let Some(signal) = job.stop_signal() {
                routine(format_args!(
                    "{key:?} counts as done, as its command outlived {signal} and exited 0"
                ));
            }
            return Ok(exit::OK);
        }
        Verdict::Failed => running.fail().await,
        Verdict::Interrupted => running.interrupt().await,
    };
    if let Some(error) = recorded.err().filter(|_| report.ending != Ending::LeaseLost) {
        note(format_args!("{key:?} may count as interrupted, because its end was not recorded: {error}"));
    }
    if report.ending == Ending::Exited(exit::OK) {
        let cause = "its command exited 0 after being told to end";
        let message = format!("{key:?} counts as interrupted, because {cause}; settle it {}", remedy(args));
        return Err(Failure::Error(exit::INTERRUPTED, message));
    }
    job.outcome(report, &format!("the claim on {key:?}"))
}

enum Verdict {
    Completed,
    /// The next caller runs it again.
    Failed,
    Interrupted,
}

fn verdict(report: Report) -> Verdict {
    match report.ending {
        _ if !report.started => Verdict::Failed,
        _ if report.stopped => Verdict::Interrupted,
        Ending::Exited(exit::OK) => Verdict::Completed,
        Ending::Exited(code) if code != exit::TIMED_OUT && !KILLED_CHILD.contains(&code) => Verdict::Failed,
        _ => Verdict::Interrupted,
    }
}

enum Claim {
    Won {
        key: String,
        running: Box<Running<()>>,
    },
    /// With a sentence on when and where.
    Done(String),
}

async fn claim(
    client: &Client,
    record: &JobRecord,
    args: &Once,
    waiting: &Waiting,
) -> Result<Claim, Failure> {
    if let Some(legacy_key) = &record.legacy_key {
        match claim_key(client, &record.operations, legacy_key, args, waiting).await? {
            // That run has failed since, so later callers go by the slot's own key.
            Claim::Won { running, .. } if running.number() == 1 => running.fail().await?,
            claim => return Ok(claim),
        }
    }
    claim_key(client, &record.operations, &record.key, args, waiting).await
}

async fn claim_key(
    client: &Client,
    operations: &Idempotency,
    key: &str,
    args: &Once,
    waiting: &Waiting,
) -> Result<Claim, Failure> {
    if Enclosing::from_env().is_running(client, key) {
        return Err(Failure::usage(format!(
            "an enclosing dslock once is running {key:?}, so waiting for it here would never end"
        )));
    }
    // Beside the claim, so that telling who has done it adds no round trip.
    let prefetched = (!messages::is_quiet()).then(|| {
        let (operations, key) = (operations.clone(), key.to_owned());
        tokio::spawn(async move { operations.status(&key).await })
    });
    let told = waiting.clone();
    let operation = operations.key::<()>(key).wait_at_most(args.wait.limit());
    let operation = operation.on_wait(move |status| told.set_reason(describe::job(status)));
    let if_interrupted = if args.retry_interrupted { IfInterrupted::RunAgain } else { IfInterrupted::Refuse };
    match operation.begin(if_interrupted).await {
        Ok(Begun::Run(running)) => Ok(Claim::Won { key: key.to_owned(), running }),
        Ok(Begun::Replay(_)) | Err(Error::ResultNotStored { .. }) => {
            let status = match prefetched {
                Some(lookup) => match lookup.await {
                    Ok(Ok(Some(status))) if status.state == State::Completed => Some(status),
                    _ => operations.status(key).await.ok().flatten(),
                },
                None => None,
            };
            let done = status.filter(|status| status.state == State::Completed);
            Ok(Claim::Done(done.as_ref().map_or_else(|| format!("{key:?} was done"), describe::job)))
        }
        Err(error @ Error::InProgress { .. }) => Err(waiting.reason().map_or(error.into(), Failure::Busy)),
        Err(error @ Error::Interrupted { .. }) => {
            Err(Failure::Error(exit::INTERRUPTED, format!("{error} {}", remedy(args))))
        }
        Err(error) => Err(error.into()),
    }
}

fn remedy(args: &Once) -> String {
    let scope = if args.every.is_some() { format!(" --scope {}", scopes::SLOTS) } else { String::new() };
    format!("with `dslock resolve{scope}`, or run it again with --retry-interrupted")
}
