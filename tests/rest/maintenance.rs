//! `doctor` and `gc`.

use std::assert_matches;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use datastore_lock::idempotency::IfInterrupted;
use datastore_lock::maintenance::{Report, Tally, Verdict};
use datastore_lock::testing::{
    self, Clock, Committed, Failure, MemoryStore, Page, Range, Reading, Store, StoreError, Write,
};
use datastore_lock::{Client, Error, Key, Timestamp};
use futures_util::future::BoxFuture;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::mock::{Mock, error};
use crate::support::{
    Action, Backend, Method, Proxy, Request, Signal, Target, eventually, on_all_stores, on_emulators,
};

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
    assert!(report.passed() && report.latency.is_some() && report.checks.len() == 11, "{report:#?}");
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

fn lists_children(request: &Request) -> bool {
    request.body["query"].get("projection").is_some()
}

async fn the_doctor_fails_where_a_query_of_children_lags_or_is_out_of_order(target: Target) {
    let flaws: [fn(&mut Vec<Value>); 2] = [|found| drop(found.pop()), |found| found.reverse()];
    for flaw in flaws {
        let spoil = move |reply: &mut Value| {
            reply["batch"]["entityResults"].as_array_mut().into_iter().for_each(flaw)
        };
        let report = examine(&target, lists_children, Action::rewrite_reply(spoil)).await;
        assert_eq!(with_verdict(&report, Verdict::Fail), ["queue"]);
    }
    assert_eq!(records(&target.client().await).await, 0);
}

async fn gc_removes_the_children_that_a_killed_doctor_leaves(target: Target) {
    let (proxy, (_proxy, later)) = (target.proxy(), in_two_days(&target).await);
    let client = target.through(&proxy).client().await;
    let query = proxy.once(lists_children, Action::Hang);
    tokio::select! {
        report = client.doctor() => panic!("ended early: {report:#?}"),
        () = query.fired() => proxy.cut(),
    }
    assert_eq!(counts(&tallies(&target.client().await, false).await[6]), [5, 0, 0]);
    assert_eq!(counts(&tallies(&later, false).await[6]), [5, 5, 5]);
}

async fn the_doctor_names_a_missing_permission_to_write(target: Target) {
    let report = examine(&target, Request::is_commit, Action::error(403, "PERMISSION_DENIED")).await;
    assert_eq!(with_verdict(&report, Verdict::Fail), ["permissions"]);
    assert_matches!(report.checks[1].error, Some(Error::Credentials(_)));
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

/// A client for which the store's time is two days ahead.
async fn in_two_days(target: &Target) -> (Proxy, Client) {
    let proxy = target.proxy();
    proxy.set_rule(|request| match request.method {
        Method::RunQuery => Action::rewrite_reply(|reply| {
            reply["batch"]["readTime"] = hours_from_now(48)["timestampValue"].take()
        }),
        _ => Action::Pass,
    });
    let builder = target.through(&proxy).builder().request_timeout(Duration::from_secs(60));
    (proxy, builder.build().await.unwrap())
}

/// Writes one record of each of the three primitives, which matters for an hour.
async fn use_primitives(client: &Client, name: &str) {
    let hour = Duration::from_secs(3600);
    let operation = client.idempotency("scope").retention(hour).key(name);
    operation.run(IfInterrupted::Refuse, async |_: &_| Ok::<_, Error>(1)).await.unwrap();
    client.counter("counter", hour).add(name, 1).await.unwrap();
    client.cache::<u32>("cache").put(name, &1, hour).await.unwrap();
}

/// Changes one property of each record that [`use_primitives`] wrote, as a person could in the console.
async fn edit_records(target: &Target, property: &str, value: Value) {
    for kind in ["dslock_idempotency", "dslock_limits", "dslock_cache"] {
        let query = json!({"partitionId": target.key(kind, "any")["partitionId"], "query": {"kind": [{"name": kind}]}});
        let mut entity =
            target.call("runQuery", &query).await.1["batch"]["entityResults"][0]["entity"].take();
        entity["properties"][property] = value.clone();
        target
            .overwrite(kind, entity["key"]["path"][0]["name"].as_str().unwrap(), entity["properties"].clone())
            .await;
    }
}

async fn gc_removes_each_primitives_expired_records_unless_damaged(target: Target) {
    let (client, (_proxy, later)) = (target.client().await, in_two_days(&target).await);
    use_primitives(&client, "damaged").await;
    edit_records(&target, "state", json!({"stringValue": "{\"edited\": true}"})).await;
    use_primitives(&client, "sound").await;
    assert_eq!(tallies(&client, false).await[1..4].iter().map(counts).collect::<Vec<_>>(), [[2, 0, 0]; 3]);
    assert_eq!(tallies(&later, false).await[1..4].iter().map(counts).collect::<Vec<_>>(), [[2, 1, 1]; 3]);
}

async fn gc_spares_the_live_records_of_a_writer_whose_clock_is_behind(target: Target) {
    let client = target.client().await;
    use_primitives(&client, "live").await;
    edit_records(&target, "expire_at", hours_from_now(-5)).await;
    assert_eq!(tallies(&client, false).await[1..4].iter().map(counts).collect::<Vec<_>>(), [[1, 0, 0]; 3]);
}

fn receipt(format: Value, expire_at: Value) -> Value {
    json!({"dslock_format": format, "expire_at": expire_at})
}

fn hours_from_now(hours: i64) -> Value {
    json!({"timestampValue": Timestamp::from_second(Timestamp::now().as_second() + hours * 3600).unwrap()})
}

async fn gc_never_removes_what_is_live_foreign_damaged_or_newer(target: Target) {
    let format = |number: &str| json!({"integerValue": number});

    let spared = [
        ("live", receipt(format("1"), hours_from_now(49))),
        ("interrupted", json!({"dslock_format": format("1")})),
        ("foreign", json!({"expire_at": hours_from_now(-1)})),
        ("newer", receipt(format("2"), hours_from_now(-1))),
        ("no format", receipt(json!({"stringValue": "1"}), hours_from_now(-1))),
        ("no time", receipt(format("1"), json!({"stringValue": "2001-01-01T00:00:00Z"}))),
    ];
    let kinds = [
        "locks",
        "dslock_idempotency",
        "dslock_limits",
        "dslock_cache",
        "dslock_receipts",
        "dslock_turns",
        "dslock_tickets",
    ];
    for kind in kinds {
        for (name, properties) in &spared {
            let mut key = target.key(kind, name);
            if kind == "dslock_tickets" {
                key["path"].as_array_mut().unwrap().insert(0, json!({"kind": "locks", "name": "parent"}));
            }
            let mutation = json!({"upsert": {"key": key, "properties": properties}});
            let commit = json!({"mode": "NON_TRANSACTIONAL", "mutations": [mutation]});
            assert_eq!(target.call("commit", &commit).await.0, 200);
        }
    }
    for kind in ["dslock_receipts", "Order"] {
        target.overwrite(kind, "expired", receipt(format("1"), hours_from_now(-1))).await;
    }
    let (_proxy, client) = in_two_days(&target).await;
    let tallies = tallies(&client, false).await;
    assert_eq!(tallies.iter().map(|tally| &tally.kind).collect::<Vec<_>>(), kinds);
    assert_eq!(
        tallies.iter().map(counts).collect::<Vec<_>>(),
        [[6, 0, 0], [6, 0, 0], [6, 0, 0], [6, 0, 0], [7, 1, 1], [6, 0, 0], [6, 0, 0]]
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
    let (proxy, client) = in_two_days(&target).await;
    let mut removed = Vec::new();
    client.gc().run(|tally| removed.extend((tally.scanned > 0).then_some(tally.removed))).await.unwrap();
    assert_eq!(removed, [500, 1000, 1500, 2000, 2250]);
    assert!(proxy.counts().commits < 225, "{:?}", proxy.counts());
    assert_eq!(records(&client).await, 0);
}

/// Refuses a commit as Datastore does when the entities that it deletes pass 10 MiB.
#[derive(Clone, Default)]
struct SizeLimited {
    store: MemoryStore,
    commits: Arc<AtomicUsize>,
    refusals: Arc<AtomicUsize>,
}

const LARGE_VALUE_BYTES: usize = 500_000;

impl Store for SizeLimited {
    fn lookup(&self, keys: Vec<Key>) -> BoxFuture<'_, Result<Vec<Reading>, StoreError>> {
        self.store.lookup(keys)
    }

    fn scan(&self, range: Range) -> BoxFuture<'_, Result<Page, StoreError>> {
        self.store.scan(range)
    }

    /// Every entity of the test holds one large value.
    fn commit(&self, writes: Vec<Write>) -> BoxFuture<'_, Result<Committed, StoreError>> {
        self.commits.fetch_add(1, Ordering::Relaxed);
        if writes.len() * LARGE_VALUE_BYTES <= 10 << 20 {
            return self.store.commit(writes);
        }
        self.refusals.fetch_add(1, Ordering::Relaxed);
        Box::pin(async { Err(StoreError::new(Failure::Refused, "Transaction too big.")) })
    }
}

struct PausedClock(Instant);

impl Clock for PausedClock {
    fn now(&self) -> Duration {
        self.0.elapsed()
    }

    fn sleep_until(&self, moment: Duration) -> BoxFuture<'static, ()> {
        Box::pin(tokio::time::sleep(moment.saturating_sub(self.now())))
    }
}

#[tokio::test(start_paused = true)]
async fn gc_keeps_the_deletes_of_large_records_within_a_transactions_limit() {
    let (limited, hour) = (SizeLimited::default(), Duration::from_secs(3600));
    let (cache, value) = (limited.store.client().cache("pages"), "x".repeat(LARGE_VALUE_BYTES));
    for number in 0..60 {
        cache.put(&number.to_string(), &value, hour).await.unwrap();
    }
    tokio::time::advance(2 * hour).await;
    let client = testing::client(limited.clone(), PausedClock(Instant::now()), 1);
    assert_eq!(counts(&tallies(&client, false).await[3]), [60, 60, 60]);
    assert_eq!(limited.refusals.load(Ordering::Relaxed), 0);
    assert!(limited.commits.load(Ordering::Relaxed) <= 15, "the deletes still share commits");
}

on_all_stores!(the_doctor_passes_and_leaves_nothing, gc_removes_expired_locks_and_keeps_live_ones);
on_emulators!(
    the_doctor_fails_behind_a_proxy_that_strips_preconditions,
    the_doctor_fails_where_commits_are_not_atomic,
    the_doctor_fails_where_a_query_of_children_lags_or_is_out_of_order,
    gc_removes_the_children_that_a_killed_doctor_leaves,
    the_doctor_names_a_missing_permission_to_write,
    the_doctor_notes_entity_group_mode,
    a_cancelled_doctor_still_cleans_up,
    gc_spares_a_lock_that_is_taken_over_under_it,
    gc_never_removes_what_is_live_foreign_damaged_or_newer,
    gc_works_through_many_pages_in_batches,
    gc_removes_each_primitives_expired_records_unless_damaged,
    gc_spares_the_live_records_of_a_writer_whose_clock_is_behind,
);
