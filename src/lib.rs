//! Distributed locks on Google Cloud Datastore and, on the same database, [`idempotency`],
//! [schedules](schedule), [rate limits](rate_limit) and a [`cache`].
//!
//! Start with a [`Client`]. It names a [`Lock`], and taking that gives a [`Guard`].
//!
//! ```
//! use datastore_lock::{Client, Entity, Error, Key};
//!
//! # #[tokio::main] async fn main() -> Result<(), Error> {
//! let client = Client::in_memory(); // in a service: Client::from_env().await?
//! let key = Key::new("User", 42);
//!
//! // The write lands in the commit that releases the lock, or not at all.
//! client.mutex("user/42").transact(async |tx| {
//!     let mut user = tx.get(&key).await?.unwrap_or_else(|| Entity::new(key.clone()));
//!     user.set("points", user.get::<i64>("points")?.unwrap_or(0) + 10);
//!     tx.put(user);
//!     Ok::<_, Error>(())
//! }).await?;
//!
//! client.shutdown().await;
//! # Ok(()) }
//! ```
//!
//! A connected client has a thread of its own, so its futures work on any executor. It has been
//! tested on Google's emulators, and never on production Datastore; [`Client::doctor`] checks a
//! real project. The [manual] has a page for each topic, and [recipes](manual::recipes) to
//! start from.
#![forbid(unsafe_code)]

mod builder;
pub mod cache;
mod claim;
mod client;
mod codec;
mod data;
mod entity;
mod error;
mod hash;
mod host;
pub mod idempotency;
mod lease;
mod limits;
mod lock;
mod lock_status;
mod lru;
pub mod maintenance;
#[cfg(any(doc, doctest))]
pub mod manual;
#[cfg(feature = "tower")]
pub mod middleware;
mod nesting;
mod outage;
pub mod rate_limit;
#[cfg(feature = "redis")]
mod redis;
pub mod schedule;
mod store;
mod telemetry;
#[cfg(feature = "testing")]
pub mod testing;
mod thread;

pub use builder::*;
pub use client::Client;
pub use data::Results;
pub use entity::{Entity, FromValue, Id, IntoValue, Key, Op, Property, Query, Value, timestamp, unindexed};
pub use error::{Cause, Error, LossReason, Result};
pub use jiff::Timestamp;
pub use lease::LossSignal;
pub use lock::{Election, Guard, Handle, Leader, Lock, Renewal, RwLock};
pub use lock_status::{Fence, Holder, Mode, Status, Waiter};
#[cfg(feature = "redis")]
pub use redis::Redis;
pub use store::Transaction;
