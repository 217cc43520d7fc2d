//! `doctor` and `gc`.

use std::time::Duration;

use datastore_lock::maintenance::{Report, Tally, Verdict};
use datastore_lock::{Client, Error, Timestamp};
use serde_json::{Value, json};

use crate::mock::{Mock, error};
use crate::support::{Action, Backend, Request, Signal, Target, eventually, on_all_stores, on_emulators};

fn with_verdict(report: &Report, verdict: Verdict) -> Vec<&str> {
    report.checks.iter().filter(|check| check.verdict == verdict).map(|check| check.name).collect()
}

async fn tallies(client: &Client, dry_run: bool) -> Vec<Tally> {
    client.gc().dry_run(dry_run).run(|_| {}).await.unwrap()
}

async fn records(client: &Client) -> u64 {
    tallies(client, true).await.iter().map(|tally| tally.scanned).sum()
}

fn counts(tally: &Tally) -> [u64; 3] {
    [tally.scanned, tally.expired, tally.removed]
}

async fn the_doctor_passes_and_leaves_nothing(target: Target) {
    let client = target.client().await;
    let report = client.doctor().await;
    assert!(report.passed() && report.latency.is_some() && report.checks.len() == 10, "{report:#?}");
    let notes: &[&str] = if target.backend == Backend::Legacy { &["server times"] } else { &[] };
    assert_eq!(with_verdict(&report, Verdict::Note), notes);
    assert_eq!(records(&client).await, 0);
}

/// The report from behind a proxy that does `action` to the requests that match.
async fn examine(target: &Target, matches: fn(&Request) -> bool, action: Action) -> Report {
    let proxy = target.proxy();
    proxy.set_rule(move |request| if matches(request) { action.clone() } else { Action::Pass });
    let report = target.through(&proxy).client().await.doctor().await;
    let has_remedy =
        |check: &datastore_lock::maintenance::Check| check.verdict == Verdict::Pass || check.remedy.is_some();
    assert!(report.checks.iter().all(has_remedy), "{report:#?}");
    report
}

fn strip(fields: &'static [&str]) -> Action {
    Action::rewrite_request(move |body| {
        for mutation in body["mutations"].as_array_mut().unwrap() {
            mutation.as_object_mut().unwrap().retain(|field, _| !fields.contains(&&**field));
        }
    })
}

async fn the_doctor_fails_behind_a_proxy_that_strips_preconditions(target: Target) {
    let report =
        examine(&target, Request::is_commit, strip(&["baseVersion", "conflictResolutionStrategy"])).await;
    assert_eq!(with_verdict(&report, Verdict::Fail), ["conditional writes", "atomic commits", "read checks"]);
    let report = examine(&target, Request::is_commit, strip(&["conflictResolutionStrategy"])).await;
    assert!(with_verdict(&report, Verdict::Fail).contains(&"atomic commits"), "{report:#?}");
    assert_eq!(records(&target.client().await).await, 0);
}

async fn the_doctor_fails_where_commits_are_not_atomic(target: Target) {
    let one_by_one = Action::rewrite_request(|body| {
        body["mode"] = json!("NON_TRANSACTIONAL");
        body.as_object_mut().unwrap().remove("singleUseTransaction");
    });
    let report = examine(&target, Request::is_commit, one_by_one).await;
    assert!(with_verdict(&report, Verdict::Fail).contains(&"atomic commits"), "{report:#?}");
}

async fn the_doctor_names_a_missing_permission_to_write(target: Target) {
    let report = examine(&target, Request::is_commit, Action::error(403, "PERMISSION_DENIED")).await;
    assert_eq!(with_verdict(&report, Verdict::Fail), ["permissions"]);
    assert!(matches!(report.checks[1].error, Some(Error::Credentials(_))));
}

async fn the_doctor_notes_entity_group_mode(target: Target) {
    let message = "operating on too many entity groups in a single transaction.";
    let refusal = json!({"error": {"status": "INVALID_ARGUMENT", "message": message}}).to_string();
    let is_large = |request: &Request| request.body["mutations"].as_array().is_some_and(|all| all.len() > 50);
    let report = examine(&target, is_large, Action::Answer(400, refusal)).await;
    assert!(
        report.passed() && with_verdict(&report, Verdict::Note).contains(&"transaction size"),
        "{report:#?}"
    );
}

async fn a_cancelled_doctor_still_cleans_up(target: Target) {
    let (proxy, signal) = (target.proxy(), Signal::new());
    let client = target.through(&proxy).client().await;
    let fault = proxy.once(|request| request.commits("update"), Action::HoldUntil(signal.clone()));
    tokio::select! {
        report = client.doctor() => panic!("ended early: {report:#?}"),
        () = fault.fired() => {}
    }
    assert_eq!(records(&client).await, 1);
    signal.send();
    client.shutdown().await;
    assert_eq!(records(&client).await, 0);
}

#[tokio::test]
async fn the_doctor_stops_at_bad_credentials() {
    let mock = Mock::start(|_| error(401, "UNAUTHENTICATED", "no")).await;
    let report = mock.builder().build().await.unwrap().doctor().await;
    assert_eq!((with_verdict(&report, Verdict::Fail), report.checks.len()), (vec!["credentials"], 1));
    assert!(!report.passed() && report.latency.is_none());
}

/// Leaves an expired lock behind, as a crashed holder does.
async fn abandon(client: &Client, name: &str) {
    let guard = client.mutex(name).fixed_lease(Duration::from_secs(3)).lock().await.unwrap();
    let _handle = guard.detach().await.unwrap();
    eventually("the lease to end", async || !client.status(name).await.unwrap().is_held()).await;
}

async fn gc_removes_expired_locks_and_keeps_live_ones(target: Target) {
    let client = target.client().await;
    let live = client.mutex("live").lock().await.unwrap();
    abandon(&client, "dead").await;
    assert_eq!(counts(&tallies(&client, true).await[0]), [2, 1, 0]);
    assert_eq!(counts(&tallies(&client, false).await[0]), [2, 1, 1]);
    assert_eq!(counts(&tallies(&client, false).await[0]), [1, 0, 0]);
    live.release().await.unwrap();
}

async fn gc_spares_a_lock_that_is_taken_over_under_it(target: Target) {
    let (client, proxy, signal) = (target.client().await, target.proxy(), Signal::new());
    abandon(&client, "job").await;
    let fault = proxy.once(Request::is_commit, Action::HoldUntil(signal.clone()));
    let collector = target.through(&proxy).client().await;
    let collecting = tokio::spawn(collector.gc().run(|_| {}));
    fault.fired().await;
    let successor = client.mutex("job").try_lock().await.unwrap().unwrap();
    signal.send();
    assert_eq!(counts(&collecting.await.unwrap().unwrap()[0]), [1, 1, 0]);
    successor.release().await.unwrap();
}

fn receipt(format: Value, expire_at: Value) -> Value {
    json!({"dslock_format": format, "expire_at": expire_at})
}

fn hours_from_now(hours: i64) -> Value {
    json!({"timestampValue": Timestamp::from_second(Timestamp::now().as_second() + hours * 3600).unwrap()})
}

async fn gc_never_removes_what_is_live_foreign_damaged_or_newer(target: Target) {
    let format = |number: &str| json!({"integerValue": number});
    let mut damaged = receipt(format("1"), hours_from_now(-1));
    damaged["state"] = json!({"stringValue": "{\"edited"});
    let spared = [
        ("live", receipt(format("1"), hours_from_now(1))),
        ("interrupted", json!({"dslock_format": format("1")})),
        ("foreign", json!({"expire_at": hours_from_now(-1)})),
        ("newer", receipt(format("2"), hours_from_now(-1))),
        ("no format", receipt(json!({"stringValue": "1"}), hours_from_now(-1))),
        ("no time", receipt(format("1"), json!({"stringValue": "2001-01-01T00:00:00Z"}))),
        ("damaged", damaged),
    ];
    let kinds = ["locks", "dslock_idempotency", "dslock_limits", "dslock_cache", "dslock_receipts"];
    for kind in kinds {
        for (name, properties) in &spared {
            target.overwrite(kind, name, properties.clone()).await;
        }
    }
    for kind in ["dslock_receipts", "Order"] {
        target.overwrite(kind, "expired", receipt(format("1"), hours_from_now(-1))).await;
    }
    let tallies = tallies(&target.client().await, false).await;
    assert_eq!(tallies.iter().map(|tally| &tally.kind).collect::<Vec<_>>(), kinds);
    assert_eq!(
        tallies.iter().map(counts).collect::<Vec<_>>(),
        [[7, 0, 0], [7, 0, 0], [7, 0, 0], [7, 0, 0], [8, 1, 1]]
    );
    assert!(target.read("dslock_receipts", "expired").await.is_none());
    assert!(target.read("Order", "expired").await.is_some());
}

async fn gc_works_through_many_pages_in_batches(target: Target) {
    let properties = receipt(json!({"integerValue": "1"}), hours_from_now(-1));
    for batch in 0..5 {
        let entity = |number| json!({"key": target.key("dslock_receipts", &format!("{batch}-{number}")), "properties": properties});
        let mutations: Vec<_> = (0..450).map(|number| json!({"upsert": entity(number)})).collect();
        assert_eq!(
            target.call("commit", &json!({"mode": "NON_TRANSACTIONAL", "mutations": mutations})).await.0,
            200
        );
    }
    let proxy = target.proxy();
    let client =
        target.through(&proxy).builder().request_timeout(Duration::from_secs(60)).build().await.unwrap();
    let mut removed = Vec::new();
    client.gc().run(|tally| removed.extend((tally.scanned > 0).then_some(tally.removed))).await.unwrap();
    assert_eq!(removed, [500, 1000, 1500, 2000, 2250]);
    assert!(proxy.counts().commits < 225, "{:?}", proxy.counts());
    assert_eq!(records(&client).await, 0);
}

on_all_stores!(the_doctor_passes_and_leaves_nothing, gc_removes_expired_locks_and_keeps_live_ones);
on_emulators!(
    the_doctor_fails_behind_a_proxy_that_strips_preconditions,
    the_doctor_fails_where_commits_are_not_atomic,
    the_doctor_names_a_missing_permission_to_write,
    the_doctor_notes_entity_group_mode,
    a_cancelled_doctor_still_cleans_up,
    gc_spares_a_lock_that_is_taken_over_under_it,
    gc_never_removes_what_is_live_foreign_damaged_or_newer,
    gc_works_through_many_pages_in_batches,
);
