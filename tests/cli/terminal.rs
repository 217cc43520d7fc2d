//! dslock under an interactive shell, on a pseudo-terminal.

use nix::sys::signal::Signal::SIGUSR1;
use nix::sys::signal::kill;

use crate::host::Host;
use crate::pty::{PROMPT, Terminal};
use crate::support::{Action, Signal, Target, on_emulators};

on_emulators!(
    a_command_reads_the_terminal_and_so_does_its_pipeline,
    ctrl_c_arrives_once,
    ctrl_c_ends_a_loop_in_a_script,
    ctrl_z_suspends_the_job_and_fg_resumes_it,
    a_command_that_ignores_ctrl_z_keeps_the_terminal,
    a_background_job_stops_for_input_until_fg,
    a_job_left_suspended_ends_with_its_lease,
    the_terminal_is_restored_after_a_command_is_killed,
    a_wait_shows_the_holder_escaped,
    gc_shows_its_progress,
);

const CTRL_C: &str = "\x03";
const CTRL_Z: &str = "\x1a";

async fn a_command_reads_the_terminal_and_so_does_its_pipeline(target: Target) {
    let host = Host::new(target).await;
    let mut terminal = Terminal::open(&host).await;
    terminal.press("dslock run job -- sh ask\n").expect("ready").await;
    terminal.press("one\n").expect("got:one").await;
    terminal.expect_status(0).await;

    let pager = "{ read -r first; sh ask </dev/tty; : >end; }";
    terminal.press(&format!("dslock run job -- sh -c 'echo; await end' | {pager}\n")).expect("ready").await;
    terminal.press("two\n").expect("got:two").await;
    terminal.expect_status(0).await;
}

async fn ctrl_c_arrives_once(target: Target) {
    let host = Host::new(target).await;
    // A shell that is about to block in `read` puts a trap off, so this one polls.
    let poll = "while [ -e await ] && [ ! -e end ]; do sleep 0.05; done";
    let traps = "trap 'n=$((n + 1)); echo int:$n.' INT; trap 'echo so far:$n.' USR1";
    host.write("count", &format!("{traps}; echo ready; {poll}; exit $n"));
    let mut terminal = Terminal::open(&host).await;
    terminal.press("sh -c 'echo $$ >pid; exec dslock run job -- sh count'\n").expect("ready").await;
    let dslock = host.pids("pid", 1).await[0];
    for count in 1..=5 {
        terminal.press(CTRL_C).expect(&format!("int:{count}.")).await;
        // dslock passes signals on in order, so a second copy of the INT would have come before this.
        kill(dslock, SIGUSR1).unwrap();
        terminal.expect(&format!("so far:{count}.")).await;
    }
    host.write("end", "");
    terminal.expect_status(5).await;
}

async fn ctrl_c_ends_a_loop_in_a_script(target: Target) {
    let host = Host::new(target).await;
    host.write("loop", "for _ in 1 2; do dslock run job -- sh ask; done");
    let mut terminal = Terminal::open(&host).await;
    terminal.press("bash loop\n").expect("ready").await;
    terminal.press(CTRL_C).expect_status(130).await;
    assert!(!host.is_held("job").await);
}

async fn ctrl_z_suspends_the_job_and_fg_resumes_it(target: Target) {
    let host = Host::new(target).await;
    host.write("script", "dslock run job --ttl 10m -- sh ask; exit $?");
    let mut terminal = Terminal::open(&host).await;
    for job in ["dslock run job --ttl 10m -- sh ask", "sh script", "dslock run outer --ttl 10m -- sh script"]
    {
        terminal.press(&format!("{job}\n")).expect("ready").await;
        terminal.press(CTRL_Z).expect("Stopped").await;
        terminal.expect(PROMPT).await;
        assert!(host.is_held("job").await);
        terminal.press("fg\n").expect(job).await;
        terminal.press("back\n").expect("got:back").await;
        terminal.expect_status(0).await;
    }
}

async fn a_command_that_ignores_ctrl_z_keeps_the_terminal(target: Target) {
    let host = Host::new(target).await;
    let mut terminal = Terminal::open(&host).await;
    terminal.press("dslock run job -- sh -c 'trap \"\" TSTP; . ./ask'\n").expect("ready").await;
    terminal.press(CTRL_Z).expect("^Z").await;
    terminal.press("still\n").expect("got:still").await;
    terminal.expect_status(0).await;
}

async fn a_background_job_stops_for_input_until_fg(target: Target) {
    let host = Host::new(target).await;
    let mut terminal = Terminal::open(&host).await;
    terminal.press("set -b; dslock run job --ttl 10m -- sh ask &\n").expect("Stopped").await;
    assert!(host.is_held("job").await);
    terminal.press("fg\n").expect("fg\r\ndslock run").await;
    terminal.press("now\n").expect("got:now").await;
    terminal.expect_status(0).await;
}

async fn a_job_left_suspended_ends_with_its_lease(target: Target) {
    let host = Host::new(target).await;
    let mut terminal = Terminal::open(&host).await;
    terminal.press("set -b; dslock run job --ttl 6 -- sh ask\n").expect("ready").await;
    terminal.press(CTRL_Z).expect("Stopped").await;
    terminal.expect("lost the lock").await;
    terminal.expect("Exit 74").await;
}

async fn the_terminal_is_restored_after_a_command_is_killed(target: Target) {
    let host = Host::new(target).await;
    let mut terminal = Terminal::open(&host).await;
    let job = "dslock run job -- sh -c 'stty raw -echo; kill -KILL $$'";
    terminal.press(&format!("stty -g >before; {job}; stty -g >after\n"));
    assert_eq!(host.lines("after", 1).await, host.lines("before", 1).await);
}

async fn a_wait_shows_the_holder_escaped(target: Target) {
    let host = Host::new(target).await;
    host.ok("dslock acquire job --owner \"$(printf 'web\\033]0;x')\"").await;
    let mut terminal = Terminal::open(&host).await;
    terminal.press("dslock run job -- true\n").expect(r#"held by "web\u{1b}]0;x""#).await;
    terminal.press(CTRL_Z).expect("Stopped").await;
    terminal.press("fg\n").expect("waiting").await;
    terminal.press(CTRL_C).expect_status(130).await;
}

async fn gc_shows_its_progress(target: Target) {
    let proxy = target.proxy();
    let host = Host::new(target).await.through(&proxy);
    let shown = Signal::new();
    proxy.once(|_| true, Action::HoldUntil(shown.clone()));
    let mut terminal = Terminal::open(&host).await;
    terminal.press("dslock gc\n").expect("==>").await;
    shown.send();
    terminal.expect("REMOVED").await;
}
