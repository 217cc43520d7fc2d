//! `doctor`: checks that the database keeps the promises that locks rest on.

use datastore_lock::Client;
use datastore_lock::maintenance::{Check, Verdict};
use serde_json::json;

use crate::exit::{self, Failure, Outcome};
use crate::output;
use crate::progress::Progress;
use crate::signals::Signals;

pub async fn doctor(client: &Client, json: bool, signals: &mut Signals) -> Outcome {
    let progress = Progress::spinner();
    progress.show("checking");
    let report = signals.unless_fatal(client.doctor()).await?;
    progress.clear();
    if json {
        let latency = report.latency.map(|latency| {
            json!({"lookup_seconds": latency.lookup.as_secs_f64(), "commit_seconds": latency.commit.as_secs_f64()})
        });
        let report = json!({"passed": report.passed(), "checks": report.checks, "latency": latency});
        output::json_line(&report)?;
    } else {
        report.checks.iter().try_for_each(print_check)?;
    }
    let Some(failed) = report.checks.iter().find(|check| check.verdict == Verdict::Fail) else {
        return Ok(exit::OK);
    };
    let code = match failed.error.clone().map(Failure::from) {
        Some(Failure::Error(code, _)) => code,
        _ => exit::FAILED,
    };
    Err(Failure::Error(code, format!("the check of {} failed", failed.name)))
}

fn print_check(check: &Check) -> std::io::Result<()> {
    let verdict = match check.verdict {
        Verdict::Pass => "ok",
        Verdict::Note => "note",
        Verdict::Fail => "FAIL",
    };
    output::line(format_args!("{verdict:4}  {:18}  {}", check.name, check.detail))?;
    check.remedy.iter().try_for_each(|remedy| output::line(format_args!("{:26}remedy: {remedy}", "")))
}
