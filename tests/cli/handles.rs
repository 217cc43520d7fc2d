//! `acquire`, `renew` and `release`.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::host::Host;
use crate::support::{Backend, Target, eventually, on_emulators};

on_emulators!(
    acquire_and_release_take_one_request_each,
    a_busy_lock_names_its_holder_and_expiry,
    renewal_moves_the_expiry_and_keeps_the_handle,
    an_old_holder_can_neither_renew_nor_release,
    exactly_one_process_takes_an_expired_lock,
    force_release_frees_anyones_lock,
    a_handle_that_cannot_be_printed_leaves_the_lock_free,
    a_signalled_waiter_leaves_the_queue,
    the_target_options_keep_locks_apart,
    a_force_release_aimed_at_a_fence_spares_successors_and_neighbours,
    readers_with_one_fence_are_evicted_by_owner,
    readers_with_one_fence_and_one_owner_are_left_alone,
    a_step_renews_an_acquired_lock_and_leaves_it_held,
    a_step_is_stopped_when_its_handle_is_revoked,
);

async fn acquire_and_release_take_one_request_each(target: Target) {
    let proxy = target.proxy();
    let host = Host::new(target).await.through(&proxy);
    let acquired = host.exits(0, "dslock acquire job").await;
    acquired.says("expires in 15m");
    assert_eq!(acquired.stdout.split_whitespace().count(), 1);
    assert_eq!(proxy.take_counts().requests(), 1);
    host.ok(&format!("dslock release job --handle {}", acquired.stdout)).await;
    assert_eq!(proxy.take_counts().requests(), 1);
    assert!(!host.is_held("job").await);
}

async fn a_busy_lock_names_its_holder_and_expiry(target: Target) {
    let host = Host::new(target).await;
    let held = host.json("dslock acquire job --owner first --json").await;
    let expiry = &held["expires_at"].as_str().unwrap()[.."2000-01-01T".len()];
    for (code, options) in [(75, "-n"), (75, "-w 0"), (75, "--wait 0.3"), (9, "--no-wait -E 9")] {
        let refused = host.exits(code, &format!("dslock acquire job {options}")).await;
        assert_eq!(refused.says("\"first\"").says(expiry).stdout, "");
    }
}

async fn renewal_moves_the_expiry_and_keeps_the_handle(target: Target) {
    let host = Host::new(target).await;
    let first = host.json("dslock acquire job --ttl 5m --json").await;
    let handle = first["handle"].as_str().unwrap();
    let renewed = host.json(&format!("dslock renew job --handle ' {handle}\r\n' --ttl 1h30m --json")).await;
    assert!(renewed["expires_at"].as_str() > first["expires_at"].as_str());
    assert_eq!(renewed["fence"], first["fence"]);
    host.exits(2, &format!("dslock release other --handle {handle}")).await.says("is for the lock \"job\"");
    let released = host.json(&format!("dslock release job --handle {handle} --json")).await;
    assert_eq!(released, json!({"name": "job", "released": true}));
}

async fn an_old_holder_can_neither_renew_nor_release(target: Target) {
    let host = Host::new(target).await;
    let old = host.ok("dslock acquire job --ttl 3").await;
    host.ok("dslock acquire job --owner successor").await;
    host.exits(74, &format!("dslock renew job --handle {old}")).await.says("lost the lock");
    host.exits(74, &format!("dslock release job --handle {old}")).await.says("lost the lock");
    assert_eq!(host.json("dslock status job --json").await["holders"][0]["owner"], "successor");
}

async fn exactly_one_process_takes_an_expired_lock(target: Target) {
    let host = Host::new(target).await;
    host.ok("dslock acquire job --ttl 3").await;
    host.until_free("job").await;
    assert_eq!(host.race(8, "dslock acquire job -n").await, [0, 75, 75, 75, 75, 75, 75, 75]);
}

async fn force_release_frees_anyones_lock(target: Target) {
    let host = Host::new(target).await;
    host.ok("dslock acquire job --owner stuck").await;
    let forced = host.json("dslock release job --force --json").await;
    assert_eq!(forced["was"]["holders"][0]["owner"], "stuck");
    host.exits(0, "dslock release job --force").await.says("was not held");
    host.ok("dslock acquire job -n").await;
}

async fn a_handle_that_cannot_be_printed_leaves_the_lock_free(target: Target) {
    let host = Host::new(target).await;
    host.ok("{ await closed; dslock acquire job; echo $? >code; } | { exec <&-; : >closed; }").await;
    assert_eq!(host.read("code"), "141\n");
    assert!(!host.is_held("job").await);
    host.exits(1, "dslock acquire job >&-").await.says("stdout is closed");
    assert!(!host.is_held("job").await);
    if cfg!(target_os = "linux") {
        host.exits(1, "dslock acquire job >/dev/full").await.says("cannot write to stdout");
        assert!(!host.is_held("job").await);
    }
}

async fn a_signalled_waiter_leaves_the_queue(target: Target) {
    let host = Host::new(target).await;
    host.ok("dslock acquire job").await;
    for (script, signal, code) in [
        ("exec dslock acquire job", Signal::SIGTERM, 143),
        ("exec dslock run job -- touch ran", Signal::SIGINT, 130),
    ] {
        let waiter = host.start(script);
        host.until_waiting("job", 1).await;
        waiter.signal(signal);
        waiter.exits(code).await;
        assert_eq!(host.json("dslock status job --json").await["waiters"], json!([]));
    }
    assert!(!host.path("ran").exists());
}

async fn the_target_options_keep_locks_apart(target: Target) {
    let host = Host::new(target).await;
    let namespace = format!("--namespace {}-2", host.target.namespace);
    for options in ["", "--kind other", "--project dslock-other", &namespace] {
        host.ok(&format!("dslock acquire job -n {options}")).await;
        host.exits(75, &format!("dslock {options} acquire job -n")).await;
    }
    assert!(host.target.read("other", "job").await.is_some());
}

#[tokio::test]
#[ignore = "needs an emulator: make emulator-test"]
async fn a_wall_clock_an_hour_off_changes_nothing() {
    let host = Host::new(Target::new(Backend::Firestore)).await;
    let off = |offset: &str| format!("DONT_FAKE_MONOTONIC=1 faketime -f {offset}");
    let (ahead, behind) = (off("+1h"), off("-1h"));
    let seconds = async |clock: &str| host.ok(&format!("{clock} date +%s")).await.parse::<i64>().unwrap();
    assert!(seconds(&ahead).await - seconds(&behind).await > 7000, "faketime has no effect");

    let handle = host.ok(&format!("{behind} dslock acquire job --ttl 10m")).await;
    host.exits(75, &format!("{ahead} dslock acquire job -n")).await;
    host.ok(&format!("{ahead} dslock renew job --handle {handle} --ttl 2")).await;
    host.ok(&format!("{behind} dslock run job -w 60 -- true")).await;
    for clock in [ahead, behind] {
        host.ok(&format!("{clock} dslock once daily --every 3650d -- sh -c 'echo >>runs'")).await;
        host.ok(&format!("{clock} dslock run job --ttl 6 -- sleep 7")).await;
    }
    assert_eq!(host.read("runs"), "\n");
}

async fn a_force_release_aimed_at_a_fence_spares_successors_and_neighbours(target: Target) {
    let host = Host::new(target).await;
    for (name, options, left) in [("mutex", "", 1), ("pair", "--permits 2", 2)] {
        let acquire = format!("dslock acquire {name} {options} -n --json");
        let dead = host.json(&format!("{acquire} --owner dead")).await;
        for _ in 1..left {
            host.ok(&format!("{acquire} --owner live")).await;
        }
        let evict = format!("dslock release {name} --force --fence {} --json", dead["fence"]);
        assert_eq!(host.json(&evict).await["was"]["holders"][0]["owner"], "dead");
        host.ok(&format!("{acquire} --owner live")).await;
        host.exits(74, &evict).await.says("nothing was released");
        assert_eq!(
            host.ok(&format!("dslock status {name} | grep -c 'holder *live'")).await,
            left.to_string()
        );
    }
}

async fn readers_with_one_fence_are_evicted_by_owner(target: Target) {
    let host = Host::new(target).await;
    host.ok("dslock acquire job").await;
    let readers =
        ["a", "b"].map(|owner| host.start(&format!("dslock acquire job -s --owner {owner} --json")));
    host.until_waiting("job", 2).await;
    host.ok("dslock release job --force").await;
    let mut fences = Vec::new();
    for reader in readers {
        fences.push(serde_json::from_str::<Value>(&reader.exits(0).await.stdout).unwrap()["fence"].clone());
    }
    let evict = format!("dslock release job --force --fence {}", fences[0]);
    // A reader that was slow to show itself is admitted by a later commit.
    if fences[0] == fences[1] {
        host.exits(2, &evict).await.says("--owner");
    }
    host.ok(&format!("{evict} --owner a")).await;
    let holders = &host.json("dslock status job --json").await["holders"];
    assert_eq!(json!([holders[0]["owner"], holders[1]]), json!(["b", null]));
}

async fn readers_with_one_fence_and_one_owner_are_left_alone(target: Target) {
    let host = Host::new(target).await;
    let client = host.target.client().await;
    let writer = client.mutex("job").lock().await.unwrap();
    // One client's waiting readers share a ticket, so one commit admits both.
    let reader = client.rw_lock("job").read();
    let (first, second, released) = tokio::join!(biased; reader.lock(), reader.lock(), writer.release());
    let (first, second, ()) = (first.unwrap(), second.unwrap(), released.unwrap());
    assert_eq!(first.fence(), second.fence());

    host.exits(2, &format!("dslock release job --force --fence {}", first.fence())).await.says("2 holders");
    assert_eq!(client.status("job").await.unwrap().holders.len(), 2);
}

async fn a_step_renews_an_acquired_lock_and_leaves_it_held(target: Target) {
    let host = Host::new(target).await;
    let held = host.json("dslock acquire job --json").await;
    let run = format!("dslock run job --handle {}", held["handle"]);
    let step = host
        .start(&format!("{run} --ttl 9 -c 'dslock run job -n printenv DSLOCK_FENCE >in; await end; exit 3'"));
    assert_eq!(host.lines("in", 1).await, [held["fence"].to_string()]);
    let expiry = async || host.json("dslock status job --json").await["holders"][0]["expires_at"].to_string();
    let first = expiry().await;
    eventually("a renewal", async || expiry().await > first).await;
    host.write("end", "");
    step.exits(3).await;
    host.ok(&format!("{run} --ttl 10m true")).await;
    host.exits(74, &format!("{run} dslock release job --force")).await.says("exited with 0");
    host.exits(74, &format!("{run} touch ran")).await;
    assert!(!host.path("ran").exists());
}

async fn a_step_is_stopped_when_its_handle_is_revoked(target: Target) {
    let host = Host::new(target).await;
    let handle = host.ok("dslock acquire job").await;
    let step =
        format!("dslock run job --handle {handle} --ttl 6 -c 'dslock release job --force; await never'");
    host.exits(74, &step).await.says("the command was stopped");
}
