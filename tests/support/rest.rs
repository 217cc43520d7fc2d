//! Datastore's REST API without the library, as a service in another language would use it.
//!
//! Properties are in Datastore's own JSON: `json!({"description": {"stringValue": "text"}})`.

use std::{sync::LazyLock, time::Duration};

use serde_json::{Value, json};

use super::Target;

// No connection is kept, because each belongs to the runtime of the test that opened it.
static HTTP: LazyLock<reqwest::Client> = LazyLock::new(|| {
    reqwest::Client::builder()
        .no_proxy()
        .pool_max_idle_per_host(0)
        .timeout(Duration::from_secs(60))
        .build()
        .unwrap()
});

impl Target {
    /// The key of this kind and name in the target's namespace.
    pub fn key(&self, kind: &str, name: &str) -> Value {
        json!({
            "partitionId": {"projectId": self.project, "namespaceId": self.namespace},
            "path": [{"kind": kind, "name": name}],
        })
    }

    /// Inserts an entity. Returns `false` if it exists already.
    pub async fn insert(&self, kind: &str, name: &str, properties: Value) -> bool {
        let entity = json!({"key": self.key(kind, name), "properties": properties});
        let (status, reply) = self.mutate(json!({"insert": entity})).await;
        assert!(status == 200 || reply["error"]["status"] == "ALREADY_EXISTS", "insert: {status} {reply}");
        status == 200
    }

    /// Writes an entity, whatever is there.
    pub async fn overwrite(&self, kind: &str, name: &str, properties: Value) {
        let entity = json!({"key": self.key(kind, name), "properties": properties});
        let (status, reply) = self.mutate(json!({"upsert": entity})).await;
        assert_eq!(status, 200, "overwrite: {reply}");
    }

    /// Deletes an entity, whatever is there.
    pub async fn delete(&self, kind: &str, name: &str) {
        let (status, reply) = self.mutate(json!({"delete": self.key(kind, name)})).await;
        assert_eq!(status, 200, "delete: {reply}");
    }

    /// An entity's properties, if it exists.
    pub async fn read(&self, kind: &str, name: &str) -> Option<Value> {
        let found = self.lookup(kind, name).await?;
        Some(found["entity"].get("properties").cloned().unwrap_or_else(|| json!({})))
    }

    /// The whole result for an entity, if it exists: `entity`, `version` and any times.
    pub async fn lookup(&self, kind: &str, name: &str) -> Option<Value> {
        let (status, reply) = self.call("lookup", &json!({"keys": [self.key(kind, name)]})).await;
        assert_eq!(status, 200, "lookup: {reply}");
        reply["found"].get(0).cloned()
    }

    /// Calls any method, and returns the HTTP status and the reply. Panics if no reply comes.
    pub async fn call(&self, method: &str, body: &Value) -> (u16, Value) {
        self.try_call(method, body).await.unwrap_or_else(|error| panic!("{method}: {error:?}"))
    }

    /// As `call`, for requests that may get no reply. A reply that is not JSON comes as a string.
    pub async fn try_call(&self, method: &str, body: &Value) -> reqwest::Result<(u16, Value)> {
        let path = format!("v1/projects/{}:{method}", self.project);
        let request = match self.emulator() {
            Some(host) => HTTP.post(format!("http://{host}/{path}")),
            None => HTTP.post(format!("https://datastore.googleapis.com/{path}")).bearer_auth(token().await),
        };
        let reply = request.header("content-type", "application/json").body(body.to_string()).send().await?;
        let status = reply.status().as_u16();
        let text = reply.text().await?;
        Ok((status, serde_json::from_str(&text).unwrap_or(Value::String(text))))
    }

    async fn mutate(&self, mutation: Value) -> (u16, Value) {
        self.call("commit", &json!({"mode": "NON_TRANSACTIONAL", "mutations": [mutation]})).await
    }
}

async fn token() -> String {
    let provider = gcp_auth::provider().await.expect("credentials for DSLOCK_TEST_PROJECT");
    let token = provider.token(&["https://www.googleapis.com/auth/datastore"]).await;
    token.expect("a token for DSLOCK_TEST_PROJECT").as_str().to_owned()
}
