//! ufw: whether a drop is its own, and the command that allows the flow.

use std::collections::BTreeMap;

use super::accept::{AcceptRule, optional, words};
use super::{Remedy, direct};
use crate::Command;
use crate::policy::DropContext;
use podpath_netfilter::{Action, EditAction, HookPoint, Rule, RuleEdit, RuleRef};
use podpath_recording::Proto;

pub fn owns(context: &DropContext<'_>, rule: &RuleRef) -> bool {
    let enters = |action: &Action| matches!(action, Action::Jump(chain) if part(chain).is_some());
    part(&rule.chain).is_some()
        || (rule.index.is_none() && context.steps_beside(rule).any(|step| enters(&step.action)))
}

pub fn remedy(context: &DropContext<'_>, rule: &RuleRef, accept: &AcceptRule) -> Option<Remedy> {
    let own = part(&rule.chain);
    // What before.rules drops never reaches the user's rules, and those know only TCP and UDP.
    let is_early = own.is_some_and(|own| own.starts_with("before") || own == "not-local");
    let Some(hook) =
        rule.hook.filter(|_| matches!(accept.proto, None | Some(Proto::TCP | Proto::UDP)) && !is_early)
    else {
        return direct(context, rule, accept);
    };
    let version = if accept.is_ipv6() { "6" } else { "" };
    let chain = format!("ufw{version}-user-{}", hook.to_string().to_lowercase());
    let rules = context.ruleset.table_of(rule)?.chain(&chain).map_or(&[][..], |chain| &chain.rules);
    // ufw keeps one rule for each set of matches. It will not prepend a second, but `allow` replaces the first.
    let twin = rules.iter().position(|other| has_matches_of(other, accept)).map(|index| index + 1);
    let ufw = |verb| command(verb, hook, accept);
    let (command, position) = match (own.is_some_and(|own| own.starts_with("user")), twin) {
        (false, _) => (ufw(""), None),
        (true, None) => (ufw("prepend"), Some(1)),
        (true, Some(_)) if (&chain, twin) == (&rule.chain, rule.index) => (ufw(""), twin),
        (true, Some(_)) => (ufw("").and(ufw("delete")).and(ufw("prepend")), Some(1)),
    };
    let insert = EditAction::Insert { position, text: accept.text(rule.backend) };
    Some(Remedy { command, edits: vec![RuleEdit::in_chain(rule, &chain, insert)], note: None })
}

/// The rest of the name of one of ufw's chains, as in `user-input`.
fn part(chain: &str) -> Option<&str> {
    chain.strip_prefix("ufw-").or(chain.strip_prefix("ufw6-"))
}

fn has_matches_of(rule: &Rule, accept: &AcceptRule) -> bool {
    let compared = ["-s", "-d", "-p", "-i", "-o", "--sport", "--dport", "--sports", "--dports"];
    let words = words(&rule.text);
    let pairs =
        words.iter().zip(words.iter().skip(1)).filter(|(option, _)| compared.contains(&option.as_str()));
    let found: BTreeMap<String, String> =
        pairs.map(|(option, value)| (option.clone(), value.clone())).collect();
    let wanted = [
        Some(("-s".to_owned(), accept.src.0.to_string())),
        accept.dst.map(|dst| ("-d".to_owned(), dst.0.to_string())),
        accept.protocol().map(|proto| ("-p".to_owned(), proto)),
        accept.port.map(|port| (format!("--{}", accept.port_name()), port.to_string())),
    ];
    found == wanted.into_iter().flatten().collect()
}

fn command(verb: &str, hook: HookPoint, accept: &AcceptRule) -> Command {
    let route = if hook == HookPoint::Forward { "route" } else { "" };
    let out = if hook == HookPoint::Output { "out" } else { "" };
    let port = |is_source| {
        optional(accept.port.filter(|_| accept.port_is_source == is_source), |it| format!("port {it}"))
    };
    let dst = accept.dst.map_or_else(|| "any".to_owned(), |dst| dst.to_string());
    let ends = format!("from {} {} to {dst} {}", accept.src, port(true), port(false));
    let proto = optional(accept.proto, |proto| format!("proto {proto}"));
    Command::new(words(&format!("ufw {route} {verb} allow {out} {proto} {ends}")))
}
