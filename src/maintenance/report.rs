//! The report of `Client::doctor`: a verdict for each check, and the database's latency.

use std::time::Duration;

use serde::Serialize;

use crate::Error;

/// The result of [`Client::doctor`](crate::Client::doctor).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[must_use]
pub struct Report {
    /// The checks, in the order in which they ran. If the store cannot be read or written, those
    /// that need it are left out.
    pub checks: Vec<Check>,
    /// How long requests take, if that could be measured.
    pub latency: Option<Latency>,
}

impl Report {
    /// Whether no check failed. Notes do not count.
    pub fn passed(&self) -> bool {
        self.checks.iter().all(|check| check.verdict != Verdict::Fail)
    }
}

/// One thing that was checked. Its texts are safe to print.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// One of `credentials`, `permissions`, `conditional writes`, `atomic commits`, `read checks`,
    /// `rising versions`, `server times`, `queue`, `transaction size`, `latency` and `clean-up`; or
    /// `database`, in place of them all, if the first read fails through no fault of the credentials.
    pub name: &'static str,
    /// How it went.
    pub verdict: Verdict,
    /// What was seen.
    pub detail: String,
    /// What to do about it. Every failure has one.
    pub remedy: Option<String>,
    /// The failed request, if that is why the check failed. `None` for a store that answers, but wrongly.
    #[serde(skip)]
    pub error: Option<Error>,
}

/// How a check went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// As it should.
    Pass,
    /// The crate works here, with a limit worth knowing.
    Note,
    /// Do not rely on locks here until this is mended.
    Fail,
}

/// The median times of a few requests for one small entity, on an open connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Latency {
    /// A read.
    pub lookup: Duration,
    /// A conditional write, which is what an acquire, a renewal or a release takes.
    pub commit: Duration,
}
