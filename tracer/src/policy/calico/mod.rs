//! Every way in which Calico's rules discard a packet. Only some of them are policy.

mod names;

pub use names::Policy;
use names::Role;

use super::scene::{says, service_of};
use super::{Account, Scene, Side, denial};
use crate::cause::Cause;
use crate::netfilter::{Chain, RuleRef, Table};

/// None for a rule that Felix did not write, even in one of its chains.
pub fn account(scene: &Scene<'_>, rule: &RuleRef) -> Option<Account> {
    let role = Role::of(&rule.chain)?;
    let table = scene.ruleset.table_of(rule)?;
    let chain = table.chain(&rule.chain)?;
    let tier = tier_ending_at(rule, chain, table, scene);
    Some(match role {
        Role::Workload(side, _) if !tier.is_empty() || says(rule, "no policies passed") => {
            denial::account(scene, side, &tier)
        }
        Role::HostEndpoint if !tier.is_empty() || says(rule, "no profiles matched") => {
            host_endpoint(scene, &tier)
        }
        Role::Policy(side, _) => deny_rule(side, &Policy::of(chain, scene.objects)?, rule),
        Role::Workload(side, _) if says(rule, "no profiles matched") => no_profile(scene, side),
        Role::Profile => Account::new(Cause::NetworkPolicy, "by a Deny rule of a Calico profile")
            .because(format!(
                "The chain {} is a profile, which applies where no policy has decided.",
                rule.chain
            ))
            .advising("Allow the flow in that profile, or in a policy."),
        _ => safeguard(scene, rule)?,
    })
}

/// If the rule is the drop at a tier's end, the tier's policies: all were tried, and none matched.
fn tier_ending_at(rule: &RuleRef, chain: &Chain, table: &Table, scene: &Scene<'_>) -> Vec<Policy> {
    let before = rule.index.and_then(|index| chain.rules.get(..index.checked_sub(1)?)).unwrap_or_default();
    // In a dump without comments, the test of the pass mark gives it away.
    if !(says(rule, "no policies passed") || (rule.comments.is_empty() && rule.text.contains("mark"))) {
        return Vec::new();
    }
    let starts_tier = |rule: &crate::netfilter::Rule| {
        rule.discards() || rule.comments.iter().any(|comment| comment.contains("Start of "))
    };
    let tier = before.rsplit(starts_tier).next().unwrap_or_default();
    let entered = tier.iter().filter_map(|rule| table.target_of(rule)).flat_map(|target| {
        match Role::of(&target.name) {
            Some(Role::Group) => target.rules.iter().filter_map(|rule| table.target_of(rule)).collect(),
            _ => vec![target],
        }
    });
    entered.filter_map(|chain| Policy::of(chain, scene.objects)).collect()
}

/// A Kubernetes NetworkPolicy only allows, so a policy that drops is of another kind.
fn deny_rule(side: Side, policy: &Policy, rule: &RuleRef) -> Account {
    let name = policy.name().unwrap_or_else(|| format!("in the chain {}", rule.chain));
    let account = Account::new(Cause::NetworkPolicy, format!("by an {side} Deny rule of the policy {name}"))
        .because("That is one of Calico's own policies or a cluster-wide one, which a NetworkPolicy can't overrule.")
        .advising(format!("Put an Allow rule before the Deny rule of the policy {name}."));
    Account { policies: policy.name().into_iter().collect(), ..account }
}

fn host_endpoint(scene: &Scene<'_>, tier: &[Policy]) -> Account {
    let node = scene.node_name();
    let account = Account::new(Cause::NetworkPolicy, "by the default deny of a Calico host endpoint")
        .because(format!(
            "A HostEndpoint puts {node}'s own device under policy, and no rule allows the flow."
        ))
        .advising(format!("Allow {} in a GlobalNetworkPolicy that selects it.", service_of(scene.seen())));
    Account { policies: tier.iter().filter_map(Policy::name).collect(), ..account }
}

fn no_profile(scene: &Scene<'_>, side: Side) -> Account {
    let pod = scene.pod_name(side.own_address(scene.seen()));
    Account::new(Cause::NetworkPolicy, format!("by Calico's default deny for {side} of {pod}"))
        .because("No policy decided, and no profile allowed it. A namespace's own profile allows everything, so Felix probably lacks it.")
        .advising(felix_advice(scene))
}

fn felix_advice(scene: &Scene<'_>) -> String {
    format!("Read the log of calico-node on {}, and restart it if it has stopped syncing.", scene.node_name())
}

/// The drops that guard Calico's own workings. Felix would undo a rule that opens one, so the fix is advice.
fn safeguard(scene: &Scene<'_>, rule: &RuleRef) -> Option<Account> {
    let (seen, node) = (scene.seen(), scene.node_name());
    let firewall = |summary: String| Account::new(Cause::Firewall, summary);
    let is_bare_dispatch = rule.comments.is_empty() && rule.chain.contains("-wl-dispatch");
    Some(if says(rule, "Unknown interface") || is_bare_dispatch {
        let packet = &scene.ending.packet;
        let device = if rule.chain.contains("from-wl") { &packet.input } else { &packet.output };
        let device = device.as_deref().unwrap_or("of the pod");
        firewall(format!("by Calico, which does not know the interface {device}"))
            .because(
                "The pod has its veth, but Felix has written no chain for it. No NetworkPolicy is involved.",
            )
            .because("Felix has stalled or lost the API server, or the pod is only just starting.")
            .advising(felix_advice(scene))
    } else if says(rule, "non-allowed hosts") || says(rule, "non-Calico hosts") {
        let sender = scene.objects.node_at(seen.src).map(str::to_owned);
        let sender = (scene.owner)(seen.src).map(|owner| owner.node).or(sender);
        let sender = sender.unwrap_or_else(|| "the sender".to_owned());
        firewall(format!("by Calico, which takes no tunnel packets ({}) from {}", service_of(seen), seen.src))
            .because(format!("Calico on {node} does not know {} as a node's address: {sender} is registered with another one, or NAT changed it on the way.", seen.src))
            .advising(format!("Make the projectcalico.org/IPv4Address annotation of {sender} the address that it sends from (calico-node's IP_AUTODETECTION_METHOD), or add {} to Felix's externalNodesList.", seen.src))
    } else if says(rule, "originating in workloads") {
        firewall(format!("by Calico, which lets no pod send tunnel packets ({})", service_of(seen)))
            .advising("Use another port, or set allowVXLANPacketsFromWorkloads or allowIPIPPacketsFromWorkloads in the FelixConfiguration.")
    } else if says(rule, "DefaultEndpointToHostAction") {
        firewall("by Calico, which lets no pod reach its own node".to_owned())
            .advising("Set defaultEndpointToHostAction to Accept in the FelixConfiguration.")
    } else if says(rule, "admin disabled") {
        firewall("by Calico, which has the pod's endpoint down as disabled".to_owned())
            .advising(felix_advice(scene))
    } else if says(rule, "packet rate limit") || says(rule, "connection limit") {
        firewall("by Calico's limit on the pod's packet rate or connections".to_owned())
            .advising("Raise the limit in the pod's qos.projectcalico.org annotations.")
    } else if rule.text.contains("-m rpfilter") || rule.text.contains("fib saddr") {
        firewall("by Calico's check of a pod's source address".to_owned())
            .because(format!(
                "The route back to {} does not lead to the veth that the packet came from.",
                seen.src
            ))
            .advising(format!(
                "Have the pod send from its own address, or mend {node}'s route to {}.",
                seen.src
            ))
    } else if rule.chain.ends_with("cali-cidr-block") {
        firewall("by Calico's Service loop prevention".to_owned())
            .because(format!(
                "{} is in a Service range, and kube-proxy has no rule for it and this port.",
                seen.dst
            ))
            .advising("Check the Service's address and port, and that kube-proxy runs.")
    } else {
        return None;
    })
}
