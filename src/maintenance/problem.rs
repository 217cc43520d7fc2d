//! Why one of the doctor's checks did not pass, and the verdict and remedy that are reported for that.

use super::{Check, Verdict};
use crate::Error;
use crate::store::StoreError;

const UNSAFE: &str = "locks are not safe here: connect to Datastore directly, not through anything that \
                      rewrites or caches requests; if you already do, report this to datastore-lock";

/// Why a check did not simply pass.
pub(super) enum Problem {
    Failed(Error),
    /// The store did something that it must not.
    Broken(String),
    Note {
        detail: &'static str,
        remedy: &'static str,
    },
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<StoreError> for Problem {
    fn from(error: StoreError) -> Self {
        Self::Failed(error.into())
    }
}

pub(super) type Checked<T = String> = Result<T, Problem>;

pub(super) fn check(name: &'static str, outcome: Checked) -> Check {
    let (verdict, detail, remedy, error) = match outcome {
        Ok(detail) => (Verdict::Pass, detail, None, None),
        Err(Problem::Note { detail, remedy }) => (Verdict::Note, detail.to_owned(), Some(remedy), None),
        Err(Problem::Broken(detail)) => (Verdict::Fail, detail, Some(UNSAFE), None),
        Err(Problem::Failed(error)) => (Verdict::Fail, error.to_string(), Some(remedy(&error)), Some(error)),
    };
    Check { name, verdict, detail, remedy: remedy.map(str::to_owned), error }
}

fn remedy(error: &Error) -> &'static str {
    match error {
        Error::Credentials(_) => "use credentials that have roles/datastore.user on the project",
        Error::Config(_) => {
            "name the right project and endpoint, and a database or an emulator in Datastore mode"
        }
        _ => "make sure that the store can be reached from here, and check again",
    }
}

pub(super) fn require(holds: bool, otherwise: &str) -> Checked<()> {
    if holds { Ok(()) } else { Err(Problem::Broken(otherwise.to_owned())) }
}
