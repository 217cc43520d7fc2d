//! The users' data model: entities, their keys and values, and queries. Nothing here does I/O.

mod convert;
mod index;
mod key;
mod key_text;
mod mapping;
mod query;
mod value;

use std::collections::BTreeMap;

pub use convert::{FromValue, IntoValue};
pub(crate) use index::Position;
pub use key::{Id, Key};
pub use mapping::{timestamp, unindexed};
pub use query::{Op, Query};
pub use value::{Property, Value};

use crate::limits::check_name;
use crate::{Error, Result};

/// What filters, orders and structs call the key.
pub(crate) const KEY_PROPERTY: &str = "__key__";
const MAX_INDEXED_BYTES: usize = 1500;
const MAX_VALUE_BYTES: usize = 1_000_000;
const MAX_ENTITY_BYTES: usize = 1_048_572;
/// The start of the year 1.
const MIN_SECOND: i64 = -62_135_596_800;

/// A key and its properties. Reading one, changing a property and writing it back leaves
/// everything else as it was.
///
/// ```
/// use datastore_lock::{Entity, Key};
///
/// let mut user = Entity::new(Key::new("User", 42));
/// user.set("points", 10).set_unindexed("bio", "Likes long walks.");
/// assert_eq!(user.get::<i64>("points")?, Some(10));
/// # Ok::<(), datastore_lock::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Entity {
    pub(crate) key: Option<Key>,
    pub(crate) properties: BTreeMap<String, Property>,
    /// The first value that `set` could not take, by its property. It fails the write.
    refused: Option<Box<(String, String)>>,
}

impl Entity {
    /// An entity without properties.
    pub fn new(key: Key) -> Self {
        Self::from_parts(Some(key), BTreeMap::new())
    }

    /// An entity without a key, to be the value of another's property.
    pub fn embedded() -> Self {
        Self::from_parts(None, BTreeMap::new())
    }

    pub(crate) fn from_parts(key: Option<Key>, properties: BTreeMap<String, Property>) -> Self {
        Self { key, properties, refused: None }
    }

    /// The key. Only an embedded entity can lack one.
    pub fn key(&self) -> Option<&Key> {
        self.key.as_ref()
    }

    /// The value of a property, or `None` if it is missing or null.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the value is not a `T`.
    pub fn get<T: FromValue>(&self, name: &str) -> Result<Option<T>> {
        match self.properties.get(name).map(|property| &property.value) {
            None | Some(Value::Null) => Ok(None),
            Some(value) => T::from_value(value).map(Some).ok_or_else(|| {
                let (found, wanted) = (value.type_name(), std::any::type_name::<T>());
                self.invalid(name, &format!("is {found}, which cannot be read as {wanted}"))
            }),
        }
    }

    /// Sets a property. A new one is indexed; one that exists keeps its index setting and meaning.
    /// Text or bytes above 1,500 bytes cannot be indexed, so they are not, and nor is a list that has any.
    ///
    /// An integer that does not fit an `i64` is not set, and the entity can no longer be written.
    pub fn set(&mut self, name: impl Into<String>, value: impl IntoValue) -> &mut Self {
        self.set_with(name.into(), value, |value, old| match old {
            Some(old) => old.replaced_by(value),
            None => Property::indexed_if(true, value),
        })
    }

    /// Sets a property that queries cannot find.
    pub fn set_unindexed(&mut self, name: impl Into<String>, value: impl IntoValue) -> &mut Self {
        self.set_with(name.into(), value, |value, _| Property::new(value, false))
    }

    fn set_with(
        &mut self,
        name: String,
        value: impl IntoValue,
        property: fn(Value, Option<&Property>) -> Property,
    ) -> &mut Self {
        match value.into_value() {
            Ok(value) => {
                let property = property(value, self.properties.get(&name));
                self.properties.insert(name, property);
            }
            Err(problem) => _ = self.refused.get_or_insert(Box::new((name, problem))),
        }
        self
    }

    /// Removes a property, and returns its value.
    pub fn remove(&mut self, name: &str) -> Option<Value> {
        self.properties.remove(name).map(|property| property.value)
    }

    /// All properties, with their index settings and meanings.
    pub fn properties(&self) -> &BTreeMap<String, Property> {
        &self.properties
    }

    /// All properties, to change in place.
    pub fn properties_mut(&mut self) -> &mut BTreeMap<String, Property> {
        &mut self.properties
    }

    /// Its size as Datastore counts it.
    pub(crate) fn size(&self) -> usize {
        let properties =
            self.properties.iter().map(|(name, property)| name.len() + 1 + property.value.size());
        self.key.as_ref().map_or(0, Key::size) + properties.sum::<usize>() + 32
    }

    /// Checks the properties against Datastore's limits.
    pub(crate) fn check(&self) -> Result<()> {
        self.check_properties(self, true)?;
        match self.size() {
            size if size > MAX_ENTITY_BYTES => Err(Error::Invalid(format!(
                "{} is {size} bytes; the limit is {MAX_ENTITY_BYTES}",
                self.label()
            ))),
            _ => Ok(()),
        }
    }

    fn check_properties(&self, within: &Self, indexed: bool) -> Result<()> {
        if let Some((name, problem)) = within.refused.as_deref() {
            return Err(self.invalid(name, &format!("could not be set: {problem}")));
        }
        within.properties.iter().try_for_each(|(name, property)| {
            check_name("property name", name)?;
            self.check_property(name, property, indexed)
        })
    }

    fn check_property(&self, name: &str, property: &Property, parent_indexed: bool) -> Result<()> {
        let indexed = parent_indexed && property.indexed;
        let size = match &property.value {
            Value::String(text) => text.len(),
            Value::Blob(bytes) => bytes.len(),
            Value::Entity(inner) => return self.check_properties(inner, indexed),
            Value::Array(elements) => {
                return elements.iter().try_for_each(|element| match element.value {
                    Value::Array(_) => {
                        Err(self.invalid(name, "has an array in an array, which Datastore forbids"))
                    }
                    _ => self.check_property(name, element, indexed),
                });
            }
            Value::Key(key) if !key.is_complete() => {
                return Err(self.invalid(name, &format!("is the key {key}, which {}", key::INCOMPLETE)));
            }
            Value::Timestamp(time) if time.as_second() < MIN_SECOND => {
                return Err(
                    self.invalid(name, &format!("is {time}; Datastore's times begin with the year 1"))
                );
            }
            Value::GeoPoint { latitude, longitude }
                if !(latitude.abs() <= 90.0 && longitude.abs() <= 180.0) =>
            {
                let problem = format!("is at {latitude}, {longitude}; the limits are ±90 and ±180 degrees");
                return Err(self.invalid(name, &problem));
            }
            _ => 0,
        };
        if size > MAX_VALUE_BYTES {
            return Err(self.invalid(name, &format!("is {size} bytes; the limit is {MAX_VALUE_BYTES}")));
        }
        if indexed && property.value.is_too_long_to_index() {
            let problem = format!("is {size} bytes; above {MAX_INDEXED_BYTES} it cannot be `indexed`");
            return Err(self.invalid(name, &problem));
        }
        Ok(())
    }

    fn invalid(&self, name: &str, problem: &str) -> Error {
        Error::Invalid(format!("the property {name:?} of {} {problem}", self.label()))
    }

    fn label(&self) -> String {
        self.key.as_ref().map_or_else(|| "an embedded entity".to_owned(), Key::to_string)
    }
}
