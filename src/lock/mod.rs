//! Locks. `state` is the protocol, `engine` runs it, and the rest are thin public types.

mod admin;
mod all;
mod election;
mod engine;
mod guard;
mod handle;
mod knock;
mod named;
mod pace;
mod record;
mod reentry;
mod state;
mod status;

pub use election::{Election, Leader};
pub(crate) use engine::Registry;
pub use guard::Guard;
pub use handle::Handle;
pub use named::{Lock, RwLock};
pub(crate) use record::is_garbage;
pub use state::Mode;
pub use status::{Fence, Holder, Status, Waiter};
