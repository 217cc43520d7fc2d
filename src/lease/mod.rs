//! What locks, claims and limiters have in common: leases, work that stops when one ends, and one
//! queue for each key in a client.

mod deadline;
mod per_key;
mod signal;

pub(crate) use deadline::{Lease, lease_too_short};
pub(crate) use per_key::PerKey;
pub use signal::LossSignal;
