//! The commands that take one flow out of a steering rule's reach, each with what it does to the model.

use ipnet::IpNet;

use crate::diagnose::steering::passage::Passage;
use crate::diagnose::steering::routing::table_name;
use crate::{Change, Command, Fix, Location};
use podpath_netfilter::{Backend, Family, HookPoint, RuleRef};
use podpath_recording::{RoutingAction, RoutingRule, Tuple};

pub struct Edit {
    command: Command,
    change: Change,
}

/// One command line that makes all the edits.
pub fn fix(location: Location, edits: impl IntoIterator<Item = Edit>) -> Option<Fix> {
    let (commands, changes): (Vec<_>, Vec<_>) =
        edits.into_iter().map(|edit| (edit.command, edit.change)).unzip();
    let command = commands.into_iter().reduce(Command::and)?;
    Some(changes.into_iter().fold(Fix::command(location, command), Fix::making))
}

/// Makes this flow leave the rule's chain right before the rule.
pub fn exempt(passage: &Passage<'_>, rule: &RuleRef) -> Option<Edit> {
    let is_before_dnat =
        matches!(rule.hook, Some(HookPoint::Ingress | HookPoint::Prerouting | HookPoint::Output));
    let to = if is_before_dnat { passage.before } else { passage.after };
    let Tuple { proto, src, sport, .. } = passage.before;
    let (side, port) = if passage.is_original() { ("dport", to.dport) } else { ("sport", sport) };
    let (index, dst) = (rule.index?, to.dst);
    if rule.backend != Backend::Nftables {
        let service =
            if proto.has_ports() { format!("{proto} --{side} {port}") } else { proto.0.to_string() };
        let text = format!("-s {src} -d {dst} -p {service} -j RETURN");
        let command = iptables(rule).args(["-I", &rule.chain, &index.to_string()]).args(text.split(' '));
        return Some(Edit { command, change: Change::insert_rule(rule, text) });
    }
    let ip = if src.is_ipv6() { "ip6" } else { "ip" };
    let service = if proto.has_ports() {
        format!("{proto} {side} {port}")
    } else {
        format!("meta l4proto {}", proto.0)
    };
    let text = format!("{ip} saddr {src} {ip} daddr {dst} {service} return");
    let place = format!("nft insert rule {} {} {} index {}", rule.family, rule.table, rule.chain, index - 1);
    let command = Command::new(place.split(' ')).args(text.split(' '));
    // nft parses its arguments again, so quotes would not keep a name from being code.
    let is_name = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || "/-_.".contains(c));
    (is_name(&rule.table) && is_name(&rule.chain))
        .then(|| Edit { command, change: Change::insert_rule(rule, text) })
}

/// By its text, for its position may have changed by then. None in nftables, where only a handle names a rule.
pub fn delete(rule: &RuleRef) -> Option<Edit> {
    let words = shlex::split(rule.text.strip_prefix("-A ").filter(|_| rule.backend != Backend::Nftables)?)?;
    Some(Edit { command: iptables(rule).args(["-D"]).args(words), change: Change::delete_rule(rule) })
}

/// Adds an iptables rule before this one.
pub fn insert(before: &RuleRef, text: &str) -> Edit {
    let index = before.index.unwrap_or(1).to_string();
    let command = iptables(before).args(["-I", &before.chain, &index]).args(text.split(' '));
    Edit { command, change: Change::insert_rule(before, text) }
}

fn iptables(rule: &RuleRef) -> Command {
    let version = if rule.family == Family::Ip6 { "6" } else { "" };
    let variant = if rule.backend == Backend::IptablesLegacy { "legacy" } else { "nft" };
    Command::new([&format!("ip{version}tables-{variant}"), "-w", "-t", &rule.table])
}

/// A routing rule that looks the packets of one source, or those to one destination, up in a table.
pub fn add_routing_rule(priority: u32, from: Option<IpNet>, to: Option<IpNet>, table: u32) -> Edit {
    let ipv6 = from.or(to).is_some_and(|net| net.addr().is_ipv6());
    let selectors = [("from", from), ("to", to)].into_iter();
    let command = Command::new(["ip"])
        .args(ipv6.then_some("-6"))
        .args(["rule", "add", "pref", &priority.to_string()])
        .args(selectors.filter_map(|(word, net)| Some([word.to_owned(), net?.to_string()])).flatten())
        .args(["lookup", &table_name(table)]);
    let rule = RoutingRule {
        ipv6,
        priority,
        from,
        to,
        action: RoutingAction::Table(table),
        ..RoutingRule::default()
    };
    Edit { command, change: Change::AddRoutingRule(rule) }
}
