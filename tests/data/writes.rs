//! Reads, writes and ids without a lock.

use std::collections::{BTreeMap, BTreeSet};

use datastore_lock::testing::{FaultyStore, MemoryStore};
use datastore_lock::{Entity, Id, Key, Op, Query, Timestamp};
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use crate::support::{Target, on_all_stores};
use crate::{Item, is_invalid, item, key, price};

on_all_stores!(
    entities_are_put_read_and_deleted,
    a_struct_comes_back_as_it_was_saved,
    long_text_needs_no_mark,
    saves_of_different_properties_lose_none,
    allocated_ids_are_distinct_and_keep_their_parent_and_namespace,
);

async fn entities_are_put_read_and_deleted(target: Target) {
    let client = target.client().await;
    client.put(item("a", 1).set("old", true).clone()).await.unwrap();
    client.put_many([item("a", 2), item("b", 3), item("c", 4)]).await.unwrap();
    client.delete(&key("b")).await.unwrap();
    let keys = ["c", "b", "a", "c"].map(key);
    let expected = [Some(item("c", 4)), None, Some(item("a", 2)), Some(item("c", 4))];
    assert_eq!(client.get_many(&keys).await.unwrap(), expected);
    is_invalid(
        client.put_many([item("b", 1), item("d", 1).set("price", u64::MAX).clone()]).await,
        "\"price\"",
    );
    client.delete_many(&[key("a"), key("c"), key("never")]).await.unwrap();
    assert_eq!(client.get_many(&keys).await.unwrap(), [None, None, None, None]);
    client.shutdown().await;
    assert_eq!(client.query_keys(&Query::new("dslock_receipts")).fetch_all().await.unwrap(), []);
}

async fn a_struct_comes_back_as_it_was_saved(target: Target) {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum State {
        Open,
        Paid { at: Timestamp, receipt: Vec<u8> },
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Order {
        items: Vec<Key>,
        history: Vec<State>,
        pages: Vec<String>,
        notes: BTreeMap<String, Option<String>>,
        none: Vec<u32>,
    }
    let long = "é".repeat(100_000);
    let order = Order {
        items: vec![key("a"), key("b").in_namespace("other")],
        history: vec![State::Open, State::Paid { at: Timestamp::UNIX_EPOCH, receipt: vec![7; 2000] }],
        pages: vec![long.clone(), "short".to_owned(), long.clone()],
        notes: [("long".to_owned(), Some(long)), ("none".to_owned(), None)].into(),
        none: Vec::new(),
    };
    let client = target.client().await;
    client.save(&Key::new("Order", 1_u64), &order).await.unwrap();
    assert!(client.get_as(&Key::new("Order", 1)).await.unwrap() == Some(order));
}

async fn long_text_needs_no_mark(target: Target) {
    let (client, long) = (target.client().await, "x".repeat(1501));
    let mut entity = item("a", 1);
    entity.set("text", &long).set("pages", vec!["short", &long]).set("bytes", long.as_bytes());
    entity.set("inner", Entity::embedded().set("text", &long).set("title", "short").clone());
    client.put(entity.clone()).await.unwrap();
    let by_title = Query::new("Item").filter("inner.title", Op::Eq, "short");
    assert!(client.query(&by_title).fetch_all().await.unwrap() == [entity]);
}

async fn saves_of_different_properties_lose_none(target: Target) {
    #[derive(Serialize, Deserialize)]
    struct Colour {
        colour: String,
    }
    let (one, other) = (target.client().await, target.client().await);
    let save_both = |name: String| {
        let (one, other, key) = (one.clone(), other.clone(), key(&name));
        tokio::spawn(async move {
            let (priced, coloured) =
                (Item { key: key.clone(), price: 1 }, Colour { colour: "red".to_owned() });
            tokio::try_join!(one.save(&key, &priced), other.save(&key, &coloured)).unwrap();
            assert_eq!(one.get(&key).await.unwrap().as_ref(), Some(&*item(&name, 1).set("colour", "red")));
        })
    };
    try_join_all((0..5).map(|name| save_both(name.to_string()))).await.unwrap();
}

async fn allocated_ids_are_distinct_and_keep_their_parent_and_namespace(target: Target) {
    let (client, parent) = (target.client().await, key("a").in_namespace(format!("{}-2", target.namespace)));
    let pattern = parent.child("Part", Id::Incomplete);
    let mut keys = client.allocate_ids(&pattern, 501).await.unwrap();
    keys.extend(target.client().await.allocate_ids(&pattern, 2).await.unwrap());
    assert_eq!(keys.iter().collect::<BTreeSet<_>>().len(), 503);
    assert!(
        keys.iter().all(|key| key.parent().as_ref() == Some(&parent) && matches!(key.id(), Id::Number(1..)))
    );
    client.put(Entity::new(keys[0].clone())).await.unwrap();
    is_invalid(client.allocate_ids(&parent, 1).await, "Id::Incomplete");
    is_invalid(client.allocate_ids(&pattern, 100_001).await, "the limit is 100000");
    is_invalid(client.allocate_id("").await, "kind is empty");
}

#[tokio::test]
async fn a_put_is_one_request_and_a_save_two() {
    let store = FaultyStore::new(MemoryStore::new());
    let client = store.client();
    client.put(item("a", 1)).await.unwrap();
    let before = store.usage();
    client.put(item("a", 2)).await.unwrap();
    assert_eq!((store.usage().requests - before.requests, store.usage().writes - before.writes), (1, 2));
    client.save(&key("a"), &Item { key: key("a"), price: 3 }).await.unwrap();
    client.put_many([]).await.unwrap();
    assert_eq!(store.usage().requests - before.requests, 3);
    assert_eq!(price(&client, "a").await, Some(3));
}
