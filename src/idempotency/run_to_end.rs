//! Lets an operation outlive the request that began it.

use tokio::runtime::Handle;
use tracing::Instrument;

use super::Idempotency;
use crate::Result;
use crate::error::runtime_gone;
use crate::thread::join;

impl Idempotency {
    /// Runs `work` as a task of the caller's tokio runtime, so that it goes on if this future is dropped,
    /// and [`Client::shutdown`](crate::Client::shutdown) waits for it. Without a runtime it runs in place.
    ///
    /// # Errors
    ///
    /// [`Error::OutcomeUnknown`](crate::Error::OutcomeUnknown) if the runtime shuts down first.
    pub async fn run_to_end<F>(&self, work: F) -> Result<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let shutdown_guard = self.client.link.host.delay_shutdown();
        let work = async move {
            let _shutdown_guard = shutdown_guard;
            work.await
        };
        // It is the caller's code, so it stays off the client's thread.
        let Ok(runtime) = Handle::try_current() else { return Ok(work.await) };
        join(runtime.spawn(work.in_current_span())).await.ok_or_else(runtime_gone)
    }
}
