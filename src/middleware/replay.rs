//! Stores an HTTP response without its secrets and per-connection headers, and rebuilds it for a repeated
//! request.

use bytes::Bytes;
use http::header::CONNECTION;
use http::response::Parts;
use http::{HeaderName, HeaderValue, Response, StatusCode};
use http_body::Body;
use serde::{Deserialize, Serialize};

use super::ResponseBody;
use super::problem::problem;

/// With its headers, this fits into one stored result.
pub(super) const MAX_STORED_BODY: usize = 950_000;
const REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");
/// These hold credentials, or describe one connection or one moment.
const NEVER_STORED: [&str; 17] = [
    "authentication-info",
    "authorization",
    "connection",
    "content-length",
    "cookie",
    "date",
    "keep-alive",
    "ratelimit",
    "ratelimit-limit",
    "ratelimit-policy",
    "ratelimit-remaining",
    "ratelimit-reset",
    "set-cookie",
    "set-cookie2",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

#[derive(Serialize, Deserialize)]
pub(super) struct StoredResponse {
    status: u16,
    headers: Vec<(String, Bytes)>,
    /// `None` if it was too large, or broke off.
    body: Option<Bytes>,
}

impl StoredResponse {
    pub(super) fn new(head: &Parts, body: Option<Bytes>) -> Self {
        let connection = head.headers.get_all(CONNECTION).iter().filter_map(|value| value.to_str().ok());
        let hop_by_hop: Vec<_> = connection.flat_map(|names| names.split(',')).map(str::trim).collect();
        let is_stored = |(name, value): &(&HeaderName, &HeaderValue)| {
            let mut dropped = NEVER_STORED.iter().chain(&hop_by_hop);
            !value.is_sensitive() && !dropped.any(|dropped| dropped.eq_ignore_ascii_case(name.as_str()))
        };
        let headers = (head.headers.iter().filter(is_stored))
            .map(|(name, value)| (name.to_string(), Bytes::copy_from_slice(value.as_bytes())));
        Self { status: head.status.as_u16(), headers: headers.collect(), body }
    }

    pub(super) fn replay<B: Body>(self) -> Response<ResponseBody<B>> {
        let Some(body) = self.body else {
            let detail = format!(
                "The request was completed with status {}, but its response was too large to store, or broke off.",
                self.status
            );
            return problem(StatusCode::GONE, &detail);
        };
        let headers = self.headers.iter();
        let response =
            headers.fold(Response::builder(), |response, (name, value)| response.header(name, &value[..]));
        (response.status(self.status).header(REPLAYED, "true").body(ResponseBody::full(body)))
            .unwrap_or_else(|_| problem(StatusCode::INTERNAL_SERVER_ERROR, "The stored response is damaged."))
    }
}
