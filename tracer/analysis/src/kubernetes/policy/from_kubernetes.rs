//! Converts a Kubernetes NetworkPolicy.

use serde_json::Value;

use super::{
    Action, Condition, End, EndpointSelector, KUBERNETES_ORDER, Kind, Policy, PolicyId, Port, PortMatch,
    Rule, Term, invalid, refuse_other_fields, unevaluated,
};
use crate::kubernetes::fields;
use crate::kubernetes::network_policy::{self as written, NetworkPolicy, PortName, Side};

impl From<&NetworkPolicy> for Policy {
    fn from(written: &NetworkPolicy) -> Self {
        let name = written.name.clone();
        let id = PolicyId { kind: Kind::Kubernetes, namespace: Some(name.namespace), name: name.name };
        let mut policy = Self::new(id);
        policy.problem = convert(&mut policy, &written.spec).err();
        policy
    }
}

pub fn read(policy: &mut Policy, spec: &Value) -> Result<(), String> {
    convert(policy, &fields::typed(spec).map_err(invalid)?)
}

fn convert(policy: &mut Policy, spec: &written::Spec) -> Result<(), String> {
    let namespace = policy.id.namespace.clone().unwrap_or_default();
    policy.order = Some(KUBERNETES_ORDER);
    policy.subject = EndpointSelector::of_pods(Term::namespace(&namespace), Some(&spec.pod_selector));
    refuse_other_fields(&spec.other, &["stagedAction"])?;
    let rules = |side| {
        let converted = spec.rules(side).iter().map(|each| rule(each, End::of_peers(side), &namespace));
        spec.covers(side).then(|| converted.collect())
    };
    (policy.ingress, policy.egress) = (rules(Side::Ingress), rules(Side::Egress));
    Ok(())
}

fn rule(rule: &written::Rule, end: End, namespace: &str) -> Rule {
    let peers: Vec<_> = rule.peers.iter().map(|each| peer(each, end, namespace)).collect();
    let mut conditions = Vec::from_iter((!peers.is_empty()).then_some(Condition::AnyOf(peers)));
    conditions.extend(Condition::destination_ports(rule.ports.iter().map(port).collect()));
    conditions.extend(unevaluated(&rule.other));
    conditions.extend(rule.ports.iter().flat_map(|port| unevaluated(&port.other)));
    Rule { action: Action::Allow, conditions }
}

fn peer(peer: &written::Peer, end: End, namespace: &str) -> Vec<Condition> {
    if !peer.other.is_empty() {
        return unevaluated(&peer.other).collect();
    }
    if let Some(block) = &peer.ip_block {
        let except = Condition::Nets { end, negated: true, nets: block.except.clone() };
        let inside = Condition::Nets { end, negated: false, nets: vec![block.cidr] };
        return [inside].into_iter().chain((!block.except.is_empty()).then_some(except)).collect();
    }
    let scope = peer.namespace_selector.as_ref().map_or_else(|| Term::namespace(namespace), Term::namespaces);
    let selector = EndpointSelector::of_pods(scope, peer.pod_selector.as_ref());
    vec![Condition::Selector { end, negated: false, selector }]
}

fn port(written: &written::Port) -> PortMatch {
    let port = match &written.port {
        None => Port::Any,
        Some(PortName::Number(first)) => Port::Range(*first..=written.end_port.unwrap_or(*first)),
        Some(PortName::Name(name)) => Port::Name(name.clone()),
    };
    PortMatch { proto: Some(written.protocol.0), port }
}
