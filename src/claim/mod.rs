//! A renewed claim on one record: who gets to run an idempotent operation, or a cache's loader.
//!
//! A [`Claimant`] reads the record until it answers the caller or can be claimed. The winner gets
//! a [`HeldClaim`], which is renewed until it ends by writing the record's next state. A client's
//! claimants of one record share their requests, in a [`Flight`].

mod claimant;
mod flight;
mod held;
mod key;
mod record;

pub(crate) use claimant::{ClaimOptions, Claimant, Found, LATE_GRANTS, MAX_POLL};
pub(crate) use flight::{Flight, Flights};
pub(crate) use held::HeldClaim;
pub(crate) use key::{scope_prefix, scoped_key, split_key};
pub(crate) use record::{
    Claim, ClaimWrites, Claimable, DEFAULT_LEASE, Interest, Retention, linger_after, time_left,
};
