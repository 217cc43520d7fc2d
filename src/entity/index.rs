//! Whether a query finds an entity, and where in its order, as Datastore's indexes decide it.
//!
//! The memory store answers queries with this, and a transaction places its own writes.

use std::cmp::Reverse;

use jiff::tz::Offset;
use serde::{Deserialize, Serialize};

use super::query::Filter;
use super::{Entity, KEY_PROPERTY, Key, Op, Property, Query, Value};

/// A value in an index. The variants are in Datastore's order of types.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum IndexEntry {
    Null,
    /// An integer, or a time in microseconds.
    Fixed(i64),
    Bool(bool),
    /// Text or a blob.
    Bytes(Vec<u8>),
    Double(u64),
    Point(u64, u64),
    Key(Key),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Column {
    Ascending(IndexEntry),
    Descending(Reverse<IndexEntry>),
}

/// An entity's place among the results of one query.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Position(Vec<Column>, Key);

impl Query {
    /// Whether `key` is of the kind, in the namespace and below the ancestor of this [checked](Self::checked) query.
    pub(crate) fn covers(&self, key: &Key) -> bool {
        key.kind() == self.kind
            && key.namespace == self.namespace
            && self.ancestor.as_ref().is_none_or(|ancestor| key.path.starts_with(&ancestor.path))
    }

    /// Where the query finds `entity`, if it does, for a client in the namespace `home`.
    pub(crate) fn position(&self, entity: &Entity, home: &str) -> Option<Position> {
        let key = entity.key().filter(|key| self.covers(key))?;
        let mut equalities = self.filters.iter().filter(|filter| !filter.op.is_inequality());
        if !equalities
            .all(|filter| entries(entity, &filter.property, home).iter().any(|it| filter.admits(it, home)))
        {
            return None;
        }
        // Of a list, one element must meet all inequalities, and the first that does decides the place.
        let column = |(property, descending): (&str, bool)| {
            let filters = || self.filters.iter().filter(|filter| filter.property == property);
            let has_range = filters().any(|filter| filter.op.is_inequality());
            let admitted = entries(entity, property, home).into_iter().filter(|entry| match has_range {
                true => filters().all(|filter| !filter.op.is_inequality() || filter.admits(entry, home)),
                false => filters().next().is_none() || filters().any(|filter| filter.admits(entry, home)),
            });
            match descending {
                true => admitted.max().map(|entry| Column::Descending(Reverse(entry))),
                false => admitted.min().map(Column::Ascending),
            }
        };
        Some(Position(self.columns().into_iter().map(column).collect::<Option<_>>()?, key.clone()))
    }

    /// The properties that decide the order, and whether each descends. An inequality implies one.
    pub(crate) fn columns(&self) -> Vec<(&str, bool)> {
        let mut columns: Vec<_> =
            self.orders.iter().map(|order| (&*order.property, order.descending)).collect();
        for Filter { property, .. } in self.filters.iter().filter(|filter| filter.op.is_inequality()) {
            if columns.iter().all(|(known, _)| known != property) {
                columns.push((property, false));
            }
        }
        columns
    }

    /// Whether Datastore can return a result again, once for each element of a list. Without
    /// the `entity`, any property may be a list.
    pub(crate) fn may_repeat(&self, entity: Option<&Entity>) -> bool {
        let scanned = self.filters.iter().filter(|filter| filter.op != Op::Eq).map(|filter| &filter.property);
        (scanned.chain(self.orders.iter().map(|order| &order.property)))
            .filter(|property| *property != KEY_PROPERTY)
            .any(|property| entity.is_none_or(|entity| entries(entity, property, "").len() > 1))
    }
}

impl Filter {
    fn admits(&self, entry: &IndexEntry, home: &str) -> bool {
        let compare = |value| IndexEntry::of(value, home).map(|own| entry.cmp(&own));
        if let Value::Array(list) = &self.value {
            let is_listed =
                list.iter().filter_map(|element| compare(&element.value)).any(|order| order.is_eq());
            return is_listed == (self.op == Op::In);
        }
        compare(&self.value).is_some_and(|order| match self.op {
            Op::Eq | Op::In => order.is_eq(),
            Op::Ne | Op::NotIn => order.is_ne(),
            Op::Lt => order.is_lt(),
            Op::Le => order.is_le(),
            Op::Gt => order.is_gt(),
            Op::Ge => order.is_ge(),
        })
    }
}

/// What the index of `path` holds for `entity`.
fn entries(entity: &Entity, path: &str, home: &str) -> Vec<IndexEntry> {
    if path == KEY_PROPERTY {
        return entity.key().map(|key| IndexEntry::Key(key.seen_from(home))).into_iter().collect();
    }
    let mut found: Vec<_> = indexed(entity, path).filter_map(|value| IndexEntry::of(value, home)).collect();
    // A name can have dots of its own.
    for (dot, _) in path.match_indices('.') {
        for value in indexed(entity, &path[..dot]) {
            if let Value::Entity(inner) = value {
                found.extend(entries(inner, &path[dot + 1..], home));
            }
        }
    }
    found
}

fn indexed<'a>(entity: &'a Entity, name: &str) -> impl Iterator<Item = &'a Value> {
    let values = match entity.properties.get(name) {
        Some(Property { value: Value::Array(elements), .. }) => elements,
        other => other.map(std::slice::from_ref).unwrap_or_default(),
    };
    values.iter().filter(|property| property.indexed).map(|property| &property.value)
}

impl IndexEntry {
    fn of(value: &Value, home: &str) -> Option<Self> {
        let micros = |nanos: i128| i64::try_from(nanos.div_euclid(1000)).ok().map(Self::Fixed);
        Some(match value {
            Value::Null => Self::Null,
            Value::Integer(number) => Self::Fixed(*number),
            Value::Timestamp(time) => micros(time.as_nanosecond())?,
            Value::EndOfTime(time) => {
                micros(time.duration_since(Offset::UTC.to_datetime(jiff::Timestamp::UNIX_EPOCH)).as_nanos())?
            }
            Value::Bool(truth) => Self::Bool(*truth),
            Value::String(text) => Self::Bytes(text.clone().into_bytes()),
            Value::Blob(bytes) => Self::Bytes(bytes.clone()),
            Value::Double(number) => Self::Double(sortable(*number)),
            Value::GeoPoint { latitude, longitude } => Self::Point(sortable(*latitude), sortable(*longitude)),
            Value::Key(key) if key.elsewhere.is_some() => Self::Key(key.clone()),
            Value::Key(key) => Self::Key(key.seen_from(home)),
            Value::Entity(_) | Value::Array(_) => return None,
        })
    }
}

/// Bits that sort as the numbers do, with NaN last.
fn sortable(number: f64) -> u64 {
    match number.to_bits() {
        _ if number.is_nan() => u64::MAX,
        bits if number.is_sign_negative() => !bits,
        bits => bits | 1 << 63,
    }
}
