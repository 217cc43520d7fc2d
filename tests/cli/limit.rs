//! `limit`.

use std::time::Duration;

use datastore_lock::rate_limit::Quota;
use serde_json::{Value, json};

use crate::host::Host;
use crate::support::{Target, on_emulators};

on_emulators!(
    thirty_racing_processes_get_exactly_ten_of_ten,
    a_decision_says_what_is_left_and_when_to_retry,
    a_breach_starts_the_block,
    each_period_has_its_own_usage_which_a_service_can_share,
    reset_lifts_a_block,
    a_wait_gets_the_next_permit_and_starts_no_block,
    a_look_at_an_exhausted_key_is_no_admission,
);

async fn thirty_racing_processes_get_exactly_ten_of_ten(target: Target) {
    let codes = Host::new(target).await.race(30, "dslock limit key --rate 10/1h").await;
    assert_eq!(codes, [[0; 10], [75; 10], [75; 10]].concat());
}

async fn a_decision_says_what_is_left_and_when_to_retry(target: Target) {
    let host = Host::new(target).await;
    let admitted = host.json("dslock limit key --rate 5/hour --cost 3 --json").await;
    assert_eq!(json!([admitted["admitted"], admitted["remaining"]]), json!([true, 2]));
    host.exits(9, "dslock limit key --rate 5/hour --cost 3 -E 9").await.says("5 in 1h; retry in ");
    host.ok("dslock limit other --rate 5/hour --cost 3").await;
}

async fn a_breach_starts_the_block(target: Target) {
    let host = Host::new(target).await;
    let ask = "dslock limit key --rate 1/10m --block 1d --json";
    host.ok(ask).await;
    let refused: Value = serde_json::from_str(&host.exits(75, ask).await.says("blocked").stdout).unwrap();
    assert!(
        refused["blocked"] == true && refused["retry_after_seconds"].as_f64() > Some(80_000.0),
        "{refused}"
    );
}

async fn each_period_has_its_own_usage_which_a_service_can_share(target: Target) {
    let host = Host::new(target).await;
    let both = "dslock limit key --rate 10/100ms && dslock limit key --rate 2/1d && sleep 0.2";
    host.ok(both).await;
    host.ok(both).await;
    host.exits(75, both).await.says("2 in 1d;");
    host.exits(75, "dslock limit key --rate 2/24h").await;
    let daily = Quota::sliding_window(2, Duration::from_secs(86_400));
    let service = host.target.client().await.rate_limiter("dslock/86400s", daily);
    assert!(!service.check("key").await.unwrap().is_admitted());
}

async fn reset_lifts_a_block(target: Target) {
    let host = Host::new(target).await;
    let ask = "dslock limit key --rate 1/10m --block 1d";
    host.ok(ask).await;
    host.exits(75, ask).await.says("retry in 1d");
    assert_eq!(host.json(&format!("{ask} --reset --json")).await, json!({"key": "key", "reset": true}));
    host.ok(ask).await;
}

async fn a_wait_gets_the_next_permit_and_starts_no_block(target: Target) {
    let host = Host::new(target).await;
    let ask = "dslock limit key --rate 1/1h --block 1d --json -w";
    assert_eq!(host.json(&format!("{ask} 0")).await["admitted"], true);
    let refused: Value = serde_json::from_str(&host.exits(75, &format!("{ask} 0.2")).await.stdout).unwrap();
    assert_eq!(json!([refused["admitted"], refused["blocked"]]), json!([false, false]));
    let waiter = host.start(&format!("{ask} 10m"));
    waiter.until_it_says("has reached its limit of 1 in 1h").await;
    host.ok("dslock limit key --rate 1/1h --reset").await;
    assert!(waiter.exits(0).await.stdout.contains(r#""admitted":true"#));
    host.exits(75, "dslock limit key --rate 1/1h").await;
}

async fn a_look_at_an_exhausted_key_is_no_admission(target: Target) {
    let host = Host::new(target).await;
    let look = "dslock limit key --rate 1/1h --block 1d --cost 0 --json";
    assert_eq!(host.json(look).await["remaining"], 1);
    host.ok("dslock limit key --rate 1/1h").await;
    for _ in 0..2 {
        let seen: Value = serde_json::from_str(&host.exits(75, look).await.stdout).unwrap();
        assert_eq!(json!([seen["admitted"], seen["blocked"]]), json!([false, false]));
        assert!(seen["retry_after_seconds"].as_f64() > Some(3000.0), "{seen}");
    }
}
