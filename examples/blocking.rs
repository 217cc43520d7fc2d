//! Holds a lock in a program that has no async runtime. The client renews it on its own thread.

use std::time::Duration;

use datastore_lock::{Client, Result};
use futures_executor::block_on;

fn main() -> Result<()> {
    let client = block_on(Client::from_env())?;
    let guard = block_on(client.mutex("reports/daily").ttl(Duration::from_secs(2)).lock())?;
    for page in 1..=3 {
        if !guard.is_held() {
            break;
        }
        println!("printing page {page}, with fence {}", guard.fence());
        std::thread::sleep(Duration::from_secs(1));
    }
    // An error here says that the lock was lost during the work.
    block_on(guard.release())
}
