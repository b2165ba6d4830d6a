//! A rule that would drop the tunnel, the kubelet's port or the pods' traffic. The packets are only imagined: each
//! is replayed through the node's rules.

use super::passages::{KUBELET_PORT, Others, Passage, passages};
use super::{Answer, Facts, Finding};
use crate::diagnose::Cause;
use crate::netfilter::{Decision, Ending, Query, Ruleset, Way};
use crate::policy::{self, Account, Fix, Objects, Scene};
use crate::prose;

/// More than these on one line are no longer a fix that someone would read before running it.
const MOST_COMMANDS: usize = 4;

/// A packet that is certain to be discarded.
struct Stopped<'a> {
    packet: &'a Query<'a>,
    ending: Ending,
    account: Account,
}

pub fn check(facts: &Facts) -> Answer {
    let Some(firewall) = &facts.snapshot.firewall else {
        return Answer::Unknown("The rules were not read.".into());
    };
    let (ruleset, passages) = (Ruleset::from_firewall(firewall), passages(facts));
    let mut findings: Vec<Finding> = Vec::new();
    let mut doubt = firewall.unread.first().map(|(_, why)| format!("Some rules can't be read: {why}."));
    for passage in &passages {
        match judge(facts, &ruleset, passage) {
            Ok(found) => findings.extend(found),
            Err(why) => drop(doubt.get_or_insert(why)),
        }
    }
    let tunnel = if passages.iter().any(|passage| passage.is_tunnel) { "the tunnel, " } else { "" };
    match doubt {
        Some(why) => Answer::Unknown(why),
        None if passages.is_empty() => {
            Answer::Skipped("The node knows no other, and has no subnet where one could be.".into())
        }
        None => Answer::Passed(format!("No rule stops {tunnel}TCP {KUBELET_PORT} or the pods' traffic.")),
    }
    .found_or(findings)
}

/// The error says why it can't be told.
fn judge(facts: &Facts, ruleset: &Ruleset, passage: &Passage<'_>) -> Result<Option<Finding>, String> {
    let objects = Objects::default();
    let (mut stopped, mut doubt) = (Vec::new(), None);
    for packet in &passage.packets {
        let replay = ruleset.replay(packet);
        match (replay.result, passage.others) {
            (Decision::Accept, Others::Nodes) => continue,
            (Decision::Accept, _) => return Ok(None),
            (Decision::Drop | Decision::Reject, _) => {}
            (Decision::Unknown, _) => {
                let reason = replay.endings.iter().flat_map(|ending| &ending.reasons).next();
                let reason = reason.map(|reason| format!(": {reason}")).unwrap_or_default();
                doubt.get_or_insert(format!(
                    "It can't be told whether the rules stop {}{reason}.",
                    passage.what
                ));
                continue;
            }
        }
        let Some(ending) = replay.endings.into_iter().next() else { continue };
        let account = policy::account(&Scene {
            node: Some(&facts.node),
            host: Some(&facts.snapshot),
            is_tunnel: passage.is_tunnel,
            tracking: packet.tracking,
            ..Scene::new(ruleset, &ending, &objects)
        });
        stopped.extend(account.map(|account| Stopped { packet, ending, account }));
    }
    stopped.retain(|stopped| !is_meant(passage, stopped));
    match (stopped.is_empty(), doubt) {
        (true, None) => Ok(None),
        (true, Some(why)) => Err(why),
        (false, Some(why)) if passage.others != Others::Nodes => Err(why),
        (false, _) => Ok(finding(facts, passage, stopped)),
    }
}

fn is_meant(passage: &Passage<'_>, stopped: &Stopped<'_>) -> bool {
    match passage.others {
        Others::Pods => stopped.account.cause == Cause::NetworkPolicy,
        // Calico takes its tunnel's packets only from the nodes that it knows, and admits each as it joins.
        Others::Neighbours => {
            passage.is_tunnel && stopped.ending.rule.as_ref().is_some_and(|rule| rule.chain.contains("cali-"))
        }
        Others::Nodes | Others::SomeNode => false,
    }
}

fn finding(facts: &Facts, passage: &Passage<'_>, stopped: Vec<Stopped<'_>>) -> Option<Finding> {
    let far_end =
        |packet: &Query<'_>| if packet.way == Way::FromNode { packet.tuple.dst } else { packet.tuple.src };
    let far_ends: Vec<String> = stopped.iter().map(|stopped| far_end(stopped.packet).to_string()).collect();
    let mut commands: Vec<&str> = Vec::new();
    for stopped in &stopped {
        if let Some(Fix::Command(command)) = &stopped.account.fix
            && !commands.contains(&command.as_str())
        {
            commands.push(command);
        }
    }
    let Stopped { packet, ending, account } = stopped.first()?;
    let way = if packet.way == Way::FromNode { "to" } else { "from" };
    let whom = match passage.others {
        Others::Nodes => format!(" {way} {}", prose::list(&far_ends, 3)),
        Others::Neighbours => format!(" {way} any host of the node's subnet"),
        Others::Pods if packet.way == Way::ToNode => " from the node's own pods".to_owned(),
        Others::Pods => String::new(),
        Others::SomeNode => " from every other node".to_owned(),
    };
    let does = if ending.result == Decision::Reject { "rejects" } else { "drops" };
    let who = if account.cause == Cause::NetworkPolicy { "A NetworkPolicy" } else { "The firewall" };
    // A command admits one address. That mends it for a few known nodes, but not for stand-ins or pods.
    let mends = passage.others == Others::Nodes && (1..=MOST_COMMANDS).contains(&commands.len());
    let fix = match (&account.fix, commands.first()) {
        _ if mends => commands.join(" && "),
        (_, Some(command)) => {
            let all = if passage.others == Others::Pods { "the pods' range" } else { "the nodes' addresses" };
            format!("Admit {all} before that rule, as this does for one address: `{command}`")
        }
        _ if account.cause == Cause::NetworkPolicy => format!(
            "Trace a call with `podpath check metrics` or `podpath trace --port {KUBELET_PORT}`; `-o fix` then writes \
             the NetworkPolicy that admits it."
        ),
        (Some(Fix::Advice(advice)), _) => advice.clone(),
        _ => "Admit these packets before that rule.".to_owned(),
    };
    Some(Finding {
        cause: Some(account.cause),
        summary: format!("{who} {does} {}{whom}.", passage.what),
        why: std::iter::once(passage.purpose.to_owned()).chain(account.why.iter().cloned()).collect(),
        fix,
        fix_node: mends.then(|| facts.node.clone()),
        rule: ending.rule.clone(),
        ..Finding::default()
    })
}
