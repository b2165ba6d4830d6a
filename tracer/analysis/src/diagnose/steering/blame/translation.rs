//! A translation that leads nowhere: to a proxy that is not listening, or to a pod or container that is gone. What
//! kube-proxy translates is judged against the Service instead.

use std::net::SocketAddr;

use super::{Suspects, edits};
use crate::diagnose::case::Case;
use crate::diagnose::causes::no_listener::takes;
use crate::diagnose::steering::owner::{self, RuleOwner};
use crate::diagnose::steering::passage::Passage;
use crate::diagnose::steering::routing::RouteChoice;
use crate::diagnose::{Cause, Evidence, words};
use crate::path::{Direction, Place};
use crate::{Change, Clause, Finding, Fix, prose};
use podpath_netfilter::{Query, RuleRef};
use podpath_recording::{Proto, Tuple};

pub fn leads_nowhere(suspects: &Suspects<'_, '_>) -> Option<Finding> {
    let symptoms = [Cause::NoListener, Cause::NoRoute, Cause::Neighbour];
    if suspects.case.direction != Direction::Request || !suspects.is_one_of_or_unexplained(&symptoms) {
        return None;
    }
    let passage = suspects.passages.iter().rfind(|it| it.is_dnat() && it.first.packet.tunnel.is_none())?;
    let rule = &passage.rules()?.dnat.as_ref()?.rule;
    if RuleOwner::of(rule) == Some(RuleOwner::KubeProxy) {
        return None;
    }
    let translation = Translation { case: suspects.case, passage, rule };
    match suspects.symptom {
        Some(symptom) if symptom.cause == Cause::NoListener => Some(translation.to_closed_port(symptom)),
        symptom => translation.is_to_nobody(symptom).then(|| translation.to_nobody(symptom)),
    }
}

struct Translation<'c, 'a> {
    case: &'c Case<'a>,
    passage: &'c Passage<'a>,
    rule: &'c RuleRef,
}

impl Translation<'_, '_> {
    /// As in `on node-a, Docker's rule 2 in iptables-nft nat DOCKER redirects 10.0.0.1:80 to 172.17.0.2:80`.
    fn in_words(&self) -> String {
        let (from, to) = (words::destination(self.passage.before), words::destination(self.passage.after));
        format!("{}, {} redirects {from} to {to}", self.passage.in_or_on(), owner::name(self.rule))
    }

    fn to_closed_port(&self, symptom: &Finding) -> Finding {
        let (passage, port) = (self.passage, self.passage.after.dport);
        let finding = Finding {
            what: Clause::Statement(format!("{}, where nothing listens", self.in_words())),
            why: Vec::new(),
            ..symptom.clone()
        };
        if passage.in_pod() && passage.is_beside(self.case.last) {
            let where_it_got = match passage.received {
                None => format!(
                    "The packet never left the client's pod, so {} was not asked.",
                    passage.before.dst
                ),
                Some(_) => "The packet reached the server's pod, so the network is not at fault.".to_owned(),
            };
            return finding
                .because(where_it_got)
                .because(format!("Port {port} is for a proxy in that pod, a sidecar, which has not started yet or has exited."))
                .fix_advice(self.sidecar_advice());
        }
        match self.shadowed().filter(|&other| other != passage.before.destination() || passage.is_beside(self.case.last)) {
            Some(other) => self.delete(finding, other),
            None if passage.is_beside(self.case.last) => finding
                .because("The packet stayed on that node. Such a rule belongs to a local proxy or agent, and outlives it.")
                .fix_advice(format!("Start the program that should listen on port {port} there. If it was removed, delete the rule.")),
            None => Finding { why: symptom.why.clone(), ..finding }
                .fix_advice(format!("Start the server on port {port}, or correct the port in {}.", self.setting())),
        }
    }

    fn sidecar_advice(&self) -> String {
        let is_outbound = self.passage.received.is_none();
        let (name, wait, bypass) = match RuleOwner::of(self.rule) {
            Some(RuleOwner::Istio) => (
                "the istio-proxy sidecar (in ambient mode, the node's ztunnel)",
                "set holdApplicationUntilProxyStarts, or use native sidecars",
                "the annotation traffic.sidecar.istio.io/excludeOutboundPorts",
            ),
            Some(RuleOwner::Linkerd) => (
                "the linkerd-proxy sidecar",
                "set config.linkerd.io/proxy-await, or use native sidecars",
                "the annotation config.linkerd.io/skip-outbound-ports",
            ),
            _ => (
                "the sidecar",
                "make it a native sidecar, with restartPolicy: Always",
                "an exception to that rule",
            ),
        };
        let check = format!("Check that {name} is running and ready.");
        match is_outbound {
            true => format!(
                "{check} To start it before the application, {wait}. An init container that runs before it needs {bypass}."
            ),
            false => format!("{check} Send the pod no traffic until it is."),
        }
    }

    fn setting(&self) -> &'static str {
        match RuleOwner::of(self.rule) {
            Some(RuleOwner::Portmap) => "the containerPort that goes with the pod's hostPort",
            Some(RuleOwner::Docker) => "the container's published port",
            _ => "that rule",
        }
    }

    /// Whether something shows that no pod, container or host has the new address.
    fn is_to_nobody(&self, symptom: Option<&Finding>) -> bool {
        let (case, target) = (self.case, self.passage.after.dst);
        let objects = case.context.objects;
        let is_on_link = || {
            let choice = RouteChoice::of(self.passage);
            choice.is_some_and(|it| it.routed.next_hops().iter().any(|hop| hop.gateway.is_none()))
        };
        match case.owner(target) {
            Some((_, place)) => place == Place::Vacant,
            None if objects.pod_at(target).is_some() || objects.node_at(target).is_some() => false,
            // These two translate only to their own node's pods and containers.
            None if matches!(RuleOwner::of(self.rule), Some(RuleOwner::Portmap | RuleOwner::Docker)) => true,
            None => {
                let is_silent = symptom.is_some_and(|it| it.cause == Cause::Neighbour) && is_on_link();
                is_silent || objects.node_of_pod_address(target).is_some()
            }
        }
    }

    fn to_nobody(&self, symptom: Option<&Finding>) -> Finding {
        let what = format!("{}, and no pod or host has that address", self.in_words());
        let finding = match symptom {
            Some(symptom) => Finding { what: Clause::Statement(what), why: Vec::new(), ..symptom.clone() }
                .because(format!("After the translation, {}.", symptom.what.statement())),
            None => Finding::new(Cause::NoRoute, Evidence::Inferred, what),
        };
        let finding = finding.noting(match RuleOwner::of(self.rule) {
            Some(RuleOwner::Portmap) => {
                Some("The rule is for a hostPort. It stays when a pod is removed without the network plugin's cleanup.".to_owned())
            }
            Some(RuleOwner::Docker) => Some("The rule is for the published port of a container that is gone.".to_owned()),
            _ => None,
        });
        match self.shadowed() {
            Some(other) => self.delete(finding, other),
            None => finding.fix_advice(format!(
                "Start the pod or container that should serve {}. Then delete this rule, which would come before its own.",
                words::destination(self.passage.before)
            )),
        }
    }

    /// The server that would get the packet without this rule, if one is there.
    fn shadowed(&self) -> Option<SocketAddr> {
        let (passage, case) = (self.passage, self.case);
        let query = Query { without: std::slice::from_ref(self.rule), ..passage.open_query() };
        let is_served = |&other: &SocketAddr| match case.owner(other.ip()) {
            _ if other == passage.after.destination() => false,
            Some((at, Place::Host)) => {
                let tuple = Tuple { dst: other.ip(), dport: other.port(), ..passage.before };
                let state = at.node.full_near(at.node.netns, at.time);
                state.is_some_and(|state| state.listeners.iter().any(|listener| takes(listener, tuple)))
            }
            Some((_, Place::Pod)) => true,
            _ => case.context.objects.pod_at(other.ip()).is_some(),
        };
        passage.ruleset()?.destinations(&query)?.into_iter().find(is_served)
    }

    fn delete(&self, finding: Finding, other: SocketAddr) -> Finding {
        let fix = edits::fix(self.passage.location(), edits::delete(self.rule));
        let note = "A UDP client that keeps its source port keeps its old conntrack entry.";
        finding.because(prose::sentence(&format!("without that rule, the packet would go to {other}"))).fix(
            match fix {
                Some(fix) if self.passage.before.proto == Proto::UDP => fix.with_note(note),
                Some(fix) => fix,
                None => Fix::advice(format!("Delete {}.", owner::name(self.rule)))
                    .with_change(self.passage.location(), Change::delete_rule(self.rule)),
            },
        )
    }
}
