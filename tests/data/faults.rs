//! Writes without a lock land once, and never late, whatever becomes of their requests.

use std::assert_matches;
use std::time::Duration;

use datastore_lock::testing::{Failure, Fault, FaultyStore, MemoryStore, Request};
use datastore_lock::{Error, Query, Transaction};
use futures_util::TryStreamExt;
use tokio::time::sleep;

use crate::support::{self, Action, Signal, Target, on_emulators};
use crate::{Item, item, items, key, price};

const LONG: Duration = Duration::from_mins(1);

on_emulators!(a_put_that_arrives_late_does_not_undo_a_later_write, a_put_whose_reply_is_lost_is_not_repeated);

async fn a_put_that_arrives_late_does_not_undo_a_later_write(target: Target) {
    let proxy = target.proxy();
    let client = target.through(&proxy).client().await;
    // The first put of a client creates its receipt, and later ones change it.
    for earlier_puts in [0, 1] {
        for _ in 0..earlier_puts {
            client.put(item("b", 0)).await.unwrap();
        }
        let signal = Signal::new();
        let fault = proxy.once(support::Request::is_commit, Action::DeliverOn(signal.clone()));
        client.put(item("a", 1)).await.unwrap();
        client.delete(&key("a")).await.unwrap();
        client.shutdown().await;
        signal.deliver().await;
        assert!(fault.has_fired());
        assert_eq!(price(&client, "a").await, None);
    }
}

async fn a_put_whose_reply_is_lost_is_not_repeated(target: Target) {
    let proxy = target.proxy();
    let client = target.through(&proxy).client().await;
    for expected in [1, 2] {
        let fault = proxy.once(support::Request::is_commit, Action::LoseReply);
        client.put(item("a", expected)).await.unwrap();
        assert!(fault.has_fired() && proxy.take_counts().commits == 1);
        assert_eq!(price(&client, "a").await, Some(expected));
    }
}

/// Gives `fault` to the next commit.
fn fail_next_commit(store: &FaultyStore, fault: Fault) {
    let mut fault = Some(fault);
    store.inject_with(move |request| fault.take_if(|_| matches!(request, Request::Commit(_))));
}

#[tokio::test(start_paused = true)]
async fn a_retry_does_not_overwrite_what_followed_the_first_try() {
    let memory = MemoryStore::new();
    let store = FaultyStore::new(memory.clone());
    fail_next_commit(&store, Fault::LoseReply);
    let (client, other) = (store.client(), memory.client());
    let follow = async {
        sleep(Duration::from_secs(1)).await;
        assert_eq!(price(&other, "a").await, Some(1));
        other.put(item("a", 2)).await
    };
    tokio::try_join!(client.put(item("a", 1)), follow).unwrap();
    assert_eq!(price(&other, "a").await, Some(2));
}

#[tokio::test(start_paused = true)]
async fn a_save_keeps_what_is_written_between_its_read_and_its_commit() {
    let memory = MemoryStore::new();
    let store = FaultyStore::new(memory.clone());
    let (client, other) = (store.client(), memory.client());
    for (round, fault) in [Fault::DelayRequest(LONG / 30), Fault::LoseRequest].into_iter().enumerate() {
        fail_next_commit(&store, fault);
        let mut theirs = item("a", 0).set("round", round).clone();
        let interfere = async {
            sleep(Duration::from_secs(1)).await;
            other.put(theirs.clone()).await
        };
        let ours = Item { key: key("a"), price: 1 };
        tokio::try_join!(client.save(&ours.key, &ours), interfere).unwrap();
        assert_eq!(other.get(&key("a")).await.unwrap().as_ref(), Some(&*theirs.set("price", 1)));
    }
}

#[tokio::test(start_paused = true)]
async fn the_outcome_is_unknown_only_if_a_commit_went_unanswered() {
    let store = FaultyStore::new(MemoryStore::new());
    let client = store.client();
    client.put(item("a", 1)).await.unwrap();
    store.inject_with(|_| Some(Fault::Fail(Failure::Unsent)));
    assert_matches!(client.put(item("a", 2)).await, Err(Error::Unavailable(_)));
    store.inject_with(|_| None);
    // This also shows the client that the store is back, or the next write would not be sent.
    assert_eq!(price(&client, "a").await, Some(1));
    store.cut();
    assert_matches!(client.put(item("a", 3)).await, Err(Error::OutcomeUnknown(_)));
    store.heal();
    fail_next_commit(&store, Fault::Fail(Failure::Refused));
    assert_matches!(client.put(item("a", 4)).await, Err(Error::Invalid(_)));
    assert_eq!(price(&client, "a").await, Some(1));
}

#[tokio::test(start_paused = true)]
async fn a_receipt_that_has_expired_is_replaced() {
    let store = FaultyStore::new(MemoryStore::new());
    let client = store.client();
    client.put(item("a", 1)).await.unwrap();
    sleep(Duration::from_secs(25 * 3600)).await;
    client.gc().run(|_| {}).await.unwrap();
    assert_eq!(client.query_keys(&Query::new("dslock_receipts")).fetch_all().await.unwrap(), []);
    fail_next_commit(&store, Fault::LoseReply);
    client.put(item("a", 2)).await.unwrap();
    assert_eq!(price(&client, "a").await, Some(2));
}

#[tokio::test(start_paused = true)]
async fn a_writer_that_slept_until_its_receipt_expired_does_not_write_again() {
    let memory = MemoryStore::new();
    let (store, other) = (FaultyStore::new(memory.clone()), memory.client());
    fail_next_commit(&store, Fault::LoseReply);
    let meanwhile = async {
        sleep(Duration::from_secs(1)).await;
        store.pause();
        sleep(Duration::from_secs(25 * 3600)).await;
        other.gc().run(|_| {}).await.unwrap();
        other.put(item("a", 2)).await.unwrap();
        store.resume();
    };
    let client = store.client();
    let (result, ()) = tokio::join!(store.run(client.put(item("a", 1))), meanwhile);
    assert_matches!(result, Some(Err(Error::OutcomeUnknown(_))));
    assert_eq!(price(&other, "a").await, Some(2));
}

#[tokio::test(start_paused = true)]
async fn under_random_faults_results_are_true_and_stay_so() {
    let mut confirmed = 0;
    for seed in 0..200 {
        let memory = MemoryStore::new();
        let (store, observer) = (FaultyStore::with_seed(memory.clone(), seed), memory.client());
        store.inject_randomly(0.3);
        let client = store.client();
        let mut expected = Vec::new();
        for name in ["a", "b", "c", "d"] {
            let result = match name {
                "a" | "b" => client.put(item(name, 1)).await,
                _ => client.save(&key(name), &Item { key: key(name), price: 1 }).await,
            };
            if !matches!(result, Err(Error::OutcomeUnknown(_))) {
                assert_eq!(price(&observer, name).await, result.is_ok().then_some(1), "seed {seed}");
                observer.delete(&key(name)).await.unwrap();
                expected.push(name);
            }
        }
        client.shutdown().await;
        sleep(LONG).await;
        for name in &expected {
            assert_eq!(price(&observer, name).await, None, "seed {seed}: a write landed late");
        }
        confirmed += expected.len();
    }
    assert!(confirmed > 760, "only {confirmed} of 800 outcomes were known");
}

#[tokio::test(start_paused = true)]
async fn a_query_and_an_allocation_outlast_lost_replies() {
    let store = FaultyStore::new(MemoryStore::new());
    let client = store.client();
    client.put_many((0..600).map(|price| item(&price.to_string(), price))).await.unwrap();
    store.inject_after(1, Fault::LoseReply);
    let all = client.query_as::<Item>(&items().order_by("price")).try_collect::<Vec<_>>().await.unwrap();
    assert!(all.iter().map(|item| item.price).eq(0..600));
    let first = client.allocate_id("Item").await.unwrap();
    store.inject_after(0, Fault::LoseReply);
    assert_ne!(client.allocate_id("Item").await.unwrap(), first);
}

#[tokio::test(start_paused = true)]
async fn a_page_that_is_too_large_to_arrive_in_time_is_asked_for_in_parts() {
    let store = FaultyStore::new(MemoryStore::new());
    let client = store.client();
    client.put_many((0..2500).map(|price| item(&price.to_string(), price))).await.unwrap();
    store.inject_with(|request| {
        matches!(request, Request::Scan(range) if range.limit > 1500).then_some(Fault::DelayReply(LONG))
    });
    let all = client.query_as::<Item>(&items().order_by("price")).fetch_all().await.unwrap();
    assert!(all.iter().map(|item| item.price).eq(0..2500));
}

#[tokio::test(start_paused = true)]
async fn commits_with_and_without_a_lock_share_their_receipts() {
    let store = FaultyStore::new(MemoryStore::new());
    let client = store.client();
    let receipts =
        async || client.query_keys(&Query::new("dslock_receipts")).fetch_all().await.unwrap().len();
    let locked = async |price| {
        let put = async |tx: &Transaction| {
            tx.put(item("a", price));
            Ok::<_, Error>(())
        };
        client.mutex("m").transact(put).await.unwrap();
    };
    for price in 0..3 {
        locked(price).await;
        let before = store.usage().requests;
        client.put(item("b", price)).await.unwrap();
        assert_eq!((store.usage().requests - before, receipts().await), (1, 1));
    }
    // A lost reply hides the receipt's version, so only a lock's commit can use that one next.
    for price in 3..6 {
        store.inject_with(|request| {
            matches!(request, Request::Commit(writes) if writes.iter().any(|write| write.key == key("a")))
                .then_some(Fault::LoseReply)
        });
        locked(price).await;
        client.put(item("b", price)).await.unwrap();
        assert_eq!(receipts().await, 2);
    }
    client.shutdown().await;
    assert_eq!(
        (receipts().await, price(&client, "a").await, price(&client, "b").await),
        (0, Some(5), Some(5))
    );
}
