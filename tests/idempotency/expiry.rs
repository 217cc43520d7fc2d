//! The record of a `transact` that crashed and is never retried does not stay for ever.

use std::assert_matches;
use std::future::pending;
use std::time::Duration;

use datastore_lock::idempotency::State;
use datastore_lock::testing::{FaultyStore, MemoryStore};
use datastore_lock::{Client, Error, Key, Timestamp};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::support::{Target, eventually_some, on_all_stores, on_emulators};
use crate::{HOUR, KIND, SHORT_LEASE, begin, state};

on_all_stores!(a_transactional_claim_expires_after_its_lease_and_renewals_move_that);
on_emulators!(gc_removes_a_dead_transactional_record_that_has_no_expiry);

const LINGER: Duration = Duration::from_mins(10);

async fn transact_for_ever(client: &Client, key: &str, lease: Duration) {
    let operation = client.idempotency("pay").lease(lease).key::<u32>(key);
    panic!("{:?}", operation.transact(async |_| pending::<Result<_, Error>>().await).await);
}

async fn expiry(client: &Client, key: &str) -> Option<Timestamp> {
    client.get(&Key::new(KIND, format!("pay/{key}"))).await.unwrap()?.get("expire_at").unwrap()
}

async fn removed(client: &Client) -> u64 {
    client.gc().run(|_| {}).await.unwrap().iter().find(|tally| tally.kind == KIND).unwrap().removed
}

async fn a_transactional_claim_expires_after_its_lease_and_renewals_move_that(target: Target) {
    let (client, observer) = (target.client().await, target.client().await);
    let pay = observer.idempotency("pay");
    let watch = async {
        // The first claim of a new client gets its expiry with its first renewal.
        let first = eventually_some("an expiry", async || expiry(&observer, "a").await).await;
        eventually_some("a later one", async || expiry(&observer, "a").await.filter(|time| *time > first))
            .await;
        let second_claim = async {
            let status = eventually_some("the claim", async || pay.status("b").await.unwrap()).await;
            let margin = expiry(&observer, "b").await.unwrap().duration_since(status.expires_at.unwrap());
            assert!((540..=600).contains(&margin.as_secs()), "{margin:?}");
        };
        tokio::select! {
            () = transact_for_ever(&client, "b", HOUR) => {}
            () = second_claim => {}
        }
    };
    tokio::select! {
        () = transact_for_ever(&client, "a", 5 * SHORT_LEASE) => {}
        () = watch => {}
    }
}

#[tokio::test(start_paused = true)]
async fn gc_removes_a_crashed_transaction_but_no_live_one_and_no_attempt_with_outside_effects() {
    let (store, lease) = (MemoryStore::new(), Duration::from_secs(30));
    let (process, client) = (FaultyStore::new(store.clone()), store.client());
    let doomed = process.client();
    let crash = async {
        sleep(Duration::from_secs(1)).await;
        let _running = begin(doomed.idempotency("pay").key("running")).await;
        begin(doomed.idempotency("pay").key("interrupted")).await.interrupt().await.unwrap();
        tokio::join!(transact_for_ever(&doomed, "later", lease), async {
            sleep(Duration::from_secs(1)).await;
            process.crash();
        })
    };
    let check = async {
        process.run(async { tokio::join!(transact_for_ever(&doomed, "first", lease), crash) }).await;
        assert!(expiry(&client, "first").await.is_none() && expiry(&client, "later").await.is_some());
        sleep(LINGER).await;
        assert_eq!(removed(&client).await, 0);
        sleep(lease).await;
        assert_eq!(removed(&client).await, 2);
        sleep(HOUR).await;
        assert_eq!(removed(&client).await, 0);
        let pay = client.idempotency("pay");
        assert_eq!(state(&pay, "live").await, Some(State::Running));
        for key in ["running", "interrupted"] {
            assert_eq!(
                (state(&pay, key).await, expiry(&client, key).await),
                (Some(State::Interrupted), None)
            );
        }
    };
    tokio::select! {
        () = transact_for_ever(&client, "live", lease) => {}
        () = check => {}
    }
}

#[tokio::test(start_paused = true)]
async fn a_transaction_that_wakes_after_its_record_was_removed_writes_nothing() {
    let store = MemoryStore::new();
    let (process, other) = (FaultyStore::new(store.clone()), store.client());
    let client = process.client();
    let sleeper = client.idempotency("pay").key("a").transact(async |tx| {
        tx.put(datastore_lock::Entity::new(crate::account()));
        process.inject_after(0, datastore_lock::testing::Fault::PauseBefore(HOUR));
        Ok::<_, Error>(1)
    });
    let sweep = async {
        sleep(HOUR / 2).await;
        assert_eq!(removed(&other).await, 1);
    };
    let (result, ()) = tokio::join!(process.run(sleeper), sweep);
    assert_matches!(result, Some(Err(Error::Lost { .. })));
    assert!(other.get(&crate::account()).await.unwrap().is_none());
}

async fn gc_removes_a_dead_transactional_record_that_has_no_expiry(target: Target) {
    let now = Timestamp::now();
    for (name, transactional, renewed) in
        [("dead", true, now - HOUR), ("live", true, now), ("run", false, now - HOUR)]
    {
        let mut properties = crate::records::captured("running");
        let mut state: Value =
            serde_json::from_str(properties["state"]["stringValue"].as_str().unwrap()).unwrap();
        (state["transactional"], state["claim"]["renewed"]) =
            (json!(transactional), json!(renewed.to_string()));
        properties["state"]["stringValue"] = json!(state.to_string());
        target.overwrite(KIND, &format!("pay/{name}"), properties).await;
    }
    assert_eq!(removed(&target.client().await).await, 1);
    assert!(target.read(KIND, "pay/dead").await.is_none());
}
