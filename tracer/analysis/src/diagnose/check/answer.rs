//! Faults in what a server answered: its certificate, its HTTP status, or a name that it does not know.

use super::{Attempt, Chain, ConnectOutcome, HttpCheck, SeenCertificate, Trust};
use crate::diagnose::{Cause, Degraded, Evidence, FlowReport, Outcome, Verdict, words};
use crate::kubernetes::Objects;
use crate::path::Direction;
use crate::prose::list;
use crate::{Clause, Finding, Fix};

const NETWORK_IS_FINE: &str = "The network is fine: the packets got through, and the server answered.";
const MAX_NAMED: usize = 6;

/// Puts the answer's fault into the verdict of a flow that the network delivered.
pub fn judge(attempt: &Attempt, flow: &mut FlowReport, objects: &Objects) {
    if flow.verdict.outcome != Outcome::Delivered && flow.verdict.cause != Some(Cause::Application) {
        return;
    }
    let server = flow.server.pod.clone().unwrap_or_else(|| attempt.destination.name_or_address());
    let finding = unknown_name(attempt, objects)
        .or_else(|| bad_certificate(attempt, attempt.seen.certificate.as_ref()?))
        .or_else(|| bad_status(attempt, &server));
    if let Some(finding) = finding {
        replace_verdict(attempt, flow, Outcome::Refused, finding.because(NETWORK_IS_FINE));
    } else if let (Some(status @ 500..), None) = (attempt.seen.status, &attempt.destination.http) {
        flow.verdict.degraded = Some(Box::new(Degraded {
            cause: Cause::HttpStatus,
            node: flow.server.node.clone(),
            direction: None,
            summary: format!("{server} answered HTTP {status} to GET /."),
            decided_by: None,
            fix: Some(Fix::next_step("To make this fail the check, give a URL or --expect-status.")),
        }));
    }
}

/// A verdict that rests on the client's view.
pub fn replace_verdict(attempt: &Attempt, flow: &mut FlowReport, outcome: Outcome, finding: Finding) {
    let summary =
        format!("From {} to {}, {}", attempt.client.name(), attempt.destination, finding.what.statement());
    flow.verdict = Verdict {
        cause: Some(finding.cause),
        node: flow.server.node.clone().filter(|_| outcome == Outcome::Refused),
        direction: Some(Direction::Request),
        clause: Some(Clause::Statement(finding.what.statement())),
        why: finding.why,
        fix: finding.fix,
        ..Verdict::new(outcome, finding.evidence, summary)
    };
}

/// Why a connection that worked does not prove that the real client's would.
pub fn doubt(Attempt { destination, seen, .. }: &Attempt) -> Option<String> {
    let server = destination.host.clone().unwrap_or_else(|| destination.name_or_address());
    let unknown = seen.certificate.as_ref().filter(|it| it.chain == Chain::UnknownAuthority);
    if let Some(certificate) = unknown.filter(|_| destination.tls.trust == Trust::Usual) {
        return Some(format!(
            "The certificate of {server} is issued by {}, which is neither the cluster's authority nor one of the \
             client's system. If the real client trusts it, give --cacert FILE; if it verifies nothing, --insecure.",
            certificate.leaf.issuer
        ));
    }
    let lacks_status =
        destination.http.is_some() && seen.status.is_none() && seen.ending == ConnectOutcome::Answered;
    lacks_status.then(|| format!("{server} wants a client certificate, so its HTTP status was not seen."))
}

fn observed(cause: Cause, what: String, advice: impl Into<String>) -> Finding {
    Finding::new(cause, Evidence::Observed, what).fix(Fix::next_step(advice))
}

fn unknown_name(attempt: &Attempt, objects: &Objects) -> Option<Finding> {
    let Attempt { destination, seen, .. } = attempt;
    let name = destination.question.as_deref().filter(|_| destination.role.is_resolver())?;
    let tried =
        format!("With its search path, the client asked for {}.", list(&destination.search, MAX_NAMED));
    let finding = match &seen.ending {
        ConnectOutcome::NoSuchName => observed(
            Cause::Dns,
            format!("the name {name} does not exist for this client"),
            name_advice(name, attempt, objects),
        ),
        ConnectOutcome::ServerFailure(words) => observed(
            Cause::Dns,
            format!("the name server answered {words}"),
            "Read the name server's log. For a name outside the cluster, check the servers that it forwards to.",
        ),
        _ => return None,
    };
    Some(finding.noting((destination.search.len() > 1).then_some(tried)))
}

fn name_advice(name: &str, attempt: &Attempt, objects: &Objects) -> String {
    let mut labels = name.split('.');
    let (first, second) = (labels.next().unwrap_or_default(), labels.next());
    let services = || objects.services().map(|service| &service.name);
    let exact = services().find(|it| it.name == first && Some(it.namespace.as_str()) == second);
    let near = || {
        let distances = services().map(|it| (strsim::damerau_levenshtein(&it.name, first), it));
        let near = distances.filter(|(distance, _)| *distance <= first.len() / 4 + 1);
        let is_short = name.split('.').count() <= 2 || name.contains(".svc");
        near.filter(|_| is_short)
            .min_by_key(|(distance, it)| (*distance, Some(it.namespace.as_str()) != second))
    };
    let uses_cluster_dns = attempt.destination.search.iter().any(|candidate| candidate.contains(".svc."))
        && attempt.destination.role == super::Role::Resolver;
    match (exact, near()) {
        (Some(service), _) if uses_cluster_dns => format!(
            "The Service {service} exists. A headless one has a name only while it has a ready pod; otherwise check \
             the cluster's domain, and the name server's log."
        ),
        (Some(service), _) => format!(
            "The Service {service} exists, but this client does not ask the cluster's DNS for it. A pod needs \
             dnsPolicy ClusterFirst, or on the host network ClusterFirstWithHostNet."
        ),
        (None, Some((_, service))) => {
            format!(
                "The cluster has the Service {service}. From a pod, its name is {}.{}.",
                service.name, service.namespace
            )
        }
        (None, None) => "Correct the name, or create its record.".to_owned(),
    }
}

fn bad_certificate(attempt: &Attempt, seen: &SeenCertificate) -> Option<Finding> {
    let (tls, leaf) = (&attempt.destination.tls, &seen.leaf);
    let fault = |what: String, advice: &str| observed(Cause::Certificate, what, advice);
    let finding = match (&tls.trust, &seen.chain) {
        (Trust::Anything(_), _) => return None,
        _ if seen.seen_at > leaf.not_after => {
            let advice = match attempt.destination.object() {
                Some(super::TargetObject::Node(_)) => {
                    "Renew the certificate, and restart the server. RKE2 and k3s do both when their service on the node restarts."
                }
                _ => "Renew the certificate, and have the server load it.",
            };
            fault(format!("the server's certificate expired on {}", words::date(leaf.not_after)), advice)
        }
        _ if seen.seen_at < leaf.not_before => fault(
            format!("the server's certificate is not valid before {}", words::date(leaf.not_before)),
            "Correct the clock of the client's machine, or of the one that issued the certificate.",
        )
        .because(format!("The client's clock says {}.", words::date(seen.seen_at))),
        (_, Chain::OutOfDate(authority)) => fault(
            format!("the certificate of the authority {} is out of date", authority.subject),
            "Renew the authority's certificate, in the server's chain and in the client's bundle.",
        )
        .because(format!(
            "It is valid from {} to {}.",
            words::date(authority.not_before),
            words::date(authority.not_after)
        )),
        (Trust::Bundle(source), Chain::UnknownAuthority) => fault(
            format!("the server's certificate is not signed by an authority in {source}"),
            &format!(
                "Put the authority that signed it into {source}, or give the server a certificate from one that is there."
            ),
        ),
        (Trust::System(owner), Chain::UnknownAuthority) => fault(
            format!(
                "{owner} has no caBundle, and no authority of the client's system signed the server's certificate"
            ),
            "Set the caBundle. If a controller such as cert-manager should inject it, read that controller's log.",
        ),
        (_, Chain::WrongUsage) => fault(
            "the server's certificate is not issued for servers".to_owned(),
            "Issue a certificate with the extended key usage serverAuth.",
        ),
        _ if !tls.hosts.is_empty() && !tls.hosts.iter().any(|host| leaf.is_for(host)) => {
            let (wanted, own) = (tls.hosts.join(" or "), leaf.hosts());
            let own = if own.is_empty() {
                "no name: a common name does not count".to_owned()
            } else {
                list(&own, MAX_NAMED)
            };
            fault(
                format!("the server's certificate is not for {wanted}"),
                &format!(
                    "Give the server a certificate that has {wanted} among its subject alternative names."
                ),
            )
            .because(format!("It is for {own}."))
        }
        _ => return None,
    };
    let is_assumed = tls.trust == Trust::Unknown;
    let assumed = "podpath assumes that the real client verifies it. If that does not, add --insecure.";
    let finding =
        finding.because(format!("Its subject is {}, and its issuer {}.", leaf.subject, leaf.issuer));
    Some(finding.noting(is_assumed.then(|| assumed.to_owned())))
}

fn bad_status(attempt: &Attempt, server: &str) -> Option<Finding> {
    let (HttpCheck { path, expected_status }, status) =
        (attempt.destination.http.as_ref()?, attempt.seen.status?);
    let instead = match *expected_status {
        Some(expected) if status != expected => format!(", and not {expected}"),
        None if status >= 500 => String::new(),
        _ => return None,
    };
    let advice = match status {
        502 | 504 => {
            format!("{server} is a proxy that could not reach its backend. Check the Service behind it.")
        }
        _ => format!("Read the log of {server}."),
    };
    Some(observed(
        Cause::HttpStatus,
        format!("{server} answered HTTP {status} to GET {path}{instead}"),
        advice,
    ))
}
