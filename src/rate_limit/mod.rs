//! Rate limits and expiring counters, exact across processes.
//!
//! ```
//! use std::time::Duration;
//! use datastore_lock::{Client, rate_limit::Quota};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> datastore_lock::Result<()> {
//! # let client = Client::in_memory();
//! let searches = client.rate_limiter("search", Quota::sliding_window(100, Duration::from_mins(1)));
//! let decision = searches.check("user:42").await?;
//! assert!(decision.is_admitted());
//! assert_eq!(decision.remaining(), 99);
//! # Ok(())
//! # }
//! ```

mod call;
mod counter;
mod decision;
mod dispatch;
mod driver;
mod engine;
mod last_seen;
mod limiter;
mod meters;
mod named;
mod quota;
#[cfg(test)]
mod tests;
mod turns;
mod usage;

pub use counter::{Count, Counter};
pub use decision::Decision;
pub use limiter::RateLimiter;
pub use quota::Quota;
pub(crate) use usage::{KIND, is_garbage};
