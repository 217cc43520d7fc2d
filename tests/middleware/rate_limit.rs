//! The rate-limit layer.

use axum::Router;
use axum::http::Request;
use axum::routing::post;
use datastore_lock::middleware::RateLimitLayer;
use datastore_lock::rate_limit::Quota;
use datastore_lock::{Client, Error};
use tokio::time::sleep;

use crate::support::{Target, on_all_stores, on_emulators};
use crate::{SECOND, post_as, send, user};

on_all_stores!(instances_share_each_callers_quota);
on_emulators!(a_store_failure_is_503_and_shows_the_caller_nothing);

fn app(client: &Client, quota: Quota) -> Router {
    let layer = RateLimitLayer::new(client.rate_limiter("api", quota), user);
    Router::new().route("/", post(async || "served")).layer(layer)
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
    assert!(matches!(response.extensions().get(), Some(Error::Unavailable(_))));
}
