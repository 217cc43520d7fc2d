//! A TCP relay that only delays. The Node clients speak gRPC, which the counting proxy does not.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

/// It listens on loopback until the process ends.
pub struct Wire(SocketAddr);

impl Wire {
    pub fn start(upstream: &str, one_way: Duration) -> io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let (address, upstream) = (listener.local_addr()?, upstream.to_owned());
        thread::spawn(move || {
            for client in listener.incoming() {
                let joined = client.and_then(|client| {
                    let server = TcpStream::connect(&upstream)?;
                    carry(client.try_clone()?, server.try_clone()?, one_way)?;
                    carry(server, client, one_way)
                });
                if let Err(error) = joined {
                    eprintln!("the TCP relay lost a connection: {error}");
                }
            }
        });
        Ok(Self(address))
    }

    pub fn host(&self) -> String {
        self.0.to_string()
    }
}

/// One thread reads and another writes, so that bytes in transit do not delay those behind them.
fn carry(mut from: TcpStream, mut to: TcpStream, delay: Duration) -> io::Result<()> {
    to.set_nodelay(true)?;
    let (in_transit, arrivals) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; 64 * 1024];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let _ = in_transit.send((Instant::now() + delay, buffer[..length].to_vec()));
        }
    });
    thread::spawn(move || {
        for (due, bytes) in arrivals {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            if to.write_all(&bytes).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    });
    Ok(())
}
