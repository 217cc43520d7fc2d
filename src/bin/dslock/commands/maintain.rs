//! `doctor` and `gc`.

use datastore_lock::Client;
use datastore_lock::maintenance::{Check, Tally, Verdict};
use serde_json::json;

use crate::exit::{self, Failure, Outcome};
use crate::output::{self, Listing};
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
        output::line(output::json(&report))?;
    } else {
        report.checks.iter().try_for_each(print_check)?;
    }
    let Some(failed) = report.checks.iter().find(|check| check.verdict == Verdict::Fail) else {
        return Ok(exit::OK);
    };
    let code = match failed.error.clone().map(Failure::from) {
        Some(Failure::Said(code, _)) => code,
        _ => exit::FAILED,
    };
    Err(Failure::Said(code, format!("the check of {} failed", failed.name)))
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

pub async fn gc(client: &Client, dry_run: bool, json: bool) -> Outcome {
    let progress = Progress::bar();
    progress.show("scanning");
    let show = |Tally { kind, scanned, expired, removed, .. }: &Tally| {
        progress.show(format_args!("{kind}: {scanned} scanned, {expired} expired, {removed} removed"));
    };
    let tallies = client.gc().dry_run(dry_run).run(show).await?;
    progress.clear();
    let mut listing = Listing::new(json, ["KIND", "SCANNED", "EXPIRED", "REMOVED"]);
    for tally in &tallies {
        let Tally { kind, scanned, expired, removed, .. } = tally;
        listing
            .add(tally, || [kind.clone(), scanned.to_string(), expired.to_string(), removed.to_string()])?;
    }
    listing.finish()?;
    Ok(exit::OK)
}
