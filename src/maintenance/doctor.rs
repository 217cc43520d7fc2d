//! `Client::doctor`: tests a live database for each property that the crate's guarantees assume.

use std::pin::pin;
use std::sync::Arc;

use futures_util::TryStreamExt;
use jiff::Timestamp;

use super::problem::{Checked, Problem, check, require};
use super::scratch::Scratch;
use super::{Latency, Report};
use crate::lock::TICKET_KIND;
use crate::store::{Expect, Failure, Link, RECEIPT_KIND, Reading, Reads, WRITTEN_AT, Write};
use crate::{Client, Error, Key};

const LATENCY_SAMPLES: usize = 5;
/// One more than a database in entity-group mode takes.
const MANY_KEYS: usize = 26;

impl Client {
    /// Checks that this database does what the crate's guarantees assume, and measures its latency.
    ///
    /// It makes about 65 requests, on scratch entities of the kinds `dslock_receipts` and
    /// `dslock_tickets` that it removes, also if the future is dropped. It touches no lock and no
    /// other entity.
    pub async fn doctor(&self) -> Report {
        let doctor = Doctor {
            link: self.link.clone(),
            scratch: Scratch::new(self.link.clone()),
            report: Report::default(),
        };
        self.link.host.finish(doctor.run()).await.unwrap_or_else(|| {
            let stopped = Error::Unavailable("the runtime shut down".into());
            Report { checks: vec![check("clean-up", Err(stopped.into()))], latency: None }
        })
    }
}

struct Doctor {
    link: Arc<Link>,
    scratch: Scratch,
    report: Report,
}

impl Doctor {
    async fn run(mut self) -> Report {
        macro_rules! passes {
            ($name:literal, $method:ident) => {{
                let outcome = self.$method().await;
                let passed = outcome.is_ok();
                self.report.checks.push(check($name, outcome));
                passed
            }};
        }
        if let Err(error) = self.link.lookup(&[Key::new(RECEIPT_KIND, &self.scratch.prefix)]).await {
            let culprit = if matches!(error, Error::Credentials(_)) { "credentials" } else { "database" };
            self.report.checks.push(check(culprit, Err(error.into())));
            return self.report;
        }
        let readable = "the database answers, and lets this client read";
        self.report.checks.push(check("credentials", Ok(readable.to_owned())));
        if passes!("permissions", permissions) {
            passes!("conditional writes", conditional_writes);
            passes!("atomic commits", atomic_commits);
            passes!("read checks", read_checks);
            passes!("rising versions", rising_versions);
            passes!("server times", server_times);
            passes!("queue", queue);
            passes!("transaction size", transaction_size);
            passes!("latency", latency);
        }
        passes!("clean-up", clean_up);
        self.report
    }

    async fn permissions(&mut self) -> Checked {
        let (key, created) = self.scratch.create().await?;
        let updated = self.scratch.put(&key, Expect::Version(created)).await?;
        // Only the permission counts: in entity-group mode a query may lag behind a write.
        pin!(self.link.scan(RECEIPT_KIND, &self.scratch.prefix)).try_next().await?;
        self.link.commit_raw(vec![Write::delete(key.clone(), Expect::Version(updated))]).await?;
        Ok("it may create, update, list and delete entities".to_owned())
    }

    async fn conditional_writes(&mut self) -> Checked {
        let (key, stale, current) = self.scratch.create_and_change().await?;
        let insert = self.scratch.change(&key, Expect::Absent);
        self.must_refuse("an insert of an existing entity", vec![insert]).await?;
        let update = self.scratch.change(&key, Expect::Version(stale));
        self.must_refuse("an update at a stale version", vec![update]).await?;
        self.must_refuse(
            "a delete at a stale version",
            vec![Write::delete(key.clone(), Expect::Version(stale))],
        )
        .await?;
        self.link.commit_raw(vec![Write::delete(key.clone(), Expect::Version(current))]).await?;
        let revival = self.scratch.change(&key, Expect::Version(current));
        self.must_refuse("an update of a deleted entity", vec![revival]).await?;
        // This is a release after a force-release, which must not carry its data through.
        self.must_refuse(
            "a delete of a deleted entity",
            vec![Write::delete(key.clone(), Expect::Version(current))],
        )
        .await?;
        Ok("stale inserts, updates and deletes are refused".to_owned())
    }

    async fn atomic_commits(&mut self) -> Checked {
        let (key, stale, _) = self.scratch.create_and_change().await?;
        let (before, after) = (self.scratch.key(), self.scratch.key());
        let writes = vec![
            self.scratch.change(&before, Expect::Any),
            Write::delete(key.clone(), Expect::Version(stale)),
            self.scratch.change(&after, Expect::Any),
        ];
        self.must_refuse("a commit with one stale write among good ones", writes).await?;
        Ok("one stale write stops its whole commit".to_owned())
    }

    /// A transaction proves that what it only read is unchanged with writes that change nothing.
    async fn read_checks(&mut self) -> Checked {
        let (key, stale, current) = self.scratch.create_and_change().await?;
        let absent = self.scratch.key();
        let entity = self.scratch.read(&key).await?.stored.map(|stored| stored.entity);
        let rewrite =
            |version| Write { key: key.clone(), expect: Expect::Version(version), entity: entity.clone() };
        self.must_refuse("a check of an entity that has changed", vec![rewrite(stale)]).await?;
        self.must_refuse(
            "a check that an existing entity is absent",
            vec![Write::delete(key.clone(), Expect::Absent)],
        )
        .await?;
        self.link.commit_raw(vec![rewrite(current), Write::delete(absent.clone(), Expect::Absent)]).await?;
        match self.scratch.versions(&[key, absent]).await?[..] {
            [Some(version), None] if version == current => {
                Ok("a commit can check entities without changing them".to_owned())
            }
            [Some(_), None] => Err(Problem::Note {
                detail: "checking an entity raises its version, so transactions that read the same entity can conflict",
                remedy: "read shared entities under one lock, or outside the transaction",
            }),
            _ => Err(Problem::Broken("checking an entity created or deleted it".to_owned())),
        }
    }

    async fn rising_versions(&mut self) -> Checked {
        let (key, first, second) = self.scratch.create_and_change().await?;
        self.link.commit_raw(vec![Write::delete(key.clone(), Expect::Version(second))]).await?;
        let third = self.scratch.put(&key, Expect::Absent).await?;
        let seen = format!("versions went {first}, {second} and, after a delete, {third}");
        require(first < second && second < third, &seen)?;
        require(
            self.scratch.versions(&[key]).await? == [Some(third)],
            "a read and a write disagree on the version",
        )?;
        Ok(seen)
    }

    async fn server_times(&mut self) -> Checked {
        let key = self.scratch.key();
        let before = self.scratch.read(&key).await?.time;
        let mut entity = self.scratch.entity(&key);
        // The adapter falls back on this property, and no server's clock shows this time.
        entity.set_unindexed(WRITTEN_AT, Timestamp::UNIX_EPOCH);
        let write = Write { key: key.clone(), expect: Expect::Absent, entity: Some(Arc::new(entity)) };
        let (_, written) = self.link.commit_raw(vec![write]).await?.results[0];
        let Reading { stored, time: after } = self.scratch.read(&key).await?;
        if written == Timestamp::UNIX_EPOCH {
            return Err(Problem::Note {
                detail: "this emulator sends no times, so expiry is judged on the clients' own clocks",
                remedy: "run its clients on one machine, or use the Firestore emulator in Datastore mode",
            });
        }
        require(
            stored.is_some_and(|stored| stored.updated == written),
            "a read and a write disagree on the time",
        )?;
        let order =
            format!("a read at {before}, a write at {written} and a read at {after} are out of order");
        require(before <= written && written <= after, &order)?;
        Ok("reads and writes carry the server's time, in order".to_owned())
    }

    /// Waiters find each other by a query, which must not lag even where other queries do.
    async fn queue(&mut self) -> Checked {
        let (parent, neighbour) = (self.scratch.key(), self.scratch.key());
        let mut writes = Vec::from(["c", "a", "d", "b"].map(|name| self.scratch.new_child(&parent, name)));
        let served = writes[0].key.clone();
        writes.push(self.scratch.new_child(&neighbour, "e"));
        self.link.commit_raw(writes).await?;
        self.must_list(&parent, "a write", &["b", "c", "d"]).await?;
        self.link.commit_raw(vec![Write::delete(served.clone(), Expect::Any)]).await?;
        self.must_list(&parent, "a delete", &["b", "d"]).await?;
        Ok("a query lists an entity's children at once, and in order".to_owned())
    }

    async fn transaction_size(&mut self) -> Checked {
        let checks = (0..MANY_KEYS).map(|_| Write::delete(self.scratch.key(), Expect::Absent)).collect();
        match self.link.commit_raw(checks).await {
            Ok(_) => Ok("a transaction may span more than 25 entity groups".to_owned()),
            Err(error) if error.kind == Failure::TooManyKeys => Err(Problem::Note {
                detail: "the database is in entity-group mode: 25 groups in a transaction, and about one \
                         write a second to each lock",
                remedy: "change its concurrency mode to OPTIMISTIC or PESSIMISTIC if nothing relies on the old one",
            }),
            Err(error) => Err(error.into()),
        }
    }

    async fn latency(&mut self) -> Checked {
        let host = self.link.host.clone();
        let (mut lookups, mut commits) = (Vec::new(), Vec::new());
        for _ in 0..LATENCY_SAMPLES {
            let start = host.now();
            let (key, _) = self.scratch.create().await?;
            let written = host.now();
            self.scratch.read(&key).await?;
            commits.push(written.saturating_sub(start));
            lookups.push(host.now().saturating_sub(written));
        }
        let [lookup, commit] =
            [lookups, commits].map(|mut times| *times.select_nth_unstable(LATENCY_SAMPLES / 2).1);
        self.report.latency = Some(Latency { lookup, commit });
        Ok(format!("a read takes {lookup:.1?} and a write {commit:.1?} (medians of {LATENCY_SAMPLES})"))
    }

    async fn clean_up(&self) -> Checked {
        let versions =
            self.scratch.keys.iter().cloned().zip(self.scratch.versions(&self.scratch.keys).await?);
        self.link.remove(versions.filter_map(|(key, version)| Some((key, version?))).collect()).await?;
        let left = self.scratch.versions(&self.scratch.keys).await?.iter().flatten().count();
        require(
            left == 0,
            &format!(
                "{left} entities {}* of the kind {RECEIPT_KIND}, or below them, outlived their delete",
                self.scratch.prefix
            ),
        )?;
        Ok("the scratch entities are gone".to_owned())
    }

    /// Requires that the commit fails, and that none of its keys changes.
    async fn must_refuse(&self, what: &str, writes: Vec<Write>) -> Checked<()> {
        let keys: Vec<_> = writes.iter().map(|write| write.key.clone()).collect();
        let before = self.scratch.versions(&keys).await?;
        match self.link.commit_raw(writes).await {
            Ok(_) => Err(Problem::Broken(format!("{what} was accepted"))),
            Err(error) if error.kind.is_refusal() => require(
                self.scratch.versions(&keys).await? == before,
                &format!("{what} was refused, yet changed entities"),
            ),
            Err(error) => Err(error.into()),
        }
    }

    /// Requires that these are the children of `parent`, from the first of them on.
    async fn must_list(&self, parent: &Key, after: &str, names: &[&str]) -> Checked<()> {
        let from = names[0].to_owned();
        let listed = self.link.children((parent, TICKET_KIND), from, usize::MAX, &Reads::default()).await?;
        require(listed == names, &format!("after {after}, a query listed {listed:?} in place of {names:?}"))
    }
}
