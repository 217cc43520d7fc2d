//! Walks the process tree: down to everything that a command started, and up to this process's ancestors.

use std::collections::HashMap;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::process::{Process, WATCHDOG_NAME, WITNESS_NAME};
use super::system;

/// The descendants of this process, parents first.
pub fn descendants() -> Vec<Process> {
    families(system::processes(), is_child)
}

/// As [`descendants`], without a nested dslock's helpers and job, to which it passes signals itself.
pub fn own_descendants() -> Vec<Process> {
    let mut all = system::processes();
    all.retain(|it| !it.is_named(WATCHDOG_NAME) && !it.is_named(WITNESS_NAME));
    families(all, is_child)
}

/// What a dead `watchdog` has left: the `known` processes, this one's children, and the descendants of both.
/// `None` if the listing failed.
pub fn orphans(watchdog: Pid, known: impl Fn(&Process) -> bool) -> Option<Vec<Process>> {
    let all = system::processes();
    all.iter().find(|it| it.pid == Pid::this())?;
    // Children older than the watchdog are from before this process's `exec`.
    let since = all.iter().find(|it| it.pid == watchdog).map(|it| (it.started, it.pid));
    Some(families(all, |it| known(it) || is_child(it) && Some((it.started, it.pid)) >= since))
}

fn is_child(process: &Process) -> bool {
    process.parent == Pid::this()
}

/// The roots and their descendants, each once.
fn families(all: Vec<Process>, is_root: impl Fn(&Process) -> bool) -> Vec<Process> {
    let (mut found, others): (Vec<_>, Vec<_>) = all.into_iter().partition(is_root);
    let mut children = HashMap::<_, Vec<_>>::new();
    for process in others {
        children.entry(process.parent).or_default().push(process);
    }
    let mut visited = 0;
    while let Some(pid) = found.get(visited).map(|it| it.pid) {
        found.extend(children.remove(&pid).unwrap_or_default());
        visited += 1;
    }
    found
}

pub fn is_ancestor(pid: Pid) -> bool {
    // A listing is no snapshot: it can lack a parent that ended after its child was read.
    (0..2).any(|_| is_listed_as_ancestor(pid))
}

fn is_listed_as_ancestor(pid: Pid) -> bool {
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
