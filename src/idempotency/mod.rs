//! Runs an operation once for a key. Later and concurrent calls get its stored result.
//!
//! ```
//! use datastore_lock::idempotency::IfInterrupted;
//! use datastore_lock::{Client, Error};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Error> {
//! let emails = Client::in_memory().idempotency("emails");
//! for replay in [false, true] {
//!     let send = async |_: &_| Ok::<_, Error>("message-1".to_owned());
//!     let sent = emails.key("welcome:42").run(IfInterrupted::Refuse, send).await?;
//!     assert_eq!((sent.is_replay(), sent.value().as_str()), (replay, "message-1"));
//! }
//! # Ok(()) }
//! ```

mod attempt;
mod call;
mod fast;
mod forget;
mod locked;
mod operation;
mod record;
#[cfg(feature = "redis")]
mod redis_copy;
mod run_to_end;
mod scope;
mod seen;
mod status;

pub use attempt::{Attempt, Outcome, Running};
pub use operation::{Begun, Idempotent, Operation};
pub use record::IfInterrupted;
pub(crate) use record::{KIND, is_garbage};
pub use scope::Idempotency;
pub use status::{Interruptions, Resolution, State, Status};
