//! A lock's status as `--json` prints it. Scripts rely on this form, so it does not follow the library's.

use datastore_lock::{Mode, Status, Timestamp};
use serde::Serialize;

#[derive(Serialize)]
pub struct LockReport<'a> {
    name: &'a str,
    held: bool,
    holders: Vec<HolderReport<'a>>,
    waiters: Vec<WaiterReport<'a>>,
    foreign: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    problem: Option<&'a str>,
    as_of: Timestamp,
}

#[derive(Serialize)]
struct HolderReport<'a> {
    owner: &'a str,
    description: &'a str,
    #[serde(flatten)]
    mode: ModeReport,
    fence: u64,
    acquired_at: Option<Timestamp>,
    expires_at: Option<Timestamp>,
    released: bool,
}

#[derive(Serialize)]
struct WaiterReport<'a> {
    owner: &'a str,
    #[serde(flatten)]
    mode: ModeReport,
    since: Timestamp,
}

#[derive(Serialize)]
struct ModeReport {
    mode: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    permits: Option<u32>,
}

impl ModeReport {
    fn new(mode: Mode) -> Self {
        match mode {
            Mode::Exclusive => Self { mode: "exclusive", permits: None },
            Mode::Shared => Self { mode: "shared", permits: None },
            Mode::Permit(permits) => Self { mode: "permit", permits: Some(permits) },
            _ => Self { mode: "other", permits: None },
        }
    }
}

impl<'a> LockReport<'a> {
    pub fn new(status: &'a Status) -> Self {
        let holders = status.holders.iter().map(|holder| HolderReport {
            owner: &holder.owner,
            description: &holder.description,
            mode: ModeReport::new(holder.mode),
            fence: holder.fence.get(),
            acquired_at: holder.acquired_at,
            expires_at: holder.expires_at,
            released: holder.released,
        });
        let waiters = status.waiters.iter().map(|waiter| WaiterReport {
            owner: &waiter.owner,
            mode: ModeReport::new(waiter.mode),
            since: waiter.since,
        });
        Self {
            name: &status.name,
            held: status.is_held(),
            holders: holders.collect(),
            waiters: waiters.collect(),
            foreign: status.foreign,
            problem: status.problem.as_deref(),
            as_of: status.as_of,
        }
    }
}
