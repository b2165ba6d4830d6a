//! Calls to the API server, as JSON on fixed paths. Discovery fails while an APIService is down, so it is never used.

use std::fmt;
use std::time::Duration;

use http::{Method, Request};
use kube::Client;
use serde_json::Value;

use super::kubeconfig::ClientConfig;

pub const RBAC_ADVICE: &str = "deploy/rbac.yaml has the rights that podpath needs; --ssh needs none.";
const PAGE: usize = 500;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(8);
/// An admission webhook may take 30 seconds to fail, and its failure is worth waiting for.
const CALL_TIMEOUT: Duration = Duration::from_secs(35);

/// A kind of object, and where the API serves it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resource {
    pub kind: &'static str,
    pub group: &'static str,
    pub version: &'static str,
    pub plural: &'static str,
}

impl Resource {
    pub const NODES: Self = Self::new("Node", "", "nodes");
    pub const NAMESPACES: Self = Self::new("Namespace", "", "namespaces");
    pub const PODS: Self = Self::new("Pod", "", "pods");
    pub const SERVICES: Self = Self::new("Service", "", "services");
    pub const CONFIG_MAPS: Self = Self::new("ConfigMap", "", "configmaps");
    pub const SERVICE_ACCOUNTS: Self = Self::new("ServiceAccount", "", "serviceaccounts");
    pub const SLICES: Self = Self::new("EndpointSlice", "discovery.k8s.io", "endpointslices");
    pub const POLICIES: Self = Self::new("NetworkPolicy", "networking.k8s.io", "networkpolicies");
    pub const INGRESSES: Self = Self::new("Ingress", "networking.k8s.io", "ingresses");
    pub const INGRESS_CLASSES: Self = Self::new("IngressClass", "networking.k8s.io", "ingressclasses");
    pub const API_SERVICES: Self = Self::new("APIService", "apiregistration.k8s.io", "apiservices");
    pub const ROLES: Self = Self::new("Role", "rbac.authorization.k8s.io", "roles");
    pub const ROLE_BINDINGS: Self = Self::new("RoleBinding", "rbac.authorization.k8s.io", "rolebindings");
    pub const ACCESS_REVIEWS: Self =
        Self::new("SelfSubjectAccessReview", "authorization.k8s.io", "selfsubjectaccessreviews");
    pub const VALIDATING_WEBHOOKS: Self = Self::new(
        "ValidatingWebhookConfiguration",
        "admissionregistration.k8s.io",
        "validatingwebhookconfigurations",
    );
    pub const MUTATING_WEBHOOKS: Self = Self::new(
        "MutatingWebhookConfiguration",
        "admissionregistration.k8s.io",
        "mutatingwebhookconfigurations",
    );

    pub const fn new(kind: &'static str, group: &'static str, plural: &'static str) -> Self {
        Self { kind, group, version: "v1", plural }
    }

    pub const fn at(self, version: &'static str) -> Self {
        Self { version, ..self }
    }

    pub fn api_version(self) -> String {
        if self.group.is_empty() {
            self.version.to_owned()
        } else {
            format!("{}/{}", self.group, self.version)
        }
    }

    /// The collection's path, in one namespace or across all.
    pub fn path(self, namespace: Option<&str>) -> String {
        let root = if self.group.is_empty() { "api" } else { "apis" };
        let scope = namespace.map(|namespace| format!("namespaces/{namespace}/")).unwrap_or_default();
        format!("/{root}/{}/{scope}{}", self.api_version(), self.plural)
    }
}

#[derive(Debug)]
pub enum ApiError {
    /// The server answered, with this HTTP status and message.
    Refused(u16, String),
    Unreachable(String),
}

/// What refused a call. The API server has no field for it, so [`ApiError::refused_by`] reads its message.
#[derive(Debug, PartialEq, Eq)]
pub enum RefusedBy<'a> {
    Rbac,
    PodSecurity,
    Webhook(&'a str),
    UnreachableWebhook(&'a str),
}

impl ApiError {
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Refused(404, _))
    }

    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::Refused(500.., _))
    }

    pub fn refused_by(&self) -> Option<RefusedBy<'_>> {
        let Self::Refused(code, message) = self else { return None };
        let quoted_after = |lead| Some(message.split_once(lead)?.1.split_once('"')?.0);
        if message.contains("violates PodSecurity") {
            Some(RefusedBy::PodSecurity)
        } else if let Some(name) = quoted_after("failed calling webhook \"") {
            Some(RefusedBy::UnreachableWebhook(name))
        } else if let Some(name) = quoted_after("admission webhook \"") {
            Some(RefusedBy::Webhook(name))
        } else {
            (*code == 403 && message.contains("in API group")).then_some(RefusedBy::Rbac)
        }
    }
}

impl std::error::Error for ApiError {}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(401, _) => {
                f.write_str("the API server rejected the kubeconfig's credentials; renew them")
            }
            Self::Refused(code, message) => write!(f, "{} (HTTP {code})", message.trim()),
            Self::Unreachable(why) => write!(f, "the API server does not answer: {why}"),
        }
    }
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => {
                Self::Refused(status.code, status.message.chars().take(2000).collect())
            }
            kube::Error::Auth(error) => Self::Unreachable(format!("could not get its credentials: {error}")),
            // Each layer repeats the one below it.
            other => Self::Unreachable(anyhow::Error::new(other).root_cause().to_string()),
        }
    }
}

#[derive(Clone)]
pub struct Api {
    pub client: Client,
    /// The server, and the proxy that leads there, for a message.
    pub url: String,
    pub rancher_advice: Option<String>,
}

impl Api {
    pub fn new(
        ClientConfig { mut config, rancher_advice, proxy_source }: ClientConfig,
    ) -> Result<Self, ApiError> {
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        // The built-in retries would hide an outage that podpath should report.
        config.default_retry = false;
        let through =
            proxy_source.map(|source| format!(" (through the proxy in {source})")).unwrap_or_default();
        let url = format!("{}{through}", config.cluster_url);
        Ok(Self { client: Client::try_from(config)?, url, rancher_advice })
    }

    pub async fn get(&self, path: &str) -> Result<Value, ApiError> {
        self.call(Method::GET, path, None).await
    }

    pub async fn create(&self, path: &str, object: &Value) -> Result<Value, ApiError> {
        self.call(Method::POST, path, Some(object)).await
    }

    pub async fn merge(&self, path: &str, patch: &Value) -> Result<Value, ApiError> {
        self.call(Method::PATCH, path, Some(patch)).await
    }

    /// Without a grace period, so that the object goes even where no kubelet answers for it.
    pub async fn delete(&self, path: &str) -> Result<(), ApiError> {
        match self.call(Method::DELETE, &format!("{path}?gracePeriodSeconds=0"), None).await {
            Err(error) if !error.is_not_found() => Err(error),
            _ => Ok(()),
        }
    }

    /// Reads a collection page by page. `keep` reduces each object before the next page is asked for.
    pub async fn list<T>(
        &self,
        path: &str,
        label: Option<&str>,
        mut keep: impl FnMut(Value) -> T,
    ) -> Result<Vec<T>, ApiError> {
        let selector = label.map(|label| format!("&labelSelector={}", escape(label))).unwrap_or_default();
        let (mut kept, mut continuation) = (Vec::new(), String::new());
        loop {
            let mut page = self.get(&format!("{path}?limit={PAGE}{selector}{continuation}")).await?;
            if let Some(Value::Array(items)) = page.get_mut("items").map(Value::take) {
                kept.extend(items.into_iter().map(&mut keep));
            }
            match page.pointer("/metadata/continue").and_then(Value::as_str) {
                None | Some("") => return Ok(kept),
                Some(token) => continuation = format!("&continue={}", escape(token)),
            }
        }
    }

    async fn call(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value, ApiError> {
        let kind = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let body = body.map(|body| body.to_string().into_bytes()).unwrap_or_default();
        let attempts = async {
            loop {
                let request = Request::builder().method(&method).uri(path).header("content-type", kind);
                let request = request.body(body.clone()).map_err(kube::Error::HttpError)?;
                match self.client.request::<Value>(request).await.map_err(ApiError::from) {
                    // Priority and fairness: the server asks for a retry.
                    Err(ApiError::Refused(429, _)) => tokio::time::sleep(Duration::from_secs(1)).await,
                    result => return result,
                }
            }
        };
        let timed_out =
            || Err(ApiError::Unreachable(format!("no result within {} s", CALL_TIMEOUT.as_secs())));
        tokio::time::timeout(CALL_TIMEOUT, attempts).await.unwrap_or_else(|_| timed_out())
    }
}

fn escape(text: &str) -> String {
    let escaped = |byte: u8| match byte {
        b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    text.bytes().map(escaped).collect()
}

/// The string at a JSON pointer. Where there is none, it is empty.
pub fn text<'a>(object: &'a Value, pointer: &str) -> &'a str {
    object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}
