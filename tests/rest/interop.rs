//! Entities that Google's Node.js client wrote. `tests/interop/capture.mjs` makes the fixture.

use datastore_lock::{Entity, Error, Key, Timestamp};
use serde_json::{Value, json};

use crate::support::{Target, on_emulators};

const FIXTURE: &str = include_str!("../interop/node-entities.json");

async fn stored(target: &Target, key: &Value) -> Value {
    target.call("lookup", &json!({"keys": [key]})).await.1["found"][0]["entity"].take()
}

/// Stores the fixture in the target's namespace, and returns its entities.
async fn load(target: &Target) -> Vec<Value> {
    let text =
        FIXTURE.replace("fixture-project", &target.project).replace("fixture-namespace", &target.namespace);
    // The emulators' JSON parser keeps the sign of a zero only after an underflow.
    let sent: Vec<Value> = serde_json::from_str(&text.replace(": -0.0", ": \"-1e-400\"")).unwrap();
    let mutations: Vec<_> = sent.iter().map(|entity| json!({"upsert": entity})).collect();
    let (code, reply) =
        target.call("commit", &json!({"mode": "NON_TRANSACTIONAL", "mutations": mutations})).await;
    assert_eq!(code, 200, "{reply}");
    serde_json::from_str(&text).unwrap()
}

fn keys() -> [Key; 2] {
    [Key::new("Company", "acme").child("User", i64::MAX), Key::new("User", "zoë/😀")]
}

async fn changing_one_property_leaves_all_else_as_it_was(target: Target) {
    let (client, entities) = (target.client().await, load(&target).await);
    assert_eq!(entities.len(), keys().len());
    for (key, mut expected) in keys().into_iter().zip(entities) {
        let add_points = async |tx: &datastore_lock::Transaction| {
            let mut user = tx.get(&key).await?.unwrap();
            user.set("points", user.get::<i64>("points")?.unwrap() + 10);
            tx.put(user);
            Ok::<_, Error>(())
        };
        client.mutex("points").transact(add_points).await.unwrap();
        expected["properties"]["points"]["integerValue"] = json!("42");
        // As text, because `==` does not tell the zeros apart.
        assert_eq!(format!("{:#}", stored(&target, &expected["key"]).await), format!("{expected:#}"));
    }
}

async fn its_values_read_as_what_the_program_meant(target: Target) {
    load(&target).await;
    let user = target.client().await.get(&keys()[0]).await.unwrap().unwrap();
    assert_eq!(user.get("joined").unwrap(), Some("2020-02-29T12:34:56.789Z".parse::<Timestamp>().unwrap()));
    assert_eq!(user.get("until").unwrap(), Some(Timestamp::MAX));
    assert_eq!(user.get("avatar").unwrap(), Some(vec![0_u8, 251, 255, 254]));
    assert_eq!(user.get("tags").unwrap(), Some(vec!["a".to_owned(), "b".to_owned()]));
    assert_eq!(user.get("friend").unwrap(), Some(keys()[1].clone()));
    assert_eq!(user.get("archive").unwrap(), Some(Key::new("Archive", 7).in_namespace("cold")));
    assert_eq!(user.get::<String>("nickname").unwrap(), None);
    assert!(user.get::<f64>("negativeZero").unwrap().unwrap().is_sign_negative());
    assert_eq!(user.get::<Entity>("address").unwrap().unwrap().get("floor").unwrap(), Some(3.0));
}

on_emulators!(changing_one_property_leaves_all_else_as_it_was, its_values_read_as_what_the_program_meant);
