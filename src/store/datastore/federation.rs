//! Workload identity federation and impersonation, through Google's own library.

use google_cloud_auth::credentials::{external_account, external_account_authorized_user, impersonated};

use super::tokens::{AccessToken, BoxError, SCOPE};

/// The library's credentials keep serving a token that got a 401, and never recover from an error that
/// they take for permanent. So they are built anew for each token.
pub(super) async fn token(file: serde_json::Value) -> Result<AccessToken, BoxError> {
    let credentials = match file["type"].as_str() {
        Some("impersonated_service_account") => {
            impersonated::Builder::new(file).with_scopes([SCOPE]).build_access_token_credentials()
        }
        Some("external_account_authorized_user") => {
            external_account_authorized_user::Builder::new(file).build_access_token_credentials()
        }
        // With the library's own scope, cloud-platform, which the token exchange always accepts.
        _ => external_account::Builder::new(file).build_access_token_credentials(),
    };
    Ok(AccessToken::new(credentials?.access_token().await?.token))
}
