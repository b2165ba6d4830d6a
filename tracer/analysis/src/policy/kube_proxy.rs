//! The drops and rejects of kube-proxy, in its iptables and nftables modes.

use std::net::IpAddr;

use super::DropContext;
use super::context::{destination_of, has_comment, proto_and_port};
use crate::cause::Cause;
use crate::kubernetes::{Name, Service, ServiceFault, ServiceFaultKind, ServicePort};
use crate::{Command, Finding, Fix, Location};
use podpath_netfilter::{Decision, RuleRef};
use podpath_recording::Snapshot;

pub fn explain(context: &DropContext<'_>, rule: &RuleRef) -> Option<Finding> {
    let seen = context.seen();
    let commented = |words| rule.comments.iter().find_map(|comment| Some(comment.split_once(words)?.0));
    if let Some(service) = commented(" has no endpoints") {
        return Some(no_endpoints(context, Some(service)));
    }
    if let Some(service) = commented(" has no local endpoints") {
        return Some(no_local_endpoints(context, Some(service)));
    }
    // In nftables mode one rule serves all Services, and only the map's element names this one.
    if let Some(step) = context.stack().find(|step| step.rule.text.contains("@no-endpoint-")) {
        let service = step.element.as_deref().and_then(|element| element.split('"').nth(1));
        return Some(match context.ending.result {
            Decision::Drop => no_local_endpoints(context, service),
            _ => no_endpoints(context, service),
        });
    }
    let in_nftables = rule.table == "kube-proxy";
    let firewall = |summary: String| Finding::by_rule(Cause::Firewall, summary);
    let source_ranges = commented(" traffic not accepted by KUBE-FW-");
    if source_ranges.is_some() || (in_nftables && rule.chain.starts_with("firewall-")) {
        let finding = firewall(format!("the loadBalancerSourceRanges of {}", named(context, source_ranges)));
        return Some(
            finding.fix_advice(format!("Add {} to that Service's loadBalancerSourceRanges.", seen.src)),
        );
    }
    if has_comment(rule, "invalid ports of ClusterIPs") || rule.chain == "KUBE-IPVS-FILTER" {
        let finding =
            firewall(format!("kube-proxy: the Service at {} has no {}", seen.dst, proto_and_port(seen)));
        return Some(finding.fix_advice(
            "Use one of the Service's ports, not its pods' port, or add this port to the Service.",
        ));
    }
    if has_comment(rule, "unallocated ClusterIPs") {
        let finding = firewall(format!("kube-proxy: no Service has the address {}", seen.dst));
        if let Some(device) = context.host.and_then(|host| device_with_subnet(host, seen.dst)) {
            let finding = finding.because(format!(
                "That address is in the Service network, and also in the subnet of {device}."
            ));
            return Some(
                Finding { cause: Cause::Overlap, ..finding }
                    .fix_advice("Move one of the two networks, so that they do not overlap."),
            );
        }
        return Some(finding.fix_advice(
            "Look up the Service's address again: it was deleted, or recreated with another address.",
        ));
    }
    has_comment(rule, "block incoming localnet connections").then(|| {
        firewall("the kube-proxy rule that protects the node's loopback addresses".to_owned())
            .fix_advice(format!("Use an address of the node other than {}.", seen.dst))
    })
}

fn device_with_subnet(host: &Snapshot, address: IpAddr) -> Option<&str> {
    let own = host.addresses.iter().find(|own| own.net.addr() != address && own.net.contains(&address))?;
    Some(&host.link(own.device)?.name)
}

/// `label` is kube-proxy's own: `namespace/name`, and perhaps `:port`.
fn name(context: &DropContext<'_>, label: Option<&str>) -> Option<Name> {
    let seen = context.seen();
    let labelled = label.and_then(|label| label.split(':').next()?.split_once('/'));
    let by_address = || Some(context.objects.service_at(seen.dst, seen.dport, seen.proto)?.name.clone());
    labelled.map(|(namespace, name)| Name::new(namespace, name)).or_else(by_address)
}

fn named(context: &DropContext<'_>, label: Option<&str>) -> String {
    match name(context, label) {
        Some(name) => format!("the Service {name}"),
        None => format!("the Service at {}", destination_of(context.seen())),
    }
}

fn no_endpoints(context: &DropContext<'_>, label: Option<&str>) -> Finding {
    let name = name(context, label);
    let mut finding = Finding::by_rule(
        Cause::NoEndpoints,
        format!("kube-proxy: {} has no endpoints", named(context, label)),
    );
    let service = name.as_ref().and_then(|name| context.objects.service(name));
    finding.why.extend(service.into_iter().flat_map(|service| backends(context, service)));
    let is_ready = service.is_some_and(|it| has_ready_endpoint(context, it));
    let mut fix = Fix::advice(match is_ready {
        true => format!(
            "If the Service still has a ready endpoint, read the log of kube-proxy on {} and restart it.",
            context.node_name()
        ),
        false => "Give the Service a ready pod. Check its selector, and its pods' readiness.".to_owned(),
    });
    if let Some(Name { namespace, name }) = name {
        let describe = Command::new(["kubectl", "-n", &namespace, "describe", "service", &name]);
        fix = fix.with_command(Location::Anywhere, describe);
    }
    finding.fix(fix)
}

fn called_ports<'a>(
    context: &DropContext<'_>,
    service: &'a Service,
) -> impl Iterator<Item = &'a ServicePort> {
    let dport = context.seen().dport;
    service.ports.iter().filter(move |port| port.port == dport || port.node_port == Some(dport))
}

fn has_ready_endpoint(context: &DropContext<'_>, service: &Service) -> bool {
    let mut endpoints =
        called_ports(context, service).flat_map(|port| context.objects.endpoints(&service.name, port));
    endpoints.any(|endpoint| endpoint.ready)
}

/// Why the Service has none, according to the objects.
fn backends(context: &DropContext<'_>, service: &Service) -> Vec<String> {
    if has_ready_endpoint(context, service) {
        return vec![format!(
            "According to the saved Kubernetes objects, it has a ready endpoint. So kube-proxy on {} is out of date, \
             or the objects were saved at another time.",
            context.node_name()
        )];
    }
    let objects = context.objects;
    let fault = called_ports(context, service)
        .find_map(|port| ServiceFault::without_endpoints(objects, service, port))
        .or_else(|| ServiceFault::without_pods(objects, service));
    let is_known = |fault: &ServiceFault| {
        fault.kind != ServiceFaultKind::NoEndpoints || objects.has_endpoint_slices(&service.name)
    };
    fault
        .filter(is_known)
        .into_iter()
        .flat_map(|fault| [fault.summary].into_iter().chain(fault.details))
        .collect()
}

fn no_local_endpoints(context: &DropContext<'_>, label: Option<&str>) -> Finding {
    Finding::by_rule(Cause::NoEndpoints, format!("kube-proxy: {} has no endpoints on this node", named(context, label)))
        .because("Its traffic policy is Local, so each node serves it only from its own pods.")
        .fix_advice("Use a node that runs one of its pods, or set its externalTrafficPolicy or internalTrafficPolicy to Cluster.")
}
