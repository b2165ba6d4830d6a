//! A Node: its addresses, its kubelet, and what the network plugin and RKE2 or k3s publish on it.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

use super::fields::{self, address, distinct, list, text};
use super::{NodeArgs, Published};

const KUBELET_PORT: u16 = 10250;
const CONTROL_PLANE_LABELS: [&str; 2] =
    ["node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master"];
const FLANNEL: &str = "flannel.alpha.coreos.com/";
const CALICO: &str = "projectcalico.org/";
const TUNNEL_ANNOTATIONS: [(Tunnel, &str); 5] = [
    (Tunnel::Vxlan, "projectcalico.org/IPv4VXLANTunnelAddr"),
    (Tunnel::Vxlan, "projectcalico.org/IPv6VXLANTunnelAddr"),
    (Tunnel::Ipip, "projectcalico.org/IPv4IPIPTunnelAddr"),
    (Tunnel::WireGuard, "projectcalico.org/IPv4WireguardInterfaceAddr"),
    (Tunnel::WireGuard, "projectcalico.org/IPv6WireguardInterfaceAddr"),
];
const ADDRESS_ANNOTATIONS: [&str; 4] = [
    "projectcalico.org/IPv4Address",
    "projectcalico.org/IPv6Address",
    "flannel.alpha.coreos.com/public-ip",
    "flannel.alpha.coreos.com/public-ipv6",
];

/// What carries pod traffic between nodes. The first three are Calico's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tunnel {
    Vxlan,
    Ipip,
    WireGuard,
    FlannelVxlan,
    FlannelWireGuard,
}

#[derive(Clone, Debug, Default)]
pub struct Node {
    pub name: String,
    /// The internal ones first.
    pub addresses: Vec<IpAddr>,
    /// Its ExternalIP, which a NAT may translate before it arrives.
    pub external_address: Option<IpAddr>,
    pub tunnel_addresses: Vec<IpAddr>,
    /// The tunnels that the network plugin published, each with its address.
    pub tunnels: Vec<(Tunnel, IpAddr)>,
    /// The addresses that Calico uses between nodes, each with its prefix length.
    pub calico_addresses: Vec<IpNet>,
    pub has_calico: bool,
    pub has_flannel: bool,
    /// Its podCIDRs, unless Calico assigns addresses from its own blocks.
    pub pod_ranges: Vec<IpNet>,
    /// None where the node does not publish it; see [`Self::kubelet_port`].
    pub published_kubelet_port: Option<u16>,
    pub kubelet_version: String,
    pub architecture: String,
    pub machine_id: String,
    pub is_k3s: bool,
    pub published: Published,
    pub windows: bool,
    pub not_ready: bool,
    pub control_plane: bool,
    /// RKE2 and k3s label the servers that run etcd.
    pub has_etcd_role: bool,
    /// Those of its addresses that are names.
    pub hostnames: Vec<String>,
    /// None unless RKE2 or k3s published them.
    pub args: Option<NodeArgs>,
    /// Read only by [`Object::for_check`](super::Object::for_check).
    pub images: Vec<String>,
}

impl Node {
    pub(super) fn read(manifest: &Value) -> Self {
        let (metadata, status) = (&manifest["metadata"], &manifest["status"]);
        let (annotations, info) = (&metadata["annotations"], &status["nodeInfo"]);
        let pod_ranges = pod_ranges(&manifest["spec"], annotations);
        let tunnels = tunnels(annotations, &pod_ranges);
        let calico_addresses =
            ADDRESS_ANNOTATIONS.iter().filter_map(|key| text(&annotations[key]).parse().ok());
        Self {
            name: text(&metadata["name"]).to_owned(),
            addresses: own_addresses(status, annotations),
            external_address: list(&status["addresses"])
                .filter(|entry| entry["type"] == "ExternalIP")
                .find_map(|entry| address(&entry["address"])),
            tunnel_addresses: distinct(tunnels.iter().map(|&(_, address)| address)),
            tunnels,
            calico_addresses: calico_addresses.collect(),
            has_calico: is_annotated_by(annotations, CALICO),
            has_flannel: is_annotated_by(annotations, FLANNEL),
            pod_ranges,
            published_kubelet_port: fields::port(&status["daemonEndpoints"]["kubeletEndpoint"]["Port"]),
            kubelet_version: text(&info["kubeletVersion"]).to_owned(),
            architecture: text(&info["architecture"]).to_owned(),
            machine_id: text(&info["machineID"]).to_owned(),
            is_k3s: is_annotated_by(annotations, "k3s.io/") || text(&info["kubeletVersion"]).contains("+k3s"),
            published: Published::read(annotations),
            windows: info["operatingSystem"] == "windows",
            not_ready: fields::condition(manifest, "Ready").is_none_or(|ready| ready["status"] != "True"),
            control_plane: CONTROL_PLANE_LABELS.iter().any(|label| metadata["labels"].get(label).is_some()),
            has_etcd_role: metadata["labels"].get("node-role.kubernetes.io/etcd").is_some(),
            hostnames: hostnames(status),
            args: NodeArgs::ANNOTATIONS.iter().find_map(|key| NodeArgs::parse(annotations[key].as_str()?)),
            images: Vec::new(),
        }
    }

    pub(super) fn read_images(&mut self, manifest: &Value) {
        let names = list(&manifest["status"]["images"]).flat_map(|image| list(&image["names"]));
        self.images = names.filter_map(Value::as_str).map(str::to_owned).collect();
    }

    /// Whether it is one of RKE2 or k3s.
    pub fn is_rancher(&self) -> bool {
        self.is_k3s || self.args.is_some() || self.kubelet_version.contains("+rke2")
    }

    pub fn kubelet_port(&self) -> u16 {
        self.published_kubelet_port.unwrap_or(KUBELET_PORT)
    }

    /// Whether a pod here with these addresses proves that the network plugin ignores podCIDRs.
    pub(super) fn is_outside_pod_ranges(&self, addresses: &[IpAddr]) -> bool {
        let in_range = |address| self.pod_ranges.iter().any(|range| range.contains(address));
        !self.pod_ranges.is_empty() && !addresses.is_empty() && !addresses.iter().any(in_range)
    }
}

fn is_annotated_by(annotations: &Value, plugin: &str) -> bool {
    annotations.as_object().is_some_and(|all| all.keys().any(|key| key.starts_with(plugin)))
}

fn own_addresses(status: &Value, annotations: &Value) -> Vec<IpAddr> {
    let mut listed: Vec<_> = list(&status["addresses"]).collect();
    listed.sort_by_key(|entry| (entry["type"] != "InternalIP", entry["type"] != "ExternalIP"));
    let annotated = ADDRESS_ANNOTATIONS.iter().map(|key| &annotations[key]);
    fields::addresses(listed.iter().map(|entry| &entry["address"]).chain(annotated))
}

fn hostnames(status: &Value) -> Vec<String> {
    let listed = list(&status["addresses"]).map(|entry| &entry["address"]);
    listed.filter(|it| address(it).is_none()).map(|it| text(it).to_owned()).collect()
}

fn pod_ranges(spec: &Value, annotations: &Value) -> Vec<IpNet> {
    if is_annotated_by(annotations, CALICO) && !is_annotated_by(annotations, FLANNEL) {
        return Vec::new();
    }
    let ranges = list(&spec["podCIDRs"]).chain([&spec["podCIDR"]]);
    distinct(ranges.filter_map(|range| range.as_str()?.parse().ok()))
}

fn tunnels(annotations: &Value, pod_ranges: &[IpNet]) -> Vec<(Tunnel, IpAddr)> {
    let flannel = is_annotated_by(annotations, FLANNEL);
    let of_flannel = match text(&annotations["flannel.alpha.coreos.com/backend-type"]) {
        _ if !flannel => None,
        "host-gw" | "ipsec" => None,
        "wireguard" => Some(Tunnel::FlannelWireGuard),
        _ => Some(Tunnel::FlannelVxlan),
    };
    // flannel gives its device the range's own address, as in 10.42.1.0.
    let of_flannel = pod_ranges.iter().filter_map(|range| Some((of_flannel?, range.network())));
    // On Canal, Calico annotates 10.42.1.1 as its IPIP address, and no device has it.
    let keys = TUNNEL_ANNOTATIONS.into_iter().filter(|&(tunnel, _)| !(flannel && tunnel == Tunnel::Ipip));
    of_flannel.chain(keys.filter_map(|(tunnel, key)| Some((tunnel, address(&annotations[key])?)))).collect()
}
