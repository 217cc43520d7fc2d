//! What the crate needs from a database: four operations, their arguments and their failures.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use jiff::Timestamp;

use crate::{Entity, Key, Query};

/// What the crate needs from a database. Each call is one attempt: timeouts and retries are the
/// caller's, and so is dropping the future.
pub trait Store: Send + Sync + 'static {
    /// Reads `keys`, which are distinct, and answers in their order. Sees every commit that was
    /// acknowledged before the call.
    fn lookup(&self, keys: Vec<Key>) -> BoxFuture<'_, Result<Vec<Reading>, StoreError>>;

    /// Reads one page of a query, or of a kind's entities that have names, in order of key.
    fn scan(&self, range: Range) -> BoxFuture<'_, Result<Page, StoreError>>;

    /// Applies all of `writes`, whose keys are distinct, or none of them.
    fn commit(&self, writes: Vec<Write>) -> BoxFuture<'_, Result<Committed, StoreError>>;

    /// Completes each of `keys` with a numeric id that is never given out again, and answers in their
    /// order. A store that holds no users' data need not.
    fn allocate_ids(&self, _keys: Vec<Key>) -> BoxFuture<'_, Result<Vec<Key>, StoreError>> {
        Box::pin(async { Err(StoreError::new(Failure::Config, "this store cannot allocate ids")) })
    }
}

/// An entity as the store has it.
#[derive(Clone, Debug, PartialEq)]
pub struct Stored {
    /// The entity, with its key.
    pub entity: Arc<Entity>,
    /// Rises with every change of this key, also across a delete.
    pub version: u64,
    /// When it last changed, on the store's clock.
    pub updated: Timestamp,
}

/// The answer to a lookup of one key.
#[derive(Clone, Debug, PartialEq)]
pub struct Reading {
    /// The entity, if there is one.
    pub stored: Option<Stored>,
    /// When it was read, on the store's clock.
    pub time: Timestamp,
}

/// The part of a kind that a scan asks for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Range {
    /// The kind, in the client's namespace.
    pub kind: String,
    /// Where in the tree of keys.
    pub scope: Scope,
    /// Of root entities, only names that start with this.
    pub prefix: String,
    /// The [`Page::next`] of the page before, if any.
    pub cursor: Option<String>,
    /// The most entities wanted.
    pub limit: usize,
}

/// Which entities of a kind a scan covers.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Scope {
    /// Those that have no parent.
    #[default]
    Roots,
    /// Those that have a parent.
    Children,
    /// The keys alone of one entity's children, which cost one read however many they are.
    KeysUnder {
        /// It need not exist.
        parent: Key,
        /// Only names from this one on.
        from: String,
    },
    /// Those that a user's query finds, in its order. The range's cursor and limit replace the query's.
    Query {
        /// It has passed the client's checks.
        query: Arc<Query>,
        /// Whether the keys alone are wanted.
        keys_only: bool,
    },
}

impl Range {
    pub(crate) fn covers(&self, key: &Key) -> bool {
        let in_scope = match (&self.scope, key.name()) {
            (Scope::Query { query, .. }, _) => return query.covers(key),
            (_, None) => false,
            (Scope::Roots, Some(name)) => key.path.len() == 1 && name.starts_with(&self.prefix),
            (Scope::Children, _) => key.path.len() > 1,
            (Scope::KeysUnder { parent, from }, Some(name)) => {
                key.parent().as_ref() == Some(parent) && name >= from.as_str()
            }
        };
        key.kind() == self.kind && key.namespace.is_none() && in_scope
    }

    pub(crate) fn is_keys_only(&self) -> bool {
        matches!(self.scope, Scope::KeysUnder { .. } | Scope::Query { keys_only: true, .. })
    }
}

/// The answer to a scan. It can be empty and still not be the last.
#[derive(Clone, Debug, PartialEq)]
pub struct Page {
    /// The entities, in order.
    pub entities: Vec<Stored>,
    /// In their place, if the scope asks for keys alone.
    pub keys: Vec<Key>,
    /// For [`Scope::Query`], the position after each result, in characters that are safe in a URL.
    pub cursors: Vec<String>,
    /// Where to go on, or `None` at the end.
    pub next: Option<String>,
    /// When they were read, on the store's clock.
    pub time: Timestamp,
}

/// What must be true of a key for a commit to apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expect {
    /// Nothing.
    Any,
    /// There is no such entity.
    Absent,
    /// The entity exists, at this version.
    Version(u64),
}

impl Expect {
    /// The expectation that a key is still as it was read.
    pub(crate) fn unchanged(version: Option<u64>) -> Self {
        version.map_or(Self::Absent, Self::Version)
    }

    pub(crate) fn is_met_by(self, stored: Option<&Stored>) -> bool {
        self == Self::Any || self == Self::unchanged(stored.map(|stored| stored.version))
    }
}

/// One key's part in a commit. Writing what is there already checks `expect` and changes nothing.
#[derive(Clone, Debug, PartialEq)]
pub struct Write {
    /// The key.
    pub key: Key,
    /// Its precondition.
    pub expect: Expect,
    /// Its new entity, or `None` to delete it.
    pub entity: Option<Arc<Entity>>,
}

impl Write {
    pub(crate) fn delete(key: Key, expect: Expect) -> Self {
        Self { key, expect, entity: None }
    }

    /// Whether its precondition fails on the key as `reading` found it.
    pub(crate) fn is_stale(&self, reading: &Reading) -> bool {
        !self.expect.is_met_by(reading.stored.as_ref())
    }

    /// The error for a failed precondition, in a store that imitates Datastore. There, only a failed
    /// insert says outright that it was a conflict.
    pub(crate) fn precondition_error(&self) -> StoreError {
        let kind = if self.expect == Expect::Absent { Failure::Conflict } else { Failure::Refused };
        StoreError::new(kind, format!("the precondition on {} failed", self.key))
    }

    /// Roughly what it adds to a request, in bytes.
    pub(crate) fn size(&self) -> usize {
        self.entity.as_ref().map_or_else(|| self.key.size(), |entity| entity.size())
    }
}

/// The answer to a commit that applied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Committed {
    /// For each write in order: the entity's version and update time, or for a delete any
    /// version and the time of the commit.
    pub results: Vec<(u64, Timestamp)>,
}

/// The result of one attempt at a request.
pub(crate) type Answer<T> = Result<T, StoreError>;

/// A failed attempt.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct StoreError {
    /// What the caller may conclude, and do about it.
    pub kind: Failure,
    /// The cause and, where there is one, the remedy. Safe to print.
    pub message: crate::Cause,
}

impl StoreError {
    /// An error of `kind`.
    pub fn new(kind: Failure, message: impl Into<crate::Cause>) -> Self {
        Self { kind, message: message.into() }
    }
}

/// The kinds of failed attempt. Only after `Unanswered` and `Internal` can a commit have applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// Another writer certainly got in the way (`ALREADY_EXISTS`, `ABORTED`).
    Conflict,
    /// Turned down: a conflict if a re-read shows another version, and otherwise final.
    Refused,
    /// Turned down for a reason that has nothing to do with what was asked, as by a proxy. Final.
    Denied,
    /// The commit has more keys than the 25 of entity-group mode, or the reply would be too large.
    TooManyKeys,
    /// Never sent. Worth trying again.
    Unsent,
    /// Shed by the store, as with a 429. Worth trying again, once the whole client has slowed down.
    Transient,
    /// No usable reply. A commit may have applied, or may still. Worth trying again.
    Unanswered,
    /// Like `Unanswered`, but worth only one more try.
    Internal,
    /// Credentials are missing or insufficient.
    Credentials,
    /// The project, database or endpoint is wrong.
    Config,
}

impl Failure {
    /// Whether the store looked at the request and turned it down, as it does a stale write.
    pub(crate) fn is_refusal(self) -> bool {
        matches!(self, Self::Conflict | Self::Refused)
    }

    /// Whether a commit that failed in this way may have applied, or may still.
    pub(crate) fn is_ambiguous(self) -> bool {
        matches!(self, Self::Unanswered | Self::Internal)
    }
}
