//! Any other rule or chain policy, and the command that lets just this flow through it.

mod accept;
mod firewalld;
mod ufw;

use self::accept::AcceptRule;
pub use self::accept::Allowance;
use self::firewalld::Firewalld;
use super::DropContext;
use super::context::{AddressKind, proto_and_port};
use crate::cause::Cause;
use crate::{Change, Command, Finding, Fix};
use podpath_netfilter::{Backend, EditAction, Ending, RuleEdit, RuleRef};

/// A command that opens the firewall, and the rules that it yields.
struct Remedy {
    command: Command,
    edits: Vec<RuleEdit>,
    /// What the command does not do.
    note: Option<String>,
}

/// firewalld and ufw rewrite their rules, so a change goes through them where it can.
pub fn explain(context: &DropContext<'_>, rule: &RuleRef) -> Finding {
    let (accept, mut why) = (AcceptRule::new(context), reasons(context, rule));
    let (mut what, remedy) = if let Some(firewalld) = Firewalld::owning(context, rule) {
        why.extend(firewalld.reasons());
        (format!("{}, in the chain {}", firewalld.name(), rule.chain), firewalld.remedy(&accept))
    } else if ufw::owns(context, rule) {
        (format!("ufw, in the chain {}", rule.chain), ufw::remedy(context, rule, &accept))
    } else {
        (plain_name(rule), direct(context, rule, &accept))
    };
    if let Some(address) = context.in_pod {
        what += &format!(", inside {}", context.pod_name(address));
    }
    let fix = match remedy.filter(|remedy| remedy.command.is_printable()) {
        Some(remedy) => fix(context, remedy),
        None => {
            let seen = context.seen();
            let by = if is_owned(context, rule) {
                " Only the program that owns the table can change it."
            } else {
                ""
            };
            Fix::advice(format!("Accept {} from {} before that rule.{by}", proto_and_port(seen), seen.src))
        }
    };
    Finding::by_rule(Cause::Firewall, what).noting(why).fix(fix)
}

/// Lets the packet past the rule that discarded it, to see what lies behind.
pub fn bypass(ending: &Ending) -> Option<Change> {
    let (rule, seen) = (ending.rule.as_ref()?, ending.packet.tuple);
    let accept = AcceptRule { proto: Some(seen.proto), ..AcceptRule::all_from(seen.src.into()) };
    Some(Change::insert_rule(rule, accept.text(rule.backend)))
}

fn plain_name(rule: &RuleRef) -> String {
    match (rule.index, rule.backend) {
        (Some(_), _) => rule.to_string(),
        (None, Backend::Nftables) => {
            format!("the policy of nftables {} {} {}", rule.family, rule.table, rule.chain)
        }
        (None, backend) => format!("the policy of {backend} {} {}", rule.table, rule.chain),
    }
}

fn is_owned(context: &DropContext<'_>, rule: &RuleRef) -> bool {
    context.ruleset.table_of(rule).is_some_and(|table| table.owned)
}

/// With iptables or nft. None where the kernel would refuse it, or a name can't be put in a command safely.
fn direct(context: &DropContext<'_>, rule: &RuleRef, accept: &AcceptRule) -> Option<Remedy> {
    let note = "This lasts until the rules are reloaded. To keep it, add it to the configuration that they come from.";
    Some(Remedy {
        command: Command::new(accept.insertion(rule).filter(|_| !is_owned(context, rule))?),
        edits: vec![RuleEdit::insert(rule, accept.text(rule.backend))],
        note: context.in_pod.is_none().then(|| note.to_owned()),
    })
}

fn fix(context: &DropContext<'_>, Remedy { command, edits, note }: Remedy) -> Fix {
    let adds_rule = edits.iter().any(|edit| matches!(edit.action, EditAction::Insert { .. }));
    let notes: Vec<String> = note
        .into_iter()
        .chain(temporary_address(context).filter(|_| adds_rule && context.allowance.is_none()))
        .collect();
    let advice = context.in_pod.map(|address| {
        let pod = context.pod_name(address);
        format!("Change the program that writes the rules of {pod}. This command tries the change.")
    });
    let note = (!notes.is_empty()).then(|| notes.join(" "));
    let fix = Fix { advice, note, ..Fix::command(context.location(), command) };
    edits.into_iter().map(Change::Rule).fold(fix, Fix::making)
}

fn reasons(context: &DropContext<'_>, rule: &RuleRef) -> Vec<String> {
    let mut why = Vec::new();
    let seen = context.seen();
    if rule.index.is_none() {
        why.push(format!("No rule in the chain {} accepted the packet, so its policy applied.", rule.chain));
    }
    if context.is_tunnel {
        why.push(format!(
            "The rule saw only the tunnel's {} from {}, so it affects every flow in that tunnel.",
            proto_and_port(seen),
            seen.src
        ));
    }
    let accepted =
        context.ending.steps.iter().rev().map(|step| (&step.rule, &step.action)).find(|(other, action)| {
            let elsewhere = (other.backend, &other.table) != (rule.backend, &rule.table);
            let filters = other.table == "filter" || other.table == "calico";
            elsewhere
                && filters
                && other.hook == rule.hook
                && other.index.is_some()
                && **action == podpath_netfilter::Action::Accept
        });
    if let Some((other, _)) = accepted {
        why.push(format!("It was accepted by {other}, but a packet must pass every table of every backend."));
    }
    why
}

fn temporary_address(context: &DropContext<'_>) -> Option<String> {
    let src = context.seen().src;
    (context.objects.pod_at(src).is_some() || context.address_kind(src) == AddressKind::SomePod).then(|| {
        format!("{src} is a pod's address, which changes when the pod is recreated. A permanent rule needs the pods' range.")
    })
}
