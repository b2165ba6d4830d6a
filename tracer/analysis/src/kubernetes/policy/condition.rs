//! What a rule can ask of a packet.

use std::fmt;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use podpath_recording::Proto;

use super::{Expression, NAMESPACE_LABEL, NAMESPACE_PREFIX, ORCHESTRATOR_LABEL};
use crate::kubernetes::network_policy::Side;
use crate::kubernetes::{NAMESPACE_NAME, Name, Protocol, Selector};

/// How many entries of a list a description names.
const MAX_NAMED: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum End {
    Source,
    Destination,
}

impl End {
    /// The end that the peers of a rule on that side describe.
    pub fn of_peers(side: Side) -> Self {
        match side {
            Side::Ingress => Self::Source,
            Side::Egress => Self::Destination,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Condition {
    IpVersion(u8),
    Protocol {
        negated: bool,
        proto: Proto,
    },
    Icmp {
        negated: bool,
        icmp_type: u8,
        code: Option<u8>,
    },
    Nets {
        end: End,
        negated: bool,
        nets: Vec<IpNet>,
    },
    /// Some endpoint with that address matches it; or none does, where it is negated.
    Selector {
        end: End,
        negated: bool,
        selector: EndpointSelector,
    },
    /// A name is looked up only on the endpoints that match `within`.
    Ports {
        end: End,
        negated: bool,
        ports: Vec<PortMatch>,
        within: EndpointSelector,
    },
    /// A backend of the Service. As a destination, also one of its ports.
    Service {
        end: End,
        name: Name,
    },
    /// All conditions of one of these lists.
    AnyOf(Vec<Vec<Self>>),
    /// The name of a field that podpath does not evaluate.
    Unevaluated(String),
}

impl Condition {
    pub(super) fn collect_leaves<'a>(&'a self, leaves: &mut Vec<&'a Self>) {
        match self {
            Self::AnyOf(alternatives) => {
                alternatives.iter().flatten().for_each(|it| it.collect_leaves(leaves))
            }
            leaf => leaves.push(leaf),
        }
    }

    pub(super) fn is_or_has_unevaluated(&self) -> bool {
        match self {
            Self::AnyOf(alternatives) => alternatives.iter().flatten().any(Self::is_or_has_unevaluated),
            leaf => matches!(leaf, Self::Unevaluated(_)),
        }
    }

    /// None for an empty list, which matches every port.
    pub(super) fn destination_ports(ports: Vec<PortMatch>) -> Option<Self> {
        let within = EndpointSelector::default();
        (!ports.is_empty()).then_some(Self::Ports { end: End::Destination, negated: false, ports, within })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PortMatch {
    /// None for any protocol.
    pub proto: Option<Proto>,
    pub port: Port,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Port {
    Any,
    Range(RangeInclusive<u16>),
    Name(String),
    /// An AdminNetworkPolicy's named port. Calico ignores it, and the rule then matches all traffic of its peers.
    AdminName(String),
}

/// Picks pods, host endpoints and network sets. One without terms picks them all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct EndpointSelector {
    pub terms: Vec<Term>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Term {
    pub part: Part,
    /// In the policy's own syntax. Empty where it picks all of its part.
    pub written: String,
    pub expression: Expression,
}

/// What a term looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    /// That the endpoint is a pod.
    Pod,
    /// The name of its namespace, which is `written`.
    NamespaceName,
    Namespace,
    ServiceAccount,
    Labels,
    NotLabels,
}

impl EndpointSelector {
    /// Labels that whatever it picks must have, each with its value.
    pub fn required(&self) -> impl Iterator<Item = (&str, &str)> {
        let narrowing = self.terms.iter().filter(|term| term.part != Part::Pod);
        narrowing.flat_map(|term| term.expression.required())
    }

    /// Kubernetes' selectors pick only pods.
    pub(super) fn of_pods(namespace: Term, pods: Option<&Selector>) -> Self {
        let expression = Expression::equals(ORCHESTRATOR_LABEL, "k8s");
        let mut terms = vec![Term { part: Part::Pod, written: String::new(), expression }, namespace];
        terms.extend(pods.filter(|pods| !pods.is_empty()).map(|pods| Term {
            part: Part::Labels,
            written: pods.to_string(),
            expression: pods.to_expression(),
        }));
        Self { terms }
    }
}

impl Term {
    pub(super) fn namespace(name: &str) -> Self {
        let expression = Expression::equals(NAMESPACE_LABEL, name);
        Self { part: Part::NamespaceName, written: name.to_owned(), expression }
    }

    pub(super) fn namespaces(selector: &Selector) -> Self {
        if let Some(name) = selector.label(NAMESPACE_NAME).filter(|_| selector.keys().count() == 1) {
            return Self::namespace(name);
        }
        let expression = match selector.is_empty() {
            true => Expression::Has(NAMESPACE_LABEL.to_owned()),
            false => selector.to_expression().with_prefix(NAMESPACE_PREFIX),
        };
        Self { part: Part::Namespace, written: selector.to_string(), expression }
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let written = &self.written;
        match self.part {
            Part::Pod => f.write_str("pods"),
            Part::NamespaceName => write!(f, "in the namespace {written}"),
            Part::Namespace if written.is_empty() => f.write_str("in any namespace"),
            Part::Namespace => write!(f, "in namespaces with {written}"),
            Part::ServiceAccount => write!(f, "whose service account {written}"),
            Part::Labels => write!(f, "with {written}"),
            Part::NotLabels => write!(f, "without {written}"),
        }
    }
}

impl fmt::Display for EndpointSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let picks_pods = self.terms.iter().any(|term| term.part == Part::Pod);
        f.write_str(if picks_pods { "pods" } else { "endpoints" })?;
        self.terms.iter().filter(|term| term.part != Part::Pod).try_for_each(|term| write!(f, " {term}"))
    }
}

impl fmt::Display for PortMatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let proto = self.proto.map(|proto| format!("{} ", Protocol(proto))).unwrap_or_default();
        match &self.port {
            Port::Any => write!(f, "any {proto}port"),
            Port::Range(range) if range.start() == range.end() => write!(f, "{proto}port {}", range.start()),
            Port::Range(range) => write!(f, "{proto}ports {}-{}", range.start(), range.end()),
            Port::Name(name) | Port::AdminName(name) => write!(f, "the {proto}port named {name}"),
        }
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let not = |negated: &bool| if *negated { "not " } else { "" };
        let towards = |end: &End| if *end == End::Source { "from" } else { "to" };
        match self {
            Self::IpVersion(version) => write!(f, "IPv{version}"),
            Self::Protocol { negated, proto } => write!(f, "{}{}", not(negated), Protocol(*proto)),
            Self::Icmp { negated, icmp_type, code } => {
                write!(f, "{}of type {icmp_type}", not(negated))?;
                code.iter().try_for_each(|code| write!(f, " with code {code}"))
            }
            Self::Nets { end, negated, nets } => {
                write!(f, "{}{} {}", not(negated), towards(end), either(nets))
            }
            Self::Selector { end, negated, selector } => {
                write!(f, "{}{} {selector}", not(negated), towards(end))
            }
            Self::Ports { end, negated, ports, .. } => {
                write!(f, "{}{} {}", not(negated), towards(end), either(ports))
            }
            Self::Service { end, name } => write!(f, "{} the Service {name}", towards(end)),
            Self::AnyOf(alternatives) => {
                f.write_str(&either(&alternatives.iter().map(|all| joined(all, " ")).collect::<Vec<_>>()))
            }
            Self::Unevaluated(field) => write!(f, "with the field {field}"),
        }
    }
}

pub(super) fn joined<T: ToString>(items: &[T], separator: &str) -> String {
    items.iter().map(T::to_string).collect::<Vec<_>>().join(separator)
}

fn either<T: ToString>(items: &[T]) -> String {
    match items.split_at_checked(MAX_NAMED) {
        Some((named, more)) if !more.is_empty() => format!("{} or {} more", joined(named, ", "), more.len()),
        _ => joined(items, " or "),
    }
}
