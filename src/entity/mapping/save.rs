//! Writes a struct over a stored entity, keeping as much of that as leaves the struct's value intact.

use std::collections::BTreeSet;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::de::{self, Ignored};
use super::error::{Mapped, MappingError};
use super::matching::differences;
use super::{merge, ser};
use crate::Entity;

const CHANGED_BY_THE_REST: &str =
    "what is stored there besides would change its value; `remove` the property first to replace it whole";

/// `stored` with the fields of `new`, which is an encoded `T`.
pub(super) fn onto<T: Serialize + DeserializeOwned>(stored: &Entity, new: Entity) -> Mapped<Entity> {
    if stored.properties.is_empty() {
        return Ok(Entity { refused: stored.refused.clone(), ..new });
    }
    let ignored = Ignored::default();
    let Ok(read) = de::from_entity::<T>(stored, Some(&ignored)).and_then(|value| ser::to_entity(&value))
    else {
        return onto_unreadable::<T>(stored, &new);
    };
    let merged = merge::entities(stored, &read, &new, &ignored)?;
    check_reads_back::<T>(&merged, &new).map(|()| merged).map_err(MappingError::unreadable)
}

/// What a `T` reads of `entity`, encoded again.
fn as_read<T: Serialize + DeserializeOwned>(entity: &Entity) -> Mapped<Entity> {
    ser::to_entity(&de::from_entity::<T>(entity, None)?)
}

/// What was kept can get in the way: a property under a field's alias, for one, stays beside the new name.
fn check_reads_back<T: Serialize + DeserializeOwned>(merged: &Entity, new: &Entity) -> Mapped<()> {
    let mut changed: BTreeSet<_> = differences(&as_read::<T>(merged)?, new).cloned().collect();
    // A field that does not read all that it writes differs anyway.
    if !changed.is_empty() {
        let Ok(alone) = as_read::<T>(new) else { return Ok(()) };
        differences(&alone, new).for_each(|name| _ = changed.remove(name));
    }
    changed.first().map_or(Ok(()), |name| Err(MappingError::new(CHANGED_BY_THE_REST).in_property(name)))
}

/// For an entity that is not a `T` yet, as when a field is new. Each field keeps what else is stored inside
/// it, unless that would change its value, as a second variant of an enum does. Then it is replaced whole.
fn onto_unreadable<T: Serialize + DeserializeOwned>(stored: &Entity, new: &Entity) -> Mapped<Entity> {
    let mut replaced = merge::overwritten(stored, new);
    // The properties of the fields that `new` skips have to go.
    let read = as_read::<T>(&replaced).map_err(MappingError::unreadable)?;
    replaced
        .properties
        .retain(|name, _| new.properties.contains_key(name) || !read.properties.contains_key(name));
    let meant = as_read::<T>(&replaced).map_err(MappingError::unreadable)?;
    let is_as_meant =
        |entity: &Entity| as_read::<T>(entity).is_ok_and(|read| differences(&read, &meant).next().is_none());

    let mut merged = merge::entities(stored, &merge::restricted(stored, new), new, &Ignored::default())?;
    merged.properties.retain(|name, _| replaced.properties.contains_key(name));
    if is_as_meant(&merged) {
        return Ok(merged);
    }
    for (name, property) in merged.properties {
        let Some(slot) = replaced.properties.get_mut(&name).filter(|slot| **slot != property) else {
            continue;
        };
        let whole = std::mem::replace(slot, property);
        if !is_as_meant(&replaced) {
            replaced.properties.insert(name, whole);
        }
    }
    Ok(replaced)
}

#[cfg(test)]
mod tests;
