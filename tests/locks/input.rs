//! Input that is refused, and input that must not be.

use std::assert_matches;
use std::time::Duration;

use datastore_lock::{Entity, Error, Key};
use futures_util::TryStreamExt;

use crate::support::{Target, on_all_stores, on_emulators};
use crate::{LONG, add_points, user};

on_emulators!(bad_input_is_refused_before_any_request);
async fn bad_input_is_refused_before_any_request(target: Target) {
    let proxy = target.proxy();
    let client = target.through(&proxy).client().await;
    let cases = [
        (client.mutex(""), "empty"),
        (client.mutex("__x__"), "\"__x__\" is reserved"),
        (client.mutex("é".repeat(751)), "1502 bytes long; the limit is 1500"),
        (client.mutex("x").ttl(Duration::ZERO), "0ns is out of range; it must be from 100ms"),
        (client.mutex("x").fixed_lease(Duration::MAX), "30 days"),
        (client.mutex("x").hold_at_least(Duration::MAX), "30 days"),
        (client.mutex("x").owner("o".repeat(257)), "257 bytes long; the limit is 256"),
        (client.election("x").candidate("v".repeat(1025)), "the limit is 1024"),
        (client.semaphore("x", 0), "1 to 500"),
        (client.semaphore("x", 501), "501 permits"),
        (client.lock_all([""; 0]), "0 names"),
        (client.lock_all(["x", ""]), "empty"),
    ];
    for (lock, cause) in cases {
        let result = lock.try_lock().await;
        assert_matches!(&result, Err(Error::Invalid(text)) if text.contains(cause), "{cause}");
    }
    assert_matches!(client.status("").await, Err(Error::Invalid(_)));
    assert_eq!(proxy.counts().requests(), 0);
}

on_all_stores!(any_text_is_a_name, a_bad_entity_fails_the_whole_transaction_and_names_the_cause);

async fn any_text_is_a_name(target: Target) {
    let client = target.client().await;
    let longest = "n".repeat(1500);
    let mut names =
        [" spaced ", "a/b/../c", "'\"; --", "日本語 🔒", "line\nbreak", "123", "__half", "X", "x", &longest];
    names.sort_unstable();
    let _guard = client.lock_all(names).ttl(LONG).lock_timeout(Duration::MAX).await.unwrap();
    let listed: Vec<_> = client.list("").map_ok(|status| status.name).try_collect().await.unwrap();
    assert_eq!(listed, names);
}

async fn a_bad_entity_fails_the_whole_transaction_and_names_the_cause(target: Target) {
    let client = target.client().await;
    let with = |text: String| Entity::new(Key::new("Note", 1)).set("text", text).clone();
    let mut indexed = with("t".repeat(1501));
    indexed.properties_mut().get_mut("text").unwrap().indexed = true;
    let cases = [
        (indexed, "above 1500 it cannot be `indexed`"),
        (with("t".repeat(1_000_001)), "the limit is 1000000"),
        (Entity::new(Key::new("Note", 0)), "id other than 0"),
        (Entity::new(Key::new("", "x")), "kind is empty"),
        (Entity::new(Key::new("Note", 1).in_namespace("a b")), "may only contain"),
        (Entity::embedded(), "without a key"),
    ];
    for (entity, cause) in cases {
        let result = client
            .mutex("x")
            .transact(async |tx| add_points(tx, &user(), 1).await.map(|()| tx.put(entity)))
            .await;
        assert_matches!(&result, Err(Error::Invalid(text)) if text.contains(cause), "{cause}");
    }
    assert_eq!(client.get(&user()).await.unwrap(), None);
}
