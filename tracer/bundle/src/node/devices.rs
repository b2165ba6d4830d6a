//! What only `ip -d link` or the node itself would say of a device, as far as its name and the other outputs show it.

use std::collections::BTreeSet;

use podpath_recording::{IfIndex, Section, Snapshot, Vni, is_link_local};

use super::tables::{after, kernel_udp_ports};
use crate::output::Outputs;

const VXLAN_PORTS: [u16; 2] = [4789, 8472];

/// How the network plugins name their tunnels, with each one's kind and default port.
const TUNNELS: [(&str, &str, Option<u16>); 13] = [
    ("vxlan.calico", "vxlan", Some(4789)),
    ("vxlan-v6.calico", "vxlan", Some(4789)),
    ("flannel.ipip", "ipip", None),
    ("flannel.", "vxlan", Some(8472)),
    ("flannel-v6.", "vxlan", Some(8472)),
    ("cilium_vxlan", "vxlan", Some(8472)),
    ("cilium_geneve", "geneve", Some(6081)),
    ("tunl0", "ipip", None),
    ("wireguard.cali", "wireguard", None),
    ("wg-v6.cali", "wireguard", None),
    ("flannel-wg", "wireguard", None),
    ("cilium_wg", "wireguard", None),
    ("kube-tunnel", "ipip", None),
];

/// How other devices' names start.
const KINDS: [(&str, &[&str]); 4] = [
    ("bridge", &["cni0", "cbr0", "kube-bridge", "docker0", "virbr", "br-", "podman"]),
    ("dummy", &["kube-ipvs0", "kube-dummy-if", "nodelocaldns", "dummy"]),
    ("openvswitch", &["ovs-system"]),
    ("veth", &["cali", "veth", "lxc"]),
];

pub fn infer_kinds(snapshot: &mut Snapshot, outputs: &Outputs, premises: &mut Vec<String>) {
    let masters: BTreeSet<IfIndex> = snapshot.links.iter().filter_map(|link| link.master).collect();
    let (listening, of_calico) = (kernel_udp_ports(outputs), calico_port(snapshot));
    let has_sockets = snapshot.has(Section::Listeners);
    for link in &mut snapshot.links {
        let name = link.name.as_str();
        // A VXLAN device has no peer and no lower device.
        let is_it = |(start, kind, _): &&(&str, &str, _)| {
            name.starts_with(start) && (*kind != "vxlan" || link.lower.is_none())
        };
        let Some(&(start, kind, default)) = TUNNELS.iter().find(is_it) else {
            let by_name = KINDS.iter().find(|(_, starts)| starts.iter().any(|start| name.starts_with(start)));
            let by_role = masters.contains(&link.index).then_some("bridge").or(link.to_pod.then_some("veth"));
            link.kind = link.kind.take().or(by_name.map(|&(kind, _)| kind).or(by_role).map(str::to_owned));
            continue;
        };
        let tunnel = link.tunnel.get_or_insert_default();
        link.kind = Some(kind.to_owned());
        // flannel names its device after the VNI.
        tunnel.vni = name
            .strip_prefix(start)
            .and_then(|number| number.parse().ok())
            .filter(|_| kind == "vxlan")
            .map(Vni);
        let Some(default) = default else { continue };
        let candidates = [default].into_iter().chain(VXLAN_PORTS.into_iter().filter(|_| kind == "vxlan"));
        tunnel.port = of_calico
            .filter(|_| name.ends_with(".calico"))
            .or_else(|| candidates.into_iter().find(|port| listening.contains(port)));
        if tunnel.port.is_none() && !(has_sockets && link.up) {
            tunnel.port = Some(default);
            premises.push(format!(
                "The bundle does not show the port of {name}. podpath assumes the default, UDP {default}."
            ));
        }
    }
}

/// Felix has a rule for the packets of its own tunnel.
fn calico_port(snapshot: &Snapshot) -> Option<u16> {
    let mut rules = snapshot.firewall.iter().flat_map(|it| &it.dumps).flat_map(|dump| dump.text.lines());
    let words: Vec<&str> = rules.find(|rule| rule.contains("VXLAN packets from"))?.split(' ').collect();
    ["--dports", "--dport", "dport"].iter().find_map(|key| after(&words, key)?.parse().ok())
}

/// A veth leads to a pod, unless it carries the node's own traffic, as in a node that is itself a container.
pub fn mark_pods(snapshot: &mut Snapshot) {
    let addressed =
        snapshot.addresses.iter().filter(|own| !is_link_local(own.net.addr())).map(|own| own.device);
    let hops = snapshot.routes.iter().flat_map(|route| &route.next_hops);
    let to_gateway: BTreeSet<IfIndex> =
        hops.filter(|hop| hop.gateway.is_some()).map(|hop| hop.device).collect();
    let uplinks: BTreeSet<IfIndex> = addressed.chain(to_gateway.iter().copied()).collect();
    for link in &mut snapshot.links {
        link.to_pod = link.kind.as_deref() == Some("veth")
            && (link.to_pod || link.name.starts_with("cali") || link.mtu == 0)
            && !uplinks.contains(&link.index)
            && link.master.is_none_or(|bridge| !to_gateway.contains(&bridge));
    }
}
