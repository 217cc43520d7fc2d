//! Writes a struct back over an entity without losing what it lacks. It is a three-way merge, of what is
//! `stored`, what the struct `read` of that, and the `new` struct.
//!
//! Only the difference between `read` and `new` is applied, so what the struct cannot see or
//! cannot express stays as it is.

use std::collections::HashSet;

use super::error::MappingError;
use super::matching::{Sources, are_confusable, identity, origins, sources};
use crate::entity::{Entity, Property, Value};

pub(super) fn entities(mut stored: Entity, read: &Entity, new: Entity) -> Result<Entity, MappingError> {
    stored
        .properties
        .retain(|name, _| new.properties.contains_key(name) || !read.properties.contains_key(name));
    for (name, new) in new.properties {
        let merged = match (stored.properties.remove(&name), read.properties.get(&name)) {
            (Some(old), Some(read)) => {
                properties(old, read, new).map_err(|error| error.in_property(&name))?
            }
            // The struct skips an embedded one while it has its default value, but others may not.
            (Some(old @ Property { value: Value::Entity(_), .. }), None) => {
                properties(old, &Property::new(Entity::embedded().into(), true), new)?
            }
            (Some(old), None) => replaced(&old, new),
            (None, _) => new,
        };
        stored.properties.insert(name, merged);
    }
    if new.key.is_some() || read.key.is_some() {
        stored.key = new.key;
    }
    Ok(stored)
}

/// `stored` with the properties of `new` in place of its own, whatever is inside those.
pub(super) fn overwritten(mut stored: Entity, new: &Entity) -> Entity {
    for (name, new) in &new.properties {
        let next = stored.properties.get(name).iter().fold(new.clone(), |new, old| replaced(old, new));
        stored.properties.insert(name.clone(), next);
    }
    stored.key = new.key.clone().or(stored.key);
    stored
}

fn properties(stored: Property, read: &Property, new: Property) -> Result<Property, MappingError> {
    let (indexed, meaning) = (stored.indexed && new.indexed, stored.meaning);
    let value = match (stored.value, &read.value, new.value) {
        (Value::Entity(stored), Value::Entity(read), Value::Entity(new)) => {
            entities(stored, read, new)?.into()
        }
        (Value::Array(stored), Value::Array(read), Value::Array(new)) => {
            Value::Array(lists(stored, read, new)?)
        }
        (stored, read, new) if *read == new => stored,
        (Value::GeoPoint { latitude, longitude }, Value::Entity(read), Value::Entity(new)) => {
            let point = Entity::embedded().set("latitude", latitude).set("longitude", longitude).clone();
            let moved = Property::new(entities(point, read, new)?.into(), indexed);
            return Ok(replaced(
                &Property { value: Value::GeoPoint { latitude, longitude }, ..stored },
                moved,
            ));
        }
        (value, _, changed) => {
            return Ok(replaced(&Property { value, ..stored }, Property { value: changed, ..new }));
        }
    };
    Ok(Property { meaning, ..Property::new(value, indexed) })
}

/// `new` with the index settings and meanings that `old` has in the same places.
fn replaced(old: &Property, mut new: Property) -> Property {
    inherit(&mut new, old);
    new
}

fn inherit(new: &mut Property, old: &Property) {
    match (&mut new.value, &old.value) {
        (Value::Array(elements), _) => {
            let old = if let Value::Array(old) = &old.value { typical(old) } else { Some(old) };
            return old.into_iter().for_each(|old| elements.iter_mut().for_each(|new| inherit(new, old)));
        }
        (_, Value::Array(old)) => return typical(old).into_iter().for_each(|old| inherit(new, old)),
        (Value::Entity(point), Value::GeoPoint { .. }) => {
            let degrees = |name| point.get::<f64>(name).ok().flatten();
            if let (Some(latitude), Some(longitude), 2) =
                (degrees("latitude"), degrees("longitude"), point.properties.len())
            {
                new.value = Value::GeoPoint { latitude, longitude };
            }
        }
        (Value::Entity(new), Value::Entity(old)) => {
            for (name, new) in &mut new.properties {
                old.properties.get(name).into_iter().for_each(|old| inherit(new, old));
            }
        }
        _ => {}
    }
    new.indexed &= old.indexed;
    if new.value.type_name() == old.value.type_name() {
        new.meaning = old.meaning;
    }
}

/// The element that new ones take their settings from.
fn typical(elements: &[Property]) -> Option<&Property> {
    elements.iter().find(|element| element.indexed).or(elements.first())
}

/// The [`typical`] element, with the properties that only others have, as another variant does.
fn composite(elements: &[Property]) -> Option<Property> {
    fn add(whole: &mut Property, part: &Property) {
        match (&mut whole.value, &part.value) {
            (Value::Entity(whole), Value::Entity(part)) => {
                for (name, part) in &part.properties {
                    match whole.properties.get_mut(name) {
                        Some(whole) => add(whole, part),
                        None => _ = whole.properties.insert(name.clone(), part.clone()),
                    }
                }
            }
            (Value::Entity(_), _) => {}
            (Value::Array(none), Value::Array(_)) if none.is_empty() => *whole = part.clone(),
            (_, Value::Entity(_)) => whole.value = part.value.clone(),
            _ => {}
        }
    }
    let mut whole = typical(elements)?.clone();
    elements.iter().for_each(|part| add(&mut whole, part));
    Some(whole)
}

fn lists(
    stored: Vec<Property>,
    read: &[Property],
    mut new: Vec<Property>,
) -> Result<Vec<Property>, MappingError> {
    let is_untouched = read == new;
    // Long text takes a whole list out of the indexes, but not one that is already indexed in part.
    let is_long = |element: &Property| element.value.is_too_long_to_index();
    if new.iter().any(is_long) && stored.iter().any(|element| element.indexed != stored[0].indexed) {
        new.iter_mut().for_each(|element| element.indexed = !is_long(element));
    }
    let composite = composite(&stored);
    let fresh = |new| composite.iter().fold(new, |new, old| replaced(old, new));
    let is_plain = |element: &Property| {
        !matches!(element.value, Value::Entity(_))
            && (element.indexed, element.meaning) == (stored[0].indexed, stored[0].meaning)
    };
    let values = |list: &[Property]| list.iter().map(identity).collect::<HashSet<_>>();
    // A field that is only ever written reads as empty, and must not grow with each save.
    if !is_untouched && (read.is_empty() || (stored.iter().all(is_plain) && values(&stored) == values(read)))
    {
        return Ok(new.into_iter().map(fresh).collect());
    }

    if !is_untouched && are_confusable(read, &stored) {
        return Err(MappingError::new(
            "it is unclear which element is which, as some differ only in the order of a list; read it as a `Vec`",
        ));
    }
    let Sources { places, unread } = sources(read, &stored);
    let origins = origins(read, &new, |at| Some(&stored[places[at]?].value))?;
    let survivors: HashSet<_> = origins.iter().flatten().copied().collect();
    let (mut stored, mut merged): (Vec<_>, _) = (stored.into_iter().map(Some).collect(), Vec::new());
    for (at, (new, origin)) in new.into_iter().zip(origins).enumerate() {
        let place = origin.and_then(|origin| places[origin]);
        let element = match place.and_then(|place| stored[place].take()).zip(origin) {
            Some((old, origin)) => {
                properties(old, &read[origin], new).map_err(|error| error.in_element(at))?
            }
            None => fresh(new),
        };
        merged.push((place, element));
    }
    let kept = unread.into_iter().filter(|(_, twin)| twin.is_none_or(|twin| survivors.contains(&twin)));
    merged.extend(kept.filter_map(|(at, _)| Some((Some(at), stored[at].take()?))));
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
