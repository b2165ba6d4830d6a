//! What to change when a packet does not fit: the devices at the flow's ends whose MTU is really too large.

use crate::diagnose::case::Case;
use crate::path::{Fate, IcmpErrorKind, Step};
use crate::{Finding, prose};
use podpath_recording::{Link, Proto};

/// A device in a pod that the flow passes.
struct PodDevice<'a> {
    link: &'a Link,
    node: &'a str,
    /// The pod's own link to its node, if this is another device.
    uplink: Option<&'a Link>,
}

/// For a packet that may have at most `limit` bytes, not counting a tunnel's headers.
pub fn advise(case: &Case<'_>, finding: Finding, limit: u32) -> Finding {
    let devices = too_wide(case, limit);
    let inner = devices.iter().find_map(|it| Some((it, it.uplink.filter(|uplink| uplink.mtu <= limit)?)));
    let finding = finding.noting(error_sent(case));
    if let Some((device, uplink)) = inner {
        let (name, mtu) = (&device.link.name, device.link.mtu);
        let effect = if case.last.packet.tuple.proto == Proto::TCP {
            "offers the other end segments"
        } else {
            "uses packets"
        };
        return finding
            .because(format!(
                "Inside the pod on {}, {name} has an MTU of {mtu}, and the pod's {} has {}. What runs behind {name} {effect} that the pod's link cannot carry.",
                device.node, uplink.name, uplink.mtu
            ))
            .fix_advice(format!(
                "Lower the MTU of {name} in the pod, and of the containers behind it, to {0}. For Docker, start dockerd with --mtu={0}, and create other networks with com.docker.network.driver.mtu={0}.",
                uplink.mtu
            ));
    }
    let allow_errors = "allow ICMP \"too big\" errors to reach the sender";
    if devices.is_empty() {
        return finding.fix_advice(format!(
            "Make the sender use packets of at most {limit} bytes: lower its MTU, or {allow_errors}."
        ));
    }
    let wide: Vec<_> = devices
        .iter()
        .map(|it| format!("{} in the pod on {} has {}", it.link.name, it.node, it.link.mtu))
        .collect();
    finding.because(format!("The pods' MTU is too large: {}.", prose::list(&wide, 2))).fix_advice(format!(
        "Lower the pods' MTU to {limit} in the network plugin and restart them, or raise the link's MTU. Also {allow_errors}."
    ))
}

fn too_wide<'a>(case: &Case<'a>, limit: u32) -> Vec<PodDevice<'a>> {
    let mut devices: Vec<PodDevice<'a>> = Vec::new();
    for device in case.flow.steps.iter().filter_map(|step| pod_device(case, step)) {
        if device.link.mtu > limit
            && !devices.iter().any(|known| (known.link, known.node) == (device.link, device.node))
        {
            devices.push(device);
        }
    }
    devices
}

fn pod_device<'a>(case: &Case<'a>, step: &Step) -> Option<PodDevice<'a>> {
    let node = case.flow.node(step.node);
    let pod = node.at(step.event.netns, step.event.time)?;
    let veth = node.link(node.netns, pod.host_device?, step.event.time)?;
    let link = pod.link(step.event.device?).filter(|link| !link.loopback)?;
    let uplink = pod.link(veth.lower?).filter(|uplink| uplink.index != link.index);
    // A container's veth comes and goes, and gets its MTU from its bridge's settings.
    let bridge = link.master.and_then(|master| pod.link(master)).filter(|bridge| bridge.mtu >= link.mtu);
    Some(PodDevice { link: bridge.unwrap_or(link), node: &node.name, uplink })
}

fn error_sent(case: &Case<'_>) -> Option<String> {
    let error = case.icmp_error().filter(|error| error.kind() == IcmpErrorKind::TooBig)?;
    (case.is_answered_here() && case.refusal?.fate != Fate::Dropped && case.trail.last_hop().count > 1).then(
        || {
            format!(
                "{} sent ICMP \"too big\" errors to {}, and the packets did not get smaller.",
                case.node.name, error.to
            )
        },
    )
}
