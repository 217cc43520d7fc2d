//! Rate limits and expiring counters.

/// What all the limiters and counters of one client share.
#[derive(Default)]
pub(crate) struct Registry {}
