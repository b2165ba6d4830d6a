//! A node whose hostname, node name and certificate don't agree. No packet shows this: the path to the API server is
//! fine, and the node is still never set up.

use super::{CheckResult, Facts, fault};
use crate::Finding;
use crate::diagnose::Cause;
use podpath_recording::{Certificate, CertificateFile};

/// What a kubelet's client certificate puts before the node's name.
const NODE_USER: &str = "system:node:";

pub fn check(facts: &Facts) -> CheckResult {
    let Some(names) = &facts.names else {
        return CheckResult::Skipped(facts.without_names());
    };
    let hostname = &names.hostname;
    if names.node.is_none() && names.certificates.is_empty() {
        return CheckResult::Skipped("podpath found no running or configured kubelet here.".into());
    }
    let (node, source) =
        names.node.as_ref().map_or((hostname, "the hostname"), |node| (&node.name, &node.source));
    // The API server and metrics-server can reach a kubelet by its address, and then need no name.
    let has_own_address = |certificate: &Certificate| {
        certificate.addresses.iter().any(|&it| !it.is_loopback() && facts.snapshot.is_local(it))
    };
    let files = names.certificates.iter().filter(|file| !has_own_address(&file.certificate));
    let mut findings: Vec<_> = files.filter_map(|file| for_another_name(file, node, source)).collect();
    let has_proof = findings.is_empty() && !names.certificates.is_empty();
    let passed = match (node.eq_ignore_ascii_case(hostname), has_proof) {
        (true, true) => {
            format!("The hostname and the node name are {node}, and the kubelet's certificates fit.")
        }
        (false, true) => format!(
            "The node name, {node}, is not the hostname, {hostname}. The kubelet's certificates fit the node, so this \
             matters only to a program that is not told the node's name."
        ),
        (is_same, false) => {
            findings.splice(..0, (!is_same).then(|| other_hostname(hostname, node, source)));
            format!(
                "The node name is the hostname, {node}. The kubelet has no public certificate to compare."
            )
        }
    };
    CheckResult::Passed(passed).found_or(findings)
}

fn other_hostname(hostname: &str, node: &str, source: &str) -> Finding {
    fault(Cause::Other, format!("the hostname is {hostname}, but the kubelet's node name is {node}"))
        .because(format!(
            "The node name comes from {source}. A network plugin or kube-proxy that uses the hostname finds no such \
             node and never sets up its tunnel or routes."
        ))
        .fix_advice(format!("Set the hostname to {node}, or give that name to the network plugin and kube-proxy."))
}

fn for_another_name(file: &CertificateFile, node: &str, source: &str) -> Option<Finding> {
    let Certificate { common_name, names, .. } = &file.certificate;
    let named: Vec<&str> = common_name.iter().chain(names).map(|name| host_in(name)).collect();
    let other = named.first().filter(|_| !named.iter().any(|name| name.eq_ignore_ascii_case(node)))?;
    let effect = match common_name.iter().any(|name| name.starts_with(NODE_USER)) {
        true => "The API server lets a kubelet register and update only the node that its certificate names.",
        false => "A client that checks the kubelet's certificate against the node's name rejects it.",
    };
    let path = file.path.display();
    Some(
        fault(Cause::Other, format!("the kubelet's certificate is for {other}, but the node name is {node}"))
            .because(format!("The certificate is {path}, and the node name comes from {source}. {effect}"))
            .fix_advice(format!("Rename the node to {other}, or issue a new certificate for {node}.")),
    )
}

/// A kubelet that signs its own certificate calls it `NAME@TIME`.
fn host_in(name: &str) -> &str {
    let name = name.strip_prefix(NODE_USER).unwrap_or(name);
    name.split_once('@').map_or(name, |(host, _)| host)
}
