//! What is said without a terminal, and with `-q` and `-v`.

use crate::host::Host;
use crate::support::{Target, eventually};

on_one_emulator!(
    a_wait_logs_once_whom_it_waits_for,
    quiet_silences_losers_but_not_errors,
    verbose_shows_the_librarys_events_escaped,
);

async fn a_wait_logs_once_whom_it_waits_for(target: Target) {
    let proxy = target.proxy();
    let host = Host::new(target).await;
    let first = host.start("exec dslock once job dslock run job --owner first -c 'echo >in; await end'");
    host.lines("in", 1).await;
    let waiters = ["run job", "once job"].map(|it| host.through(&proxy).start(&format!("dslock {it} true")));
    waiters[0].until_it_says(r#"held by "first" ("echo")"#).await;
    waiters[1].until_it_says(&format!(":{}\"", first.pid)).await;
    proxy.take_counts();
    eventually("more polls", async || proxy.counts().lookups > 5).await;
    host.write("end", "");
    for waiter in waiters {
        assert_eq!(waiter.exits(0).await.stderr.matches("dslock: waiting").count(), 1);
    }
}

async fn quiet_silences_losers_but_not_errors(target: Target) {
    let host = Host::new(target).await;
    for (code, arguments) in [
        (0, "acquire job"),
        (0, "run job -n -E 0 true"),
        (75, "run job -w 1.5 true"),
        (0, "once done true"),
        (0, "once done true"),
        (0, "limit key --rate 1/1h"),
        (75, "limit key --rate 1/1h"),
        (0, "release job --force"),
    ] {
        assert_eq!(host.exits(code, &format!("dslock -q {arguments}")).await.stderr, "", "{arguments}");
    }
    host.exits(127, "dslock run job -q no-such-program").await.says("cannot run");
    host.exits(137, "dslock once died -c 'kill -KILL $$'").await;
    host.exits(70, "dslock once died -q true").await.says("interrupted");
}

async fn verbose_shows_the_librarys_events_escaped(target: Target) {
    let ran = Host::new(target).await.exits(0, "dslock run -v \"$(printf 'a\\033[2J')\" echo out").await;
    assert!(ran.says("acquire ended").stdout == "out\n" && !ran.stderr.contains('\u{1b}'), "{ran:?}");
}
