//! A client whose clock and randomness a test controls.

use std::sync::Arc;

use crate::Client;
use crate::client::Settings;
use crate::host::Clock;
use crate::store::Store;

/// A client that takes all its times from `clock` and all its randomness from `seed`. Its owner is
/// `client-{seed}`.
///
/// Clients of one database need different seeds, or they take each other's writes for their own.
pub fn client(store: impl Store, clock: impl Clock, seed: u64) -> Client {
    let settings = Settings { owner: format!("client-{seed}"), seed, ..Settings::default() };
    Client::assemble(Arc::new(store), Arc::new(clock), settings)
}
