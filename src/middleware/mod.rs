//! Tower layers for HTTP services: [`RateLimitLayer`] and [`IdempotencyLayer`].
//!
//! Both answer for themselves with `application/problem+json`, and add no error type, so axum takes
//! them as they are. A response made for an [`Error`](crate::Error) has it among its extensions.

mod body;
mod fingerprint;
mod idempotency;
mod layer;
mod problem;
mod quota_headers;
mod rate_limit;
mod replay;

pub use body::ResponseBody;
pub use fingerprint::json_fingerprint;
pub use idempotency::{IdempotencyLayer, IdempotencyService};
pub use rate_limit::{RateLimitLayer, RateLimitService};
