//! Finds the stored record of a `dslock once` job: that of its key or, with `--every`, of the present time slot.

use std::time::Duration;

use datastore_lock::idempotency::Idempotency;
use datastore_lock::{Client, Timestamp};
use futures_util::future::try_join_all;
use jiff::tz::TimeZone;

use super::scopes;
use crate::args::Once;
use crate::exit::Failure;
use crate::messages::note;
use crate::slot::{self, Every};

/// How long a slot's record outlives the slot, for callers that were slow to ask.
const RETENTION_AFTER_SLOT: Duration = Duration::from_hours(24);

pub struct JobRecord {
    pub operations: Idempotency,
    pub key: String,
    /// The key under which version 0.1 has run the job in or just before this slot, which then counts instead.
    pub legacy_key: Option<String>,
    /// In RFC 3339.
    pub slot_start: Option<String>,
}

pub async fn locate(client: &Client, args: &Once) -> Result<JobRecord, Failure> {
    let Some(every) = args.every else {
        let operations = client.idempotency(scopes::PLAIN).lease(args.ttl).keep_forever();
        return Ok(JobRecord { operations, key: args.key.clone(), legacy_key: None, slot_start: None });
    };
    let slots = every.in_zone(zone(every, args.tz.as_deref())?)?;
    let operations = client.idempotency(scopes::SLOTS).lease(args.ttl);
    // The library checks a key and a lease only on use. A store in memory refuses bad ones without a request.
    Client::in_memory().idempotency(scopes::SLOTS).lease(args.ttl).status(&args.key).await?;
    let now = operations.store_time().await?;
    let slot = slots.at(now)?;
    let legacy_keys: Vec<_> = slots.legacy(&slot, now).iter().map(|legacy| legacy.key(&args.key)).collect();
    let legacy_runs = try_join_all(legacy_keys.iter().map(|key| operations.status(key))).await?;
    Ok(JobRecord {
        operations: operations.retention(slot.length() + RETENTION_AFTER_SLOT),
        key: slot.key(&args.key),
        legacy_key: legacy_runs
            .into_iter()
            .flatten()
            .find(|run| slots.counts_for(&slot, run.started_at, now))
            .map(|run| run.key),
        slot_start: Some(slots.show_start(&slot)),
    })
}

/// Never the host's own zone: hosts that disagreed would each run the job.
fn zone(every: Every, given: Option<&str>) -> Result<&str, Failure> {
    match given {
        Some(zone) if every.calendar.is_none() && !zone.trim().eq_ignore_ascii_case("UTC") => {
            Err(Failure::usage(
                "--tz needs --every in whole days, weeks or months; slots of a fixed length count from 1970 in UTC",
            ))
        }
        Some(zone) => Ok(zone),
        None => {
            let host = every.calendar.map(|_| TimeZone::system());
            if let Some(host) = host.filter(|host| !slot::is_utc(host, Timestamp::now())) {
                note(format_args!(
                    "--every is ambiguous without --tz, as this host is not on UTC; taking the days of UTC. \
                     Pass --tz {} or --tz UTC",
                    host.iana_name().unwrap_or("ZONE")
                ));
            }
            Ok("UTC")
        }
    }
}
