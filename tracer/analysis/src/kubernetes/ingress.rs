//! An Ingress, and the IngressClass that names its controller.

use std::net::IpAddr;

use serde_json::Value;

use super::fields::{self, list, text};
use super::{Name, PortRef};

#[derive(Clone, Debug)]
pub struct Ingress {
    pub name: Name,
    pub class: Option<String>,
    pub routes: Vec<IngressRoute>,
    /// Where its controller says that it is served.
    pub addresses: Vec<IpAddr>,
    pub hostnames: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct IngressRoute {
    /// None for any host. It may begin with `*.`.
    pub host: Option<String>,
    pub path: String,
    pub has_tls: bool,
    /// None where the backend is another kind of object.
    pub service: Option<(Name, PortRef)>,
}

#[derive(Clone, Debug)]
pub struct IngressClass {
    pub name: String,
    /// As in `traefik.io/ingress-controller`.
    pub controller: String,
    pub is_default: bool,
}

impl Ingress {
    pub const CLASS_ANNOTATION: &str = "kubernetes.io/ingress.class";

    pub(super) fn read(manifest: &Value) -> Self {
        let (metadata, spec) = (&manifest["metadata"], &manifest["spec"]);
        let name = fields::name(metadata);
        let route = |host: Option<&str>, path: &Value, backend: &Value| {
            let (service, port) = (&backend["service"]["name"], &backend["service"]["port"]);
            let by_name = || PortRef::Name(text(&port["name"]).to_owned());
            let port = fields::port(&port["number"]).map_or_else(by_name, PortRef::Number);
            let covers =
                |tls: &Value| list(&tls["hosts"]).any(|own| host.is_some_and(|it| is_for(text(own), it)));
            IngressRoute {
                host: host.map(str::to_owned),
                path: path.as_str().filter(|path| !path.is_empty()).unwrap_or("/").to_owned(),
                has_tls: list(&spec["tls"]).any(covers),
                service: service.as_str().map(|service| (Name::new(&name.namespace, service), port)),
            }
        };
        let mut routes = Vec::new();
        for rule in list(&spec["rules"]) {
            let paths = list(&rule["http"]["paths"]);
            routes.extend(paths.map(|path| route(rule["host"].as_str(), &path["path"], &path["backend"])));
        }
        routes.extend(spec.get("defaultBackend").map(|backend| route(None, &Value::Null, backend)));
        let class =
            spec["ingressClassName"].as_str().or(metadata["annotations"][Self::CLASS_ANNOTATION].as_str());
        let (addresses, hostnames) = fields::load_balancer(manifest);
        Self { class: class.map(str::to_owned), routes, addresses, hostnames, name }
    }
}

/// A wildcard stands for one label.
fn is_for(pattern: &str, host: &str) -> bool {
    pattern == host
        || pattern.strip_prefix("*.").is_some_and(|domain| host.split_once('.').unzip().1 == Some(domain))
}

impl IngressClass {
    pub const DEFAULT_ANNOTATION: &str = "ingressclass.kubernetes.io/is-default-class";

    pub(super) fn read(manifest: &Value) -> Self {
        Self {
            name: text(&manifest["metadata"]["name"]).to_owned(),
            controller: text(&manifest["spec"]["controller"]).to_owned(),
            is_default: manifest["metadata"]["annotations"][Self::DEFAULT_ANNOTATION] == "true",
        }
    }
}
