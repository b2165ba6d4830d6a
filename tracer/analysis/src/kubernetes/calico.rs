//! Calico's kinds that are no policies, but bear on what policies do.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use podpath_recording::Proto;
use serde::Deserialize;
use serde_json::Value;

use super::fields::{self, list, text, typed};
use super::policy::DEFAULT_TIER;
use super::{Labels, Tunnel};

pub const ADMIN_TIER: &str = "adminnetworkpolicy";
pub const BASELINE_ADMIN_TIER: &str = "baselineadminnetworkpolicy";
pub const KUBE_ADMIN_TIER: &str = "kube-admin";
pub const KUBE_BASELINE_TIER: &str = "kube-baseline";
const DEFAULT_TIER_ORDER: f64 = 1e6;

#[derive(Clone, Debug)]
pub enum CalicoObject {
    Tier(Tier),
    HostEndpoint(HostEndpoint),
    NetworkSet(NetworkSet),
    IpPool(IpPool),
    FelixConfiguration(FelixConfiguration),
    /// ClusterInformation.
    Version(Option<CalicoVersion>),
}

impl CalicoObject {
    pub(super) fn read(kind: &str, manifest: &Value) -> serde_json::Result<Option<Self>> {
        let (metadata, spec) = (&manifest["metadata"], &manifest["spec"]);
        let name = text(&metadata["name"]).to_owned();
        Ok(Some(match kind {
            "Tier" => Self::Tier(Tier {
                name,
                order: typed::<Option<f64>>(&spec["order"])?.unwrap_or(DEFAULT_TIER_ORDER),
                passes: spec["defaultAction"] == "Pass",
            }),
            "HostEndpoint" => Self::HostEndpoint(HostEndpoint {
                name,
                node: text(&spec["node"]).to_owned(),
                interface: text(&spec["interfaceName"]).to_owned(),
                addresses: fields::addresses(list(&spec["expectedIPs"])),
                labels: typed(&metadata["labels"])?,
                profiles: typed(&spec["profiles"])?,
                ports: typed(&spec["ports"])?,
            }),
            "NetworkSet" | "GlobalNetworkSet" => Self::NetworkSet(NetworkSet {
                namespace: (kind == "NetworkSet").then(|| fields::name(metadata).namespace),
                name,
                labels: typed(&metadata["labels"])?,
                nets: typed::<Vec<Net>>(&spec["nets"])?.into_iter().map(|net| net.0).collect(),
            }),
            "IPPool" => Self::IpPool(IpPool::read(name, spec)?),
            "FelixConfiguration" => Self::FelixConfiguration(FelixConfiguration { name, ..typed(spec)? }),
            "ClusterInformation" => Self::Version(CalicoVersion::parse(text(&spec["calicoVersion"]))),
            _ => return Ok(None),
        }))
    }
}

/// Its kind and name.
impl fmt::Display for CalicoObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tier(tier) => write!(f, "Tier {}", tier.name),
            Self::HostEndpoint(host) => write!(f, "HostEndpoint {}", host.name),
            Self::NetworkSet(set) => set.fmt(f),
            Self::IpPool(pool) => write!(f, "IPPool {}", pool.name),
            Self::FelixConfiguration(configuration) => write!(f, "FelixConfiguration {}", configuration.name),
            Self::Version(_) => f.write_str("ClusterInformation"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CalicoVersion {
    pub major: u32,
    pub minor: u32,
}

impl CalicoVersion {
    pub const fn v3(minor: u32) -> Self {
        Self { major: 3, minor }
    }

    fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.trim_start_matches('v').split(['.', '-']).map(str::parse);
        Some(Self { major: numbers.next()?.ok()?, minor: numbers.next()?.ok()? })
    }
}

impl fmt::Display for CalicoVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tier {
    pub name: String,
    pub order: f64,
    /// Its default action is Pass.
    pub passes: bool,
}

impl Tier {
    /// The tiers that Calico creates itself, with fixed settings.
    pub(super) fn built_in(name: &str) -> Option<Self> {
        let (order, passes) = match name {
            ADMIN_TIER | KUBE_ADMIN_TIER => (1e3, true),
            DEFAULT_TIER => (DEFAULT_TIER_ORDER, false),
            BASELINE_ADMIN_TIER | KUBE_BASELINE_TIER => (1e7, true),
            _ => return None,
        };
        Some(Self { name: name.to_owned(), order, passes })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostEndpoint {
    pub name: String,
    pub node: String,
    /// `*` for all of the node's interfaces, and empty for the one that has its addresses.
    pub interface: String,
    pub addresses: Vec<IpAddr>,
    pub labels: Labels,
    pub profiles: Vec<String>,
    pub ports: Vec<HostPort>,
}

impl HostEndpoint {
    pub fn is_wildcard(&self) -> bool {
        self.interface == "*"
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
pub struct HostPort {
    pub name: String,
    pub protocol: CalicoProtocol,
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NetworkSet {
    /// None for a GlobalNetworkSet.
    pub namespace: Option<String>,
    pub name: String,
    pub labels: Labels,
    pub nets: Vec<IpNet>,
}

impl fmt::Display for NetworkSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(f, "NetworkSet {namespace}/{}", self.name),
            None => write!(f, "GlobalNetworkSet {}", self.name),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IpPool {
    pub name: String,
    pub range: IpNet,
    pub tunnel: Option<Tunnel>,
    /// The tunnel is used only between nodes of different subnets.
    pub cross_subnet: bool,
    pub nat_outgoing: bool,
    /// Pods get their addresses from it. A disabled pool may only keep a range from being masqueraded.
    pub assigns: bool,
}

impl IpPool {
    fn read(name: String, spec: &Value) -> serde_json::Result<Self> {
        let modes = [(Tunnel::Vxlan, text(&spec["vxlanMode"])), (Tunnel::Ipip, text(&spec["ipipMode"]))];
        let used = modes.into_iter().find(|(_, mode)| matches!(*mode, "Always" | "CrossSubnet"));
        Ok(Self {
            name,
            range: Net::deserialize(&spec["cidr"])?.0,
            tunnel: used.map(|(tunnel, _)| tunnel),
            cross_subnet: used.is_some_and(|(_, mode)| mode == "CrossSubnet"),
            nat_outgoing: spec["natOutgoing"] == true,
            assigns: spec["disabled"] != true
                && (spec["allowedUses"].is_null() || list(&spec["allowedUses"]).any(|it| it == "Workload")),
        })
    }
}

/// The one named `default`, or `node.NAME`, whose settings win on that node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FelixConfiguration {
    #[serde(skip)]
    pub name: String,
    pub default_endpoint_to_host_action: Option<String>,
    pub failsafe_inbound_host_ports: Option<Vec<FailsafePort>>,
    pub failsafe_outbound_host_ports: Option<Vec<FailsafePort>>,
    pub nat_outgoing_exclusions: Option<String>,
    pub vxlan_port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct FailsafePort {
    /// TCP where absent.
    pub protocol: Option<CalicoProtocol>,
    pub port: u16,
    #[serde(default, deserialize_with = "optional_net")]
    pub net: Option<IpNet>,
}

fn optional_net<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<IpNet>, D::Error> {
    let text = Some(String::deserialize(deserializer)?).filter(|text| !text.is_empty());
    text.map(|text| Net::try_from(text).map(|net| net.0)).transpose().map_err(serde::de::Error::custom)
}

/// A range, or one address.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Net(pub IpNet);

impl TryFrom<String> for Net {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let net = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        net.map(Self).map_err(|_| format!("{text:?} is no address range"))
    }
}

/// A protocol's name or number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "Value")]
pub struct CalicoProtocol(pub Proto);

impl TryFrom<Value> for CalicoProtocol {
    type Error = String;

    fn try_from(written: Value) -> Result<Self, String> {
        let text = written.as_str().map_or_else(|| written.to_string(), str::to_ascii_lowercase);
        Ok(Self(match text.as_str() {
            "tcp" => Proto::TCP,
            "udp" => Proto::UDP,
            "sctp" => Proto::SCTP,
            "icmp" => Proto::ICMP,
            "icmpv6" => Proto::ICMPV6,
            "udplite" => Proto(136),
            number => Proto(number.parse().map_err(|_| format!("{written} is no protocol"))?),
        }))
    }
}
