//! Stores and faults for tests: what does a handler do when a reply is lost or its process dies,
//! and what does it cost?
//!
//! A [`MemoryStore`] stands for the database, and a [`FaultyStore`] for one process's way to it.
//! A [`TimedStore`] between them makes the database as slow as it is in production.

mod fault;
mod faulty;
mod process;
mod timed;
mod timing;

use std::sync::Arc;

pub use fault::{Fault, Request};
pub use faulty::{FaultyStore, Usage};
pub use timed::TimedStore;
pub use timing::Timing;
use tokio::task::JoinHandle;

use crate::Client;
use crate::client::Settings;
pub use crate::host::Clock;
pub use crate::store::{
    Committed, Expect, Failure, MemoryStore, Page, Range, Reading, Scope, Store, StoreError, Stored, Write,
};

type Answer<T> = Result<T, StoreError>;

/// A client that takes all its times from `clock` and all its randomness from `seed`. Its owner is
/// `client-{seed}`.
///
/// Clients of one database need different seeds, or they take each other's writes for their own.
pub fn client(store: impl Store, clock: impl Clock, seed: u64) -> Client {
    let settings = Settings { owner: format!("client-{seed}"), seed, ..Settings::default() };
    Client::assemble(Arc::new(store), Arc::new(clock), settings)
}

/// The answer to a request that is served on a task of its own, so that it outlives its caller.
async fn answer_of<T>(served: JoinHandle<Answer<T>>) -> Answer<T> {
    match served.await.map_err(|error| error.try_into_panic()) {
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        Err(Err(_)) => Err(StoreError::new(Failure::Unanswered, "the runtime shut down")),
        Ok(answer) => answer,
    }
}
