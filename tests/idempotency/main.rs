//! Idempotent operations, on the memory store, both emulators and Redis.

mod effects;
mod expiry;
mod fast_level;
mod faults;
mod forgetting;
mod interruptions;
mod records;
mod requests;
mod runs;
mod supervision;
#[path = "../support/mod.rs"]
mod support;
mod transactions;
mod under_lock;
mod waiters;

use std::time::Duration;

use datastore_lock::idempotency::{Begun, Idempotency, IfInterrupted, Operation, Outcome, Running, State};
use datastore_lock::{Client, Entity, Error, Key, Transaction};
use support::{Proxy, Target, eventually};

const KIND: &str = "dslock_idempotency";
const HOUR: Duration = Duration::from_hours(1);
/// For an attempt that is meant to die.
const SHORT_LEASE: Duration = Duration::from_secs(3);

async fn scope(target: &Target) -> Idempotency {
    target.client().await.idempotency("pay")
}

/// A client behind a proxy of its own. It does not give up on a slow machine's first request.
async fn proxied(target: &Target) -> (Proxy, Client) {
    let proxy = target.proxy();
    let client = target.through(&proxy).builder().request_timeout(Duration::from_secs(30)).build().await;
    (proxy, client.unwrap())
}

/// Runs work that gives `value`.
async fn give(operation: Operation<u32>, value: u32) -> Result<Outcome<u32>, Error> {
    operation.run(IfInterrupted::Refuse, async |_| Ok(value)).await
}

/// The result of a call that must not run.
async fn replay(operation: Operation<u32>) -> Result<u32, Error> {
    let outcome =
        operation.run(IfInterrupted::Refuse, async |_| -> Result<u32, Error> { panic!("it ran again") });
    let outcome = outcome.await?;
    assert!(outcome.is_replay());
    Ok(outcome.into_value())
}

/// An attempt that is under way.
async fn begin(operation: Operation<u32>) -> Running<u32> {
    match operation.begin(IfInterrupted::RunAgain).await.unwrap() {
        Begun::Run(running) => *running,
        Begun::Replay(outcome) => panic!("replayed {outcome:?}"),
    }
}

async fn state(scope: &Idempotency, key: &str) -> Option<State> {
    scope.status(key).await.unwrap().map(|status| status.state)
}

async fn until_state(scope: &Idempotency, key: &str, wanted: Option<State>) {
    eventually(&format!("the state {wanted:?}"), async || state(scope, key).await == wanted).await;
}

fn account() -> Key {
    Key::new("Account", "alice")
}

/// Adds 10 to the account, and returns its new balance.
async fn credit(tx: &Transaction) -> Result<i64, Error> {
    let mut entity = tx.get(&account()).await?.unwrap_or_else(|| Entity::new(account()));
    let balance = entity.get::<i64>("balance")?.unwrap_or(0) + 10;
    entity.set("balance", balance);
    tx.put(entity);
    Ok(balance)
}

async fn balance(target: &Target) -> i64 {
    let entity = target.client().await.get(&account()).await.unwrap();
    entity.map_or(0, |entity| entity.get("balance").unwrap().unwrap())
}
