//! What one run has in common: the true time, what the checks remember, and their findings.

use std::collections::BTreeMap;
use std::fmt::{Arguments, Write};
use std::time::Duration;

use datastore_lock::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::cache::Writes;
use crate::clock::MachineClock;
use crate::data::Data;
use crate::dice::Dice;
use crate::health::Health;
use crate::idempotency::Operations;
use crate::limits::Limits;
use crate::locks::Locks;
use crate::plan::Plan;

/// The store's time when a run begins.
pub const EPOCH: Timestamp = Timestamp::constant(1_800_000_000, 0);

/// The true time since the run began.
pub type Time = Duration;

pub fn time_of(timestamp: Timestamp) -> Time {
    timestamp.duration_since(EPOCH).try_into().unwrap_or_default()
}

/// The promises that a run can break.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    Exclusion,
    RisingFences,
    StaleWrite,
    LostUpdate,
    ExactlyOnce,
    OnlyTheHolder,
    MinimumHold,
    Reentry,
    QueueOrder,
    Quota,
    StaleValue,
    Progress,
    WrongResult,
    Leftovers,
    Panic,
}

#[derive(Default)]
pub struct Report {
    pub violations: Vec<(Check, String)>,
    /// How often each thing worth testing happened.
    pub seen: BTreeMap<&'static str, u64>,
    pub trace: String,
}

pub struct World {
    pub plan: Plan,
    pub dice: Dice,
    pub clocks: Vec<MachineClock>,
    pub health: Health,
    pub locks: Mutex<Locks>,
    pub data: Mutex<Data>,
    pub operations: Mutex<Operations>,
    pub limits: Mutex<Limits>,
    pub cache: Mutex<Writes>,
    pub report: Mutex<Report>,
    traced: bool,
    started: Instant,
}

impl World {
    pub fn new(plan: Plan, traced: bool) -> Self {
        let dice = Dice::new(!plan.seed);
        Self {
            clocks: (0..plan.processes()).map(|_| MachineClock::new(&dice, plan.drift)).collect(),
            health: Health::new(plan.processes()),
            locks: Mutex::default(),
            data: Mutex::default(),
            operations: Mutex::default(),
            limits: Mutex::default(),
            cache: Mutex::default(),
            report: Mutex::default(),
            traced,
            started: Instant::now(),
            dice,
            plan,
        }
    }

    pub fn now(&self) -> Time {
        self.started.elapsed()
    }

    pub fn saw(&self, what: &'static str) {
        *self.report.lock().seen.entry(what).or_default() += 1;
    }

    pub fn saw_if(&self, happened: bool, what: &'static str) {
        if happened {
            self.saw(what);
        }
    }

    pub fn trace(&self, client: usize, event: Arguments<'_>) {
        if self.traced {
            writeln!(self.report.lock().trace, "{:8.3} c{client} {event}", self.now().as_secs_f64()).unwrap();
        }
    }

    pub fn require(&self, kept: bool, check: Check, otherwise: Arguments<'_>) {
        if !kept {
            let (message, mut report) = (format!("at {:?}: {otherwise}", self.now()), self.report.lock());
            if self.traced {
                writeln!(report.trace, "VIOLATION {check:?} {message}").unwrap();
            }
            report.violations.push((check, message));
        }
    }
}

/// Records a violation of `check` unless `kept`. The run goes on.
macro_rules! require {
    ($world:expr, $check:ident, $kept:expr, $($message:tt)+) => {
        $world.require($kept, $crate::world::Check::$check, format_args!($($message)+))
    };
}

/// Adds a line to the trace, if there is one.
macro_rules! trace {
    ($world:expr, $client:expr, $($event:tt)+) => {
        $world.trace($client, format_args!($($event)+))
    };
}

pub(crate) use {require, trace};
