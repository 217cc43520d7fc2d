//! `once`, `interrupted` and `resolve`.

use datastore_lock::idempotency::IfInterrupted;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::host::{Host, Process};
use crate::support::{Target, eventually, on_emulators};

on_emulators!(
    a_fleet_runs_a_migration_once_and_all_wait_for_it,
    a_caller_that_will_not_wait_is_told_who_runs_it,
    a_waiter_outlasts_an_outage_unless_its_time_is_up,
    a_failure_can_be_retried,
    a_command_that_timeout_stopped_is_an_interruption,
    a_dead_host_leaves_an_interruption_that_can_be_retried,
    an_interruption_is_listed_and_resolved,
    a_failure_after_a_signal_is_an_interruption,
    a_success_after_a_signal_is_an_interruption,
    a_shell_that_reports_a_killed_child_is_an_interruption,
    an_interrupted_slot_is_resolved_as_its_message_says,
    a_cut_off_command_is_dead_before_the_retry,
    every_runs_once_in_each_slot,
    a_services_interruption_is_listed_and_resolved,
    a_nested_once_of_the_same_key_is_an_error,
);

const COUNT: &str = "dslock once key -- sh -c 'echo $DSLOCK_ATTEMPT >>runs'";

async fn start_endless(host: &Host, options: &str) -> Process {
    host.write("pid", "");
    let job =
        host.start(&format!("exec dslock once key {options} -- sh -c 'echo $$ >pid; exec await never'"));
    host.lines("pid", 1).await;
    job
}

async fn a_fleet_runs_a_migration_once_and_all_wait_for_it(target: Target) {
    let host = Host::new(target).await;
    let migrate = "dslock once key -- sh -c 'await end; echo >>runs' && test -s runs";
    let fleet = [(); 10].map(|()| host.start(migrate));
    let waiting = || fleet.iter().filter(|it| it.stderr().contains("waiting")).count();
    eventually("all others to wait", async || waiting() == 9).await;
    host.write("end", "");
    for process in fleet {
        process.exits(0).await;
    }
    assert_eq!(host.exits(0, &migrate.replace("key", "key -q")).await.stderr, "");
    assert_eq!(host.read("runs"), "\n");
}

async fn a_caller_that_will_not_wait_is_told_who_runs_it(target: Target) {
    let host = Host::new(target).await;
    let job = start_endless(&host, "").await;
    host.exits(75, "dslock once key -n -- true").await.says(&format!(":{}", job.pid));
    host.exits(9, "dslock once key -w 0.2 -E 9 -- true").await;
}

async fn a_waiter_outlasts_an_outage_unless_its_time_is_up(target: Target) {
    let proxies = [target.proxy(), target.proxy()];
    let host = Host::new(target).await;
    let job = host.start("exec dslock once key -- sh -c 'echo >in; await done'");
    host.lines("in", 1).await;
    let patient = host.through(&proxies[0]).start("exec dslock once key -- touch ran");
    let hurried = host.through(&proxies[1]).start("exec dslock once key -w 15 -E 0 -- touch ran");
    for proxy in &proxies {
        eventually("a poll", async || proxy.counts().lookups > 2).await;
        proxy.cut();
    }
    hurried.exits(69).await.says("cannot tell whether");
    host.write("done", "");
    job.exits(0).await;
    proxies[0].heal();
    patient.exits(0).await;
    assert!(!host.path("ran").exists());
}

async fn a_failure_can_be_retried(target: Target) {
    let host = Host::new(target).await;
    host.exits(3, "dslock once key -- sh -c 'exit 3'").await;
    host.exits(127, "dslock once key -- no-such-program").await;
    host.ok(&format!("{COUNT} && {COUNT}")).await;
    assert_eq!(host.read("runs"), "1\n");
}

async fn a_command_that_timeout_stopped_is_an_interruption(target: Target) {
    let host = Host::new(target).await;
    host.exits(124, "dslock once key -- timeout 0.1 sleep 60").await;
    host.exits(70, COUNT).await.says("--retry-interrupted");
}

async fn a_dead_host_leaves_an_interruption_that_can_be_retried(target: Target) {
    let host = Host::new(target).await;
    start_endless(&host, "--ttl 5").await.signal(Signal::SIGKILL);
    host.exits(70, COUNT).await.says("--retry-interrupted");
    host.ok(&COUNT.replace("key", "key --retry-interrupted")).await;
    host.ok(COUNT).await;
    assert_eq!(host.read("runs"), "2\n");
}

async fn an_interruption_is_listed_and_resolved(target: Target) {
    let host = Host::new(target).await;
    let die = "dslock once key -- sh -c 'kill -KILL $$'";
    host.exits(137, die).await;
    let listed = host.json("dslock interrupted --json").await;
    assert_eq!(json!([listed[0]["scope"], listed[0]["key"], listed[1]]), json!(["once", "key", null]));
    host.ok("dslock resolve key --not-done").await;
    host.exits(137, die).await;
    assert!(host.ok("dslock interrupted --scope once").await.contains("key"));
    assert_eq!(host.json("dslock resolve key --done --json").await["done"], true);
    host.ok(die).await;
    assert_eq!(host.ok("dslock interrupted --json").await, "[]");
    host.exits(2, "dslock resolve key --not-done").await.says("it has completed");
}

async fn a_failure_after_a_signal_is_an_interruption(target: Target) {
    let host = Host::new(target).await;
    let job = host
        .start("exec dslock once key -- sh -c 'trap \"exit 1\" TERM; (echo >in; exec await never) & wait'");
    host.lines("in", 1).await;
    job.signal_group(Signal::SIGTERM);
    job.exits(1).await;
    host.exits(70, COUNT).await;
}

async fn a_success_after_a_signal_is_an_interruption(target: Target) {
    let host = Host::new(target).await;
    let job = host
        .start("exec dslock once key -- sh -c 'trap \"exit 0\" TERM; (echo >in; exec await never) & wait'");
    host.lines("in", 1).await;
    job.signal(Signal::SIGTERM);
    job.exits(70).await.says("exited 0 after being told to end").says("dslock resolve");
    host.exits(70, COUNT).await;
}

async fn a_shell_that_reports_a_killed_child_is_an_interruption(target: Target) {
    let host = Host::new(target).await;
    host.exits(137, r#"dslock once key -- sh -c 'sh -c "kill -KILL \$\$"; exit $?'"#).await;
    host.exits(70, COUNT).await;
    for (code, next) in [(128, 0), (129, 70), (192, 70), (193, 0)] {
        host.exits(code, &format!("dslock once key-{code} -- sh -c 'exit {code}'")).await;
        host.exits(next, &format!("dslock once key-{code} -- true")).await;
    }
}

async fn an_interrupted_slot_is_resolved_as_its_message_says(target: Target) {
    let host = Host::new(target).await;
    // The slot is so long that the test cannot cross into the next.
    let once = "dslock once key --every 36500d --";
    host.exits(137, &format!("{once} sh -c 'kill -KILL $$'")).await;
    let refused = host.exits(70, &format!("{once} true")).await;
    let slot = refused.says("`dslock resolve --scope once-every`").stderr.split('"').nth(1).unwrap();
    host.ok(&format!("dslock resolve --scope once-every {slot} --not-done")).await;
    assert_eq!(host.ok(&format!("{once} printenv DSLOCK_KEY")).await, slot);
}

async fn a_cut_off_command_is_dead_before_the_retry(target: Target) {
    let proxy = target.proxy();
    let host = Host::new(target).await;
    let job = start_endless(&host.through(&proxy), "--ttl 6").await;
    proxy.cut();
    host.ok("dslock once key --retry-interrupted -- sh -c '! kill -0 $(cat pid)'").await;
    job.exits(74).await.says("lost the claim");
}

async fn every_runs_once_in_each_slot(target: Target) {
    let host = Host::new(target).await;
    let tick = "dslock once key --every 2s -- sh -c 'echo $DSLOCK_KEY >>slots'";
    let fleet = format!("until [ $(cat slots | wc -l) -ge 3 ]; do {tick} || exit; sleep 0.2; done");
    assert_eq!(host.race(3, &fleet).await, [0; 3]);
    let mut slots = host.lines("slots", 3).await;
    slots.sort();
    assert!(slots.is_sorted_by(|a, b| a < b), "{slots:?}");
}

async fn a_services_interruption_is_listed_and_resolved(target: Target) {
    let host = Host::new(target).await;
    let client = host.target.client().await;
    let charge = || client.idempotency("payments").key::<u32>("order-7").begin(IfInterrupted::Refuse);
    drop(charge().await.unwrap());
    client.shutdown().await;
    assert_eq!(host.json("dslock interrupted --json").await[0]["scope"], "payments");
    host.ok("dslock resolve order-7 --scope payments --not-done").await;
    assert!(charge().await.is_ok());
}

async fn a_nested_once_of_the_same_key_is_an_error(target: Target) {
    let host = Host::new(target).await;
    host.exits(2, "dslock once key -- dslock once key -- true").await.says("would never end");
    host.ok("dslock once key -- dslock once other -- dslock run key -- true").await;
}
