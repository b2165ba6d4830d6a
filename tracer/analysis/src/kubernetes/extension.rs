//! The servers that the API server calls: APIServices and admission webhooks.

use serde_json::Value;

use super::Name;
use super::fields::{self, list, text};

const DEFAULT_PORT: u16 = 443;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ExtensionServer {
    Service(Name, u16),
    /// Without its path, which may hold a secret.
    Url(String),
}

#[derive(Clone, Debug)]
pub struct ApiService {
    pub name: String,
    /// None where the API server serves it itself.
    pub server: Option<ExtensionServer>,
    /// The reason, where the API server reports it as unavailable.
    pub unavailable: Option<String>,
    /// PEM in base64. Without one, the API server uses its system's authorities.
    pub ca_bundle: Option<String>,
    pub skips_verification: bool,
}

#[derive(Clone, Debug)]
pub struct WebhookConfiguration {
    pub name: String,
    /// A mutating and a validating configuration often have the same name.
    pub mutating: bool,
    pub webhooks: Vec<Webhook>,
}

#[derive(Clone, Debug)]
pub struct Webhook {
    pub name: String,
    pub server: ExtensionServer,
    pub ca_bundle: Option<String>,
}

impl ExtensionServer {
    fn service(reference: &Value) -> Self {
        Self::Service(fields::name(reference), fields::port(&reference["port"]).unwrap_or(DEFAULT_PORT))
    }
}

impl ApiService {
    pub(super) fn read(manifest: &Value) -> Self {
        let failing =
            fields::condition(manifest, "Available").filter(|available| available["status"] != "True");
        Self {
            name: text(&manifest["metadata"]["name"]).to_owned(),
            server: manifest["spec"].get("service").map(ExtensionServer::service),
            unavailable: failing.map(|available| text(&available["reason"]).to_owned()),
            ca_bundle: ca_bundle(&manifest["spec"]),
            skips_verification: manifest["spec"]["insecureSkipTLSVerify"] == true,
        }
    }
}

fn ca_bundle(holder: &Value) -> Option<String> {
    holder["caBundle"].as_str().filter(|bundle| !bundle.is_empty()).map(str::to_owned)
}

impl WebhookConfiguration {
    pub(super) fn read(manifest: &Value, mutating: bool) -> Self {
        let webhooks = list(&manifest["webhooks"]).map(Webhook::read).collect();
        Self { name: text(&manifest["metadata"]["name"]).to_owned(), mutating, webhooks }
    }
}

impl Webhook {
    fn read(webhook: &Value) -> Self {
        let config = &webhook["clientConfig"];
        let server = match config.get("service") {
            Some(reference) => ExtensionServer::service(reference),
            None => ExtensionServer::Url(url_without_path(text(&config["url"]))),
        };
        Self { name: text(&webhook["name"]).to_owned(), server, ca_bundle: ca_bundle(config) }
    }
}

/// The scheme and the host. Kubernetes allows no user, query or fragment in a webhook's URL.
pub fn url_without_path(url: &str) -> String {
    url.split('/').take(3).collect::<Vec<_>>().join("/")
}
