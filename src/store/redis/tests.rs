//! What only this store does, on a real server.

#[allow(dead_code)]
#[path = "../../../tests/support/redis_server.rs"]
mod redis_server;

use std::assert_matches;
use std::sync::Arc;
use std::time::Duration;

use super::{RedisStore, Server};
use crate::store::{EXPIRE_AT, Entity, Expect, Failure, Key, Store, Stored, Write, later};

fn server_variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run `make emulator-test`"))
}

fn store() -> RedisStore {
    let server = Server::new(&redis_server::redis_url(), None).unwrap();
    RedisStore::new(Arc::new(server), "project", &format!("test-{:016x}", getrandom::u64().unwrap()))
}

fn put(entity: &Entity, expect: Expect) -> Write {
    Write { key: entity.key().unwrap().clone(), expect, entity: Some(Arc::new(entity.clone())) }
}

async fn read(store: &RedisStore, key: &Key) -> Option<Stored> {
    store.lookup(vec![key.clone()]).await.unwrap().remove(0).stored
}

async fn command(store: &RedisStore, words: &[&str]) -> redis::Value {
    store
        .server
        .ask::<Vec<redis::Value>>(redis::pipe().cmd(words[0]).arg(&words[1..]))
        .await
        .unwrap()
        .remove(0)
}

#[tokio::test]
#[ignore = "needs Redis: make emulator-test"]
async fn a_key_expires_with_its_entity_and_comes_back_at_a_higher_version() {
    let (store, key) = (store(), Key::new("Kind", "name"));
    let now = store.lookup(vec![key.clone()]).await.unwrap()[0].time;
    let mut entity = Entity::new(key.clone());
    entity.set_unindexed(EXPIRE_AT, later(now, Duration::from_millis(50)));
    let (first, _) = store.commit(vec![put(&entity, Expect::Absent)]).await.unwrap().results[0];
    tokio::time::sleep(Duration::from_millis(100)).await;
    assert_eq!(read(&store, &key).await, None);
    let (second, _) = store.commit(vec![put(&entity, Expect::Absent)]).await.unwrap().results[0];
    assert!(second > first);
}

#[tokio::test]
#[ignore = "needs Redis: make emulator-test"]
async fn an_entity_without_an_expiry_drops_the_one_before() {
    let (store, key) = (store(), Key::new("Kind", "name"));
    let mut entity = Entity::new(key.clone());
    entity.set_unindexed(EXPIRE_AT, later(jiff::Timestamp::now(), Duration::from_secs(3600)));
    store.commit(vec![put(&entity, Expect::Any)]).await.unwrap();
    let left = command(&store, &["TTL", &store.address(&key)]).await;
    assert_matches!(left, redis::Value::Int(3000..=3600));
    store.commit(vec![put(&Entity::new(key.clone()), Expect::Any)]).await.unwrap();
    assert_eq!(command(&store, &["TTL", &store.address(&key)]).await, redis::Value::Int(-1));
}

#[tokio::test]
#[ignore = "needs Redis: make emulator-test"]
async fn a_foreign_key_fails_a_commit_before_anything_is_written() {
    let (store, ours, theirs) = (store(), Key::new("Kind", "ours"), Key::new("Kind", "theirs"));
    command(&store, &["SET", &store.address(&theirs), "text"]).await;
    let writes = [&ours, &theirs].map(|key| put(&Entity::new(key.clone()), Expect::Any));
    let error = store.commit(writes.to_vec()).await.unwrap_err();
    assert_eq!(error.kind, Failure::Refused);
    assert!(error.message.contains("WRONGTYPE"), "{error}");
    assert_eq!(read(&store, &ours).await, None);
}

#[test]
fn no_two_places_share_a_key() {
    let server = Arc::new(Server::new("redis://127.0.0.1:1", None).unwrap());
    let places = [
        ("p", "", Key::new("a", "b")),
        ("q", "", Key::new("a", "b")),
        ("p", "n", Key::new("a", "b")),
        ("p", "", Key::new("a", "b:c:d")),
        ("p", "", Key::new("a", "b%3Ac%3Ad")),
        ("p", "", Key::new("a", "b").child("c", "d")),
        ("p", "", Key::new("a:b:c", "d")),
        ("p", "", Key::new("a", 1)),
        ("p", "", Key::new("a", "1")),
        ("p", "", Key::new("a", "#1")),
    ];
    let addresses: std::collections::BTreeSet<_> = (places.iter())
        .map(|(database, namespace, key)| RedisStore::new(server.clone(), database, namespace).address(key))
        .collect();
    assert_eq!(addresses.len(), places.len());
}

#[tokio::test]
#[ignore = "needs Redis: make emulator-test"]
async fn redis_conforms() {
    crate::store::conformance::run_all(Arc::new(store())).await;
}

#[tokio::test]
#[ignore = "needs Redis: make emulator-test"]
async fn damaged_bytes_are_an_empty_entity_that_can_be_removed() {
    let (store, key) = (store(), Key::new("Kind", "name"));
    command(&store, &["HSET", &store.address(&key), "version", "7", "entity", "junk"]).await;
    assert_eq!(*read(&store, &key).await.unwrap().entity, Entity::new(key.clone()));
    store.commit(vec![Write { key: key.clone(), expect: Expect::Version(7), entity: None }]).await.unwrap();
    assert_eq!(read(&store, &key).await, None);
}

#[tokio::test]
#[ignore = "needs Redis: make emulator-test"]
async fn versions_rise_when_the_server_loses_everything_and_when_its_clock_is_behind() {
    let mut process = redis_server::RedisServer::start();
    let store = RedisStore::new(Arc::new(Server::new(&process.url(), None).unwrap()), "project", "");
    let key = Key::new("Kind", "name");
    let insert = async || store.commit(vec![put(&Entity::new(key.clone()), Expect::Absent)]).await;
    let mut versions = vec![insert().await.unwrap().results[0].0];
    command(&store, &["FLUSHALL"]).await;
    versions.push(insert().await.unwrap().results[0].0);
    process.restart();
    assert_eq!(store.lookup(vec![key.clone()]).await.unwrap_err().kind, Failure::Unanswered);
    versions.push(insert().await.unwrap().results[0].0);
    versions.push(versions[2] + 3_600_000_000);
    command(&store, &["SET", super::LATEST_VERSION, &versions[3].to_string()]).await;
    command(&store, &["DEL", &store.address(&key)]).await;
    versions.push(insert().await.unwrap().results[0].0);
    assert!(versions.is_sorted_by(|earlier, later| earlier < later), "{versions:?}");
}
