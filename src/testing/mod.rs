//! Stores and faults for tests: what does a handler do when a reply is lost or its process dies,
//! and what does it cost?
//!
//! A [`MemoryStore`] stands for the database, and a [`FaultyStore`] for one process's way to it.

mod fault;
mod faulty;
mod process;

use std::sync::Arc;

pub use fault::{Fault, Request};
pub use faulty::{FaultyStore, Usage};

use crate::Client;
use crate::client::Settings;
pub use crate::host::Clock;
pub use crate::store::{
    Committed, Expect, Failure, MemoryStore, Page, Range, Reading, Store, StoreError, Stored, Write,
};

/// A client that takes all its times from `clock` and all its randomness from `seed`. Its owner is
/// `client-{seed}`.
///
/// Clients of one database need different seeds, or they take each other's writes for their own.
pub fn client(store: impl Store, clock: impl Clock, seed: u64) -> Client {
    let settings = Settings { owner: format!("client-{seed}"), seed, ..Settings::default() };
    Client::assemble(Arc::new(store), Arc::new(clock), settings)
}
