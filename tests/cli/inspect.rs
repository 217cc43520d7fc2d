//! `status` and `list`.

use serde_json::{Value, json};

use crate::host::Host;
use crate::support::{Target, on_emulators};

on_emulators!(
    status_shows_holders_and_waiters,
    other_peoples_text_is_escaped,
    a_foreign_lock_is_shown_and_respected,
    a_listing_spans_pages_and_survives_a_closed_pipe,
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
