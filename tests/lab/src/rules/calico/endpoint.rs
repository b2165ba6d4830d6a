//! Each pod's two chains, and the dispatch chains that lead to them.

use std::collections::BTreeMap;

use super::policy::{Direction, Policy};
use super::rule::Action::{self, Accept, Drop, Goto, Return};
use super::rule::Match::{self, MarkClear, MarkSet, State};
use super::rule::Rule;
use super::{ACCEPT, Felix, PASS, short_hash};
use crate::wiring::veth_name;
use crate::{Calico, Pod, Protocol};

impl Felix<'_> {
    pub(super) fn endpoints(&mut self) {
        for direction in [Direction::Ingress, Direction::Egress] {
            let mut devices = Vec::new();
            for pod in self.cluster.pods_on(self.node) {
                let device = veth_name(self.cluster, pod);
                let chain = format!("cali-{}-{device}", direction.pick("tw", "fw"));
                let rules = self.endpoint(pod, direction);
                self.chain("filter", &chain, rules);
                devices.push((device, chain));
            }
            devices.sort();
            self.dispatch(direction, devices);
        }
    }

    /// From a device to its chain: a verdict map, or a tree of two levels by the device's name.
    fn dispatch(&mut self, direction: Direction, devices: Vec<(String, String)>) {
        let root = format!("cali-{}-wl-dispatch", direction.pick("to", "from"));
        let unknown = Drop.always().note("Unknown interface");
        if self.native_features() {
            let lookup = Action::Dispatch(direction.pick("oifname", "iifname"), root.clone());
            self.chain("filter", &root, [lookup.always(), unknown]);
            self.maps.insert(root, devices);
            return;
        }
        let on = |device: String| [direction.pick(Match::Out(device.clone()), Match::In(device))];
        let exact = |(device, chain): (String, String)| Goto(chain).when(on(device));
        let shared = match (devices.first(), devices.last()) {
            (Some(first), Some(last)) => {
                first.0.bytes().zip(last.0.bytes()).take_while(|(a, b)| a == b).count()
            }
            _ => 0,
        };
        let mut buckets: BTreeMap<String, Vec<_>> = BTreeMap::new();
        for entry in devices {
            buckets.entry(entry.0.chars().take(shared + 1).collect()).or_default().push(entry);
        }
        let mut rules = Vec::new();
        for (prefix, bucket) in buckets {
            if bucket.len() == 1 {
                rules.extend(bucket.into_iter().map(exact));
                continue;
            }
            let child = format!("{root}-{}", &prefix[shared..]);
            self.chain("filter", &child, bucket.into_iter().map(exact).chain([unknown.clone()]));
            rules.push(Goto(child).when(on(format!("{prefix}+"))));
        }
        self.chain("filter", &root, rules.into_iter().chain([unknown]));
    }

    fn endpoint(&mut self, pod: &Pod, direction: Direction) -> Vec<Rule> {
        let mut rules = vec![
            Accept.when([State("RELATED,ESTABLISHED")]),
            Drop.when([State("INVALID")]),
            Action::clear(if self.since(Calico::V3_28) { ACCEPT | PASS } else { ACCEPT }).always(),
        ];
        if direction == Direction::Egress {
            let vxlan = [Match::Proto(Protocol::Udp), Match::Ports(Protocol::Udp, vec![(4789, 4789)])];
            rules.push(Drop.when(vxlan).note("Drop VXLAN encapped packets originating in workloads"));
            rules
                .push(Drop.when([Match::Ipip]).note("Drop IPinIP encapped packets originating in workloads"));
        }
        rules.extend(self.tier(pod, direction));
        for (profile, allows) in
            [(format!("kns.{}", pod.namespace), true), (format!("ksa.{}.default", pod.namespace), false)]
        {
            let chain = self.chain_name(direction.pick("cali-pri-", "cali-pro-"), &profile);
            let body = if allows {
                vec![Action::set(ACCEPT).always(), Return.when([MarkSet(ACCEPT)])]
            } else {
                Vec::new()
            };
            self.named_chain(&chain, &format!("Profile {profile} {}", direction.name()), body);
            rules.push(Action::Jump(chain).always());
            rules.push(Return.when([MarkSet(ACCEPT)]).note("Return if profile accepted"));
        }
        rules.push(Drop.always().note("Drop if no profiles matched"));
        rules
    }

    /// The jumps to the policies that select a pod, and the drop for what none of them admits.
    fn tier(&mut self, pod: &Pod, direction: Direction) -> Vec<Rule> {
        let all = self.cluster.policies.iter().map(Policy);
        let mut policies: Vec<_> = all.filter(|policy| policy.applies(pod, direction)).collect();
        if policies.is_empty() {
            return Vec::new();
        }
        policies.sort_by_key(|policy| policy.name());
        let mut rules = match self.cluster.calico {
            Calico::V3_27 => vec![Action::clear(PASS).always().note("Start of policies")],
            Calico::V3_28 => Vec::new(),
            _ => vec![Action::clear(PASS).always().note("Start of tier default")],
        };
        let grouping = self.since(Calico::V3_28);
        for group in policies.chunk_by(|a, b| grouping && a.selector() == b.selector()) {
            let chains: Vec<_> = group.iter().map(|policy| self.policy_chain(*policy, direction)).collect();
            let target = match <[String; 1]>::try_from(chains) {
                Ok([chain]) => chain,
                Err(chains) => self.group(direction, chains),
            };
            rules.push(Action::Jump(target).when([MarkClear(PASS)]));
            rules.push(Return.when([MarkSet(ACCEPT)]).note("Return if policy accepted"));
        }
        let tier = if self.since(Calico::V3_30) { "End of tier default. " } else { "" };
        rules.push(Drop.when([MarkClear(PASS)]).note(&format!("{tier}Drop if no policies passed packet")));
        rules
    }

    /// A chain for policies that share a selector. Its name is opaque, so any hash serves.
    fn group(&mut self, direction: Direction, chains: Vec<String>) -> String {
        let name = format!("cali-{}-{:.20}", direction.pick("gi", "go"), short_hash(&chains.join("\n")));
        let mut rules = Vec::new();
        for (index, chain) in chains.into_iter().enumerate() {
            if index > 0 && index % 5 == 0 {
                rules.push(Return.when([Match::MarkAny(ACCEPT | PASS)]).note("Return on verdict"));
            }
            rules.push(Action::Jump(chain).when((index % 5 != 0).then_some(MarkClear(ACCEPT | PASS))));
        }
        self.chain("filter", &name, rules);
        name
    }

    /// Adds a policy's or a profile's chain, whose first rule says whose it is.
    pub(super) fn named_chain(&mut self, chain: &str, owner: &str, mut rules: Vec<Rule>) {
        if self.since(Calico::V3_28) {
            rules.pop_if(|rule| matches!(rule.action, Return));
        }
        let first = if rules.is_empty() { Action::Nothing.always() } else { rules.remove(0) };
        self.chain("filter", chain, [first.note(owner)].into_iter().chain(rules));
    }
}
