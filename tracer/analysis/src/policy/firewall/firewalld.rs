//! firewalld: which zone or policy a drop belongs to, and the change that opens it. The chains differ between 0.9,
//! 1.x and 2.x and between its two backends, but all of them enter zones and policies from a few dispatch chains.

use super::accept::{AcceptRule, optional};
use super::{Remedy, direct};
use crate::Command;
use crate::policy::DropContext;
use podpath_netfilter::{Action, Backend, EditAction, HookPoint, RuleEdit, RuleRef, Ruleset, Table};

const TABLE: &str = "firewalld";
const PANIC_TABLE: &str = "firewalld_policy_drop";
const KEEP: &str = "To keep it, run it again with --permanent.";

pub struct Firewalld<'a> {
    context: &'a DropContext<'a>,
    rule: &'a RuleRef,
    table: &'a Table,
    /// The zones and policies that the packet entered, in that order.
    entered: Vec<Section<'a>>,
}

/// A zone or a policy.
#[derive(Clone, Copy)]
struct Section<'a> {
    name: &'a str,
    is_zone: bool,
    chain: &'a str,
}

impl<'a> Firewalld<'a> {
    pub fn owning(context: &'a DropContext<'a>, rule: &'a RuleRef) -> Option<Self> {
        let table = context.ruleset.table_of(rule)?;
        let jumps = context.steps_beside(rule).filter_map(|step| match &step.action {
            Action::Jump(chain) | Action::Goto(chain) => Some((step.rule.chain.as_str(), chain.as_str())),
            _ => None,
        });
        let jumps: Vec<(&str, &str)> = jumps.collect();
        let is_own = match rule.backend {
            Backend::Nftables => rule.table == TABLE,
            // Another program's rule may follow firewalld's in OUTPUT, which does not end with a reject.
            _ => {
                let has_dispatched = jumps.iter().any(|(_, to)| is_dispatch(to));
                let is_within = context.stack().any(|step| is_dispatch(&step.rule.chain));
                is_within || (has_dispatched && rule.hook != Some(HookPoint::Output))
            }
        };
        let entered = jumps.iter().filter_map(|&(from, to)| Section::entered(table, from, to)).collect();
        (is_own || is_panic(context.ruleset, rule)).then_some(Self { context, rule, table, entered })
    }

    pub fn name(&self) -> String {
        match self.dropping() {
            _ if self.is_panic() => "firewalld's panic mode".to_owned(),
            Some(policy) if !policy.is_zone => format!("firewalld's policy {}", policy.name),
            _ => "firewalld".to_owned(),
        }
    }

    pub fn reasons(&self) -> impl Iterator<Item = String> {
        let state = match (self.dropping(), self.zone()) {
            _ if self.is_panic() => {
                Some("In panic mode, firewalld drops every packet, in and out.".to_owned())
            }
            (Some(policy), _) if !policy.is_zone => None,
            (_, Some(zone)) if self.rule.hook == Some(HookPoint::Forward) => Some(format!(
                "The packet came from the zone {}. A zone's ports and rich rules don't apply to forwarded packets.",
                zone.name
            )),
            (_, zone) => zone.map(|zone| format!("The packet is in the zone {}.", zone.name)),
        };
        let canal = "This node runs Canal. RKE2's documentation says to turn firewalld off under Canal, because the two conflict.";
        state.into_iter().chain(runs_canal(self.context).then(|| canal.to_owned()))
    }

    pub fn remedy(&self, accept: &AcceptRule) -> Option<Remedy> {
        if self.is_panic() {
            return Some(self.end_panic());
        }
        match (self.dropping(), self.rule.hook?) {
            (Some(policy), _) if !policy.is_zone => Some(self.rich_rule(policy, accept)),
            (_, HookPoint::Input) if self.zone().is_some() => Some(self.rich_rule(self.zone()?, accept)),
            (_, HookPoint::Forward) if self.zone().is_some() => self.forward(accept),
            _ => direct(self.context, self.rule, accept),
        }
    }

    fn is_panic(&self) -> bool {
        is_panic(self.context.ruleset, self.rule)
    }

    /// The one whose own chains hold the rule. A zone's final reject is in none, except in 1.x.
    fn dropping(&self) -> Option<Section<'a>> {
        let holds =
            |section: &&Section<'_>| self.context.stack().any(|step| step.rule.chain == section.chain);
        self.entered.iter().rfind(holds).copied()
    }

    fn zone(&self) -> Option<Section<'a>> {
        self.entered.iter().find(|section| section.is_zone).copied()
    }

    fn rich_rule(&self, section: Section<'_>, accept: &AcceptRule) -> Remedy {
        let part = self.rule.chain.strip_prefix(section.chain);
        let ahead = matches!(part, Some("_pre" | "_deny" | "_allow"));
        // All of a zone's packets are for the node itself.
        let accept = AcceptRule { dst: accept.dst.filter(|_| !section.is_zone), ..*accept };
        let option = if section.is_zone { "--zone" } else { "--policy" };
        let command = firewall_cmd([option, section.name, "--add-rich-rule", &rich_rule(&accept, ahead)]);
        let chain = format!("{}{}", section.chain, if ahead { "_pre" } else { "_allow" });
        let insert =
            EditAction::Insert { position: ahead.then_some(1), text: accept.text(self.rule.backend) };
        Remedy {
            command,
            edits: vec![RuleEdit::in_chain(self.rule, &chain, insert)],
            note: Some(KEEP.into()),
        }
    }

    /// Only a policy can allow single forwarded flows, and only a reload creates one. Before firewalld owned its
    /// table, a reload also flushed the iptables rules of kube-proxy and the network plugin.
    fn forward(&self, accept: &AcceptRule) -> Option<Remedy> {
        if let Some(&policy) = self.entered.iter().find(|section| !section.is_zone) {
            return Some(self.rich_rule(policy, accept));
        }
        if self.rule.backend != Backend::Nftables {
            return Some(self.direct_rule(accept));
        }
        if self.table.owned {
            return Some(self.new_policy(self.zone()?, accept));
        }
        let note = "This lasts until firewalld reloads. To keep it, add a firewalld policy with the same rule. That needs \
                    a reload, which in older versions also flushes the iptables rules of other programs.";
        Some(Remedy { note: Some(note.into()), ..direct(self.context, self.rule, accept)? })
    }

    fn direct_rule(&self, accept: &AcceptRule) -> Remedy {
        let text = accept.text(self.rule.backend);
        let command = firewall_cmd(["--direct", "--add-rule", family(accept), "filter", "FORWARD", "0"])
            .args(text.split(' '));
        let edit =
            RuleEdit::in_chain(self.rule, "FORWARD_direct", EditAction::Insert { position: None, text });
        Remedy { command, edits: vec![edit], note: Some(KEEP.into()) }
    }

    fn new_policy(&self, zone: Section<'_>, accept: &AcceptRule) -> Remedy {
        let is_free = |name: &String| self.table.chain(&format!("filter_FWD_policy_{name}")).is_none();
        let name = (1..=u8::MAX).map(|number| format!("podpath{number}")).find(is_free).unwrap_or_default();
        let change = || firewall_cmd(["--permanent", "--policy", &name]);
        let mut command = firewall_cmd(["--runtime-to-permanent"])
            .and(firewall_cmd(["--permanent", "--new-policy", &name]))
            .and(change().args(["--add-ingress-zone", zone.name]))
            .and(change().args(["--add-egress-zone", "ANY"]))
            .and(change().args(["--add-rich-rule", &rich_rule(accept, false)]));
        let mut note =
            "A new policy needs a reload. So that the reload loses nothing, the running configuration is \
                        made permanent first."
                .to_owned();
        if self.is_between_unassigned_devices(zone) {
            // A zone forwards to its own sources, which it did not do before.
            let source = accept.src.to_string();
            let keep_closed = format!("rule family={} destination address={source} reject", family(accept));
            command = command.and(change().args(["--add-rich-rule", &keep_closed])).and(firewall_cmd([
                "--permanent",
                "--zone",
                zone.name,
                "--add-source",
                &source,
            ]));
            note += &format!(
                " No policy applies between two devices that are in the default zone only by default, so {source} \
                 becomes a source of that zone, with the same rights as now."
            );
        }
        let edits = vec![RuleEdit::insert(self.rule, accept.text(self.rule.backend))];
        Remedy { command: command.and(firewall_cmd(["--reload"])), edits, note: Some(note) }
    }

    /// The packet entered its zone by the dispatch chain's last jump, which has no match.
    fn is_between_unassigned_devices(&self, zone: Section<'_>) -> bool {
        self.context.steps_beside(self.rule).any(|step| step.rule.text == format!("jump {}", zone.chain))
    }

    fn end_panic(&self) -> Remedy {
        let is_its = |table: &&Table| match self.rule.backend {
            Backend::Nftables => table.name == PANIC_TABLE,
            backend => table.backend == backend,
        };
        let edits = self.context.ruleset.tables().filter(is_its).flat_map(|table| {
            table.chains().filter(|chain| chain.drops_by_policy()).map(|chain| RuleEdit {
                family: table.family,
                table: table.name.clone(),
                ..RuleEdit::in_chain(self.rule, &chain.name, EditAction::Delete { position: None })
            })
        });
        let note = "Someone turned panic mode on, perhaps because of an attack. Find out why first.";
        Remedy { command: firewall_cmd(["--panic-off"]), edits: edits.collect(), note: Some(note.into()) }
    }
}

impl<'a> Section<'a> {
    fn entered(table: &Table, from: &str, chain: &'a str) -> Option<Self> {
        let short = chain.strip_prefix("filter_").unwrap_or(chain);
        let name = ["IN_", "FWD_", "FWDI_", "OUT_"].iter().find_map(|hook| short.strip_prefix(hook))?;
        let is_part = chain.strip_prefix(from).is_some_and(|part| part.starts_with('_'));
        if is_part {
            return None;
        }
        if table.backend == Backend::Nftables {
            let policy = name.strip_prefix("policy_");
            return Some(Self { name: policy.unwrap_or(name), is_zone: policy.is_none(), chain });
        }
        // In iptables the two are named alike. A policy has one direction, and a zone has chains for all.
        let has = |hook: &str| table.chain(&format!("{hook}_{name}")).is_some();
        let is_zone = from.contains("_ZONES") || (from.ends_with("_POLICIES") && has("IN") && has("FWD"));
        is_dispatch(from).then_some(Self { name, is_zone, chain })
    }
}

/// As in `INPUT_ZONES`, `FORWARD_IN_ZONES`, `OUTPUT_POLICIES_pre` or `INPUT_POLICIES`.
fn is_dispatch(chain: &str) -> bool {
    let mut parts = chain.split('_');
    matches!(parts.next(), Some("INPUT" | "FORWARD" | "OUTPUT"))
        && parts.any(|part| matches!(part, "ZONES" | "POLICIES"))
}

/// With nftables, panic mode has a table of its own. With iptables, it sets the policy of every chain to DROP.
fn is_panic(ruleset: &Ruleset, rule: &RuleRef) -> bool {
    if rule.backend == Backend::Nftables {
        return rule.table == PANIC_TABLE && rule.chain.starts_with("raw_");
    }
    let table = |name| ruleset.table(rule.backend, rule.family, name);
    let drops = |chain| table("raw").and_then(|raw| raw.chain(chain)).is_some_and(|it| it.drops_by_policy());
    rule.index.is_none()
        && ["PREROUTING", "OUTPUT"].into_iter().all(drops)
        && table("filter").is_some_and(|filter| filter.chains().any(|chain| is_dispatch(&chain.name)))
}

/// Canal is flannel's tunnel with Calico's rules.
fn runs_canal(context: &DropContext<'_>) -> bool {
    let has = |start: &str| {
        let starts = |name: &str| name.get(..start.len()).is_some_and(|it| it.eq_ignore_ascii_case(start));
        context.host.is_some_and(|host| host.links.iter().any(|link| starts(&link.name)))
            || context.ruleset.tables().flat_map(Table::chains).any(|chain| starts(&chain.name))
    };
    has("flannel") && has("cali")
}

fn firewall_cmd<const N: usize>(arguments: [&str; N]) -> Command {
    Command::new(["firewall-cmd"]).args(arguments)
}

fn family(accept: &AcceptRule) -> &'static str {
    if accept.is_ipv6() { "ipv6" } else { "ipv4" }
}

/// With `ahead`, it comes before the denials of its zone or policy.
fn rich_rule(accept: &AcceptRule, ahead: bool) -> String {
    let priority = if ahead { " priority=-32768" } else { "" };
    let destination = optional(accept.dst, |dst| format!(" destination address={dst}"));
    let service = optional(accept.protocol(), |proto| match (accept.port, accept.port_is_source) {
        (Some(port), false) => format!(" port port={port} protocol={proto}"),
        (Some(port), true) => format!(" source-port port={port} protocol={proto}"),
        (None, _) => format!(" protocol value={proto}"),
    });
    format!(
        "rule{priority} family={} source address={}{destination}{service} accept",
        family(accept),
        accept.src
    )
}
