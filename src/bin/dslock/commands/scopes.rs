//! Where run-once jobs are stored: their idempotency scopes, and finding a key among them.

use std::future::ready;

use datastore_lock::idempotency::Status;
use datastore_lock::{Client, Result};
use futures_util::TryStreamExt;

use crate::args::JobKey;
use crate::exit::Failure;
use crate::slot;

pub const PLAIN: &str = "once";
/// Apart from plain keys, so that none of them can be taken for a slot.
pub const SLOTS: &str = "once-every";

/// The slots of `job` that have a record, oldest first.
pub async fn slots_of(client: &Client, job: &str) -> Result<Vec<Status>> {
    let candidates = client.idempotency(SLOTS).list(&format!("{job}@"));
    candidates.try_filter(|status| ready(slot::job_of(&status.key) == Some(job))).try_collect().await
}

/// The scope of the key that an operator means.
pub async fn find<'a>(client: &Client, JobKey { key, scope }: &'a JobKey) -> Result<&'a str, Failure> {
    if let Some(scope) = scope {
        return Ok(scope);
    }
    if client.idempotency(PLAIN).status(key).await?.is_some() {
        return Ok(PLAIN);
    }
    if slot::job_of(key).is_some() {
        return Ok(SLOTS);
    }
    match slots_of(client, key).await.map(|mut slots| slots.pop()) {
        Ok(Some(Status { key: latest, .. })) => Err(Failure::usage(format!(
            "{key:?} runs with --every, so name one of its slots; the latest is {latest:?}"
        ))),
        // A key can be too long to have slots.
        Ok(None) | Err(datastore_lock::Error::Invalid(_)) => Ok(PLAIN),
        Err(error) => Err(error.into()),
    }
}
