//! Finding everything that a command started.
//!
//! On Linux, orphans are adopted by the nearest subreaper, so no descendant can leave the tree.
//! Elsewhere a process is found only as long as its parents live.

use std::collections::HashMap;
use std::ffi::CStr;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

pub const PLAIN_NAME: &CStr = c"dslock";
pub const WATCHDOG_NAME: &CStr = c"ds-watchdog";
pub const WITNESS_NAME: &CStr = c"ds-witness";
/// The name of a dslock that relies on an outer one's lock. The outer one waits for it.
pub const NESTED_NAME: &CStr = c"dslock-nested";

#[derive(Clone, Debug)]
pub struct Process {
    pub pid: Pid,
    pub parent: Pid,
    pub group: Pid,
    pub name: String,
    /// In the system's own unit, and zero where it is not known.
    pub started: u64,
    pub is_zombie: bool,
    /// The signals that it ignores, with signal 1 as the lowest bit. Zero where that is not known.
    pub ignored: u64,
    /// Likewise, those that it catches or waits for.
    pub handled: u64,
}

impl Process {
    pub fn ignores(&self, signal: Signal) -> bool {
        self.ignored & bit(signal) != 0
    }

    pub fn handles(&self, signal: Signal) -> bool {
        self.handled & bit(signal) != 0
    }

    pub fn is_named(&self, name: &CStr) -> bool {
        self.name.as_bytes() == name.to_bytes()
    }

    /// A process id alone can be reused.
    pub fn is(&self, other: &Self) -> bool {
        (self.pid, self.started) == (other.pid, other.started)
    }
}

pub fn bit(signal: Signal) -> u64 {
    1 << (signal as i32 - 1)
}

/// The descendants of this process, parents first.
pub fn descendants() -> Vec<Process> {
    descendants_among(system::all())
}

/// As [`descendants`], without a nested dslock's helpers and job, to which it passes signals itself.
pub fn own_descendants() -> Vec<Process> {
    let mut all = system::all();
    all.retain(|it| !it.is_named(WATCHDOG_NAME) && !it.is_named(WITNESS_NAME));
    descendants_among(all)
}

/// As [`descendants`], without those older than `child`, which this process had before its `exec`.
pub fn descendants_since(child: Pid) -> Vec<Process> {
    let mut all = system::all();
    let since = all.iter().find(|it| it.pid == child).map(|it| (it.started, it.pid));
    all.retain(|it| Some((it.started, it.pid)) >= since);
    descendants_among(all)
}

fn descendants_among(all: Vec<Process>) -> Vec<Process> {
    let mut children = HashMap::<_, Vec<_>>::new();
    for process in all {
        children.entry(process.parent).or_default().push(process);
    }
    let mut found = children.remove(&Pid::this()).unwrap_or_default();
    let mut visited = 0;
    while let Some(pid) = found.get(visited).map(|it| it.pid) {
        found.extend(children.remove(&pid).unwrap_or_default());
        visited += 1;
    }
    found
}

pub fn is_ancestor(pid: Pid) -> bool {
    let parents: HashMap<_, _> = system::all().iter().map(|it| (it.pid, it.parent)).collect();
    std::iter::successors(Some(Pid::parent()), |it| parents.get(it).copied())
        .take(parents.len())
        .any(|it| it == pid)
}

/// A process that has just gone, or that belongs to another user, is passed over.
pub fn signal_all(processes: &[Process], signal: Signal) {
    for process in processes {
        let _ = kill(process.pid, signal);
    }
}

pub use system::{adopt_orphans, check_visible, open_lock_file, remove_lock_file, rename};

#[cfg(target_os = "linux")]
mod system {
    use std::{fs, io};

    use nix::sys::prctl;

    use super::{CStr, Pid, Process};

    pub fn adopt_orphans() -> nix::Result<()> {
        prctl::set_child_subreaper(true)
    }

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
        fs::File::open(format!("/proc/{pid}/root/proc/{pid}"))
            .or_else(|_| fs::File::open(format!("/proc/{pid}")))
    }

    pub fn remove_lock_file(_: Pid) {}

    pub fn all() -> Vec<Process> {
        let read = |entry: fs::DirEntry| {
            let pid = entry.file_name().to_str()?.parse().ok()?;
            parse(Pid::from_raw(pid), &String::from_utf8_lossy(&fs::read(entry.path().join("stat")).ok()?))
        };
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
}

#[cfg(not(target_os = "linux"))]
mod system {
    use std::fs::{self, File};
    use std::io;
    use std::process::Command;

    use super::{CStr, Pid, Process};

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

    pub fn all() -> Vec<Process> {
        let listing =
            Command::new(PS).args(["-A", "-opid=", "-oppid=", "-opgid=", "-ostat=", "-ocomm="]).output();
        let listing = listing.map(|it| it.stdout).unwrap_or_default();
        let mut all: Vec<_> = String::from_utf8_lossy(&listing).lines().filter_map(parse).collect();
        all.retain(|it| !(it.parent == Pid::this() && it.name == PS));
        all
    }

    fn parse(line: &str) -> Option<Process> {
        let mut fields = line.split_whitespace();
        Some(Process {
            pid: Pid::from_raw(fields.next()?.parse().ok()?),
            parent: Pid::from_raw(fields.next()?.parse().ok()?),
            group: Pid::from_raw(fields.next()?.parse().ok()?),
            is_zombie: fields.next()?.starts_with('Z'),
            name: fields.next()?.to_owned(),
            started: 0,
            ignored: 0,
            handled: 0,
        })
    }
}
