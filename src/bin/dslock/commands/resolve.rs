//! `resolve` and `forget`: an operator's corrections to the record of a run-once job.

use datastore_lock::idempotency::{Begun, Idempotency, IfInterrupted, Resolution};
use datastore_lock::{Client, Error, Result};
use serde_json::json;

use super::scopes;
use crate::args::{JobKey, Resolve};
use crate::exit::{self, Outcome};
use crate::messages::routine;
use crate::output;

pub async fn resolve(client: &Client, Resolve { job, done, .. }: &Resolve, json: bool) -> Outcome {
    let (scope, key) = (scopes::find(client, job).await?, &job.key);
    // The retention of the program that owns the scope is unknown, and too short a one would repeat the work.
    let operations = client.idempotency(scope).keep_forever();
    match done {
        true if [scopes::PLAIN, scopes::SLOTS].contains(&scope) => record_as_done(&operations, key).await?,
        // A service's key is tied to a payload, which only an attempt of its own can have recorded.
        true => operations.resolve(key, Resolution::done_without_result()).await?,
        false => operations.resolve(key, Resolution::not_done()).await?,
    }
    if json {
        output::json_line(&json!({"scope": scope, "key": key, "done": done}))?;
    }
    routine(format_args!("{key:?} {}", if *done { "now counts as done" } else { "can run again" }));
    Ok(exit::OK)
}

/// A job that never ran is claimed like any other, so that a host that starts it just now is not overruled.
async fn record_as_done(operations: &Idempotency, key: &str) -> Result<()> {
    match operations.key::<()>(key).no_wait().begin(IfInterrupted::Refuse).await {
        Ok(Begun::Run(running)) => running.complete(()).await.map(drop),
        Ok(Begun::Replay(_)) | Err(Error::ResultNotStored { .. }) => Ok(()),
        Err(Error::Interrupted { .. }) => operations.resolve(key, Resolution::done_without_result()).await,
        Err(error) => Err(error),
    }
}

pub async fn forget(client: &Client, job: &JobKey, json: bool) -> Outcome {
    let (scope, key) = (scopes::find(client, job).await?, &job.key);
    let forgotten = client.idempotency(scope).forget(key).await?;
    if json {
        output::json_line(&json!({"scope": scope, "key": key, "forgotten": forgotten}))?;
    }
    routine(format_args!("{key:?} {}", if forgotten { "can run again" } else { "was not recorded as done" }));
    Ok(exit::OK)
}
