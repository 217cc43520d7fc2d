//! `jobs` and `interrupted`: listings of run-once jobs and of services' operations.

use datastore_lock::idempotency::Status;
use datastore_lock::{Client, Error};
use futures_util::{StreamExt, stream};

use super::scopes;
use crate::exit::{self, Outcome};
use crate::listing::Listing;
use crate::messages::note;

pub async fn jobs(client: &Client, scope: Option<&str>, prefix: &str, json: bool) -> Outcome {
    let scopes = scope.map_or(vec![scopes::PLAIN, scopes::SLOTS], |scope| vec![scope]);
    let mut jobs = stream::iter(scopes).flat_map(|scope| client.idempotency(scope).list(prefix));
    let mut listing = Listing::new(json, ["KEY", "STATE", "OWNER", "ATTEMPT", "STARTED", "COMPLETED"]);
    let mut unreadable = Vec::new();
    while let Some(job) = jobs.next().await {
        match job {
            Ok(job) => listing.add(&job, || row(&job))?,
            Err(error @ Error::BadRecord { .. }) => unreadable.push(error),
            Err(error) => return Err(error.into()),
        }
    }
    listing.finish()?;
    Ok(report_unreadable(&unreadable))
}

fn row(Status { key, state, owner, attempt, started_at, completed_at, .. }: &Status) -> [String; 6] {
    let completed = completed_at.map_or("-".to_owned(), |at| format!("{at:.0}"));
    [
        key.clone(),
        state.to_string(),
        owner.clone(),
        attempt.to_string(),
        format!("{started_at:.0}"),
        completed,
    ]
}

pub async fn interrupted(client: &Client, scope: Option<&str>, json: bool) -> Outcome {
    let found = match scope {
        Some(scope) => client.idempotency(scope).interrupted().await?,
        None => client.interrupted_operations().await?,
    };
    let mut listing = Listing::new(json, ["SCOPE", "KEY", "ATTEMPT", "OWNER", "STARTED"]);
    for status in &found.operations {
        let [key, _, owner, attempt, started, _] = row(status);
        listing.add(status, || [status.scope.clone(), key, attempt, owner, started])?;
    }
    listing.finish()?;
    Ok(report_unreadable(&found.unreadable))
}

fn report_unreadable(unreadable: &[Error]) -> u8 {
    unreadable.iter().for_each(note);
    if unreadable.is_empty() { exit::OK } else { exit::CONFIG }
}
