//! Input that can never work.

use std::time::Duration;

use datastore_lock::rate_limit::Quota;
use datastore_lock::{Client, Error};

use crate::{DAY, MINUTE, admitted};

#[tokio::test]
async fn bad_input_is_invalid_and_names_its_cause() {
    let (client, good) = (Client::in_memory(), Quota::fixed_window(5, MINUTE));
    let long = "n".repeat(1001);
    let cases = [
        ("", "k", good, 1, "name is empty"),
        (&long, "k", good, 1, "1001 bytes long; the limit is 1000"),
        ("api", "", good, 1, "key for the limit \"api\" is empty"),
        ("api", "k", good, 6, "a cost of 6 can never fit: the limit \"api\" holds at most 5"),
        ("api", "k", Quota::token_bucket(9, MINUTE).burst(2), 3, "holds at most 2"),
        ("api", "k", Quota::fixed_window(0, MINUTE), 1, "a quota of 0 permits"),
        ("api", "k", Quota::fixed_window(u64::MAX, MINUTE), 1, "from 1 to 10^15"),
        ("api", "k", Quota::sliding_window(1, Duration::ZERO), 1, "a period of 0ns"),
        ("api", "k", Quota::token_bucket(1, Duration::MAX), 1, "from 1ms to 10 years"),
        ("api", "k", good.block_for(Duration::MAX), 1, "a block of"),
        ("api", "k", good.burst(9), 1, "needs a token bucket"),
        ("api", "k", Quota::token_bucket(1, DAY).burst(0), 1, "a burst of 0"),
        ("api", "k", Quota::token_bucket(1, DAY).burst(1_000_000), 1, "refill time"),
    ];
    for (name, key, quota, cost, cause) in cases {
        let limiter = client.rate_limiter(name, quota).cost(cost);
        for error in [limiter.check(key).await.unwrap_err(), limiter.wait(key).await.unwrap_err()] {
            assert!(matches!(&error, Error::Invalid(message) if message.contains(cause)), "{error:?}");
        }
    }
    assert_eq!(admitted(&client.rate_limiter("api", good), "k", 9).await, 5);
}

#[tokio::test]
async fn a_full_counter_says_so_and_keeps_its_count() {
    let counter = Client::in_memory().counter("bytes", DAY);
    let most = counter.add("k", 10_u64.pow(15)).await.unwrap().value;
    assert!(matches!(counter.add("k", 1).await, Err(Error::Invalid(_))));
    assert_eq!(counter.get("k").await.unwrap().value, most);
}

#[tokio::test]
async fn a_long_key_is_stored_under_its_sha_256() {
    let client = Client::in_memory();
    let limiter = client.rate_limiter("api", Quota::fixed_window(1, MINUTE));
    assert!(limiter.check("k".repeat(401)).await.unwrap().is_admitted());
    let name = "limit:3:api#48bff54bdc125b6fa8e5dbcee0e5e24aff872dabbabb50878d6e1e744bc2cded";
    assert!(client.get(&datastore_lock::Key::new("dslock_limits", name)).await.unwrap().is_some());
}
