//! Checks of keys and entities against Datastore's limits, made before any request.

use super::value::MAX_INDEXED_BYTES;
use super::{Entity, Id, Key, Property, Value};
use crate::limits::{check_name, check_namespace};
use crate::{Error, Result};

const MAX_VALUE_BYTES: usize = 1_000_000;
const MAX_ENTITY_BYTES: usize = 1_048_572;
/// The start of the year 1.
const MIN_SECOND: i64 = -62_135_596_800;
const MAX_PATH_LENGTH: usize = 100;
const MAX_KEY_BYTES: usize = 6 * 1024;
const INCOMPLETE: &str = "needs a name, or an id other than 0 that fits a signed 64-bit integer";

impl Key {
    /// Checks that the client can read and write an entity here.
    pub(crate) fn check(&self) -> Result<()> {
        let invalid = |problem: &str| Err(Error::Invalid(format!("the key {self} {problem}")));
        if self.elsewhere.is_some() {
            return invalid("is in another project or database");
        }
        check_namespace(self.namespace().unwrap_or_default())?;
        for (kind, id) in self.path.iter() {
            check_name("kind", kind)?;
            match id {
                Id::Name(name) => check_name("key name", name)?,
                Id::Incomplete | Id::Number(0) => return invalid(INCOMPLETE),
                Id::Number(_) => {}
            }
        }
        if self.path.len() > MAX_PATH_LENGTH || self.size() > MAX_KEY_BYTES {
            return invalid("is too long; the limits are 100 levels and 6 KiB");
        }
        Ok(())
    }
}

impl Entity {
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

    pub(super) fn check_property(&self, name: &str, property: &Property, parent_indexed: bool) -> Result<()> {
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
                return Err(self.invalid(name, &format!("is the key {key}, which {}", INCOMPLETE)));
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

    pub(super) fn invalid(&self, name: &str, problem: &str) -> Error {
        Error::Invalid(format!("the property {name:?} of {} {problem}", self.label()))
    }

    pub(super) fn label(&self) -> String {
        self.key.as_ref().map_or_else(|| "an embedded entity".to_owned(), Key::to_string)
    }
}
