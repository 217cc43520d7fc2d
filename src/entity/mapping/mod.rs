//! Converts between serde types and entities.
//!
//! | Files | Job |
//! |---|---|
//! | `ser`, `de` | A struct to properties, and back |
//! | `save` | Writes a struct over a stored entity, and checks that it reads back |
//! | `merge`, `matching`, `settings` | What that keeps: properties, the elements of lists, and index settings |

mod de;
mod error;
#[cfg(test)]
mod fixtures;
mod matching;
mod merge;
mod save;
mod ser;
mod settings;
#[cfg(test)]
mod tests;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize, Serializer};

use super::{Entity, Key};
use crate::Result;
use error::{Mapped, MappingError};

/// Keeps a field out of the indexes: `#[serde(serialize_with = "datastore_lock::unindexed")]`.
///
/// Other formats, such as JSON, see the field as it is.
pub fn unindexed<T: Serialize + ?Sized, S: Serializer>(value: &T, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_newtype_struct(ser::UNINDEXED_MARK, value)
}

/// Stores a field that serializes as RFC 3339 text, such as chrono's `DateTime`, as a timestamp:
/// `#[serde(serialize_with = "datastore_lock::timestamp")]`. It also takes an option or a list of those.
///
/// A [`Timestamp`](crate::Timestamp) does not need this.
pub fn timestamp<T: Serialize + ?Sized, S: Serializer>(value: &T, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_newtype_struct(ser::TIMESTAMP_MARK, value)
}

impl Entity {
    /// A new entity with a property for each field of `value`.
    ///
    /// To change a stored one, use [`merge`](Self::merge), which keeps the properties that `value` lacks.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid), naming the property, if Datastore cannot hold a field.
    pub fn encode<T: Serialize + ?Sized>(key: Key, value: &T) -> Result<Self> {
        let empty = Self::new(key);
        empty.succeeded_by(ser::to_entity(value))
    }

    /// The entity as a `T`. A field that is renamed to `__key__` gets the key.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid), naming the property, if a value does not fit its field.
    pub fn decode<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        de::from_entity(self, None).map_err(|error| error.into_error("read", self))
    }

    /// Writes the fields of `value` over their properties. What a `T` does not read stays as it is,
    /// at any depth, and so do index settings.
    ///
    /// ```
    /// use datastore_lock::{Entity, Key};
    ///
    /// #[derive(serde::Serialize, serde::Deserialize)]
    /// struct Points { points: u32 }
    ///
    /// let mut user = Entity::new(Key::new("User", 42));
    /// user.set("points", 10).set("name", "Ada");
    /// let Points { points } = user.decode()?;
    /// user.merge(&Points { points: points + 5 })?;
    /// assert_eq!(user.get::<i64>("points")?, Some(15));
    /// assert_eq!(user.get::<String>("name")?.unwrap(), "Ada");
    /// # Ok::<(), datastore_lock::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`encode`](Self::encode). The entity is then unchanged.
    pub fn merge<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Result<()> {
        *self = self.succeeded_by(ser::to_entity(value).and_then(|new| save::onto::<T>(self, new)))?;
        Ok(())
    }

    /// `next` under this entity's key, if Datastore can hold it.
    fn succeeded_by(&self, next: Mapped<Self>) -> Result<Self> {
        let refuse = |error: MappingError| error.into_error("write", self);
        let mut next = next.map_err(refuse)?;
        if let (Some(own), Some(field)) = (&self.key, &next.key) {
            // Only a client knows which namespace goes without saying.
            let namespaces = own.namespace().zip(field.namespace());
            if own.path != field.path || namespaces.is_some_and(|(own, field)| own != field) {
                return Err(refuse(MappingError::new(format_args!(
                    "its field `__key__` is another key, {field}"
                ))));
            }
        }
        next.key = self.key.clone().or(next.key);
        next.check().map(|()| next)
    }
}
