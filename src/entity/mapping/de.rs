//! The deserializer that reads a serde type from an entity's properties.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::{HashSet, btree_map};
use std::iter::Enumerate;
use std::{ptr, slice};

use jiff::Timestamp;
use serde::de::value::{CowStrDeserializer, MapAccessDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeSeed, Error, MapAccess, SeqAccess, Unexpected, Visitor};
use serde::{Deserialize, Deserializer, forward_to_deserialize_any};

use super::error::{Found, Mapped, MappingError};
use crate::entity::key_text::KEY_MARK;
use crate::entity::{Entity, KEY_PROPERTY, Key, Property, Value};

/// The values of one entity that a type passed over, at any depth. They are known by their addresses, as a
/// set does not keep the positions of its elements.
#[derive(Default)]
pub(super) struct Ignored(RefCell<HashSet<*const Value>>);

impl Ignored {
    pub(super) fn contains(&self, value: &Value) -> bool {
        self.0.borrow().contains(&ptr::from_ref(value))
    }
}

/// Reads a `T`, and notes in `ignored` what it had no field for.
pub(super) fn from_entity<'a, T: Deserialize<'a>>(
    entity: &'a Entity,
    ignored: Option<&'a Ignored>,
) -> Mapped<T> {
    // A struct with a flattened field does not say whether it wants the key, and a map may choke on it.
    let read = |offer_key| T::deserialize(FromEntity { entity, offer_key, ignored });
    read(true).or_else(|error| read(false).map_err(|_| located(error, entity)))
}

/// For a value that is never null: `Some` and a newtype are stored as what they wrap.
macro_rules! unwrapped {
    () => {
        fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Mapped<V::Value> {
            visitor.visit_some(self)
        }

        fn deserialize_newtype_struct<V: Visitor<'a>>(self, _: &'static str, visitor: V) -> Mapped<V::Value> {
            visitor.visit_newtype_struct(self)
        }
    };
}

struct FromEntity<'a> {
    entity: &'a Entity,
    /// Whether a type that does not list its fields gets `__key__`.
    offer_key: bool,
    ignored: Option<&'a Ignored>,
}

impl<'a> Deserializer<'a> for FromEntity<'a> {
    type Error = MappingError;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Mapped<V::Value> {
        let key = self.entity.key().filter(|_| self.offer_key);
        let properties = self.entity.properties.range::<String, _>(..);
        visitor.visit_map(Properties { key, properties, current: None, ignored: self.ignored })
    }

    fn deserialize_struct<V: Visitor<'a>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Mapped<V::Value> {
        Self { offer_key: fields.contains(&KEY_PROPERTY), ..self }.deserialize_any(visitor)
    }

    fn deserialize_enum<V: Visitor<'a>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Mapped<V::Value> {
        let mut named = self.entity.properties.keys().filter(|name| variants.contains(&name.as_str()));
        let name = match (named.next().or(self.entity.properties.keys().next()), named.next()) {
            (Some(name), None) => name,
            _ => return Err(MappingError::new(format_args!("it must have exactly one of {variants:?}"))),
        };
        let properties = self.entity.properties.range::<String, _>(name..=name);
        let variant = Properties { key: None, properties, current: None, ignored: self.ignored };
        visitor.visit_enum(MapAccessDeserializer::new(variant))
    }

    unwrapped!();

    forward_to_deserialize_any! {
        <V: Visitor<'a>>
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit unit_struct
        seq tuple tuple_struct map identifier ignored_any
    }
}

/// Names the property of an error that arose after its value was handed over. Serde reads flattened
/// fields and tagged enums from a copy, so only the value itself shows where it came from.
fn located(error: MappingError, within: &Entity) -> MappingError {
    let Some(culprit) = &error.culprit else { return error };
    let mut paths = Vec::new();
    find(culprit, within, "", &mut paths);
    if paths.is_empty() { error } else { error.in_property(&paths.join(" or ")) }
}

fn find(culprit: &str, within: &Entity, prefix: &str, paths: &mut Vec<String>) {
    const ENOUGH: usize = 4;
    for (name, Property { value, .. }) in &within.properties {
        let elements = if let Value::Array(elements) = value { &elements[..] } else { &[] };
        for value in [value].into_iter().chain(elements.iter().map(|element| &element.value)) {
            let path = format!("{prefix}{name}");
            if let Value::Entity(inner) = value {
                find(culprit, inner, &format!("{path}."), paths);
            }
            if paths.len() < ENOUGH
                && !paths.contains(&path)
                && Found(unexpected(value)).to_string() == culprit
            {
                paths.push(path);
            }
        }
    }
}

fn unexpected(value: &Value) -> Unexpected<'_> {
    match value {
        Value::Null => Unexpected::Unit,
        Value::Bool(truth) => Unexpected::Bool(*truth),
        Value::Integer(number) => Unexpected::Signed(*number),
        Value::Double(number) => Unexpected::Float(*number),
        Value::String(text) => Unexpected::Str(text),
        Value::Array(_) => Unexpected::Seq,
        Value::Entity(_) => Unexpected::Map,
        other => Unexpected::Other(other.type_name()),
    }
}

struct Properties<'a> {
    /// Comes first, if it is wanted.
    key: Option<&'a Key>,
    properties: btree_map::Range<'a, String, Property>,
    current: Option<(&'a String, &'a Property)>,
    ignored: Option<&'a Ignored>,
}

impl<'a> MapAccess<'a> for Properties<'a> {
    type Error = MappingError;

    fn next_key_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Mapped<Option<S::Value>> {
        if self.key.is_some() {
            return seed.deserialize(FromText(KEY_PROPERTY.into())).map(Some);
        }
        self.current = self.properties.next();
        let Some((name, _)) = self.current else { return Ok(None) };
        seed.deserialize(FromText(name.into())).map(Some).map_err(|error| error.in_property(name))
    }

    fn next_value_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Mapped<S::Value> {
        if let Some(key) = self.key.take() {
            return seed
                .deserialize(FromText(key.to_text().into()))
                .map_err(|error| error.in_property(KEY_PROPERTY));
        }
        let (name, property) =
            self.current.ok_or_else(|| MappingError::new("a value was asked for before its name"))?;
        FromValue { value: &property.value, ignored: self.ignored }
            .read(seed)
            .map_err(|error| error.in_property(name))
    }
}

struct Elements<'a> {
    rest: Enumerate<slice::Iter<'a, Property>>,
    ignored: Option<&'a Ignored>,
}

impl<'a> SeqAccess<'a> for Elements<'a> {
    type Error = MappingError;

    fn next_element_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Mapped<Option<S::Value>> {
        let Some((index, element)) = self.rest.next() else { return Ok(None) };
        let element = FromValue { value: &element.value, ignored: self.ignored };
        element.read(seed).map(Some).map_err(|error| error.in_element(index))
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.rest.len())
    }
}

#[derive(Clone, Copy)]
struct FromValue<'a> {
    value: &'a Value,
    ignored: Option<&'a Ignored>,
}

/// Otherwise the error would speak of the text or the list that stands for a time, a key or a blob.
macro_rules! not_from_text {
    ($($method:ident),*) => {$(
        fn $method<V: Visitor<'a>>(self, visitor: V) -> Mapped<V::Value> {
            match self.value {
                Value::Timestamp(_) | Value::EndOfTime(_) | Value::Key(_) | Value::Blob(_) => self.refuse(&visitor),
                _ => self.deserialize_any(visitor),
            }
        }
    )*};
}

impl<'a> FromValue<'a> {
    fn read<S: DeserializeSeed<'a>>(self, seed: S) -> Mapped<S::Value> {
        seed.deserialize(self).map_err(|error| match self.value {
            Value::Entity(entity) => located(error, entity),
            _ => error,
        })
    }

    fn embedded(self, entity: &'a Entity) -> FromEntity<'a> {
        FromEntity { entity, offer_key: false, ignored: self.ignored }
    }

    fn refuse<V: Visitor<'a>>(&self, visitor: &V) -> Mapped<V::Value> {
        Err(MappingError::invalid_type(unexpected(self.value), visitor))
    }
}

impl<'a> Deserializer<'a> for FromValue<'a> {
    type Error = MappingError;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Mapped<V::Value> {
        match self.value {
            Value::Null => visitor.visit_unit(),
            Value::Bool(truth) => visitor.visit_bool(*truth),
            Value::Integer(number) => visitor.visit_i64(*number),
            Value::Double(number) => visitor.visit_f64(*number),
            Value::Timestamp(time) => visitor.visit_string(time.to_string()),
            Value::EndOfTime(_) => visitor.visit_string(Timestamp::MAX.to_string()),
            Value::Key(key) => visitor.visit_string(key.to_text()),
            Value::String(text) => visitor.visit_borrowed_str(text),
            // Every type for bytes takes a sequence, and `Vec<u8>` takes nothing else.
            Value::Blob(bytes) => SeqDeserializer::new(bytes.iter().copied()).deserialize_any(visitor),
            Value::GeoPoint { latitude, longitude } => {
                let point = [("latitude", *latitude), ("longitude", *longitude)];
                MapDeserializer::new(point.into_iter()).deserialize_any(visitor)
            }
            Value::Entity(entity) => self.embedded(entity).deserialize_any(visitor),
            Value::Array(elements) => {
                let mut list = Elements { rest: elements.iter().enumerate(), ignored: self.ignored };
                let value = visitor.visit_seq(&mut list)?;
                match list.rest.len() {
                    0 => Ok(value),
                    extra => Err(MappingError::new(format_args!("it has {extra} more elements than fit"))),
                }
            }
        }
    }

    not_from_text! {
        deserialize_bool, deserialize_f64, deserialize_char, deserialize_unit, deserialize_map,
        deserialize_i8, deserialize_i16, deserialize_i32, deserialize_i64, deserialize_i128,
        deserialize_u8, deserialize_u16, deserialize_u32, deserialize_u64, deserialize_u128
    }

    fn deserialize_f32<V: Visitor<'a>>(self, visitor: V) -> Mapped<V::Value> {
        match *self.value {
            Value::Double(number) if number.is_finite() && (number as f32).is_infinite() => {
                self.refuse(&visitor)
            }
            _ => self.deserialize_f64(visitor),
        }
    }

    /// Times are read as text by their own types, so this cannot refuse them.
    fn deserialize_str<V: Visitor<'a>>(self, visitor: V) -> Mapped<V::Value> {
        match self.value {
            Value::Key(_) | Value::Blob(_) => self.refuse(&visitor),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_string<V: Visitor<'a>>(self, visitor: V) -> Mapped<V::Value> {
        self.deserialize_str(visitor)
    }

    fn deserialize_bytes<V: Visitor<'a>>(self, visitor: V) -> Mapped<V::Value> {
        match self.value {
            Value::Blob(bytes) => visitor.visit_borrowed_bytes(bytes),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_byte_buf<V: Visitor<'a>>(self, visitor: V) -> Mapped<V::Value> {
        self.deserialize_bytes(visitor)
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Mapped<V::Value> {
        if *self.value == Value::Null { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(self, name: &'static str, visitor: V) -> Mapped<V::Value> {
        match (name, self.value) {
            (KEY_MARK, Value::Key(_)) => self.deserialize_any(visitor),
            (KEY_MARK, _) => self.refuse(&visitor),
            _ => visitor.visit_newtype_struct(self),
        }
    }

    fn deserialize_struct<V: Visitor<'a>>(
        self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Mapped<V::Value> {
        match self.value {
            Value::Entity(entity) => self.embedded(entity).deserialize_struct(name, fields, visitor),
            Value::GeoPoint { .. } => self.deserialize_any(visitor),
            _ => self.refuse(&visitor),
        }
    }

    fn deserialize_enum<V: Visitor<'a>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Mapped<V::Value> {
        match self.value {
            Value::String(variant) => visitor.visit_enum(CowStrDeserializer::new(variant.into())),
            Value::Entity(entity) => self.embedded(entity).deserialize_enum(name, variants, visitor),
            _ => self.refuse(&visitor),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'a>>(self, visitor: V) -> Mapped<V::Value> {
        self.ignored.inspect(|ignored| _ = ignored.0.borrow_mut().insert(self.value));
        visitor.visit_unit()
    }

    forward_to_deserialize_any! {
        <V: Visitor<'a>>
        unit_struct seq tuple tuple_struct identifier
    }
}

/// A property's name, which a map may want as an integer or an enum, or an entity's key as text.
struct FromText<'a>(Cow<'a, str>);

macro_rules! numbered {
    ($($method:ident),*) => {$(
        fn $method<V: Visitor<'a>>(self, visitor: V) -> Mapped<V::Value> {
            match self.0.parse() {
                Ok(number) => visitor.visit_i64(number),
                Err(_) => self.deserialize_any(visitor),
            }
        }
    )*};
}

impl<'a> Deserializer<'a> for FromText<'a> {
    type Error = MappingError;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Mapped<V::Value> {
        match self.0 {
            Cow::Borrowed(text) => visitor.visit_borrowed_str(text),
            Cow::Owned(text) => visitor.visit_string(text),
        }
    }

    numbered! {
        deserialize_i8, deserialize_i16, deserialize_i32, deserialize_i64, deserialize_i128,
        deserialize_u8, deserialize_u16, deserialize_u32, deserialize_u64, deserialize_u128
    }

    unwrapped!();

    fn deserialize_enum<V: Visitor<'a>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Mapped<V::Value> {
        visitor.visit_enum(CowStrDeserializer::new(self.0))
    }

    forward_to_deserialize_any! {
        <V: Visitor<'a>>
        bool f32 f64 char str string bytes byte_buf unit unit_struct seq tuple tuple_struct map struct
        identifier ignored_any
    }
}
