//! The same commands and signals under `flock` and under `dslock run`.

use nix::sys::signal::Signal::{SIGKILL, SIGTERM};

use crate::host::{Host, Process};
use crate::stopping::TOOL;
use crate::support::{Target, eventually};

on_one_emulator!(
    its_options_mean_the_same,
    a_stopped_job_keeps_the_lock_until_it_has_ended,
    background_processes_keep_the_lock,
    only_flocks_job_goes_on_after_kill,
);

const LOCKERS: [&str; 2] = ["flock", "dslock run"];

async fn is_held(host: &Host, locker: &str) -> bool {
    host.start(&format!("{locker} -n -E 9 job true")).finish().await.code == Some(9)
}

async fn start_tool(host: &Host, locker: &str, script: &str) -> Process {
    host.write("tool", TOOL);
    host.ok("rm -f log end").await;
    let job = host.start(&format!("exec {locker} job bash -c '{script}'"));
    host.lines("log", 1).await;
    job
}

async fn end_tool(host: &Host, locker: &str) {
    assert!(is_held(host, locker).await, "{locker}");
    host.write("end", "");
    eventually("the release", async || !is_held(host, locker).await).await;
}

async fn its_options_mean_the_same(target: Target) {
    let host = Host::new(target).await;
    for locker in LOCKERS {
        for (line, code, printed) in [
            ("@ job echo -n -w -- -c --help", 0, "-w -- -c --help"),
            ("@ job -c 'echo a | tr a b; exit 3'", 3, "b\n"),
            ("SHELL=echo @ job --command text", 0, "-c text\n"),
            ("@ -x job env -u DSLOCK_HELD @ --nonblock -E 9 job true", 9, ""),
            ("@ -s job env -u DSLOCK_HELD @ -x --timeout 0.2 -E 9 job true", 9, ""),
            ("@ -s -x job env -u DSLOCK_HELD @ -s -n -E 9 job true", 9, ""),
            ("@ -x -s job env -u DSLOCK_HELD @ -s -w 60 job echo in", 0, "in\n"),
        ] {
            // flock takes $SHELL for a path.
            let line = line.replace('@', locker).replace("=echo", "=/bin/echo");
            assert_eq!(host.exits(code, &line).await.stdout, printed, "{line}");
        }
    }
}

async fn a_stopped_job_keeps_the_lock_until_it_has_ended(target: Target) {
    let host = Host::new(target).await;
    for (locker, to_group, log) in [
        ("flock", true, "up\nTERM\n"),
        ("dslock run", true, "up\nTERM\n"),
        ("flock", false, "up\n"),
        ("dslock run", false, "up\nTERM\n"),
    ] {
        let job = start_tool(&host, locker, "sh tool log; echo next").await;
        (if to_group { Process::signal_group } else { Process::signal })(&job, SIGTERM);
        host.lines("log", log.lines().count()).await;
        end_tool(&host, locker).await;
        assert_eq!(job.finish().await.code, (locker != "flock").then_some(143));
        assert_eq!(host.read("log"), log, "{locker}");
    }
}

async fn background_processes_keep_the_lock(target: Target) {
    let host = Host::new(target).await;
    for locker in LOCKERS {
        let job = start_tool(&host, locker, "sh tool log & exit 3").await;
        end_tool(&host, locker).await;
        job.exits(3).await;
        start_tool(&host, locker, "setsid sh tool log & echo $! >pid").await.exits(0).await;
        assert_eq!(is_held(&host, locker).await, locker == "flock");
        host.ok(&format!(
            "touch end; {locker} job true; while grep -qs ') [^Z]' /proc/$(cat pid)/stat; do sleep 0.05; done"
        ))
        .await;
    }
}

/// The kernel's lock cannot expire under a job, and a lease can.
async fn only_flocks_job_goes_on_after_kill(target: Target) {
    let host = Host::new(target).await;
    let job = start_tool(&host, "flock", "sh tool log").await;
    job.signal(SIGKILL);
    job.finish().await;
    end_tool(&host, "flock").await;

    let job = start_tool(&host, "dslock run", "sh tool log").await;
    job.signal(SIGKILL);
    job.until_it_says("sent KILL").await;
    assert!(is_held(&host, "dslock run").await);
}
