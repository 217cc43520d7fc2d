//! Distributed locks on Google Cloud Datastore.
#![forbid(unsafe_code)]

mod builder;
pub mod cache;
mod claim;
mod client;
mod error;
mod host;
pub mod idempotency;
mod lease;
mod limits;
mod lock;
pub mod maintenance;
#[cfg(feature = "tower")]
pub mod middleware;
pub mod rate_limit;
#[cfg(feature = "redis")]
mod redis;
mod store;
mod telemetry;
#[cfg(feature = "testing")]
pub mod testing;

pub use builder::*;
pub use client::Client;
pub use error::{Error, Result};
pub use jiff::Timestamp;
pub use lease::LossReason;
pub use lock::*;
#[cfg(feature = "redis")]
pub use redis::Redis;
pub use store::{Entity, FromValue, Id, Key, Property, Transaction, Value};
