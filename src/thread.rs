//! The thread on which a connected client renews leases, keeps timers and talks to its servers.
//!
//! Callers' code never runs on it. So nothing that they do can hold up a renewal, and the futures
//! that they await need no runtime of their own.

use std::future::poll_fn;
use std::panic::resume_unwind;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, spawn_blocking};
use tracing::instrument::WithSubscriber;

use crate::{Error, Result};

const NAME: &str = "datastore-lock";

/// So many that callers' blocking work never keeps a name lookup, and so a renewal, waiting.
const MAX_BLOCKING: usize = 1 << 20;

/// The thread ends when the last clone of this is dropped.
#[derive(Clone)]
pub(crate) struct Thread(Arc<Running>);

struct Running {
    runtime: Handle,
    _stop: oneshot::Sender<()>,
}

impl Thread {
    pub(crate) fn start() -> Result<Self> {
        let failed = |cause| Error::Unavailable(format!("cannot start the client's thread: {cause}").into());
        let runtime = Builder::new_current_thread()
            .enable_all()
            .thread_name(NAME)
            .max_blocking_threads(MAX_BLOCKING)
            .build()
            .map_err(failed)?;
        let (handle, (stop, stopped)) = (runtime.handle().clone(), oneshot::channel());
        let serve = move || {
            let _ = runtime.block_on(stopped);
            // A name lookup that hangs must not keep the thread.
            runtime.shutdown_background();
        };
        std::thread::Builder::new().name(NAME.to_owned()).spawn(serve).map_err(failed)?;
        Ok(Self(Arc::new(Running { runtime: handle, _stop: stop })))
    }

    pub(crate) fn spawn<F>(&self, work: F) -> JoinHandle<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        self.0.runtime.spawn(work.with_current_subscriber())
    }

    /// Has this thread drive the timers, sockets and tasks that `work` starts, whoever polls it.
    pub(crate) fn drive<T: 'static>(&self, mut work: BoxFuture<'static, T>) -> BoxFuture<'static, T> {
        let thread = self.clone();
        Box::pin(poll_fn(move |context| {
            let _entered = thread.0.runtime.enter();
            work.as_mut().poll(context)
        }))
    }
}

/// The output of a task, or `None` if its runtime shut down under it. Its panic is passed on.
pub(crate) async fn join<T>(task: JoinHandle<T>) -> Option<T> {
    task.await.map_err(|error| error.try_into_panic().map(resume_unwind)).ok()
}

/// Runs a caller's code, which may block, beside the client's thread. Dropping the future stops it.
pub(crate) async fn aside<F>(start: impl FnOnce() -> F + Send + 'static) -> Option<F::Output>
where
    F: Future<Output: Send + 'static>,
{
    let (_wanted, dropped) = oneshot::channel::<()>();
    let run = move || {
        Handle::current().block_on(async {
            tokio::select! {
                output = start() => Some(output),
                _ = dropped => None,
            }
        })
    };
    join(spawn_blocking(run)).await?
}
