//! Putting, getting and invalidating, one key at a time and in batches.

use std::assert_matches;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::Debug;
use std::time::Duration;

use datastore_lock::{Client, Error};
use futures_util::future::join_all;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::sleep;

use crate::support::{Action, Request, Signal, Target, eventually, on_emulators};
use crate::{HOUR, MEGABYTE, Site, everywhere, proxied};

everywhere!(
    what_one_client_puts_or_invalidates_another_sees,
    a_value_expires_and_a_later_put_replaces_its_expiry,
    a_value_of_another_type_is_an_error_until_it_is_replaced,
    values_of_900_kb_and_at_the_limit_fit,
    a_batch_keeps_its_order_and_its_last_duplicate,
    a_batch_may_be_larger_than_one_request,
    racing_puts_all_succeed,
);
on_emulators!(
    a_write_that_a_later_one_of_its_client_overtook_is_not_sent,
    a_get_is_one_request_and_a_write_two,
    ten_thousand_keys_share_requests_within_the_limits
);

async fn what_one_client_puts_or_invalidates_another_sees(site: Site) {
    let (ours, theirs) = (site.cache::<u32>().await, site.cache::<u32>().await);
    assert_eq!(theirs.get("a").await.unwrap(), None);
    ours.invalidate("a").await.unwrap();
    for value in [1, 2] {
        ours.put("a", &value, None).await.unwrap();
        assert_eq!(theirs.get("a").await.unwrap(), Some(value));
    }
    ours.invalidate("a").await.unwrap();
    assert_eq!(theirs.get("a").await.unwrap(), None);
}

async fn a_value_expires_and_a_later_put_replaces_its_expiry(site: Site) {
    let cache = site.cache::<u32>().await;
    let moment = Duration::from_millis(300);
    cache.put("kept", &1, moment).await.unwrap();
    cache.put("kept", &2, None).await.unwrap();
    cache.put("long", &3, Duration::MAX).await.unwrap();
    cache.put("brief", &4, moment).await.unwrap();
    eventually("the expiry", async || cache.get("brief").await.unwrap().is_none()).await;
    assert_eq!(cache.get_many(&["kept", "long"]).await.unwrap(), [Some(2), Some(3)]);
    assert_eq!(crate::load(&cache, "brief", 5).await.unwrap(), 5);
}

async fn a_value_of_another_type_is_an_error_until_it_is_replaced(site: Site) {
    site.cache().await.put("a", &"text".to_owned(), None).await.unwrap();
    let numbers = site.cache::<u32>().await;
    for error in [numbers.get("a").await.unwrap_err(), crate::load(&numbers, "a", 1).await.unwrap_err()] {
        assert!(matches!(error, Error::BadRecord { .. }) && error.to_string().contains("as u32"), "{error}");
    }
    numbers.put("a", &1, None).await.unwrap();
    assert_eq!(numbers.get("a").await.unwrap(), Some(1));
}

async fn values_of_900_kb_and_at_the_limit_fit(site: Site) {
    let cache = site.cache::<Vec<u8>>().await;
    for size in [900_000, 999_995] {
        let bytes: Vec<u8> = (0..size).map(|index| (index % 251) as u8).collect();
        cache.put("a", &bytes, None).await.unwrap();
        assert!(cache.get("a").await.unwrap() == Some(bytes));
    }
    let error = cache.put("a", &vec![0; 999_996], None).await.unwrap_err();
    assert_matches!(&error, Error::Invalid(text) if text.contains("1000001 bytes when encoded; the limit is 1000000"));
}

async fn a_batch_keeps_its_order_and_its_last_duplicate(site: Site) {
    let cache = site.cache::<u32>().await;
    cache.put_many(&[("z", 1), ("a", 2), ("m", 3), ("z", 4)], HOUR).await.unwrap();
    cache.invalidate_many(&["m", "never", "m"]).await.unwrap();
    assert_eq!(
        cache.get_many(&["z", "m", "a", "z", "q"]).await.unwrap(),
        [Some(4), None, Some(2), Some(4), None]
    );
    assert_eq!(cache.get_many(&[""; 0]).await.unwrap(), []);
    cache.put_many(&[("", 0); 0], None).await.unwrap();
}

async fn a_batch_may_be_larger_than_one_request(site: Site) {
    let cache = site.cache::<String>().await;
    let entries: Vec<_> =
        (0..12).map(|number| (number.to_string(), format!("{number:x}").repeat(900_000))).collect();
    cache.put_many(&entries, None).await.unwrap();
    let (keys, values): (Vec<_>, Vec<_>) = entries.into_iter().map(|(key, value)| (key, Some(value))).unzip();
    assert!(cache.get_many(&keys).await.unwrap() == values);
}

async fn racing_puts_all_succeed(site: Site) {
    let caches = join_all((0..3).map(|_| site.cache::<usize>())).await;
    join_all((0..12).map(async |number| caches[number % 3].put("a", &number, None).await.unwrap())).await;
    assert!(caches[0].get("a").await.unwrap().is_some());
    join_all((0..12).map(async |number| caches[number % 3].invalidate("a").await.unwrap())).await;
    assert_eq!(caches[0].get("a").await.unwrap(), None);
}

async fn a_write_that_a_later_one_of_its_client_overtook_is_not_sent(target: Target) {
    let (proxy, cache) = proxied(&target).await;
    let (cache, go_on) = (cache.in_process(MEGABYTE, HOUR), Signal::new());
    let held = proxy.once(Request::is_lookup, Action::HoldUntil(go_on.clone()));
    let later = async {
        held.fired().await;
        cache.invalidate("a").await.unwrap();
        go_on.send();
    };
    tokio::join!(cache.put("a", &1, None), later).0.unwrap();
    assert_eq!((cache.get("a").await.unwrap(), proxy.counts().commits), (None, 1));
}

async fn a_get_is_one_request_and_a_write_two(target: Target) {
    let (proxy, cache) = proxied(&target).await;
    let spent = || {
        let counts = proxy.take_counts();
        (counts.lookups, counts.commits)
    };
    for _ in 0..2 {
        cache.put("a", &1, None).await.unwrap();
        assert_eq!(spent(), (1, 1));
    }
    cache.get("a").await.unwrap();
    assert_eq!(spent(), (1, 0));
    cache.invalidate("a").await.unwrap();
    assert_eq!(spent(), (1, 1));
    for expected in [(1, 2), (1, 0)] {
        crate::load(&cache, "a", 1).await.unwrap();
        assert_eq!(spent(), expected);
    }
}

async fn ten_thousand_keys_share_requests_within_the_limits(target: Target) {
    let (proxy, cache) = proxied(&target).await;
    proxy.set_rule(|request| {
        let count = |field: &str| request.body[field].as_array().map_or(0, Vec::len);
        match count("keys") <= 1000 && count("mutations") <= 500 {
            true => Action::Pass,
            false => Action::error(403, "PERMISSION_DENIED"),
        }
    });
    let entries: Vec<_> = (0..10_000).map(|number| (number.to_string(), number)).collect();
    let (keys, values): (Vec<_>, Vec<_>) = entries.iter().map(|(key, value)| (key, Some(*value))).unzip();
    cache.put_many(&entries, None).await.unwrap();
    let counts = proxy.take_counts();
    assert!(counts.requests() <= 150 && counts.writes == 10_000, "{counts:?}");
    assert!(cache.get_many(&keys).await.unwrap() == values);
    assert_eq!(proxy.take_counts().requests(), 10);
    cache.invalidate_many(&keys).await.unwrap();
    assert!(proxy.take_counts().requests() <= 150);
    assert!(cache.get_many(&keys).await.unwrap().iter().all(Option::is_none));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Redis: make emulator-test"]
async fn ten_thousand_keys_fit_in_one_batch_on_redis() {
    let cache = Site::on_shared_redis().cache::<u32>().await;
    let entries: Vec<_> = (0..10_000).map(|number| (number.to_string(), number)).collect();
    let (keys, values): (Vec<_>, Vec<_>) = entries.iter().map(|(key, value)| (key, Some(*value))).unzip();
    cache.put_many(&entries, HOUR).await.unwrap();
    assert!(cache.get_many(&keys).await.unwrap() == values);
    cache.invalidate_many(&keys).await.unwrap();
    assert!(cache.get_many(&keys).await.unwrap().iter().all(Option::is_none));
}

#[tokio::test(start_paused = true)]
async fn a_value_lasts_exactly_its_ttl() {
    let cache = Client::in_memory().cache("c");
    cache.put("a", &1, HOUR).await.unwrap();
    sleep(HOUR - Duration::from_millis(1)).await;
    assert_eq!(cache.get("a").await.unwrap(), Some(1));
    sleep(Duration::from_millis(1)).await;
    assert_eq!(cache.get("a").await.unwrap(), None);
}

#[tokio::test]
async fn bad_input_is_named_and_no_part_of_its_batch_is_written() {
    let client = Client::in_memory();
    let cache = client.cache::<String>("c");
    let (text, long) = (String::new, "k".repeat(1499));
    let cases = [
        (cache.put_many(&[("a", text()), ("", text())], None).await, "cache key in \"c/\" is empty"),
        (cache.put_many(&[("a", text()), (&long, text())], None).await, "1499 bytes long; the limit is 1498"),
        (cache.put_many(&[("a", text()), ("b", "x".repeat(2_000_000))], None).await, "value for \"b\""),
        (cache.put("a", &text(), Duration::ZERO).await, "ttl of zero"),
        (client.cache("").put("a", &text(), None).await, "cache name is empty"),
        (crate::load(&client.cache("c").lease(Duration::ZERO), "a", 1).await.map(drop), "lease of 0ns"),
    ];
    for (result, cause) in cases {
        assert_matches!(&result, Err(Error::Invalid(message)) if message.contains(cause));
    }
    assert_eq!(cache.get("a").await.unwrap(), None);
}

async fn stored<T: Serialize + DeserializeOwned>(value: &T) -> Result<T, Error> {
    let cache = Client::in_memory().cache("c");
    cache.put("a", value, None).await?;
    Ok(cache.get("a").await.unwrap().unwrap())
}

async fn survives<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: T) {
    assert_eq!(stored(&value).await.unwrap(), value);
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Untagged {
    Small(u8),
    Large(u64),
    Body { bytes: Vec<u8>, address: std::net::IpAddr },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Shape {
    Point,
    Circle(f32),
    Line(i8, char),
    Label { text: Option<String> },
}

#[tokio::test]
async fn awkward_values_read_back_as_they_were_written() {
    let floats = vec![f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0, 0.1 + 0.2, f64::MIN_POSITIVE];
    let bits = |floats: &[f64]| floats.iter().map(|float| float.to_bits()).collect::<Vec<_>>();
    assert_eq!(bits(&stored(&floats).await.unwrap()), bits(&floats));
    survives((u64::MAX, i64::MIN, u128::MAX, i128::MIN, (), None::<u8>, Vec::<u8>::new(), [255_u8; 32]))
        .await;
    survives(BTreeMap::from([((1, 2), "\0\u{10ffff}".to_owned())])).await;
    survives((0..100).map(|key| (key, (0..key).collect::<HashSet<u8>>())).collect::<HashMap<_, _>>()).await;
    survives(json!({"numbers": [1, 2, 255], "mixed": [1, "a", null, 1.0]})).await;
    survives(vec![Shape::Point, Shape::Circle(0.1), Shape::Line(-1, 'é'), Shape::Label { text: None }]).await;
    survives(Untagged::Body { bytes: vec![1, 255], address: [127, 0, 0, 1].into() }).await;
    survives(datastore_lock::Timestamp::MAX).await;
}

#[tokio::test]
async fn a_value_that_would_read_back_changed_is_refused() {
    let deep = (0..200).fold(json!(1), |inner, _| json!([inner]));
    let results = [
        stored(&Some(None::<u8>)).await.map(drop),
        stored(&vec![Some(json!(null)), None]).await.map(drop),
        stored(&Untagged::Large(3)).await.map(drop),
        stored(&deep).await.map(drop),
    ];
    for result in results {
        assert_matches!(result, Err(Error::Invalid(_)));
    }
}
