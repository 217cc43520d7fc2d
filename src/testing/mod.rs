//! Stores and faults for tests: what does a handler do when a reply is lost or its process dies,
//! and what does it cost?
//!
//! A [`MemoryStore`] stands for the database, and a [`FaultyStore`] for one process's way to it.
//! A [`TimedStore`] between them makes the database as slow as it is in production.

mod answer;
mod client;
mod fault;
mod faulty;
mod process;
mod timed;
mod timing;

pub use client::client;
pub use fault::{Fault, Request};
pub use faulty::{FaultyStore, Usage};
pub use timed::TimedStore;
pub use timing::Timing;

pub use crate::host::Clock;
pub use crate::store::{
    Committed, Expect, Failure, MemoryStore, Page, Range, Reading, Scope, Store, StoreError, Stored, Write,
};
