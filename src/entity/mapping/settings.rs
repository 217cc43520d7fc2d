//! Gives a new value the index settings and meanings of the stored one that it replaces.

use crate::entity::{Property, Value};

/// `new` with the index settings and meanings that `old` has in the same places.
pub(super) fn replaced(old: &Property, mut new: Property) -> Property {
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
pub(super) fn composite(elements: &[Property]) -> Option<Property> {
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
