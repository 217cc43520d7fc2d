//! Running an operation once.

/// What all handles of one client have in common.
#[derive(Default)]
pub(crate) struct Shared {}
