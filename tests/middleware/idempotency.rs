//! The `Idempotency-Key` layer.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use axum::body::{Body, Bytes};
use axum::http::request::Builder;
use axum::http::{HeaderValue, Request, Response, StatusCode};
use axum::routing::any;
use axum::{Extension, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use datastore_lock::Client;
use datastore_lock::idempotency::{Attempt, IfInterrupted};
use datastore_lock::middleware::{IdempotencyLayer, RateLimitLayer, json_fingerprint};
use datastore_lock::rate_limit::Quota;
use datastore_lock::testing::{FaultyStore, MemoryStore};
use futures_util::stream;
use http_body_util::BodyExt;
use tokio::io::AsyncWriteExt;
use tokio::sync::{Notify, Semaphore};
use tokio::time::{Instant, timeout};
use tower::{Layer, ServiceExt};

use crate::support::{Target, eventually, on_all_stores, on_emulators};
use crate::{SECOND, post_as, send, user};

on_all_stores!(
    another_instance_replays_status_headers_and_body,
    a_server_error_or_a_timeout_is_an_interruption,
    a_duplicate_in_progress_is_409_and_another_payload_422,
    the_largest_response_is_replayed_and_a_larger_one_is_served_whole_but_only_once,
    a_retry_with_its_json_members_in_another_order_is_replayed_if_the_layer_is_told_to,
);
on_emulators!(
    no_cookie_and_no_identity_is_stored,
    a_captured_record_is_still_replayed,
    nothing_runs_while_the_store_is_down,
    work_that_loses_its_lease_is_stopped,
);

const KIND: &str = "dslock_idempotency";

/// What a test sees and steers of its handler, which counts its runs in its answer.
struct Handler {
    runs: AtomicU32,
    started: Notify,
    gate: Semaphore,
}

impl Handler {
    fn new() -> Arc<Self> {
        let handler = Self::held();
        handler.gate.add_permits(1);
        handler
    }

    /// Each run waits until the gate gets a permit.
    fn held() -> Arc<Self> {
        Arc::new(Self { runs: AtomicU32::new(0), started: Notify::new(), gate: Semaphore::new(0) })
    }

    fn runs(&self) -> u32 {
        self.runs.load(Ordering::SeqCst)
    }

    /// The request's body says how to answer.
    async fn answer(self: Arc<Self>, wish: String) -> Response<Body> {
        self.started.notify_one();
        drop(self.gate.acquire().await);
        let run = self.runs.fetch_add(1, Ordering::SeqCst) + 1;
        let mut secret = HeaderValue::from_static("secret-token");
        secret.set_sensitive(true);
        let response = (Response::builder().status(201))
            .header("set-cookie", "session=secret-cookie")
            .header("x-token", secret)
            .header("link", "</a>")
            .header("link", &b"</\xff>"[..]);
        let chunks = |length| {
            Bytes::from("x".repeat(length))
                .chunks(4096)
                .map(Vec::from)
                .map(io::Result::Ok)
                .collect::<Vec<_>>()
        };
        let response = match wish.split_once(' ') {
            Some(("status", status)) => response.status(status).body(Body::empty()),
            Some(("bytes", length)) => {
                response.body(Body::from_stream(stream::iter(chunks(length.parse().unwrap()))))
            }
            Some(("break", _)) => {
                response.body(Body::from_stream(stream::iter([Ok("half"), Err(io::Error::other("broke"))])))
            }
            Some(("panic", _)) if run == 1 => panic!("as the test wishes"),
            _ => response.body(format!("run {run}").into()),
        };
        response.unwrap()
    }

    fn router(self: &Arc<Self>) -> Router {
        let handler = self.clone();
        Router::new().fallback(any(move |wish| handler.answer(wish)))
    }

    fn behind(self: &Arc<Self>, layer: IdempotencyLayer) -> Router {
        self.router().layer(layer)
    }

    fn app(self: &Arc<Self>, client: &Client) -> Router {
        self.behind(layer(client))
    }
}

fn layer(client: &Client) -> IdempotencyLayer {
    IdempotencyLayer::new(client.idempotency("orders"), IfInterrupted::Refuse, user)
}

fn keyed(key: &str) -> Builder {
    post_as("ann").header("idempotency-key", key)
}

fn record_name(key: &str) -> String {
    // The first half of the SHA-256 of "ann".
    format!("orders/49915e0d7d4b402e3017d010bc1c0e83:{key}")
}

async fn another_instance_replays_status_headers_and_body(target: Target) {
    let handler = Handler::new();
    let first = send(&handler.app(&target.client().await), keyed("k"), "order").await;
    assert!(
        first.headers().contains_key("set-cookie") && !first.headers().contains_key("idempotent-replayed")
    );
    let replay = send(&handler.app(&target.client().await), keyed(" \"k\" "), "order").await;
    assert_eq!((replay.status().as_u16(), replay.body().as_str(), handler.runs()), (201, "run 1", 1));
    assert_eq!(replay.headers()["idempotent-replayed"], "true");
    assert_eq!(replay.headers().get_all("link"), first.headers().get_all("link"));
    assert!(!replay.headers().contains_key("set-cookie") && !replay.headers().contains_key("x-token"));
}

async fn a_duplicate_in_progress_is_409_and_another_payload_422(target: Target) {
    let handler = Handler::held();
    let apps = [handler.app(&target.client().await), handler.app(&target.client().await)];
    let changes_are_refused = async || {
        for app in &apps {
            assert_eq!(send(app, keyed("k"), "another order").await.status(), 422);
            assert_eq!(send(app, keyed("k").method("PUT"), "order").await.status(), 422);
            assert_eq!(send(app, keyed("k").uri("/?again"), "order").await.status(), 422);
        }
    };
    let (first, ()) = tokio::join!(send(&apps[0], keyed("k"), "order"), async {
        handler.started.notified().await;
        for app in &apps {
            let duplicate = send(app, keyed("k"), "order").await;
            assert_eq!(duplicate.status(), 409);
            assert_eq!(duplicate.headers()["retry-after"], "1");
        }
        changes_are_refused().await;
        handler.gate.add_permits(1);
    });
    changes_are_refused().await;
    assert_eq!((first.status().as_u16(), handler.runs()), (201, 1));
}

async fn the_largest_response_is_replayed_and_a_larger_one_is_served_whole_but_only_once(target: Target) {
    let handler = Handler::new();
    let app = handler.app(&target.client().await);
    for (length, replayed) in [(950_000, true), (950_001, false), (10_000_000, false)] {
        let wish = format!("bytes {length}");
        assert_eq!(send(&app, keyed(&wish), wish.clone()).await.body().len(), length);
        let repeat = send(&app, keyed(&wish), wish.clone()).await;
        if replayed {
            assert_eq!(repeat.body().len(), length);
        } else {
            assert!(
                repeat.status() == 410 && repeat.body().contains("completed with status 201"),
                "{repeat:?}"
            );
        }
    }
    assert_eq!(handler.runs(), 3);
}

#[tokio::test]
async fn nobody_can_replay_another_callers_response() {
    let app = Handler::new().app(&Client::in_memory());
    for (run, (caller, key)) in (1..).zip([("ann", "k"), ("bob", "k"), ("ann:k", "k"), ("ann", "k:k")]) {
        let response = send(&app, post_as(caller).header("idempotency-key", key), "order").await;
        assert_eq!(*response.body(), format!("run {run}"));
    }
}

#[tokio::test]
async fn a_request_that_cannot_be_made_idempotent_is_told_why_and_does_not_run() {
    let handler = Handler::new();
    let app = handler.behind(layer(&Client::in_memory()).max_request_bytes(10));
    let endless = Body::from_stream(stream::repeat(Ok::<_, Infallible>("more")));
    let broken = Body::from_stream(stream::iter([Ok("half"), Err(io::Error::other("broke"))]));
    let cases = [
        (post_as("ann"), Body::empty(), 400, "is missing"),
        (keyed(" "), Body::empty(), 400, "0 bytes long"),
        (keyed("\"\""), Body::empty(), 400, "0 bytes long"),
        (keyed(&"k".repeat(256)), Body::empty(), 400, "256 bytes long; it must be 1 to 255"),
        (keyed("a").header("idempotency-key", "b"), Body::empty(), 400, "several"),
        (post_as("ann").header("idempotency-key", &b"\xff"[..]), Body::empty(), 400, "not UTF-8"),
        (Request::post("/").header("idempotency-key", "k"), Body::empty(), 401, "who is calling"),
        (post_as("").header("idempotency-key", "k"), Body::empty(), 401, "who is calling"),
        (keyed("k"), "eleven byte".into(), 413, "larger than 10 bytes"),
        (keyed("k"), endless, 413, "larger than 10 bytes"),
        (keyed("k"), broken, 400, "broke off"),
    ];
    for (request, body, status, cause) in cases {
        let response = send(&app, request, body).await;
        assert!(response.status() == status && response.body().contains(cause), "{response:?}");
    }
    assert_eq!(send(&app, keyed("k"), "ten bytes!").await.body(), "run 1");
}

#[tokio::test]
async fn the_prefix_of_a_nested_router_is_part_of_the_request() {
    let charge = Router::new().route("/charge", any(async || "charged")).layer(layer(&Client::in_memory()));
    let app = Router::new().nest("/accounts/{id}", charge);
    for (account, status) in [(1, 200), (2, 422), (1, 200)] {
        let request = keyed("k").uri(format!("/accounts/{account}/charge"));
        assert_eq!(send(&app, request, "").await.status(), status);
    }
}

#[tokio::test(start_paused = true)]
async fn a_handler_or_a_body_that_never_ends_is_interrupted_when_its_time_is_up() {
    let endless_body = async || Body::from_stream(stream::pending::<io::Result<Bytes>>());
    let routes =
        Router::new().route("/handler", any(std::future::pending::<()>)).route("/body", any(endless_body));
    for (path, limit) in [("/handler", None), ("/body", Some(SECOND * 90))] {
        let client = Client::in_memory();
        let app =
            routes.clone().layer(limit.into_iter().fold(layer(&client), IdempotencyLayer::max_run_time));
        let (began, limit) = (Instant::now(), limit.unwrap_or(SECOND * 3600));
        let first = timeout(limit + SECOND, send(&app, keyed("k").uri(path), "")).await.unwrap();
        assert!(first.status() == 503 && first.body().contains("too long"), "{first:?}");
        assert!(began.elapsed() >= limit);
        timeout(SECOND, client.shutdown()).await.unwrap();
        let repeat = send(&app, keyed("k").uri(path), "").await;
        assert!(repeat.status() == 500 && repeat.body().contains("interrupted"), "{repeat:?}");
    }
}

#[tokio::test]
async fn a_safe_method_needs_no_key_and_is_never_replayed() {
    let app = Handler::new().app(&Client::in_memory());
    assert_eq!(send(&app, Request::get("/"), "").await.body(), "run 1");
    assert_eq!(send(&app, keyed("k").method("GET"), "").await.body(), "run 2");
    assert_eq!(send(&app, keyed("k").method("GET"), "").await.body(), "run 3");
}

#[tokio::test]
async fn a_response_that_invites_a_retry_frees_the_key_unless_the_user_keeps_it() {
    let cases =
        [(false, 409, 2), (false, 429, 2), (false, 401, 2), (false, 402, 1), (false, 204, 1), (true, 500, 1)];
    for (keep_all, status, runs) in cases {
        let (handler, layer) = (Handler::new(), layer(&Client::in_memory()));
        let app = handler.behind(if keep_all { layer.keep_if(|_| true) } else { layer });
        for _ in 0..2 {
            assert_eq!(send(&app, keyed("k"), format!("status {status}")).await.status(), status);
        }
        assert_eq!(handler.runs(), runs, "{status}");
    }
}

async fn a_server_error_or_a_timeout_is_an_interruption(target: Target) {
    let client = target.client().await;
    for status in [408, 500, 502, 503, 504] {
        let (handler, key) = (Handler::new(), status.to_string());
        let deliver = async || send(&handler.app(&client), keyed(&key), format!("status {status}")).await;
        assert_eq!(deliver().await.status(), status);
        assert!(deliver().await.body().contains("interrupted") && handler.runs() == 1, "{status}");
    }
}

#[tokio::test]
async fn an_error_after_nothing_happened_frees_the_key_and_a_success_is_still_stored() {
    let answer = async |Extension(attempt): Extension<Attempt>, status: String| {
        attempt.nothing_happened();
        status.parse::<StatusCode>().unwrap()
    };
    let app = Router::new().fallback(any(answer)).layer(layer(&Client::in_memory()));
    for (status, replayed) in [("503", false), ("500", false), ("400", false), ("201", false), ("201", true)]
    {
        let response = send(&app, keyed("k"), status).await;
        assert_eq!(response.status().as_str(), status);
        assert_eq!(response.headers().contains_key("idempotent-replayed"), replayed);
    }
}

#[tokio::test(start_paused = true)]
async fn an_inner_rate_limit_that_cannot_reach_its_store_frees_the_key() {
    let (handler, limits) = (Handler::new(), FaultyStore::new(MemoryStore::new()));
    let limiter = limits.client().rate_limiter("orders", Quota::token_bucket(10, SECOND));
    let app = handler.router().layer(RateLimitLayer::new(limiter, user)).layer(layer(&Client::in_memory()));
    limits.cut();
    assert_eq!(send(&app, keyed("k"), "order").await.status(), 503);
    limits.heal();
    assert_eq!(send(&app, keyed("k"), "order").await.body(), "run 1");
}

#[tokio::test]
async fn the_request_after_a_server_error_is_told_that_it_runs_again() {
    let fail = async |Extension(attempt): Extension<Attempt>| {
        (StatusCode::BAD_GATEWAY, attempt.number().to_string())
    };
    let layer =
        IdempotencyLayer::new(Client::in_memory().idempotency("orders"), IfInterrupted::RunAgain, user);
    let app = Router::new().fallback(any(fail)).layer(layer);
    for number in ["1", "2"] {
        assert_eq!(send(&app, keyed("k"), "").await.body(), number);
    }
}

#[tokio::test]
async fn a_response_that_breaks_off_is_not_passed_as_whole_nor_run_again() {
    let handler = Handler::new();
    let app = handler.app(&Client::in_memory());
    let first = app.clone().oneshot(keyed("k").body(Body::from("break off")).unwrap()).await.unwrap();
    assert!(first.into_body().collect().await.is_err());
    assert_eq!((send(&app, keyed("k"), "break off").await.status().as_u16(), handler.runs()), (410, 1));
}

#[tokio::test]
async fn after_a_panic_the_users_choice_decides() {
    for (choice, status, runs) in [(IfInterrupted::Refuse, 500, 1), (IfInterrupted::RunAgain, 201, 2)] {
        let (handler, client) = (Handler::new(), Client::in_memory());
        let app = handler.behind(IdempotencyLayer::new(client.idempotency("orders"), choice, user));
        let first = tokio::spawn(app.clone().oneshot(keyed("k").body(Body::from("panic once")).unwrap()));
        assert!(first.await.unwrap_err().is_panic());
        client.shutdown().await;
        assert_eq!(
            (send(&app, keyed("k"), "panic once").await.status().as_u16(), handler.runs()),
            (status, runs)
        );
    }
}

#[tokio::test]
async fn a_services_error_is_an_interruption_and_the_next_attempt_has_the_same_downstream_key() {
    let layer =
        IdempotencyLayer::new(Client::in_memory().idempotency("orders"), IfInterrupted::RunAgain, user);
    let failing = layer.layer(tower::service_fn(async |request: Request<Body>| {
        Err::<Response<Body>, _>(request.extensions().get::<Attempt>().unwrap().downstream_key().to_owned())
    }));
    let first_key = failing.oneshot(keyed("k").body(Body::empty()).unwrap()).await.unwrap_err();
    let report = async |Extension(attempt): Extension<Attempt>| {
        format!("{} {}", attempt.number(), attempt.downstream_key())
    };
    let second = send(&Router::new().fallback(report).layer(layer), keyed("k"), "").await;
    assert_eq!(*second.body(), format!("2 {first_key}"));
}

#[tokio::test]
async fn the_work_is_finished_after_the_client_disconnects_and_shutdown_waits_for_it() {
    let (handler, client, dropped) = (Handler::held(), Client::in_memory(), Arc::new(Semaphore::new(1)));
    let watched = dropped.clone();
    let watch = axum::middleware::from_fn(move |request, next: axum::middleware::Next| {
        let alive = watched.clone().try_acquire_owned();
        async move { (next.run(request).await, alive).0 }
    });
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut connection = tokio::net::TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    tokio::spawn(axum::serve(listener, handler.app(&client).layer(watch)).into_future());
    connection
        .write_all(b"POST / HTTP/1.1\r\nhost: test\r\nx-user: ann\r\nidempotency-key: k\r\n\r\n")
        .await
        .unwrap();
    handler.started.notified().await;
    drop(connection);
    eventually("the server drops the request", async || dropped.available_permits() == 1).await;
    let mut shutdown = std::pin::pin!(client.shutdown());
    timeout(SECOND / 20, &mut shutdown).await.expect_err("shutdown waits for the work");
    handler.gate.add_permits(1);
    shutdown.await;
    let replay = send(&handler.app(&client), keyed("k"), "").await;
    assert_eq!((replay.status(), replay.body().as_str()), (StatusCode::CREATED, "run 1"));
}

async fn no_cookie_and_no_identity_is_stored(target: Target) {
    send(&Handler::new().app(&target.client().await), keyed("k"), "order").await;
    let record = target.read(KIND, &record_name("k")).await.unwrap();
    let blobs = record.as_object().unwrap().values().filter_map(|property| property["blobValue"].as_str());
    let bytes: Vec<_> = blobs.flat_map(|blob| BASE64_STANDARD.decode(blob).unwrap()).collect();
    let text = format!("{record} {}", String::from_utf8_lossy(&bytes));
    assert!(text.contains("run 1") && !text.contains("secret") && !text.contains("\"ann\""), "{text}");
}

async fn a_captured_record_is_still_replayed(target: Target) {
    let text =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/middleware/response.json"))
            .unwrap();
    // It is moved to yesterday, so that it is within its retention in any year.
    let yesterday = (datastore_lock::Timestamp::now() - SECOND * 86_400).to_string();
    let record = serde_json::from_str(&text.replace("2027-01-02", &yesterday[..10])).unwrap();
    target.overwrite(KIND, &record_name("k"), record).await;
    let handler = Handler::new();
    let replay = send(&handler.app(&target.client().await), keyed("k"), "order").await;
    assert_eq!((replay.status().as_u16(), replay.body().as_str(), handler.runs()), (201, "run 1", 0));
    assert_eq!(replay.headers()["link"], "</a>");
}

async fn nothing_runs_while_the_store_is_down(target: Target) {
    let (handler, proxy) = (Handler::new(), target.proxy());
    let app = handler.app(&target.through(&proxy).builder().retry_for(SECOND / 10).build().await.unwrap());
    proxy.cut();
    assert_eq!((send(&app, keyed("k"), "order").await.status().as_u16(), handler.runs()), (503, 0));
}

async fn work_that_loses_its_lease_is_stopped(target: Target) {
    let (handler, proxy) = (Handler::held(), target.proxy());
    let operations = target.through(&proxy).client().await.idempotency("orders").lease(SECOND * 3);
    let app = handler.behind(IdempotencyLayer::new(operations, IfInterrupted::Refuse, user));
    let idle = Arc::strong_count(&handler);
    let (response, ()) = tokio::join!(send(&app, keyed("k"), "order"), async {
        handler.started.notified().await;
        proxy.cut();
    });
    eventually("the work to be dropped", async || Arc::strong_count(&handler) == idle).await;
    assert_eq!((response.status().as_u16(), handler.runs()), (503, 0));
}

async fn a_retry_with_its_json_members_in_another_order_is_replayed_if_the_layer_is_told_to(target: Target) {
    let (handler, client) = (Handler::new(), target.client().await);
    let (exact, lenient) =
        (handler.app(&client), handler.behind(layer(&client).fingerprint(json_fingerprint)));
    for (app, key, status) in [(&exact, "exact", 422), (&lenient, "lenient", 201)] {
        let json = || keyed(key).header("content-type", "application/json");
        assert_eq!(send(app, json(), r#"{"a":1,"b":2}"#).await.status(), 201);
        assert_eq!(send(app, json(), r#"{"b":2,"a":1}"#).await.status(), status);
        assert_eq!(send(app, json(), r#"{"a":2,"b":1}"#).await.status(), 422);
        assert_eq!(send(app, json().uri("/other"), r#"{"a":1,"b":2}"#).await.status(), 422);
    }
    assert_eq!(handler.runs(), 2);
}

#[test]
fn the_json_fingerprint_joins_only_spellings_of_one_document() {
    let typed = |media_type: &str, body: &str| {
        let (head, ()) = Request::post("/").header("content-type", media_type).body(()).unwrap().into_parts();
        String::from_utf8(json_fingerprint(&head, body.as_bytes())).unwrap()
    };
    let spelt = r#" { "b" : [ {"y":null, "x":"\u00e9\n"}, 2.50 ], "\u0061":true } "#;
    for media_type in ["application/json", "Application/JSON ; charset=utf-8", "application/merge-patch+json"]
    {
        assert_eq!(typed(media_type, spelt), r#"{"a":true,"b":[{"x":"é\n","y":null},2.50]}"#);
    }
    assert_eq!(typed("text/plain", spelt), spelt);
    let deep = "[".repeat(100_000) + &"]".repeat(100_000);
    let numbers = "[123456789012345678901234567891,0.10000000000000000001,1.0,1e999]";
    for kept in ["", "{ broken", "{} {}", "[2,1]", r#"{"a":2,"a":1}"#, r#"[ "\ud800" ]"#, numbers, &deep] {
        assert_eq!(typed("application/json", kept), kept);
    }
}

#[tokio::test(start_paused = true)]
async fn a_replay_does_not_repeat_an_old_state_of_the_rate_limit() {
    let client = Client::in_memory();
    let limit = RateLimitLayer::new(client.rate_limiter("api", Quota::fixed_window(5, SECOND)), user);
    let app = Handler::new().router().layer(limit).layer(layer(&client));
    for is_first in [true, false] {
        let response = send(&app, keyed("k"), "").await;
        assert_eq!(
            ["ratelimit", "ratelimit-policy"].map(|name| response.headers().contains_key(name)),
            [is_first; 2]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_that_is_known_to_be_down_is_a_quick_503() {
    let (handler, process) = (Handler::new(), FaultyStore::new(MemoryStore::new()));
    let app = handler.app(&process.client());
    process.cut();
    assert_eq!(send(&app, keyed("first"), "").await.status(), 503);
    for key in ["first", "second"] {
        assert_eq!(timeout(SECOND / 4, send(&app, keyed(key), "")).await.unwrap().status(), 503);
    }
    process.heal();
    assert_eq!(send(&app, keyed("second"), "").await.status(), 201);
    assert_eq!(handler.runs(), 1);
}
