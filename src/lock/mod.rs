//! Locks.
use std::sync::Arc;
pub(crate) struct Registry {
    pub(crate) address: String,
}
impl Registry {
    pub(crate) fn new(_: Arc<crate::store::Link>, _: String, _: String, address: String) -> Arc<Self> {
        Arc::new(Self { address })
    }
}
/// A lock's state.
#[derive(Clone, Debug)]
pub struct Status;
impl std::fmt::Display for Status {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("busy")
    }
}
