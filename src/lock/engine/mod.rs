//! A client's engine for each name in use: one line, served by one task.
//!
//! Callers only leave their wishes in the line's [`Local`] state. The task brings the record into
//! agreement with it, so a caller can be cancelled anywhere without cutting a write short.

mod driver;
mod grant;
mod lobby;
mod local;
mod observe;
mod plan;
mod sync;
mod together;

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

pub(super) use grant::{FIRST_ANSWER, Grant, Seated, Wait, Watcher};
use local::Local;
pub(super) use observe::mismatch;
pub(super) use together::{Ending, commit, release_together, try_together};

use crate::Error;
use crate::store::{Key, Link};

/// Enough to fill a request while another is under way. Lines beyond that wait before their update takes memory, and before
/// its timeout starts.
const UPDATES_AT_ONCE: usize = 750;

/// A client's lines.
pub(crate) struct Registry {
    pub(super) link: Arc<Link>,
    pub(crate) kind: String,
    pub(super) owner: Arc<str>,
    /// Database, namespace and kind.
    pub(crate) address: String,
    lines: Mutex<BTreeMap<Arc<str>, Arc<Line>>>,
    updates: Semaphore,
}

pub(super) struct Line {
    pub(super) name: Arc<str>,
    pub(super) registry: Arc<Registry>,
    local: Mutex<Local>,
    /// Held while the record is being changed: a line has one write under way at a time.
    turn: Arc<tokio::sync::Mutex<()>>,
    /// Tells the task that there may be work.
    wake: Notify,
    /// Tells waiting callers that the record was seen again.
    seen: Notify,
}

/// Keeps a line's task running.
pub(super) struct LineRef(Arc<Line>);

impl Registry {
    pub(crate) fn new(link: Arc<Link>, kind: String, owner: String, address: String) -> Arc<Self> {
        Arc::new(Self {
            link,
            kind,
            owner: owner.into(),
            address,
            lines: Mutex::default(),
            updates: Semaphore::new(UPDATES_AT_ONCE),
        })
    }

    pub(super) fn key(&self, name: &str) -> Key {
        Key::new(&self.kind, name)
    }

    pub(super) fn line(self: &Arc<Self>, name: &Arc<str>) -> LineRef {
        let mut lines = self.lines.lock();
        if let Some(line) = lines.get(name) {
            return LineRef::new(line.clone());
        }
        let line = LineRef::new(Arc::new(Line {
            name: name.clone(),
            registry: self.clone(),
            local: Mutex::new(Local::new(self.link.clone(), self.key(name))),
            turn: Arc::default(),
            wake: Notify::new(),
            seen: Notify::new(),
        }));
        lines.insert(name.clone(), line.0.clone());
        // A runtime that is shutting down drops the task at once, and that takes this lock.
        drop(lines);
        driver::spawn(line.0.clone());
        line
    }

    /// Has the line for `name`, if there is one, read its record again.
    pub(super) fn refresh(&self, name: &str) {
        let line = self.lines.lock().get(name).cloned();
        if let Some(line) = line {
            line.update(Local::distrust);
        }
    }
}

fn stopped() -> Error {
    Error::Unavailable("the runtime that served this lock has shut down".to_owned())
}

impl Line {
    fn has_seen_record(self: &Arc<Self>) {
        self.seen.notify_waiters();
        self.listen();
    }

    /// Looks for a knock and for notes, if the record is busy and this client has a part in that.
    fn listen(self: &Arc<Self>) {
        if !self.local.lock().should_listen() {
            return;
        }
        let line = self.clone();
        self.registry.link.host.spawn(async move {
            let (quiet, notes) = line.registry.listen(&line.name).await;
            line.update(|local| {
                local.contact.gives_way_until = local.link.host.after(quiet);
                local.lobby.scanned(notes);
            });
        });
    }

    pub(super) fn busy(&self) -> Error {
        Error::Busy(Box::new(super::Status::of(&self.local.lock().cell)))
    }

    /// The error for a caller that ran out of time before the store answered.
    pub(super) fn outage(&self) -> Error {
        self.local.lock().outage()
    }

    /// Changes the local state, and lets the task see to the consequences.
    fn update<T>(&self, change: impl FnOnce(&mut Local) -> T) -> T {
        let result = change(&mut self.local.lock());
        self.wake.notify_one();
        result
    }
}

impl LineRef {
    fn new(line: Arc<Line>) -> Self {
        line.local.lock().users += 1;
        Self(line)
    }
}

impl Clone for LineRef {
    fn clone(&self) -> Self {
        Self::new(self.0.clone())
    }
}

impl Deref for LineRef {
    type Target = Arc<Line>;

    fn deref(&self) -> &Arc<Line> {
        &self.0
    }
}

impl Drop for LineRef {
    fn drop(&mut self) {
        self.update(|local| local.users -= 1);
    }
}
