//! A node whose hostname, node name and certificate don't agree. No packet shows this: the path to the API server is
//! fine, and the node is still never set up.

use super::{Answer, Facts, Finding};

/// What a kubelet's client certificate puts before the node's name.
const NODE_USER: &str = "system:node:";

pub fn check(facts: &Facts) -> Answer {
    let names = &facts.names;
    let hostname = &names.hostname;
    if names.node.is_none() && names.certificates.is_empty() {
        return Answer::Skipped("No kubelet runs or is set up here, as far as podpath can see.".into());
    }
    let (node, source) =
        names.node.as_ref().map_or((hostname, "the hostname"), |node| (&node.name, &node.source));
    let mut findings = Vec::new();
    if !node.eq_ignore_ascii_case(hostname) {
        findings.push(Finding {
            summary: format!("The hostname is {hostname}, but the kubelet's node name is {node}."),
            why: vec![format!(
                "The node name comes from {source}. A component that goes by the hostname, as Calico does unless it is \
                 told otherwise, finds no such node and never sets up its tunnel or routes."
            )],
            fix: format!("Set the hostname to {node}, or make sure that Calico (NODENAME) and kube-proxy are given that name."),
            ..Finding::default()
        });
    }
    for certificate in &names.certificates {
        let named: Vec<&str> = certificate.names.iter().map(|name| host_in(name)).collect();
        let Some(other) = named.first().filter(|_| !named.iter().any(|name| name.eq_ignore_ascii_case(node)))
        else {
            continue;
        };
        let harm = match certificate.names.iter().any(|name| name.starts_with(NODE_USER)) {
            true => {
                "The API server lets a kubelet register and update only the node that its certificate names."
            }
            false => "A client that checks the kubelet's certificate against the node's name refuses it.",
        };
        findings.push(Finding {
            summary: format!("The kubelet's certificate is for {other}, but the node name is {node}."),
            why: vec![format!(
                "The certificate is {}, and the node name comes from {source}. {harm}",
                certificate.path.display()
            )],
            fix: format!("Name the node {other} again, or have the certificate issued anew for {node}."),
            ..Finding::default()
        });
    }
    Answer::Passed(match names.certificates.is_empty() {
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
