//! The lock family: its workload, and checks of what callers see against what the store did.

mod calls;
mod commits;
mod holding;
mod holds;
mod record;
mod workload;

use std::collections::BTreeMap;
use std::time::Duration;

use datastore_lock::{Key, Mode};

pub use commits::{check_nothing_is_left, check_still_holder, landed};
pub use holding::Use;
pub use workload::{LockPlan, finale, haunt, operation};

use crate::world::Time;

pub const KIND: &str = "locks";

/// Locks are named by number. Those from here on are only taken in bursts.
const BURST: std::ops::Range<usize> = 100..130;

/// Other workloads take it, and only its record is checked.
pub const UNCHECKED_LOCK: usize = 200;

/// The lock that `key` is the record of, or lies below.
pub fn name_of(key: &Key) -> Option<usize> {
    let record = key.parent().unwrap_or(key.clone());
    (record.kind() == KIND).then(|| record.name().unwrap().parse().unwrap())
}

pub fn is_in_burst(key: &Key) -> bool {
    key.kind() == KIND && name_of(key).is_some_and(|name| BURST.contains(&name))
}

/// One name of a guard that a caller was given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    name: usize,
    client: usize,
    mode: Mode,
    fence: u64,
}

/// All that the checks know, by name.
#[derive(Default)]
pub struct Locks {
    names: BTreeMap<usize, Name>,
    last_id: u64,
}

#[derive(Default)]
struct Name {
    record: record::Record,
    /// The time of each version of the record, and its holders.
    versions: BTreeMap<u64, (Time, Vec<record::Holder>)>,
    /// From when the record has had room for one more holder, and admitted nobody.
    free_from: Time,
    /// The most time that any of its tickets gets to take its turn.
    longest_window: Duration,
    /// Until when its earlier versions had a live waiter behind a silent one.
    silent_until: Time,
    /// Until when its earlier versions had a holder or a waiter.
    occupied_until: Option<Time>,
    /// By client, the version at which it was last force-released.
    evicted: BTreeMap<usize, u64>,
    /// The holders that a handle was made for.
    detached: Vec<record::HolderId>,
    /// In order of time.
    calls: Vec<calls::Pending>,
    /// By client.
    interest: BTreeMap<usize, calls::Interest>,
    holds: Vec<holds::Held>,
    /// The grants that callers have been given.
    grants: Vec<Grant>,
    /// The latest grants, and when their minimum holds end.
    resting: Vec<(Grant, Time)>,
    /// A system outside the store: the highest fence that it has seen, and a counter.
    outside: (u64, u64),
}

impl Locks {
    fn name(&mut self, name: usize) -> &mut Name {
        self.names.entry(name).or_default()
    }

    fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}

impl Name {
    /// Whether a force-release may have taken `grant` away.
    fn was_evicted(&self, grant: &Grant) -> bool {
        self.evicted.get(&grant.client).is_some_and(|version| *version > grant.fence)
    }

    fn highest_fence(&self) -> u64 {
        self.grants.iter().map(|grant| grant.fence).max().unwrap_or_default()
    }

    /// The holders that `grant` can be: a client's readers that came in together look alike.
    fn holders_of(&self, grant: &Grant) -> Vec<record::Holder> {
        let holders = self.versions.get(&grant.fence).into_iter().flat_map(|(_, holders)| holders);
        let fits = |holder: &&record::Holder| holder.client == grant.client && holder.fence == grant.fence;
        holders.filter(fits).copied().collect()
    }
}

/// Whether holders of these modes may have one lock at once.
fn can_coexist(modes: &[Mode]) -> bool {
    modes.iter().all(|mode| *mode == modes[0])
        && match modes.first() {
            Some(Mode::Exclusive) => modes.len() == 1,
            Some(Mode::Permit(permits)) => modes.len() <= *permits as usize,
            _ => true,
        }
}
