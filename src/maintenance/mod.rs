//! Looking after a database: checking that it keeps the promises that locks rest on, and removing
//! expired records.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> datastore_lock::Result<()> {
//! let client = datastore_lock::Client::in_memory();
//! assert!(client.doctor().await.passed());
//!
//! for tally in client.gc().dry_run(true).run(|_progress| {}).await? {
//!     println!("{}: {} of {} have expired", tally.kind, tally.expired, tally.scanned);
//! }
//! # Ok(())
//! # }
//! ```

mod doctor;
mod gc;
mod problem;
mod report;
mod scratch;

pub use gc::{Gc, Tally};
pub use report::{Check, Latency, Report, Verdict};
