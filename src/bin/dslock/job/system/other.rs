//! Processes on other Unix systems, through `ps`. Nothing adopts orphans there, so a descendant is found
//! only as long as its parents live.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io;
use std::process::{Command, Stdio};

use jiff::Timestamp;
use nix::unistd::Pid;

use crate::job::process::Process;

const PS: &str = "/bin/ps";

pub fn adopt_orphans() -> nix::Result<()> {
    Ok(())
}

pub fn check_visible() -> io::Result<()> {
    fs::metadata(PS).map(drop)
}

pub fn rename(_: &CStr) {}

/// Not under `TMPDIR`, on which the processes of a job need not agree.
fn lock_file(pid: Pid) -> String {
    format!("/tmp/dslock-{pid}.lock")
}

/// Something to lock that stands for the process `pid`.
pub fn open_lock_file(pid: Pid) -> io::Result<File> {
    File::create_new(lock_file(pid)).or_else(|_| File::open(lock_file(pid)))
}

pub fn remove_lock_file(pid: Pid) {
    let _ = fs::remove_file(lock_file(pid));
}

pub fn process(pid: Pid) -> Option<Process> {
    processes().into_iter().find(|it| it.pid == pid)
}

pub fn processes() -> Vec<Process> {
    let columns = ["-opid=", "-oppid=", "-opgid=", "-ostat=", "-olstart=", "-ocomm="];
    let mut ps = Command::new(PS);
    // The form of a start time depends on both variables.
    ps.arg("-A").args(columns).env("LC_ALL", "C").env("TZ", "UTC0");
    let Ok(ps) = ps.stdin(Stdio::null()).stdout(Stdio::piped()).spawn() else { return Vec::new() };
    // It lists itself, as a child of ours.
    let itself = Pid::from_raw(ps.id().cast_signed());
    let listing = ps.wait_with_output().map(|it| it.stdout).unwrap_or_default();
    String::from_utf8_lossy(&listing).lines().filter_map(parse).filter(|it| it.pid != itself).collect()
}

fn parse(line: &str) -> Option<Process> {
    let fields: Vec<_> = line.split_whitespace().collect();
    let [pid, parent, group, state, rest @ ..] = &fields[..] else { return None };
    // A zombie may have no start time.
    let (start, name) = rest.split_at_checked(5).unwrap_or((&[], rest));
    let start = Timestamp::strptime("%a %b %d %T %Y %z", format!("{} +0000", start.join(" ")));
    Some(Process {
        pid: Pid::from_raw(pid.parse().ok()?),
        parent: Pid::from_raw(parent.parse().ok()?),
        group: Pid::from_raw(group.parse().ok()?),
        is_zombie: state.starts_with('Z'),
        name: name.join(" "),
        started: start.map_or(0, |it| it.as_second().cast_unsigned()),
        ignored: 0,
        handled: 0,
    })
}
