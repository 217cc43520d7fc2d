//! Shows and lists how far operations have got, and resolves those that were interrupted.

use std::fmt;
use std::future::ready;
use std::sync::Arc;

use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::record::{Completion, OperationRecord, Stage};
use super::{Idempotency, KIND};
use crate::claim::{Retention, split_key};
use crate::codec;
use crate::error::runtime_gone;
use crate::host::Uid;
use crate::limits::{MAX_NAME_BYTES, check_size};
use crate::store::{Cell, Decision, Update, View};
use crate::{Client, Error, Key, Result};

/// How far an operation has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// An attempt has a live lease.
    Running,
    /// The latest attempt stopped half-way.
    Interrupted,
    /// It will not run again.
    Completed,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Running => "running",
            Self::Interrupted => "interrupted",
            Self::Completed => "completed",
        })
    }
}

/// An operation as its record shows it. The times are the store's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// Its scope.
    pub scope: String,
    /// Its idempotency key.
    pub key: String,
    /// How far it has got.
    pub state: State,
    /// The number of the latest attempt.
    pub attempt: u32,
    /// The owner of the client that made that attempt.
    pub owner: String,
    /// When that attempt began.
    pub started_at: Timestamp,
    /// When it was completed, if it was.
    pub completed_at: Option<Timestamp>,
    /// The end of the lease while it runs, and of the retention once it is complete.
    pub expires_at: Option<Timestamp>,
}

impl Status {
    pub(super) fn of(key: &Key, record: &OperationRecord, now: Timestamp) -> Option<Self> {
        let (state, run, completed_at, expires_at) = match record.stage(now) {
            Stage::Free => return None,
            Stage::Running(run) => (State::Running, run, None, Some(run.claim.expires_at(now))),
            Stage::Interrupted(run) => (State::Interrupted, run, None, None),
            Stage::Completed(done) => {
                (State::Completed, &done.run, Some(done.completed.or(now)), done.expires_at(now))
            }
        };
        let (scope, key) = split_key(key);
        let (attempt, owner, started_at) = (run.attempt, run.claim.owner.clone(), run.claim.since.or(now));
        Some(Self { scope, key, state, attempt, owner, started_at, completed_at, expires_at })
    }

    fn in_cell(cell: &Cell<OperationRecord>) -> Option<Self> {
        Self::of(cell.key(), cell.record()?, cell.time()?)
    }
}

/// What a search for interrupted operations found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Interruptions {
    /// The interrupted operations, in the order of their records' names.
    pub operations: Vec<Status>,
    /// An [`Error::BadRecord`] for each record that could not be read, and so may be one too.
    pub unreadable: Vec<Error>,
}

impl Interruptions {
    async fn among(mut operations: impl Stream<Item = Result<Status>> + Unpin) -> Result<Self> {
        let mut found = Self::default();
        while let Some(operation) = operations.next().await {
            match operation {
                Ok(status) if status.state == State::Interrupted => found.operations.push(status),
                Ok(_) => {}
                Err(error @ Error::BadRecord { .. }) => found.unreadable.push(error),
                Err(error) => return Err(error),
            }
        }
        Ok(found)
    }
}

/// What someone found out about an interrupted operation.
#[derive(Clone, Debug)]
pub struct Resolution(Finding);

#[derive(Clone, Debug)]
enum Finding {
    NotDone,
    /// With its result, or the reason that there is none.
    Done(Result<Arc<[u8]>, String>),
}

impl Resolution {
    /// It had no effect, or that was undone. The next call runs it as attempt 1.
    pub fn not_done() -> Self {
        Self(Finding::NotDone)
    }

    /// It took effect, and later calls replay `result`. Fails if that cannot be stored.
    pub fn done<T: Serialize + DeserializeOwned>(result: &T) -> Result<Self> {
        let bytes = codec::encode(result)
            .map_err(|flaw| Error::Invalid(format!("cannot store the result: {flaw}")))?;
        Ok(Self(Finding::Done(Ok(bytes))))
    }

    /// It took effect, and later calls get [`Error::ResultNotStored`].
    pub fn done_without_result() -> Self {
        Self(Finding::Done(Err("it was interrupted, and resolved as done".to_owned())))
    }
}

impl Client {
    /// The interrupted operations of every scope. It reads every idempotency record.
    pub async fn interrupted_operations(&self) -> Result<Interruptions> {
        Interruptions::among(self.scan_operations("")).await
    }

    fn scan_operations(&self, prefix: &str) -> BoxStream<'static, Result<Status>> {
        let status =
            |(key, reading)| ready(Cell::from_reading(key, &reading).map(|cell| Status::in_cell(&cell)));
        self.link.scan(KIND, prefix).try_filter_map(status).boxed()
    }
}

impl Idempotency {
    /// How far the operation with `key` has got, or `None` if a call would run it afresh.
    pub async fn status(&self, key: &str) -> Result<Option<Status>> {
        Ok(Status::in_cell(&self.client.link.read(self.record_key(key)?).await?))
    }

    /// The operations of this scope whose keys start with `prefix`, in order of key. They are read a
    /// page at a time, so the stream is not a snapshot.
    ///
    /// A record that cannot be read is an [`Error::BadRecord`], after which the stream goes on.
    pub fn list(&self, prefix: &str) -> impl Stream<Item = Result<Status>> + Send + Unpin + use<> {
        let start = self.prefix().and_then(|scope| {
            check_size("prefix", prefix, MAX_NAME_BYTES - scope.len()).map(|()| scope + prefix)
        });
        match start {
            Ok(start) => self.client.scan_operations(&start),
            Err(error) => stream::iter([Err(error)]).boxed(),
        }
    }

    /// The interrupted operations of this scope. It reads every record of the scope.
    pub async fn interrupted(&self) -> Result<Interruptions> {
        Interruptions::among(self.list("")).await
    }

    /// Settles an interrupted operation. One that is done gets this handle's retention.
    ///
    /// # Errors
    ///
    /// [`Error::InProgress`] if it is running, and [`Error::Invalid`] if it is otherwise not interrupted.
    pub async fn resolve(&self, key: &str, resolution: Resolution) -> Result<()> {
        let (link, record_key) = (self.client.link.clone(), self.record_key(key)?);
        let mut resolver = Resolver {
            name: key.to_owned(),
            finding: resolution.0,
            retention: self.retention,
            id: link.host.uid(),
            subject: None,
        };
        let resolve = async move {
            link.update(&mut vec![Cell::new(record_key)], Update::default(), |view| resolver.decide(view))
                .await
                .map(drop)
        };
        self.client.link.host.finish(resolve).await.unwrap_or_else(|| Err(runtime_gone()))
    }
}

struct Resolver {
    name: String,
    finding: Finding,
    retention: Retention,
    /// Replaces the attempt's id, so that the attempt cannot take this completion for its own.
    id: Uid,
    /// The attempt that was interrupted at the first look. The finding is about no other.
    subject: Option<Uid>,
}

impl Resolver {
    fn decide(&mut self, view: &View<'_, OperationRecord>) -> Result<Decision<OperationRecord, ()>> {
        let cell = &view.cells[0];
        let Some(now) = cell.time() else { return Ok(Decision::Read) };
        let refuse =
            |why: &str| Err(Error::Invalid(format!("cannot resolve the operation {:?}: {why}", self.name)));
        if view.untraceable {
            return Err(Error::OutcomeUnknown(
                format!("the operation {:?} changed while it was resolved", self.name).into(),
            ));
        }
        let mut run = match cell.record().map_or(Stage::Free, |record| record.stage(now)) {
            Stage::Interrupted(run) => run.clone(),
            Stage::Running(_) => return Err(Error::InProgress { key: self.name.clone() }),
            Stage::Completed(_) => return refuse("it has completed"),
            Stage::Free => return refuse("no attempt of it is interrupted"),
        };
        if self.subject.replace(run.claim.id).is_some_and(|subject| subject != run.claim.id) {
            return refuse("another attempt was made meanwhile");
        }
        run.claim.id = self.id;
        let next = match &self.finding {
            Finding::NotDone => OperationRecord::Free,
            Finding::Done(result) => {
                OperationRecord::Completed(Completion::new(run, self.retention, result.clone()))
            }
        };
        Ok(Decision::Put(next, ()))
    }
}
