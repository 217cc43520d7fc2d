//! Serde types as entities.

mod de;
mod error;
mod fields;
mod matching;
mod merge;
mod ser;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize, Serializer};

use super::{Entity, Key};
use crate::Result;
use error::MappingError;
use matching::differences;

const CHANGED_BY_THE_REST: &str =
    "what is stored there besides would change its value; `remove` the property first to replace it whole";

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
        de::from_entity(self).map_err(|error| error.into_error("read", self))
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
        *self = self.succeeded_by(ser::to_entity(value).and_then(|new| self.merged::<T>(new)))?;
        Ok(())
    }

    fn merged<T: Serialize + DeserializeOwned>(&self, new: Self) -> Result<Self, MappingError> {
        let as_read = |entity: &Self| ser::to_entity(&de::from_entity::<T>(entity)?);
        if self.properties.is_empty() {
            return merge::entities(self.clone(), &Self::embedded(), new);
        }
        if let Ok(mut read) = as_read(self) {
            // A field that is only written says nothing by being unchanged: it always replaces its property.
            let (names, mut written) = (fields::read_by::<T>(), Self::embedded());
            for (name, property) in &new.properties {
                if names.is_some_and(|names| !names.contains(&name.as_str())) {
                    written.properties.insert(name.clone(), property.clone());
                    read.properties.insert(name.clone(), property.clone());
                }
            }
            let merged = merge::entities(merge::overwritten(self.clone(), &written), &read, new.clone())?;
            // With an alias, for one, the old name would stay beside the new.
            let read_back = as_read(&merged).map_err(MappingError::unreadable)?;
            let mut changed: BTreeSet<_> = differences(&read_back, &new).cloned().collect();
            // A field that does not read all that it writes differs anyway.
            if !changed.is_empty() {
                let Ok(alone) = as_read(&new) else { return Ok(merged) };
                differences(&alone, &new).for_each(|name| _ = changed.remove(name));
            }
            return match changed.first() {
                Some(name) => Err(MappingError::new(CHANGED_BY_THE_REST).unreadable().in_property(name)),
                None => Ok(merged),
            };
        }
        // No `T` was read from this, as when a field is new. A field is replaced whole if what is kept
        // inside it would change its meaning, as a second variant of an enum does.
        let mut next = merge::overwritten(self.clone(), &new);
        let read = as_read(&next).map_err(MappingError::unreadable)?;
        next.properties
            .retain(|name, _| new.properties.contains_key(name) || !read.properties.contains_key(name));
        let meant = as_read(&next).map_err(MappingError::unreadable)?;
        let careful = merge::entities(self.clone(), &merge::restricted(self, &new), new)?;
        let means_the_same =
            |entity: &Self| as_read(entity).is_ok_and(|read| differences(&read, &meant).next().is_none());
        let mut all = next.clone();
        let kept = careful.properties.iter().filter(|(name, _)| next.properties.contains_key(*name));
        all.properties.extend(kept.map(|(name, property)| (name.clone(), property.clone())));
        if means_the_same(&all) {
            return Ok(all);
        }
        for (name, property) in careful.properties {
            let Some(slot) = next.properties.get_mut(&name).filter(|slot| **slot != property) else {
                continue;
            };
            let whole = std::mem::replace(slot, property);
            if !means_the_same(&next) {
                next.properties.insert(name, whole);
            }
        }
        Ok(next)
    }

    /// `next` under this entity's key, if Datastore can hold it.
    fn succeeded_by(&self, next: Result<Self, MappingError>) -> Result<Self> {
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
