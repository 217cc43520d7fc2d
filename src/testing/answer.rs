//! Awaits a simulated request that runs on a task of its own, so that it is carried out even if its
//! caller gives up, as on a real server.

use tokio::task::JoinHandle;

use crate::store::{Answer, Failure, StoreError};
use crate::thread::join;

/// The answer to a request that is `served` on a task of its own.
pub(super) async fn answer_of<T>(served: JoinHandle<Answer<T>>) -> Answer<T> {
    join(served).await.unwrap_or_else(|| Err(StoreError::new(Failure::Unanswered, "the runtime shut down")))
}
