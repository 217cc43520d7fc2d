//! Locks.
//!
//! `record` says what is stored. The protocol is `queue`, for what may be written, and `settle`, for
//! when a guard starts and ends. Around them, `local` is one client's state for one name, with its
//! `callers`; `learn` keeps that up to date, and `plan`, `look` and `pace` choose its requests. None
//! of these does I/O: that is `session`. The rest are the public types.

mod admin;
mod all;
mod any;
mod callers;
mod election;
mod grant;
mod guard;
mod handle;
mod learn;
mod local;
mod look;
mod named;
mod pace;
mod plan;
mod queue;
mod record;
mod reentry;
mod session;
mod settle;
mod status;

pub(crate) use admin::{is_garbage, is_garbage_child};
pub use election::{Election, Leader};
pub use guard::Guard;
pub use handle::{Handle, Renewal};
pub use named::{Lock, RwLock};
pub use record::Mode;
pub(crate) use record::TICKET_KIND;
pub(crate) use session::Registry;
pub use status::{Fence, Holder, Status, Waiter};
