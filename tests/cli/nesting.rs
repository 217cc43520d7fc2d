//! `run` inside `run`.

use crate::host::Host;
use crate::support::{Target, on_emulators};

on_emulators!(
    a_nested_run_reenters_through_other_locks_with_the_same_fence,
    waiting_for_an_enclosing_run_is_an_error,
    the_same_name_in_another_target_is_another_lock,
    a_copied_variable_grants_nothing,
    a_variable_of_a_revoked_run_grants_nothing,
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
