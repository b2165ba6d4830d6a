//! The drops and rejects of kube-proxy, in its iptables and nftables modes.

use super::objects::{Name, Service};
use super::scene::{destination_of, says, service_of};
use super::{Account, Scene};
use crate::cause::Cause;
use crate::netfilter::{Decision, RuleRef};
use crate::prose::counted;

pub fn account(scene: &Scene<'_>, rule: &RuleRef) -> Option<Account> {
    let seen = scene.seen();
    let commented = |words| rule.comments.iter().find_map(|comment| Some(comment.split_once(words)?.0));
    if let Some(service) = commented(" has no endpoints") {
        return Some(no_endpoints(scene, Some(service)));
    }
    if let Some(service) = commented(" has no local endpoints") {
        return Some(no_local_endpoints(scene, Some(service)));
    }
    // In nftables mode one rule serves all Services, and only the map's element names this one.
    if let Some(step) = scene.stack().find(|step| step.rule.text.contains("@no-endpoint-")) {
        let service = step.element.as_deref().and_then(|element| element.split('"').nth(1));
        return Some(match scene.ending.result {
            Decision::Drop => no_local_endpoints(scene, service),
            _ => no_endpoints(scene, service),
        });
    }
    let in_nftables = rule.table == "kube-proxy";
    let firewall = |summary: String| Account::new(Cause::Firewall, summary);
    let source_ranges = commented(" traffic not accepted by KUBE-FW-");
    if source_ranges.is_some() || (in_nftables && rule.chain.starts_with("firewall-")) {
        let account = firewall(format!("by the loadBalancerSourceRanges of {}", named(scene, source_ranges)));
        return Some(
            account.advising(format!("Add {} to that Service's loadBalancerSourceRanges.", seen.src)),
        );
    }
    if says(rule, "invalid ports of ClusterIPs") {
        let account =
            firewall(format!("by kube-proxy: the Service at {} has no {}", seen.dst, service_of(seen)));
        return Some(
            account.advising("Use one of the Service's own ports, not its pods', or add this one to it."),
        );
    }
    if says(rule, "unallocated ClusterIPs") {
        let account = firewall(format!("by kube-proxy: no Service has the address {}", seen.dst));
        return Some(
            account.advising("Look the Service up again: it was deleted, or made anew with another address."),
        );
    }
    says(rule, "block incoming localnet connections").then(|| {
        firewall("by kube-proxy's guard of the node's loopback addresses".to_owned())
            .advising(format!("Use an address of the node other than {}.", seen.dst))
    })
}

/// `label` is kube-proxy's own: `namespace/name`, and perhaps `:port`.
fn name(scene: &Scene<'_>, label: Option<&str>) -> Option<Name> {
    let seen = scene.seen();
    let labelled = label.and_then(|label| label.split(':').next()?.split_once('/'));
    let by_address = || Some(scene.objects.service_at(seen.dst, seen.dport, seen.proto)?.name.clone());
    labelled.map(|(namespace, name)| Name::new(namespace, name)).or_else(by_address)
}

fn named(scene: &Scene<'_>, label: Option<&str>) -> String {
    match name(scene, label) {
        Some(name) => format!("the Service {name}"),
        None => format!("the Service at {}", destination_of(scene.seen())),
    }
}

fn no_endpoints(scene: &Scene<'_>, label: Option<&str>) -> Account {
    let name = name(scene, label);
    let mut account =
        Account::new(Cause::NoEndpoints, format!("by kube-proxy: {} has no endpoints", named(scene, label)));
    account.why.extend(name.as_ref().and_then(|name| backends(scene, scene.objects.service(name)?)));
    let look = name.and_then(|Name { namespace, name }| {
        shlex::try_join(["kubectl", "-n", &namespace, "describe", "service", &name]).ok()
    });
    let look = look.map(|command| format!(": `{command}`")).unwrap_or_default();
    account
        .advising(format!("Give the Service a ready pod. Check its selector, and its pods' readiness{look}."))
}

/// Why the Service has none, by the objects.
fn backends(scene: &Scene<'_>, service: &Service) -> Option<String> {
    let (objects, selector) = (scene.objects, &service.selector);
    let dport = scene.seen().dport;
    let ports = service.ports.iter().filter(|port| port.port == dport || port.node_port == Some(dport));
    if ports.flat_map(|port| objects.endpoints(&service.name, port)).any(|endpoint| endpoint.ready) {
        return Some(format!(
            "By the objects it has a ready endpoint: kube-proxy on {} is behind, or the objects are not those of \
             that moment.",
            scene.node_name()
        ));
    }
    if selector.is_empty() {
        return Some(
            "It has no selector, so something other than Kubernetes must write its EndpointSlices.".into(),
        );
    }
    let pods: Vec<_> =
        objects.pods_in(&service.name.namespace).filter(|pod| pod.labels.includes(selector)).collect();
    let count = counted(pods.len() as u64, "pod");
    Some(match pods.iter().find(|pod| pod.ready) {
        _ if pods.is_empty() => format!("Its selector {selector} matches no running pod in the objects."),
        None => format!("Its selector {selector} matches {count}, and none is ready."),
        Some(pod) => {
            format!("Its selector matches {}, which is ready: check the Service's targetPort.", pod.name)
        }
    })
}

fn no_local_endpoints(scene: &Scene<'_>, label: Option<&str>) -> Account {
    Account::new(Cause::NoEndpoints, format!("by kube-proxy: {} has no endpoints on this node", named(scene, label)))
        .because("Its traffic policy is Local, so each node serves it only from its own pods.")
        .advising("Use a node that runs one of its pods, or set its externalTrafficPolicy or internalTrafficPolicy to Cluster.")
}
