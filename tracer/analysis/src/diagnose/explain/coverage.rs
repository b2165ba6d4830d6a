//! Signs in the files that they lack what would decide the packet. Then "accepted" is no answer.

use podpath_netfilter::{Decision, NatKind, Ruleset, Table, Tracking, Way};
use podpath_recording::CtState;

use super::traversal::Traversal;
use super::{Explanation, Question};
use crate::kubernetes::Objects;
use crate::policy::enforcer::Enforcer;

/// Felix writes rules for each of these devices that it has.
const CALICO_DEVICES: [&str; 3] = ["cali", "vxlan.calico", "vxlan-v6.calico"];

pub fn qualify(
    explanation: &mut Explanation,
    ruleset: &Ruleset,
    question: &Question<'_>,
    traversals: &[Traversal<'_>],
    objects: &Objects,
) {
    if explanation.result != Decision::Accept {
        return;
    }
    let is_for_node = traversals.iter().all(|traversal| traversal.way == Way::ToNode);
    let is_translated = explanation.nat.iter().any(|it| it.what == NatKind::Dnat);
    let missing = lacks_calico(ruleset, question)
        .or_else(|| in_bpf(ruleset, question, objects).filter(|_| !is_for_node || is_translated))
        .or_else(|| untranslated_service(ruleset, question, objects).filter(|_| !is_translated));
    if let Some(why) = missing {
        explanation.give_up(&format!("these rules accept the packet, but {why}"));
    } else if has_chain(ruleset, |chain| chain == "KUBE-FORWARD") && !has_service_rules(ruleset) {
        let assumed = "The dumps have kube-proxy's filter rules and not its nat table, so podpath assumes that NAT does \
                       not change the packet. Save the whole output of `iptables-save`.";
        explanation.premises.push(assumed.into());
    }
}

fn has_chain(ruleset: &Ruleset, is_wanted: impl Fn(&str) -> bool) -> bool {
    ruleset.tables().flat_map(Table::chains).any(|chain| is_wanted(&chain.name))
}

fn has_service_rules(ruleset: &Ruleset) -> bool {
    let has_them = |table: &Table| table.name == "nat" && table.chain("KUBE-SERVICES").is_some();
    ruleset.tables().any(|table| table.name == "kube-proxy" || has_them(table))
}

fn lacks_calico(ruleset: &Ruleset, question: &Question<'_>) -> Option<String> {
    let mut links = question.routes?.links.iter();
    let device = links.find(|link| CALICO_DEVICES.iter().any(|start| link.name.starts_with(start)))?;
    let has_rules = has_chain(ruleset, |chain| chain.contains("cali-"));
    (!has_rules && Enforcer::on_node(ruleset, question.routes).is_none()).then(|| {
        format!(
            "the routes have Calico's device {}, and the dumps have none of its rules: add the output of \
             `iptables-legacy-save`, `iptables-nft-save` and `nft list ruleset`",
            device.name
        )
    })
}

/// With the pods among the objects, their policies have given the answer.
fn in_bpf(ruleset: &Ruleset, question: &Question<'_>, objects: &Objects) -> Option<String> {
    let enforcer = question.enforcer(ruleset).filter(|it| matches!(it, Enforcer::Program(_)))?;
    objects.pods().next().is_none().then(|| {
        format!(
            "{} enforces policy in BPF, which no dump shows: add the pods and policies with --objects",
            enforcer.name()
        )
    })
}

fn untranslated_service(ruleset: &Ruleset, question: &Question<'_>, objects: &Objects) -> Option<String> {
    let service = objects.service_at(question.to.0, question.to.1?, question.proto)?;
    if question.tracking != Tracking::State(CtState::New) {
        return None;
    }
    let why = match has_service_rules(ruleset) {
        true => "Either IPVS serves it, or kube-proxy's rules are not up to date",
        false => "Either kube-proxy's rules were not saved, or IPVS or a BPF program serves it",
    };
    Some(format!(
        "it is for the Service {}, and no rule sends it to a backend. {why}. Ask again with a backend's address in --to",
        service.name
    ))
}
