//! Faults of the set-up that show only once a connection has failed: a wrong `targetPort`, a resolver that is not
//! the cluster's, a hostPort without its rule, and a load balancer that passes nothing on.

use super::answer::replace_verdict;
use super::{Attempt, ConnectOutcome, Defect, Role, TargetObject};
use crate::diagnose::{Cause, Evidence, FlowReport, Outcome};
use crate::kubernetes::{Objects, ServiceFault};
use crate::{Finding, Fix};

/// Adds what the objects say to a failed flow's verdict, and returns the fault that is behind it.
pub fn explain(attempt: &Attempt, flow: &mut FlowReport, objects: &Objects) -> Option<Defect> {
    let pod = objects.pod_at(flow.server.address);
    if let Some((pod, why)) = pod.and_then(|pod| Some((pod, pod.not_ready.as_ref()?))) {
        flow.verdict.why.push(format!("The pod {} is not ready. It {why}.", pod.name));
    }
    match (attempt.destination.role, flow.verdict.cause) {
        (Role::ForeignResolver, cause)
            if !attempt.seen.ending.got_through() && cause != Some(Cause::NetworkPolicy) =>
        {
            Some(dead_resolver(attempt, flow, objects))
        }
        (Role::HostPort, Some(Cause::NoListener)) if flow.server.address == flow.dst => {
            flow.verdict.why.push(format!(
                "{} declares this hostPort, but no rule on the node translated the packet to the pod.",
                attempt.destination.name_or_address()
            ));
            flow.verdict.fix = Some(Fix::advice(
                "Check that the node's CNI configuration chains the portmap plugin. Then delete the pod, because \
                 portmap writes its rules only when a pod starts.",
            ));
            None
        }
        (_, Some(Cause::NoListener)) => wrong_target_port(attempt, flow, objects),
        _ => None,
    }
}

fn dead_resolver(attempt: &Attempt, flow: &mut FlowReport, objects: &Objects) -> Defect {
    let (client, address) = (&attempt.client, attempt.destination.address.ip());
    let dns = objects.dns_service().and_then(|service| service.cluster_addresses.first());
    let is_node_local = podpath_recording::is_link_local(address);
    let advice = match (&client.pod, dns) {
        (Some(_), _) if is_node_local => format!("Check the NodeLocal DNS pod on {}.", client.node),
        (Some(_), Some(dns)) => format!(
            "The cluster's DNS is at {dns}. Correct the pod's dnsPolicy and dnsConfig, or the kubelet's clusterDNS \
             on {}, and create the pod again.",
            client.node
        ),
        _ => "Correct the client's /etc/resolv.conf, or bring that name server back.".to_owned(),
    };
    // Whatever else the nodes did with a packet for nobody, the address is the mistake.
    if matches!(
        flow.verdict.cause,
        None | Some(Cause::NoRoute | Cause::Neighbour | Cause::ServiceRules | Cause::NotMasqueraded)
    ) {
        let finding =
            Finding::new(Cause::Dns, Evidence::Observed, format!("no name server answers at {address}"));
        replace_verdict(attempt, flow, Outcome::Unanswered, finding);
    }
    let why = format!("{} uses the name server {address}, which does not answer it.", client.name());
    Defect::new(client.name(), why).with_fix(advice)
}

fn wrong_target_port(attempt: &Attempt, flow: &mut FlowReport, objects: &Objects) -> Option<Defect> {
    let (pod, refused) = (objects.pod_at(flow.server.address)?, flow.server.port?);
    let services = objects.services_in(&pod.name.namespace).filter(|it| match attempt.destination.object() {
        Some(TargetObject::Service(name)) => it.name.to_string() == name,
        _ => true,
    });
    let mut ports = services.flat_map(|service| service.ports.iter().map(move |port| (service, port)));
    let (service, port) = ports.find(|(service, port)| {
        objects
            .endpoints(&service.name, port)
            .any(|it| (it.address, it.port) == (flow.server.address, refused))
    })?;
    let fault = ServiceFault::undeclared_port(objects, service, port)?;
    flow.verdict.fix = None;
    Some(Defect::of_service(format!("svc/{}", service.name), fault))
}

/// For a connection from outside that failed, and that is in no recording although its nodes were recorded.
pub fn never_arrived(attempt: &Attempt, flow: &mut FlowReport) {
    let destination = &attempt.destination;
    let (cause, what, advice) = match (destination.role, &destination.node) {
        (Role::LoadBalancer, _) => (
            Cause::LoadBalancer,
            "the connection reached no node",
            "Check the load balancer: that its address is announced or routed to it, its listener on this port, its \
             health checks, and the firewalls before and behind it.",
        ),
        (_, Some(_)) => (
            Cause::Underlay,
            "no packet of it arrived there",
            "Check the route to the node, and the firewalls or security groups in front of it.",
        ),
        _ => return,
    };
    let outcome = match attempt.seen.ending {
        ConnectOutcome::TimedOut | ConnectOutcome::NoRoute(_) => Outcome::Lost,
        _ => Outcome::Refused,
    };
    let finding = Finding::new(cause, Evidence::Inferred, what)
        .because(crate::prose::sentence(&attempt.seen.ending.to_string()))
        .fix(Fix::next_step(advice));
    replace_verdict(attempt, flow, outcome, finding);
    flow.verdict.node = None;
}
