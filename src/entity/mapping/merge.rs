//! Writes a struct back over an entity without losing what it lacks. It is a three-way merge, of what is
//! `stored`, what the struct `read` of that, and the `new` struct.
//!
//! Only the difference between `read` and `new` is applied, so what the struct cannot see or
//! cannot express stays as it is.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};

use super::de::Ignored;
use super::error::{Mapped, MappingError};
use super::matching::{Sources, are_confusable, identity, origins, sources};
use super::settings::{composite, replaced};
use crate::entity::{Entity, Property, Value};

/// `ignored` has the values within `stored` that the struct passed over when it read that.
pub(super) fn entities(stored: &Entity, read: &Entity, new: &Entity, ignored: &Ignored) -> Mapped<Entity> {
    let is_unknown =
        |name: &String| !new.properties.contains_key(name) && !read.properties.contains_key(name);
    let unknown = stored.properties.iter().filter(|(name, _)| is_unknown(name));
    let mut merged: BTreeMap<_, _> = unknown.map(|(name, old)| (name.clone(), old.clone())).collect();
    for (name, new) in &new.properties {
        let property = match (stored.properties.get(name), read.properties.get(name)) {
            // A field that is written and never read says nothing by being unchanged.
            (Some(old), _) if ignored.contains(&old.value) => replaced(old, new.clone()),
            (Some(old), Some(read)) => {
                properties(old, read, new, ignored).map_err(|error| error.in_property(name))?
            }
            // The struct skips an embedded one while it has its default value, but others may not.
            (Some(old @ Property { value: Value::Entity(_), .. }), None) => {
                properties(old, &Property::new(Entity::embedded().into(), true), new, ignored)?
            }
            (Some(old), None) => replaced(old, new.clone()),
            (None, _) => new.clone(),
        };
        merged.insert(name.clone(), property);
    }
    let key = if new.key.is_some() || read.key.is_some() { &new.key } else { &stored.key };
    Ok(Entity { key: key.clone(), properties: merged, refused: stored.refused.clone() })
}

/// `stored` with the properties of `new` in place of its own, whatever is inside those.
pub(super) fn overwritten(stored: &Entity, new: &Entity) -> Entity {
    let mut next = stored.clone();
    for (name, new) in &new.properties {
        let property = stored.properties.get(name).iter().fold(new.clone(), |new, old| replaced(old, new));
        next.properties.insert(name.clone(), property);
    }
    next.key = new.key.clone().or(next.key);
    next
}

fn properties(stored: &Property, read: &Property, new: &Property, ignored: &Ignored) -> Mapped<Property> {
    let indexed = stored.indexed && new.indexed;
    let value = match (&stored.value, &read.value, &new.value) {
        (Value::Entity(stored), Value::Entity(read), Value::Entity(new)) => {
            entities(stored, read, new, ignored)?.into()
        }
        (Value::Array(stored), Value::Array(read), Value::Array(new)) => {
            Value::Array(lists(stored, read, new, ignored)?)
        }
        (stored, read, new) if read == new => stored.clone(),
        (&Value::GeoPoint { latitude, longitude }, Value::Entity(read), Value::Entity(new)) => {
            let mut point = Entity::embedded();
            point.set("latitude", latitude).set("longitude", longitude);
            let moved = entities(&point, read, new, ignored)?;
            return Ok(replaced(stored, Property::new(moved.into(), indexed)));
        }
        _ => return Ok(replaced(stored, new.clone())),
    };
    Ok(Property { meaning: stored.meaning, ..Property::new(value, indexed) })
}

fn lists(
    stored: &[Property],
    read: &[Property],
    new: &[Property],
    ignored: &Ignored,
) -> Mapped<Vec<Property>> {
    let (is_untouched, mut new) = (read == new, Cow::Borrowed(new));
    // Long text takes a whole list out of the indexes, but not one that is already indexed in part.
    let is_long = |element: &Property| element.value.is_too_long_to_index();
    if new.iter().any(is_long) && stored.iter().any(|element| element.indexed != stored[0].indexed) {
        new.to_mut().iter_mut().for_each(|element| element.indexed = !is_long(element));
    }
    let composite = composite(stored);
    let fresh = |new: &Property| composite.iter().fold(new.clone(), |new, old| replaced(old, new));
    let is_plain = |element: &Property| {
        !matches!(element.value, Value::Entity(_))
            && (element.indexed, element.meaning) == (stored[0].indexed, stored[0].meaning)
    };
    let values = |list: &[Property]| list.iter().map(identity).collect::<HashSet<_>>();
    // A field that is only ever written reads as empty, and must not grow with each save.
    if !is_untouched && (read.is_empty() || (stored.iter().all(is_plain) && values(stored) == values(read))) {
        return Ok(new.iter().map(fresh).collect());
    }

    if !is_untouched && are_confusable(read, stored) {
        return Err(MappingError::new(
            "it is unclear which element is which, as some differ only in the order of a list; read it as a `Vec`",
        ));
    }
    let Sources { places, unread } = sources(read, stored);
    let origins = origins(read, &new, |at| Some(&stored[places[at]?].value))?;
    let survivors: HashSet<_> = origins.iter().flatten().copied().collect();
    let (mut stored, mut merged): (Vec<_>, _) = (stored.iter().map(Some).collect(), Vec::new());
    for (at, (new, origin)) in new.iter().zip(origins).enumerate() {
        let place = origin.and_then(|origin| places[origin]);
        let element = match place.and_then(|place| stored[place].take()).zip(origin) {
            Some((old, origin)) => {
                properties(old, &read[origin], new, ignored).map_err(|error| error.in_element(at))?
            }
            None => fresh(new),
        };
        merged.push((place, element));
    }
    let kept = unread.into_iter().filter(|(_, twin)| twin.is_none_or(|twin| survivors.contains(&twin)));
    merged.extend(kept.filter_map(|(at, _)| Some((Some(at), stored[at].take()?.clone()))));
    if is_untouched {
        merged.sort_by_key(|(place, _)| *place);
    }
    Ok(merged.into_iter().map(|(_, element)| element).collect())
}

/// What a struct with the fields of `shape` would read of `stored`.
pub(super) fn restricted(stored: &Entity, shape: &Entity) -> Entity {
    fn restrict(stored: &Property, shape: &Value) -> Property {
        let value = match (&stored.value, shape) {
            (Value::Entity(stored), Value::Entity(shape)) => restricted(stored, shape).into(),
            (Value::Array(stored), Value::Array(shapes)) => {
                let shape = composite(shapes).map_or(Value::Null, |shape| shape.value);
                Value::Array(stored.iter().map(|element| restrict(element, &shape)).collect())
            }
            (value, _) => value.clone(),
        };
        Property::new(value, true)
    }
    let known = stored.properties.iter().filter_map(|(name, stored)| {
        Some((name.clone(), restrict(stored, &shape.properties.get(name)?.value)))
    });
    Entity::from_parts(None, known.collect())
}
