//! The serializer that turns a serde type into an entity's properties.

use std::any::type_name;
use std::fmt::Display;

use jiff::Timestamp;
use serde::ser::{self, Serialize, Serializer};

use super::error::{Mapped, MappingError};
use crate::entity::key_text::KEY_MARK;
use crate::entity::{Entity, IntoValue, KEY_PROPERTY, Key, Property, Value};
use crate::limits::excerpt;

pub(super) const UNINDEXED_MARK: &str = "$datastore_lock::unindexed";
pub(super) const TIMESTAMP_MARK: &str = "$datastore_lock::timestamp";

pub(super) fn to_entity<T: Serialize + ?Sized>(value: &T) -> Mapped<Entity> {
    match value.serialize(ToProperty)?.value {
        Value::Entity(entity) => Ok(entity),
        other => {
            Err(MappingError::new(format_args!("it needs a struct or a map, not {}", other.type_name())))
        }
    }
}

fn property(value: impl IntoValue) -> Mapped<Property> {
    Ok(Property::indexed_if(true, value.into_value().map_err(MappingError::new)?))
}

fn as_timestamp(Property { value, indexed, .. }: Property) -> Mapped<Property> {
    let value = match value {
        Value::String(text) => {
            let time = text.parse::<Timestamp>().ok();
            // Datastore rounds down to microseconds, and the memory store must hold the same.
            let micros = time.and_then(|time| i64::try_from(time.as_nanosecond().div_euclid(1000)).ok());
            let time = micros.and_then(|micros| Timestamp::from_nanosecond(i128::from(micros) * 1000).ok());
            time.ok_or_else(|| MappingError::new(format_args!("{} is not an RFC 3339 time", excerpt(&text))))?
                .into()
        }
        Value::Array(elements) => {
            Value::Array(elements.into_iter().map(as_timestamp).collect::<Mapped<_>>()?)
        }
        Value::Null | Value::Timestamp(_) => value,
        other => {
            return Err(MappingError::new(format_args!("{} is not an RFC 3339 time", other.type_name())));
        }
    };
    Ok(Property::new(value, indexed))
}

fn as_key(value: Value) -> Mapped<Key> {
    match value {
        Value::Key(key) => Ok(key),
        Value::String(text) => Key::from_text(&text).map_err(MappingError::new),
        other => Err(MappingError::new(format_args!("{} is not a key", other.type_name()))),
    }
}

/// `content`, under the name of its variant if it has one.
fn tagged(variant: Option<&str>, content: Mapped<Property>) -> Mapped<Property> {
    let Some(variant) = variant else { return content };
    let content = content.map_err(|error| error.in_property(variant))?;
    property(Entity::from_parts(None, [(variant.to_owned(), content)].into()))
}

struct ToProperty;

macro_rules! scalars {
    ($($method:ident($type:ty)),*) => {$(
        fn $method(self, value: $type) -> Mapped<Property> {
            property(value)
        }
    )*};
}

impl Serializer for ToProperty {
    type Ok = Property;
    type Error = MappingError;
    type SerializeSeq = List;
    type SerializeTuple = List;
    type SerializeTupleStruct = List;
    type SerializeTupleVariant = List;
    type SerializeMap = Properties;
    type SerializeStruct = Properties;
    type SerializeStructVariant = Properties;

    scalars! {
        serialize_bool(bool), serialize_f32(f32), serialize_f64(f64), serialize_str(&str), serialize_bytes(&[u8]),
        serialize_i8(i8), serialize_i16(i16), serialize_i32(i32), serialize_i64(i64), serialize_i128(i128),
        serialize_u8(u8), serialize_u16(u16), serialize_u32(u32), serialize_u64(u64), serialize_u128(u128)
    }

    fn serialize_char(self, value: char) -> Mapped<Property> {
        property(value.to_string())
    }

    /// Serde has no type for times. jiff's arrive here, and only their type tells them from text.
    fn collect_str<T: Display + ?Sized>(self, value: &T) -> Mapped<Property> {
        let text = property(value.to_string())?;
        if type_name::<T>() == type_name::<Timestamp>() { as_timestamp(text) } else { Ok(text) }
    }

    /// A `Vec<u8>` arrives here, and only its type tells an empty one from an empty list.
    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Mapped<Property> {
        if ![type_name::<&Vec<u8>>(), type_name::<&[u8]>()].contains(&type_name::<I>()) {
            let mut list = List::default();
            items.into_iter().try_for_each(|item| list.push(&item))?;
            return list.finish();
        }
        let byte = |item: I::Item| match item.serialize(ToProperty)?.value {
            Value::Integer(byte) => u8::try_from(byte).map_err(MappingError::new),
            other => Err(MappingError::new(format_args!("{} is not a byte", other.type_name()))),
        };
        property(items.into_iter().map(byte).collect::<Mapped<Vec<u8>>>()?)
    }

    fn serialize_none(self) -> Mapped<Property> {
        property(Value::Null)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Mapped<Property> {
        value.serialize(self)
    }

    fn serialize_unit(self) -> Mapped<Property> {
        property(Value::Null)
    }

    fn serialize_unit_struct(self, _: &'static str) -> Mapped<Property> {
        property(Value::Null)
    }

    fn serialize_unit_variant(self, _: &'static str, _: u32, variant: &'static str) -> Mapped<Property> {
        property(variant)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        value: &T,
    ) -> Mapped<Property> {
        let inner = value.serialize(self)?;
        match name {
            KEY_MARK => property(as_key(inner.value)?),
            TIMESTAMP_MARK => as_timestamp(inner),
            UNINDEXED_MARK => Ok(Property::new(inner.value, false)),
            _ => Ok(inner),
        }
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Mapped<Property> {
        tagged(Some(variant), value.serialize(self))
    }

    fn serialize_seq(self, _: Option<usize>) -> Mapped<List> {
        Ok(List::default())
    }

    fn serialize_tuple(self, _: usize) -> Mapped<List> {
        Ok(List::default())
    }

    fn serialize_tuple_struct(self, _: &'static str, _: usize) -> Mapped<List> {
        Ok(List::default())
    }

    fn serialize_tuple_variant(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Mapped<List> {
        Ok(List { variant: Some(variant), elements: Vec::new() })
    }

    fn serialize_map(self, _: Option<usize>) -> Mapped<Properties> {
        Ok(Properties::new(None))
    }

    fn serialize_struct(self, _: &'static str, _: usize) -> Mapped<Properties> {
        Ok(Properties::new(None))
    }

    fn serialize_struct_variant(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Mapped<Properties> {
        Ok(Properties::new(Some(variant)))
    }
}

fn in_variant(error: MappingError, variant: Option<&str>) -> MappingError {
    variant.into_iter().fold(error, MappingError::in_property)
}

#[derive(Default)]
struct List {
    variant: Option<&'static str>,
    elements: Vec<Property>,
}

impl List {
    fn push<T: Serialize + ?Sized>(&mut self, value: &T) -> Mapped<()> {
        let element = value.serialize(ToProperty).and_then(|element| match element.value {
            Value::Array(_) => {
                Err(MappingError::new("Datastore forbids an array in an array; put it in a struct"))
            }
            _ => Ok(element),
        });
        let index = self.elements.len();
        self.elements.push(element.map_err(|error| in_variant(error.in_element(index), self.variant))?);
        Ok(())
    }

    fn finish(self) -> Mapped<Property> {
        // Datastore may reorder a list of which only a part is indexed.
        let indexed = self.elements.iter().all(|element| element.indexed);
        tagged(self.variant, Ok(Property::new(Value::Array(self.elements), indexed)))
    }
}

macro_rules! lists {
    ($($trait:ident::$method:ident),*) => {$(
        impl ser::$trait for List {
            type Ok = Property;
            type Error = MappingError;

            fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Mapped<()> {
                self.push(value)
            }

            fn end(self) -> Mapped<Property> {
                self.finish()
            }
        }
    )*};
}

lists! {
    SerializeSeq::serialize_element, SerializeTuple::serialize_element,
    SerializeTupleStruct::serialize_field, SerializeTupleVariant::serialize_field
}

struct Properties {
    variant: Option<&'static str>,
    entity: Entity,
    /// The key of a map's entry, until its value comes.
    name: String,
}

impl Properties {
    fn new(variant: Option<&'static str>) -> Self {
        Self { variant, entity: Entity::embedded(), name: String::new() }
    }

    fn insert<T: Serialize + ?Sized>(&mut self, name: &str, value: &T) -> Mapped<()> {
        let inserted = value.serialize(ToProperty).and_then(|property| {
            match (name, &property.value) {
                (KEY_PROPERTY, Value::Null) => {}
                (KEY_PROPERTY, _) => self.entity.key = Some(as_key(property.value)?),
                _ => _ = self.entity.properties.insert(name.to_owned(), property),
            }
            Ok(())
        });
        inserted.map_err(|error| in_variant(error.in_property(name), self.variant))
    }

    fn finish(self) -> Mapped<Property> {
        tagged(self.variant, property(self.entity))
    }
}

impl ser::SerializeMap for Properties {
    type Ok = Property;
    type Error = MappingError;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Mapped<()> {
        self.name = match key.serialize(ToProperty)?.value {
            Value::String(name) => name,
            Value::Integer(number) => number.to_string(),
            other => {
                let found = other.type_name();
                return Err(MappingError::new(format_args!(
                    "a map's keys must be text or integers, not {found}"
                )));
            }
        };
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Mapped<()> {
        let name = std::mem::take(&mut self.name);
        self.insert(&name, value)
    }

    fn end(self) -> Mapped<Property> {
        self.finish()
    }
}

macro_rules! structs {
    ($($trait:ident),*) => {$(
        impl ser::$trait for Properties {
            type Ok = Property;
            type Error = MappingError;

            fn serialize_field<T: Serialize + ?Sized>(&mut self, name: &'static str, value: &T) -> Mapped<()> {
                self.insert(name, value)
            }

            fn end(self) -> Mapped<Property> {
                self.finish()
            }
        }
    )*};
}

structs!(SerializeStruct, SerializeStructVariant);
