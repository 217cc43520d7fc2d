//! The stored form: what this release writes, what it must still read, and what it must not touch.

use std::assert_matches;
use std::time::Duration;

use datastore_lock::{Error, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::support::{Target, on_emulators};
use crate::{HOUR, KIND, Load, load};

on_emulators!(
    captured_records_are_still_read,
    a_record_outlasts_its_meaning_by_ten_minutes_and_nothing_is_indexed,
    a_damaged_record_is_an_error_that_a_write_mends,
    a_newer_or_foreign_record_is_left_alone_and_stops_no_other_key,
);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Page {
    title: String,
    body: Vec<u8>,
}

fn page() -> Page {
    Page { title: "Tea".to_owned(), body: vec![0, 255] }
}

/// The properties of an entity that format 1 wrote in this state.
fn captured(state: &str) -> Value {
    let mut properties = serde_json::from_str::<Value>(include_str!("records.json")).unwrap()[state].take();
    // On the legacy emulator this stands in for the update time.
    properties["written_at"]["timestampValue"] = json!(format!("{:.6}", Timestamp::now()));
    properties
}

async fn captured_records_are_still_read(target: Target) {
    let names = ["empty", "loading", "filled", "filled_for_ever"];
    for name in names {
        target.overwrite(KIND, &format!("c/{name}"), captured(name)).await;
    }
    let client = target.client().await;
    assert_eq!(client.cache("c").get_many(&names).await.unwrap(), [None, None, Some(page()), Some(page())]);
    let numbers = client.cache("c");
    assert_eq!(load(&numbers, "empty", 1).await.unwrap(), 1);
    assert!(tokio::time::timeout(Duration::from_secs(1), load(&numbers, "loading", 1)).await.is_err());
}

async fn a_record_outlasts_its_meaning_by_ten_minutes_and_nothing_is_indexed(target: Target) {
    let client = target.client().await;
    let pages = client.cache("c");
    pages.invalidate("empty").await.unwrap();
    pages.put("filled", &page(), HOUR).await.unwrap();
    pages.put("filled_for_ever", &page(), None).await.unwrap();
    let loading = Load::begin(&client.cache("c").lease(2 * HOUR), "loading").await;
    for (name, minutes) in
        [("empty", Some(10)), ("filled", Some(70)), ("filled_for_ever", None), ("loading", Some(130))]
    {
        let properties = target.read(KIND, &format!("c/{name}")).await.unwrap();
        let time = |name: &str| {
            properties[name]["timestampValue"].as_str().map(|time| time.parse::<Timestamp>().unwrap())
        };
        let life = time("expire_at").map(|end| end.duration_since(time("written_at").unwrap()));
        assert_eq!(life.map(|life| (life.as_secs() + 30) / 60), minutes, "{name}");
        assert!(
            properties.as_object().unwrap().values().all(|property| property["excludeFromIndexes"] == true)
        );
    }
    loading.finish(Ok(1)).await.unwrap();
}

async fn a_damaged_record_is_an_error_that_a_write_mends(target: Target) {
    let cache = target.client().await.cache::<u32>("c");
    let edits = [
        ("state", json!({"stringValue": "{\"status\":\"fil"})),
        ("value", json!({"stringValue": "typed in the console"})),
        // An array that claims four billion elements.
        ("value", json!({"blobValue": "3f////8="})),
    ];
    for (property, value) in edits {
        let mut properties = captured("filled");
        properties[property] = value;
        target.overwrite(KIND, "c/a", properties).await;
        assert_matches!(cache.get("a").await, Err(Error::BadRecord { .. }));
        assert_matches!(load(&cache, "a", 1).await, Err(Error::BadRecord { .. }));
        cache.invalidate("a").await.unwrap();
        assert_eq!(load(&cache, "a", 1).await.unwrap(), 1);
    }
}

async fn a_newer_or_foreign_record_is_left_alone_and_stops_no_other_key(target: Target) {
    let cache = target.client().await.cache::<u32>("c");
    let mut newer = captured("filled");
    newer["dslock_format"] = json!({"integerValue": "2"});
    for (properties, cause) in
        [(newer, "upgrade"), (json!({"text": {"stringValue": "theirs"}}), "did not write")]
    {
        target.overwrite(KIND, "c/a", properties).await;
        let before = target.lookup(KIND, "c/a").await;
        cache.put("b", &1, None).await.unwrap();
        let results = [
            cache.get("a").await.map(drop),
            load(&cache, "a", 1).await.map(drop),
            cache.put("a", &1, None).await,
            cache.invalidate_many(&["a", "b"]).await,
        ];
        for error in results.map(Result::unwrap_err) {
            assert!(matches!(error, Error::BadRecord { .. }) && error.to_string().contains(cause), "{error}");
        }
        assert_eq!(target.lookup(KIND, "c/a").await, before);
        assert_eq!(cache.get("b").await.unwrap(), None);
    }
}
