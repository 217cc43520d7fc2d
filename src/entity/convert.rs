//! Converts Rust's own types to the values of properties and back, for `Entity::get`, `set` and filters.

use std::borrow::Cow;
use std::sync::Arc;

use jiff::Timestamp;

use super::{Entity, Key, Property, Value};
use crate::Result;

impl Entity {
    /// The value of a property, or `None` if it is missing or null.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) if the value is not a `T`.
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
}

/// A type that [`Entity::set`] and a filter accept: whatever converts to a [`Value`], and the
/// integers that may be too large for one.
pub trait IntoValue {
    /// The value, or what is wrong with it.
    fn into_value(self) -> Result<Value, String>;
}

impl<T: Into<Value>> IntoValue for T {
    fn into_value(self) -> Result<Value, String> {
        Ok(self.into())
    }
}

/// `u8` cannot convert by `From`, which would make a `Vec<u8>` both a list and a blob.
macro_rules! checked_integers {
    ($($type:ty),*) => {$(
        impl IntoValue for $type {
            fn into_value(self) -> Result<Value, String> {
                let fitting = i64::try_from(self).map(Value::Integer);
                fitting.map_err(|_| format!("{self} does not fit Datastore's signed 64-bit integers"))
            }
        }

        impl IntoValue for Option<$type> {
            fn into_value(self) -> Result<Value, String> {
                self.map_or(Ok(Value::Null), IntoValue::into_value)
            }
        }
    )*};
}

checked_integers!(u8, u64, usize, isize, u128, i128);

macro_rules! checked_lists {
    ($($type:ty),*) => {$(
        impl IntoValue for Vec<$type> {
            fn into_value(self) -> Result<Value, String> {
                self.into_iter().map(IntoValue::into_value).collect::<Result<Vec<_>, _>>().map(Value::from)
            }
        }
    )*};
}

checked_lists!(u64, usize, isize, u128, i128);

macro_rules! widenings {
    ($($variant:ident: $($type:ty),+;)*) => {$($(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )+)*};
}

widenings! {
    Integer: i8, i16, i32, u16, u32;
    Double: f32, f64;
    Timestamp: Timestamp;
    String: &str, &String, Box<str>, Cow<'_, str>;
    Blob: &[u8];
}

impl From<Arc<str>> for Value {
    fn from(text: Arc<str>) -> Self {
        Self::from(&*text)
    }
}

impl From<&Key> for Value {
    fn from(key: &Key) -> Self {
        Self::Key(key.clone())
    }
}

/// A type that [`Entity::get`] can return.
pub trait FromValue: Sized {
    /// `value` as this type, or `None` if it is of another.
    fn from_value(value: &Value) -> Option<Self>;
}

macro_rules! conversions {
    ($($variant:ident($type:ty)),*) => {$(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                Self::$variant(value)
            }
        }

        impl FromValue for $type {
            fn from_value(value: &Value) -> Option<Self> {
                match value {
                    Value::$variant(inner) => Some(inner.to_owned()),
                    _ => None,
                }
            }
        }
    )*};
}

conversions!(Bool(bool), Integer(i64), Key(Key), String(String), Blob(Vec<u8>), Entity(Entity));

impl FromValue for Timestamp {
    fn from_value(value: &Value) -> Option<Self> {
        match *value {
            Value::Timestamp(time) => Some(time),
            Value::EndOfTime(_) => Some(Self::MAX),
            _ => None,
        }
    }
}

impl FromValue for f64 {
    fn from_value(value: &Value) -> Option<Self> {
        match *value {
            Value::Double(double) => Some(double),
            // Node's client stores whole numbers as integers, whatever the program meant.
            Value::Integer(integer) if integer.unsigned_abs() <= 1 << 53 => Some(integer as f64),
            _ => None,
        }
    }
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

impl<T: Into<Value>> From<Vec<T>> for Value {
    fn from(values: Vec<T>) -> Self {
        Self::Array(values.into_iter().map(|value| Property::new(value.into(), true)).collect())
    }
}

impl<T: FromValue> FromValue for Vec<T> {
    fn from_value(value: &Value) -> Option<Self> {
        match value {
            Value::Array(elements) => elements.iter().map(|element| T::from_value(&element.value)).collect(),
            _ => None,
        }
    }
}

impl FromValue for Value {
    fn from_value(value: &Value) -> Option<Self> {
        Some(value.clone())
    }
}
