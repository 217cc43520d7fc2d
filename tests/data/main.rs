//! Users' data: structs, queries, allocated ids, and the client's own writes.

#[path = "../support/mod.rs"]
mod support;

mod faults;
mod orders;
mod outages;
mod queries;
mod statuses;
mod transactions;
mod under_lock;
mod write_traffic;
mod writes;

use std::assert_matches;
use std::fmt::Debug;

use datastore_lock::{Client, Entity, Error, Key, Query};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Item {
    #[serde(rename = "__key__")]
    key: Key,
    price: u32,
}

fn key(name: &str) -> Key {
    Key::new("Item", name)
}

fn item(name: &str, price: u32) -> Entity {
    Entity::new(key(name)).set("price", price).clone()
}

fn items() -> Query {
    Query::new("Item")
}

/// The names of the keys, run together.
fn names<'a>(keys: impl IntoIterator<Item = &'a Key>) -> String {
    keys.into_iter().map(|key| key.name().unwrap()).collect()
}

async fn price(client: &Client, name: &str) -> Option<u32> {
    client.get_as::<Item>(&key(name)).await.unwrap().map(|item| item.price)
}

#[track_caller]
fn is_invalid<T: Debug>(result: Result<T, Error>, cause: &str) {
    assert_matches!(&result, Err(Error::Invalid(text)) if text.contains(cause), "{cause}");
}
