//! A kubelet certificate that is out of date, or lacks the node's address.

use std::net::IpAddr;

use super::{CheckResult, Facts, fault};
use crate::Finding;
use crate::consistency::Cluster;
use crate::diagnose::{Cause, words};
use crate::prose::list;
use podpath_recording::{CertificateFile, Names};

const ADVICE: &str = "Have the kubelet's certificate issued again. RKE2 and k3s do that when their service on the \
                      node restarts.";

pub fn check(facts: &Facts, cluster: &Cluster<'_>) -> CheckResult {
    let Some(names) = &facts.names else {
        return CheckResult::Skipped(facts.without_names());
    };
    // No client can verify the one that a kubelet signs for itself, as `NAME@TIME`. So none looks at it.
    let is_issued =
        |file: &&CertificateFile| file.certificate.common_name.as_ref().is_none_or(|it| !it.contains('@'));
    let files: Vec<_> = names.certificates.iter().filter(is_issued).collect();
    let Some(first_to_expire) = files.iter().map(|file| file.certificate.not_after).min() else {
        return CheckResult::Skipped(
            "The kubelet has no public certificate that an authority issued.".into(),
        );
    };
    let published = cluster.objects.node(&facts.node).and_then(|node| node.addresses.first());
    let wanted = published.or(names.node_addresses.first()).copied();
    let faults = files.iter().flat_map(|file| [out_of_date(file, names), lacks_address(file, wanted, facts)]);
    let passed = format!("The kubelet's certificates are valid until {}.", words::date(first_to_expire));
    CheckResult::Passed(passed).found_or(faults.flatten().collect())
}

fn out_of_date(file: &CertificateFile, names: &Names) -> Option<Finding> {
    let (certificate, now) = (&file.certificate, names.read_at);
    let (what, advice) = match now {
        _ if now > certificate.not_after => {
            (format!("expired on {}", words::date(certificate.not_after)), ADVICE)
        }
        _ if now < certificate.not_before => (
            format!("is not valid before {}", words::date(certificate.not_before)),
            "Correct the clock of this node, or of the server that issued the certificate.",
        ),
        _ => return None,
    };
    let why = format!(
        "The certificate is {}, and the node's clock says {}.",
        file.path.display(),
        words::date(now)
    );
    Some(
        fault(Cause::Certificate, format!("the kubelet's certificate {what}"))
            .because(why)
            .fix_advice(advice),
    )
}

/// A certificate without any address is a client's, or is meant to be checked by name.
fn lacks_address(file: &CertificateFile, wanted: Option<IpAddr>, facts: &Facts) -> Option<Finding> {
    let own: Vec<IpAddr> =
        file.certificate.addresses.iter().copied().filter(|it| !it.is_loopback()).collect();
    let fits =
        |&address: &IpAddr| wanted.map_or_else(|| facts.snapshot.is_local(address), |it| it == address);
    if own.is_empty() || own.iter().any(fits) {
        return None;
    }
    let lacking =
        wanted.map_or("any address of the node".to_owned(), |it| format!("the node's address {it}"));
    let own: Vec<String> = own.iter().map(IpAddr::to_string).collect();
    let why = format!(
        "The certificate is {}, and is for {}. The API server and metrics-server reject it if they verify it.",
        file.path.display(),
        list(&own, 4)
    );
    Some(
        fault(Cause::Certificate, format!("the kubelet's certificate is not for {lacking}"))
            .because(why)
            .fix_advice(ADVICE),
    )
}
