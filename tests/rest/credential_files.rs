//! Each type of credentials file, against a token server on loopback.
//!
//! The endpoint is always plain HTTP, for which a client never turns to a metadata server.

use std::assert_matches;
use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE;
use datastore_lock::{Client, Error};
use serde_json::{Value, json};
use tokio_rustls::rustls::crypto::CryptoProvider;

use crate::mock::{Mock, Seen, datastore, error, lock_and_release, reply};
use crate::{fails, in_own_process};

const SCOPE: &str = "https://www.googleapis.com/auth/datastore";
const GCLOUD_FILE: &str = ".config/gcloud/application_default_credentials.json";

/// Grants `oauth-1`, `oauth-2` and so on, and for each of those an `impersonated-` one.
async fn token_server() -> Mock {
    let count = AtomicUsize::new(1);
    Mock::start(move |seen| {
        if seen.path.ends_with(":generateAccessToken") {
            let token = format!("impersonated-{}", seen.token());
            return reply(200, json!({"accessToken": token, "expireTime": "2999-01-01T00:00:00Z"}));
        }
        let grant = json!({
            "access_token": format!("oauth-{}", count.fetch_add(1, Ordering::Relaxed)),
            "issued_token_type": "urn:ietf:params:oauth:token-type:access_token",
            "token_type": "Bearer",
            "expires_in": 3600,
        });
        reply(200, grant)
    })
    .await
}

fn save(path: &Path, content: impl ToString) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content.to_string()).unwrap();
}

fn user(token_server: &str, quota_project: &str) -> Value {
    json!({
        "type": "authorized_user",
        "client_id": "gcloud",
        "client_secret": "hush-client",
        "refresh_token": "hush-refresh",
        "token_uri": format!("{token_server}/token"),
        "quota_project_id": quota_project,
    })
}

async fn build_with(file: impl ToString, store: &Mock) -> Result<Client, Error> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("credentials.json");
    save(&path, file);
    store.builder().credentials_file(path).build().await
}

/// Takes a lock on a server that turns the first token down, and returns the two requests of the acquire.
async fn acquire_with(file: Value) -> [Seen; 2] {
    let store = datastore();
    let mock = Mock::start(move |seen| match seen.token().ends_with("oauth-1") {
        true => error(401, "UNAUTHENTICATED", "revoked"),
        false => store(seen),
    })
    .await;
    lock_and_release(&build_with(file, &mock).await.unwrap()).await;
    assert!(CryptoProvider::get_default().is_none(), "the default is the application's to install");
    let [first, second, _release] = mock.take_seen().try_into().unwrap();
    [first, second]
}

#[tokio::test]
async fn a_service_account_key_is_traded_for_tokens() {
    let server = token_server().await;
    let key = json!({
        "type": "service_account",
        "client_email": "locks@shop.iam.gserviceaccount.com",
        "private_key": rcgen::KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap().serialize_pem(),
        "token_uri": format!("{}/token", server.url),
    });
    let requests = acquire_with(key).await;
    assert_eq!(requests.each_ref().map(Seen::token), ["oauth-1", "oauth-2"]);
    assert_eq!(requests[1].header("x-goog-user-project"), None);

    let form = server.take_seen().remove(0).body.replace("%3D", "=");
    let claims = URL_SAFE.decode(form.split('.').nth(1).unwrap()).unwrap();
    let claims: Value = serde_json::from_slice(&claims).unwrap();
    assert_eq!([&claims["iss"], &claims["scope"]], ["locks@shop.iam.gserviceaccount.com", SCOPE]);
}

#[tokio::test]
async fn a_saved_login_is_traded_for_tokens_and_names_the_quota_project() {
    let server = token_server().await;
    let requests = acquire_with(user(&server.url, "payer")).await;
    assert_eq!(requests.each_ref().map(Seen::token), ["oauth-1", "oauth-2"]);
    assert_eq!(requests[1].header("x-goog-user-project"), Some("payer"));
    let grant = server.take_seen()[0].json();
    assert_eq!([&grant["grant_type"], &grant["refresh_token"]], ["refresh_token", "hush-refresh"]);
}

#[cfg(feature = "federation")]
#[tokio::test]
async fn federation_and_impersonation_are_traded_for_tokens() {
    let name = "credential_files::federation_and_impersonation_are_traded_for_tokens";
    // Google's library would follow the developer's proxy settings.
    let Some(folder) = in_own_process(name, &[]) else { return };
    save(&folder.join("oidc"), "pipeline-jwt");
    let impersonation = |server: &Mock| {
        format!("{}/v1/projects/-/serviceAccounts/locks@shop:generateAccessToken", server.url)
    };
    let federated = |server: &Mock| {
        json!({
            "type": "external_account",
            "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/ci/providers/ci",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": format!("{}/v1/token", server.url),
            "credential_source": {"file": folder.join("oidc")},
        })
    };

    let server = token_server().await;
    assert_eq!(acquire_with(federated(&server)).await.each_ref().map(Seen::token), ["oauth-1", "oauth-2"]);
    assert!(server.take_seen()[0].body.contains("subject_token=pipeline-jwt"));

    let impersonated = ["impersonated-oauth-1", "impersonated-oauth-2"];
    let server = token_server().await;
    let mut file = federated(&server);
    file["service_account_impersonation_url"] = impersonation(&server).into();
    assert_eq!(acquire_with(file).await.each_ref().map(Seen::token), impersonated);

    let server = token_server().await;
    let file = json!({
        "type": "impersonated_service_account",
        "service_account_impersonation_url": impersonation(&server),
        "source_credentials": user(&server.url, "payer"),
    });
    assert_eq!(acquire_with(file).await.each_ref().map(Seen::token), impersonated);
    assert_eq!(server.take_seen()[1].json()["scope"], json!([SCOPE]));

    let server = token_server().await;
    let mut file = user(&server.url, "payer");
    file["type"] = "external_account_authorized_user".into();
    file["token_url"] = file["token_uri"].take();
    assert_eq!(acquire_with(file).await.each_ref().map(Seen::token), ["oauth-1", "oauth-2"]);
}

#[tokio::test]
async fn an_unusable_file_is_named_and_its_secrets_are_not() {
    let store = Mock::start(datastore()).await;
    let expired =
        Mock::start(|_| reply(400, json!({"error": "invalid_grant", "error_description": "Expired."}))).await;
    let bad_key = json!({"type": "service_account", "client_email": "a", "private_key": "hush", "token_uri": expired.url});
    // Not loopback by its name, yet a request to it would not leave this machine.
    let in_the_clear = user("http://0.0.0.0:1", "");
    let nested = json!({"type": "impersonated_service_account", "source_credentials": in_the_clear});
    for (file, cause) in [
        (json!("hush"), "line 1"),
        (json!({"installed": {"client_secret": "hush"}}), "missing field `type`"),
        (json!({"type": "magic"}), "\"magic\" is not supported"),
        (json!({"type": "authorized_user", "client_secret": "hush"}), "missing field `client_id`"),
        (bad_key, "RSA key"),
        (user(&expired.url, ""), "invalid_grant: Expired."),
        (in_the_clear, "plain HTTP"),
        (nested, "plain HTTP"),
    ] {
        let error = fails(build_with(file, &store).await, &["credentials.json", cause]);
        assert_matches!(&error, Error::Credentials(message) if !message.contains("hush"));
    }
    let key_for_a_path = store.builder().credentials_file(user("", "").to_string());
    assert!(!fails(key_for_a_path.build().await, &["give its path"]).to_string().contains("hush"));
    assert!(store.take_seen().is_empty());
}

/// Builds a client that has been told nothing of credentials, and returns the quota project that it sends.
async fn discovered() -> Result<String, Error> {
    let store = Mock::start(datastore()).await;
    Client::builder().project("shop").endpoint(&store.url).build().await?.status("job").await?;
    Ok(store.take_seen()[0].header("x-goog-user-project").unwrap().to_owned())
}

#[tokio::test]
async fn the_named_file_is_used_or_nothing_is() {
    let variable = [("GOOGLE_APPLICATION_CREDENTIALS", "{}/named.json")];
    let Some(home) = in_own_process("credential_files::the_named_file_is_used_or_nothing_is", &variable)
    else {
        return;
    };
    let server = token_server().await;
    save(&home.join(GCLOUD_FILE), user(&server.url, "from-gcloud"));
    assert_matches!(fails(discovered().await, &["named.json"]), Error::Credentials(_));
    assert!(server.take_seen().is_empty());

    save(&home.join("named.json"), format!("\u{feff}{}\r\n", user(&server.url, "from-variable")));
    assert_eq!(discovered().await.unwrap(), "from-variable");
}

#[tokio::test]
async fn without_a_named_file_the_saved_login_is_used() {
    let variable = [("GOOGLE_APPLICATION_CREDENTIALS", "")];
    let name = "credential_files::without_a_named_file_the_saved_login_is_used";
    let Some(home) = in_own_process(name, &variable) else { return };
    let remedies =
        ["no credentials", "application-default login", "GOOGLE_APPLICATION_CREDENTIALS", "EMULATOR_HOST"];
    assert_matches!(fails(discovered().await, &remedies), Error::Credentials(_));

    let server = token_server().await;
    save(&home.join(GCLOUD_FILE), user(&server.url, "from-gcloud"));
    assert_eq!(discovered().await.unwrap(), "from-gcloud");
}

#[tokio::test]
async fn the_saved_login_moves_with_gclouds_configuration() {
    let name = "credential_files::the_saved_login_moves_with_gclouds_configuration";
    let Some(home) = in_own_process(name, &[("CLOUDSDK_CONFIG", "{}/moved")]) else { return };
    let server = token_server().await;
    save(&home.join(GCLOUD_FILE), user(&server.url, "usual"));
    save(&home.join("moved/application_default_credentials.json"), user(&server.url, "moved"));
    assert_eq!(discovered().await.unwrap(), "moved");
}
