//! Datastore's keys: the path of kinds and ids that addresses an entity.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

/// What filters, orders and structs call the key.
pub(crate) const KEY_PROPERTY: &str = "__key__";

/// What tells an entity from the others of its kind and parent.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Id {
    /// None. Other services leave such keys on embedded entities; they address nothing. An integer that
    /// does not fit an `i64` becomes this too, so that its key is refused wherever it is used.
    Incomplete,
    /// A numeric id.
    Number(i64),
    /// A key name.
    Name(String),
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl From<$type> for Id {
            fn from(number: $type) -> Self {
                i64::try_from(number).map_or(Self::Incomplete, Self::Number)
            }
        }
    )*};
}

numbers!(i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize);

macro_rules! names {
    ($($type:ty),*) => {$(
        impl From<$type> for Id {
            fn from(name: $type) -> Self {
                Self::Name(name.into())
            }
        }
    )*};
}

names!(String, &String, &str, Box<str>, Cow<'_, str>);

impl From<Arc<str>> for Id {
    fn from(name: Arc<str>) -> Self {
        Self::from(&*name)
    }
}

/// The address of an entity: a path of kinds and ids, in the client's namespace unless it names another.
///
/// With serde it is text, such as `User/42/Order/2027-001`, except in an entity, where it is a key.
///
/// ```
/// use datastore_lock::Key;
///
/// let order = Key::new("User", 42).child("Order", "2027-001");
/// assert_eq!(order.parent(), Some(Key::new("User", 42)));
/// ```
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    /// Project and database, where a stored reference points outside the client's own.
    pub(crate) elsewhere: Option<Box<(String, String)>>,
    pub(crate) namespace: Option<String>,
    /// From the root down; never empty. Shared, as a request copies its keys many times.
    pub(crate) path: Arc<[(String, Id)]>,
}

impl Key {
    /// The key of a root entity.
    pub fn new(kind: impl Into<String>, id: impl Into<Id>) -> Self {
        Self { elsewhere: None, namespace: None, path: [(kind.into(), id.into())].into() }
    }

    /// The key of an entity below this one.
    #[must_use]
    pub fn child(&self, kind: impl Into<String>, id: impl Into<Id>) -> Self {
        let path = self.path.iter().cloned().chain([(kind.into(), id.into())]).collect();
        Self { path, ..self.clone() }
    }

    /// The same path in `namespace`. The default namespace is `""`.
    #[must_use]
    pub fn in_namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = Some(namespace.into());
        self
    }

    /// The key one level up, if this is not a root.
    pub fn parent(&self) -> Option<Self> {
        let path = &self.path[..self.path.len() - 1];
        (!path.is_empty()).then(|| Self { path: path.into(), ..self.clone() })
    }

    /// The entity's kind.
    pub fn kind(&self) -> &str {
        &self.path[self.path.len() - 1].0
    }

    /// The entity's id.
    pub fn id(&self) -> &Id {
        &self.path[self.path.len() - 1].1
    }

    /// The entity's key name, if its id is one.
    pub fn name(&self) -> Option<&str> {
        match self.id() {
            Id::Name(name) => Some(name),
            _ => None,
        }
    }

    /// The namespace, or `None` for the client's.
    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }

    /// The one spelling of this key for a client in `namespace`.
    pub(crate) fn seen_from(&self, namespace: &str) -> Self {
        let mut key = self.clone();
        key.namespace.take_if(|own| own == namespace);
        key
    }

    /// The same key with another last id.
    pub(crate) fn with_id(&self, id: impl Into<Id>) -> Self {
        let mut key = self.clone();
        Arc::make_mut(&mut key.path)[self.path.len() - 1].1 = id.into();
        key
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.path.iter().all(|(_, id)| *id != Id::Incomplete)
    }

    /// Its size as Datastore counts it.
    pub(crate) fn size(&self) -> usize {
        let step = |(kind, id): &(String, Id)| match id {
            Id::Name(name) => kind.len() + name.len() + 2,
            _ => kind.len() + 9,
        };
        self.path.iter().map(step).sum::<usize>() + self.namespace().map_or(0, str::len) + 16
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (level, (kind, id)) in self.path.iter().enumerate() {
            write!(f, "{}{}", if level == 0 { "" } else { "/" }, kind.escape_debug())?;
            match id {
                Id::Incomplete => f.write_str("()")?,
                Id::Number(number) => write!(f, "({number})")?,
                Id::Name(name) => write!(f, "({name:?})")?,
            }
        }
        self.namespace().map_or(Ok(()), |namespace| write!(f, " in namespace {namespace:?}"))
    }
}
