//! A bad reply gives a clear error or the right result: never a panic, and never a grant that is not one.

use std::assert_matches;
use std::time::Duration;

use datastore_lock::{Client, Entity, Error, Key};
use futures_util::TryStreamExt;
use serde_json::{Value, json};

use crate::fails;
use crate::mock::{Mock, TOKEN, datastore, reply};
use crate::support::{Action, Backend, Method, Proxy, Request, Target, on_emulators};

const LONG: Duration = Duration::from_mins(10);

/// A client behind a proxy, which gives up soon on requests that keep failing.
async fn behind_proxy(target: &Target) -> (Proxy, Client) {
    let proxy = target.proxy();
    let builder = target.through(&proxy).builder().request_timeout(Duration::from_secs(60));
    (proxy, builder.retry_for(Duration::from_millis(50)).build().await.unwrap())
}

fn edit(pointer: &'static str, value: Value) -> Action {
    Action::rewrite_reply(move |reply| {
        if let Some(place) = reply.pointer_mut(pointer) {
            *place = value.clone();
        }
    })
}

fn unreadable() -> Vec<Action> {
    let body = |text: &'static [u8]| Action::rewrite_reply_bytes(move |_| text.to_vec());
    vec![
        Action::rewrite_reply_bytes(|bytes| bytes[..bytes.len() / 2].to_vec()),
        Action::rewrite_reply_bytes(|_| vec![b'['; 100_000]),
        body(b"<html><body>Sign in to the network</body></html>"),
        body(b""),
        body(b"{}"),
        body(b"[]"),
        body(b"null"),
        body(b"\xff\xfe\x00"),
    ]
}

fn bad_commit_replies() -> Vec<Action> {
    let mut actions = unreadable();
    actions.extend(
        [Value::Null, json!("0"), json!("-4"), json!("many")]
            .map(|bad| edit("/mutationResults/0/version", bad)),
    );
    actions.push(edit("/mutationResults", json!([])));
    actions.push(Action::rewrite_reply(|reply| {
        reply["mutationResults"].as_array_mut().unwrap().push(json!({"version": "1"}));
    }));
    actions
}

async fn a_held_lock_is_never_granted_on_a_bad_lookup(target: Target) {
    let holder = target.client().await.mutex("job").ttl(LONG).lock().await.unwrap();
    let defer_for_ever =
        Action::rewrite_reply(|reply| *reply = json!({"deferred": [reply["found"][0]["entity"]["key"]]}));
    let found_and_missing = Action::rewrite_reply(|reply| reply["missing"] = reply["found"].clone());
    let mut actions = unreadable();
    actions.extend([
        defer_for_ever,
        found_and_missing,
        edit("/found", json!([])),
        edit("/found/0/version", Value::Null),
        edit("/found/0/entity/key", Value::Null),
        edit("/found/0/entity/key/path", json!([])),
        edit("/found/0/entity/key/path/0/name", json!("another")),
        edit("/found/0/entity/properties/state", json!({"hologramValue": 1})),
        edit("/found/0/entity/properties/written_at", json!({"timestampValue": "yesterday"})),
    ]);
    for action in actions {
        let (proxy, client) = behind_proxy(&target).await;
        proxy.set_rule(move |request| if request.is_lookup() { action.clone() } else { Action::Pass });
        let error = fails(client.mutex("job").try_lock().await, &["unusable reply"]);
        assert_matches!(error, Error::Unavailable(_));
    }
    holder.release().await.unwrap();
}

async fn a_forged_success_is_never_a_grant(target: Target) {
    let holder = target.client().await.mutex("job").ttl(LONG).lock().await.unwrap();
    for (code, body) in [
        (200, "<html>OK</html>"),
        (200, "{}"),
        (200, r#"{"mutationResults": [{}]}"#),
        (200, r#"{"mutationResults": [{"version": "9""#),
        (200, r#"{"mutationResults": [{"version": "9", "conflictDetected": true}]}"#),
        (202, r#"{"mutationResults": [{"version": "9"}]}"#),
    ] {
        let (proxy, client) = behind_proxy(&target).await;
        let fault = proxy.once(Request::is_commit, Action::Answer(code, body.to_owned()));
        assert!(client.mutex("job").try_lock().await.unwrap().is_none(), "{body}");
        assert!(fault.has_fired());
    }
    holder.release().await.unwrap();
}

async fn a_commit_with_a_bad_reply_is_resolved_by_reading(target: Target) {
    let (proxy, client) = behind_proxy(&target).await;
    let key = Key::new("Counter", 1);
    for (round, action) in (1_i64..).zip(bad_commit_replies()) {
        let fault = proxy.once(Request::is_commit, action.clone());
        let guard = client.mutex("job").ttl(LONG).lock().await.unwrap();
        assert!(fault.has_fired());
        assert_eq!(client.status("job").await.unwrap().holders[0].fence, guard.fence());

        let fault = proxy.once(Request::is_commit, action);
        let count = async |tx: &datastore_lock::Transaction| {
            let mut counter = tx.get(&key).await?.unwrap_or_else(|| Entity::new(key.clone()));
            counter.set("count", counter.get::<i64>("count")?.unwrap_or(0) + 1);
            tx.put(counter);
            Ok::<_, Error>(())
        };
        guard.transact(count).await.unwrap();
        assert!(fault.has_fired());
        assert_eq!(client.get(&key).await.unwrap().unwrap().get("count").unwrap(), Some(round));
    }
}

async fn deferred_keys_are_asked_for_again(target: Target) {
    for name in ["a", "c", "d"] {
        target.overwrite("Item", name, json!({"name": {"stringValue": name}})).await;
    }
    let (proxy, client) = behind_proxy(&target).await;
    proxy.set_rule(|request| match request.is_lookup() {
        true => Action::rewrite_reply(|reply| {
            let Some(found) = reply.get_mut("found").and_then(Value::as_array_mut) else { return };
            reply["deferred"] = found.drain(1..).map(|result| result["entity"]["key"].clone()).collect();
        }),
        false => Action::Pass,
    });
    let keys = ["d", "b", "a", "c"].map(|name| Key::new("Item", name));
    let items = client.mutex("job").transact(async |tx| tx.get_many(&keys).await).await.unwrap();
    let names: Vec<Option<String>> = items.iter().map(|item| item.as_ref()?.get("name").unwrap()).collect();
    assert_eq!(
        names.iter().map(Option::as_deref).collect::<Vec<_>>(),
        [Some("d"), None, Some("a"), Some("c")]
    );
    assert_eq!(proxy.counts().lookups, 3);
}

async fn list(client: &Client) -> Result<Vec<String>, Error> {
    client.list("").map_ok(|status| status.name).try_collect().await
}

async fn a_listing_is_whole_or_an_error(target: Target) {
    let (proxy, client) = behind_proxy(&target).await;
    let _held = client.mutex("a").ttl(LONG).lock().await.unwrap();
    let mut actions = unreadable();
    actions.extend([
        edit("/batch", json!({})),
        edit("/batch", json!({"moreResults": "NOT_FINISHED"})),
        Action::Answer(
            200,
            json!({"batch": {"moreResults": "NOT_FINISHED", "endCursor": "AA=="}}).to_string(),
        ),
        edit("/batch/entityResults/0/version", Value::Null),
    ]);
    for action in actions {
        proxy.set_rule(
            move |request| if request.method == Method::RunQuery { action.clone() } else { Action::Pass },
        );
        fails(list(&client).await, &["unusable reply"]);
    }
}

on_emulators!(
    a_held_lock_is_never_granted_on_a_bad_lookup,
    a_forged_success_is_never_a_grant,
    a_commit_with_a_bad_reply_is_resolved_by_reading,
    deferred_keys_are_asked_for_again,
    a_listing_is_whole_or_an_error,
);

#[tokio::test]
async fn a_listing_goes_on_past_empty_pages() {
    let now = datastore_lock::Timestamp::now();
    let mock = Mock::start(move |seen| {
        let page = seen.json()["query"]["startCursor"].as_str().map_or(0, |cursor| cursor.parse().unwrap());
        let key = json!({"path": [{"kind": "locks", "name": format!("lock-{page}")}]});
        let mut batch =
            json!({"moreResults": "NOT_FINISHED", "endCursor": (page + 1).to_string(), "readTime": now});
        match page {
            2 | 5 => {
                batch["entityResults"] = json!([{"entity": {"key": key}, "version": "1", "updateTime": now}])
            }
            7 => batch = json!({"moreResults": "MORE_RESULTS_AFTER_LIMIT", "readTime": now}),
            _ => {}
        }
        reply(200, json!({"batch": batch}))
    })
    .await;
    assert_eq!(list(&mock.builder().build().await.unwrap()).await.unwrap(), ["lock-2", "lock-5"]);
}

#[tokio::test]
async fn a_gateway_error_may_hide_a_commit_that_landed() {
    let store = datastore();
    let mock = Mock::start(move |seen| match store(seen) {
        _ if seen.body.contains("\"insert\"") => reply(504, "<html>Gateway Time-out</html>"),
        passed_on => passed_on,
    })
    .await;
    let guard = mock.builder().build().await.unwrap().mutex("job").try_lock().await.unwrap();
    assert!(guard.is_some_and(|guard| guard.is_held()));
    assert_eq!(mock.take_seen().iter().filter(|seen| seen.body.contains("\"insert\"")).count(), 1);
}

#[tokio::test]
async fn production_must_send_each_of_its_times() {
    for field in ["readTime", "updateTime"] {
        let store = datastore();
        // A renamed field is one that the client does not know, and so a missing one.
        let mock = Mock::start(move |seen| {
            let body = store(seen).into_body().replace(field, "unknown");
            reply(
                200,
                if seen.path.ends_with(":commit") { body.replace("updateTime", "unknown") } else { body },
            )
        })
        .await;
        let client = mock.builder().retry_for(Duration::ZERO).build().await.unwrap();
        fails(client.mutex("job").try_lock().await, &["no server times", "DATASTORE_EMULATOR_HOST"]);
    }
}

#[tokio::test]
#[ignore = "needs an emulator: make emulator-test"]
async fn the_legacy_emulator_named_as_an_endpoint_is_told_apart() {
    let target = Target::new(Backend::Legacy);
    let builder = target.builder().access_token(TOKEN).endpoint(format!("http://{}", target.host()));
    let client = builder.build().await.unwrap();
    assert_matches!(fails(client.status("job").await, &["no server times"]), Error::Config(_));
    fails(client.mutex("job").try_lock().await, &["no server times"]);
}
