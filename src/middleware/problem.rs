//! The responses that the layers make themselves, as RFC 9457 problem details.

use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, Response, StatusCode};

use super::ResponseBody;
use crate::Error;

pub(super) fn problem<B: http_body::Body>(status: StatusCode, detail: &str) -> Response<ResponseBody<B>> {
    let json = serde_json::json!({ "title": status.canonical_reason(), "status": status.as_u16(), "detail": detail });
    let mut response = Response::new(ResponseBody::full(json.to_string().into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/problem+json"));
    response
}

/// An error's own text names keys and servers, so the caller never sees it.
pub(super) fn problem_for<B: http_body::Body>(error: Error) -> Response<ResponseBody<B>> {
    let (status, detail) = match &error {
        Error::InProgress { .. } => {
            (StatusCode::CONFLICT, "A request with this Idempotency-Key is in progress.")
        }
        Error::PayloadMismatch { .. } => (
            StatusCode::UNPROCESSABLE_ENTITY,
            "This Idempotency-Key was used with another method, URL or body.",
        ),
        Error::ResultNotStored { .. } => {
            (StatusCode::GONE, "The request was completed, but its response is not stored.")
        }
        Error::Interrupted { .. } => (
            StatusCode::INTERNAL_SERVER_ERROR,
            "A request with this Idempotency-Key was interrupted. It cannot run again until an operator has checked it.",
        ),
        Error::Unavailable(_) | Error::OutcomeUnknown(_) | Error::Lost { .. } => {
            (StatusCode::SERVICE_UNAVAILABLE, "The server cannot reach its database.")
        }
        _ => (StatusCode::INTERNAL_SERVER_ERROR, "The server cannot use its database."),
    };
    if status.is_server_error() {
        tracing::error!(%error, status = status.as_u16(), "a layer could not serve a request");
    }
    let mut response = problem(status, detail);
    if matches!(status, StatusCode::CONFLICT | StatusCode::SERVICE_UNAVAILABLE) {
        response.headers_mut().insert(RETRY_AFTER, 1.into());
    }
    response.extensions_mut().insert(error);
    response
}
