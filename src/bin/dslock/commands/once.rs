//! `once`, and `interrupted` and `resolve` for the attempts that died half-way.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use datastore_lock::idempotency::{Attempt, Begun, Idempotency, IfInterrupted, Resolution, Status};
use datastore_lock::{Client, Error, Timestamp};
use futures_util::FutureExt;
use futures_util::future::try_join;
use serde_json::json;
use tokio::sync::watch;

use super::reentry::Enclosing;
use crate::args::{ONCE_SCOPE, Once, Resolve};
use crate::exit::{self, Failure, Outcome};
use crate::job::{self, Ending, Job, Lease};
use crate::output::{self, Listing, note};
use crate::progress::{self, Progress};
use crate::signals::Signals;

/// Apart from plain keys, so that none of them can be taken for a slot.
const SLOT_SCOPE: &str = "once-every";
/// How long a slot's record outlives the slot, for callers that were slow to ask.
const SLOT_AFTERLIFE: Duration = Duration::from_secs(24 * 3600);
/// How a wrapper shell reports that a signal killed its child.
const KILLED_CHILD: RangeInclusive<u8> = 129..=192;
/// How `timeout` reports that it stopped its command.
const TIMED_OUT: u8 = 124;

pub async fn once(client: &Client, args: &Once, job: &mut Job, signals: &mut Signals) -> Outcome {
    let (operations, key) = signals.unless_fatal(locate(client, args)).await??;
    let enclosing = Enclosing::from_env();
    if enclosing.is_running(client, &key) {
        return Err(Failure::usage(format!(
            "an enclosing dslock once is running {key:?}, so waiting for it here would never end"
        )));
    }
    let progress = Arc::new(Progress::spinner());
    let (shown, (report, last_seen)) = (progress.clone(), watch::channel(None));
    let operation = operations.key::<()>(&key);
    let operation =
        operation.wait_at_most(args.wait.limit().unwrap_or(Duration::MAX)).on_wait(move |status| {
            shown.show(format_args!("waiting: {}", running_elsewhere(status)));
            report.send_replace(Some(running_elsewhere(status)));
        });
    let if_interrupted = if args.retry_interrupted { IfInterrupted::RunAgain } else { IfInterrupted::Refuse };
    let begun = signals.unless_fatal(operation.begin(if_interrupted)).await;
    progress.clear();
    let running = match begun? {
        Ok(Begun::Run(running)) => running,
        Ok(Begun::Replay(_)) | Err(Error::ResultNotStored { .. }) => {
            if progress::is_watched() {
                note(format_args!("{key:?} has already run"));
            }
            return Ok(exit::OK);
        }
        Err(error @ Error::InProgress { .. }) => {
            return Err(last_seen.borrow().clone().map_or(error.into(), Failure::Busy));
        }
        Err(error @ Error::Interrupted { .. }) => {
            return Err(Failure::Said(exit::INTERRUPTED, format!("{error} {}", remedy(args))));
        }
        Err(error) => return Err(error.into()),
    };

    let variables = vec![
        ("DSLOCK_KEY", key.clone()),
        ("DSLOCK_ATTEMPT", running.number().to_string()),
        enclosing.and(client, &key, None, job.watchdog()),
    ];
    let attempt: &Attempt = &running;
    let ending = job.run(variables, attempt, args.ttl, signals).await?;
    let loss = running.lost().now_or_never();
    let recorded = match ending {
        // Whatever its status, it may have stopped early.
        _ if job.was_asked_to_end() => running.interrupt().await,
        Ending::Exited(0) => return Ok(running.complete(()).await.map(|_| exit::OK)?),
        Ending::Exited(code) if code != TIMED_OUT && !KILLED_CHILD.contains(&code) => running.fail().await,
        _ => running.interrupt().await,
    };
    let outcome = job.outcome(ending).ok_or_else(|| job::cut(&format!("the claim on {key:?}"), loss))?;
    if let Err(error) = recorded {
        note(format_args!("{key:?} may count as interrupted, because its end was not recorded: {error}"));
    }
    if matches!(ending, Ending::Exited(0)) {
        let cause = "its command exited 0 after being told to end";
        let message = format!("{key:?} counts as interrupted, because {cause}; settle it {}", remedy(args));
        return Err(Failure::Said(exit::INTERRUPTED, message));
    }
    outcome
}

fn remedy(args: &Once) -> String {
    let scope = if args.every.is_some() { format!(" --scope {SLOT_SCOPE}") } else { String::new() };
    format!("with `dslock resolve{scope}`, or run it again with --retry-interrupted")
}

async fn locate(client: &Client, args: &Once) -> Result<(Idempotency, String), Failure> {
    let Some(period) = args.every else {
        return Ok((client.idempotency(ONCE_SCOPE).lease(args.ttl).keep_forever(), args.key.clone()));
    };
    if period < Duration::from_secs(1) || period.subsec_nanos() != 0 {
        return Err(Failure::usage(format!(
            "--every is {period:?}; it must be a whole number of seconds, from 1"
        )));
    }
    let operations = client.idempotency(SLOT_SCOPE).lease(args.ttl).retention(period + SLOT_AFTERLIFE);
    // Asking for a status refuses a bad key or lease before any request, and adds no round trip.
    let (_, now) = try_join(operations.status(&args.key), operations.store_time()).await?;
    Ok((operations, slot_key(&args.key, period, now)))
}

/// Slots are counted from the Unix epoch, so hours and days start as they do in UTC.
fn slot_key(key: &str, period: Duration, now: Timestamp) -> String {
    let (now, period) = (now.as_second(), period.as_secs().cast_signed());
    let start = Timestamp::from_second(now - now % period).expect("it lies between the epoch and now");
    format!("{key}@{start}+{period}s")
}

fn running_elsewhere(status: &Status) -> String {
    format!("{:?} is being run by {:?}, since {:.0}", status.key, status.owner, status.started_at)
}

impl Lease for Attempt {
    fn valid_for(&self) -> Duration {
        self.remaining()
    }

    async fn lost(&self) {
        Attempt::lost(self).await;
    }
}

pub async fn interrupted(client: &Client, scope: Option<&str>, json: bool) -> Outcome {
    let found = match scope {
        Some(scope) => client.idempotency(scope).interrupted().await?,
        None => client.interrupted_operations().await?,
    };
    let mut listing = Listing::new(json, ["SCOPE", "KEY", "ATTEMPT", "OWNER", "STARTED"]);
    for status in &found.operations {
        let Status { scope, key, attempt, owner, started_at, .. } = status;
        listing.add(status, || {
            [scope.clone(), key.clone(), attempt.to_string(), owner.clone(), format!("{started_at:.0}")]
        })?;
    }
    listing.finish()?;
    found.unreadable.iter().for_each(note);
    Ok(if found.unreadable.is_empty() { exit::OK } else { exit::CONFIG })
}

pub async fn resolve(client: &Client, args: &Resolve, json: bool) -> Outcome {
    let Resolve { key, scope, done, .. } = args;
    let resolution = if *done { Resolution::done_without_result() } else { Resolution::not_done() };
    // The retention of the program that owns the scope is unknown, and too short a one would repeat the work.
    client.idempotency(scope).keep_forever().resolve(key, resolution).await?;
    if json {
        output::line(output::json(&json!({"scope": scope, "key": key, "done": done})))?;
    }
    note(format_args!("{key:?} {}", if *done { "now counts as done" } else { "can run again" }));
    Ok(exit::OK)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_includes_its_start_and_not_its_end() {
        let key = |now: &str| slot_key("job", Duration::from_secs(3600), now.parse().unwrap());
        assert_eq!(key("2027-01-02T08:00:00Z"), "job@2027-01-02T08:00:00Z+3600s");
        assert_eq!(key("2027-01-02T08:59:59.999Z"), "job@2027-01-02T08:00:00Z+3600s");
        assert_eq!(key("2027-01-02T09:00:00Z"), "job@2027-01-02T09:00:00Z+3600s");
    }
}
