//! Processes on Linux, through /proc and `prctl`. Orphans are adopted by the nearest subreaper, so no
//! descendant can leave the tree.

use std::ffi::CStr;
use std::{fs, io};

use nix::sys::prctl;
use nix::unistd::Pid;

use crate::job::process::Process;

/// Makes this process the parent of any descendant whose own parent ends.
pub fn adopt_orphans() -> nix::Result<()> {
    prctl::set_child_subreaper(true)
}

/// Fails unless [`processes`] can work.
pub fn check_visible() -> io::Result<()> {
    if fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == &*Pid::this().to_string()) {
        return Ok(());
    }
    Err(io::Error::other("/proc does not show this process, so a command could not be stopped; mount it"))
}

/// Sets the name that `ps` shows and `killall` matches.
pub fn rename(name: &CStr) {
    let _ = prctl::set_name(name);
}

/// Something to lock that stands for the process `pid`: its folder in /proc, which leaves nothing behind.
pub fn open_lock_file(pid: Pid) -> io::Result<fs::File> {
    // Each mount of /proc has its own locks, so use that process's mount, unless it is another user's.
    fs::File::open(format!("/proc/{pid}/root/proc/{pid}")).or_else(|_| fs::File::open(format!("/proc/{pid}")))
}

pub fn remove_lock_file(_: Pid) {}

pub fn process(pid: Pid) -> Option<Process> {
    parse(pid, &String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/stat")).ok()?))
}

pub fn processes() -> Vec<Process> {
    let read = |entry: fs::DirEntry| process(Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(read).collect()
}

/// The format is in proc_pid_stat(5). The name may itself contain spaces and parentheses.
fn parse(pid: Pid, stat: &str) -> Option<Process> {
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
    let fields: Vec<_> = rest.split_whitespace().collect();
    let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
    Some(Process {
        pid,
        parent: Pid::from_raw(fields.get(1)?.parse().ok()?),
        group: Pid::from_raw(fields.get(2)?.parse().ok()?),
        name: name.to_owned(),
        started: number(19)?,
        ignored: number(30).unwrap_or(0),
        handled: number(29).unwrap_or(0) | number(31).unwrap_or(0),
        // A process whose first thread has exited looks like a zombie while the others run.
        is_zombie: fields[0] == "Z" && fields[17] == "1",
    })
}
