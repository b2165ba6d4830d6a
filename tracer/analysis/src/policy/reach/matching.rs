//! Whether a packet meets a rule's conditions, and why not.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;

use super::{Dialect, Endpoint, Evaluator, Packet, Unknown};
use crate::kubernetes::Name;
use crate::kubernetes::calico::CalicoVersion;
use crate::kubernetes::policy::{Condition, End, EndpointSelector, Policy, Port, PortMatch, Term, all, any};

/// Linux's default range.
const EPHEMERAL_PORTS: RangeInclusive<u16> = 32768..=60999;

/// A condition that the packet does not meet, or may not. It is never an `AnyOf`: each alternative has its own.
#[derive(Clone, Copy, Debug)]
pub struct Miss<'a> {
    pub condition: &'a Condition,
    pub why: Why<'a>,
}

#[derive(Clone, Copy, Debug)]
pub enum Why<'a> {
    /// The packet has another protocol, port or address.
    Differs,
    Excluded(IpNet),
    /// Selectors match only pods, host endpoints and network sets, and none has the address.
    NoEndpoint,
    /// The first term of the selector that the endpoint fails.
    Term {
        term: &'a Term,
        endpoint: Endpoint<'a>,
    },
    /// A `notSelector` picks it.
    Selected(Endpoint<'a>),
    /// The endpoint has no port of that name and protocol, or it has this other number.
    NamedPort {
        name: &'a str,
        number: Option<u16>,
    },
    NotBackend,
    Unknown(Unknown<'a>),
}

/// One packet against the rules of one policy.
pub(super) struct Matcher<'e, 'a> {
    pub evaluator: &'e Evaluator<'a>,
    pub dialect: Dialect,
    pub policy: &'a Policy,
    pub packet: Packet,
}

type Holds<'a> = Result<bool, Unknown<'a>>;

impl<'a> Matcher<'_, 'a> {
    pub fn meets_all(&self, conditions: &'a [Condition]) -> Holds<'a> {
        all(conditions.iter().map(|condition| self.meets(condition)))
    }

    pub fn meets(&self, condition: &'a Condition) -> Holds<'a> {
        Ok(match condition {
            Condition::IpVersion(version) => (*version == 6) == self.packet.source.is_ipv6(),
            Condition::Protocol { negated, proto } => (*proto == self.packet.proto) != *negated,
            Condition::Icmp { .. } if self.packet.proto.is_icmp() => Err(Unknown::IcmpType(self.policy))?,
            Condition::Icmp { .. } => false,
            Condition::Nets { end, negated, nets } => {
                // Felix leaves a rule out for an IP version of which it lists no range, also in `notNets`.
                let address = self.address(*end);
                let has_version = nets.iter().any(|net| net.addr().is_ipv6() == address.is_ipv6());
                has_version && nets.iter().any(|net| net.contains(&address)) != *negated
            }
            Condition::Selector { end, negated, selector } => {
                let endpoints = self.evaluator.endpoints_at(self.address(*end));
                any(endpoints.iter().map(|endpoint| endpoint.matches(selector)))? != *negated
            }
            Condition::Ports { end, negated, ports, within } => {
                any(ports.iter().map(|port| self.has_port(*end, port, within)))? != *negated
            }
            Condition::Service { end, name } => self.is_backend(*end, name)?,
            Condition::AnyOf(alternatives) => any(alternatives.iter().map(|it| self.meets_all(it)))?,
            Condition::Unevaluated(field) => Err(Unknown::Field(self.policy, field))?,
        })
    }

    fn address(&self, end: End) -> IpAddr {
        if end == End::Source { self.packet.source } else { self.packet.destination }
    }

    /// Port 0 stands for the client's own port in a reply.
    fn port(&self, end: End) -> Option<u16> {
        let port = if end == End::Source { self.packet.source_port } else { Some(self.packet.port) };
        port.filter(|&port| port != 0)
    }

    fn is_in(&self, end: End, range: &RangeInclusive<u16>) -> Holds<'a> {
        let (first, last) = EPHEMERAL_PORTS.into_inner();
        match self.port(end) {
            Some(port) => Ok(range.contains(&port)),
            None if range.contains(&first) && range.contains(&last) => Ok(true),
            None if *range.end() < first || *range.start() > last => Ok(false),
            None => Err(Unknown::SourcePort(self.policy)),
        }
    }

    fn has_port(&self, end: End, wanted: &PortMatch, within: &EndpointSelector) -> Holds<'a> {
        let proto = self.packet.proto;
        match &wanted.port {
            Port::AdminName(_) if self.dialect.is_some_and(|version| version < CalicoVersion::v3(32)) => {
                Ok(true)
            }
            _ if !proto.has_ports() || wanted.proto.is_some_and(|wanted| wanted != proto) => Ok(false),
            Port::Any => Ok(true),
            Port::Range(range) => self.is_in(end, range),
            Port::Name(name) | Port::AdminName(name) => {
                any(self.evaluator.endpoints_at(self.address(end)).iter().map(|labelled| {
                    let numbers = labelled.endpoint.named_ports(name, proto, self.dialect);
                    let has_number = any(numbers.into_iter().map(|port| self.is_in(end, &(port..=port))));
                    all([has_number, labelled.matches(within)])
                }))
            }
        }
    }

    /// Felix counts every endpoint, ready or not.
    fn is_backend(&self, end: End, service: &'a Name) -> Holds<'a> {
        let objects = self.evaluator.objects;
        if objects.slices().next().is_none() {
            return Err(Unknown::Backends(service));
        }
        let (address, packet) = (self.address(end), self.packet);
        Ok(objects.slices_of(service).any(|slice| {
            let has_port =
                slice.ports.iter().any(|it| it.protocol.0 == packet.proto && it.port == packet.port);
            (end == End::Source || has_port)
                && slice.backends.iter().any(|backend| backend.address == address)
        }))
    }

    /// Empty where the packet certainly meets them all.
    pub fn misses(&self, conditions: &'a [Condition]) -> Vec<Miss<'a>> {
        let mut misses = Vec::new();
        for condition in conditions {
            match (self.meets(condition), condition) {
                (Ok(true), _) => {}
                (_, Condition::AnyOf(alternatives)) => {
                    misses.extend(alternatives.iter().flat_map(|conditions| self.misses(conditions)));
                }
                (Err(unknown), _) => misses.push(Miss { condition, why: Why::Unknown(unknown) }),
                (Ok(false), _) => {
                    misses.push(Miss { condition, why: self.why(condition).unwrap_or(Why::Differs) })
                }
            }
        }
        misses
    }

    fn why(&self, condition: &'a Condition) -> Option<Why<'a>> {
        match condition {
            Condition::Nets { end, negated: true, nets } => {
                nets.iter().find(|net| net.contains(&self.address(*end))).copied().map(Why::Excluded)
            }
            Condition::Selector { end, negated, selector } => {
                let endpoints = self.evaluator.endpoints_at(self.address(*end));
                if *negated {
                    let picked = endpoints.iter().find(|it| matches!(it.matches(selector), Ok(true)))?;
                    return Some(Why::Selected(picked.endpoint));
                }
                let Some(first) = endpoints.first() else { return Some(Why::NoEndpoint) };
                let term = selector.terms.iter().find(|term| matches!(first.meets(term), Ok(false)))?;
                Some(Why::Term { term, endpoint: first.endpoint })
            }
            Condition::Ports { end, negated: false, ports, .. } => {
                let proto = self.packet.proto;
                let name = ports.iter().find_map(|wanted| match &wanted.port {
                    Port::Name(name) | Port::AdminName(name) if wanted.proto.unwrap_or(proto) == proto => {
                        Some(name)
                    }
                    _ => None,
                })?;
                let endpoints = self.evaluator.endpoints_at(self.address(*end));
                let mut numbers =
                    endpoints.iter().flat_map(|it| it.endpoint.named_ports(name, proto, self.dialect));
                Some(Why::NamedPort { name, number: numbers.next() })
            }
            Condition::Service { .. } => Some(Why::NotBackend),
            _ => None,
        }
    }
}
