//! Walks the process tree: down to everything that a command started, and up to this process's ancestors.

use std::collections::HashMap;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::process::{Process, WATCHDOG_NAME, WITNESS_NAME};
use super::system;

/// The descendants of this process, parents first.
pub fn descendants() -> Vec<Process> {
    descendants_among(system::processes())
}

/// As [`descendants`], without a nested dslock's helpers and job, to which it passes signals itself.
pub fn own_descendants() -> Vec<Process> {
    let mut all = system::processes();
    all.retain(|it| !it.is_named(WATCHDOG_NAME) && !it.is_named(WITNESS_NAME));
    descendants_among(all)
}

/// As [`descendants`], without those older than `child`, which this process had before its `exec`.
pub fn descendants_since(child: Pid) -> Vec<Process> {
    let mut all = system::processes();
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
    let parents: HashMap<_, _> = system::processes().iter().map(|it| (it.pid, it.parent)).collect();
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
