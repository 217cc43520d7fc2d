//! Real Redis servers.

use std::{
    io::{BufRead, BufReader},
    net::TcpListener,
    process::{Child, Command, Stdio},
};

use tempfile::TempDir;

/// The server that all tests share. Use keys of your own on it, such as the target's namespace.
pub fn redis_url() -> String {
    super::server_variable("DSLOCK_TEST_REDIS")
}

/// A `redis-server` that belongs to one test. It saves nothing, and is killed when dropped.
pub struct RedisServer {
    port: u16,
    folder: TempDir,
    process: Option<Child>,
}

impl RedisServer {
    /// Starts a server on a free loopback port, and returns once it accepts connections.
    pub fn start() -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut server = Self { port, folder: TempDir::new().unwrap(), process: None };
        server.restart();
        server
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Ends the server as a crash would.
    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill();
            let _ = process.wait();
        }
    }

    /// Kills the server if it runs, and starts an empty one on the same port.
    pub fn restart(&mut self) {
        self.kill();
        let process = self.process.insert(
            Command::new("redis-server")
                .args(["--bind", "127.0.0.1", "--port", &self.port.to_string(), "--save", ""])
                .current_dir(&self.folder)
                .stdin(Stdio::null())
                .stdout(Stdio::piped())
                .spawn()
                .expect("redis-server should be on PATH: run emulator/install"),
        );
        // The log, unlike a connection, shows that it is this server that has the port.
        let mut log = String::new();
        let mut output = BufReader::new(process.stdout.as_mut().unwrap());
        while !log.contains("Ready to accept connections") {
            assert!(output.read_line(&mut log).unwrap() > 0, "redis-server did not start:\n{log}");
        }
    }
}

impl Drop for RedisServer {
    fn drop(&mut self) {
        self.kill();
    }
}
