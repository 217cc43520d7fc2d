//! Real Redis servers.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    process::{Child, Command, Stdio},
};

use tempfile::TempDir;

/// The server that all tests share. Use keys of your own on it, such as the target's namespace.
pub fn redis_url() -> String {
    super::server_variable("DSLOCK_TEST_REDIS")
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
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
        let mut server = Self { port: free_port(), folder: TempDir::new().unwrap(), process: None };
        server.restart();
        server
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Sends one inline command, and returns the first line of its reply.
    pub fn command(&self, command: &str) -> String {
        let mut stream = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
        write!(stream, "{command}\r\n").unwrap();
        let reply = BufReader::new(stream).lines().next().unwrap().unwrap();
        assert!(!reply.starts_with('-'), "{command}: {reply}");
        reply
    }

    /// How many reads have found their key.
    pub fn hits(&self) -> u64 {
        let mut stream = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
        write!(stream, "INFO stats\r\n").unwrap();
        let mut lines = BufReader::new(stream).lines().map(Result::unwrap);
        lines.find_map(|line| line.strip_prefix("keyspace_hits:")?.parse().ok()).unwrap()
    }

    /// Also serves TLS, with a new key. Returns that port's URL, and the certificate as PEM.
    pub fn serve_tls(&self) -> (String, String) {
        let signed = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let [certificate, key] = ["cert", "key"].map(|name| self.folder.path().join(name));
        fs::write(&certificate, signed.cert.pem()).unwrap();
        fs::write(&key, signed.signing_key.serialize_pem()).unwrap();
        let (files, port) = (format!("tls-cert-file {certificate:?} tls-key-file {key:?}"), free_port());
        self.command(&format!("CONFIG SET {files} tls-auth-clients no tls-port {port}"));
        (format!("rediss://127.0.0.1:{port}"), signed.cert.pem())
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
