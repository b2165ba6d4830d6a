//! What the user asks to check, and from where, as typed on the command line.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use podpath_analysis::kubernetes::Name;

const TARGETS: &str = "metrics, dns, cluster, pod/NS/NAME[:PORT], svc/NS/NAME[:PORT], apiservice/NAME, \
                       webhook/NAME, node/NAME:PORT or ADDR:PORT (IPv6: [ADDR]:PORT)";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Metrics,
    Dns,
    Cluster,
    Pod(Name, Option<PortRef>),
    Service(Name, Option<PortRef>),
    ApiService(String),
    Webhook(String),
    Node(String, u16),
    Address(SocketAddr),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PortRef {
    Number(u16),
    Name(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    ApiServer,
    Node(String),
    Pod(Name),
}

impl PortRef {
    pub fn is(&self, number: u16, name: &str) -> bool {
        match self {
            Self::Number(wanted) => *wanted == number,
            Self::Name(wanted) => wanted == name,
        }
    }
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some((kind, rest)) = text.split_once('/') else {
            return match text {
                "metrics" => Ok(Self::Metrics),
                "dns" => Ok(Self::Dns),
                "cluster" => Ok(Self::Cluster),
                _ => address(text).map(Self::Address),
            };
        };
        let (path, port) = rest.split_once(':').map_or((rest, None), |(path, port)| (path, Some(port)));
        let port = port.map(str::parse).transpose()?;
        match (kind, port) {
            ("pod" | "pods" | "po", port) => Ok(Self::Pod(namespaced(kind, path)?, port)),
            ("svc" | "service" | "services", port) => Ok(Self::Service(namespaced(kind, path)?, port)),
            ("apiservice" | "apiservices", None) => Ok(Self::ApiService(name(path)?)),
            ("webhook" | "webhooks", None) => Ok(Self::Webhook(name(path)?)),
            ("node" | "nodes" | "no", Some(PortRef::Number(port))) => Ok(Self::Node(name(path)?, port)),
            ("node" | "nodes" | "no", _) => {
                Err(format!("a node needs a port number, as in node/{path}:10250"))
            }
            _ => Err(format!("a target is one of {TARGETS}")),
        }
    }
}

impl FromStr for PortRef {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains(|c: char| c.is_ascii_alphabetic()) {
            return name(text).map(Self::Name);
        }
        let number = text.parse().ok().filter(|&number| number != 0);
        number.map(Self::Number).ok_or_else(|| "a port is a number from 1 to 65535, or its name".to_owned())
    }
}

impl FromStr for Source {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once('/') {
            None if text == "apiserver" => Ok(Self::ApiServer),
            Some(("node" | "nodes" | "no", path)) => name(path).map(Self::Node),
            Some((kind @ ("pod" | "pods" | "po"), path)) => namespaced(kind, path).map(Self::Pod),
            _ => Err("a client is apiserver, node/NAME or pod/NS/NAME".to_owned()),
        }
    }
}

fn address(text: &str) -> Result<SocketAddr, String> {
    match (text.parse::<SocketAddr>(), text.parse::<IpAddr>()) {
        (Ok(address), _) if address.port() == 0 => Err("a port is a number from 1 to 65535".to_owned()),
        (Ok(address), _) if address.ip().is_unspecified() || address.ip().is_multicast() => {
            Err("that is not the address of one server".to_owned())
        }
        (Ok(address), _) => Ok(SocketAddr::new(address.ip().to_canonical(), address.port())),
        (_, Ok(bare)) => Err(format!("an address needs a port, as in {}", SocketAddr::new(bare, 443))),
        _ => Err(format!("a target is one of {TARGETS}")),
    }
}

fn namespaced(kind: &str, path: &str) -> Result<Name, String> {
    let Some((namespace, object)) = path.split_once('/') else {
        return Err(format!("name the namespace too, as in {kind}/default/{path}"));
    };
    Ok(Name { namespace: name(namespace)?, name: name(object)? })
}

/// A name goes into the API's paths, so it must have no other characters.
pub fn name(text: &str) -> Result<String, String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    let valid = text.starts_with(|c: char| c.is_ascii_alphanumeric()) && text.chars().all(allowed);
    if valid { Ok(text.to_owned()) } else { Err(format!("{text:?} is not a Kubernetes name")) }
}

impl fmt::Display for PortRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix =
            |port: &Option<PortRef>| port.as_ref().map(|port| format!(":{port}")).unwrap_or_default();
        match self {
            Self::Metrics => f.write_str("metrics"),
            Self::Dns => f.write_str("dns"),
            Self::Cluster => f.write_str("cluster"),
            Self::Pod(name, port) => write!(f, "pod/{name}{}", suffix(port)),
            Self::Service(name, port) => write!(f, "svc/{name}{}", suffix(port)),
            Self::ApiService(name) => write!(f, "apiservice/{name}"),
            Self::Webhook(name) => write!(f, "webhook/{name}"),
            Self::Node(name, port) => write!(f, "node/{name}:{port}"),
            Self::Address(address) => address.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_reads_back_as_it_was_typed() {
        let forms = "metrics dns cluster pod/a/b pod/a/b:80 svc/a/b:https apiservice/v1.x.io webhook/w.x.io \
                     node/n-1:10250 10.0.0.1:53 [fd00::1]:443";
        for form in forms.split_whitespace() {
            assert_eq!(form.parse::<Target>().unwrap().to_string(), form);
        }
    }

    #[test]
    fn a_near_miss_is_told_what_is_missing() {
        let misses = [
            ("pod/web", "pod/default/web"),
            ("node/n", "node/n:10250"),
            ("fd00::1", "[fd00::1]:443"),
            ("svc/a/b:70000", "1 to 65535"),
            ("svc/a/../b", "not a Kubernetes name"),
            ("0.0.0.0:80", "one server"),
            ("deploy/a/b", "one of metrics"),
        ];
        for (typed, hint) in misses {
            let error = typed.parse::<Target>().unwrap_err();
            assert!(error.contains(hint), "{typed}: {error}");
        }
    }
}
