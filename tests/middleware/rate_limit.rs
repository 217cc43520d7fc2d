//! The rate-limit layer.

use std::assert_matches;

use axum::Router;
use axum::http::Request;
use axum::routing::any;
use datastore_lock::middleware::RateLimitLayer;
use datastore_lock::rate_limit::Quota;
use datastore_lock::testing::{Failure, Fault, FaultyStore, MemoryStore};
use datastore_lock::{Client, Error};
use tokio::time::{sleep, timeout};

use crate::support::{Target, eventually, on_all_stores, on_emulators};
use crate::{SECOND, post_as, send, user};

on_all_stores!(
    instances_share_each_callers_quota,
    preflights_and_skipped_requests_need_no_key_and_take_no_permit
);
on_emulators!(
    a_store_failure_is_503_and_shows_the_caller_nothing,
    a_layer_that_fails_open_admits_during_an_outage_and_limits_after_it
);

fn app(client: &Client, quota: Quota) -> Router {
    behind(layer(client, "api", quota))
}

fn layer(client: &Client, name: &str, quota: Quota) -> RateLimitLayer {
    RateLimitLayer::new(client.rate_limiter(name, quota), user)
}

fn behind(layer: RateLimitLayer) -> Router {
    Router::new().fallback(any(async || "served")).layer(layer)
}

async fn instances_share_each_callers_quota(target: Target) {
    let quota = Quota::fixed_window(2, SECOND * 3600);
    let apps = [app(&target.client().await, quota), app(&target.client().await, quota)];
    for (instance, caller, status, remaining) in
        [(0, "ann", 200, "1"), (1, "ann", 200, "0"), (0, "ann", 429, "0"), (0, "bob", 200, "1")]
    {
        let response = send(&apps[instance], post_as(caller), "").await;
        assert_eq!(response.status(), status);
        assert_eq!(response.body() == "served", status == 200);
        assert_eq!(response.headers().contains_key("retry-after"), status == 429);
        assert_eq!(response.headers()["ratelimit-limit"], "2");
        assert_eq!(response.headers()["ratelimit-remaining"], remaining);
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_obeys_retry_after_is_admitted() {
    let app = app(&Client::in_memory(), Quota::sliding_window(1, SECOND * 10));
    send(&app, post_as("ann"), "").await;
    sleep(SECOND * 3 / 4).await;
    let refusal = send(&app, post_as("ann"), "").await;
    assert_eq!(refusal.headers()["retry-after"], "10");
    assert_eq!(refusal.headers()["content-type"], "application/problem+json");
    sleep(SECOND * 10).await;
    assert_eq!(send(&app, post_as("ann"), "").await.status(), 200);
}

#[tokio::test]
async fn a_request_without_a_key_does_not_escape_the_limit() {
    let app = app(&Client::in_memory(), Quota::fixed_window(1, SECOND));
    assert_eq!(send(&app, Request::post("/"), "").await.status(), 400);
    assert_eq!(send(&app, post_as(""), "").await.status(), 400);
}

#[tokio::test(start_paused = true)]
async fn of_two_layers_the_tighter_one_sets_the_headers() {
    for (inner, outer) in [(3, 100), (100, 3)] {
        let client = Client::in_memory();
        let outer =
            RateLimitLayer::new(client.rate_limiter("outer", Quota::fixed_window(outer, SECOND)), user);
        let response =
            send(&app(&client, Quota::fixed_window(inner, SECOND)).layer(outer), post_as("ann"), "").await;
        assert_eq!(response.headers()["ratelimit-limit"], "3");
    }
}

async fn a_store_failure_is_503_and_shows_the_caller_nothing(target: Target) {
    let proxy = target.proxy();
    let client = target.through(&proxy).builder().retry_for(SECOND / 10).build().await.unwrap();
    proxy.cut();
    let response = send(&app(&client, Quota::fixed_window(1, SECOND)), post_as("ann"), "").await;
    assert_eq!(response.status(), 503);
    assert!(!response.body().contains("127.0.0.1"));
    assert_matches!(response.extensions().get(), Some(Error::Unavailable(_)));
}

#[tokio::test(start_paused = true)]
async fn a_store_that_swallows_traffic_gets_a_quick_answer_and_a_choice_to_admit() {
    let process = FaultyStore::new(MemoryStore::new());
    let strict = layer(&process.client(), "api", Quota::fixed_window(1, SECOND * 3600));
    let (open, strict) = (behind(strict.clone().fail_open()), behind(strict));
    process.inject_with(|_| Some(Fault::LoseRequest));
    assert_eq!(send(&open, post_as("ann"), "").await.status(), 200);
    for (app, status) in [(&strict, 503), (&open, 200)].repeat(50) {
        let response = timeout(SECOND / 4, send(app, post_as("ann"), "")).await.unwrap();
        assert_eq!(response.status(), status);
        assert!(!response.headers().contains_key("ratelimit"));
        assert_matches!(response.extensions().get(), Some(Error::Unavailable(_)));
    }
    process.inject_with(|_| None);
    assert_eq!(send(&open, post_as("ann"), "").await.status(), 200);
    assert_eq!(send(&open, post_as("ann"), "").await.status(), 429);
    process.inject_with(|_| Some(Fault::Fail(Failure::Credentials)));
    assert_eq!(send(&open, post_as("bob"), "").await.status(), 500);
}

async fn a_layer_that_fails_open_admits_during_an_outage_and_limits_after_it(target: Target) {
    let proxy = target.proxy();
    let client = target.through(&proxy).builder().retry_for(SECOND / 10).build().await.unwrap();
    let app = behind(layer(&client, "api", Quota::sliding_window(1, SECOND * 3600)).fail_open());
    proxy.cut();
    for _ in 0..3 {
        let response = send(&app, post_as("ann"), "").await;
        assert_eq!(response.body(), "served");
        assert_matches!(response.extensions().get(), Some(Error::Unavailable(_)));
    }
    proxy.heal();
    let is_counted = async || send(&app, post_as("ann"), "").await.headers().contains_key("ratelimit");
    eventually("a request to be counted", is_counted).await;
    assert_eq!(send(&app, post_as("ann"), "").await.status(), 429);
}

async fn preflights_and_skipped_requests_need_no_key_and_take_no_permit(target: Target) {
    let layer = layer(&target.client().await, "api", Quota::sliding_window(1, SECOND * 3600))
        .skip_if(|request| request.uri.path() == "/health")
        .skip_if(|request| request.uri.path() == "/ready");
    let (app, strict) = (behind(layer.clone()), behind(layer.limit_preflights()));
    let cors = |method| {
        let request = Request::builder().method(method).header("origin", "https://shop.example");
        request.header("access-control-request-method", "POST")
    };
    for skipped in [
        cors("OPTIONS"),
        cors("OPTIONS").header("x-user", "ann"),
        Request::get("/health"),
        post_as("ann").uri("/ready"),
    ] {
        let response = send(&app, skipped, "").await;
        assert_eq!(response.body(), "served");
        assert!(!response.headers().contains_key("ratelimit"));
    }
    for (app, counted) in [(&app, cors("POST")), (&app, Request::options("/")), (&strict, cors("OPTIONS"))] {
        assert_eq!(send(app, counted, "").await.status(), 400);
    }
    assert_eq!(send(&app, post_as("ann"), "").await.status(), 200);
}

/// The items of `RateLimit-Policy` and of `RateLimit`.
async fn draft_headers(app: &Router) -> [String; 2] {
    let response = send(app, post_as("ann"), "").await;
    ["ratelimit-policy", "ratelimit"].map(|name| {
        let items = response.headers().get_all(name).iter().map(|item| item.to_str().unwrap());
        items.collect::<Vec<_>>().join(", ")
    })
}

#[tokio::test(start_paused = true)]
async fn the_drafts_headers_name_each_limiter_once_and_agree_with_retry_after() {
    let client = Client::in_memory();
    let daily = layer(&client, "day", Quota::fixed_window(100, SECOND * 86_400));
    let app = app(&client, Quota::token_bucket(2, SECOND * 60)).layer(daily.clone()).layer(daily);
    let app = app.layer(layer(&client, "DAY", Quota::fixed_window(100, SECOND)));
    let policy = r#""api";q=2;w=60, "day";q=100;w=86400"#;
    assert_eq!(
        draft_headers(&app).await,
        [policy, r#""api";a=1;w=30;r=1;t=30, "day";a=98;w=86400;r=98;t=86400"#]
    );
    assert_eq!(
        draft_headers(&app).await,
        [policy, r#""api";a=0;w=60;r=0;t=60, "day";a=96;w=86400;r=96;t=86400"#]
    );
    assert_eq!(
        draft_headers(&app).await,
        [policy, r#""api";a=0;w=30;r=0;t=30, "day";a=94;w=86400;r=94;t=86400"#]
    );
}

#[tokio::test(start_paused = true)]
async fn any_name_and_quota_make_a_valid_structured_field() {
    for (name, quota, policy) in [
        ("a\";q=9, \\\r\né%", Quota::fixed_window(1, SECOND), r#""a\";q=9, \\%0D%0A%C3%A9%25";q=1;w=1"#),
        ("brief", Quota::fixed_window(10, SECOND / 10), r#""brief";q=100;w=1"#),
        ("odd", Quota::fixed_window(10, SECOND * 3 / 2), r#""odd";q=13;w=2"#),
        ("vast", Quota::fixed_window(10_u64.pow(15), SECOND), r#""vast";q=999999999999999;w=1"#),
    ] {
        assert_eq!(draft_headers(&behind(layer(&Client::in_memory(), name, quota))).await[0], policy);
    }
}
