//! One suite for every store: what the [`Store`] trait promises, on records like the crate's own.

use std::assert_matches;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use jiff::Timestamp;

use super::datastore::{Credentials, Datastore, Endpoint, Partition};
use super::{Entity, Expect, Failure, Key, MemoryStore, Range, Scope, Store, Stored, WRITTEN_AT, Write};

const KIND: &str = "dslock_conformance";

/// Runs each case on key names of its own, so the store need not be empty.
pub(super) async fn run_all(store: Arc<dyn Store>) {
    macro_rules! run {
        ($($case:ident),+ $(,)?) => {$(
            println!("{}", stringify!($case));
            Suite::new(store.clone()).$case().await;
        )+};
    }
    run!(
        a_lookup_returns_what_the_commit_reported,
        a_lookup_answers_in_the_order_asked,
        a_write_replaces_the_whole_entity,
        an_unmet_precondition_refuses_the_whole_commit,
        a_deleted_entity_is_at_no_version,
        versions_rise_across_a_delete,
        writing_what_is_there_changes_nothing,
        an_unconditional_write_needs_no_entity,
        one_of_many_racing_writes_wins,
        a_full_batch_and_a_large_value_survive,
        many_large_values_can_be_read_at_once,
        a_scan_pages_through_a_prefix_in_order,
        a_prefix_is_plain_text,
    );
}

/// The cases for stores that hold locks, which Redis does not.
async fn run_on_children(store: Arc<dyn Store>) {
    Suite::new(store.clone()).keys_under_a_parent_come_in_pages_from_a_name_on().await;
    Suite::new(store.clone()).keys_under_a_parent_are_those_of_its_own_children().await;
    Suite::new(store.clone()).the_names_of_parents_and_children_are_plain_text().await;
    Suite::new(store).a_scan_of_children_pages_through_all_parents_and_skips_roots().await;
}

struct Suite {
    store: Arc<dyn Store>,
    prefix: String,
}

pub(super) fn put(entity: Entity, expect: Expect) -> Write {
    Write { key: entity.key().unwrap().clone(), expect, entity: Some(Arc::new(entity)) }
}

fn delete(key: &Key, expect: Expect) -> Write {
    Write { key: key.clone(), expect, entity: None }
}

fn record(key: &Key, number: i64) -> Entity {
    let mut entity = Entity::new(key.clone());
    entity.set_unindexed("number", number).set_unindexed("text", "é \"\\\n\0 😀");
    entity.set_unindexed("bytes", vec![0_u8, 0xfb, 0xff, 13, 10]);
    entity.set_unindexed(WRITTEN_AT, Timestamp::from_microsecond(Timestamp::now().as_microsecond()).unwrap());
    entity
}

impl Suite {
    fn new(store: Arc<dyn Store>) -> Self {
        Self { store, prefix: format!("{:016x}/", getrandom::u64().unwrap()) }
    }

    fn key(&self, name: impl std::fmt::Display) -> Key {
        Key::new(KIND, format!("{}{name}", self.prefix))
    }

    async fn read(&self, key: &Key) -> Option<Stored> {
        self.store.lookup(vec![key.clone()]).await.unwrap().remove(0).stored
    }

    async fn write(&self, write: Write) -> u64 {
        self.store.commit(vec![write]).await.unwrap().results[0].0
    }

    async fn create(&self, keys: impl IntoIterator<Item = Key>) {
        let writes = keys.into_iter().map(|key| put(record(&key, 0), Expect::Absent));
        self.store.commit(writes.collect()).await.unwrap();
    }

    /// Checks that `bad` is refused, and takes the good writes on either side of it along.
    async fn refuses(&self, bad: Write) {
        let keys = vec![self.key("before"), bad.key.clone(), self.key("after")];
        let before = self.read(&bad.key).await;
        let writes = vec![
            put(record(&keys[0], 0), Expect::Any),
            bad.clone(),
            put(record(&keys[2], 0), Expect::Absent),
        ];
        let error = self.store.commit(writes).await.expect_err(&format!("accepted {bad:?}"));
        assert_matches!(error.kind, Failure::Conflict | Failure::Refused, "{error:?}");
        let after: Vec<_> =
            self.store.lookup(keys).await.unwrap().into_iter().map(|read| read.stored).collect();
        assert_eq!(after, [None, before, None]);
    }

    async fn scan(&self, prefix: &str, limit: usize) -> Vec<Stored> {
        let prefix = format!("{}{prefix}", self.prefix);
        let mut range = Range { kind: KIND.to_owned(), prefix, limit, ..Range::default() };
        let mut all = Vec::new();
        for _ in 0..1000 {
            let page = self.store.scan(range.clone()).await.unwrap();
            assert!(page.entities.len() <= limit);
            assert!(page.entities.iter().all(|stored| stored.updated <= page.time));
            all.extend(page.entities);
            range.cursor = page.next;
            if range.cursor.is_none() {
                return all;
            }
        }
        panic!("the scan of {range:?} does not end");
    }

    async fn names(&self, prefix: &str) -> Vec<String> {
        let name =
            |stored: Stored| stored.entity.key().unwrap().name().unwrap()[self.prefix.len()..].to_owned();
        self.scan(prefix, 100).await.into_iter().map(name).collect()
    }

    async fn a_lookup_returns_what_the_commit_reported(&self) {
        let key = self.key("a");
        let absent = self.store.lookup(vec![key.clone()]).await.unwrap().remove(0);
        assert_eq!(absent.stored, None);
        let write = put(record(&key, i64::MIN), Expect::Absent);
        let (version, updated) = self.store.commit(vec![write.clone()]).await.unwrap().results[0];
        let present = self.store.lookup(vec![key.clone()]).await.unwrap().remove(0);
        assert_eq!(present.stored, Some(Stored { entity: write.entity.unwrap(), version, updated }));
        let (_, deleted) =
            self.store.commit(vec![delete(&key, Expect::Version(version))]).await.unwrap().results[0];
        let times = [absent.time, updated, present.time, deleted].map(|time| time.as_microsecond());
        assert!(times.is_sorted(), "{times:?}");
    }

    async fn a_lookup_answers_in_the_order_asked(&self) {
        self.create(["a", "c", "d"].map(|name| self.key(name))).await;
        let keys = ["d", "b", "a", "e", "c"].map(|name| self.key(name));
        let readings = self.store.lookup(keys.to_vec()).await.unwrap();
        let found: Vec<_> = readings.iter().map(|reading| reading.stored.as_ref()?.entity.key()).collect();
        assert_eq!(found, [Some(&keys[0]), None, Some(&keys[2]), None, Some(&keys[4])]);
    }

    async fn a_write_replaces_the_whole_entity(&self) {
        let key = self.key("a");
        let version = self.write(put(record(&key, 1), Expect::Absent)).await;
        let mut smaller = record(&key, 2);
        smaller.remove("text");
        self.write(put(smaller.clone(), Expect::Version(version))).await;
        assert_eq!(*self.read(&key).await.unwrap().entity, smaller);
    }

    async fn an_unmet_precondition_refuses_the_whole_commit(&self) {
        let key = self.key("a");
        let stale = self.write(put(record(&key, 1), Expect::Absent)).await;
        let current = self.write(put(record(&key, 2), Expect::Version(stale))).await;
        let unchanged = Entity::clone(&self.read(&key).await.unwrap().entity);
        for expect in [Expect::Absent, Expect::Version(stale), Expect::Version(current + 1)] {
            self.refuses(put(record(&key, 3), expect)).await;
            self.refuses(put(unchanged.clone(), expect)).await;
            self.refuses(delete(&key, expect)).await;
        }
    }

    async fn a_deleted_entity_is_at_no_version(&self) {
        let key = self.key("a");
        let version = self.write(put(record(&key, 1), Expect::Absent)).await;
        self.write(delete(&key, Expect::Version(version))).await;
        self.refuses(put(record(&key, 2), Expect::Version(version))).await;
        self.refuses(delete(&key, Expect::Version(version))).await;
    }

    async fn versions_rise_across_a_delete(&self) {
        let key = self.key("a");
        let mut versions = Vec::new();
        for round in 0..3 {
            let created = self.write(put(record(&key, round), Expect::Absent)).await;
            let changed = self.write(put(record(&key, -1), Expect::Version(created))).await;
            self.write(delete(&key, Expect::Version(changed))).await;
            versions.extend([created, changed]);
        }
        assert!(versions.is_sorted_by(|earlier, later| earlier < later), "{versions:?}");
    }

    async fn writing_what_is_there_changes_nothing(&self) {
        let (present, absent, new) = (self.key("present"), self.key("absent"), self.key("new"));
        self.create([present.clone()]).await;
        let before = self.read(&present).await.unwrap();
        let writes = vec![
            delete(&absent, Expect::Absent),
            put(Entity::clone(&before.entity), Expect::Version(before.version)),
            put(record(&new, 1), Expect::Absent),
        ];
        let results = self.store.commit(writes).await.unwrap().results;
        let created = self.read(&new).await.unwrap();
        assert_eq!(results[1..], [(before.version, before.updated), (created.version, created.updated)]);
        assert_eq!(self.read(&present).await, Some(before));
        assert_eq!(self.read(&absent).await, None);
    }

    async fn an_unconditional_write_needs_no_entity(&self) {
        let key = self.key("a");
        self.write(delete(&key, Expect::Any)).await;
        for number in [1, 2] {
            self.write(put(record(&key, number), Expect::Any)).await;
            assert_eq!(self.read(&key).await.unwrap().entity.get("number").unwrap(), Some(number));
        }
        self.write(delete(&key, Expect::Any)).await;
        assert_eq!(self.read(&key).await, None);
    }

    async fn one_of_many_racing_writes_wins(&self) {
        let key = self.key("a");
        let mut expect = Expect::Absent;
        for round in [0, 100] {
            let racers =
                (0..8).map(|racer| self.store.commit(vec![put(record(&key, round + racer), expect)]));
            let answers = join_all(racers).await;
            let winners: Vec<_> = (round..).zip(&answers).filter(|(_, answer)| answer.is_ok()).collect();
            assert_eq!(winners.len(), 1, "{answers:?}");
            let mut losses = answers.iter().filter_map(|answer| answer.as_ref().err());
            assert!(
                losses.all(|loss| matches!(loss.kind, Failure::Conflict | Failure::Refused)),
                "{answers:?}"
            );
            let stored = self.read(&key).await.unwrap();
            assert_eq!(stored.entity.get("number").unwrap(), Some(winners[0].0));
            expect = Expect::Version(stored.version);
        }
    }

    async fn a_full_batch_and_a_large_value_survive(&self) {
        let mut entities: Vec<_> = (0..500).map(|number| record(&self.key(number), number)).collect();
        entities[7].set_unindexed("bytes", (0..=255_u8).cycle().take(900_000).collect::<Vec<_>>());
        let writes = entities.iter().map(|entity| put(entity.clone(), Expect::Absent));
        let results = self.store.commit(writes.collect()).await.unwrap().results;
        let readings = self.store.lookup((0..1000).map(|number| self.key(number)).collect()).await.unwrap();
        assert_eq!((results.len(), readings.len()), (500, 1000));
        for ((entity, (version, updated)), reading) in entities.into_iter().zip(results).zip(&readings) {
            let key = entity.key().cloned();
            assert!(reading.stored == Some(Stored { entity: Arc::new(entity), version, updated }), "{key:?}");
        }
        assert!(readings[500..].iter().all(|reading| reading.stored.is_none()));
        assert_eq!(self.scan("", 1000).await.len(), 500);
    }

    async fn many_large_values_can_be_read_at_once(&self) {
        let keys: Vec<_> = (0..7).map(|number| self.key(number)).collect();
        for key in &keys {
            let mut entity = record(key, 0);
            entity.set_unindexed("text", "x".repeat(900_000));
            self.write(put(entity, Expect::Absent)).await;
        }
        let readings = self.store.lookup(keys.clone()).await.unwrap();
        let found: Vec<_> = readings.into_iter().filter_map(|reading| reading.stored).collect();
        assert!(found.iter().filter_map(|stored| stored.entity.key()).eq(&keys));
        assert!(self.scan("", 1000).await == found);
    }

    async fn a_scan_pages_through_a_prefix_in_order(&self) {
        let inside = ["job", "job/1", "job/10", "job/2", "jobs", "jobé"].map(|name| self.key(name));
        let outside = ["jo", "joa~", "joc", "Job"].map(|name| self.key(name));
        let other_kind = Key::new("dslock_conformance_2", inside[1].name().unwrap());
        self.create(inside.iter().rev().cloned().chain(outside).chain([other_kind])).await;
        let readings = self.store.lookup(inside.to_vec()).await.unwrap();
        let expected: Vec<_> = readings.into_iter().filter_map(|reading| reading.stored).collect();
        for limit in [1, 2, 4, 6, 7] {
            assert_eq!(self.scan("job", limit).await, expected, "in pages of {limit}");
        }
        assert_eq!(self.scan("none", 10).await, []);
        self.write(delete(&inside[0], Expect::Any)).await;
        assert_eq!(self.scan("job", 10).await, expected[1..]);
    }

    async fn a_prefix_is_plain_text(&self) {
        let longest = "z".repeat(1500 - self.prefix.len() - 1) + "\u{7f}";
        let prefixes = ["*", "?", "[a]", "\\", "é", "\u{7f}", "\u{d7ff}", "\u{ffff}", "😀", "\u{10ffff}"];
        let names = prefixes.iter().flat_map(|prefix| [prefix.to_string(), format!("{prefix}\u{10ffff}x")]);
        self.create(names.chain(["a".to_owned(), longest.clone()]).map(|name| self.key(name))).await;
        for prefix in prefixes {
            assert_eq!(self.names(prefix).await, [prefix.to_owned(), format!("{prefix}\u{10ffff}x")]);
        }
        assert_eq!(self.names(&longest).await, [&*longest]);
        assert_eq!(self.names(&format!("{longest}z")).await, [""; 0]);
    }
}

impl Suite {
    fn child_kind(&self) -> String {
        format!("child_{}", self.prefix.trim_end_matches('/'))
    }

    fn child(&self, parent: &Key, name: &str) -> Key {
        parent.child(self.child_kind(), name)
    }

    async fn pages(&self, scope: Scope, limit: usize) -> (Vec<Key>, Vec<Stored>) {
        let mut range = Range { kind: self.child_kind(), scope, limit, ..Range::default() };
        let (mut keys, mut entities) = (Vec::new(), Vec::new());
        for _ in 0..100 {
            let page = self.store.scan(range.clone()).await.unwrap();
            assert!(page.keys.len() + page.entities.len() <= limit);
            keys.extend(page.keys);
            entities.extend(page.entities);
            range.cursor = page.next;
            if range.cursor.is_none() {
                return (keys, entities);
            }
        }
        panic!("the scan of {range:?} does not end");
    }

    async fn keys_under(&self, parent: &Key, from: &str, limit: usize) -> Vec<Key> {
        let scope = Scope::KeysUnder { parent: parent.clone(), from: from.to_owned() };
        let (keys, entities) = self.pages(scope, limit).await;
        assert_eq!(entities, []);
        keys
    }

    async fn keys_under_a_parent_come_in_pages_from_a_name_on(&self) {
        // It is never written.
        let parent = self.key("job");
        assert_eq!(self.keys_under(&parent, "", 10).await, []);
        let children = ["01", "1", "10", "2", "A", "a"].map(|name| self.child(&parent, name));
        self.create(children.iter().rev().cloned()).await;
        for limit in [1, 2, 4, 6, 7] {
            for (from, skipped) in [("", 0), ("0", 0), ("10", 2), ("11", 3), ("a", 5), ("b", 6)] {
                let found = self.keys_under(&parent, from, limit).await;
                assert_eq!(found, children[skipped..], "from {from:?} in pages of {limit}");
            }
        }
        self.write(delete(&children[0], Expect::Any)).await;
        assert_eq!(self.keys_under(&parent, "", 2).await, children[1..]);
    }

    async fn keys_under_a_parent_are_those_of_its_own_children(&self) {
        let parent = self.key("job");
        let children = ["a", "c"].map(|name| self.child(&parent, name));
        let others = [
            parent.clone(),
            parent.child("other", "b"),
            parent.child(self.child_kind(), 7),
            self.child(&children[0], "b"),
            self.child(&children[0], "d"),
            self.child(&self.key("jo"), "b"),
            self.child(&self.key("jobs"), "b"),
            self.child(&Key::new("other", parent.name().unwrap()), "b"),
            Key::new(self.child_kind(), "b"),
        ];
        self.create(children.iter().cloned().chain(others)).await;
        for (from, limit) in [("", 1), ("", 2), ("", 10), ("a", 1), ("a", 10)] {
            assert_eq!(self.keys_under(&parent, from, limit).await, children, "{from:?}, {limit}");
        }
        self.write(delete(&parent, Expect::Any)).await;
        assert_eq!(self.keys_under(&parent, "", 10).await, children);
    }

    async fn the_names_of_parents_and_children_are_plain_text(&self) {
        let names = [" ", "\"", "*", "/", "[a]", "\\", "a\nb", "é", "😀"];
        for odd in ["a/b", "\"\\\n *", "é😀\u{10ffff}"] {
            let parent = self.key(odd);
            let children = names.map(|name| self.child(&parent, name));
            self.create(children.clone()).await;
            assert_eq!(self.keys_under(&parent, "", 1).await, children);
            for (skipped, from) in names.into_iter().enumerate() {
                assert_eq!(self.keys_under(&parent, from, 10).await, children[skipped..], "from {from:?}");
            }
        }
    }

    async fn a_scan_of_children_pages_through_all_parents_and_skips_roots(&self) {
        let (present, missing) = (self.key("a"), self.key("b \"é/😀"));
        let children = [(&present, "1"), (&present, "2"), (&missing, "1"), (&missing, "é\\")]
            .map(|(parent, name)| self.child(parent, name));
        let others = [present.child("other", "1"), present, Key::new(self.child_kind(), "root")];
        self.create(children.iter().rev().cloned().chain(others)).await;
        let readings = self.store.lookup(children.to_vec()).await.unwrap();
        let expected: Vec<_> = readings.into_iter().map(|reading| reading.stored.unwrap()).collect();
        for limit in [1, 2, 4, 5] {
            assert_eq!(self.pages(Scope::Children, limit).await, (Vec::new(), expected.clone()), "{limit}");
        }
    }
}

/// Scans of a store that other services also write to.
async fn a_scan_skips_children_numeric_ids_and_other_namespaces(store: Arc<dyn Store>) {
    let keys = [
        Key::new("scanned", "a"),
        Key::new("scanned", "z"),
        Key::new("scanned", 7),
        Key::new("scanned", "a").child("scanned", "b"),
        Key::new("scanned", "a").child("other", "c"),
        Key::new("above", "a").child("scanned", "d"),
        Key::new("under", "a").child("scanned", "e"),
        Key::new("scanned", "f").in_namespace("elsewhere"),
    ];
    store.commit(keys.iter().map(|key| put(record(key, 0), Expect::Any)).collect()).await.unwrap();
    let mut range = Range { kind: "scanned".to_owned(), prefix: String::new(), limit: 1, ..Range::default() };
    let mut found = Vec::new();
    loop {
        let page = store.scan(range.clone()).await.unwrap();
        found.extend(page.entities.iter().map(|stored| stored.entity.key().unwrap().clone()));
        range.cursor = page.next;
        if range.cursor.is_none() {
            break;
        }
    }
    assert_eq!(found, keys[..2]);
}

/// The emulator that `variable` names, with a namespace of its own.
pub(super) async fn emulator(variable: &str, database: &str) -> Arc<dyn Store> {
    let host =
        std::env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set: run `make emulator-test`"));
    let home =
        Partition::new("dslock-test", database, &format!("conformance-{:x}", getrandom::u64().unwrap()));
    let endpoint = Endpoint::emulator(&host).unwrap();
    Arc::new(
        Datastore::connect(endpoint, home, Credentials::default(), Duration::from_secs(60)).await.unwrap(),
    )
}

#[tokio::test]
async fn the_memory_store_conforms() {
    run_all(Arc::new(MemoryStore::new())).await;
    run_on_children(Arc::new(MemoryStore::new())).await;
    a_scan_skips_children_numeric_ids_and_other_namespaces(Arc::new(MemoryStore::new())).await;
}

async fn emulator_conforms(variable: &str) {
    run_all(emulator(variable, "").await).await;
    run_on_children(emulator(variable, "").await).await;
    a_scan_skips_children_numeric_ids_and_other_namespaces(emulator(variable, "named").await).await;
}

#[tokio::test]
#[ignore = "needs an emulator: make emulator-test"]
async fn the_legacy_emulator_conforms() {
    emulator_conforms("DSLOCK_TEST_LEGACY").await;
}

#[tokio::test]
#[ignore = "needs an emulator: make emulator-test"]
async fn the_firestore_emulator_conforms() {
    emulator_conforms("DSLOCK_TEST_FIRESTORE").await;
}
