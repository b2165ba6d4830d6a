//! The chains that every Calico node has, whatever its pods and policies.

use super::rule::Action::{self, Accept, Drop, Goto, Masquerade, NoTrack, Return};
use super::rule::End::{Destination, Source};
use super::rule::Match::{self, Dnat, In, InSet, Local, MarkClear, MarkSet, NotInSet, Out, State};
use super::rule::Rule;
use super::{ACCEPT, Felix, Set};
use crate::wiring::{Cni, Encapsulation};
use crate::{Calico, Family, Protocol};

const HOST_ENDPOINT_ACCEPTED: &str = "Host endpoint policy accepted packet.";

fn pods() -> String {
    "cali+".into()
}

fn if_accepted(action: Action) -> Rule {
    action.when([MarkSet(ACCEPT)])
}

impl Felix<'_> {
    pub(super) fn fixed_chains(&mut self) {
        for (table, hooks, empty) in [
            (
                "raw",
                &["PREROUTING", "OUTPUT"][..],
                &["rpf-skip", "from-host-endpoint", "to-host-endpoint"][..],
            ),
            ("mangle", &["PREROUTING", "POSTROUTING"], &["from-host-endpoint", "to-host-endpoint"]),
            ("nat", &["PREROUTING", "OUTPUT", "POSTROUTING"], &["fip-dnat", "fip-snat"]),
            (
                "filter",
                &["INPUT", "FORWARD", "OUTPUT"],
                &[
                    "from-host-endpoint",
                    "to-host-endpoint",
                    "from-hep-forward",
                    "to-hep-forward",
                    "cidr-block",
                ],
            ),
        ] {
            for &hook in hooks {
                let appended = (table, hook) == ("nat", "POSTROUTING") && self.since(Calico::V3_29);
                let place = if appended { &mut self.last } else { &mut self.first };
                place.push((table, hook, Action::jump(&format!("cali-{hook}")).always()));
            }
            for chain in empty {
                self.chain(table, &format!("cali-{chain}"), []);
            }
        }
        self.this_host();
        self.raw();
        self.mangle();
        self.nat();
        self.forward();
        self.input_and_output();
    }

    /// Under Canal the tunnel is flannel's, and Felix knows nothing of it.
    fn encapsulation(&self) -> Encapsulation {
        if self.cluster.wiring.cni == Cni::Calico {
            self.cluster.wiring.encapsulation
        } else {
            Encapsulation::None
        }
    }

    fn raw(&mut self) {
        let [from_pod, _] = self.scratch();
        let clear = Action::clear(self.all_marks()).always();
        let untracked = match self.encapsulation() {
            Encapsulation::Vxlan { port, .. } if self.since(Calico::V3_29) => {
                Some(NoTrack.when([Match::UdpPort(port)]))
            }
            _ => None,
        };
        let prerouting = [
            Action::set(from_pod).when([In(pods())]),
            Action::jump("cali-rpf-skip").when([MarkSet(from_pod)]),
            Drop.when([MarkSet(from_pod), Match::ReversePathFails]),
            Action::jump("cali-from-host-endpoint").when([MarkClear(from_pod)]),
            if_accepted(Accept),
        ];
        self.chain(
            "raw",
            "cali-PREROUTING",
            [clear.clone()].into_iter().chain(untracked.clone()).chain(prerouting),
        );
        let output = [clear, Action::jump("cali-to-host-endpoint").always()];
        self.chain("raw", "cali-OUTPUT", output.into_iter().chain(untracked).chain([if_accepted(Accept)]));
    }

    fn mangle(&mut self) {
        let prerouting = [
            Accept.when([State("RELATED,ESTABLISHED")]),
            if_accepted(Accept),
            Action::jump("cali-from-host-endpoint").always(),
            if_accepted(Accept).note(HOST_ENDPOINT_ACCEPTED),
        ];
        self.chain("mangle", "cali-PREROUTING", prerouting);
        let postrouting = [
            if_accepted(Return),
            Action::clear(self.all_marks()).always(),
            Action::jump("cali-to-host-endpoint").when([Dnat(true)]),
            if_accepted(Return).note(HOST_ENDPOINT_ACCEPTED),
        ];
        let dscp = self.since(Calico::V3_32).then(|| self.dscp_jump());
        self.chain("mangle", "cali-POSTROUTING", dscp.into_iter().chain(postrouting));
    }

    fn dscp_jump(&mut self) -> Rule {
        self.chain("mangle", "cali-egress-dscp", []);
        let (marked, pools) = (self.set("dscp-src-net", Set::Networks([].into())), self.all_pools());
        let leaving =
            [InSet(Source, marked), NotInSet(Destination, pools), NotInSet(Destination, self.this_host())];
        Action::jump("cali-egress-dscp").when(leaving).note("set dscp for traffic leaving cluster.")
    }

    fn this_host(&mut self) -> String {
        let loopback =
            self.family.pick(std::net::Ipv4Addr::LOCALHOST.into(), std::net::Ipv6Addr::LOCALHOST.into());
        let own = [loopback, self.node.ip(self.family), self.node.tunnel_ip(self.family)];
        self.set("this-host", Set::Addresses(own.into()))
    }

    fn pools(&mut self, id: &str) -> String {
        self.set(id, Set::Networks([self.cluster.pod_range[self.family].to_string()].into()))
    }

    fn all_pools(&mut self) -> String {
        self.pools(if self.since(Calico::V3_32) { "network-ip-pools" } else { "all-ipam-pools" })
    }

    fn nat(&mut self) {
        self.chain("nat", "cali-PREROUTING", [Action::jump("cali-fip-dnat").always()]);
        self.chain("nat", "cali-OUTPUT", [Action::jump("cali-fip-dnat").always()]);

        let mut outgoing = None;
        if self.cluster.wiring.cni == Cni::Calico {
            let (masqueraded, all) = (self.pools("masq-ipam-pools"), self.all_pools());
            outgoing = Some(Masquerade.when([InSet(Source, masqueraded), NotInSet(Destination, all)]));
        }
        self.chain("nat", "cali-nat-outgoing", outgoing);

        let tunnel = Out(self.cluster.wiring.tunnel[self.family].into());
        let from_host = (self.encapsulation() != Encapsulation::None)
            .then(|| Masquerade.when([tunnel, Match::SourceNotOnOutDevice, Local(Source)]));
        let jumps = ["cali-fip-snat", "cali-nat-outgoing"].map(|chain| Action::jump(chain).always());
        self.chain("nat", "cali-POSTROUTING", jumps.into_iter().chain(from_host));
    }

    fn forward(&mut self) {
        let rules = [
            Action::clear(self.all_marks() & !ACCEPT).always(),
            Action::jump("cali-from-hep-forward").when([MarkClear(ACCEPT)]),
            Action::jump("cali-from-wl-dispatch").when([In(pods())]),
            Action::jump("cali-to-wl-dispatch").when([Out(pods())]),
            Action::jump("cali-to-hep-forward").always(),
            Action::jump("cali-cidr-block").always(),
        ];
        self.chain("filter", "cali-FORWARD", rules);
        self.last.push(("filter", "FORWARD", if_accepted(Accept).note("Policy explicitly accepted packet.")));
        self.last.push(("filter", "FORWARD", Action::set(ACCEPT).always()));
    }

    fn input_and_output(&mut self) {
        let (mut input, to_peers) = self.tunnel_rules();
        let clear = Action::clear(self.all_marks()).always();
        input.extend([
            Goto("cali-wl-to-host".into()).when([In(pods())]),
            if_accepted(Accept),
            clear.clone(),
            Action::jump("cali-from-host-endpoint").always(),
            if_accepted(Accept).note(HOST_ENDPOINT_ACCEPTED),
        ]);
        self.chain("filter", "cali-INPUT", input);

        // Multicast listener and neighbour discovery, without which a pod has no IPv6.
        let discovery = self.family.pick(&[][..], &[130, 131, 132, 133, 135, 136]);
        let to_host = discovery.iter().map(|&kind| Accept.when([Match::Icmpv6(kind)])).chain([
            Action::jump("cali-from-wl-dispatch").always(),
            Accept.always().note("Configured DefaultEndpointToHostAction"),
        ]);
        self.chain("filter", "cali-wl-to-host", to_host);

        let output = [if_accepted(Accept), Return.when([Out(pods())])].into_iter().chain(to_peers).chain([
            clear,
            Action::jump("cali-to-host-endpoint").when([Dnat(false)]),
            if_accepted(Accept).note(HOST_ENDPOINT_ACCEPTED),
        ]);
        self.chain("filter", "cali-OUTPUT", output);
    }

    /// The rules for tunnel packets: those in `cali-INPUT`, and the one in `cali-OUTPUT`.
    fn tunnel_rules(&mut self) -> (Vec<Rule>, Option<Rule>) {
        let peers = self.cluster.peers(self.node).map(|peer| peer.ip(self.family).to_string());
        let peers = Set::Networks(peers.collect());
        let (packet, set, notes) = match self.encapsulation() {
            Encapsulation::Vxlan { port, .. } => {
                let kind = format!("{} VXLAN packets", self.family.pick("IPv4", "IPv6"));
                let packet = vec![
                    Match::Proto(Protocol::Udp),
                    Match::Ports(Destination, Protocol::Udp, vec![(port, port)]),
                ];
                let notes = [
                    format!("Allow {kind} from allowed hosts"),
                    format!("Drop {kind} from non-allowed hosts"),
                    format!("Allow {kind} to other allowed hosts"),
                ];
                (packet, self.set("all-vxlan-net", peers), notes)
            }
            Encapsulation::Ipip if self.family == Family::V4 => {
                let notes = [
                    "Allow IPIP packets from Calico hosts",
                    "Drop IPIP packets from non-Calico hosts",
                    "Allow IPIP packets to other Calico hosts",
                ];
                (vec![Match::Ipip], self.set("all-hosts-net", peers), notes.map(String::from))
            }
            _ => return (Vec::new(), None),
        };
        let with = |more: Vec<Match>| packet.iter().cloned().chain(more);
        let input = vec![
            Accept.when(with(vec![InSet(Source, set.clone()), Local(Destination)])).note(&notes[0]),
            Drop.when(with(vec![Local(Destination)])).note(&notes[1]),
        ];
        (input, Some(Accept.when(with(vec![Local(Source), InSet(Destination, set)])).note(&notes[2])))
    }
}
