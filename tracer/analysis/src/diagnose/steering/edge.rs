//! The edge of the cluster: how a packet left for a host that is not a node, and what to ask that network's owner.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::Serialize;

use super::passage::Passage;
use super::peers::{Peer, is_private, next_node, peer};
use super::routing::RouteChoice;
use crate::Fix;
use crate::diagnose::case::Case;
use crate::diagnose::words;
use crate::path::Direction;
use podpath_recording::Proto;

/// Serialises as the JSON that scripts read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Edge {
    pub node: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    /// Absent where the destination is on the device's own link, or the route is not known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gateway: Option<IpAddr>,
    /// The packet as the network outside sees it.
    pub src: IpAddr,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sport: Option<u16>,
    pub dst: IpAddr,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dport: Option<u16>,
    pub masqueraded: bool,
    #[serde(skip)]
    proto: Proto,
    #[serde(skip)]
    direction: Direction,
    #[serde(skip)]
    pub(super) source: Source,
    #[serde(skip)]
    destination: Destination,
    /// The destination is a private address, and nothing lists the Services.
    #[serde(skip)]
    may_be_service: bool,
}

/// Whose address the packet left with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    Node,
    Pod,
    /// A load balancer's, a floating one, or that of a client which the node only forwards for.
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Destination {
    Outside,
    MaybeNode,
    /// The cluster address of this Service.
    Service(String),
    /// No Service has it, but it lies among their addresses.
    ServiceRange,
}

impl Edge {
    /// None unless the failed packet left a node, and not for another node.
    pub(in crate::diagnose) fn of(case: &Case<'_>) -> Option<Self> {
        let crossing = case.departure().filter(|_| next_node(case).is_none())?;
        let passage = Passage::all(case.context, case.flow, case.trail).pop()?;
        let (sent, objects) = (crossing.step.outermost(), case.context.objects);
        let hop = RouteChoice::of(&passage).and_then(|choice| choice.routed.next_hops().first());
        let is_from_pod =
            passage.input().zip(passage.state()).is_some_and(|(link, node)| link.leads_to_pods(node));
        let source = match passage.states().any(|state| state.is_local(sent.src)) {
            true => Source::Node,
            false if is_from_pod && passage.before.src == sent.src => Source::Pod,
            false => Source::Other,
        };
        let destination = match objects.services().find(|it| it.cluster_addresses.contains(&sent.dst)) {
            Some(service) => Destination::Service(service.name.to_string()),
            None if objects
                .services()
                .flat_map(|it| &it.cluster_addresses)
                .any(|&it| are_near(it, sent.dst)) =>
            {
                Destination::ServiceRange
            }
            None if peer(&case.context, sent.dst, case.moment()) == Peer::Unsure => Destination::MaybeNode,
            None => Destination::Outside,
        };
        let port = |port: u16| sent.proto.has_ports().then_some(port);
        Some(Self {
            node: case.node.name.clone(),
            device: passage.output().map(|link| link.name.clone()),
            gateway: hop.and_then(|hop| hop.gateway),
            src: sent.src,
            sport: port(sent.sport),
            dst: sent.dst,
            dport: port(sent.dport),
            masqueraded: passage.is_snat(),
            proto: sent.proto,
            direction: case.direction,
            source,
            destination,
            may_be_service: case.direction == Direction::Request
                && is_private(sent.dst)
                && objects.services().next().is_none(),
        })
    }

    pub(super) fn is_for_service(&self) -> bool {
        matches!(self.destination, Destination::Service(_) | Destination::ServiceRange)
    }

    /// As in `left node-a by eth0 for 192.0.2.1, which is outside the cluster`.
    pub(in crate::diagnose) fn departure(&self) -> String {
        let which = match &self.destination {
            Destination::Outside => "is outside the cluster".to_owned(),
            Destination::MaybeNode => "is not known to be a node".to_owned(),
            Destination::ServiceRange => "lies among the Services' addresses, but is none's".to_owned(),
            Destination::Service(name) => format!("is the address of the Service {name}, and no host's"),
        };
        format!("left {}{} for {}, which {which}", self.node, self.by_device(), self.dst)
    }

    fn by_device(&self) -> String {
        self.device.as_ref().map(|device| format!(" by {device}")).unwrap_or_default()
    }

    /// How it left, and as whom.
    pub(in crate::diagnose) fn facts(&self) -> String {
        let through =
            self.gateway.map(|gateway| format!(" through the gateway {gateway}")).unwrap_or_default();
        let whose = match (self.source, self.masqueraded, self.direction) {
            (Source::Node, true, _) => "It was masqueraded to the node's address".to_owned(),
            (Source::Node, false, _) => {
                "That is the node's own address, so it needed no masquerade".to_owned()
            }
            (Source::Pod, _, Direction::Request) => "That is the pod's own address".to_owned(),
            (Source::Other, true, _) => {
                format!(
                    "NAT gave it that address, which {} does not have: the network must route it there",
                    self.node
                )
            }
            _ => {
                "That address is not the node's own, so a check of source addresses would drop it".to_owned()
            }
        };
        format!("It went out{}{through}, as {}. {whose}.", self.by_device(), end(self.src, self.sport))
    }

    pub(in crate::diagnose) fn next_step(&self) -> Fix {
        let ask = format!("the owner of {} whether {}", self.network(), self.question());
        let unless_service = match self.may_be_service {
            true => {
                format!(" If {} is a Service's address, check kube-proxy on {} instead.", self.dst, self.node)
            }
            false => String::new(),
        };
        Fix::next_step(match &self.destination {
            Destination::Outside => format!("Ask {ask}{unless_service}"),
            Destination::MaybeNode => {
                format!(
                    "Ask {ask}{unless_service} If {} is a node, give podpath its recording too.",
                    self.dst
                )
            }
            Destination::ServiceRange => {
                format!(
                    "Look up the Service's address again: it may have been deleted or recreated. If {} is a host's, ask {}",
                    self.dst, ask
                )
            }
            Destination::Service(_) => format!(
                "Only a rule on {0} can translate that address. Check the Service's port and protocol, and that \
                 kube-proxy runs on {0}.",
                self.node
            ),
        })
    }

    /// The next step where a reset or an ICMP error came back.
    pub(in crate::diagnose) fn after_refusal(&self) -> Fix {
        if self.is_for_service() || self.direction == Direction::Reply {
            return self.next_step();
        }
        Fix::next_step(format!(
            "Ask the owner of {} whether a server listens on {}, and whether a firewall there or on the way rejects {}.",
            self.dst,
            words::service(self.proto, self.dport.unwrap_or_default()),
            self.src
        ))
    }

    fn network(&self) -> String {
        match (self.gateway, &self.device) {
            (Some(gateway), _) => format!("the network behind {gateway}"),
            (None, Some(device)) => format!("the network on {device}"),
            (None, None) => "that network".to_owned(),
        }
    }

    fn question(&self) -> String {
        let (src, dst) = (self.src, self.dst);
        let filters = "security groups, network ACLs and firewalls";
        match self.direction {
            Direction::Request => format!(
                "{} from {src} to {dst} is allowed, and its replies are routed back: in {filters}, at a NAT gateway, \
                 and on {dst} itself.",
                words::service(self.proto, self.dport.unwrap_or_default())
            ),
            Direction::Reply => format!(
                "replies from {} are routed to {dst}, and allowed in {filters}. One that keeps no state needs a rule \
                 for the client's ports.",
                end(src, self.sport)
            ),
        }
    }
}

/// Whether they share a /16, or a /112: the usual size of the Services' range.
fn are_near(a: IpAddr, b: IpAddr) -> bool {
    IpNet::new(a, if a.is_ipv4() { 16 } else { 112 }).is_ok_and(|range| range.contains(&b))
}

fn end(address: IpAddr, port: Option<u16>) -> String {
    port.map_or_else(|| address.to_string(), |port| SocketAddr::new(address, port).to_string())
}
