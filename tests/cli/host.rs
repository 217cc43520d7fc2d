//! A machine on which tests type shell commands.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};

use nix::sys::signal::{self, SigHandler, Signal, kill, killpg};
use nix::unistd::{Pid, setsid};
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

use crate::support::{Proxy, Target, eventually, eventually_some};

pub const DSLOCK: &str = env!("CARGO_BIN_EXE_dslock");
const PATIENCE: Duration = Duration::from_mins(3);

/// `await FILE` waits until the file exists, and gives up once the test's folder is gone.
const AWAIT: &str = "#!/bin/sh\nuntil [ -e \"$1\" ]; do [ -e \"$0\" ] || exit 1; sleep 0.05; done\n";

/// A target and a working folder, with `dslock` and `await` on the path.
pub struct Host {
    pub target: Target,
    folder: Arc<TempDir>,
}

impl Host {
    pub async fn new(target: Target) -> Self {
        let host = Self { target, folder: Arc::new(TempDir::new().unwrap()) };
        // Written by a shell: a file that this process had open while it forked could not be run.
        host.write("await.txt", AWAIT);
        host.ok("cp await.txt await && chmod +x await").await;
        host
    }

    /// The same folder and store, reached through `proxy`.
    pub fn through(&self, proxy: &Proxy) -> Self {
        Self { target: self.target.through(proxy), folder: self.folder.clone() }
    }

    /// It runs in a session of its own, so nothing depends on how the tests were started.
    pub fn command(&self, program: &str) -> Command {
        let folders = [Path::new(DSLOCK).parent().unwrap(), self.folder.path()].map(Path::to_owned);
        let path = env::var_os("PATH").unwrap();
        let mut command = self.target.command(program);
        command
            .current_dir(self.folder.path())
            .env("PATH", env::join_paths(folders.into_iter().chain(env::split_paths(&path))).unwrap())
            .env("TZ", "UTC")
            .env("SHELL", "/bin/sh")
            .env_remove("DSLOCK_KIND");
        let detach = || {
            use Signal::*;
            for inherited in [SIGHUP, SIGINT, SIGQUIT, SIGTSTP, SIGTTIN, SIGTTOU] {
                // SAFETY: the default action installs no code.
                unsafe { signal::signal(inherited, SigHandler::SigDfl) }?;
            }
            Ok(setsid().map(drop)?)
        };
        // SAFETY: `detach` makes only async-signal-safe calls.
        unsafe { command.pre_exec(detach) };
        command
    }

    /// Starts a script. One that begins with `exec` has the program's own process id.
    pub fn start(&self, script: &str) -> Process {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let mut command = self.command("sh");
        command.args(["-c", script]).stdin(Stdio::null());
        command.stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap());
        let child = tokio::process::Command::from(command).spawn().unwrap();
        let pid = Pid::from_raw(child.id().unwrap().cast_signed());
        Process { script: script.to_owned(), child, pid, stdout, stderr }
    }

    pub async fn exits(&self, code: i32, script: &str) -> Finished {
        self.start(script).exits(code).await
    }

    /// The stdout of a script that must succeed, without its last newline.
    pub async fn ok(&self, script: &str) -> String {
        self.exits(0, script).await.stdout.trim_end().to_owned()
    }

    pub async fn json(&self, script: &str) -> Value {
        serde_json::from_str(&self.ok(script).await).unwrap()
    }

    /// Starts `count` copies together, and returns their exit codes in ascending order.
    pub async fn race(&self, count: usize, script: &str) -> Vec<i32> {
        let racers: Vec<_> = (0..count).map(|_| self.start(script)).collect();
        let mut codes = Vec::new();
        for racer in racers {
            let finished = racer.finish().await;
            eprint!("{}", finished.stderr);
            codes.push(finished.code.unwrap());
        }
        codes.sort_unstable();
        codes
    }

    pub async fn is_held(&self, name: &str) -> bool {
        self.json(&format!("dslock status {name} --json")).await["held"].as_bool().unwrap()
    }

    pub async fn until_free(&self, name: &str) {
        eventually("the lock to be free", async || !self.is_held(name).await).await;
    }

    /// Waits until the store's clock has passed the end of the present lease of `name`'s holder.
    pub async fn until_past_expiry(&self, name: &str) {
        let client = self.target.client().await;
        let expiry = client.status(name).await.unwrap().holders[0].expires_at.unwrap();
        eventually("the lease's end", async || client.status(name).await.unwrap().as_of > expiry).await;
    }

    pub async fn until_waiting(&self, name: &str, count: usize) {
        let waiters = async || self.json(&format!("dslock status {name} --json")).await["waiters"].clone();
        eventually("the queue's length", async || waiters().await.as_array().unwrap().len() == count).await;
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.folder.path().join(file)
    }

    pub fn write(&self, file: &str, text: &str) {
        fs::write(self.path(file), text).unwrap();
    }

    /// Empty if there is no such file.
    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).unwrap_or_default()
    }

    /// The file's lines, once it has at least `count`.
    pub async fn lines(&self, file: &str, count: usize) -> Vec<String> {
        let read = async || {
            let text = self.read(file);
            (text.matches('\n').count() >= count).then(|| text.lines().map(str::to_owned).collect())
        };
        eventually_some(&format!("{count} lines in {file}"), read).await
    }

    pub async fn pids(&self, file: &str, count: usize) -> Vec<Pid> {
        self.lines(file, count).await.iter().map(|line| Pid::from_raw(line.parse().unwrap())).collect()
    }
}

/// Its process group is killed if it is dropped unfinished.
pub struct Process {
    script: String,
    child: tokio::process::Child,
    pub pid: Pid,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub fn signal(&self, signal: Signal) {
        kill(self.pid, signal).unwrap();
    }

    pub fn signal_group(&self, signal: Signal) {
        killpg(self.pid, signal).unwrap();
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    pub fn stdout(&self) -> String {
        fs::read_to_string(&self.stdout).unwrap()
    }

    pub async fn until_it_says(&self, text: &str) {
        eventually(text, async || self.stderr().contains(text)).await;
    }

    pub async fn finish(mut self) -> Finished {
        let status = tokio::time::timeout(PATIENCE, self.child.wait()).await;
        let status = status.unwrap_or_else(|_| panic!("`{}` hangs: {}", self.script, self.stderr())).unwrap();
        Finished { code: status.code(), stdout: self.stdout(), stderr: self.stderr() }
    }

    pub async fn exits(self, code: i32) -> Finished {
        let script = self.script.clone();
        let finished = self.finish().await;
        assert_eq!(finished.code, Some(code), "`{script}`: {finished:?}");
        finished
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.child.id().is_some() {
            let _ = killpg(self.pid, Signal::SIGKILL);
        }
    }
}

#[derive(Debug)]
pub struct Finished {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        assert!(self.stderr.contains(text), "stderr lacks {text:?}: {self:?}");
        self
    }
}
