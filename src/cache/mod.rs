//! A cache that processes share.

pub(crate) mod codec;
mod digest;
pub(crate) mod recent;

/// What all handles of one client have in common.
#[derive(Default)]
pub(crate) struct Shared {}
