//! The filter that a trace's flags make on this node.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use ipnet::IpNet;

use crate::selectors::Selectors;
use podpath_analysis::kubernetes::{Objects, Reference, Workload, WorkloadKind};
use podpath_capture::snapshot::{Container, LocalNode};
use podpath_recording::{Filter, Proto, Target};

const KUBELET_PORT: u16 = 10250;
/// IANA's port, which Calico uses, and Linux's default, which flannel does.
const VXLAN_PORTS: [u16; 2] = [4789, 8472];

/// With a warning, if the default filter found no pod range.
pub fn on_node(
    selectors: &Selectors,
    node: &LocalNode,
    objects: &Objects,
) -> Result<(Filter, Option<&'static str>)> {
    let mut filter = selectors.without_pods();
    for pod in &selectors.pod {
        // A filter matches a packet or its reverse, so this also takes the connections to the pod.
        filter.from.extend(pod_addresses(pod, node, objects)?.into_iter().map(IpNet::from));
    }
    let mut warning = None;
    if filter == Filter::default() {
        let range = |net| Target { net: Some(net), ..Target::default() };
        filter.to.extend(node.pod_ranges().into_iter().map(range));
        warning = filter.to.is_empty().then_some(
            "This node shows no pod range, so only TCP port 10250 is traced. Name a range with --to.",
        );
        filter.to.push(Target { net: None, port: Some(KUBELET_PORT), proto: Some(Proto::TCP) });
    }
    filter.vxlan_ports.extend(VXLAN_PORTS.into_iter().chain(node.vxlan_ports()));
    filter.vxlan_ports.sort_unstable();
    filter.vxlan_ports.dedup();
    Ok((filter, warning))
}

/// What runs on this node comes first, because saved objects may be old.
fn pod_addresses(reference: &Reference, node: &LocalNode, objects: &Objects) -> Result<Vec<IpAddr>> {
    let local = match reference {
        Reference::Workload(Workload { kind: WorkloadKind::Pod, name }) => {
            Container::of_pod(&name.namespace, &name.name)
        }
        _ => None,
    };
    let (netns, listed) = (local.and_then(|container| container.netns()), reference.pods(objects));
    ensure!(
        netns != Some(node.netns()) && !listed.iter().any(|pod| pod.host_network),
        "{reference} is on the host network, so its packets are the node's; select them with --port"
    );
    let here = node.pods().into_iter().find(|pod| Some(pod.netns) == netns);
    let addresses = match here {
        Some(pod) => node.pod_addresses(&pod),
        None => listed.iter().flat_map(|pod| pod.addresses.iter().copied()).collect(),
    };
    ensure!(
        !addresses.is_empty(),
        match objects.pods().next() {
            None =>
                format!("{reference} does not run on this node; to find it elsewhere, add --objects FILE"),
            Some(_) if listed.is_empty() => reference.not_found(objects),
            Some(_) => format!("{reference} has no address"),
        }
    );
    Ok(addresses)
}

/// A filter in a few words, for the line that says that a trace is live.
pub fn describe(filter: &Filter) -> String {
    const SHOWN: usize = 6;
    let list = |lead: &str, mut items: Vec<String>| {
        if items.len() > SHOWN {
            let more = items.drain(SHOWN - 1..).len();
            items.push(format!("{more} more"));
        }
        (!items.is_empty()).then(|| format!("{lead}{}", items.join(" or ")))
    };
    let net = |net: &IpNet| match net.prefix_len() == net.max_prefix_len() {
        true => net.addr().to_string(),
        false => net.to_string(),
    };
    let target = |to: &Target| {
        let proto = to.proto.map(|proto| proto.to_string());
        let parts = [to.net.as_ref().map(net), proto, to.port.map(|port| format!("port {port}"))];
        parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
    };
    let parts = [
        list("", filter.protos.iter().map(Proto::to_string).collect()).or(Some("traffic".into())),
        list("from ", filter.from.iter().map(net).collect()),
        list("to ", filter.to.iter().map(target).collect()),
        list("with port ", filter.ports.iter().map(u16::to_string).collect()),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
}
