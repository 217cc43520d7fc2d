//! The layer that answers 429.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::header::RETRY_AFTER;
use http::request::Parts;
use http::{HeaderMap, HeaderName, Request, Response, StatusCode};
use http_body::Body;
use tower::{Layer, Service};

use super::problem::{problem, problem_for};
use super::{Extractor, ResponseBody, take_ready};
use crate::idempotency::Attempt;
use crate::rate_limit::{Decision, RateLimiter};

const LIMIT: HeaderName = HeaderName::from_static("ratelimit-limit");
const REMAINING: HeaderName = HeaderName::from_static("ratelimit-remaining");
const RESET: HeaderName = HeaderName::from_static("ratelimit-reset");

/// Passes on the requests that a [`RateLimiter`] admits.
///
/// | Request | Response |
/// |---|---|
/// | Admitted | The service's |
/// | Refused | 429, with `Retry-After` |
/// | Has no key | 400 |
/// | The store cannot be reached | 503 |
///
/// The first two carry `RateLimit-Limit`, `RateLimit-Remaining` and `RateLimit-Reset`, in seconds.
/// Of several such layers, the one with the fewest permits left sets them.
#[derive(Clone)]
pub struct RateLimitLayer {
    limiter: RateLimiter,
    key: Extractor,
}

impl RateLimitLayer {
    /// Limits each `key` by itself. Take it from what the caller cannot choose freely, such as
    /// the account that an outer layer has authenticated.
    pub fn new(limiter: RateLimiter, key: impl Fn(&Parts) -> Option<String> + Send + Sync + 'static) -> Self {
        Self { limiter, key: Extractor(Arc::new(key)) }
    }
}

impl<S> Layer<S> for RateLimitLayer {
    type Service = RateLimitService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        RateLimitService { layer: self.clone(), inner }
    }
}

impl fmt::Debug for RateLimitLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RateLimitLayer").field(&self.limiter).finish()
    }
}

/// A service behind a [`RateLimitLayer`].
#[derive(Clone, Debug)]
pub struct RateLimitService<S> {
    layer: RateLimitLayer,
    inner: S,
}

impl<S, In, Out> Service<Request<In>> for RateLimitService<S>
where
    S: Service<Request<In>, Response = Response<Out>, Future: Send> + Clone + Send + 'static,
    In: Send + 'static,
    Out: Body,
{
    type Response = Response<ResponseBody<Out>>;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Self::Response, S::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (mut inner, limiter) = (take_ready(&mut self.inner), self.layer.limiter.clone());
        let (head, body) = request.into_parts();
        let key = self.layer.key.find(&head);
        Box::pin(async move {
            let Some(key) = key else {
                return Ok(problem(
                    StatusCode::BAD_REQUEST,
                    "The request does not say whose rate limit applies.",
                ));
            };
            let decision = match limiter.check(key).await {
                Ok(decision) => decision,
                Err(error) => {
                    // For an idempotency layer outside this one.
                    head.extensions.get::<Attempt>().inspect(|attempt| attempt.nothing_happened());
                    return Ok(problem_for(error));
                }
            };
            let mut response = if decision.is_admitted() {
                inner.call(Request::from_parts(head, body)).await?.map(ResponseBody::unread)
            } else {
                let mut refusal = problem(StatusCode::TOO_MANY_REQUESTS, "The rate limit is used up.");
                refusal.headers_mut().insert(RETRY_AFTER, decision.retry_after_secs().into());
                refusal
            };
            report(&decision, response.headers_mut());
            Ok(response)
        })
    }
}

fn report(decision: &Decision, headers: &mut HeaderMap) {
    let reported = headers.get(REMAINING).and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
    if reported.is_none_or(|remaining| decision.remaining() < remaining) {
        headers.insert(LIMIT, decision.limit().into());
        headers.insert(REMAINING, decision.remaining().into());
        headers.insert(RESET, decision.reset_secs().into());
    }
}
