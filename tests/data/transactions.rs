//! Structs, queries and allocated ids under a lock.

use std::assert_matches;

use datastore_lock::{Client, Entity, Error, Op, Query, Transaction};

use crate::support::{Target, on_all_stores};
use crate::{Item, is_invalid, item, items, key, names, price};

on_all_stores!(
    a_query_sees_the_transactions_own_writes_in_their_places,
    the_commit_checks_what_a_query_returned_and_nothing_else,
    a_query_that_contradicts_an_earlier_read_is_a_conflict,
    a_struct_from_a_query_is_saved_without_loss,
    an_allocated_id_is_usable_before_the_commit,
);

async fn stocked(target: &Target) -> Client {
    let client = target.client().await;
    client.put_many([item("a", 10), item("b", 20), item("c", 30), item("d", 40)]).await.unwrap();
    client
}

async fn found(tx: &Transaction, query: Query) -> Result<String, Error> {
    Ok(names(tx.query(&query).await?.iter().filter_map(Entity::key)))
}

async fn a_query_sees_the_transactions_own_writes_in_their_places(target: Target) {
    let client = stocked(&target).await;
    let cheapest = || items().filter("price", Op::Lt, 100).order_by("price");
    let work = async |tx: &Transaction| {
        tx.delete(&key("a"));
        tx.put(item("b", 100));
        assert_eq!(found(tx, cheapest().limit(2)).await?, "cd");
        tx.insert(item("e", 35));
        assert_eq!(found(tx, cheapest().limit(2)).await?, "ce");
        let nested = async |tx: &Transaction| {
            tx.put(item("d", 1));
            found(tx, cheapest()).await
        };
        assert_eq!(client.mutex("x").transact(nested).await?, "dce");
        assert_eq!(found(tx, items()).await?, "bcde");
        found(tx, cheapest()).await
    };
    assert_eq!(client.mutex("x").transact(work).await.unwrap(), "dce");
    assert_eq!(names(&client.query_keys(&cheapest()).fetch_all().await.unwrap()), "dce");
}

async fn the_commit_checks_what_a_query_returned_and_nothing_else(target: Target) {
    let (client, other) = (stocked(&target).await, target.client().await);
    let meanwhile = async |write: Entity| {
        let work = async |tx: &Transaction| {
            tx.put(item("own", 0));
            assert_eq!(found(tx, items().order_by("price").limit(3)).await?, "ownab");
            other.put(write).await
        };
        client.mutex("x").transact(work).await
    };
    let changed = meanwhile(item("b", 21)).await;
    assert_matches!(&changed, Err(Error::Conflict(stale)) if *stale == key("b"));
    assert_eq!(price(&client, "own").await, None);
    meanwhile(item("c", 31)).await.unwrap();
    meanwhile(item("new", 1)).await.unwrap();
    assert_eq!(client.get(&key("a")).await.unwrap(), Some(item("a", 10)));
}

async fn a_query_that_contradicts_an_earlier_read_is_a_conflict(target: Target) {
    let (client, other) = (stocked(&target).await, target.client().await);
    for name in ["a", "new"] {
        let work = async |tx: &Transaction| {
            tx.get(&key(name)).await?;
            other.put(item(name, 1)).await?;
            let result = tx.query(&items()).await;
            assert_matches!(&result, Err(Error::Conflict(stale)) if *stale == key(name));
            Ok::<_, Error>(())
        };
        assert_matches!(client.mutex("x").transact(work).await, Err(Error::Conflict(_)));
    }
}

async fn a_struct_from_a_query_is_saved_without_loss(target: Target) {
    let client = target.client().await;
    let mut stored = item("a", 1).set_unindexed("price", 1).set_unindexed("theirs", vec!["x"]).clone();
    client.put(stored.clone()).await.unwrap();
    let double = |client: Client| async move {
        let work = async |tx: &Transaction| {
            for mut item in tx.query_as::<Item>(&items()).await? {
                item.price *= 2;
                tx.save(&item.key, &item).await?;
            }
            Ok::<_, Error>(())
        };
        client.mutex("x").transact(work).await
    };
    tokio::spawn(double(client.clone())).await.unwrap().unwrap();
    assert_eq!(client.get(&key("a")).await.unwrap().as_ref(), Some(&*stored.set("price", 2)));
}

async fn an_allocated_id_is_usable_before_the_commit(target: Target) {
    let client = target.client().await;
    let work = async |tx: &Transaction| {
        let new = Item { key: client.allocate_id("Item").await?, price: 5 };
        tx.insert(Entity::encode(new.key.clone(), &new)?);
        tx.put(item("pointer", 0).set("to", &new.key).clone());
        Ok::<_, Error>(new)
    };
    let new = client.mutex("x").transact(work).await.unwrap();
    let to = client.get(&key("pointer")).await.unwrap().unwrap().get("to").unwrap().unwrap();
    assert_eq!(client.get_as(&to).await.unwrap(), Some(new));
}

#[tokio::test]
async fn a_stale_struct_cannot_hide_the_change_of_a_nested_transaction() {
    let client = Client::in_memory();
    client.put(item("a", 1)).await.unwrap();
    let work = async |tx: &Transaction| {
        let stale: Item = tx.get_as(&key("a")).await?.unwrap();
        client
            .mutex("x")
            .transact(async |tx| tx.save(&key("a"), &Item { price: 2, ..stale.clone() }).await)
            .await?;
        tx.save(&stale.key, &stale).await
    };
    is_invalid(client.mutex("x").transact(work).await, "nested");
    assert_eq!(price(&client, "a").await, Some(1));
}

#[tokio::test]
async fn what_a_transaction_cannot_do_is_refused() {
    let client = Client::in_memory();
    for name in 0..8 {
        client
            .put(item(&name.to_string(), 1).set_unindexed("text", "x".repeat(990_000)).clone())
            .await
            .unwrap();
    }
    let mut first = client.query(&items().limit(1));
    first.fetch_all().await.unwrap();
    let second = items().start_after(first.cursor().unwrap()).limit(1);
    let work = async |tx: &Transaction| {
        is_invalid(tx.query(&items()).await, "limit it");
        assert_eq!(found(tx, second.clone()).await?, "1");
        tx.delete(&key("7"));
        is_invalid(tx.query(&second).await, "cursor");
        is_invalid(client.put(item("a", 1)).await, "inside a transaction");
        is_invalid(client.delete(&key("0")).await, "inside a transaction");
        is_invalid(client.save(&key("a"), &Item { key: key("a"), price: 1 }).await, "inside a transaction");
        Ok::<_, Error>(())
    };
    client.mutex("x").transact(work).await.unwrap();
    assert_eq!(names(&client.query_keys(&items()).fetch_all().await.unwrap()), "0123456");
}
