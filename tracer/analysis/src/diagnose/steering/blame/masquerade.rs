//! `not_masqueraded`: a request left the cluster with a pod's address, and got no answer.

use std::time::Duration;

use super::{Suspects, edits};
use crate::diagnose::case::Case;
use crate::diagnose::steering::edge::{Edge, Source};
use crate::diagnose::steering::owner::{self, RuleOwner};
use crate::diagnose::steering::passage::Passage;
use crate::diagnose::steering::peers::{CALICO_PROTOCOLS, is_private};
use crate::diagnose::{Cause, Evidence};
use crate::path::DNS_PORT;
use crate::path::Direction;
use crate::{Finding, Fix};
use podpath_netfilter::{Backend, Family, HookPoint, RuleRef, Ruleset, SteeringRule};
use podpath_recording::{Proto, RouteKind};

/// An answer from outside has come by then, if one comes.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
/// The chains in which each program masquerades, whether or not it has been told to.
const CHAINS: [&str; 5] =
    ["IP-MASQ-AGENT", "IP-MASQ", "AWS-SNAT-CHAIN-0", "CILIUM_POST_nat", "FLANNEL-POSTRTG"];

pub fn missing(suspects: &Suspects<'_, '_>) -> Option<Finding> {
    let (case, passage) = (suspects.case, suspects.passages.last()?);
    if suspects.symptom.is_some() || !awaits_first_answer(case) {
        return None;
    }
    let edge = Edge::of(case).filter(|edge| edge.source == Source::Pod && !edge.is_for_service())?;
    let state = passage.state()?;
    // Where pods have addresses of the node's own network, as on AWS, or global ones, that network routes them.
    let on_uplink = state.addresses.iter().any(|own| {
        own.net.contains(&edge.src)
            && state.link(own.device).is_some_and(|link| !link.leads_to_pods(state) && link.tunnel.is_none())
    });
    if (on_uplink && is_private(edge.dst)) || (edge.src.is_ipv6() && !is_private(edge.src)) {
        return None;
    }
    let exemptions = passage.rules().into_iter().flat_map(|rules| &rules.snat_exemptions);
    // kube-proxy masquerades only what it has marked, and lets everything else return.
    let exemption = exemptions.into_iter().find(|it| RuleOwner::of(&it.rule) != Some(RuleOwner::KubeProxy));
    let owner = exemption.and_then(|it| RuleOwner::of(&it.rule)).or_else(|| masquerader(passage));
    let what = format!(
        "it left {} without masquerade, with the pod's address {} as its source",
        edge.node, edge.src
    );
    let finding = Finding::new(Cause::NotMasqueraded, Evidence::Inferred, what)
        .because(reason(passage, exemption))
        .because(format!(
            "The answer can come back only if the network routes {} to {}, and no source check drops the request.",
            edge.src, edge.node
        ));
    let lasting = lasting_fix(owner, &edge);
    Some(finding.fix(match command(passage, &edge) {
        Some(fix) => fix.with_note(format!(
            "That masquerades only this pod's traffic to {}, until a reboot. {lasting}",
            edge.dst
        )),
        None => Fix::advice(lasting),
    }))
}

/// Only TCP, a DNS query and a ping are sure to expect one.
fn awaits_first_answer(case: &Case<'_>) -> bool {
    let tuple = case.last.packet.tuple;
    let asks = case.last.packet.is_syn()
        || tuple.proto.is_icmp()
        || (tuple.proto, tuple.dport) == (Proto::UDP, DNS_PORT);
    let has_waited = case.node.until.since(case.trail.last_hop().since) >= ANSWER_TIMEOUT;
    let is_unanswered = case.flow.steps.iter().all(|step| step.direction == Direction::Request);
    asks && has_waited && is_unanswered && case.refusal.is_none()
}

fn reason(passage: &Passage<'_>, exemption: Option<&SteeringRule>) -> String {
    match (exemption, passage.rules()) {
        (Some(exemption), _) => format!("It was exempted from masquerade by {}.", owner::name(&exemption.rule)),
        (None, Some(rules)) if rules.snat.is_some() => {
            "A rule would masquerade it now, so the rules changed, or its conntrack entry is older than they are.".to_owned()
        }
        (None, Some(_)) => format!("No rule on {} masquerades it.", passage.node.name),
        (None, None) => format!("The recording has no rules of {}.", passage.node.name),
    }
}

/// The program whose job it would be.
fn masquerader(passage: &Passage<'_>) -> Option<RuleOwner> {
    let (ruleset, state) = (passage.ruleset()?, passage.state()?);
    let by_chain = CHAINS.into_iter().find(|chain| has_chain(ruleset, chain)).and_then(RuleOwner::by_name);
    let has_blocks = state
        .routes
        .iter()
        .any(|it| it.kind == RouteKind::Blackhole && CALICO_PROTOCOLS.contains(&it.protocol));
    let has_device = |prefix: &str| state.links.iter().any(|link| link.name.starts_with(prefix));
    // Under Canal, the pods' devices are Calico's, and flannel has the pods' range and masquerades.
    let by_devices = match !has_blocks && has_device("flannel") {
        true => Some(RuleOwner::Flannel),
        false => has_device("cali").then_some(RuleOwner::Calico),
    };
    by_chain.or(by_devices)
}

fn has_chain(ruleset: &Ruleset, name: &str) -> bool {
    let families = [Family::Ip, Family::Ip6];
    let backends = [Backend::IptablesLegacy, Backend::IptablesNft];
    let mut tables =
        backends.into_iter().flat_map(|backend| families.map(|family| ruleset.table(backend, family, "nat")));
    tables.any(|table| table.is_some_and(|table| table.chain(name).is_some()))
}

fn lasting_fix(owner: Option<RuleOwner>, edge: &Edge) -> String {
    let (src, dst) = (edge.src, edge.dst);
    let setting = match owner {
        Some(RuleOwner::Calico) => {
            format!(
                "Set natOutgoing: true on the Calico IPPool that has {src}, and keep {dst} out of all IPPools"
            )
        }
        Some(RuleOwner::Flannel) if src.is_ipv6() => {
            "Run flannel with --ip-masq (k3s: --flannel-ipv6-masq)".to_owned()
        }
        Some(RuleOwner::Flannel) => {
            format!("Run flannel with --ip-masq, and with a Network that has {src} and not {dst}")
        }
        Some(RuleOwner::IpMasqAgent) => format!("Take {dst} out of ip-masq-agent's nonMasqueradeCIDRs"),
        Some(RuleOwner::AwsVpcCni) => {
            format!(
                "Set AWS_VPC_K8S_CNI_EXTERNALSNAT=false, and take {dst} out of AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS"
            )
        }
        Some(RuleOwner::Cilium) => {
            format!("Turn on Cilium's masquerading, and keep {dst} out of its native routing CIDR")
        }
        _ => "Have the network plugin masquerade what leaves the cluster".to_owned(),
    };
    format!("{setting}. Or ask that network's owner to route the pods' range to the nodes.")
}

/// In the iptables that has the node's other NAT rules. None where they are all in nftables.
fn command(passage: &Passage<'_>, edge: &Edge) -> Option<Fix> {
    let family = if edge.src.is_ipv6() { Family::Ip6 } else { Family::Ip };
    let ruleset = passage.ruleset()?;
    let size = |backend| Some(ruleset.table(backend, family, "nat")?.chain("POSTROUTING")?.rules.len());
    let backends = [Backend::IptablesLegacy, Backend::IptablesNft].into_iter();
    let (_, backend) = backends.filter_map(|backend| Some((size(backend)?, backend))).max()?;
    let first = RuleRef {
        backend,
        family,
        table: "nat".to_owned(),
        chain: "POSTROUTING".to_owned(),
        index: size(backend).filter(|&rules| rules > 0).map(|_| 1),
        text: String::new(),
        counter_delta: None,
        hook: Some(HookPoint::Postrouting),
        comments: Vec::new(),
    };
    edits::fix(
        passage.location(),
        [edits::insert(&first, &format!("-s {} -d {} -j MASQUERADE", edge.src, edge.dst))],
    )
}
