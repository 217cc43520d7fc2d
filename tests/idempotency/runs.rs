//! First runs, replays and duplicates.

use std::assert_matches;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use axum::extract::State as Shared;
use datastore_lock::idempotency::{Idempotency, Idempotent, IfInterrupted, State};
use datastore_lock::{Client, Error};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};
use tower::ServiceExt;

use crate::support::{Backend, Target, on_all_stores};
use crate::{HOUR, begin, credit, give, replay, scope, state, until_state};

on_all_stores!(
    a_second_call_replays_the_first_result,
    scopes_and_keys_do_not_run_into_each_other,
    another_payload_is_an_error_in_every_state,
    fifty_duplicates_in_five_clients_run_once,
    an_error_without_effect_frees_the_key_for_any_payload,
    a_waiter_runs_when_the_first_attempt_fails,
    a_duplicate_that_will_not_wait_learns_who_is_running,
    a_result_that_the_predicate_rejects_frees_the_key,
    a_trimmed_result_is_what_replays_get,
    a_binary_result_of_900_kb_is_replayed,
    a_result_too_large_to_store_still_completes_the_operation,
    a_result_of_another_type_is_an_error_and_not_a_second_run,
    a_key_runs_again_after_its_retention,
    the_stores_time_is_the_present,
);

async fn a_second_call_replays_the_first_result(target: Target) {
    let pay = scope(&target).await;
    let first = give(pay.key("a"), 7).await.unwrap();
    assert_eq!(
        (first.is_replay(), first.is_kept(), first.not_stored(), *first.value()),
        (false, true, None, 7)
    );
    assert_eq!(replay(pay.key("a")).await.unwrap(), 7);
    assert_eq!(replay(scope(&target).await.key("a")).await.unwrap(), 7);
}

async fn scopes_and_keys_do_not_run_into_each_other(target: Target) {
    let client = target.client().await;
    let names = [("a/b", "c"), ("a", "b/c"), ("a%2Fb", "c"), ("a", "c"), ("a", "c "), ("é", "\"\n鍵")];
    for (scope, key) in names {
        let scope = client.idempotency(scope);
        assert!(!give(scope.key(key), 1).await.unwrap().is_replay());
    }
    for (scope, key) in names {
        let status = client.idempotency(scope).status(key).await.unwrap().unwrap();
        assert_eq!((&*status.scope, &*status.key), (scope, key));
    }
}

async fn another_payload_is_an_error_in_every_state(target: Target) {
    let (pay, other) = (scope(&target).await, scope(&target).await);
    let refused = async || {
        for operation in [pay.key("a").payload(&2), other.key("a").payload(&2), other.key::<u32>("a")] {
            let result = operation.begin(IfInterrupted::RunAgain).await;
            assert_matches!(result, Err(Error::PayloadMismatch { .. }));
        }
    };
    let running = begin(pay.key("a").payload(&1)).await;
    refused().await;
    running.interrupt().await.unwrap();
    refused().await;
    begin(pay.key("a").payload(&1)).await.complete(7).await.unwrap();
    refused().await;
    assert_eq!(replay(other.key("a").payload(&1)).await.unwrap(), 7);
}

async fn fifty_duplicates_in_five_clients_run_once(target: Target) {
    let scopes = join_all((0..5).map(|_| scope(&target))).await;
    let runs = &AtomicU32::new(0);
    let call = async |number: u32| {
        let work = async |_: &_| {
            runs.fetch_add(1, SeqCst);
            sleep(Duration::from_millis(200)).await;
            Ok::<_, Error>(number)
        };
        scopes[number as usize % 5].key("a").run(IfInterrupted::Refuse, work).await.unwrap()
    };
    let outcomes = join_all((0..50).map(call)).await;
    assert_eq!(runs.load(SeqCst), 1);
    assert_eq!(outcomes.iter().filter(|outcome| !outcome.is_replay()).count(), 1);
    assert!(outcomes.iter().all(|outcome| outcome.value() == outcomes[0].value()));
}

#[derive(Debug, PartialEq)]
enum AppError {
    Declined,
    Library(String),
}

impl From<Error> for AppError {
    fn from(error: Error) -> Self {
        Self::Library(error.to_string())
    }
}

async fn an_error_without_effect_frees_the_key_for_any_payload(target: Target) {
    let pay = scope(&target).await;
    let failed = pay.key::<u32>("a").payload(&1).run(IfInterrupted::Refuse, async |attempt| {
        attempt.nothing_happened();
        Err(AppError::Declined)
    });
    assert_eq!(failed.await.unwrap_err(), AppError::Declined);
    assert_eq!(state(&pay, "a").await, None);
    assert_eq!(begin(scope(&target).await.key("a").payload(&2).no_wait()).await.number(), 1);
}

async fn a_waiter_runs_when_the_first_attempt_fails(target: Target) {
    let pay = scope(&target).await;
    for (key, waiter) in [("here", pay.clone()), ("elsewhere", scope(&target).await)] {
        let running = begin(pay.key(key)).await;
        let (waiting, mut is_waiting) = tokio::sync::mpsc::unbounded_channel();
        let second = tokio::spawn(give(waiter.key(key).on_wait(move |_| waiting.send(()).unwrap()), 2));
        is_waiting.recv().await.unwrap();
        running.fail().await.unwrap();
        assert!(!second.await.unwrap().unwrap().is_replay());
    }
}

async fn a_duplicate_that_will_not_wait_learns_who_is_running(target: Target) {
    let pay = scope(&target).await;
    let running = begin(pay.key("a")).await;
    for duplicate in [pay.clone(), scope(&target).await] {
        let (report, reports) = std::sync::mpsc::channel();
        let call = duplicate.key("a").no_wait().on_wait(move |status| report.send(status.clone()).unwrap());
        assert_matches!(replay(call).await, Err(Error::InProgress { .. }));
        let status = reports.try_recv().unwrap();
        assert_eq!((status.state, status.attempt), (State::Running, 1));
        assert!(status.owner.ends_with(&format!(":{}", std::process::id())), "{status:?}");

        let (began, wait) = (Instant::now(), Duration::from_millis(300));
        assert_matches!(replay(duplicate.key("a").wait_at_most(wait)).await, Err(Error::InProgress { .. }));
        assert!(began.elapsed() >= wait);
    }
    running.complete(1).await.unwrap();
}

async fn a_result_that_the_predicate_rejects_frees_the_key(target: Target) {
    let pay = scope(&target).await;
    let call = || pay.key("a").keep_if(|status: &u32| *status < 500);
    let rejected = give(call(), 503).await.unwrap();
    assert_eq!((*rejected.value(), rejected.is_kept()), (503, false));
    assert!(give(call(), 200).await.unwrap().is_kept());
    assert_eq!(replay(call()).await.unwrap(), 200);
}

async fn a_trimmed_result_is_what_replays_get(target: Target) {
    let pay = scope(&target).await;
    assert_eq!(
        give(pay.key("a").trim(|card| card % 10_000), 12_345_678).await.unwrap().into_value(),
        12_345_678
    );
    assert_eq!(replay(pay.key("a")).await.unwrap(), 5678);
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Response {
    status: u16,
    body: Vec<u8>,
}

async fn a_binary_result_of_900_kb_is_replayed(target: Target) {
    let response = Response { status: 200, body: (0..900_000).map(|index| (index % 256) as u8).collect() };
    for is_replay in [false, true] {
        let call = scope(&target).await.key("a");
        let outcome =
            call.run(IfInterrupted::Refuse, async |_| Ok::<_, Error>(response.clone())).await.unwrap();
        assert_eq!(outcome.is_replay(), is_replay);
        assert!(*outcome.value() == response);
    }
}

async fn a_result_too_large_to_store_still_completes_the_operation(target: Target) {
    let pay = scope(&target).await;
    let call = || pay.key("a").run(IfInterrupted::RunAgain, async |_| Ok::<_, Error>("x".repeat(1_000_000)));
    let first = call().await.unwrap();
    assert_eq!(first.value().len(), 1_000_000);
    assert_eq!(first.not_stored(), Some("it is 1000005 bytes when encoded; the limit is 1000000"));
    let error = call().await.map(drop).unwrap_err();
    assert_matches!(&error, Error::ResultNotStored { reason, .. } if reason.contains("1000005"));
}

async fn a_result_of_another_type_is_an_error_and_not_a_second_run(target: Target) {
    let pay = scope(&target).await;
    pay.key("a").run(IfInterrupted::Refuse, async |_| Ok::<_, Error>("text".to_owned())).await.unwrap();
    let error = replay(pay.key("a")).await.unwrap_err();
    assert!(matches!(error, Error::BadRecord { .. }) && error.to_string().contains("as u32"), "{error}");
}

async fn a_key_runs_again_after_its_retention(target: Target) {
    let pay = scope(&target).await;
    give(pay.clone().retention(Duration::from_millis(300)).key("a").payload(&1), 1).await.unwrap();
    until_state(&pay, "a", None).await;
    assert!(!give(pay.key("a").payload(&2), 2).await.unwrap().is_replay());
    assert_eq!(replay(pay.key("a").payload(&2)).await.unwrap(), 2);
}

async fn the_stores_time_is_the_present(target: Target) {
    let time = scope(&target).await.store_time().await.unwrap();
    assert!(time.duration_since(datastore_lock::Timestamp::now()).as_secs().abs() < 60);
}

#[tokio::test(start_paused = true)]
async fn retention_counts_from_completion_and_can_be_for_ever() {
    let pay = Client::in_memory().idempotency("pay").retention(HOUR);
    give(pay.clone().keep_forever().key("migration"), 1).await.unwrap();
    let running = begin(pay.key("slow")).await;
    sleep(2 * HOUR).await;
    running.complete(2).await.unwrap();
    sleep(HOUR - Duration::from_secs(1)).await;
    assert_eq!(replay(pay.key("slow")).await.unwrap(), 2);
    sleep(Duration::from_secs(1)).await;
    assert_eq!(state(&pay, "slow").await, None);
    sleep(HOUR * 24 * 365).await;
    assert_eq!(replay(pay.key("migration")).await.unwrap(), 1);
}

#[tokio::test(start_paused = true)]
async fn work_that_outlasts_its_lease_keeps_its_claim_and_its_waiter_is_soon_served() {
    let target = Target::new(Backend::Memory);
    let running = begin(scope(&target).await.lease(Duration::from_secs(3)).key("a")).await;
    let waiter = tokio::spawn(replay(scope(&target).await.key("a")));
    sleep(Duration::from_secs(60)).await;
    assert!(running.is_held() && running.remaining() > Duration::from_millis(1900));
    running.complete(7).await.unwrap();
    let completed = Instant::now();
    assert_eq!(waiter.await.unwrap().unwrap(), 7);
    assert!(completed.elapsed() <= Duration::from_millis(501));
}

#[tokio::test]
async fn bad_input_is_named_and_nothing_runs() {
    let client = Client::in_memory();
    let pay = client.idempotency("pay");
    let cases = [
        (pay.key(""), "key in \"pay/\" is empty"),
        (pay.key(" \n"), "is empty but for spaces"),
        (pay.key("k".repeat(1497)), "1497 bytes long; the limit is 1496"),
        (client.idempotency("").key("a"), "scope is empty"),
        (client.idempotency("__a").key("b__"), "reserved"),
        (pay.clone().lease(Duration::ZERO).key("a"), "lease of 0ns"),
        (pay.clone().retention(Duration::ZERO).key("a"), "retention of zero"),
        (pay.key("a").payload(&HashMap::from([((1, 2), 3)])), "payload"),
    ];
    for (operation, cause) in cases {
        let error = replay(operation).await.unwrap_err();
        assert_matches!(&error, Error::Invalid(message) if message.contains(cause));
    }
    give(pay.retention(Duration::MAX).key("k".repeat(1496)), 1).await.unwrap();
}

#[derive(Serialize)]
struct Payment {
    id: String,
    amounts: HashMap<u32, u32>,
}

impl Idempotent for Payment {
    fn idempotency_key(&self) -> String {
        self.id.clone()
    }
}

#[tokio::test]
async fn a_request_supplies_its_key_and_its_payload_whatever_the_order_of_its_maps() {
    let pay = Client::in_memory().idempotency("pay");
    let payment = |size| Payment { id: "p1".to_owned(), amounts: (0..size).map(|n| (n, n)).collect() };
    give(pay.request(&payment(50)), 7).await.unwrap();
    assert_eq!(replay(pay.request_by(&payment(50), |payment| &payment.id)).await.unwrap(), 7);
    assert_matches!(replay(pay.request(&payment(51))).await, Err(Error::PayloadMismatch { .. }));
}

#[tokio::test]
async fn a_payload_with_a_number_that_json_cannot_hold_is_refused() {
    let pay = Client::in_memory().idempotency("pay");
    let call = |amount: Option<f64>| pay.key("a").payload(&HashMap::from([("amounts", [Some(1.5), amount])]));
    give(call(None), 7).await.unwrap();
    for amount in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
        for operation in [call(Some(amount)), pay.key("b").payload(&(amount as f32))] {
            let result = replay(operation).await;
            assert_matches!(&result, Err(Error::Invalid(cause)) if cause.contains("NaN"));
        }
    }
    assert_eq!(replay(call(None)).await.unwrap(), 7);
}

#[tokio::test]
async fn closures_borrow_and_carry_their_own_error_in_a_task_and_in_an_axum_handler() {
    async fn handler(Shared(pay): Shared<Arc<Idempotency>>, body: String) -> String {
        let mut calls = 0;
        let ran = pay.key(&body).keep_if(|text: &String| !text.is_empty()).run(
            IfInterrupted::RunAgain,
            async |attempt| {
                tokio::task::yield_now().await;
                calls += 1;
                Ok::<_, AppError>(format!("{body}:{}", attempt.number()))
            },
        );
        let ran = ran.await.unwrap().into_value();
        let credited = pay
            .key("credit")
            .payload(&body)
            .transact(async |tx| Ok::<_, AppError>(credit(tx).await? + calls));
        format!("{ran} {}", credited.await.unwrap().value())
    }
    let pay = Arc::new(Client::in_memory().idempotency("pay"));
    assert_eq!(tokio::spawn(handler(Shared(pay.clone()), "a".to_owned())).await.unwrap(), "a:1 11");

    let app = axum::Router::new().route("/", axum::routing::post(handler)).with_state(pay);
    let response = app.oneshot(http::Request::post("/").body("a".to_owned()).unwrap()).await.unwrap();
    assert_eq!(axum::body::to_bytes(response.into_body(), 100).await.unwrap(), "a:1 11");
}
