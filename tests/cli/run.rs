//! `run` while all goes well, and its signals.

use nix::sys::signal::Signal;

use crate::host::Host;
use crate::support::{Action, Request, Target, on_emulators};

on_emulators!(
    a_run_takes_two_requests_and_adds_no_output,
    the_exit_status_is_the_commands,
    arguments_and_descriptors_reach_the_command_unchanged,
    twenty_four_processes_updating_one_file_lose_nothing,
    a_busy_lock_does_not_run_the_command,
    renewal_carries_a_command_past_its_lease,
    readers_share_and_keep_a_writer_out,
    a_semaphore_admits_as_many_as_it_has_permits,
    a_late_host_does_not_repeat_a_short_job,
    a_signal_is_passed_on_and_the_lock_outlasts_the_clean_up,
    a_signal_to_the_whole_group_arrives_once,
    ignored_signals_stay_ignored,
    a_failed_release_keeps_the_commands_status,
    a_revocation_that_shows_only_at_the_release_is_reported,
);

async fn a_run_takes_two_requests_and_adds_no_output(target: Target) {
    let proxy = target.proxy();
    let host = Host::new(target).await.through(&proxy);
    let ran = host.exits(0, "echo in | dslock run job --ttl 10m -- sh -c 'cat; echo $DSLOCK_NAME >&2'").await;
    assert_eq!((&*ran.stdout, &*ran.stderr), ("in\n", "job\n"));
    assert_eq!(proxy.counts().requests(), 2);
}

async fn the_exit_status_is_the_commands(target: Target) {
    let host = Host::new(target).await;
    for code in [0, 1, 2, 75, 255] {
        assert_eq!(host.exits(code, &format!("dslock run job -n -- sh -c 'exit {code}'")).await.stderr, "");
    }
    for (signal, code) in [("KILL", 137), ("INT", 130), ("PIPE", 141)] {
        host.exits(code, &format!("exec dslock run job -n -- sh -c 'kill -{signal} $$'")).await;
    }
    host.exits(127, "dslock run job -n -- no-such-program").await.says("\"no-such-program\"");
    host.exits(126, "dslock run job -n -- ./await.txt").await.says("cannot run");
    assert!(!host.is_held("job").await);
}

async fn arguments_and_descriptors_reach_the_command_unchanged(target: Target) {
    let host = Host::new(target).await;
    let words = r#"printf '[%s]' '' 'a b' -- --json '$x' "$(printf '\377')" | od -c"#;
    assert_eq!(host.ok(&format!("dslock run job -- {words}")).await, host.ok(words).await);
    let open = "ls /dev/fd/ 7</dev/null";
    assert_eq!(host.ok(&format!("dslock run job -- {open}")).await, host.ok(open).await);
}

async fn twenty_four_processes_updating_one_file_lose_nothing(target: Target) {
    let host = Host::new(target).await;
    host.write("count", "0\n");
    host.write("add", "n=$(cat count); sleep 0.02; echo $((n + 1)) >count; echo $DSLOCK_FENCE >>fences");
    assert_eq!(host.race(24, "dslock run job -- sh add && dslock run job -- sh add").await, [0; 24]);
    assert_eq!(host.read("count"), "48\n");
    let fences: Vec<u64> = host.read("fences").lines().map(|line| line.parse().unwrap()).collect();
    assert!(fences.len() == 48 && fences.is_sorted_by(|a, b| a < b), "{fences:?}");
}

async fn a_busy_lock_does_not_run_the_command(target: Target) {
    let host = Host::new(target).await;
    host.ok("dslock acquire job --owner first").await;
    host.exits(75, "dslock run job -w 200ms -- touch ran").await.says("\"first\"");
    host.exits(0, "dslock run job -n -E 0 -- touch ran").await;
    assert!(!host.path("ran").exists());
}

async fn renewal_carries_a_command_past_its_lease(target: Target) {
    let host = Host::new(target).await;
    let job = host.start("dslock run job --ttl 6 -- sh -c 'echo >in; await end'");
    host.lines("in", 1).await;
    host.until_past_expiry("job").await;
    // The second time, the lease that has to be renewed is itself a renewal.
    host.until_past_expiry("job").await;
    host.exits(75, "dslock acquire job -n").await;
    host.write("end", "");
    job.exits(0).await;
}

async fn readers_share_and_keep_a_writer_out(target: Target) {
    let host = Host::new(target).await;
    let readers = [(); 3].map(|()| host.start("dslock run job --shared -- sh -c 'echo >>in; await end'"));
    host.lines("in", 3).await;
    host.exits(75, "dslock run job -n -- true").await;
    host.write("end", "");
    host.ok("dslock run job -- true").await;
    for reader in readers {
        reader.exits(0).await;
    }
}

async fn a_semaphore_admits_as_many_as_it_has_permits(target: Target) {
    let host = Host::new(target).await;
    let holders = [(); 2].map(|()| host.start("dslock run job --permits 2 -- sh -c 'echo >>in; await end'"));
    host.lines("in", 2).await;
    host.exits(75, "dslock run job --permits 2 -n -- true").await;
    host.exits(2, "dslock run job --permits 3 -n -- true").await;
    assert!(host.ok("dslock status job").await.starts_with("job: 2 of 2 permits held"));
    host.write("end", "");
    for holder in holders {
        holder.exits(0).await;
    }
}

async fn a_late_host_does_not_repeat_a_short_job(target: Target) {
    let host = Host::new(target).await;
    let cron = "dslock run job -n --hold-at-least 1h -- sh -c 'echo >>runs'";
    host.ok(cron).await;
    host.exits(75, cron).await;
    assert_eq!(host.read("runs"), "\n");
}

async fn a_signal_is_passed_on_and_the_lock_outlasts_the_clean_up(target: Target) {
    let host = Host::new(target).await;
    for (signal, name) in [
        (Signal::SIGTERM, "TERM"),
        (Signal::SIGINT, "INT"),
        (Signal::SIGHUP, "HUP"),
        (Signal::SIGUSR2, "USR2"),
    ] {
        let clean_up = format!("echo >>{name}; await {name}.end; exit 7");
        host.write("job", &format!("trap '{clean_up}' {name}; echo >{name}; while :; do sleep 0.05; done"));
        let job = host.start("exec dslock run job -- sh job");
        host.lines(name, 1).await;
        job.signal(signal);
        host.lines(name, 2).await;
        assert!(host.is_held("job").await);
        host.write(&format!("{name}.end"), "");
        job.exits(7).await;
        assert!(!host.is_held("job").await);
    }
}

async fn a_signal_to_the_whole_group_arrives_once(target: Target) {
    let host = Host::new(target).await;
    let traps = "trap 'echo INT >>got' INT; trap 'echo USR1 >>got' USR1; trap exit TERM";
    host.write("job", &format!("{traps}; echo up >got; while :; do sleep 0.05; done"));
    let job = host.start("exec dslock run job --ttl 10m -- sh job");
    host.lines("got", 1).await;
    // Held back like this, a second copy could not merge with the first.
    job.signal(Signal::SIGSTOP);
    job.signal_group(Signal::SIGINT);
    host.lines("got", 2).await;
    job.signal(Signal::SIGCONT);
    job.signal(Signal::SIGUSR1);
    assert_eq!(host.lines("got", 3).await, ["up", "INT", "USR1"]);
    job.signal(Signal::SIGINT);
    assert_eq!(host.lines("got", 4).await, ["up", "INT", "USR1", "INT"]);
}

async fn ignored_signals_stay_ignored(target: Target) {
    let host = Host::new(target).await;
    let handle = host.ok("dslock acquire job").await;
    let survivor = "sh -c 'kill -HUP $$; kill -PIPE $$; echo >in; await end'";
    let job = host.start(&format!("trap '' PIPE; exec nohup dslock run job -- {survivor}"));
    host.until_waiting("job", 1).await;
    job.signal_group(Signal::SIGHUP);
    host.ok(&format!("dslock release job --handle {handle}")).await;
    host.lines("in", 1).await;
    job.signal_group(Signal::SIGHUP);
    host.write("end", "");
    job.exits(0).await;
    host.exits(3, "exec bash -c \"trap '' CHLD; exec dslock run job -- sh -c 'exit 3'\"").await;
}

async fn a_failed_release_keeps_the_commands_status(target: Target) {
    let proxy = target.proxy();
    let host = Host::new(target).await.through(&proxy);
    proxy.set_rule(
        |request: &Request| if request.commits("delete") { Action::DropRequest } else { Action::Pass },
    );
    host.exits(4, "dslock run job --ttl 10m -- sh -c 'exit 4'").await.says("may stay taken");
}

async fn a_revocation_that_shows_only_at_the_release_is_reported(target: Target) {
    let host = Host::new(target).await;
    host.exits(74, "dslock run job --ttl 10m -- dslock release job --force").await.says("exited with 0");
}
