//! A policy as a chain of rules that set the accept, pass or drop mark.

use ipnet::IpNet;

use super::rule::{Action, End, Match, Rule};
use super::{ACCEPT, DROP, Felix, PASS, Set, short_hash};
use crate::rules::policy::{Direction, Peer, Policy, PolicyRule, Port, Selector, Verdict};
use crate::{Calico, Family, Protocol};

/// How many ports one `multiport` match takes. A range counts as two.
const MULTIPORT_SLOTS: usize = 15;

/// One rule can only say "and". Alternatives and exceptions work on a scratch bit, which the rule then requires.
struct Conditions {
    scratch: [u32; 2],
    before: Vec<Rule>,
    matches: Vec<Match>,
}

impl Conditions {
    /// One of `alternatives` must hold.
    fn any_of(&mut self, alternatives: Vec<Match>) {
        if alternatives.len() < 2 {
            self.matches.extend(alternatives);
            return;
        }
        let ([hit, spare], is_first) = (self.scratch, self.before.is_empty());
        let bit = if is_first { hit } else { spare };
        self.before.extend(is_first.then(|| Action::clear(hit | spare).always()));
        for alternative in alternatives {
            let protocol = if let Match::Ports(_, protocol, _) = alternative {
                Some(Match::Proto(protocol))
            } else {
                None
            };
            self.before.push(Action::set(bit).when(protocol.into_iter().chain([alternative])));
        }
        self.before.extend((!is_first).then(|| Action::clear(hit).when([Match::MarkClear(spare)])));
    }

    fn except(&mut self, exception: Match) {
        let [hit, spare] = self.scratch;
        if self.before.is_empty() {
            self.before.push(Action::Mark(hit, hit | spare).always());
        }
        self.before.push(Action::clear(hit).when([exception]));
    }

    fn then(mut self, action: Action) -> Vec<Rule> {
        self.matches.extend((!self.before.is_empty()).then_some(Match::MarkSet(self.scratch[0])));
        self.before.push(action.when(self.matches));
        self.before
    }
}

impl Felix<'_> {
    /// Adds a policy's chain for one direction, and returns its name.
    pub(super) fn policy_chain(
        &mut self,
        table: &'static str,
        policy: &Policy,
        direction: Direction,
    ) -> String {
        let rules = policy.rules(direction).unwrap_or_default();
        let rules = rules.iter().filter_map(|rule| self.policy_rule(rule)).flatten().collect();
        let (owner, id) = policy.names(self.cluster.calico);
        let chain = self.chain_name(direction.pick("cali-pi-", "cali-po-"), &id);
        self.named_chain(table, &chain, &format!("{owner} {}", direction.name()), rules);
        chain
    }

    /// Adds a policy's or a profile's chain, whose first rule says whose it is.
    pub(super) fn named_chain(
        &mut self,
        table: &'static str,
        chain: &str,
        owner: &str,
        mut rules: Vec<Rule>,
    ) {
        if self.since(Calico::V3_28) {
            rules.pop_if(|rule| matches!(rule.action, Action::Return));
        }
        let first = if rules.is_empty() { Action::Nothing.always() } else { rules.remove(0) };
        self.chain(table, chain, [first.note(owner)].into_iter().chain(rules));
    }

    /// `None` where the rule is about the other family.
    fn policy_rule(&mut self, rule: &PolicyRule) -> Option<Vec<Rule>> {
        let matches = rule.protocol.map(Match::Proto).into_iter().collect();
        let mut conditions = Conditions { scratch: self.scratch(), before: Vec::new(), matches };
        let peers = [(End::Source, &rule.source), (End::Destination, &rule.destination)];
        for (end, peer) in peers {
            let nets = self.of_family(&peer.nets)?;
            conditions.any_of(nets.iter().map(|net| Match::Net(end, net.to_string())).collect());
            conditions.matches.extend(peer.selector.as_ref().map(|it| Match::InSet(end, self.selected(it))));
            if let Some(protocol) = rule.protocol {
                conditions.any_of(self.port_matches(end, protocol, peer));
            }
        }
        for (end, peer) in peers {
            match self.of_family(&peer.not_nets)?[..] {
                [only] if peer.nets.is_empty() => {
                    conditions.matches.push(Match::NotNet(end, only.to_string()))
                }
                ref nets => nets.iter().for_each(|net| conditions.except(Match::Net(end, net.to_string()))),
            }
        }
        let rules = self.with_verdict(conditions, rule.verdict).into_iter();
        Some(rules.map(|it| rule.name.iter().fold(it, |it, name| it.note(&format!("name={name}")))).collect())
    }

    fn with_verdict(&self, conditions: Conditions, verdict: Verdict) -> Vec<Rule> {
        let (bit, action) = match verdict {
            Verdict::Allow => (ACCEPT, Action::Return),
            Verdict::Pass => (PASS, Action::Return),
            Verdict::Deny if self.since(Calico::V3_30) => (DROP, Action::Drop),
            Verdict::Deny => return conditions.then(Action::Drop),
            Verdict::Log => return conditions.then(Action::Log),
        };
        let mut rules = conditions.then(Action::set(bit));
        rules.push(action.when([Match::MarkSet(bit)]));
        rules
    }

    /// `None` where all are of the other family.
    fn of_family(&self, nets: &[IpNet]) -> Option<Vec<IpNet>> {
        let own: Vec<_> = nets.iter().copied().filter(|net| Family::of(net.addr()) == self.family).collect();
        (nets.is_empty() || !own.is_empty()).then_some(own)
    }

    /// Adds the set of all that a selector picks on any node, and returns its name.
    fn selected(&mut self, selector: &Selector) -> String {
        let picked = self.endpoints.iter().filter(|endpoint| selector.matches(&endpoint.labels));
        let networks = picked.flat_map(|endpoint| &endpoint.networks);
        let members = networks.filter(|net| Family::of(net.addr()) == self.family).map(|net| {
            if net.prefix_len() == net.max_prefix_len() { net.addr().to_string() } else { net.to_string() }
        });
        self.set(&format!("s:{}", short_hash(&format!("s:{selector:?}"))), Set::Networks(members.collect()))
    }

    /// Matches of which one must hold.
    fn port_matches(&mut self, end: End, protocol: Protocol, peer: &Peer) -> Vec<Match> {
        let slots = |ranges: &[(u16, u16)]| {
            ranges.iter().map(|(first, last)| 1 + usize::from(first != last)).sum::<usize>()
        };
        let (mut lists, mut named): (Vec<Vec<(u16, u16)>>, _) = (Vec::new(), Vec::new());
        for port in &peer.ports {
            match *port {
                Port::Named(ref name) => named.push(Match::NamedPort(self.named_port(peer, protocol, name))),
                Port::Range(first, last) => {
                    let has_room =
                        |list: &&mut Vec<_>| slots(list) + slots(&[(first, last)]) <= MULTIPORT_SLOTS;
                    match lists.last_mut().filter(has_room) {
                        Some(list) => list.push((first, last)),
                        None => lists.push(vec![(first, last)]),
                    }
                }
            }
        }
        lists.into_iter().map(|ranges| Match::Ports(end, protocol, ranges)).chain(named).collect()
    }

    /// Adds the set of the address and number that a port's name has in each server, and returns its name.
    fn named_port(&mut self, servers: &Peer, protocol: Protocol, name: &str) -> String {
        let (selector, family) = (servers.selector.clone().unwrap_or(Selector::ALL), self.family);
        let mut members = std::collections::BTreeSet::new();
        for server in self.endpoints.iter().filter(|endpoint| selector.matches(&endpoint.labels)) {
            let addresses = server.networks.iter().map(IpNet::addr).filter(|ip| Family::of(*ip) == family);
            for port in server.ports.iter().filter(|port| port.name == name && port.protocol == protocol) {
                members.extend(addresses.clone().map(|ip| (ip, protocol, port.number)));
            }
        }
        let id = short_hash(&format!("n:{selector:?},{},{name}", protocol.name()));
        self.set(&format!("n:{id}"), Set::Ports(members))
    }
}
