//! What to run, as the command line spells it: `WORKLOAD TIMING CLIENTS HOLD_MS [SEED]`.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use datastore_lock::testing::Timing;

const PRESETS: [(&str, Timing); 3] =
    [("relay", Timing::RELAY), ("region", Timing::REGION), ("far", Timing::FAR)];
const USUAL_SEED: u64 = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Workload {
    /// Each client takes one mutex again and again.
    Loop,
    /// All clients ask for one mutex at the same moment, once.
    Herd,
    /// As `Loop`, but only the first client has the case's timing, and only its calls count.
    Distant,
    /// Clients come half a second apart, and each holds a permit of a semaphore that has one for all.
    Holders,
    /// Each client takes one read side again and again.
    Readers,
    /// Each client takes a permit again and again, of a semaphore that has one for half of them.
    Permits,
    /// The first client holds a mutex for a minute. The others lose the network for as long while they wait.
    Outage,
    /// Each client holds 100 names. One name is blocked for 35 s, and losing that one is no error.
    Blocked,
    /// Each client checks one rate limit every hold, far below its quota. Placed and counted as `Distant`.
    DistantLimit,
}

impl Workload {
    pub const ALL: [Self; 9] = [
        Self::Loop,
        Self::Herd,
        Self::Distant,
        Self::Holders,
        Self::Readers,
        Self::Permits,
        Self::Outage,
        Self::Blocked,
        Self::DistantLimit,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Loop => "loop",
            Self::Herd => "herd",
            Self::Distant => "distant",
            Self::Holders => "holders",
            Self::Readers => "readers",
            Self::Permits => "permits",
            Self::Outage => "outage",
            Self::Blocked => "blocked",
            Self::DistantLimit => "distant-limit",
        }
    }
}

impl FromStr for Workload {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let known = Self::ALL.into_iter().find(|workload| workload.name() == name);
        known.ok_or_else(|| format!("no workload is called {name:?}"))
    }
}

#[derive(Clone, Copy)]
pub struct Case {
    pub workload: Workload,
    pub timing: Timing,
    pub clients: u32,
    pub hold: Duration,
    pub seed: u64,
}

impl FromStr for Case {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let words: Vec<_> = text.split_whitespace().collect();
        let (&[workload, timing, clients, hold] | &[workload, timing, clients, hold, _]) = &words[..] else {
            return Err(format!("{text:?} is not WORKLOAD TIMING CLIENTS HOLD_MS [SEED]"));
        };
        let case = Self {
            workload: workload.parse()?,
            timing: parse_timing(timing)?,
            clients: number(clients)?,
            hold: Duration::from_millis(number(hold)?),
            seed: words.get(4).map_or(Ok(USUAL_SEED), |seed| number(seed))?,
        };
        let fewest = if case.workload == Workload::Permits { 2 } else { 1 };
        if case.clients < fewest {
            return Err(format!("{workload} needs {fewest} or more clients"));
        }
        Ok(case)
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { workload, timing, clients, hold, seed } = self;
        let preset = PRESETS.iter().find(|(_, preset)| preset == timing).map(|(name, _)| name.to_string());
        let delays = [timing.one_way, timing.read, timing.commit].map(|delay| millis(delay).to_string());
        write!(f, "{} {} {clients} {}", workload.name(), preset.unwrap_or(delays.join("/")), millis(*hold))?;
        if *seed == USUAL_SEED { Ok(()) } else { write!(f, " {seed}") }
    }
}

/// Which cases of a table to run.
pub struct Filter {
    /// None stands for all.
    workloads: Vec<Workload>,
    most_clients: u32,
}

impl Filter {
    pub fn new(words: &[&str]) -> Result<Self, String> {
        let mut filter = Self { workloads: Vec::new(), most_clients: u32::MAX };
        for word in words {
            match word.parse() {
                Ok(most) => filter.most_clients = most,
                Err(_) => filter.workloads.push(word.parse()?),
            }
        }
        Ok(filter)
    }

    pub fn admits(&self, case: &Case) -> bool {
        (self.workloads.is_empty() || self.workloads.contains(&case.workload))
            && case.clients <= self.most_clients
    }
}

/// Whether `word` is meant as a timing, even if it is a malformed one.
pub fn is_timing(word: &str) -> bool {
    word.contains('/') || parse_timing(word).is_ok()
}

fn millis(span: Duration) -> f64 {
    span.as_micros() as f64 / 1e3
}

fn number<T: FromStr>(word: &str) -> Result<T, String> {
    word.parse().map_err(|_| format!("{word:?} is not a whole number in range"))
}

fn parse_timing(word: &str) -> Result<Timing, String> {
    if let Some((_, preset)) = PRESETS.iter().find(|(name, _)| *name == word) {
        return Ok(*preset);
    }
    let delay = |millis: &str| Duration::try_from_secs_f64(millis.parse::<f64>().ok()? / 1e3).ok();
    match word.split('/').map(delay).collect::<Vec<_>>()[..] {
        [Some(one_way), Some(read), Some(commit)] => Ok(Timing::new(one_way, read, commit)),
        _ => Err(format!("{word:?} is not a timing")),
    }
}
