//! The tower layers under axum, and the payments example as real processes.

#[path = "../support/mod.rs"]
mod support;

mod idempotency;
mod payments;
mod rate_limit;

use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::request::{Builder, Parts};
use axum::http::{Request, Response};
use http_body_util::BodyExt;
use tower::ServiceExt;

const SECOND: Duration = Duration::from_secs(1);

fn user(request: &Parts) -> Option<String> {
    Some(request.headers.get("x-user")?.to_str().ok()?.to_owned())
}

fn post_as(user: &str) -> Builder {
    Request::post("/").header("x-user", user)
}

async fn send(app: &Router, request: Builder, body: impl Into<Body>) -> Response<String> {
    let (head, body) = app.clone().oneshot(request.body(body.into()).unwrap()).await.unwrap().into_parts();
    Response::from_parts(head, String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap())
}
