//! Stopping a job under a healthy lease: each process is asked once, and given its time.

use nix::sys::signal::Signal::*;
use nix::sys::signal::kill;

use crate::host::{Host, Process};
use crate::support::{Action, Request, Signal, Target};

on_one_emulator!(
    each_process_gets_one_signal_wherever_it_was_sent,
    a_clean_up_may_take_longer_than_the_lease,
    kill_after_kills_and_says_so,
    max_time_sends_term_and_exits_124,
    a_thread_dump_spares_subprocesses_and_the_later_success,
    a_command_that_quits_at_once_is_interrupted_and_takes_the_rest_along,
    what_a_crashed_command_leaves_is_waited_for,
    a_job_that_never_started_leaves_nothing_behind,
);

/// `sh tool NAME` logs each signal in the file NAME, and works until the file `end` exists.
pub const TOOL: &str = r#"
    for signal in HUP INT QUIT TERM; do trap "echo $signal >>$1" $signal; done
    echo up >>$1
    while [ -e await ] && [ ! -e end ]; do sleep 0.05; done"#;

async fn host_with_tool(target: Target) -> Host {
    let host = Host::new(target).await;
    host.write("tool", TOOL);
    host
}

async fn each_process_gets_one_signal_wherever_it_was_sent(target: Target) {
    let host = host_with_tool(target).await;
    let tools = ["plain", "daemon", "nested"];
    let script = "sh tool plain | setsid sh tool daemon | dslock run inner sh tool nested; echo next";
    for (round, to_group) in [false, true].into_iter().enumerate() {
        let job = host.start(&format!("exec dslock run job bash -c '{script}'"));
        let all_have = async |count: usize| {
            for tool in tools {
                host.lines(tool, 2 * round + count).await;
            }
        };
        all_have(1).await;
        if to_group {
            // Held back like this, a second copy could not merge with the first.
            job.signal(SIGSTOP);
            job.signal_group(SIGTERM);
            host.lines("plain", 2 * round + 2).await;
            job.signal(SIGCONT);
        } else {
            job.signal(SIGTERM);
        }
        all_have(2).await;
        job.until_it_says("to stop").await;
        assert!(host.is_held("job").await);
        host.write("end", "");
        assert_eq!(job.exits(143).await.stdout, "");
        for tool in tools {
            assert_eq!(host.read(tool), "up\nTERM\n".repeat(round + 1), "{tool}");
        }
        host.ok("rm end; dslock status job --check").await;
    }
}

async fn a_clean_up_may_take_longer_than_the_lease(target: Target) {
    let host = Host::new(target).await;
    host.write("slow", "trap 'echo >>log; await end; echo clean; exit' TERM; (echo >log; exec await never)");
    let job = host.start("exec dslock run job --ttl 6 -- bash -c 'sh slow; echo next'");
    host.lines("log", 1).await;
    job.signal(SIGTERM);
    host.lines("log", 2).await;
    // Twice, since the first lease began before the clean-up did.
    host.until_past_expiry("job").await;
    host.until_past_expiry("job").await;
    assert!(host.is_held("job").await);
    host.write("end", "");
    assert_eq!(job.exits(143).await.stdout, "clean\n");
    assert!(!host.is_held("job").await);
}

async fn kill_after_kills_and_says_so(target: Target) {
    let host = host_with_tool(target).await;
    let job = host.start("exec dslock run job -q --kill-after 0.2 sh tool log");
    host.lines("log", 1).await;
    job.signal(SIGINT);
    job.exits(137).await.says("--kill-after 200ms; sent KILL");
    assert!(!host.is_held("job").await);
}

async fn max_time_sends_term_and_exits_124(target: Target) {
    let host = host_with_tool(target).await;
    let bounded = "dslock run job -q --max-time 0.2 -c 'await never; echo next'";
    assert_eq!(host.exits(124, bounded).await.says("--max-time 200ms; sent TERM").stdout, "");
    host.exits(124, "trap '' TERM; dslock once job --max-time 0.2 --kill-after 0.2 await never")
        .await
        .says("sent KILL");
    host.exits(70, "dslock once job true").await;
    host.exits(3, "dslock run job -n --max-time 1h -c 'exit 3'").await;
}

async fn a_thread_dump_spares_subprocesses_and_the_later_success(target: Target) {
    let host = Host::new(target).await;
    // It outlives the signal by more than the second within which an exit counts as a stop.
    let java = r#"
        $child = fork or do { sleep 60; exit };
        $SIG{QUIT} = sub { $dumped = 1 };
        open LOG, ">log"; print LOG "up\n"; close LOG;
        select undef, undef, undef, 0.05 while -e "await" && !$dumped;
        select undef, undef, undef, 1.5;
        kill KILL, $child; wait; exit($? != 9)"#;
    host.write("java", java);
    let job = host.start("exec dslock once key --kill-after 0 bash -c 'perl java && echo next'");
    host.lines("log", 1).await;
    job.signal(SIGQUIT);
    assert_eq!(job.exits(0).await.says("counts as done").stdout, "next\n");
    host.exits(0, "dslock once key false").await;
}

async fn a_command_that_quits_at_once_is_interrupted_and_takes_the_rest_along(target: Target) {
    let host = Host::new(target).await;
    for (signal, send) in [(SIGQUIT, Process::signal as fn(&Process, _)), (SIGHUP, Process::signal_group)] {
        let script = format!("trap 'exit 0' HUP QUIT; (echo >{signal}; exec await never) & wait");
        let job = host.start(&format!("exec dslock once {signal} -c \"{script}\""));
        host.lines(signal.as_str(), 1).await;
        send(&job, signal);
        job.exits(70).await.says("counts as interrupted");
    }
}

async fn what_a_crashed_command_leaves_is_waited_for(target: Target) {
    let host = host_with_tool(target).await;
    let job = host.start("dslock run job -c 'sh tool log & kill -KILL $$'");
    job.until_it_says("left in the background").await;
    host.write("end", "");
    job.exits(137).await;
    assert_eq!(host.read("log"), "up\n");
}

async fn a_job_that_never_started_leaves_nothing_behind(target: Target) {
    let proxy = target.proxy();
    let host = Host::new(target).await;
    for command in ["once job", "run job --hold-at-least 1h"] {
        host.exits(127, &format!("dslock {command} no-such-program")).await;
        // The signal reaches dslock, or the process that is to become the command, while the grant is on its way.
        for (hits_dslock, is_slow) in [(true, true), (true, false), (false, false)] {
            let granted = Signal::new();
            let asked = proxy.once(Request::is_commit, Action::HoldUntil(granted.clone()));
            let job = host.through(&proxy).start(&format!("exec dslock {command} touch ran"));
            asked.fired().await;
            if !hits_dslock {
                let watchdog = format!("$(pgrep -P {} -x ds-watchdog)", job.pid);
                host.ok(&format!("until pgrep -P {watchdog} >launcher; do sleep 0.02; done")).await;
                kill(host.pids("launcher", 1).await[0], SIGTERM).unwrap();
            } else if is_slow {
                job.signal(SIGSTOP);
                granted.deliver().await;
                job.signal(SIGTERM);
                job.signal(SIGCONT);
            } else {
                job.signal_group(SIGTERM);
            }
            granted.send();
            job.exits(143).await;
            assert!(!host.path("ran").exists());
            assert_eq!(host.ok("dslock status job").await, "job: free", "{command} {hits_dslock} {is_slow}");
        }
    }
}
