//! `doctor` and `gc`.

use serde_json::{Value, json};

use crate::host::Host;
use crate::support::{Action, Target, on_emulators};

on_emulators!(
    doctor_passes,
    doctor_fails_behind_a_proxy_that_strips_preconditions,
    gc_removes_only_what_has_expired,
);

async fn doctor_passes(target: Target) {
    let host = Host::new(target).await;
    let shown = host.ok("dslock doctor").await;
    assert!(shown.contains("ok    conditional writes") && shown.contains("ok    queue"), "{shown}");
    let report = host.json("dslock doctor --json").await;
    assert!(report["passed"] == true && report["latency"]["commit_seconds"].as_f64() > Some(0.0), "{report}");
}

async fn doctor_fails_behind_a_proxy_that_strips_preconditions(target: Target) {
    fn strip(body: &mut Value) {
        for mutation in body.get_mut("mutations").and_then(Value::as_array_mut).into_iter().flatten() {
            let is_kept = |name: &String| name != "baseVersion" && name != "conflictResolutionStrategy";
            mutation.as_object_mut().unwrap().retain(|name, _| is_kept(name));
        }
    }
    let proxy = target.proxy();
    proxy.set_rule(|_| Action::rewrite_request(strip));
    let shown = Host::new(target).await.through(&proxy).exits(1, "dslock doctor").await.stdout;
    assert!(shown.contains("FAIL  conditional writes") && shown.contains("remedy:"), "{shown}");
}

async fn gc_removes_only_what_has_expired(target: Target) {
    let host = Host::new(target).await;
    host.ok("dslock acquire reader --shared --ttl 3").await;
    host.ok("dslock acquire live && dslock acquire expired --ttl 3 && dslock once done -- true").await;
    host.exits(137, "dslock once died -- sh -c 'kill -KILL $$'").await;
    host.target.insert("locks", "foreign", json!({})).await;
    host.until_free("expired").await;

    let tally = |kind, [scanned, expired, removed]: [u64; 3]| json!({"kind": kind, "scanned": scanned, "expired": expired, "removed": removed});
    // The reader's record counts as expired only once its share is gone.
    let dry = host.json("dslock gc --dry-run --json").await;
    assert_eq!([&dry[0], &dry[6]], [&tally("locks", [4, 1, 0]), &tally("dslock_tickets", [1, 1, 0])]);
    let real = host.json("dslock gc --json").await;
    assert_eq!([&real[0], &real[6]], [&tally("locks", [4, 2, 2]), &tally("dslock_tickets", [1, 1, 1])]);
    assert!(host.target.read("locks", "expired").await.is_none());
    assert!(host.is_held("live").await && host.is_held("foreign").await);
    host.ok("dslock once done -- false").await;
    host.exits(70, "dslock once died -- true").await;
}
