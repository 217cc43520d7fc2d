//! Access to the database, for all the primitives.
//!
//! [`Store`] is the four operations that a back end (Datastore, Redis or memory) provides. [`Link`] wraps
//! one with timeouts, retries and batching. On top of that, [`Link::update`] is the compare-and-swap loop
//! through which every record of the crate changes, and [`Transaction`] buffers a caller's own entities.

mod batch;
#[cfg(test)]
mod conformance;
mod contract;
pub(crate) mod datastore;
mod decision;
#[cfg(test)]
pub(crate) mod fixtures;
mod health;
mod lanes;
mod link;
mod memory;
mod pending;
mod query;
mod receipt;
mod record;
#[cfg(feature = "redis")]
pub(crate) mod redis;
mod retry;
mod throttle;
mod transaction;
mod update;
mod write;

pub(crate) use contract::Answer;
pub use contract::{
    Committed, Expect, Failure, Page, Range, Reading, Scope, Store, StoreError, Stored, Write,
};
pub(crate) use decision::{Change, Decision, Edit, View};
pub(crate) use link::{Link, Observer, Reads};
pub use memory::MemoryStore;
pub(crate) use query::{Paging, Row};
pub(crate) use receipt::{RECEIPT_KIND, Receipt};
pub(crate) use record::{
    Cell, EXPIRE_AT, FORMAT_PROPERTY, Record, Stamp, WRITTEN_AT, Written, decode_state, encode_state,
    is_newer_format, later, millis, since,
};
pub(crate) use retry::{Timeouts, Urgency};
pub use transaction::Transaction;
pub(crate) use update::{Update, Updated};

pub(crate) use crate::entity::{Entity, Id, Key, Property, Query, Value};
