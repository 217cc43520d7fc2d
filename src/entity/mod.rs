//! The users' data model: entities, their keys and values, and queries. Nothing here does I/O.

mod check;
mod convert;
mod index;
mod key;
mod key_text;
mod mapping;
mod query;
mod value;

pub use convert::{FromValue, IntoValue};
pub(crate) use index::Position;
pub(crate) use key::KEY_PROPERTY;
pub use key::{Id, Key};
pub use mapping::{timestamp, unindexed};
pub use query::{Op, Query};
pub use value::{Entity, Property, Value};
