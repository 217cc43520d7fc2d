//! `run` inside `run`.

use crate::host::{Host, Process};
use crate::support::{Target, on_emulators};

on_emulators!(
    a_nested_run_reenters_through_other_locks_with_the_same_fence,
    waiting_for_an_enclosing_run_is_an_error,
    the_same_name_in_another_target_is_another_lock,
    a_copied_variable_grants_nothing,
    a_variable_of_a_revoked_run_grants_nothing,
);

on_one_emulator!(
    runs_side_by_side_take_turns_at_every_depth,
    a_wait_for_a_turn_has_a_limit_and_ends_with_a_signal,
    readers_side_by_side_share_and_keep_a_writer_out,
    runs_side_by_side_take_further_permits_or_wait,
);

async fn a_nested_run_reenters_through_other_locks_with_the_same_fence(target: Target) {
    let host = Host::new(target).await;
    let show = "echo $DSLOCK_NAME $DSLOCK_FENCE";
    let inner = format!("dslock run b -- dslock run a -n -- dslock run a -n --shared -- sh -c '{show}'");
    host.write("job", &format!("{show}; {inner}; dslock acquire a -n; exit $?"));
    let shown = host.exits(75, "dslock run a -- sh job").await.stdout;
    let lines: Vec<_> = shown.lines().collect();
    assert!(lines.len() == 2 && lines[0] == lines[1], "{lines:?}");
    assert_eq!(host.ok("dslock list --json").await, "[]");
}

async fn waiting_for_an_enclosing_run_is_an_error(target: Target) {
    let host = Host::new(target).await;
    host.ok("dslock run a --shared -- dslock run a --shared -- true").await;
    host.ok("dslock run a --permits 1 -- dslock run a --permits 1 -n -- true").await;
    host.exits(2, "dslock run a --shared -- dslock run a -- true").await.says("would never end");
    host.exits(2, "dslock run a dslock run a --shared dslock run a true").await.says("would never end");
    host.exits(2, "dslock run a dslock run a --shared dslock acquire a --shared")
        .await
        .says("would never end");
    host.exits(2, "dslock run a -- dslock acquire a").await.says("would never end");
}

async fn the_same_name_in_another_target_is_another_lock(target: Target) {
    let host = Host::new(target).await;
    host.ok("dslock acquire a --kind other").await;
    host.exits(75, "dslock run a -- dslock run a --kind other -n -- true").await;
}

async fn a_copied_variable_grants_nothing(target: Target) {
    let host = Host::new(target).await;
    let job = host.start("dslock run a --hold-at-least 1h -- sh -c 'printenv DSLOCK_HELD >held; await end'");
    host.lines("held", 1).await;
    let outsider = "DSLOCK_HELD=$(cat held) dslock run a -n -- true";
    host.exits(75, outsider).await;
    host.write("end", "");
    job.exits(0).await;
    host.exits(75, outsider).await;
    host.ok("DSLOCK_HELD=rubbish dslock run b -n -- true").await;
}

async fn a_variable_of_a_revoked_run_grants_nothing(target: Target) {
    let host = Host::new(target).await;
    host.write("job", "dslock release a --force; dslock acquire a; dslock run a -n -- true; echo $? >code");
    host.exits(74, "dslock run a --ttl 10m -- sh job").await;
    assert_eq!(host.read("code"), "75\n");
}

async fn runs_side_by_side_take_turns_at_every_depth(target: Target) {
    let host = Host::new(target).await;
    host.write("count", "0\n");
    host.write("add", "n=$(cat count); sleep 0.02; echo $((n + 1)) >count; echo $DSLOCK_FENCE >>fences");
    host.write("three", r#"for _ in 1 2 3; do dslock run a "$@" & done; wait"#);
    host.ok("dslock run a sh three sh three sh add").await;
    assert_eq!(host.read("count"), "9\n");
    let fences = host.lines("fences", 9).await;
    assert!(fences.iter().all(|fence| *fence == fences[0]), "{fences:?}");
}

/// `sh hold NAME` writes its fence to the file NAME, and works until `NAME.end` exists.
const HOLD: &str = "echo $DSLOCK_FENCE >$1; await $1.end";

/// Starts `script` under the lock `a`, taken with `options`.
fn start_outer(host: &Host, options: &str, script: &str) -> Process {
    host.write("hold", HOLD);
    host.write("outer", script);
    host.start(&format!("exec dslock run a {options} sh outer"))
}

async fn a_wait_for_a_turn_has_a_limit_and_ends_with_a_signal(target: Target) {
    let host = Host::new(target).await;
    let script = "dslock run a sh hold first & await first
        for options in -n '-w 0.2 -E 9' '--shared -n'; do dslock run a $options touch ran; echo $?; done
        dslock run a touch ran 2>log & until grep -qs waiting log; do sleep 0.05; done; kill $!; wait $!; echo $?
        dslock run a -w 10m echo patient; wait; dslock run a -n echo free";
    let outer = start_outer(&host, "", script);
    outer.until_it_says(r#"so far): the lock "a" is in use by another dslock run"#).await;
    host.write("first.end", "");
    assert_eq!(outer.exits(0).await.stdout, "75\n9\n75\n143\npatient\nfree\n");
    assert!(!host.path("ran").exists());
}

async fn readers_side_by_side_share_and_keep_a_writer_out(target: Target) {
    let host = Host::new(target).await;
    let script = "for name in one two; do dslock run a --shared sh hold $name & done; await one; await two
        dslock run a -n true; echo $?; touch one.end two.end; wait; rm one* two*";
    for (options, writer) in [("", "75\n"), ("--shared", "2\n")] {
        assert_eq!(start_outer(&host, options, script).exits(0).await.stdout, writer);
    }
}

async fn runs_side_by_side_take_further_permits_or_wait(target: Target) {
    let host = Host::new(target).await;
    let script = "echo $DSLOCK_FENCE >own; run='dslock run a --permits 2'
        $run sh hold first & await first; $run $run -n sh hold second & await second
        $run -n touch ran; echo $? >code
        $run sh hold third & await third; $run sh hold fourth; wait";
    let outer = start_outer(&host, "--permits 2", script);
    let fence = async |name| host.lines(name, 1).await[0].parse::<u64>().unwrap();
    assert_eq!(host.lines("code", 1).await, ["75"]);
    assert_eq!(fence("first").await, fence("own").await);
    assert!(fence("second").await > fence("own").await);

    // A waiter takes whichever comes free: the outer permit, and then the other.
    host.until_waiting("a", 1).await;
    assert!(!host.path("third").exists());
    host.write("first.end", "");
    assert_eq!(fence("third").await, fence("own").await);
    host.write("second.end", "");
    assert!(fence("fourth").await > fence("second").await);
    host.ok("touch third.end fourth.end").await;
    outer.exits(0).await;
    assert!(!host.path("ran").exists());
    assert_eq!(host.ok("dslock list --json").await, "[]");
}
