//! `limit`.

use serde_json::{Value, json};

use crate::host::Host;
use crate::support::{Target, on_emulators};

on_emulators!(
    thirty_racing_processes_get_exactly_ten_of_ten,
    a_decision_says_what_is_left_and_when_to_retry,
    a_breach_starts_the_block,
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
