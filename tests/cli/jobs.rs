//! Seeing and correcting run-once jobs: `jobs`, `status`, `forget` and `resolve --done`.

use serde_json::{Value, json};

use crate::host::Host;
use crate::support::{Target, on_emulators};

on_emulators!(
    jobs_are_listed_in_every_state_and_only_completed_ones_are_forgotten,
    a_job_that_was_applied_by_hand_is_recorded,
    a_slot_is_shown_under_its_job_and_corrected_by_its_key,
    a_damaged_record_hides_neither_other_jobs_nor_the_lock,
);

async fn jobs_are_listed_in_every_state_and_only_completed_ones_are_forgotten(target: Target) {
    let host = Host::new(target).await;
    host.ok("dslock once m-done true; dslock once m-failed false; dslock once other true").await;
    host.exits(137, "dslock once m-killed -c 'kill -KILL $$'").await;
    let running = host.start("exec dslock once m-running -c 'echo >in; await end'");
    host.lines("in", 1).await;

    let jobs = host.json("dslock jobs --prefix m- --json").await;
    let summary =
        |job: &Value| json!([job["key"], job["state"], job["attempt"], job["completed_at"].is_string()]);
    assert_eq!(
        jobs.as_array().unwrap().iter().map(summary).collect::<Value>(),
        json!([
            ["m-done", "completed", 1, true],
            ["m-killed", "interrupted", 1, false],
            ["m-running", "running", 1, false]
        ])
    );
    assert!(jobs[2]["owner"].as_str().unwrap().ends_with(&format!(":{}", running.pid)));
    assert!(jobs[0]["started_at"].as_str() < jobs[2]["started_at"].as_str());
    assert_eq!(host.ok("dslock jobs").await.lines().count(), 1 + 4);
    for job in jobs.as_array().unwrap() {
        let shown = host.ok(&format!("dslock status {}", job["key"])).await;
        assert!(shown.contains(job["state"].as_str().unwrap()) && !shown.contains("free"), "{shown}");
    }

    host.exits(75, "dslock forget m-running").await;
    host.exits(75, "dslock resolve m-running --done").await;
    host.exits(70, "dslock forget m-killed").await.says("resolve");
    assert_eq!(host.json("dslock forget m-failed --json").await["forgotten"], false);
    assert_eq!(host.json("dslock forget m-done --json").await["forgotten"], true);
    assert_eq!(host.ok("dslock once m-done echo again").await, "again");
}

async fn a_job_that_was_applied_by_hand_is_recorded(target: Target) {
    let host = Host::new(target).await;
    host.ok("dslock resolve key --done && dslock resolve key --done").await;
    let job = &host.json("dslock status key --json").await["jobs"][0];
    let (owner, time) = (&job["owner"], &job["completed_at"].as_str().unwrap()[..19]);
    host.exits(0, "dslock once key false").await.says(&format!("\"key\" was done by {owner} at {time}Z"));
    assert_eq!(job["expires_at"], Value::Null);
    host.exits(2, "dslock resolve key --scope payments --done").await.says("no attempt");
}

async fn a_slot_is_shown_under_its_job_and_corrected_by_its_key(target: Target) {
    let host = Host::new(target).await;
    // The slot is so long that the test cannot cross into the next.
    let once = "dslock once key --every 36500d printenv DSLOCK_KEY";
    let slot = host.ok(once).await;
    assert_eq!(host.json("dslock jobs --prefix key --json").await[0]["key"], slot);
    assert!(host.ok("dslock status key").await.starts_with(&format!("{slot}: a run-once job, completed")));
    host.exits(2, "dslock forget key").await.says(&slot);
    host.exits(2, "dslock resolve key --done").await.says(&slot);
    assert_eq!(host.ok(&format!("dslock forget {slot} && {once}")).await, slot);
    assert_eq!(host.ok(&format!("dslock forget {slot} && dslock resolve {slot} --done && {once}")).await, "");
}

async fn a_damaged_record_hides_neither_other_jobs_nor_the_lock(target: Target) {
    let host = Host::new(target).await;
    host.ok("dslock once a true && dslock once \"$(printf 'b\\033')\" true && dslock acquire a").await;
    let mut record = host.target.read("dslock_idempotency", "once/a").await.unwrap();
    record["state"] = json!({"stringValue": "{"});
    host.target.overwrite("dslock_idempotency", "once/a", record).await;
    assert!(host.exits(78, "dslock jobs").await.says("cannot read").stdout.contains(r"b\u{1b}"));
    assert!(host.exits(0, "dslock status a").await.says("cannot read").stdout.starts_with("a: held"));
}
