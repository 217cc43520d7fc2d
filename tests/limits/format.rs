//! The stored format. The files in `records/` were captured from the Firestore emulator.

use std::assert_matches;
use std::time::Duration;

use datastore_lock::rate_limit::Quota;
use datastore_lock::{Error, Timestamp};
use serde_json::{Value, json};

use crate::support::{Target, on_emulators};
use crate::{ALGORITHMS, DAY, HOUR, MINUTE, admitted};

const KIND: &str = "dslock_limits";
/// Long enough that the captured usage still counts.
const DECADE: Duration = DAY.saturating_mul(3660);

on_emulators!(
    captured_records_are_still_read,
    a_record_is_unindexed_and_expires_after_its_usage,
    a_damaged_or_newer_record_is_an_error_and_is_left_alone,
);

fn captured(name: &str) -> Value {
    let path = format!("{}/tests/limits/records/{name}.json", env!("CARGO_MANIFEST_DIR"));
    let text = std::fs::read_to_string(path).unwrap();
    // The records are moved to yesterday, so that the test means the same in any year.
    let yesterday = (Timestamp::now() - DAY).to_string();
    serde_json::from_str(&text.replace("2027-01-02", &yesterday[..10])).unwrap()
}

async fn captured_records_are_still_read(target: Target) {
    target.overwrite(KIND, "limit:3:api:ann", captured("limit")).await;
    target.overwrite(KIND, "limit:5:login:ann", captured("blocked")).await;
    target.overwrite(KIND, "counter:5:views:home", captured("counter")).await;
    let client = target.client().await;
    for algorithm in ALGORITHMS {
        let look = client.rate_limiter("api", algorithm(10, DECADE)).cost(0);
        assert_eq!(look.check("ann").await.unwrap().remaining(), 4);
    }
    let refusal = client.rate_limiter("login", Quota::fixed_window(2, MINUTE)).check("ann").await.unwrap();
    assert!(refusal.is_blocked() && refusal.retry_after() > DECADE - DAY * 2);
    assert_eq!(client.counter("views", DECADE).add("home", 1).await.unwrap().value, 43);
}

async fn a_record_is_unindexed_and_expires_after_its_usage(target: Target) {
    let quotas = [
        (Quota::sliding_window(1, HOUR), HOUR),
        (Quota::token_bucket(1, HOUR).burst(3), HOUR * 3),
        (Quota::fixed_window(1, HOUR).block_for(DAY), DAY),
    ];
    for (number, (quota, life)) in quotas.into_iter().enumerate() {
        let start = Timestamp::now();
        admitted(&target.client().await.rate_limiter("api", quota), &number.to_string(), 2).await;
        let record = target.read(KIND, &format!("limit:3:api:{number}")).await.unwrap();
        assert!(record.as_object().unwrap().values().all(|property| property["excludeFromIndexes"] == true));
        let expiry: Timestamp = record["expire_at"]["timestampValue"].as_str().unwrap().parse().unwrap();
        assert!((start + life..start + life + MINUTE * 10).contains(&expiry), "{record}");
    }
}

async fn a_damaged_or_newer_record_is_an_error_and_is_left_alone(target: Target) {
    let limiter = target.client().await.rate_limiter("api", Quota::fixed_window(10, DAY));
    let edits = [
        ("state", json!({"stringValue": "{\"spent\":-1}"})),
        ("state", json!({"integerValue": "1"})),
        ("dslock_format", json!({"integerValue": "2"})),
    ];
    for (property, value) in edits {
        let mut record = captured("limit");
        record[property] = value;
        target.overwrite(KIND, "limit:3:api:ann", record).await;
        let before = target.lookup(KIND, "limit:3:api:ann").await;
        assert_matches!(limiter.check("ann").await, Err(Error::BadRecord { .. }));
        assert_eq!(target.lookup(KIND, "limit:3:api:ann").await, before);
    }
}
