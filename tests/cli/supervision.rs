//! Nothing that a command started outlives its lease, whatever happens to dslock.

use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpgid};

use crate::host::{Host, Process};
use crate::support::{Target, eventually, on_emulators};

on_emulators!(
    a_cut_off_command_is_dead_before_the_takeover,
    a_revoked_command_gets_term_and_then_kill,
    a_command_ends_in_time_while_dslock_is_stopped,
    a_stopped_job_cannot_be_resumed_after_its_lease,
    everything_dies_with_dslock_or_its_process_group,
    everything_dies_with_the_watchdog_and_the_lock_is_released,
    a_signal_that_kills_the_command_leaves_no_orphans,
    the_lock_is_held_until_background_processes_end,
    a_signal_ends_the_wait_for_background_processes,
    a_daemon_is_left_running,
    a_daemon_that_reentered_keeps_the_lock_held,
    a_daemon_that_outlives_a_nested_run_reenters_the_outer_one,
    a_killed_nested_run_keeps_its_turn_until_its_job_is_dead,
);

on_one_emulator!(
    the_commands_tree_is_dead_before_a_killed_watchdogs_lock_passes_on,
    a_command_whose_watchdog_dies_during_the_wait_is_not_started,
);

/// Notes TERM and carries on.
const STUBBORN: &str = "trap 'echo >>termed' TERM; echo $$ >>pids; while [ -e await ]; do sleep 0.1; done";
/// A child, a double fork, a new session, and the command itself.
const FAMILY: &str =
    "echo $PPID >watchdog; sh stubborn & (sh stubborn &); (setsid sh stubborn &); . ./stubborn";
/// Fails if any of them still exists.
const SUCCESSOR: &str =
    "dslock run job -- sh -c 'for pid in $(cat pids); do [ ! -e /proc/$pid ] || exit 1; done'";

/// As [`SUCCESSOR`], where the dead may not have been reaped yet.
fn successor_of_zombies() -> String {
    SUCCESSOR.replace("[ ! -e /proc/$pid ]", r#"! grep -qs ") [^Z]" /proc/$pid/stat"#)
}

async fn start_family(host: &Host, ttl: &str) -> (Process, Vec<Pid>) {
    host.write("stubborn", STUBBORN);
    host.write("family", FAMILY);
    host.write("pids", "");
    let job = host.start(&format!("exec dslock run job --ttl {ttl} -- sh family"));
    (job, host.pids("pids", 4).await)
}

fn is_alive(pid: Pid) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

fn all_dead(pids: &[Pid]) -> bool {
    !pids.iter().copied().any(is_alive)
}

async fn a_cut_off_command_is_dead_before_the_takeover(target: Target) {
    let proxy = target.proxy();
    let host = Host::new(target).await;
    let (job, _) = start_family(&host.through(&proxy), "9").await;
    proxy.cut();
    host.ok(SUCCESSOR).await;
    job.exits(74).await.says("lost the lock \"job\"");
    assert_eq!(host.read("termed").len(), 4);
}

async fn a_revoked_command_gets_term_and_then_kill(target: Target) {
    let host = Host::new(target).await;
    let (job, pids) = start_family(&host, "9").await;
    host.ok("dslock release job --force").await;
    job.exits(74).await.says("released or taken over").says("sent TERM").says("sent KILL");
    assert!(all_dead(&pids));
    assert_eq!(host.read("termed").len(), 4);
}

async fn a_command_ends_in_time_while_dslock_is_stopped(target: Target) {
    let host = Host::new(target).await;
    let (job, _) = start_family(&host, "9").await;
    job.signal(Signal::SIGSTOP);
    host.ok(SUCCESSOR).await;
    job.signal(Signal::SIGCONT);
    job.exits(74).await;
}

async fn a_stopped_job_cannot_be_resumed_after_its_lease(target: Target) {
    let host = Host::new(target).await;
    let (job, _) = start_family(&host, "9").await;
    job.signal_group(Signal::SIGSTOP);
    host.ok(SUCCESSOR).await;
    job.signal_group(Signal::SIGCONT);
    job.exits(74).await;
}

async fn everything_dies_with_dslock_or_its_process_group(target: Target) {
    let host = Host::new(target).await;
    for send in [Process::signal, Process::signal_group] {
        let (job, mut pids) = start_family(&host, "1h").await;
        pids.extend(host.pids("watchdog", 1).await);
        send(&job, Signal::SIGKILL);
        eventually("all to die", async || all_dead(&pids)).await;
        job.until_it_says("dslock has died").await;
        host.ok("dslock release job --force").await;
    }
}

async fn everything_dies_with_the_watchdog_and_the_lock_is_released(target: Target) {
    let host = Host::new(target).await;
    let (job, pids) = start_family(&host, "1h").await;
    kill(host.pids("watchdog", 1).await[0], Signal::SIGKILL).unwrap();
    job.exits(137).await.says("watchdog");
    assert!(all_dead(&pids));
    assert!(!host.is_held("job").await);
}

/// Every parent lives, so this needs no system that adopts orphans.
async fn the_commands_tree_is_dead_before_a_killed_watchdogs_lock_passes_on(target: Target) {
    let host = Host::new(target).await;
    host.write("stubborn", STUBBORN);
    host.write("tree", "echo $PPID >watchdog; setsid sh -c 'sh stubborn & . ./stubborn' & . ./stubborn");
    let job = host.start("exec dslock run job --ttl 1h sh tree");
    host.pids("pids", 3).await;
    let successor = host.start(&successor_of_zombies());
    host.until_waiting("job", 1).await;
    kill(host.pids("watchdog", 1).await[0], Signal::SIGKILL).unwrap();
    job.exits(137).await.says("the command was killed");
    successor.exits(0).await;
}

async fn a_command_whose_watchdog_dies_during_the_wait_is_not_started(target: Target) {
    let host = Host::new(target).await;
    host.ok("dslock acquire job").await;
    let job = host.start("exec dslock run job --hold-at-least 1h touch ran");
    host.until_waiting("job", 1).await;
    // The witness is the other child, and stays in dslock's process group.
    let children = host.ok(&format!("pgrep -P {}", job.pid)).await;
    let mut children = children.lines().map(|pid| Pid::from_raw(pid.parse().unwrap()));
    let watchdog = children.find(|&pid| getpgid(Some(pid)) == Ok(pid)).unwrap();
    kill(watchdog, Signal::SIGKILL).unwrap();
    eventually("the watchdog to die", async || {
        fs::read_dir(format!("/proc/{watchdog}/task")).unwrap().count() == 1 && !is_alive(watchdog)
    })
    .await;
    host.ok("dslock release job --force").await;
    job.exits(137).await.says("the command was not started");
    assert!(!host.path("ran").exists());
    host.ok("dslock run job -n true").await;
}

async fn a_signal_that_kills_the_command_leaves_no_orphans(target: Target) {
    let host = Host::new(target).await;
    let job = host.start("exec dslock run job -- sh -c 'await never & echo $! >pids; wait'");
    let pids = host.pids("pids", 1).await;
    job.signal(Signal::SIGTERM);
    job.exits(143).await;
    assert!(all_dead(&pids));
    assert!(!host.is_held("job").await);
}

async fn the_lock_is_held_until_background_processes_end(target: Target) {
    let host = Host::new(target).await;
    let job = host.start("dslock run job -- sh -c '(await end; echo finished) & exit 3'");
    job.until_it_says("left in the background").await;
    assert!(host.is_held("job").await);
    host.write("end", "");
    assert_eq!(job.exits(3).await.stdout, "finished\n");
}

async fn a_signal_ends_the_wait_for_background_processes(target: Target) {
    let host = Host::new(target).await;
    let job = host.start("exec dslock run job -- sh -c 'await never & echo $! >pids'");
    job.until_it_says("left in the background").await;
    job.signal(Signal::SIGINT);
    job.exits(130).await;
    assert!(all_dead(&host.pids("pids", 1).await));
}

async fn a_daemon_is_left_running(target: Target) {
    let host = Host::new(target).await;
    host.ok("dslock run job -- sh -c 'setsid await never & echo $! >pids'").await;
    assert!(is_alive(host.pids("pids", 1).await[0]));
    assert!(!host.is_held("job").await);
}

async fn a_daemon_that_reentered_keeps_the_lock_held(target: Target) {
    let host = Host::new(target).await;
    host.write("job", "setsid dslock run job -n -- sh -c ': >in; await end' & await in");
    let job = host.start("dslock run job -- sh job");
    job.until_it_says("left in the background").await;
    assert!(host.is_held("job").await);
    host.write("end", "");
    job.exits(0).await;
}

async fn a_daemon_that_outlives_a_nested_run_reenters_the_outer_one(target: Target) {
    let host = Host::new(target).await;
    host.write("daemon", ": >up; await go; dslock run job -n true; echo $? >code");
    host.write("job", "dslock run job sh -c 'setsid sh daemon & await up'; : >go; await code");
    host.ok("dslock run job sh job").await;
    assert_eq!(host.lines("code", 1).await, ["0"]);
}

async fn a_killed_nested_run_keeps_its_turn_until_its_job_is_dead(target: Target) {
    let host = Host::new(target).await;
    host.write("stubborn", STUBBORN);
    host.write("family", FAMILY);
    let successor = successor_of_zombies();
    let script = format!(
        "dslock run job sh family & echo $! >nested; await killed
        dslock run job -n true; echo $? >code; {successor}"
    );
    host.write("job", &script);
    for (victim, survivor) in [("nested", "watchdog"), ("watchdog", "nested")] {
        host.ok("rm -f pids nested watchdog killed code").await;
        let job = host.start("exec dslock run job sh job");
        host.pids("pids", 4).await;
        let (victim, survivor) = (host.pids(victim, 1).await[0], host.pids(survivor, 1).await[0]);
        // The survivor is held back from ending the job.
        kill(survivor, Signal::SIGSTOP).unwrap();
        kill(victim, Signal::SIGKILL).unwrap();
        eventually("the victim to die", async || !is_alive(victim)).await;
        host.write("killed", "");
        let code = host.lines("code", 1).await;
        kill(survivor, Signal::SIGCONT).unwrap();
        assert_eq!(code, ["75"]);
        job.exits(0).await;
    }
}
