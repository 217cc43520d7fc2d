//! An interactive shell on a pseudo-terminal, at which tests type.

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
use crate::support::eventually;

pub const PROMPT: &str = "prompt>";
/// The script `ask` says that it is ready, and echoes one line.
const ASK: &str = "echo ready; read -r line; echo got:$line";

pub struct Terminal {
    keyboard: File,
    screen: Arc<Mutex<String>>,
    seen: usize,
    shell: Child,
}

impl Terminal {
    pub async fn open(host: &Host) -> Self {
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

    pub fn press(&mut self, keys: &str) -> &mut Self {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        self
    }

    /// Waits for `text` to appear after whatever was expected last.
    pub async fn expect(&mut self, text: &str) {
        let find = || self.screen.lock()[self.seen..].find(text);
        eventually(text, async || find().is_some()).await;
        self.seen += find().unwrap() + text.len();
    }

    pub async fn expect_status(&mut self, code: u8) {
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
