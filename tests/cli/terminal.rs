//! dslock under an interactive shell, on a pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::Child;
use std::sync::Arc;
use std::thread;

use nix::libc;
use nix::pty::{Winsize, openpty};
use parking_lot::Mutex;

use crate::host::Host;
use crate::support::{Target, eventually, on_emulators};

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
const PROMPT: &str = "prompt>";
/// Says that it is ready, and echoes one line.
const ASK: &str = "echo ready; read -r line; echo got:$line";

struct Terminal {
    keyboard: File,
    screen: Arc<Mutex<String>>,
    seen: usize,
    shell: Child,
}

impl Terminal {
    async fn open(host: &Host) -> Self {
        host.write("ask", ASK);
        let size = Winsize { ws_row: 24, ws_col: 200, ws_xpixel: 0, ws_ypixel: 0 };
        let pty = openpty(&size, None).unwrap();
        // Unlike the originals, clones are closed on exec.
        let (keyboard, line) = (File::from(pty.master.try_clone().unwrap()), pty.slave.try_clone().unwrap());
        drop(pty);
        let mut bash = host.command("bash");
        bash.args(["--norc", "--noediting", "-i"]).envs([
            ("PS1", PROMPT),
            ("TERM", "xterm"),
            ("HISTFILE", ""),
        ]);
        bash.env("LC_ALL", "C").env_remove("NO_COLOR");
        bash.stdin(line.try_clone().unwrap()).stdout(line.try_clone().unwrap()).stderr(line);
        // SAFETY: one system call, which makes stdin the controlling terminal.
        unsafe {
            bash.pre_exec(|| Ok(nix::Error::result(libc::ioctl(0, libc::TIOCSCTTY as _, 0)).map(drop)?))
        };
        let shell = bash.spawn().unwrap();

        let screen = Arc::new(Mutex::new(String::new()));
        let (mut output, shown) = (keyboard.try_clone().unwrap(), screen.clone());
        thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(count @ 1..) = output.read(&mut bytes) {
                shown.lock().push_str(&String::from_utf8_lossy(&bytes[..count]));
            }
        });
        let mut terminal = Self { keyboard, screen, seen: 0, shell };
        terminal.expect(PROMPT).await;
        terminal
    }

    fn press(&mut self, keys: &str) -> &mut Self {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        self
    }

    /// Waits for `text` to appear after whatever was expected last.
    async fn expect(&mut self, text: &str) {
        let find = || self.screen.lock()[self.seen..].find(text);
        eventually(text, async || find().is_some()).await;
        self.seen += find().unwrap() + text.len();
    }

    async fn expect_status(&mut self, code: u8) {
        self.expect(PROMPT).await;
        self.press("echo status:$?.\n").expect(&format!("status:{code}.")).await;
        self.expect(PROMPT).await;
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("the screen: {:?}", self.screen.lock());
        }
        let _ = self.shell.kill();
        let _ = self.shell.wait();
    }
}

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
    host.write(
        "count",
        "trap 'n=$((n + 1)); echo int:$n.' INT; echo ready; until read -r _; do :; done; exit $n",
    );
    let mut terminal = Terminal::open(&host).await;
    terminal.press("dslock run job -- sh count\n").expect("ready").await;
    for count in 1..=5 {
        // The shell runs a trap at once only while it is reading.
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        terminal.press(CTRL_C).expect(&format!("int:{count}.")).await;
    }
    terminal.press("\n").expect_status(5).await;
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
    let host = Host::new(target).await;
    let mut terminal = Terminal::open(&host).await;
    terminal.press("dslock gc\n").expect("==>").await;
    terminal.expect("REMOVED").await;
}
