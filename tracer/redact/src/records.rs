//! A recording's header and records. No pattern here has `..`, so a new field must be handled before it compiles.

use std::collections::BTreeMap;
use std::sync::Arc;

use ipnet::IpNet;
use podpath_recording::{
    Address, BridgePort, Conntrack, DropSite, End, Event, FdbEntry, Filter, Header, IpsecAssociation,
    IpsecPolicy, Link, Listener, Loss, Neighbour, NextHop, Program, Queue, Record, Route, RoutingRule,
    Snapshot, Target, Tunnel, TunnelPeer, Tuple, UdpSocket, VirtualServer,
};

use crate::Redactor;
use crate::vocabulary::PROGRAM_WORDS;

impl Redactor {
    pub fn header(&mut self, header: &Header) -> Header {
        let Header {
            id,
            podpath,
            node,
            kernel,
            started,
            ready,
            filter,
            budget,
            features,
            failures_only,
            limits,
        } = header.clone();
        let Filter { to, from, ports, protos, vxlan_ports } = filter;
        let to = self.each(to, |this, Target { net, port, proto }| Target {
            net: net.map(|it| this.net(it)),
            port,
            proto,
        });
        Header {
            id: self.key.tag(&id, 24),
            podpath: self.version(&podpath),
            node: self.object_name(&node),
            kernel: self.version(&kernel),
            started,
            ready,
            filter: Filter { to, from: self.each(from, Self::net), ports, protos, vxlan_ports },
            budget,
            features,
            failures_only,
            limits: self.sentences(&limits),
        }
    }

    pub fn record(&mut self, record: &Record) -> Record {
        match record.clone() {
            Record::Event(event) => Record::Event(self.event(event)),
            Record::DropSite(DropSite { id, function, reason }) => Record::DropSite(DropSite {
                id,
                function: function.map(|it| self.symbol(it)),
                reason: reason.map(|it| self.symbol(it)),
            }),
            Record::Snapshot(snapshot) => {
                Record::Snapshot(Arc::new(self.snapshot(Arc::unwrap_or_clone(snapshot))))
            }
            Record::Loss(Loss { from, to, events, why, only_drops }) => {
                Record::Loss(Loss { from, to, events, why, only_drops })
            }
            Record::Tick { time } => Record::Tick { time },
            Record::End(End { time, why }) => Record::End(End { time, why: self.sentence(&why) }),
        }
    }

    pub(crate) fn each<T>(&mut self, items: Vec<T>, replace: impl Fn(&mut Self, T) -> T) -> Vec<T> {
        items.into_iter().map(|item| replace(self, item)).collect()
    }

    /// A name that the kernel chose: of a function, a driver, a counter or a kind of link.
    fn symbol(&mut self, symbol: String) -> String {
        let is_part = |part: &str| {
            part.starts_with(|it: char| !it.is_ascii_digit() || !symbol.contains('.'))
                && part.chars().all(|it| it.is_ascii_alphanumeric() || "_-".contains(it))
        };
        if symbol.split('.').all(is_part) { symbol } else { self.opaque("", &symbol) }
    }

    fn event(&mut self, event: Event) -> Event {
        #[rustfmt::skip]
        let Event {
            time, kind, netns, device, input_device, route_device, mark, length, gso_size, conntrack, untracked, skipped,
            headers,
        } = event;
        let conntrack = conntrack.map(|Conntrack { state, is_reply, status, original, reply }| Conntrack {
            state,
            is_reply,
            status,
            original: self.tuple(original),
            reply: self.tuple(reply),
        });
        let headers = self.headers(&headers).into();
        #[rustfmt::skip]
        let event = Event {
            time, kind, netns, device, input_device, route_device, mark, length, gso_size, conntrack, untracked, skipped,
            headers,
        };
        event
    }

    fn tuple(&mut self, Tuple { proto, src, sport, dst, dport }: Tuple) -> Tuple {
        Tuple { proto, src: self.address(src), sport, dst: self.address(dst), dport }
    }

    fn snapshot(&mut self, snapshot: Snapshot) -> Snapshot {
        #[rustfmt::skip]
        let Snapshot {
            time, finished, netns, host_device, sections, links, addresses, routes, routing_rules, sysctls, neighbours,
            fdb, counters, listeners, virtual_servers, bridge_ports, queues, udp_sockets, ipsec_policies,
            ipsec_associations, firewall, programs, gaps,
        } = snapshot;
        Snapshot {
            time,
            finished,
            netns,
            host_device,
            sections,
            links: self.each(links, Self::link),
            addresses: self.each(addresses, Self::own_address),
            routes: self.each(routes, Self::route),
            routing_rules: self.each(routing_rules, Self::routing_rule),
            sysctls: self.sysctls(sysctls),
            neighbours: self.each(neighbours, Self::neighbour),
            fdb: self.each(fdb, Self::fdb_entry),
            counters: counters.into_iter().map(|(name, count)| (self.symbol(name), count)).collect(),
            listeners: self.each(listeners, Self::listener),
            virtual_servers: self.each(virtual_servers, Self::virtual_server),
            bridge_ports: self.each(bridge_ports, |_, BridgePort { device, state, hairpin, isolated }| {
                BridgePort { device, state, hairpin, isolated }
            }),
            queues: self.each(queues, Self::queue),
            udp_sockets: self.each(udp_sockets, Self::udp_socket),
            ipsec_policies: self.each(ipsec_policies, Self::ipsec_policy),
            ipsec_associations: self.each(ipsec_associations, Self::ipsec_association),
            firewall: firewall.map(|it| self.firewall(it)),
            programs: programs.into_iter().map(|(name, found)| self.program(&name, found)).collect(),
            gaps: self.sentences(&gaps),
        }
    }

    fn link(&mut self, link: Link) -> Link {
        #[rustfmt::skip]
        let Link {
            index, name, kind, loopback, up, carrier, mtu, mac, master, lower, to_pod, tunnel, driver, offloads, programs,
        } = link;
        Link {
            index,
            name: self.device(&name),
            kind: kind.map(|it| self.symbol(it)),
            loopback,
            up,
            carrier,
            mtu,
            mac: mac.map(|it| self.mac(&it)),
            master,
            lower,
            to_pod,
            tunnel: tunnel.map(|it| self.tunnel(it)),
            driver: driver.map(|it| self.symbol(it)),
            offloads: self.each(offloads, Self::symbol),
            programs: self.each(programs, |this, it| this.attached_program(&it)),
        }
    }

    /// As in `tc-ingress cil_from_netdev`. The first words of the name tell whose it is.
    fn attached_program(&mut self, text: &str) -> String {
        let words =
            text.split(' ').map(|word| self.after_known_words(word, |part| PROGRAM_WORDS.contains(part)));
        words.collect::<Vec<_>>().join(" ")
    }

    fn tunnel(&mut self, Tunnel { vni, port, local, remote, underlay, peers }: Tunnel) -> Tunnel {
        let peers = self.each(peers, |this, TunnelPeer { endpoint, allowed }| TunnelPeer {
            endpoint: endpoint.map(|it| this.socket(it)),
            allowed: this.each(allowed, Self::net),
        });
        let [local, remote] = [local, remote].map(|address| address.map(|it| self.address(it)));
        Tunnel { vni, port, local, remote, underlay, peers }
    }

    /// It is an address even where its host bits are 0.
    fn own_address(&mut self, Address { device, net }: Address) -> Address {
        let subnet = self.net(net);
        Address { device, net: IpNet::new(self.address(net.addr()), net.prefix_len()).unwrap_or(subnet) }
    }

    fn route(&mut self, route: Route) -> Route {
        let Route { table, destination, kind, next_hops, source, metric, protocol, mtu } = route;
        // flannel routes a node's range by way of that range's first address.
        if next_hops.iter().any(|hop| hop.gateway == Some(destination.network())) {
            self.note_pod_range(destination);
        }
        let next_hops = self.each(next_hops, |this, NextHop { device, gateway }| NextHop {
            device,
            gateway: gateway.map(|it| this.address(it)),
        });
        let (destination, source) = (self.net(destination), source.map(|it| self.address(it)));
        Route { table, destination, kind, next_hops, source, metric, protocol, mtu }
    }

    pub(crate) fn note_pod_range(&mut self, range: IpNet) {
        if let IpNet::V4(range) = range {
            self.surveyed.host_bits = self.surveyed.host_bits.max(32 - range.prefix_len());
        }
    }

    fn routing_rule(&mut self, rule: RoutingRule) -> RoutingRule {
        let RoutingRule {
            ipv6,
            priority,
            invert,
            from,
            to,
            input,
            output,
            mark,
            suppress_prefix_length,
            partial,
            action,
        } = rule;
        let [from, to] = [from, to].map(|net| net.map(|it| self.net(it)));
        let [input, output] = [input, output].map(|name| name.map(|it| self.device(&it)));
        RoutingRule {
            ipv6,
            priority,
            invert,
            from,
            to,
            input,
            output,
            mark,
            suppress_prefix_length,
            partial,
            action,
        }
    }

    /// Only those whose values are numbers.
    fn sysctls(&mut self, sysctls: BTreeMap<String, String>) -> BTreeMap<String, String> {
        let is_numbers = |value: &str| value.split_whitespace().all(|number| number.parse::<i128>().is_ok());
        let numeric = sysctls.into_iter().filter(|(_, value)| is_numbers(value));
        numeric.map(|(name, value)| (self.sysctl_name(name), value)).collect()
    }

    fn sysctl_name(&mut self, name: String) -> String {
        match *name.splitn(5, '.').collect::<Vec<_>>() {
            ["net", family, group @ ("conf" | "neigh"), device, setting]
                if !matches!(device, "all" | "default") =>
            {
                let device = self.device(&device.replace('/', ".")).replace('.', "/");
                format!("net.{}.{group}.{device}.{}", self.symbol(family.into()), self.symbol(setting.into()))
            }
            _ => self.symbol(name),
        }
    }

    fn neighbour(&mut self, Neighbour { device, address, mac, state }: Neighbour) -> Neighbour {
        let mac = mac.map(|it| self.mac(&it));
        Neighbour { device, address: self.address(address), mac, state: self.symbol(state) }
    }

    fn fdb_entry(&mut self, FdbEntry { device, mac, remote, port, vni }: FdbEntry) -> FdbEntry {
        FdbEntry { device, mac: self.mac(&mac), remote: self.address(remote), port, vni }
    }

    fn listener(
        &mut self,
        Listener { proto, address, port, queued, backlog, ipv6_only }: Listener,
    ) -> Listener {
        Listener { proto, address: self.address(address), port, queued, backlog, ipv6_only }
    }

    fn virtual_server(&mut self, VirtualServer { proto, address, backends }: VirtualServer) -> VirtualServer {
        VirtualServer { proto, address: self.socket(address), backends: self.each(backends, Self::socket) }
    }

    fn queue(&mut self, Queue { device, kind, handle, parent, rate, burst, limit, drops }: Queue) -> Queue {
        Queue { device, kind: self.symbol(kind), handle, parent, rate, burst, limit, drops }
    }

    fn udp_socket(&mut self, UdpSocket { address, drops, queued, receive_buffer }: UdpSocket) -> UdpSocket {
        UdpSocket { address: self.socket(address), drops, queued, receive_buffer }
    }

    fn ipsec_policy(&mut self, policy: IpsecPolicy) -> IpsecPolicy {
        let IpsecPolicy {
            index,
            direction,
            priority,
            from,
            to,
            proto,
            sport,
            dport,
            mark,
            partial,
            blocks,
            requires,
        } = policy;
        let (from, to, requires) =
            (self.net(from), self.net(to), self.each(requires, Self::ipsec_association));
        IpsecPolicy {
            index,
            direction,
            priority,
            from,
            to,
            proto,
            sport,
            dport,
            mark,
            partial,
            blocks,
            requires,
        }
    }

    fn ipsec_association(&mut self, association: IpsecAssociation) -> IpsecAssociation {
        let IpsecAssociation { proto, src, dst, reqid, is_tunnel } = association;
        IpsecAssociation { proto, src: self.address(src), dst: self.address(dst), reqid, is_tunnel }
    }

    fn program(&mut self, name: &str, found: Option<Program>) -> (String, Option<Program>) {
        let found = found.map(|Program { path, target }| Program {
            path: path.map(|it| self.path(&it)),
            target: target.map(|it| self.path(&it)),
        });
        (self.path(name), found)
    }
}
