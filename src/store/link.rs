//! A client's access to a store: reads and commits with timeouts and retries, and estimates of the
//! store's clock and latency.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{Stream, StreamExt, TryFutureExt, TryStreamExt, stream};
use jiff::Timestamp;
use parking_lot::Mutex;

use super::batch::{Batcher, MAX_LOOKUP_KEYS, Route};
use super::receipt::Receipts;
use super::retry::{Retry, Timeouts, Urgency};
use super::{
    Cell, Committed, Expect, Key, Page, Range, Reading, Record, Scope, Store, StoreError, Stored, Write,
    later,
};
use crate::host::{Host, Moment, less_drift};
use crate::{Cause, Result};

const PAGE_SIZE: usize = 1000;
const STORE_TIME_LASTS: Duration = Duration::from_hours(1);
const LOOKUPS_AT_ONCE: usize = 4;

/// Follows an operation while it goes on.
pub(crate) trait Observer: Send + Sync {
    /// One of its requests has failed.
    fn troubled(&self, cause: &Cause);

    /// When the first lease ends whose renewal is queued behind it. An update asks after each decision.
    fn held_up_lease_end(&self) -> Option<Moment> {
        None
    }
}

/// How to go about a read.
#[derive(Default)]
pub(crate) struct Reads {
    pub(crate) urgency: Urgency,
    pub(crate) observer: Option<Arc<dyn Observer>>,
}

/// One client's connection to one store. Every request of the client goes through it.
pub(crate) struct Link {
    pub(crate) host: Arc<Host>,
    pub(crate) timeouts: Timeouts,
    /// The client's namespace.
    pub(crate) namespace: String,
    pub(super) receipts: Receipts,
    /// Has a weak reference for each write under a lock that is under way.
    pub(super) locked_writes: Arc<()>,
    pub(super) batcher: Arc<Batcher>,
    observed: Mutex<Observed>,
}

#[derive(Default)]
struct Observed {
    /// The store's time in the latest reply, and when that arrived.
    time: Option<(Timestamp, Moment)>,
    read: LatencyEstimate,
    commit: LatencyEstimate,
}

/// What a request takes when all goes well. It falls at once and rises slowly, so that one slow
/// reply changes little.
#[derive(Default)]
struct LatencyEstimate(Option<Duration>);

impl LatencyEstimate {
    fn add(&mut self, took: Duration) {
        self.0 = Some(self.0.map_or(took, |usual| took.min(usual + usual / 8 + Duration::from_micros(100))));
    }
}

impl Link {
    pub(crate) fn new(
        store: Arc<dyn Store>,
        host: Arc<Host>,
        timeouts: Timeouts,
        namespace: String,
    ) -> Arc<Self> {
        let batcher = Batcher::new(store, host.clone(), timeouts.request);
        Arc::new(Self {
            host,
            timeouts,
            namespace,
            receipts: Receipts::default(),
            locked_writes: Arc::default(),
            batcher,
            observed: Mutex::default(),
        })
    }

    /// A time that the store's clock has certainly reached, once any reply has arrived.
    pub(crate) fn store_time(&self) -> Option<Timestamp> {
        let (time, arrived) = self.observed.lock().time?;
        Some(later(time, less_drift(self.host.now().saturating_sub(arrived))))
    }

    /// Whether [`store_time`](Self::store_time) is good to within a minute or so.
    pub(crate) fn knows_store_time(&self) -> bool {
        self.observed.lock().time.is_some_and(|(_, arrived)| self.host.now() < arrived + STORE_TIME_LASTS)
    }

    /// The usual round trip of a read; at least a millisecond.
    pub(crate) fn read_time(&self) -> Duration {
        let observed = self.observed.lock();
        observed.read.0.or(observed.commit.0).unwrap_or_default().max(Duration::from_millis(1))
    }

    /// The usual round trip of a commit, which waits for replication too. No request takes longer.
    pub(crate) fn round_trip(&self) -> Duration {
        let commit = self.observed.lock().commit.0;
        commit.unwrap_or_default().max(self.read_time())
    }

    /// Fails quickly if the store is known to be down. Only a call that has not begun may use it: one
    /// that holds a lease, waits for one or has a commit pending must keep trying.
    pub(crate) async fn fail_if_down(self: &Arc<Self>) -> Result<()> {
        let probe = |end| {
            let (link, keys) = (self.clone(), vec![Key::new(super::RECEIPT_KIND, "probe")]);
            self.host
                .spawn(async move { link.host.before(end, link.lookup_once(keys, Urgency::None)).await });
        };
        let admitted =
            self.batcher.health.admit(&self.host, self.timeouts.retrying, || self.read_time(), probe);
        admitted.await.map_err(crate::Error::Unavailable)
    }

    /// Reads any number of keys, in their order.
    pub(crate) async fn lookup(&self, keys: &[Key]) -> Result<Vec<Reading>> {
        self.lookup_with(keys, &Reads::default()).await
    }

    pub(crate) async fn lookup_with(&self, keys: &[Key], how: &Reads) -> Result<Vec<Reading>> {
        let parts: Vec<_> = (keys.chunks(MAX_LOOKUP_KEYS))
            .map(|part| Box::pin(self.retrying(how, move || self.lookup_once(part.to_vec(), how.urgency))))
            .collect();
        stream::iter(parts).buffered(LOOKUPS_AT_ONCE).try_concat().await
    }

    /// Reads one record for a call that has [not begun](Self::fail_if_down).
    pub(crate) async fn read<R: Record>(self: &Arc<Self>, key: Key) -> Result<Cell<R>> {
        self.fail_if_down().await?;
        let readings = self.lookup(std::slice::from_ref(&key)).await?;
        Cell::from_reading(key, &readings[0])
    }

    /// Every root entity of `kind` whose name starts with `prefix`, page by page, in order of name.
    /// It is for a call that has [not begun](Self::fail_if_down).
    pub(crate) fn scan(
        self: &Arc<Self>,
        kind: &str,
        prefix: &str,
    ) -> impl Stream<Item = Result<(Key, Reading)>> + Send + use<> {
        let range = Range { kind: kind.to_owned(), prefix: prefix.to_owned(), ..Range::default() };
        let link = self.clone();
        async move { link.fail_if_down().await.map(|()| link.scan_range(range)) }.try_flatten_stream()
    }

    /// Every entity in `range`, from its cursor on.
    pub(crate) fn scan_range(
        self: &Arc<Self>,
        range: Range,
    ) -> impl Stream<Item = Result<(Key, Reading)>> + Send + use<> {
        let first = Range { limit: PAGE_SIZE, ..range };
        let pages = stream::try_unfold((self.clone(), Some(first)), |(link, range)| async move {
            let Some(range) = range else { return Result::<_>::Ok(None) };
            let Page { entities, next, time, .. } = link.page(&range, &Reads::default()).await?;
            let reading = move |stored: Stored| {
                Some(Ok((stored.entity.key()?.clone(), Reading { stored: Some(stored), time })))
            };
            let rest = next.map(|cursor| Range { cursor: Some(cursor), ..range });
            Ok(Some((stream::iter(entities.into_iter().filter_map(reading)), (link, rest))))
        });
        pages.try_flatten()
    }

    /// The names of the first `limit` children of `parent` in `kind`, from the name `from` on.
    pub(crate) async fn children(
        &self,
        (parent, kind): (&Key, &str),
        from: String,
        limit: usize,
        how: &Reads,
    ) -> Result<Vec<String>> {
        let scope = Scope::KeysUnder { parent: parent.clone(), from };
        let (mut range, mut names) = (Range { kind: kind.to_owned(), scope, ..Range::default() }, Vec::new());
        loop {
            range.limit = (limit - names.len()).min(PAGE_SIZE);
            let Page { keys, next, .. } = self.page(&range, how).await?;
            names.extend(keys.iter().filter_map(Key::name).map(str::to_owned));
            range.cursor = next;
            if range.cursor.is_none() || names.len() >= limit {
                return Ok(names);
            }
        }
    }

    async fn page(&self, range: &Range, how: &Reads) -> Result<Page> {
        let scan = || async {
            self.admit_read(Urgency::None).await?;
            self.hedged(how.urgency, || self.batcher.scan(range.clone())).await
        };
        self.retrying(how, scan).await
    }

    pub(super) async fn retrying<T, F>(&self, how: &Reads, attempt: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T, StoreError>>,
    {
        let mut retry = Retry::new(&self.host, self.timeouts.retrying);
        loop {
            let sent = self.host.now();
            match attempt().await {
                Ok(answer) => return Ok(answer),
                Err(error) => {
                    how.observer.iter().for_each(|observer| observer.troubled(&error.message));
                    retry.after_with(error, sent, how.urgency).await?;
                }
            }
        }
    }

    /// One attempt at a lookup.
    pub(super) async fn lookup_once(
        &self,
        keys: Vec<Key>,
        urgency: Urgency,
    ) -> Result<Vec<Reading>, StoreError> {
        let host = &self.host;
        self.admit_read(urgency).await?;
        let route = if urgency.is_renewal() { Route::Renewal } else { Route::Shared };
        let send = || async {
            let sent = host.now();
            let readings = self.batcher.lookup(keys.clone(), route).await?;
            self.observe(
                sent,
                |observed| &mut observed.read,
                readings.iter().map(|reading| reading.time).max(),
            );
            Ok(readings)
        };
        self.hedged(urgency, send).await
    }

    /// With an `urgency`, a second request follows a read that is overdue, and the first answer counts.
    async fn hedged<F: Future>(&self, urgency: Urgency, send: impl Fn() -> F) -> F::Output {
        let repeats = async {
            self.overdue(urgency).await;
            loop {
                tokio::select! {
                    biased;
                    answer = Box::pin(send()) => return answer,
                    () = self.overdue(urgency) => {}
                }
            }
        };
        tokio::select! {
            biased;
            answer = send() => answer,
            answer = repeats => answer,
        }
    }

    /// Completes when a request that is sent now is overdue.
    pub(super) async fn overdue(&self, urgency: Urgency) {
        match urgency.overdue_at(self.host.now(), self.round_trip()) {
            Some(moment) => self.host.sleep_until(moment).await,
            None => std::future::pending().await,
        }
    }

    /// Waits until the store is likely to take a read.
    pub(super) async fn admit_read(&self, urgency: Urgency) -> Result<(), StoreError> {
        self.batcher.reads.admit(&self.host, self.timeouts.request, urgency).await
    }

    /// Waits until the store is likely to take a commit.
    pub(super) async fn admit_commit(&self, urgency: Urgency) -> Result<(), StoreError> {
        self.batcher.writes.admit(&self.host, self.timeouts.request, urgency).await
    }

    /// Sends a commit that has been [admitted](Self::admit_commit).
    pub(super) async fn send_commit(
        &self,
        writes: Vec<Write>,
        route: Route,
    ) -> Result<Committed, StoreError> {
        let sent = self.host.now();
        let committed = self.batcher.commit(writes, route).await.inspect_err(|error| {
            // A distant client may lose every race for a while, so a refusal has to serve as its first
            // measure of latency.
            if error.kind.is_refusal() {
                self.observed.lock().read.0.get_or_insert(self.host.now().saturating_sub(sent));
            }
        })?;
        self.observe(
            sent,
            |observed| &mut observed.commit,
            committed.results.iter().map(|(_, time)| *time).max(),
        );
        Ok(committed)
    }

    pub(super) async fn commit_once(
        &self,
        writes: Vec<Write>,
        route: Route,
    ) -> Result<Committed, StoreError> {
        self.admit_commit(Urgency::None).await?;
        self.send_commit(writes, route).await
    }

    /// One attempt at a commit, with no retry and no reading back. It is for diagnosing a store,
    /// and for removals whose outcome the caller checks itself.
    pub(crate) async fn commit_raw(&self, writes: Vec<Write>) -> Result<Committed, StoreError> {
        self.commit_once(writes, Route::Alone).await
    }

    /// Deletes each key if it is still at its version, and says which are gone. It does not read
    /// the entities, so it also removes damaged ones. The deletes may share one commit, whose size
    /// limit counts the deleted entities, so the caller keeps those to a few MiB.
    pub(crate) async fn remove(&self, versions: BTreeMap<Key, u64>) -> Result<Vec<Key>> {
        let remove = |(key, version): (Key, u64)| async move {
            let write = Write::delete(key.clone(), Expect::Version(version));
            let attempt = || async {
                let error = match self.commit_once(vec![write.clone()], Route::Shared).await {
                    Ok(_) => return Ok(true),
                    Err(error) => error,
                };
                match self.lookup_once(vec![key.clone()], Urgency::None).await?.remove(0).stored {
                    Some(stored) if stored.version == version => Err(error),
                    other => Ok(other.is_none()),
                }
            };
            let gone = self.retrying(&Reads::default(), attempt).await?;
            Result::<_>::Ok(gone.then_some(key))
        };
        let removals: Vec<_> = versions.into_iter().map(remove).collect();
        let gone: Vec<_> = stream::iter(removals).buffered(PAGE_SIZE).try_collect().await?;
        Ok(gone.into_iter().flatten().collect())
    }

    /// Deletes `keys`, whatever they hold. Only for keys that are never used again.
    pub(crate) async fn delete(&self, keys: Vec<Key>) -> Result<()> {
        let delete = |key| Write::delete(key, Expect::Any);
        let writes: Vec<_> = keys.into_iter().map(delete).collect();
        for part in writes.chunks(PAGE_SIZE / 2) {
            self.retrying(&Reads::default(), || self.commit_once(part.to_vec(), Route::Alone)).await?;
        }
        Ok(())
    }

    /// Deletes the receipts that are no longer needed. Any that stay expire.
    pub(crate) async fn discard_receipts(&self) {
        let delete = |key| Write::delete(key, Expect::Any);
        join_all(self.receipts.take_all().map(|key| self.commit_once(vec![delete(key)], Route::Shared)))
            .await;
    }

    fn observe(
        &self,
        sent: Moment,
        latency: fn(&mut Observed) -> &mut LatencyEstimate,
        time: Option<Timestamp>,
    ) {
        let (now, observed) = (self.host.now(), &mut *self.observed.lock());
        observed.time = time.map(|time| (time, now)).or(observed.time);
        latency(observed).add(now.saturating_sub(sent));
    }
}
