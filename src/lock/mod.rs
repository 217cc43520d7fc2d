//! Locks.
//!
//! `record` says what is stored, and `queue` is the protocol. `local`, `plan` and `pace` decide what
//! one client does for one name, and `session` does it. The rest are thin public types.

mod admin;
mod all;
mod election;
mod grant;
mod guard;
mod handle;
mod local;
mod named;
mod pace;
mod plan;
mod queue;
mod record;
mod reentry;
mod session;
mod status;

pub(crate) use admin::{is_garbage, is_garbage_child};
pub use election::{Election, Leader};
pub use guard::Guard;
pub use handle::Handle;
pub use named::{Lock, RwLock};
pub use record::Mode;
pub(crate) use record::TICKET_KIND;
pub(crate) use session::Registry;
pub use status::{Fence, Holder, Status, Waiter};
