//! Entities, and the values that their properties can have, which include entities.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::Key;

pub(super) const MAX_INDEXED_BYTES: usize = 1500;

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
    pub(super) refused: Option<Box<(String, String)>>,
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
}

/// A value of any type that Datastore stores.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// An explicit null.
    Null,
    /// A boolean.
    Bool(bool),
    /// A 64-bit integer.
    Integer(i64),
    /// A 64-bit float.
    Double(f64),
    /// A time. Datastore keeps microseconds.
    Timestamp(Timestamp),
    /// A time, in UTC, in the last 26 hours of the year 9999, which [`Timestamp`] cannot hold.
    /// Services store such times to mean "never". [`Entity::get`] reads it as [`Timestamp::MAX`].
    EndOfTime(jiff::civil::DateTime),
    /// A reference to an entity.
    Key(Key),
    /// Text.
    String(String),
    /// Bytes.
    Blob(Vec<u8>),
    /// A point on the Earth.
    GeoPoint {
        /// Degrees north.
        latitude: f64,
        /// Degrees east.
        longitude: f64,
    },
    /// An embedded entity.
    Entity(Entity),
    /// A list. Each element is indexed, or not, by itself.
    Array(Vec<Property>),
}

/// A value with what Datastore keeps beside it.
#[derive(Clone, Debug, PartialEq)]
pub struct Property {
    /// The value.
    pub value: Value,
    /// Whether queries can find it. On an array this stays `true`, and its elements decide.
    pub indexed: bool,
    /// The type hint of App Engine's clients, or 0.
    pub meaning: i32,
}

impl Property {
    pub(crate) fn new(mut value: Value, indexed: bool) -> Self {
        if let Value::Array(elements) = &mut value {
            elements.iter_mut().for_each(|element| element.indexed &= indexed);
            return Self { value, indexed: true, meaning: 0 };
        }
        Self { value, indexed, meaning: 0 }
    }

    /// Indexed if that is `wanted` and possible. A list is so as a whole, as Datastore may reorder a mixed one.
    pub(super) fn indexed_if(wanted: bool, value: Value) -> Self {
        let indexed = wanted && !value.is_too_long_to_index();
        Self::new(value, indexed)
    }

    /// `value` in this property's place: indexed as it was, and with its meaning if the type stays.
    pub(crate) fn replaced_by(&self, value: Value) -> Self {
        let indexed = match &self.value {
            Value::Array(elements) => elements.is_empty() || elements.iter().any(|element| element.indexed),
            _ => self.indexed,
        };
        let value = match (value, &self.value) {
            // It was read as this, so setting what was read must not move it.
            (Value::Timestamp(new), Value::EndOfTime(time)) if new == Timestamp::MAX => {
                Value::EndOfTime(*time)
            }
            (value, _) => value,
        };
        let mut new = Self::indexed_if(indexed, value);
        new.inherit_meaning(self);
        new
    }

    fn inherit_meaning(&mut self, old: &Self) {
        if self.meaning == 0 && self.value.type_name() == old.value.type_name() {
            self.meaning = old.meaning;
        }
        if let (Value::Array(new), Value::Array(old)) = (&mut self.value, &old.value)
            && let Some(first) = old.first()
            && old.iter().all(|element| element.meaning == first.meaning)
        {
            new.iter_mut().for_each(|element| element.inherit_meaning(first));
        }
    }
}

impl Value {
    pub(crate) fn type_name(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Bool(_) => "a boolean",
            Self::Integer(_) => "an integer",
            Self::Double(_) => "a double",
            Self::Timestamp(_) | Self::EndOfTime(_) => "a timestamp",
            Self::Key(_) => "a key",
            Self::String(_) => "a string",
            Self::Blob(_) => "a blob",
            Self::GeoPoint { .. } => "a geo point",
            Self::Entity(_) => "an entity",
            Self::Array(_) => "an array",
        }
    }

    /// Whether it is, or indexes, text or bytes that Datastore's indexes do not take.
    pub(super) fn is_too_long_to_index(&self) -> bool {
        let overflows = |part: &Property| part.indexed && part.value.is_too_long_to_index();
        match self {
            Self::Array(elements) => elements.iter().any(overflows),
            Self::Entity(entity) => entity.properties.values().any(overflows),
            Self::String(text) => text.len() > MAX_INDEXED_BYTES,
            Self::Blob(bytes) => bytes.len() > MAX_INDEXED_BYTES,
            _ => false,
        }
    }

    /// Its size as Datastore counts it.
    pub(crate) fn size(&self) -> usize {
        match self {
            Self::Null | Self::Bool(_) => 1,
            Self::Integer(_) | Self::Double(_) | Self::Timestamp(_) | Self::EndOfTime(_) => 8,
            Self::GeoPoint { .. } => 16,
            Self::Key(key) => key.size(),
            Self::String(text) => text.len() + 1,
            Self::Blob(bytes) => bytes.len(),
            Self::Entity(entity) => entity.size(),
            Self::Array(elements) => elements.iter().map(|element| element.value.size()).sum(),
        }
    }
}
