//! The system calls that have no safe wrapper. All of the program's unsafe code is here.

use std::io;
use std::mem::MaybeUninit;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, ExitStatus};
use std::ptr;
use std::sync::OnceLock;

use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{self, SaFlags, SigAction, SigHandler, SigSet, Signal};
use nix::unistd::{self, ForkResult, Pid};

/// The state in which our parent started us.
pub struct Inherited {
    pub ignored: SigSet,
    pub blocked: SigSet,
    pub stdout_closed: bool,
}

static INHERITED: OnceLock<Inherited> = OnceLock::new();

// Before `main`, Rust's runtime ignores SIGPIPE and opens /dev/null on a closed stdout. Only a
// constructor runs early enough to see how they were.
// SAFETY: the section holds pointers to C functions, and this one needs nothing from the runtime.
#[used]
#[cfg_attr(target_vendor = "apple", unsafe(link_section = "__DATA,__mod_init_func"))]
#[cfg_attr(not(target_vendor = "apple"), unsafe(link_section = ".init_array"))]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn look() {
        inherited();
    }
    look
};

pub fn inherited() -> &'static Inherited {
    INHERITED.get_or_init(|| Inherited {
        ignored: Signal::iterator().filter(|&signal| is_ignored(signal)).collect(),
        blocked: SigSet::thread_get_mask().unwrap_or_else(|_| SigSet::empty()),
        // SAFETY: F_GETFD only reads, and fails if the descriptor is not open.
        stdout_closed: unsafe { libc::fcntl(libc::STDOUT_FILENO, libc::F_GETFD) } < 0,
    })
}

fn is_ignored(signal: Signal) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: without a new action the call only fills in `action`, for which zeroes are valid too.
    unsafe {
        libc::sigaction(signal as libc::c_int, ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

/// Runs `child` in a copy of this process, which then exits. `for_parent` is closed in the copy.
///
/// Call it only while the process has a single thread.
pub fn fork<T>(for_parent: T, child: impl FnOnce()) -> io::Result<(Pid, T)> {
    // SAFETY: with one thread, no lock can be held in the copy by a thread that is not there.
    match unsafe { unistd::fork() }? {
        ForkResult::Parent { child } => Ok((child, for_parent)),
        ForkResult::Child => {
            drop(for_parent);
            // A panic must not unwind into the parent's code.
            let panicked = catch_unwind(AssertUnwindSafe(child)).is_err();
            std::process::exit(panicked.into())
        }
    }
}

/// Kills and reaps a process that [`fork`] made. A failure means that it is gone already.
pub fn kill_child(child: Pid) {
    let _ = signal::kill(child, Signal::SIGKILL);
    let _ = nix::sys::wait::waitpid(child, None);
}

/// Makes `command` start with the ignored signals that we inherited and, on Linux, die with its parent.
pub fn prepare_child(command: &mut Command) {
    let ignored = &inherited().ignored;
    let restore = move || {
        #[cfg(target_os = "linux")]
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        for signal in ignored {
            // SAFETY: ignoring a signal installs no code.
            unsafe { signal::signal(signal, SigHandler::SigIgn) }?;
        }
        Ok(())
    };
    // SAFETY: between fork and exec, `restore` makes only async-signal-safe calls.
    unsafe { command.pre_exec(restore) };
}

/// Makes SIGCHLD something to wait for. If it is ignored, the system discards children's statuses.
pub fn keep_child_statuses() -> io::Result<()> {
    extern "C" fn nothing(_: libc::c_int) {}
    let action = SigAction::new(SigHandler::Handler(nothing), SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: the handler does nothing.
    unsafe { signal::sigaction(Signal::SIGCHLD, &action) }?;
    Ok(())
}

/// Whether the blocked `signal` has arrived since the last call.
pub fn take_pending(signal: Signal) -> bool {
    let mut pending = *SigSet::empty().as_ref();
    // SAFETY: `pending` is an initialised set, and stays one.
    let pending = unsafe {
        libc::sigpending(&raw mut pending);
        SigSet::from_sigset_t_unchecked(pending)
    };
    pending.contains(signal) && SigSet::from(signal).wait().is_ok()
}

/// The next child that has ended, stopped or continued, without waiting. An error means no children.
pub fn changed_child() -> nix::Result<Option<(Pid, ExitStatus)>> {
    let mut status = 0;
    // nix's wrapper loses the status of a child that a real-time signal killed.
    // SAFETY: the call only writes to `status`.
    let pid =
        unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG | libc::WUNTRACED | libc::WCONTINUED) };
    Ok((Errno::result(pid)? != 0).then(|| (Pid::from_raw(pid), ExitStatus::from_raw(status))))
}
