//! Distributed locks: mutexes, read-write locks, semaphores, sets of names and elections.
//!
//! | Files | Job |
//! |---|---|
//! | `record` | What is stored |
//! | `queue`, `reconcile` | The protocol: what may be written, and when a guard starts and ends |
//! | `state`, `callers`, `replies` | What one client knows of one name, and how the store's answers change that |
//! | `plan`, `fetch`, `pace` | What it writes and reads next, and when |
//! | `session` | The task that sends those requests. The files above do no I/O |
//! | `grant`, `all`, `any`, `reentry` | A caller's way to a guard |
//! | `named`, `guard`, `handle`, `election`, `admin`, `status` | The public API |

mod admin;
mod all;
mod any;
mod callers;
mod election;
mod fetch;
mod grant;
mod guard;
mod handle;
mod named;
mod pace;
mod plan;
mod queue;
mod reconcile;
mod record;
mod reentry;
mod replies;
mod session;
mod state;
mod status;

pub(crate) use admin::{is_garbage, is_garbage_child};
pub use election::{Election, Leader};
pub use guard::Guard;
pub use handle::{Handle, Renewal};
pub use named::{Lock, RwLock};
pub(crate) use record::TICKET_KIND;
pub(crate) use session::Registry;
