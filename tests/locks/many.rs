//! Many names at once.

use datastore_lock::{Client, Guard};
use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt};

use crate::support::{Action, Target, on_all_stores, on_emulators};
use crate::{LONG, secs};

async fn try_each(client: &Client, names: impl Iterator<Item = usize>) -> Vec<Guard> {
    let take = async |number| client.mutex(format!("job/{number:05}")).ttl(LONG).try_lock().await.unwrap();
    join_all(names.map(take)).await.into_iter().flatten().collect()
}

on_all_stores!(ten_thousand_locks_are_listed_in_order_by_prefix);
async fn ten_thousand_locks_are_listed_in_order_by_prefix(target: Target) {
    let client = target.client().await;
    let mut guards = vec![client.lock_all(["job", "job0", "iob/"]).ttl(LONG).lock().await.unwrap()];
    for start in (0..10_000).step_by(500) {
        guards.extend(try_each(&client, start..start + 500).await);
    }
    let names: Vec<_> = client.list("job/").map_ok(|status| status.name).try_collect().await.unwrap();
    assert!(
        names == (0..10_000).map(|number| format!("job/{number:05}")).collect::<Vec<_>>(),
        "{} names",
        names.len()
    );
    assert_eq!(client.list("job/0999").count().await, 10);
    assert_eq!(client.list("nothing").count().await, 0);
}

on_emulators!(
    busy_names_do_not_fail_their_neighbours_in_a_shared_commit,
    entity_group_mode_gets_commits_of_25_keys
);

async fn busy_names_do_not_fail_their_neighbours_in_a_shared_commit(target: Target) {
    let busy = try_each(&target.client().await, (0..500).step_by(10)).await;
    let proxy = target.proxy();
    proxy.set_delay(secs(0.01));
    let guards = try_each(&target.through(&proxy).client().await, 0..500).await;
    assert_eq!((busy.len(), guards.len()), (50, 450));
    assert!(proxy.counts().requests() < 250, "{:?}", proxy.counts());
    assert!(join_all(guards.into_iter().map(Guard::release)).await.iter().all(Result::is_ok));
}

async fn entity_group_mode_gets_commits_of_25_keys(target: Target) {
    let proxy = target.proxy();
    proxy.set_rule(|request| match request.body["mutations"].as_array() {
        Some(mutations) if mutations.len() > 25 => {
            let message = "operating on too many entity groups in a single transaction.";
            let error =
                serde_json::json!({"error": {"code": 400, "status": "INVALID_ARGUMENT", "message": message}});
            Action::Answer(400, error.to_string())
        }
        _ => Action::Pass,
    });
    assert_eq!(try_each(&target.through(&proxy).client().await, 0..200).await.len(), 200);
}
