//! A host endpoint's chains in each table, and the failsafe ports.

use serde_json::Value;

use super::rule::Action::{self, Accept, Drop, Goto, Return};
use super::rule::Match::{self, State};
use super::rule::{End, Rule};
use super::tiers::Scope;
use super::{ACCEPT, Felix};
use crate::Calico;
use crate::Protocol::{self, Tcp, Udp};
use crate::rules::policy::Direction::{self, Egress, Ingress};
use crate::rules::policy::{Stage, labels_of, list, text};

const FAILSAFE_IN: [(Protocol, u16); 2] = [(Tcp, 22), (Udp, 68)];
const FAILSAFE_OUT: [(Protocol, u16); 2] = [(Udp, 53), (Udp, 67)];
const FAILSAFE_TCP_BOTH_WAYS: [u16; 7] = [179, 2379, 2380, 5473, 6443, 6666, 6667];

/// Each chain that a host endpoint can have: its table, stage and direction, and whether it is for forwarding.
const CHAINS: [(&str, Stage, Direction, bool); 8] = [
    ("raw", Stage::Untracked, Ingress, false),
    ("raw", Stage::Untracked, Egress, false),
    ("mangle", Stage::PreDnat, Ingress, false),
    ("mangle", Stage::Normal, Egress, false),
    ("filter", Stage::Normal, Ingress, false),
    ("filter", Stage::Normal, Egress, false),
    ("filter", Stage::Normal, Ingress, true),
    ("filter", Stage::Normal, Egress, true),
];

fn failsafe_ports(direction: Direction) -> impl Iterator<Item = (Protocol, u16)> {
    direction
        .pick(FAILSAFE_IN, FAILSAFE_OUT)
        .into_iter()
        .chain(FAILSAFE_TCP_BOTH_WAYS.map(|port| (Tcp, port)))
}

impl Felix<'_> {
    pub(super) fn host_endpoints(&mut self) {
        let all = self.cluster.objects_of("HostEndpoint");
        let mut own: Vec<_> = all.filter(|host| host["spec"]["node"] == self.node.name).collect();
        // The one for all devices takes what the others leave.
        own.sort_by_key(|host| host["spec"]["interfaceName"] == "*");
        for host in own {
            let labels = labels_of(host);
            for (table, stage, direction, is_forward) in CHAINS {
                self.host_chain(host, Scope { table, labels: &labels, direction, stage, is_forward });
            }
        }
    }

    fn host_chain(&mut self, host: &Value, scope: Scope) {
        let device = Some(text(&host["spec"]["interfaceName"])).filter(|name| *name != "*");
        let has_policies = self.tiers.iter().flat_map(|tier| &tier.policies).any(|policy| scope.has(policy));
        let is_written = match scope.stage {
            Stage::Untracked => has_policies && device.is_some(),
            Stage::PreDnat => has_policies,
            Stage::Normal => true,
        };
        if !is_written {
            return;
        }
        let mut rules = self.host_preamble(scope);
        let tiers = self.tier_rules(scope);
        // Since there are tiers, a policy in one direction ends the default for both.
        let is_open = if self.since(Calico::V3_29) { !has_policies } else { tiers.is_empty() };
        rules.extend(tiers);
        if scope.is_forward && is_open {
            rules.push(Action::set(ACCEPT).always().note("Allow forwarded traffic by default"));
            rules.push(Return.always().note("Return for accepted forward traffic"));
        } else if !scope.is_forward && scope.stage == Stage::Normal {
            let profiles: Vec<_> =
                list(&host["spec"]["profiles"]).iter().map(|it| text(it).to_owned()).collect();
            rules.extend(self.profile_rules(scope, &profiles));
        }
        let prefix =
            format!("cali-{}{}-", scope.direction.pick("fh", "th"), if scope.is_forward { "fw" } else { "" });
        let chain = self.chain_name(&prefix, device.unwrap_or("any-interface-at-all"));
        self.chain(scope.table, &chain, rules);
        self.dispatch_to_host_chain(scope, device, chain);
    }

    fn host_preamble(&mut self, scope: Scope) -> Vec<Rule> {
        let known = [State("RELATED,ESTABLISHED")];
        let mut rules = match (scope.table, scope.direction) {
            ("raw", _) => Vec::new(),
            ("mangle", Egress) => vec![Action::set(ACCEPT).when(known.clone()), Return.when(known)],
            _ => vec![Accept.when(known)],
        };
        rules.extend((scope.table != "raw").then(|| Drop.when([State("INVALID")])));
        rules.extend((!scope.is_forward).then(|| Action::Jump(self.failsafe_chain(scope)).always()));
        rules.push(self.clear_verdict());
        rules
    }

    fn failsafe_chain(&mut self, scope: Scope) -> String {
        let accept = |end: End, (protocol, port): (Protocol, u16)| {
            Accept.when([Match::Proto(protocol), Match::Ports(end, protocol, vec![(port, port)])])
        };
        let requests = failsafe_ports(scope.direction).map(|port| accept(End::Destination, port));
        // The raw table comes before conntrack, so it must allow the replies too.
        let replies = failsafe_ports(scope.direction.pick(Egress, Ingress)).filter(|_| scope.table == "raw");
        let name = format!("cali-failsafe-{}", scope.direction.pick("in", "out"));
        self.chain(scope.table, &name, requests.chain(replies.map(|port| accept(End::Source, port))));
        name
    }

    fn dispatch_to_host_chain(&mut self, scope: Scope, device: Option<&str>, chain: String) {
        let kind = if scope.is_forward { "hep-forward" } else { "host-endpoint" };
        let dispatch = format!("cali-{}-{kind}", scope.direction.pick("from", "to"));
        let rules = self.chains.entry((scope.table, dispatch)).or_default();
        if (device, scope.table, scope.direction) == (None, "mangle", Egress) {
            let to_pod = Return.when([Match::Out("cali+".into())]);
            rules.push(to_pod.note("Skip egress WHEP policy for traffic to local workload"));
        }
        let on = device.map(|name| scope.direction.pick(Match::In(name.into()), Match::Out(name.into())));
        rules.push(Goto(chain).when(on));
    }
}
