//! `tunnel`, at WireGuard's far end. It drops silently, and no probe sees into its packets, so this goes
//! by the far device's settings.

use crate::diagnose::case::Case;
use crate::diagnose::{Cause, Evidence};
use crate::{Finding, Fix};
use podpath_recording::Link;

pub fn find(case: &Case<'_>) -> Option<Finding> {
    let is_wireguard = |link: &&Link| link.kind.as_deref() == Some("wireguard");
    let crossing = case.departure()?;
    let ours = crossing.device.filter(is_wireguard)?.tunnel.as_ref()?;
    let port =
        ours.peers.iter().filter_map(|peer| peer.endpoint).find(|to| Some(to.ip()) == crossing.peer)?.port();
    let far = crossing.receiver?;
    let (near, name, source) = (&case.node.name, far.name(), crossing.step.packet.own_tuple().src);
    let devices = far.state()?.links.iter().filter(is_wireguard).filter(|link| link.up);
    let theirs: Vec<_> = devices.filter_map(|link| Some((link, link.tunnel.as_ref()?))).collect();

    let what = match (theirs.iter().find(|(_, tunnel)| tunnel.port == Some(port)), theirs.first()) {
        (Some((_, tunnel)), _)
            if tunnel.peers.iter().flat_map(|peer| &peer.allowed).any(|net| net.contains(&source)) =>
        {
            return None;
        }
        (Some((link, _)), _) => {
            format!("{name}'s {} has no WireGuard peer that may send from {source}", link.name)
        }
        (None, Some((link, tunnel))) => {
            format!(
                "{near} sends WireGuard to UDP port {port}, and {name}'s {} listens on {}",
                link.name, tunnel.port?
            )
        }
        (None, None) => format!("{name} has no WireGuard device that is up"),
    };
    let fix = Fix::advice(format!(
        "Compare the WireGuard settings of both nodes. Restart the network plugin's pod on {name}, so that it writes them again."
    ));
    let fix = fix.with_node_command(near, ["wg", "show"]).with_node_command(name, ["wg", "show"]);
    Some(Finding::new(Cause::Tunnel, Evidence::Inferred, what).fix(fix))
}
