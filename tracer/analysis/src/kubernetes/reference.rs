//! A client or a target by name, as a user types it, and the pods that the name stands for.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use super::{Name, Objects, Pod, Workload, WorkloadKind};

const FORMS: &str = "pod/NS/NAME, deploy/NS/NAME, sts/NS/NAME, ds/NS/NAME, svc/NS/NAME, ns/NAME, node/NAME, \
                     apiserver or an address";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reference {
    /// Also one pod.
    Workload(Workload),
    Namespace(String),
    Service(Name),
    Node(String),
    ApiServer,
    Address(IpAddr),
}

/// Takes kubectl's spellings too, such as `deployments.apps/shop/web`.
impl FromStr for Reference {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let malformed = || format!("expected {FORMS}");
        let Some((written, path)) = text.split_once('/') else {
            return match text.parse::<IpAddr>() {
                Ok(address) => Ok(Self::Address(address.to_canonical())),
                Err(_) if text == "apiserver" => Ok(Self::ApiServer),
                Err(_) => Err(malformed()),
            };
        };
        let names: Vec<_> = path.split('/').collect();
        let is_name = |name: &&str| {
            !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
        };
        if !names.iter().all(is_name) {
            return Err(malformed());
        }
        let namespaced = || match names[..] {
            [namespace, name] => Ok(Name::new(namespace, name)),
            [name] => Err(format!("name the namespace too, as in {written}/default/{name}")),
            _ => Err(malformed()),
        };
        let kind = written.split('.').next().unwrap_or_default().to_ascii_lowercase();
        match (kind.as_str(), &names[..]) {
            ("ns" | "namespace" | "namespaces", [name]) => Ok(Self::Namespace((*name).to_owned())),
            ("no" | "node" | "nodes", [name]) => Ok(Self::Node((*name).to_owned())),
            ("svc" | "service" | "services", _) => namespaced().map(Self::Service),
            (kind, _) => {
                let spellings = [if kind == "po" { "pod" } else { kind }, kind.trim_end_matches('s')];
                let kind = spellings.into_iter().find_map(WorkloadKind::parse).ok_or_else(malformed)?;
                Ok(Self::Workload(Workload { kind, name: namespaced()? }))
            }
        }
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Workload(workload) => workload.fmt(f),
            Self::Namespace(name) => write!(f, "ns/{name}"),
            Self::Service(name) => write!(f, "svc/{name}"),
            Self::Node(name) => write!(f, "node/{name}"),
            Self::ApiServer => f.write_str("apiserver"),
            Self::Address(address) => address.fmt(f),
        }
    }
}

impl Reference {
    /// Whether a reference may begin with this, as with `deploy` or `deployments.apps`.
    pub fn is_kind(written: &str) -> bool {
        ["a", "a/b"].iter().any(|path| format!("{written}/{path}").parse::<Self>().is_ok())
    }

    /// Of a workload, a namespace or an address, those that have not finished.
    pub fn pods<'a>(&self, objects: &'a Objects) -> Vec<&'a Pod> {
        match self {
            Self::Workload(workload) => workload.pods(objects),
            Self::Namespace(name) => objects.pods_in(name).collect(),
            Self::Address(address) => objects.pod_at(*address).into_iter().collect(),
            _ => Vec::new(),
        }
    }

    /// Says that the objects lack it, and names the nearest that they have.
    pub fn not_found(&self, objects: &Objects) -> String {
        let missing = match self {
            Self::Workload(Workload { kind: WorkloadKind::Pod, .. }) | Self::Service(_) | Self::Node(_) => {
                "no"
            }
            _ => "no pod of",
        };
        format!("there is {missing} {self}{}", self.suggestion(objects))
    }

    fn suggestion(&self, objects: &Objects) -> String {
        let workloads: BTreeSet<_> = objects.pods().map(Workload::of).collect();
        let others: Vec<Self> = match self {
            Self::Node(_) => objects.nodes().map(|node| Self::Node(node.name.clone())).collect(),
            Self::Namespace(_) => {
                workloads.into_iter().map(|it| Self::Namespace(it.name.namespace)).collect()
            }
            _ => {
                let pods =
                    objects.pods().map(|pod| Workload { kind: WorkloadKind::Pod, name: pod.name.clone() });
                let services = objects.services().map(|service| Self::Service(service.name.clone()));
                let services = services.filter(|_| matches!(self, Self::Service(_)));
                services.chain(workloads.into_iter().chain(pods).map(Self::Workload)).collect()
            }
        };
        suggestion(&self.to_string(), others.iter().map(Self::to_string))
    }
}

/// As in `; did you mean svc/shop/web?`, or empty if none of the others is near.
pub fn suggestion(asked: &str, others: impl IntoIterator<Item = String>) -> String {
    let near = others.into_iter().filter_map(|other| Some((distance(asked, &other)?, other)));
    let nearest = near.min_by_key(|(distance, _)| *distance);
    nearest.map(|(_, other)| format!("; did you mean {other}?")).unwrap_or_default()
}

/// Between two of `KIND/NAMESPACE/NAME`. None where the names are too different for a slip.
fn distance(asked: &str, other: &str) -> Option<usize> {
    let (name, other_name) = (asked.rsplit('/').next()?, other.rsplit('/').next()?);
    let typos = strsim::damerau_levenshtein(name, other_name);
    let is_part = other_name.contains(name) || name.starts_with(&format!("{other_name}-"));
    if typos > 1 + name.len() / 4 && !is_part {
        return None;
    }
    let other_parts = asked.split('/').zip(other.split('/')).filter(|(own, other)| own != other).count();
    Some(typos.min(3) + other_parts)
}
