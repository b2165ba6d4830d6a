//! Each pod's two chains, and the dispatch chains that lead to them.

use std::collections::BTreeMap;

use super::Felix;
use super::rule::Action::{self, Accept, Drop, Goto};
use super::rule::Match::{self, State};
use super::rule::{End, Rule};
use super::tiers::Scope;
use crate::rules::policy::{Direction, Endpoint, Stage};
use crate::wiring::veth_name;
use crate::{Pod, Protocol};

impl Felix<'_> {
    pub(super) fn pod_endpoints(&mut self) {
        for direction in Direction::BOTH {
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
            self.clear_verdict(),
        ];
        if direction == Direction::Egress {
            let vxlan = [
                Match::Proto(Protocol::Udp),
                Match::Ports(End::Destination, Protocol::Udp, vec![(4789, 4789)]),
            ];
            rules.push(Drop.when(vxlan).note("Drop VXLAN encapped packets originating in workloads"));
            rules
                .push(Drop.when([Match::Ipip]).note("Drop IPinIP encapped packets originating in workloads"));
        }
        let labels = &Endpoint::of_pod(self.cluster, pod).labels;
        let scope = Scope { table: "filter", labels, direction, stage: Stage::Normal, is_forward: false };
        rules.extend(self.tier_rules(scope));
        let profiles = [format!("kns.{}", pod.namespace), format!("ksa.{}.{}", pod.namespace, pod.account())];
        rules.extend(self.profile_rules(scope, &profiles));
        rules
    }
}
