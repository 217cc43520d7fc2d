//! Works out which elements of two lists correspond, since Datastore gives elements no identity.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};

use jiff::Timestamp;

use super::error::{Mapped, MappingError};
use crate::entity::{Entity, Property, Value};
use crate::hash::hash;

/// How many others an element is compared with at most, so that the time stays linear in a list's length.
const MAX_COMPARISONS: usize = 500;

/// Where the elements that a struct has read are in the stored list.
pub(super) struct Sources {
    /// For each element that was read, its place.
    pub(super) places: Vec<Option<usize>>,
    /// The other places, each with the element that was read in its stead, if any. A set reads only one of
    /// those that look alike, and a lenient list skips what it does not understand.
    pub(super) unread: Vec<(usize, Option<usize>)>,
}

/// A set reads its elements in an order of its own, so they are recognised by their fields.
pub(super) fn sources(read: &[Property], stored: &[Property]) -> Sources {
    if are_views_of(read, stored) {
        return Sources { places: (0..read.len()).map(Some).collect(), unread: Vec::new() };
    }
    let (read, stored): (Vec<_>, Vec<_>) =
        (read.iter().map(fields).collect(), stored.iter().map(fields).collect());
    let (mut places, mut free) = (vec![None; read.len()], BTreeSet::from_iter(0..stored.len()));
    let mut twins = HashMap::new();
    // An element that was given a default value finds no partner while others hold that value.
    for _ in 0..2 {
        let open: BTreeSet<_> = (0..read.len()).filter(|at| places[*at].is_none()).collect();
        let common = &all_of(&read, &open) & &all_of(&stored, &free);
        let look =
            |fields: &FieldHashes| hash(Vec::from_iter(fields.iter().filter(|it| common.contains(it))));
        let looks: BTreeMap<_, _> = open.iter().map(|at| (*at, look(&read[*at]))).collect();
        let readers: HashMap<_, _> = looks.iter().map(|(at, look)| (*look, *at)).collect();
        let mut alike = HashMap::<_, VecDeque<_>>::new();
        for at in free.clone() {
            let look = look(&stored[at]);
            if read.len() == stored.len() && looks.get(&at) == Some(&look) {
                places[at] = free.take(&at);
            } else if let Some(reader) = readers.get(&look) {
                twins.entry(at).or_insert(*reader);
                alike.entry(look).or_default().push_back(at);
            }
        }
        for (at, look) in looks {
            places[at] = places[at].or_else(|| free.take(&alike.get_mut(&look)?.pop_front()?));
        }
    }
    places.iter_mut().filter(|place| place.is_none()).for_each(|place| *place = free.pop_first());
    Sources { places, unread: free.into_iter().map(|at| (at, twins.get(&at).copied())).collect() }
}

/// Whether [`sources`] could mix up two elements, because they differ only in the order of an inner list.
pub(super) fn are_confusable(read: &[Property], stored: &[Property]) -> bool {
    let mut forms = HashMap::new();
    !are_views_of(read, stored)
        && read.iter().any(|it| *forms.entry(digest(&it.value)).or_insert(&it.value) != &it.value)
}

/// For each element of `new`, the one of `read` that it has come from. One that is unchanged is known
/// wherever it moves, and a changed one by its position. `was` gives what is stored for an element of `read`.
///
/// It fails if properties that the struct lacks would depend on a guess.
pub(super) fn origins<'a>(
    read: &[Property],
    new: &[Property],
    was: impl Fn(usize) -> Option<&'a Value>,
) -> Mapped<Vec<Option<usize>>> {
    let mut alike = HashMap::<_, (Vec<usize>, Vec<usize>)>::new();
    read.iter().enumerate().for_each(|(at, element)| alike.entry(identity(element)).or_default().0.push(at));
    new.iter().enumerate().for_each(|(at, element)| alike.entry(identity(element)).or_default().1.push(at));
    // The elements of `read` that are not in `new`, and whether another that looks the same could be meant.
    let (mut origins, mut gone) = (vec![None; new.len()], BTreeMap::new());
    for (mut before, mut after) in alike.into_values() {
        // If some have been changed or removed, those that are where they were are the others.
        if before.len() != after.len() {
            let is_mixed = !after.is_empty() && before.iter().any(|at| was(*at) != was(before[0]));
            let stays: HashSet<_> =
                before.iter().copied().filter(|at| after.binary_search(at).is_ok()).collect();
            stays.iter().for_each(|at| origins[*at] = Some(*at));
            [&mut before, &mut after].into_iter().for_each(|places| places.retain(|at| !stays.contains(at)));
            gone.extend(before.iter().skip(after.len()).map(|at| (*at, is_mixed)));
        }
        after.into_iter().zip(before).for_each(|(at, origin)| origins[at] = Some(origin));
    }

    // A hash set inside an element comes out in another order each time that it is read.
    let mut reordered = HashMap::<_, (Vec<usize>, Vec<usize>)>::new();
    gone.keys().for_each(|at| reordered.entry(digest(&read[*at].value)).or_default().0.push(*at));
    for at in (0..new.len()).filter(|at| origins[*at].is_none()) {
        reordered.entry(digest(&new[at].value)).or_default().1.push(at);
    }
    for (before, after) in reordered.into_values() {
        if let (&[origin], &[at]) = (&before[..], &after[..]) {
            origins[at] = Some(origin);
            gone.remove(&origin);
        }
    }

    let changed = Candidates::new(new, (0..new.len()).filter(|at| origins[*at].is_none()));
    let left = Candidates::new(read, gone.keys().copied());
    for (at, has_twin) in gone {
        let has_more = was(at).is_some_and(|was| has_unread(was, &read[at].value));
        let is_unclear = match (&left.elements[&at], changed.elements.get(&at)) {
            (before, Some(after)) => {
                origins[at] = Some(at);
                has_more && (changed.has_rival(before, after) || left.has_rival(after, before))
            }
            (_, None) => has_twin || (has_more && !changed.elements.is_empty()),
        };
        if is_unclear {
            let problem = "it has properties that the struct lacks, and it is unclear which element was removed or \
                           changed; give the struct a field that tells elements apart, and save changes apart \
                           from moves and removals, or one at a time";
            return Err(MappingError::new(problem).in_element(at));
        }
    }
    Ok(origins)
}

/// Some elements of a list, indexed by their fields.
struct Candidates {
    elements: HashMap<usize, FieldHashes>,
    with_field: HashMap<u64, Vec<usize>>,
}

impl Candidates {
    fn new(list: &[Property], places: impl Iterator<Item = usize>) -> Self {
        let elements: HashMap<_, _> = places.map(|at| (at, fields(&list[at]))).collect();
        let mut with_field = HashMap::<_, Vec<_>>::new();
        for (at, fields) in &elements {
            fields.iter().for_each(|field| with_field.entry(*field).or_default().push(*at));
        }
        Self { elements, with_field }
    }

    /// Whether `element` agrees with one of them on as many fields as with `usual`, and not on the same ones.
    /// If too many resemble it to tell, one is taken to: a save is then refused, not guessed.
    fn has_rival(&self, element: &FieldHashes, usual: &FieldHashes) -> bool {
        let differing = element - usual;
        let is_rival = |at: &usize| {
            let other = &self.elements[at];
            !differing.is_disjoint(other)
                && element.intersection(other).count() + differing.len() >= element.len()
        };
        // A rival has one of the differing fields, and one of any fields that outnumber those. So
        // only the holders of the rarest need a look.
        let holders = |field: &u64| self.with_field.get(field).map_or(&[][..], Vec::as_slice);
        let mut rarest: Vec<_> = element.iter().map(holders).collect();
        rarest.sort_by_key(|holders| holders.len());
        rarest.truncate(differing.len() + 1);
        let fewest = std::cmp::min_by_key(rarest, differing.iter().map(holders).collect(), |lists| {
            lists.iter().map(|holders| holders.len()).sum::<usize>()
        });
        let mut resembling = fewest.into_iter().flatten();
        resembling.by_ref().take(MAX_COMPARISONS).any(is_rival) || resembling.next().is_some()
    }
}

/// A hash of the path and the value of each field, at any depth of embedded entities.
type FieldHashes = BTreeSet<u64>;

fn fields(element: &Property) -> FieldHashes {
    fn collect(value: &Value, path: u64, fields: &mut FieldHashes) {
        if let Value::Entity(entity) = value {
            fields.extend(entity.key.iter().map(|key| hash((path, key))));
            entity.properties.iter().for_each(|(name, it)| collect(&it.value, hash((path, name)), fields));
        } else {
            fields.insert(hash((path, digest(value))));
        }
    }
    let mut fields = FieldHashes::new();
    collect(&element.value, 0, &mut fields);
    fields
}

fn all_of(elements: &[FieldHashes], places: &BTreeSet<usize>) -> HashSet<u64> {
    places.iter().flat_map(|at| &elements[*at]).copied().collect()
}

/// Equal for equal values. A `Value` has no hash, as it can be a float.
pub(super) fn identity(element: &Property) -> String {
    format!("{:?}", element.value)
}

/// Equal for values that differ only in the order of their lists, which a set does not keep.
fn digest(value: &Value) -> u64 {
    match value {
        Value::Entity(entity) => hash((
            &entity.key,
            Vec::from_iter(entity.properties.iter().map(|(name, it)| (name, digest(&it.value)))),
        )),
        Value::Array(elements) => hash(elements.iter().map(|it| u128::from(digest(&it.value))).sum::<u128>()),
        Value::String(text) => hash(text),
        Value::Blob(bytes) => hash(bytes),
        // Node's client stores whole numbers as integers.
        Value::Double(number) if *number == *number as i64 as f64 => hash(*number as i64),
        Value::Integer(number) => hash(number),
        other => hash((0_u8, format!("{other:?}"))),
    }
}

/// The properties in which two forms of a struct differ, other than by the order of its lists.
pub(super) fn differences<'a>(one: &'a Entity, other: &'a Entity) -> impl Iterator<Item = &'a String> {
    one.properties.keys().chain(other.properties.keys()).filter(move |name| {
        let [one, other] = [one, other].map(|entity| entity.properties.get(*name).map(|it| &it.value));
        one != other && one.map(digest) != other.map(digest)
    })
}

/// Whether each of `read` can have come from the element of `stored` at its own position.
fn are_views_of(read: &[Property], stored: &[Property]) -> bool {
    read.len() == stored.len()
        && read.iter().zip(stored).all(|(read, stored)| is_view_of(&read.value, &stored.value))
}

fn is_view_of(read: &Value, stored: &Value) -> bool {
    match (read, stored) {
        // A field can be missing, but two variants of an enum have none in common.
        (Value::Entity(read), Value::Entity(stored)) => {
            let fields = read.properties.iter();
            let mut common =
                fields.filter_map(|(name, read)| Some((read, stored.properties.get(name)?))).peekable();
            (read.properties.is_empty() || stored.properties.is_empty() || common.peek().is_some())
                && common.all(|(read, stored)| is_view_of(&read.value, &stored.value))
        }
        (Value::Array(read), Value::Array(stored)) => are_views_of(read, stored),
        (Value::Double(read), Value::Integer(stored)) => {
            [*stored as f64, f64::from(*stored as f32)].contains(read)
        }
        (Value::Double(read), Value::Double(stored)) => {
            read.total_cmp(stored).is_eq() || *read == f64::from(*stored as f32)
        }
        (Value::Timestamp(read), Value::EndOfTime(_)) => read.as_second() == Timestamp::MAX.as_second(),
        _ => read == stored,
    }
}

/// Whether `stored` holds anything that is not in `read`.
fn has_unread(stored: &Value, read: &Value) -> bool {
    match (stored, read) {
        (Value::Entity(stored), Value::Entity(read)) => {
            stored.key != read.key
                || stored.properties.iter().any(|(name, stored)| {
                    read.properties.get(name).is_none_or(|read| has_unread(&stored.value, &read.value))
                })
        }
        (Value::Array(stored), Value::Array(read)) => {
            stored.len() > read.len()
                || stored.iter().zip(read).any(|(stored, read)| has_unread(&stored.value, &read.value))
        }
        _ => false,
    }
}
