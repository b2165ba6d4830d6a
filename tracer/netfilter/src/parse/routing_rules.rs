//! What `ip rule` prints.

use ipnet::IpNet;

use super::routes::prefix;
use super::values::number;
use podpath_recording::{Mark, RoutingAction, RoutingRule};

/// Only IPv4 has a rule for the table `default`.
const DEFAULT_TABLE_PRIORITY: u32 = 32767;

/// `None` if the line is no rule. Its `ipv6` is settled later, by [`with_families`].
pub fn rule<'a>(words: &[&'a str], mut table: impl FnMut(&'a str) -> u32) -> Option<RoutingRule> {
    let (priority, rest) = words.split_first()?;
    let mut rule =
        RoutingRule { priority: priority.strip_suffix(':')?.parse().ok()?, ..RoutingRule::default() };
    if !matches!(rest.first(), Some(&("from" | "not"))) {
        return None;
    }
    let mut words = rest.iter().copied();
    while let Some(word) = words.next() {
        let mut understand = || {
            match word {
                "not" => rule.invert = true,
                "from" => rule.from = network(words.next()?)?,
                "to" => rule.to = network(words.next()?)?,
                "iif" => rule.input = Some(words.next()?.to_owned()),
                "oif" => rule.output = Some(words.next()?.to_owned()),
                "fwmark" => rule.mark = Some(mark(words.next()?)?),
                "suppress_prefixlength" => rule.suppress_prefix_length = Some(words.next()?.parse().ok()?),
                "lookup" | "table" => rule.action = RoutingAction::Table(table(words.next()?)),
                "goto" => rule.action = RoutingAction::Goto(words.next()?.parse().ok()?),
                "blackhole" => rule.action = RoutingAction::Blackhole,
                "unreachable" => rule.action = RoutingAction::Unreachable,
                "prohibit" => rule.action = RoutingAction::Prohibit,
                "proto" | "realms" => drop(words.next()),
                "nop" | "[detached]" | "[unresolved]" => {}
                _ => return None,
            }
            Some(())
        };
        let is_understood = understand().is_some();
        rule.partial |= !is_understood;
    }
    Some(rule)
}

/// `Some(None)` for every address.
fn network(word: &str) -> Option<Option<IpNet>> {
    if word == "all" {
        return Some(None);
    }
    prefix(word).map(Some)
}

fn mark(word: &str) -> Option<(Mark, Mark)> {
    let (value, mask) = word.split_once('/').unwrap_or((word, "0xffffffff"));
    let read = |word| Some(Mark(number(word)?.try_into().ok()?));
    read(value).zip(read(mask))
}

/// `ip rule` and `ip -6 rule` print alike. Each one's list rises in priority, and shows its family only by its content.
pub fn with_families(rules: &[RoutingRule]) -> Vec<RoutingRule> {
    let mut settled = Vec::new();
    for list in rules.chunk_by(|rule, next| rule.priority <= next.priority) {
        let by_address = list.iter().find_map(|rule| rule.from.or(rule.to)).map(|net| net.addr().is_ipv6());
        let ipv6 = by_address.unwrap_or_else(|| {
            let is_whole = list.iter().any(|rule| rule.priority == 0);
            is_whole && list.iter().all(|rule| rule.priority != DEFAULT_TABLE_PRIORITY)
        });
        settled.extend(list.iter().map(|rule| RoutingRule { ipv6, ..rule.clone() }));
    }
    settled
}
