//! Bad input, bad set-up and a failing store. None of them looks like a busy lock.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::host::Host;
use crate::support::{Action, NATIVE_EMULATOR_MESSAGE, Target, on_emulators};

on_emulators!(
    bad_input_is_refused_before_any_request,
    a_missing_project_names_the_remedy,
    an_emulator_in_native_mode_names_the_flag,
    an_unreachable_store_is_not_a_busy_lock,
    a_refused_permission_has_its_own_code,
    a_damaged_record_is_reported_and_left,
    a_database_in_native_mode_names_the_command_that_creates_another,
    a_waiter_outlasts_six_seconds_of_503,
);

const COMMANDS: [&str; 11] = [
    "acquire job",
    "run job -E 0 -- touch ran",
    "once job -- touch ran",
    "release job --force",
    "status job",
    "list",
    "jobs",
    "forget job",
    "limit job --rate 1/s",
    "gc",
    "doctor",
];

async fn bad_input_is_refused_before_any_request(target: Target) {
    let proxy = target.proxy();
    let host = Host::new(target).await.through(&proxy);
    let long = "x".repeat(1501);
    for (arguments, cause) in [
        ("acquire ''", "empty"),
        ("status __x__", "reserved"),
        (&format!("run {long} -- true"), "1501 bytes"),
        (&format!("acquire job --owner {long}"), "the limit is 256"),
        ("acquire job --ttl 0", "100ms to 30 days"),
        ("run job --ttl 10y -- true", "100ms to 30 days"),
        ("run job --ttl -5 -- true", "negative"),
        ("run job --ttl 5M -- true", "minutes or months"),
        ("run job -w soon -- true", "not a duration"),
        ("run job -n -w 1 -- true", "cannot be used with"),
        ("run job --shared --permits 2 -- true", "cannot be used with"),
        ("run job --permits 0 -- true", "500"),
        ("run job -E 256 -- true", "256"),
        ("run job", "<COMMAND>"),
        ("run -- true", "<NAME>"),
        ("run -- nice true", "the name is missing"),
        ("run job -c true true", "cannot be used with"),
        ("run job --max-time 0 true", "more than zero"),
        ("run job --handle dsl1.abc true", "not a lock handle"),
        ("run job --handle h --shared true", "cannot be used with"),
        ("run job --tll 5 true", "--ttl"),
        ("acquire job -n -E 0", "empty handle"),
        ("status job -E 1", "--check"),
        ("release job --fence 1", "--force"),
        ("release job --force --owner a", "--fence"),
        ("forget ''", "empty"),
        ("once job --tz UTC true", "--every"),
        ("once job --every 1d --tz Mars/Base true", "IANA name"),
        ("once job --every 6h --tz Asia/Tokyo true", "whole days"),
        ("once job --every 1M true", "minutes or months"),
        ("limit job --rate 1/1m --cost 0 -w 1", "only looks"),
        ("limit job --rate 1/1m --reset -w 1", "cannot be used with"),
        ("release job", "--force"),
        ("release job --handle ''", "not a lock handle"),
        ("renew job --handle dsl1.abc", "not a lock handle"),
        ("list --namespace 'a b'", "namespace"),
        ("once '' -- true", "empty"),
        ("once '' --every 1h -- true", "empty"),
        ("once job --every 0 -- true", "whole number of seconds"),
        ("once job --ttl 0 --every 1h -- true", "100ms to 30 days"),
        (&format!("once {long} --every 1h -- true"), "1501 bytes"),
        ("resolve job", "--not-done"),
        ("limit job --rate 10", "10/1m"),
        ("limit job --rate 0/1m", "0"),
        ("limit job --rate 1/1m --cost 2", "2"),
    ] {
        host.exits(2, &format!("dslock {arguments}")).await.says(cause);
        assert_eq!(proxy.counts().requests(), 0, "{arguments}");
    }
}

/// Every command exits with `code` and mentions `text`, and none runs anything.
async fn all_fail(host: &Host, prefix: &str, code: i32, text: &str) {
    for process in COMMANDS.map(|command| host.start(&format!("{prefix} dslock {command} >&2"))) {
        process.exits(code).await.says(text);
    }
    assert!(!host.path("ran").exists());
}

async fn a_missing_project_names_the_remedy(target: Target) {
    all_fail(&Host::new(target).await, "DATASTORE_PROJECT_ID=", 78, "GOOGLE_CLOUD_PROJECT").await;
}

async fn an_emulator_in_native_mode_names_the_flag(target: Target) {
    let proxy = target.proxy();
    let refusal = json!({"error": {"status": "INVALID_ARGUMENT", "message": NATIVE_EMULATOR_MESSAGE}});
    proxy.set_rule(move |_| Action::Answer(400, refusal.to_string()));
    all_fail(&Host::new(target).await.through(&proxy), "", 78, "--database-mode=datastore-mode").await;
}

async fn an_unreachable_store_is_not_a_busy_lock(target: Target) {
    let proxy = target.proxy();
    proxy.cut();
    all_fail(&Host::new(target).await.through(&proxy), "", 69, &proxy.host()).await;
}

async fn a_refused_permission_has_its_own_code(target: Target) {
    let proxy = target.proxy();
    proxy.set_rule(|_| Action::error(403, "PERMISSION_DENIED"));
    all_fail(&Host::new(target).await.through(&proxy), "", 77, "roles/datastore.user").await;
}

async fn a_damaged_record_is_reported_and_left(target: Target) {
    let host = Host::new(target).await;
    host.ok("dslock acquire job").await;
    let mut record = host.target.read("locks", "job").await.unwrap();
    record["state"] = json!({"stringValue": "{"});
    host.target.overwrite("locks", "job", record.clone()).await;
    host.exits(78, "dslock run job -n -- true").await.says("cannot read");
    assert!(host.ok("dslock list").await.contains("unreadable"));
    assert_eq!(host.target.read("locks", "job").await.unwrap()["state"], record["state"]);
}

async fn a_database_in_native_mode_names_the_command_that_creates_another(target: Target) {
    let proxy = target.proxy();
    let message = "The Cloud Datastore API is not available for Firestore in Native mode database.";
    let refusal = json!({"error": {"status": "FAILED_PRECONDITION", "message": message}});
    proxy.set_rule(move |_| Action::Answer(400, refusal.to_string()));
    all_fail(&Host::new(target).await.through(&proxy), "", 78, "gcloud firestore databases create").await;
}

async fn a_waiter_outlasts_six_seconds_of_503(target: Target) {
    let proxy = target.proxy();
    let host = Host::new(target).await;
    let handle = host.ok("dslock acquire job").await;
    let standby = host.through(&proxy).start("dslock run job -w 10m -- echo ran");
    host.until_waiting("job", 1).await;
    let refusal = proxy.once(|_| true, Action::error(503, "UNAVAILABLE"));
    refusal.fired().await;
    let over = Instant::now() + Duration::from_secs(6);
    proxy.set_rule(
        move |_| if Instant::now() < over { Action::error(503, "UNAVAILABLE") } else { Action::Pass },
    );
    host.ok(&format!("dslock release job --handle {handle}")).await;
    assert_eq!(standby.exits(0).await.stdout, "ran\n");
}
