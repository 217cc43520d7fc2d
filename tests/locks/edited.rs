//! Entities of a lock that something other than this version writes.

use std::assert_matches;
use std::sync::Arc;

use datastore_lock::testing::{
    Expect, FaultyStore, MemoryStore, Range, Scope, Store, StoreError, TimedStore, Timing, Write,
};
use datastore_lock::{Entity, Error, Key};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::{LONG, add_points, points, secs, user, wait_for};

fn record() -> Key {
    Key::new("locks", "x")
}

/// Reads an entity, and writes it back with what `change` makes of its state, if it is still the same.
async fn edit(store: &impl Store, key: Key, change: impl FnOnce(String) -> String) -> Result<(), StoreError> {
    let stored = store.lookup(vec![key.clone()]).await?.remove(0).stored.unwrap();
    let mut entity = Entity::clone(&stored.entity);
    entity.set_unindexed("state", change(entity.get("state").unwrap().unwrap()));
    let write = Write { key, expect: Expect::Version(stored.version), entity: Some(Arc::new(entity)) };
    store.commit(vec![write]).await.map(drop)
}

async fn children(store: &MemoryStore) -> Vec<Key> {
    let range = Range { kind: "dslock_tickets".into(), scope: Scope::Children, limit: 9, ..Range::default() };
    store
        .scan(range)
        .await
        .unwrap()
        .entities
        .iter()
        .map(|child| child.entity.key().unwrap().clone())
        .collect()
}

#[tokio::test(start_paused = true)]
async fn a_damaged_ticket_blocks_nobody() {
    let store = MemoryStore::new();
    let (holder, dead) = (store.client().mutex("x").lock().await.unwrap(), FaultyStore::new(store.clone()));
    let _dead = wait_for(dead.client().mutex("x"));
    sleep(secs(1.0)).await;
    dead.crash();
    edit(&store, children(&store).await.remove(0), |_| "{".into()).await.unwrap();
    let live = wait_for(store.client().mutex("x"));
    sleep(secs(5.0)).await;
    holder.release().await.unwrap();
    let _guard = timeout(secs(3.5), live).await.unwrap().unwrap();
    assert_eq!(children(&store).await, []);
}

#[tokio::test(start_paused = true)]
async fn a_force_release_of_a_damaged_record_ends_its_readers_too() {
    let store = MemoryStore::new();
    let mut readers = Vec::new();
    for _ in 0..2 {
        readers.push(store.client().rw_lock("x").read().ttl(LONG).lock().await.unwrap());
    }
    edit(&store, record(), |_| "{".into()).await.unwrap();
    assert!(store.client().force_release("x").await.unwrap().unwrap().problem.is_some());
    assert_eq!(children(&store).await, []);
    for reader in readers {
        let result = reader.transact(async |tx| add_points(tx, &user(), 1).await).await;
        assert_matches!(result, Err(Error::Lost { .. }));
    }
    assert_eq!(points(&store.client(), &user()).await, 0);
}

/// The writer of such a record had missed the first ticket.
#[tokio::test(start_paused = true)]
async fn a_waiter_does_not_pass_a_ticket_that_the_mark_has_skipped() {
    let store = MemoryStore::new();
    let _handle = store.client().mutex("x").fixed_lease(LONG).lock().await.unwrap().detach().await.unwrap();
    let process = FaultyStore::new(store.clone());
    let first = wait_for(process.client().mutex("x"));
    sleep(secs(1.0)).await;
    let second = wait_for(store.client().mutex("x"));
    sleep(secs(1.0)).await;
    let since = store.client().status("x").await.unwrap().waiters[1].since;
    process.pause();
    let release = |state: String| {
        let mut state: Value = serde_json::from_str(&state).unwrap();
        (state["holders"], state["waiters"][0]["since"]) = (json!([]), json!(since));
        state.to_string()
    };
    edit(&store, record(), release).await.unwrap();
    sleep(secs(1.0)).await;
    process.resume();
    let _guard = timeout(secs(1.0), first).await.unwrap().unwrap();
    assert!(!second.is_finished());
}

/// That is how a waiter of version 0.1 joins the queue.
#[tokio::test(start_paused = true)]
async fn a_conditional_write_gets_into_a_record_that_one_client_writes_without_a_gap() {
    let database = TimedStore::new(MemoryStore::new(), Timing::REGION.with_slow_share(0.0), 1);
    for mutex in vec![database.process().client().mutex("x"); 4] {
        tokio::spawn(async move {
            while let Ok(_guard) = mutex.lock().await {
                sleep(secs(0.01)).await;
            }
        });
    }
    for _ in 0..5 {
        sleep(secs(1.0)).await;
        let join = async { while edit(&database, record(), |state| state + " ").await.is_err() {} };
        timeout(secs(5.0), join).await.unwrap();
    }
}
