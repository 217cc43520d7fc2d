//! `status`: all that is known of one name, as a lock and as a run-once job.

use std::io;
use std::time::Duration;

use datastore_lock::idempotency::{self, State};
use datastore_lock::{Client, Error, Result, Status, Timestamp};
use futures_util::future::try_join3;
use serde::Serialize;

use super::scopes;
use crate::duration::show_moment;
use crate::exit::{self, Outcome};
use crate::lock_report::LockReport;
use crate::messages::note;
use crate::{args, describe, output};

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// Each look reads all of a job's slots, so one that has many is looked at less often.
const WATCH_INTERVAL_PER_SLOT: Duration = Duration::from_millis(10);

pub async fn status(client: &Client, args: &args::Status, json: bool) -> Outcome {
    let mut shown = Snapshot::read(client, &args.name).await?;
    shown.print(json)?;
    if !args.watch {
        return Ok(if args.check && shown.is_busy() { args.busy.code } else { exit::OK });
    }
    let mut is_reachable = true;
    loop {
        tokio::time::sleep(WATCH_INTERVAL + WATCH_INTERVAL_PER_SLOT * shown.slots as u32).await;
        match Snapshot::read(client, &args.name).await {
            Ok(latest) => {
                if !is_reachable || latest.differs_from(&shown) {
                    if !json {
                        output::line(format_args!("-- {:.0}", latest.lock.as_of))?;
                    }
                    latest.print(json)?;
                }
                (shown, is_reachable) = (latest, true);
            }
            Err(error @ Error::Unavailable(_)) if is_reachable => {
                note(format_args!("still watching, but {error}"));
                is_reachable = false;
            }
            Err(Error::Unavailable(_)) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

struct Snapshot {
    lock: Status,
    /// The job with this key; and of its slots the latest, and any other that has not completed.
    jobs: Vec<idempotency::Status>,
    /// How many slots have a record.
    slots: usize,
}

impl Snapshot {
    async fn read(client: &Client, name: &str) -> Result<Self> {
        let plain = async { unless_unusable(client.idempotency(scopes::PLAIN).status(name).await) };
        let slots = async { unless_unusable(scopes::slots_of(client, name).await) };
        let (lock, plain, mut slots) = try_join3(client.status(name), plain, slots).await?;
        let (count, latest) = (slots.len(), slots.pop());
        slots.retain(|slot| slot.state != State::Completed);
        Ok(Self { lock, jobs: plain.into_iter().chain(slots).chain(latest).collect(), slots: count })
    }

    fn is_busy(&self) -> bool {
        self.lock.is_held() || self.jobs.iter().any(|job| job.state == State::Running)
    }

    /// A renewal is no change.
    fn differs_from(&self, other: &Self) -> bool {
        let essence = |Self { lock, jobs, .. }: &Self| {
            let holders = lock.holders.iter().map(|it| (it.fence, it.owner.clone(), it.released));
            let jobs = jobs.iter().map(|it| (it.key.clone(), it.state, it.started_at));
            (holders.collect::<Vec<_>>(), lock.waiters.clone(), jobs.collect::<Vec<_>>())
        };
        essence(self) != essence(other)
    }

    fn print(&self, json: bool) -> io::Result<()> {
        #[derive(Serialize)]
        struct Report<'a> {
            #[serde(flatten)]
            lock: LockReport<'a>,
            jobs: &'a [idempotency::Status],
        }
        let Self { lock, jobs, .. } = self;
        if json {
            return output::json_line(&Report { lock: LockReport::new(lock), jobs });
        }
        if jobs.is_empty() || lock.is_held() || !lock.waiters.is_empty() {
            print_lock(lock)?;
        }
        jobs.iter().try_for_each(|job| print_job(job, lock.as_of))
    }
}

/// Not every lock's name can be a job's key, and a job's damaged record must not hide the lock.
fn unless_unusable<T: Default>(found: Result<T>) -> Result<T> {
    match found {
        Err(Error::Invalid(_)) => Ok(T::default()),
        Err(error @ Error::BadRecord { .. }) => {
            note(error);
            Ok(T::default())
        }
        found => found,
    }
}

fn print_lock(status: &Status) -> io::Result<()> {
    let moment = |at| show_moment(at, status.as_of);
    output::line(format_args!("{}: {}", status.name, describe::state(status)))?;
    for holder in &status.holders {
        output::line(format_args!("  holder    {}", describe::owner(holder)))?;
        print_details([
            ("for", Some(holder.description.clone()).filter(|text| !text.is_empty())),
            ("mode", Some(describe::mode(holder.mode))),
            ("done", holder.released.then(|| "only its minimum hold remains".to_owned())),
            ("fence", Some(holder.fence.to_string())),
            ("since", holder.acquired_at.map(moment)),
            ("expires", Some(holder.expires_at.map_or("never".to_owned(), moment))),
        ])?;
    }
    for waiter in &status.waiters {
        let (mode, since) = (describe::mode(waiter.mode), moment(waiter.since));
        output::line(format_args!("  waiter    {} ({mode}) since {since}", waiter.owner))?;
    }
    Ok(())
}

fn print_job(job: &idempotency::Status, now: Timestamp) -> io::Result<()> {
    output::line(format_args!("{}: a run-once job, {}", job.key, job.state))?;
    output::line(format_args!("  owner     {}", job.owner))?;
    print_details([
        ("attempt", Some(job.attempt.to_string())),
        ("started", Some(show_moment(job.started_at, now))),
        ("done", job.completed_at.map(|at| show_moment(at, now))),
    ])
}

fn print_details<const COUNT: usize>(details: [(&str, Option<String>); COUNT]) -> io::Result<()> {
    let mut present = details.into_iter().filter_map(|(label, text)| Some((label, text?)));
    present.try_for_each(|(label, text)| output::line(format_args!("    {label:8}{text}")))
}
