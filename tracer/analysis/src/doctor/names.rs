//! A node whose hostname, node name and certificate don't agree. No packet shows this: the path to the API server is
//! fine, and the node is still never set up.

use super::{CheckResult, Facts, fault};
use crate::diagnose::Cause;

/// What a kubelet's client certificate puts before the node's name.
const NODE_USER: &str = "system:node:";

pub fn check(facts: &Facts) -> CheckResult {
    let Some(names) = &facts.names else {
        return CheckResult::Skipped(
            "A recording has no hostname or certificate. Run doctor on the node.".into(),
        );
    };
    let hostname = &names.hostname;
    if names.node.is_none() && names.certificates.is_empty() {
        return CheckResult::Skipped("podpath found no running or configured kubelet here.".into());
    }
    let (node, source) =
        names.node.as_ref().map_or((hostname, "the hostname"), |node| (&node.name, &node.source));
    let mut findings = Vec::new();
    if !node.eq_ignore_ascii_case(hostname) {
        findings.push(
            fault(Cause::Other, format!("the hostname is {hostname}, but the kubelet's node name is {node}"))
                .because(format!(
                    "The node name comes from {source}. A network plugin or kube-proxy that uses the hostname \
                     finds no such node and never sets up its tunnel or routes."
                ))
                .fix_advice(format!("Set the hostname to {node}, or give that name to the network plugin and kube-proxy.")),
        );
    }
    for certificate in &names.certificates {
        let named: Vec<&str> = certificate.names.iter().map(|name| host_in(name)).collect();
        let Some(other) = named.first().filter(|_| !named.iter().any(|name| name.eq_ignore_ascii_case(node)))
        else {
            continue;
        };
        let effect = match certificate.names.iter().any(|name| name.starts_with(NODE_USER)) {
            true => {
                "The API server lets a kubelet register and update only the node that its certificate names."
            }
            false => "A client that checks the kubelet's certificate against the node's name rejects it.",
        };
        let path = certificate.path.display();
        findings.push(
            fault(
                Cause::Other,
                format!("the kubelet's certificate is for {other}, but the node name is {node}"),
            )
            .because(format!("The certificate is {path}, and the node name comes from {source}. {effect}"))
            .fix_advice(format!("Rename the node to {other}, or issue a new certificate for {node}.")),
        );
    }
    CheckResult::Passed(match names.certificates.is_empty() {
        true => format!(
            "The node name is the hostname, {node}. The kubelet has no public certificate to compare."
        ),
        false => format!("The hostname, the node name and the kubelet's certificates all say {node}."),
    })
    .found_or(findings)
}

/// A kubelet that signs its own certificate calls it `NAME@TIME`.
fn host_in(name: &str) -> &str {
    let name = name.strip_prefix(NODE_USER).unwrap_or(name);
    name.split_once('@').map_or(name, |(host, _)| host)
}
