//! Every way in which Calico's rules discard a packet. Only some of them are policy.

pub(super) mod endpoint;
mod names;
mod rule_number;
pub(super) mod untracked;

pub use names::{Role, chain_hash, chain_ids, interface_name};

use super::DropContext;
use super::context::{has_comment, proto_and_port};
use super::enforcer::Enforcer;
use crate::Finding;
use crate::cause::Cause;
use crate::prose::sentence;
use podpath_netfilter::RuleRef;

/// Felix's environment overrides its FelixConfiguration, and both Canal's chart and the operator set this there.
pub(super) const ENDPOINT_TO_HOST_ADVICE: &str = "Set FELIX_DEFAULTENDPOINTTOHOSTACTION to ACCEPT in calico-node's \
    environment, through the chart or operator that manages it. Only where that variable is not set does \
    defaultEndpointToHostAction in the FelixConfiguration count.";

fn felix_advice(context: &DropContext<'_>) -> String {
    sentence(&Enforcer::felix(context.ruleset, context.host).resync_advice(context.node_name()))
}

/// The drops that guard Calico's own workings. Felix would undo a rule that opens one, so the fix is advice.
/// None for a rule that Felix did not write, even in one of its chains.
pub fn safeguard(context: &DropContext<'_>, rule: &RuleRef) -> Option<Finding> {
    Role::of(&rule.chain)?;
    let (seen, node) = (context.seen(), context.node_name());
    let firewall = |summary: String| Finding::by_rule(Cause::Firewall, summary);
    let is_uncommented_dispatch = rule.comments.is_empty() && rule.chain.contains("-wl-dispatch");
    Some(if has_comment(rule, "Unknown interface") || is_uncommented_dispatch {
        let packet = &context.ending.packet;
        let device = if rule.chain.contains("from-wl") { &packet.input } else { &packet.output };
        let device = device.as_deref().unwrap_or("of the pod");
        firewall(format!("Calico, which does not know the interface {device}"))
            .because(
                "The pod has its veth, but Felix has written no chain for it. No NetworkPolicy is involved.",
            )
            .because("Felix has stalled or lost the API server, or the pod is only just starting.")
            .fix_advice(felix_advice(context))
    } else if has_comment(rule, "non-allowed hosts") || has_comment(rule, "non-Calico hosts") {
        let sender = context.objects.node_at(seen.src).map(str::to_owned);
        let sender = (context.owner)(seen.src).map(|owner| owner.node).or(sender);
        let sender = sender.unwrap_or_else(|| "the sender".to_owned());
        firewall(format!("Calico, which accepts no tunnel packets ({}) from {}", proto_and_port(seen), seen.src)).naming_tunnel()
            .because(format!("Calico on {node} does not know {} as a node's address: {sender} is registered with another one, or NAT changed it on the way.", seen.src))
            .fix_advice(format!("Set the projectcalico.org/IPv4Address annotation of {sender} to the address that it sends from (calico-node's IP_AUTODETECTION_METHOD), or add {} to Felix's externalNodesList.", seen.src))
    } else if has_comment(rule, "originating in workloads") {
        firewall(format!("Calico, which lets no pod send tunnel packets ({})", proto_and_port(seen))).naming_tunnel()
            .fix_advice("Use another port, or set allowVXLANPacketsFromWorkloads or allowIPIPPacketsFromWorkloads in the FelixConfiguration.")
    } else if has_comment(rule, "DefaultEndpointToHostAction") {
        firewall("Calico, which lets no pod reach its own node".to_owned())
            .fix_advice(ENDPOINT_TO_HOST_ADVICE)
    } else if has_comment(rule, "admin disabled") {
        firewall("Calico, which has marked the pod's endpoint as disabled".to_owned())
            .fix_advice(felix_advice(context))
    } else if has_comment(rule, "packet rate limit") || has_comment(rule, "connection limit") {
        firewall("Calico's limit on the pod's packet rate or connections".to_owned())
            .fix_advice("Raise the limit in the pod's qos.projectcalico.org annotations.")
    } else if rule.text.contains("-m rpfilter") || rule.text.contains("fib saddr") {
        firewall("Calico's check of a pod's source address".to_owned())
            .because(format!(
                "The return route to {} does not lead to the veth that the packet came from.",
                seen.src
            ))
            .fix_advice(format!(
                "Make the pod send from its own address, or fix {node}'s route to {}.",
                seen.src
            ))
    } else if rule.chain.ends_with("cali-cidr-block") {
        firewall("Calico's Service loop prevention".to_owned())
            .because(format!(
                "{} is in a Service range, and kube-proxy has no rule for it and this port.",
                seen.dst
            ))
            .fix_advice("Check the Service's address and port, and that kube-proxy runs.")
    } else {
        return None;
    })
}
