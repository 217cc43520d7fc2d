//! The locks, on memory and on both emulators.

#[path = "../support/mod.rs"]
mod support;

mod admin;
mod edited;
mod family;
mod faults;
mod formats;
mod handle;
mod input;
mod jobs;
mod late;
mod leftovers;
mod many;
mod mutex;
mod nesting;
mod outages;
mod partial_outages;
mod production;
mod queue;
mod reentry;
mod rivals;
mod runtimes;
mod sharing;
mod siblings;
mod silent;
mod spawning;
mod transact;

use std::time::Duration;

use datastore_lock::{Client, Entity, Error, Guard, Key, Lock, LossReason, Status, Transaction};
use tokio::task::JoinHandle;

/// Long enough never to run out in a test.
const LONG: Duration = Duration::from_mins(10);
/// Short enough to outlast in a test, and long enough to be renewed unless the machine stalls.
const RENEWED_LEASE: Duration = Duration::from_secs(6);

fn secs(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

/// Waits for `lock` on a task of its own.
fn wait_for(lock: Lock) -> JoinHandle<Guard> {
    tokio::spawn(async move { lock.lock().await.unwrap() })
}

async fn until(client: &Client, name: &str, what: &str, condition: impl Fn(&Status) -> bool) {
    support::eventually(what, async || condition(&client.status(name).await.unwrap())).await;
}

async fn until_waiting(client: &Client, name: &str, count: usize) {
    until(client, name, "the waiters to queue", |status| status.waiters.len() == count).await;
}

async fn until_free(client: &Client, name: &str) {
    until(client, name, "the lock to be free", |status| !status.is_held()).await;
}

/// Lets more than `lease` pass, unless renewals fail to keep the lock meanwhile.
async fn outlast(lease: Duration, guard: &Guard) -> Result<(), LossReason> {
    tokio::time::timeout(lease + secs(1.0), guard.lost()).await.map_or(Ok(()), Err)
}

/// Takes `lock` for a short fixed lease, and gives `step` its guard. On a busy machine the lease
/// can be over before the step is, and then both are tried again.
async fn within_lease<T>(lock: Lock, lease: Duration, step: impl AsyncFn(Guard) -> Result<T, Error>) -> T {
    let lock = lock.fixed_lease(lease);
    let attempt = async || match step(lock.lock().await.unwrap()).await {
        Err(Error::Lost { .. }) => None,
        result => Some(result.unwrap()),
    };
    support::eventually_some("a step to end within its lease", attempt).await
}

fn user() -> Key {
    Key::new("User", 42)
}

async fn points(client: &Client, key: &Key) -> i64 {
    client.get(key).await.unwrap().map_or(0, |entity| entity.get("points").unwrap().unwrap())
}

async fn add_points(tx: &Transaction, key: &Key, more: i64) -> Result<(), Error> {
    let mut entity = tx.get(key).await?.unwrap_or_else(|| Entity::new(key.clone()));
    entity.set("points", entity.get::<i64>("points")?.unwrap_or(0) + more);
    tx.put(entity);
    Ok(())
}
