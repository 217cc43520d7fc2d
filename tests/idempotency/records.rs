//! The stored form: what this release writes, what it must still read, and what it must not touch.

use std::assert_matches;

use datastore_lock::idempotency::{IfInterrupted, Resolution, State};
use datastore_lock::{Error, Timestamp};
use futures_util::StreamExt;
use serde_json::{Value, json};

use crate::support::{Target, on_emulators};
use crate::{KIND, begin, give, replay, scope, state};

on_emulators!(
    captured_records_are_still_read,
    only_settled_records_can_expire_and_nothing_is_indexed,
    a_bad_record_is_an_error_and_is_left_alone,
    a_listing_keeps_to_its_scope_and_prefix_and_goes_on_past_a_bad_record,
);

/// The properties of an entity that format 1 wrote in this state.
pub fn captured(state: &str) -> Value {
    let mut properties = serde_json::from_str::<Value>(include_str!("records.json")).unwrap()[state].take();
    // On the legacy emulator this stands in for the update time.
    properties["written_at"]["timestampValue"] = json!(format!("{:.6}", Timestamp::now()));
    properties
}

async fn captured_records_are_still_read(target: Target) {
    let pay = scope(&target).await;
    let states = [
        ("free", None),
        ("running", Some(State::Running)),
        ("interrupted", Some(State::Interrupted)),
        ("completed", Some(State::Completed)),
        ("completed_without_result", Some(State::Completed)),
    ];
    for (name, expected) in states {
        target.overwrite(KIND, &format!("pay/{name}"), captured(name)).await;
        assert_eq!(state(&pay, name).await, expected, "{name}");
    }
    assert_eq!(replay(pay.key("completed").payload(&json!({"b": 1, "a": 2}))).await.unwrap(), 7);
    assert_matches!(replay(pay.key("completed_without_result")).await, Err(Error::ResultNotStored { .. }));
    assert_eq!(begin(pay.key("interrupted")).await.number(), 2);
}

#[tokio::test]
async fn the_downstream_key_never_changes() {
    let running = begin(datastore_lock::Client::in_memory().idempotency("pay").key("a")).await;
    assert_eq!(running.downstream_key(), "36d685a93a6e541ac06809026c608594");
}

async fn only_settled_records_can_expire_and_nothing_is_indexed(target: Target) {
    let pay = scope(&target).await;
    let _running = begin(pay.key("running")).await;
    begin(pay.key("free")).await.fail().await.unwrap();
    for key in ["interrupted", "completed_without_result"] {
        begin(pay.key(key)).await.interrupt().await.unwrap();
    }
    pay.clone()
        .keep_forever()
        .resolve("completed_without_result", Resolution::done_without_result())
        .await
        .unwrap();
    give(pay.key("completed").payload(&json!({"a": 2, "b": 1})), 7).await.unwrap();

    let days = [
        ("running", None),
        ("interrupted", None),
        ("completed_without_result", None),
        ("free", Some(0)),
        ("completed", Some(30)),
    ];
    for (name, expected) in days {
        let properties = target.read(KIND, &format!("pay/{name}")).await.unwrap();
        let expiry =
            properties["expire_at"]["timestampValue"].as_str().map(|time| time.parse::<Timestamp>().unwrap());
        assert_eq!(
            expiry.map(|time| time.duration_since(Timestamp::now()).as_hours() / 24),
            expected,
            "{name}"
        );
        assert!(
            properties.as_object().unwrap().values().all(|property| property["excludeFromIndexes"] == true)
        );
    }
}

async fn a_bad_record_is_an_error_and_is_left_alone(target: Target) {
    let pay = scope(&target).await;
    let edits = [
        ("dslock_format", json!({"integerValue": "2"}), "upgrade"),
        ("dslock_format", Value::Null, "did not write"),
        ("state", json!({"stringValue": "{\"status\":\"comp"}), "damaged"),
        ("state", json!({"stringValue": "{\"status\":\"paused\"}"}), "damaged"),
        ("result", Value::Null, "`result` is missing"),
    ];
    for (number, (property, value, cause)) in edits.into_iter().enumerate() {
        let (key, name, mut properties) =
            (number.to_string(), format!("pay/{number}"), captured("completed"));
        properties[property] = value;
        properties.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        target.overwrite(KIND, &name, properties).await;
        let before = target.lookup(KIND, &name).await;
        let error = pay.key::<u32>(&key).begin(IfInterrupted::RunAgain).await.unwrap_err();
        assert!(matches!(error, Error::BadRecord { .. }) && error.to_string().contains(cause), "{error}");
        assert_matches!(pay.resolve(&key, Resolution::not_done()).await, Err(Error::BadRecord { .. }));
        assert_eq!(target.lookup(KIND, &name).await, before);
    }
    begin(pay.key("z")).await.interrupt().await.unwrap();
    let found = pay.interrupted().await.unwrap();
    assert_eq!((found.operations.len(), found.unreadable.len()), (1, 5));
}

async fn a_listing_keeps_to_its_scope_and_prefix_and_goes_on_past_a_bad_record(target: Target) {
    let mut damaged = captured("completed");
    damaged["state"] = json!({"stringValue": "{"});
    target.overwrite(KIND, "pay/a0", damaged).await;
    for (name, state) in [
        ("pay/a1", "completed"),
        ("pay/a2", "free"),
        ("pay/a3", "interrupted"),
        ("pay/b", "completed"),
        ("payroll/a", "completed"),
    ] {
        target.overwrite(KIND, name, captured(state)).await;
    }
    let pay = scope(&target).await;
    let listed: Vec<_> = pay.list("a").collect().await;
    assert_matches!(listed[0], Err(Error::BadRecord { .. }));
    let rest: Vec<_> = listed[1..].iter().flatten().map(|it| (&*it.key, it.state)).collect();
    assert_eq!(rest, [("a1", State::Completed), ("a3", State::Interrupted)]);
    assert_eq!(pay.list("").count().await, 4);
    assert_matches!(pay.list(&"x".repeat(1500)).next().await, Some(Err(Error::Invalid(_))));
}
