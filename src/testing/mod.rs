//! Stores for tests.

pub use crate::host::Clock;
pub use crate::store::{
    Committed, Expect, Failure, MemoryStore, Page, Range, Reading, Store, StoreError, Stored, Write,
};
