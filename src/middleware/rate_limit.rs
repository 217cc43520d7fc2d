//! The tower layer that checks each request against a rate limiter, and answers 429 if it is refused.

use std::sync::Arc;

use http::header::{ACCESS_CONTROL_REQUEST_METHOD, ORIGIN, RETRY_AFTER};
use http::request::Parts;
use http::{Method, Request, Response, StatusCode};
use http_body::Body;
use tower::Service;

use super::ResponseBody;
use super::layer::{Extractor, service_items, service_of, take_ready};
use super::problem::{problem, problem_for};
use super::quota_headers::report;
use crate::Error;
use crate::idempotency::Attempt;
use crate::rate_limit::RateLimiter;

/// Passes on the requests that a [`RateLimiter`] admits.
///
/// | Request | Response |
/// |---|---|
/// | Admitted | The service's |
/// | Refused | 429, with `Retry-After` |
/// | Has no key | 400 |
/// | A CORS preflight, or [skipped](Self::skip_if) | The service's. It needs no key and takes no permit |
/// | The store cannot be reached | 503, unless the layer [fails open](Self::fail_open) |
///
/// The first two carry the IETF draft's `RateLimit` and `RateLimit-Policy`, which show the limiter's
/// name, and the older `RateLimit-Limit`, `RateLimit-Remaining` and `RateLimit-Reset`. Of several such
/// layers, each adds to the former, and the one with the fewest permits left sets the latter.
#[derive(Clone)]
pub struct RateLimitLayer {
    limiter: RateLimiter,
    key: Extractor,
    skip: Arc<dyn Fn(&Parts) -> bool + Send + Sync>,
    limits_preflights: bool,
    fails_open: bool,
}

impl RateLimitLayer {
    /// Limits each `key` by itself. Take it from what the caller cannot choose freely, such as
    /// the account that an outer layer has authenticated.
    pub fn new(limiter: RateLimiter, key: impl Fn(&Parts) -> Option<String> + Send + Sync + 'static) -> Self {
        let (key, skip) = (Extractor::new(key), Arc::new(|_: &Parts| false));
        Self { limiter, key, skip, limits_preflights: false, fails_open: false }
    }

    /// Also passes on, uncounted, the requests for which `skip` is true. Each call adds a rule.
    #[must_use]
    pub fn skip_if(self, skip: impl Fn(&Parts) -> bool + Send + Sync + 'static) -> Self {
        let earlier = self.skip;
        Self { skip: Arc::new(move |request| earlier(request) || skip(request)), ..self }
    }

    /// Treats CORS preflights as any other request. Anyone can send one, so use this if a costly
    /// handler answers `OPTIONS`.
    #[must_use]
    pub fn limit_preflights(self) -> Self {
        Self { limits_preflights: true, ..self }
    }

    /// Admits requests while the store is [unavailable](Error::Unavailable), with a warning through
    /// `tracing`. Other errors, such as bad credentials, are still a 500.
    #[must_use]
    pub fn fail_open(self) -> Self {
        Self { fails_open: true, ..self }
    }

    fn skips(&self, request: &Parts) -> bool {
        (!self.limits_preflights && is_preflight(request)) || (self.skip)(request)
    }
}

fn is_preflight(Parts { method, headers, .. }: &Parts) -> bool {
    method == Method::OPTIONS
        && headers.contains_key(ORIGIN)
        && headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD)
}

service_of!(RateLimitLayer, limiter, RateLimitService);

impl<S, In, Out> Service<Request<In>> for RateLimitService<S>
where
    S: Service<Request<In>, Response = Response<Out>, Future: Send> + Clone + Send + 'static,
    In: Send + 'static,
    Out: Body,
{
    service_items!(S, Out);

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (mut inner, limiter) = (take_ready(&mut self.inner), self.layer.limiter.clone());
        let (head, body) = request.into_parts();
        if self.layer.skips(&head) {
            let served = inner.call(Request::from_parts(head, body));
            return Box::pin(async move { Ok(served.await?.map(ResponseBody::unread)) });
        }
        let (key, fails_open) = (self.layer.key.find(&head), self.layer.fails_open);
        Box::pin(async move {
            let Some(key) = key else {
                return Ok(problem(
                    StatusCode::BAD_REQUEST,
                    "The request does not say whose rate limit applies.",
                ));
            };
            let decision = match limiter.check(key).await {
                Ok(decision) => decision,
                Err(error @ Error::Unavailable(_)) if fails_open => {
                    tracing::warn!(%error, "a request was admitted without its rate limit");
                    let mut response = inner.call(Request::from_parts(head, body)).await?;
                    response.extensions_mut().insert(error);
                    return Ok(response.map(ResponseBody::unread));
                }
                Err(error) => {
                    // The service never ran, so an idempotency layer outside this one may free its key.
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
            report(&limiter, &decision, response.headers_mut());
            Ok(response)
        })
    }
}
