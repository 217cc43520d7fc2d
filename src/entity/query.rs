//! Describes a query: its kind, filters and order. It also checks that Datastore could run it.

use super::value::MAX_INDEXED_BYTES;
use super::{Entity, IntoValue, KEY_PROPERTY, Key, Property, Value};
use crate::limits::{check_name, check_namespace};
use crate::{Error, Result};

const MAX_IN_VALUES: usize = 30;
const MAX_NOT_IN_VALUES: usize = 10;

/// How a filter compares a property with its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Op {
    /// Equal. For a list, this asks whether it contains the value.
    Eq,
    /// Not equal.
    Ne,
    /// Less than.
    Lt,
    /// Less than or equal.
    Le,
    /// Greater than.
    Gt,
    /// Greater than or equal.
    Ge,
    /// Equal to one of a `Vec` of up to 30 values.
    In,
    /// Equal to none of a `Vec` of up to 10 values.
    NotIn,
}

impl Op {
    pub(super) fn is_inequality(self) -> bool {
        !matches!(self, Self::Eq | Self::In)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Filter {
    pub(crate) property: String,
    pub(crate) op: Op,
    pub(crate) value: Value,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Order {
    pub(crate) property: String,
    pub(crate) descending: bool,
}

/// Which entities of a kind to find, and in what order. [`Client::query`](crate::Client::query) and
/// [`Transaction::query`](crate::Transaction::query) run it, and report any mistake in it.
///
/// A property is named as in `total`, `address.city` or `__key__`. Entities in which it is missing
/// or unindexed are not found.
///
/// ```
/// use datastore_lock::{Key, Op, Query};
///
/// let largest = Query::new("Order")
///     .ancestor(&Key::new("User", 42))
///     .filter("total", Op::Ge, 100)
///     .order_by_desc("total")
///     .limit(20);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Query {
    pub(crate) kind: String,
    /// `None` for the client's.
    pub(crate) namespace: Option<String>,
    pub(crate) ancestor: Option<Key>,
    pub(crate) filters: Vec<Filter>,
    pub(crate) orders: Vec<Order>,
    pub(crate) limit: Option<usize>,
    pub(crate) cursor: Option<String>,
    /// The first value that a filter could not take, by its property.
    refused: Option<(String, String)>,
}

impl Query {
    /// All entities of `kind`.
    pub fn new(kind: impl Into<String>) -> Self {
        let (filters, orders) = (Vec::new(), Vec::new());
        let kind = kind.into();
        Self {
            kind,
            namespace: None,
            ancestor: None,
            filters,
            orders,
            limit: None,
            cursor: None,
            refused: None,
        }
    }

    /// Looks in `namespace` instead of the client's. The default namespace is `""`.
    pub fn in_namespace(self, namespace: impl Into<String>) -> Self {
        Self { namespace: Some(namespace.into()), ..self }
    }

    /// Only `key` itself and the entities below it, at any depth, in its namespace. It need not exist.
    pub fn ancestor(self, key: &Key) -> Self {
        Self { ancestor: Some(key.clone()), ..self }
    }

    /// Adds a condition. An entity must meet all of them.
    pub fn filter(mut self, property: impl Into<String>, op: Op, value: impl IntoValue) -> Self {
        let property = property.into();
        match value.into_value() {
            Ok(value) => self.filters.push(Filter { property, op, value }),
            Err(problem) => _ = self.refused.get_or_insert((property, problem)),
        }
        self
    }

    /// Sorts by `property`, smallest first, within any earlier order.
    pub fn order_by(mut self, property: impl Into<String>) -> Self {
        self.orders.push(Order { property: property.into(), descending: false });
        self
    }

    /// Sorts by `property`, largest first, within any earlier order.
    pub fn order_by_desc(mut self, property: impl Into<String>) -> Self {
        self.orders.push(Order { property: property.into(), descending: true });
        self
    }

    /// Ends after `most` results.
    pub fn limit(self, most: usize) -> Self {
        Self { limit: Some(most), ..self }
    }

    /// Goes on from a [`Results::cursor`](crate::Results::cursor) of the same query.
    pub fn start_after(self, cursor: impl Into<String>) -> Self {
        Self { cursor: Some(cursor.into()), ..self }
    }

    /// The one spelling of this query for a client in the namespace `home`, if Datastore can run it.
    pub(crate) fn checked(&self, home: &str) -> Result<Self> {
        check_name("kind", &self.kind)?;
        if let Some((property, problem)) = &self.refused {
            return Err(self.invalid(&format!("has a filter on {property:?} in which {problem}")));
        }
        let of_ancestor = self.ancestor.as_ref().and_then(Key::namespace);
        let namespace = self.namespace.as_deref().or(of_ancestor).unwrap_or(home);
        check_namespace(namespace)?;
        let mut query = Self { namespace: (namespace != home).then(|| namespace.to_owned()), ..self.clone() };
        let adopt = |key: &mut Key| {
            key.check()?;
            if key.namespace().is_some_and(|own| own != namespace) {
                return Err(self.invalid(&format!("is in the namespace {namespace:?}, but names {key}")));
            }
            key.namespace = (namespace != home).then(|| namespace.to_owned());
            Ok(())
        };
        query.ancestor.iter_mut().try_for_each(adopt)?;
        for filter in &mut query.filters {
            self.check_filter(filter)?;
            match &mut filter.value {
                _ if filter.property != KEY_PROPERTY => {}
                Value::Array(elements) => elements
                    .iter_mut()
                    .filter_map(|element| as_key(&mut element.value))
                    .try_for_each(adopt)?,
                value => as_key(value).into_iter().try_for_each(adopt)?,
            }
        }
        for (place, Order { property, .. }) in self.orders.iter().enumerate() {
            check_property_name(property)?;
            if self.orders[..place].iter().any(|earlier| earlier.property == *property) {
                return Err(self.invalid(&format!("sorts by {property:?} twice")));
            }
        }
        let count = |ops: &[Op]| self.filters.iter().filter(|filter| ops.contains(&filter.op)).count();
        if count(&[Op::Ne, Op::NotIn]) > 1 || (count(&[Op::NotIn]) > 0 && count(&[Op::In]) > 0) {
            return Err(self.invalid("can have only one `Ne` or `NotIn`, and no `NotIn` beside an `In`"));
        }
        Ok(query)
    }

    fn check_filter(&self, Filter { property, op, value }: &Filter) -> Result<()> {
        check_property_name(property)?;
        let invalid = |problem: &str| Err(self.invalid(&format!("has a filter on {property:?} {problem}")));
        let most = if *op == Op::In { MAX_IN_VALUES } else { MAX_NOT_IN_VALUES };
        let values = match (op, value) {
            (Op::In | Op::NotIn, Value::Array(list)) if (1..=most).contains(&list.len()) => {
                list.iter().map(|element| &element.value).collect()
            }
            (Op::In | Op::NotIn, _) => return invalid(&format!("that needs a list of 1 to {most} values")),
            _ => vec![value],
        };
        values.into_iter().try_for_each(|value| match value {
            Value::Key(key) if key.is_complete() => Ok(()),
            _ if property == KEY_PROPERTY => invalid("that needs a complete key"),
            Value::Array(_) => invalid("whose value is a list; use `In`, or one `Eq` for each element"),
            Value::Entity(_) => {
                invalid("whose value is an entity; name a property in it, as in `address.city`")
            }
            _ if value.is_too_long_to_index() => {
                invalid(&format!("whose value is over {MAX_INDEXED_BYTES} bytes, which no index holds"))
            }
            _ => Entity::embedded().check_property(property, &Property::new(value.clone(), true), true),
        })
    }

    pub(crate) fn invalid(&self, problem: &str) -> Error {
        Error::Invalid(format!("the query of {:?} {problem}", self.kind))
    }
}

fn check_property_name(name: &str) -> Result<()> {
    if name == KEY_PROPERTY { Ok(()) } else { check_name("property name", name) }
}

fn as_key(value: &mut Value) -> Option<&mut Key> {
    if let Value::Key(key) = value { Some(key) } else { None }
}
