//! A client's own thread.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use datastore_lock::{AccessToken, Error};
use parking_lot::Mutex;

use crate::mock::{Mock, datastore};
use crate::support::eventually;

#[cfg(target_os = "linux")]
#[tokio::test]
async fn the_thread_lasts_until_the_last_clone_and_guard_are_gone() {
    let name = "background::the_thread_lasts_until_the_last_clone_and_guard_are_gone";
    if crate::in_own_process(name, &[]).is_none() {
        return;
    }
    let threads = || {
        let tasks = std::fs::read_dir("/proc/self/task").unwrap();
        let names = tasks.filter_map(|task| std::fs::read_to_string(task.ok()?.path().join("comm")).ok());
        names.filter(|name| name.trim() == "datastore-lock").count()
    };
    let mock = Mock::start(datastore()).await;
    let client = mock.builder().build().await.unwrap();
    let guard = client.clone().mutex("x").lock().await.unwrap();
    drop(client);
    guard.extend(Duration::from_secs(60)).await.unwrap();
    assert!(threads() > 0);

    mock.take_seen();
    drop(guard);
    eventually("the thread to end", async || threads() == 0).await;
    assert!(mock.take_seen().iter().any(|request| request.body.contains("delete")));
}

#[tokio::test]
async fn a_token_provider_that_blocks_holds_up_no_request() {
    let (blocked, (unblock, unblocked)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
    unblock.send(()).unwrap();
    let (is_blocked, unblocked) = (blocked.clone(), Mutex::new(unblocked));
    let provider = move || {
        blocked.store(true, Ordering::SeqCst);
        let _ = unblocked.lock().recv_timeout(Duration::from_secs(20));
        blocked.store(false, Ordering::SeqCst);
        async { Ok::<_, Error>(AccessToken::new("token").expires_in(Duration::from_secs(6))) }
    };
    let mock = Mock::start(datastore()).await;
    let client = mock.builder().token_provider(provider).build().await.unwrap();
    let is_blocked = async || client.status("x").await.is_ok() && is_blocked.load(Ordering::SeqCst);
    eventually("a request that is answered during a refresh", &is_blocked).await;
    assert!(is_blocked().await);
}
