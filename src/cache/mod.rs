//! A shared cache.

/// What all handles of one client have in common.
#[derive(Default)]
pub(crate) struct Shared {}
