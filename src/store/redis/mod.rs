//! The store on Redis. An entity is a hash with the fields `version`, `updated` and `entity`,
//! under the key `dslock:PROJECT/DATABASE:NAMESPACE:KIND:NAME`.

mod codec;
mod server;
#[cfg(test)]
mod tests;
mod tls;

use std::collections::BTreeSet;
use std::io::Write as _;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use redis::{FromRedisValue, RedisWrite};
pub(crate) use server::Server;

use super::{
    Answer, Committed, EXPIRE_AT, Entity, Expect, Failure, Id, Key, Page, Range, Reading, Store, StoreError,
    Stored, Write,
};

const COMMIT_SCRIPT: &str = include_str!("commit.lua");
const LATEST_VERSION: &str = "dslock:version";
/// Percent-encoded in keys: the separators, and what a `SCAN` pattern gives a meaning. `%` is first.
const ESCAPES: [(&str, &str); 8] = [
    ("%", "%25"),
    (":", "%3A"),
    ("#", "%23"),
    ("*", "%2A"),
    ("?", "%3F"),
    ("[", "%5B"),
    ("]", "%5D"),
    ("\\", "%5C"),
];

pub(crate) struct RedisStore {
    server: Arc<Server>,
    /// What all keys of the client's database start with.
    prefix: String,
    namespace: String,
}

impl RedisStore {
    pub(crate) fn new(server: Arc<Server>, database: &str, namespace: &str) -> Self {
        Self { server, prefix: format!("dslock:{}:", escape(database)), namespace: namespace.to_owned() }
    }

    fn address(&self, key: &Key) -> String {
        let mut address = self.prefix.clone() + &escape(key.namespace().unwrap_or(&self.namespace));
        for (kind, id) in key.path.iter() {
            let id = match id {
                Id::Name(name) => escape(name),
                Id::Number(number) => format!("#{number}"),
                Id::Incomplete => "#".to_owned(),
            };
            address.extend([":", &escape(kind), ":", &id]);
        }
        address
    }

    /// Plain commands, because a script would copy each value twice more, and a full server refuses
    /// `MULTI`. The clock is read first, so no entity is said to be current later than it was.
    async fn read(&self, keys: Vec<Key>) -> Answer<(Timestamp, Vec<Option<Stored>>)> {
        let mut commands = redis::pipe();
        commands.cmd("TIME");
        for key in &keys {
            commands.cmd("HMGET").arg(self.address(key)).arg(&["version", "updated", "entity"]);
        }
        let mut replies = self.server.ask::<Vec<redis::Value>>(&commands).await?.into_iter();
        let (seconds, micros): (i64, i64) = self.parse(replies.next())?;
        let time = self.time(seconds.saturating_mul(1_000_000).saturating_add(micros))?;
        let stored = |key| {
            let (version, updated, bytes): (Option<u64>, Option<i64>, Option<Vec<u8>>) =
                self.parse(replies.next())?;
            let Some(version) = version else { return Ok(None) };
            // Unreadable bytes make an entity that no record accepts, and that can still be removed.
            let properties = bytes.as_deref().and_then(codec::decode).unwrap_or_default();
            let entity = Arc::new(Entity::from_parts(Some(key), properties));
            Ok(Some(Stored { entity, version, updated: self.time(updated.unwrap_or_default())? }))
        };
        let found: Vec<_> = keys.into_iter().map(stored).collect::<Answer<_>>()?;
        Ok((found.iter().flatten().map(|stored| stored.updated).fold(time, Timestamp::max), found))
    }

    /// Redis keeps no order, so each page walks all keys. Nothing that serves a request scans.
    async fn page(&self, range: Range) -> Answer<Page> {
        let kind = self.address(&Key::new(&range.kind, ""));
        let pattern = format!("{kind}{}*", escape(&range.prefix));
        let (mut names, mut cursor) = (BTreeSet::new(), 0_u64);
        loop {
            let mut commands = redis::pipe();
            commands.cmd("SCAN").arg(cursor).arg("MATCH").arg(&pattern).arg("COUNT").arg(10_000);
            let ((next, addresses),): ((u64, Vec<String>),) = self.server.ask(&commands).await?;
            let roots = addresses.iter().filter_map(|address| address.strip_prefix(&kind));
            let named = roots.filter(|id| !id.contains([':', '#'])).map(unescape);
            names.extend(named.filter(|name| Some(name) > range.cursor.as_ref()));
            while names.len() > range.limit {
                names.pop_last();
            }
            cursor = next;
            if cursor == 0 {
                break;
            }
        }
        let next = names.last().filter(|_| names.len() == range.limit).cloned();
        let (time, found) =
            self.read(names.into_iter().map(|name| Key::new(&range.kind, name)).collect()).await?;
        Ok(Page {
            entities: found.into_iter().flatten().collect(),
            keys: Vec::new(),
            cursors: Vec::new(),
            next,
            time,
        })
    }

    /// The script travels with each commit. That costs little, and a restarted server needs nothing.
    async fn apply(&self, writes: Vec<Write>) -> Answer<Committed> {
        let bytes = writes.iter().map(|write| write.size() + 256).sum::<usize>() + COMMIT_SCRIPT.len();
        let mut script = redis::Cmd::with_capacity(4 * writes.len() + 4, bytes);
        script.arg("EVAL").arg(COMMIT_SCRIPT).arg(writes.len() + 1).arg(LATEST_VERSION);
        for write in &writes {
            script.arg(self.address(&write.key));
        }
        for Write { expect, entity, .. } in &writes {
            match expect {
                Expect::Any => script.arg("any"),
                Expect::Absent => script.arg("absent"),
                Expect::Version(version) => script.arg(version),
            };
            script.arg(entity.as_deref().and_then(expiry).unwrap_or_default());
            let mut argument = script.writer_for_next_arg();
            if let Some(entity) = entity {
                codec::encode(entity, |piece| argument.write_all(piece).expect("it writes to memory"));
            }
        }
        let mut commands = redis::pipe();
        commands.add_command(script);
        match self.server.ask::<Vec<redis::Value>>(&commands).await?.pop() {
            Some(redis::Value::Int(number)) => {
                let stale = (1..).zip(&writes).find(|(position, _)| *position == number);
                Err(stale.map_or_else(|| self.unreadable(), |(_, write)| write.precondition_error()))
            }
            reply => {
                let results: Vec<(u64, i64)> = self.parse(reply)?;
                if results.len() != writes.len() {
                    return Err(self.unreadable());
                }
                let results = results.into_iter().map(|(version, time)| Ok((version, self.time(time)?)));
                Ok(Committed { results: results.collect::<Answer<_>>()? })
            }
        }
    }

    fn parse<T: FromRedisValue>(&self, reply: Option<redis::Value>) -> Answer<T> {
        reply.and_then(|reply| T::from_redis_value(reply).ok()).ok_or_else(|| self.unreadable())
    }

    fn time(&self, micros: i64) -> Answer<Timestamp> {
        Timestamp::from_microsecond(micros).map_err(|_| self.unreadable())
    }

    fn unreadable(&self) -> StoreError {
        let message = format!("Redis at {} sent a reply that makes no sense", self.server.address);
        StoreError::new(Failure::Internal, message)
    }
}

impl Store for RedisStore {
    fn lookup(&self, keys: Vec<Key>) -> BoxFuture<'_, Answer<Vec<Reading>>> {
        Box::pin(async move {
            let (time, found) = self.read(keys).await?;
            Ok(found.into_iter().map(|stored| Reading { stored, time }).collect())
        })
    }

    fn scan(&self, range: Range) -> BoxFuture<'_, Answer<Page>> {
        Box::pin(self.page(range))
    }

    fn commit(&self, writes: Vec<Write>) -> BoxFuture<'_, Answer<Committed>> {
        Box::pin(self.apply(writes))
    }
}

/// When Redis may drop `entity`, in Unix milliseconds; never early.
fn expiry(entity: &Entity) -> Option<String> {
    let time: Timestamp = entity.get(EXPIRE_AT).ok()??;
    Some((time.as_millisecond() + 1).to_string())
}

fn escape(text: &str) -> String {
    ESCAPES.iter().fold(text.to_owned(), |text, (plain, escaped)| text.replace(plain, escaped))
}

fn unescape(text: &str) -> String {
    ESCAPES.iter().rev().fold(text.to_owned(), |text, (plain, escaped)| text.replace(escaped, plain))
}
