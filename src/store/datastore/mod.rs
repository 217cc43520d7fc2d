//! The back end for Datastore's REST API. It turns each store operation into requests, and checks that
//! the replies answer what was asked.

mod credentials;
mod decode;
mod encode;
mod endpoint;
#[cfg(feature = "federation")]
mod federation;
mod metadata;
mod partition;
mod printable;
#[cfg(test)]
mod round_trip;
mod status;
mod tokens;
mod transport;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use jiff::Timestamp;

pub(crate) use credentials::Credentials;
use decode::{AllocateReply, CommitReply, EntityResult, Flaw, LookupReply, More, QueryReply};
use endpoint::Method;
pub(crate) use endpoint::{Endpoint, GOOGLE};
pub(crate) use partition::{DEFAULT_DATABASE, Partition};
pub use tokens::AccessToken;
pub(crate) use tokens::TokenSource;
use transport::Transport;

use super::{
    Committed, Entity, Failure, Id, Key, Page, Range, Reading, Scope, Store, StoreError, Stored, WRITTEN_AT,
    Write,
};
use crate::Result;

pub(crate) struct Datastore {
    transport: Transport,
}

/// Why a reply that parsed is of no use.
enum Unusable {
    Malformed(Flaw),
    Timeless,
}

impl From<Flaw> for Unusable {
    fn from(flaw: Flaw) -> Self {
        Self::Malformed(flaw)
    }
}

/// Stands in for the times that the legacy emulator leaves out: the local clock when the request
/// was sent, which is never later than the read. No other server gets this allowance.
#[derive(Clone, Copy)]
struct FallbackTime(Option<Timestamp>);

impl FallbackTime {
    fn now(self, server: Option<Timestamp>) -> Result<Timestamp, Unusable> {
        server.or(self.0).ok_or(Unusable::Timeless)
    }

    fn updated(self, server: Option<Timestamp>, entity: &Entity) -> Result<Timestamp, Unusable> {
        let written = || self.0.and_then(|_| entity.get(WRITTEN_AT).ok().flatten());
        self.now(server.or_else(written))
    }
}

impl Datastore {
    /// Gets the first token, unless the endpoint is an emulator. It sends nothing to Datastore.
    pub(crate) async fn connect(
        endpoint: Endpoint,
        home: Partition,
        credentials: Credentials,
        timeout: Duration,
    ) -> Result<Self> {
        let home = Partition { on_emulator: endpoint.is_emulator, ..home };
        let identity = (!endpoint.is_emulator).then(|| credentials.identity(&endpoint)).transpose()?;
        Ok(Self { transport: Transport::new(endpoint, home, identity, timeout).await? })
    }

    fn home(&self) -> &Partition {
        &self.transport.home
    }

    fn fallback_time(&self) -> FallbackTime {
        FallbackTime(self.transport.endpoint.is_emulator.then(Timestamp::now))
    }

    fn explain(&self, method: Method, problem: Unusable) -> StoreError {
        match problem {
            Unusable::Malformed(flaw) => self.transport.malformed(flaw),
            Unusable::Timeless => StoreError::new(
                if method == Method::Commit { Failure::Unanswered } else { Failure::Config },
                format!(
                    "{} sent no server times, without which no expiry can be judged; if it is an emulator, \
                     name it in DATASTORE_EMULATOR_HOST",
                    self.transport.endpoint
                ),
            ),
        }
    }

    async fn read(&self, keys: Vec<Key>) -> Result<Vec<Reading>, StoreError> {
        let mut readings = vec![None; keys.len()];
        // Two spellings of one key share an answer.
        let mut open = BTreeMap::<Key, Vec<usize>>::new();
        for (place, mut key) in keys.into_iter().enumerate() {
            key.namespace.take_if(|namespace| *namespace == self.home().namespace);
            open.entry(key).or_default().push(place);
        }
        let mut most = open.len();
        while !open.is_empty() {
            let mut asked: BTreeMap<_, _> = std::iter::from_fn(|| open.pop_first()).take(most).collect();
            let fallback_time = self.fallback_time();
            match self.transport.call(Method::Lookup, encode::lookup(self.home(), asked.keys())).await {
                Err(error) if error.kind == Failure::TooManyKeys && asked.len() > 1 => most = asked.len() / 2,
                reply => self
                    .file_readings(reply?, fallback_time, &mut asked, &mut readings)
                    .map_err(|problem| self.explain(Method::Lookup, problem))?,
            }
            open.extend(asked);
        }
        Ok(readings.into_iter().flatten().collect())
    }

    /// Moves the keys that `reply` answers out of `open`. Silence about a key never counts as its absence.
    fn file_readings(
        &self,
        reply: LookupReply,
        fallback_time: FallbackTime,
        open: &mut BTreeMap<Key, Vec<usize>>,
        readings: &mut [Option<Reading>],
    ) -> Result<(), Unusable> {
        let LookupReply { found, missing, deferred, read_time } = reply;
        if found.len() + missing.len() + deferred.len() != open.len() {
            return Err("it does not answer each key once".into());
        }
        if deferred.len() == open.len() {
            return Err("it defers every key".into());
        }
        let time = fallback_time.now(read_time)?;
        let found = found.into_iter().map(|result| (result, true));
        for (mut result, exists) in found.chain(missing.into_iter().map(|result| (result, false))) {
            let key = result.entity.take_own_key(self.home())?;
            let places = open.remove(&key).ok_or("it answers a key twice, or one that was not asked for")?;
            let stored = exists.then(|| self.stored(key, result, fallback_time)).transpose()?;
            for place in places {
                readings[place] = Some(Reading { stored: stored.clone(), time });
            }
        }
        Ok(())
    }

    fn stored(
        &self,
        key: Key,
        result: EntityResult,
        fallback_time: FallbackTime,
    ) -> Result<Stored, Unusable> {
        let entity = Entity::from_parts(Some(key), result.entity.into_entity(self.home())?.properties);
        Ok(Stored {
            version: result.version.get()?,
            updated: fallback_time.updated(result.update_time, &entity)?,
            entity: Arc::new(entity),
        })
    }

    fn page(
        &self,
        range: &Range,
        QueryReply { batch }: QueryReply,
        fallback_time: FallbackTime,
    ) -> Result<Page, Unusable> {
        let (keys_only, is_query) = (range.is_keys_only(), matches!(range.scope, Scope::Query { .. }));
        let is_last = match batch.more_results {
            More::Certainly => false,
            // The legacy emulator says this even at the end.
            More::Perhaps if keys_only || is_query => batch.entity_results.len() < range.limit,
            More::Perhaps => batch.entity_results.is_empty(),
            More::No => true,
        };
        let next = batch.end_cursor.filter(|next| !is_last && !next.is_empty());
        if !is_last && (next.is_none() || next == range.cursor) {
            return Err("it promises more results, but its cursor does not advance".into());
        }
        let time = fallback_time.now(batch.read_time)?;
        let mut page = Page { entities: Vec::new(), keys: Vec::new(), cursors: Vec::new(), next, time };
        for mut result in batch.entity_results {
            let key = result.entity.take_own_key(self.home())?;
            if !range.covers(&key) {
                continue;
            }
            if is_query {
                page.cursors.push(url_safe(result.cursor.take().ok_or("a result has no cursor")?));
            }
            match keys_only {
                true => page.keys.push(key),
                false => page.entities.push(self.stored(key, result, fallback_time)?),
            }
        }
        Ok(page)
    }

    async fn allocate(&self, asked: Vec<Key>) -> Result<Vec<Key>, StoreError> {
        let request = encode::allocate_ids(self.home(), &asked);
        let AllocateReply { keys } = self.transport.call(Method::AllocateIds, request).await?;
        let keys: Result<Vec<_>, _> = keys.into_iter().map(|key| key.into_own(self.home())).collect();
        let completes =
            |(key, asked): (&Key, &Key)| key.is_complete() && key.with_id(Id::Incomplete) == *asked;
        match keys.map_err(|flaw| self.transport.malformed(flaw))? {
            keys if keys.len() == asked.len() && keys.iter().zip(&asked).all(completes) => Ok(keys),
            _ => Err(self.transport.malformed("it does not complete each key")),
        }
    }

    async fn write(&self, writes: Vec<Write>) -> Result<Committed, StoreError> {
        let fallback_time = self.fallback_time();
        let reply: CommitReply =
            self.transport.call(Method::Commit, encode::commit(self.home(), &writes)).await?;
        if reply.mutation_results.iter().any(|result| result.conflict_detected) {
            let message = format!("{} reported a conflict with another write", self.transport.endpoint);
            return Err(StoreError::new(Failure::Refused, message));
        }
        committed(&writes, reply, fallback_time).map_err(|problem| self.explain(Method::Commit, problem))
    }
}

/// Protobuf's JSON reads both alphabets of base64, padded or not.
fn url_safe(base64: String) -> String {
    base64.trim_end_matches('=').replace('+', "-").replace('/', "_")
}

fn committed(
    writes: &[Write],
    reply: CommitReply,
    fallback_time: FallbackTime,
) -> Result<Committed, Unusable> {
    const MISCOUNT: Flaw = "it does not have one result for each mutation";
    let mut answers = reply.mutation_results.into_iter();
    let results = writes.iter().map(|Write { expect, entity, .. }| {
        let skipped = usize::from(encode::is_absence_check(*expect, entity.as_deref()));
        let answer = answers.nth(skipped).ok_or(MISCOUNT)?;
        Ok(match entity {
            Some(entity) => (answer.version.get()?, fallback_time.updated(answer.update_time, entity)?),
            None => (answer.version.get().unwrap_or_default(), fallback_time.now(reply.commit_time)?),
        })
    });
    let results = results.collect::<Result<_, Unusable>>()?;
    answers.next().map_or(Ok(Committed { results }), |_| Err(MISCOUNT.into()))
}

impl Store for Datastore {
    fn lookup(&self, keys: Vec<Key>) -> BoxFuture<'_, Result<Vec<Reading>, StoreError>> {
        Box::pin(self.read(keys))
    }

    fn scan(&self, mut range: Range) -> BoxFuture<'_, Result<Page, StoreError>> {
        Box::pin(async move {
            loop {
                let fallback_time = self.fallback_time();
                match self.transport.call(Method::Query, encode::query(self.home(), &range)).await {
                    Err(error) if error.kind == Failure::TooManyKeys && range.limit > 1 => {
                        range.limit = (range.limit / 16).max(1);
                    }
                    reply => {
                        let page = self.page(&range, reply?, fallback_time);
                        return page.map_err(|problem| self.explain(Method::Query, problem));
                    }
                }
            }
        })
    }

    fn commit(&self, writes: Vec<Write>) -> BoxFuture<'_, Result<Committed, StoreError>> {
        Box::pin(self.write(writes))
    }

    fn allocate_ids(&self, keys: Vec<Key>) -> BoxFuture<'_, Result<Vec<Key>, StoreError>> {
        Box::pin(self.allocate(keys))
    }
}
