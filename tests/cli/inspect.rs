//! `status` and `list`.

use serde_json::{Value, json};

use crate::host::Host;
use crate::support::{Target, eventually, on_emulators};

on_emulators!(
    status_shows_holders_and_waiters,
    other_peoples_text_is_escaped,
    a_foreign_lock_is_shown_and_respected,
    a_listing_spans_pages_and_survives_a_closed_pipe,
    a_run_shows_its_commands_name_and_age_but_no_arguments,
    check_gives_held_as_an_exit_status,
    watch_reports_each_change_and_outlasts_an_outage,
);

async fn status_shows_holders_and_waiters(target: Target) {
    let host = Host::new(target).await;
    assert_eq!(host.ok("dslock status job; dslock list").await, "job: free");
    let held = host.json("dslock acquire job --owner first --description backup --json").await;
    let _waiter = host.start("dslock acquire job --owner second --shared");
    host.until_waiting("job", 1).await;

    let status = host.json("dslock status job --json").await;
    let (holder, waiter) = (&status["holders"][0], &status["waiters"][0]);
    assert_eq!(json!([status["name"], status["held"]]), json!(["job", true]));
    assert_eq!(json!([holder["owner"], holder["fence"]]), json!(["first", held["fence"]]));
    assert!(holder["expires_at"].as_str() > status["as_of"].as_str());
    assert_eq!(json!([waiter["owner"], waiter["mode"]]), json!(["second", "shared"]));
    assert_eq!(host.json("dslock list --json").await[0]["holders"][0]["fence"], held["fence"]);
    let text = host.ok("dslock status job").await;
    assert!(["job: held", "first", "backup", "second (shared)"].iter().all(|it| text.contains(it)), "{text}");
}

async fn other_peoples_text_is_escaped(target: Target) {
    const TEXT: &str = "é\u{1b}[2J\u{9b}\u{202e}\rx";
    let host = Host::new(target).await;
    host.ok(&format!("dslock acquire '{TEXT}' --owner '{TEXT}' --description '{TEXT}'")).await;
    assert_eq!(host.json("dslock list --json").await[0]["holders"][0]["owner"], TEXT);
    for command in ["list", "list --json", "status @", "status @ --json", "acquire @ -n", "release @ --force"]
    {
        let shown =
            host.ok(&format!("dslock {} 2>&1; true", command.replace('@', &format!("'{TEXT}'")))).await;
        assert!(shown.contains('é') && !shown.contains(['\u{1b}', '\u{9b}', '\u{202e}', '\r']), "{shown:?}");
    }
}

async fn a_foreign_lock_is_shown_and_respected(target: Target) {
    let host = Host::new(target).await;
    host.target.insert("locks", "job", json!({"description": {"stringValue": "from Java"}})).await;
    let status = host.json("dslock status job --json").await;
    assert_eq!(json!([status["held"], status["foreign"]]), json!([true, true]));
    assert!(host.ok("dslock list").await.contains("never"));
    host.exits(75, "dslock run job -n -- true").await.says("from Java");
}

async fn a_listing_spans_pages_and_survives_a_closed_pipe(target: Target) {
    let host = Host::new(target).await;
    let names: Vec<_> = (0..1200).map(|number| format!("many/{number:04}")).collect();
    for batch in names.chunks(400) {
        let insert = |name: &String| json!({"insert": {"key": host.target.key("locks", name)}});
        let body =
            json!({"mode": "NON_TRANSACTIONAL", "mutations": batch.iter().map(insert).collect::<Value>()});
        assert_eq!(host.target.call("commit", &body).await.0, 200);
    }
    host.ok("dslock acquire other").await;
    let listed = host.json("dslock list --prefix many/ --json").await;
    assert!(listed.as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap()).eq(&names));
    assert_eq!(host.ok("dslock list").await.lines().count(), 1 + 1201);
    let cut = host.exits(0, "{ dslock list --json; echo $? >code; } | head -n 1").await;
    assert_eq!((&*cut.stderr, &*host.read("code")), ("", "141\n"));
}

async fn a_run_shows_its_commands_name_and_age_but_no_arguments(target: Target) {
    let host = Host::new(target).await;
    host.write("look", "dslock status job --json >json; dslock status job; dslock list");
    for (command, name) in [
        ("/bin/sh look secret", "sh"),
        ("-c 'env TOKEN=secret sh look'", "env"),
        ("-c 'TOKEN=a/secret env sh look'", "sh"),
        ("--description backup sh look", "backup"),
    ] {
        let shown = host.ok(&format!("dslock run job {command}")).await;
        let status: Value = serde_json::from_str(&host.read("json")).unwrap();
        assert_eq!(status["holders"][0]["description"], name);
        assert!(shown.contains(&format!("for     {name}\n")) && shown.contains("s ago)"), "{shown}");
        let row: Vec<_> = shown.split_whitespace().rev().take(2).collect();
        assert!(row[0] == name && row[1].ends_with('s') && !shown.contains("secret"), "{shown}");
    }
    host.exits(0, "dslock acquire job --ttl 720h").await.says("expires in 30d,");
    assert!(host.ok("dslock list").await.contains("(in 30d)"));
    host.exits(75, "dslock run job -n true").await.says("(in 30d)");
}

async fn check_gives_held_as_an_exit_status(target: Target) {
    let host = Host::new(target).await;
    host.ok("dslock status job --check && dslock run job dslock status job").await;
    host.exits(75, "dslock run job dslock status job --check").await;
    host.exits(9, "dslock once job dslock status job --check -E 9").await;
}

async fn watch_reports_each_change_and_outlasts_an_outage(target: Target) {
    let proxy = target.proxy();
    let host = Host::new(target).await;
    let _watch = host.through(&proxy).start("dslock status job --watch --json >seen 2>said");
    host.lines("seen", 1).await;
    let handle = host.ok("dslock acquire job").await;
    host.lines("seen", 2).await;
    host.ok(&format!("dslock renew job --handle {handle}")).await;
    proxy.take_counts();
    eventually("two more looks", async || proxy.counts().queries > 1).await;
    proxy.cut();
    assert!(host.lines("said", 1).await[0].contains("still watching"));
    host.ok("dslock release job --force").await;
    proxy.heal();
    let held = |line: &String| serde_json::from_str::<Value>(line).unwrap()["held"].clone();
    assert_eq!(host.lines("seen", 3).await.iter().map(held).collect::<Value>(), json!([false, true, false]));
}
