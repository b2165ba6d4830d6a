//! Kubernetes' NetworkPolicy and its admin kinds, converted as Calico converts them.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use serde_json::Value;

use super::endpoints::{NAMESPACE, OF_NAMESPACE, ORCHESTRATOR};
use super::{
    DEFAULT_TIER, Direction, Kind, Peer, Policy, PolicyRule, Port, Selector, Stage, list, networks,
    port_number, text, verdict,
};
use crate::Protocol;

/// A protocol and one of its ports, or all of them.
type PortEntry = (Protocol, Option<Port>);

pub(super) fn network_policy(object: &Value) -> Result<Policy> {
    let (spec, namespace) = (&object["spec"], object["metadata"]["namespace"].as_str().unwrap_or("default"));
    let rules = |direction: Direction| -> Result<Option<Vec<PolicyRule>>> {
        let mut rules = Vec::new();
        for rule in list(&spec[direction.name()]) {
            let peers = list(&rule[direction.pick("from", "to")]).iter().map(|it| peer(it, namespace));
            let ports = list(&rule["ports"]).iter().map(port_of);
            rules.extend(expand(&PolicyRule::default(), direction, peers.collect::<Result<_>>()?, ports));
        }
        Ok(governs(spec, direction).then_some(rules))
    };
    Ok(Policy {
        namespace: Some(namespace.into()),
        order: 1000.0,
        selector: peer_selector(spec, namespace),
        ingress: rules(Direction::Ingress)?,
        egress: rules(Direction::Egress)?,
        ..empty_policy(object, Kind::Kubernetes, DEFAULT_TIER)
    })
}

pub(super) fn admin_policy(object: &Value, kind: Kind) -> Result<Policy> {
    let spec = &object["spec"];
    let tier = match kind {
        Kind::Admin => "adminnetworkpolicy",
        Kind::Baseline => "baselineadminnetworkpolicy",
        _ if spec["tier"] == "Baseline" => "kube-baseline",
        _ => "kube-admin",
    };
    let rules = |direction: Direction| -> Result<Option<Vec<PolicyRule>>> {
        let mut rules = Vec::new();
        for rule in list(&spec[direction.name()]) {
            let name = rule["name"].as_str().map(Into::into);
            let base = PolicyRule { verdict: verdict(&rule["action"])?, name, ..PolicyRule::default() };
            let peers = list(&rule[direction.pick("from", "to")]).iter().map(admin_peer);
            let ports = list(&rule["ports"]).iter().chain(list(&rule["protocols"])).map(admin_port);
            let ports: Vec<_> = ports.collect::<Result<_>>()?;
            rules.extend(expand(&base, direction, peers.collect::<Result<_>>()?, ports));
        }
        Ok((!rules.is_empty()).then_some(rules))
    };
    Ok(Policy {
        order: spec["priority"].as_f64().unwrap_or_default(),
        selector: admin_peer(&spec["subject"])?.selector.unwrap_or(Selector::ALL),
        ingress: rules(Direction::Ingress)?,
        egress: rules(Direction::Egress)?,
        ..empty_policy(object, kind, tier)
    })
}

fn empty_policy(object: &Value, kind: Kind, tier: &str) -> Policy {
    Policy {
        kind,
        namespace: None,
        name: text(&object["metadata"]["name"]).into(),
        tier: tier.into(),
        order: 0.0,
        selector: Selector::ALL,
        is_staged: false,
        stage: Stage::Normal,
        applies_on_forward: false,
        ingress: None,
        egress: None,
    }
}

/// Whether a NetworkPolicy's `spec` isolates its pods in this direction.
pub(in crate::rules) fn governs(spec: &Value, direction: Direction) -> bool {
    match list(&spec["policyTypes"]) {
        [] => direction == Direction::Ingress || !list(&spec["egress"]).is_empty(),
        types => types.iter().any(|kind| kind == direction.pick("Ingress", "Egress")),
    }
}

/// One rule for each protocol and peer.
fn expand(
    base: &PolicyRule,
    direction: Direction,
    mut peers: Vec<Peer>,
    entries: impl IntoIterator<Item = PortEntry>,
) -> Vec<PolicyRule> {
    let mut protocols: BTreeMap<Option<Protocol>, Vec<Option<Port>>> = BTreeMap::new();
    for (protocol, port) in entries {
        protocols.entry(Some(protocol)).or_default().push(port);
    }
    if protocols.is_empty() {
        protocols.insert(None, Vec::new());
    }
    if peers.is_empty() {
        peers.push(Peer::default());
    }
    let mut rules = Vec::new();
    for (protocol, ports) in protocols {
        let ports: Option<Vec<Port>> = ports.into_iter().collect();
        for peer in &peers {
            let mut rule = PolicyRule { protocol, ..base.clone() };
            *direction.pick(&mut rule.source, &mut rule.destination) = peer.clone();
            rule.destination.ports = ports.clone().unwrap_or_default();
            rules.push(rule);
        }
    }
    rules
}

fn peer(peer: &Value, namespace: &str) -> Result<Peer> {
    let block = &peer["ipBlock"];
    if block.is_null() {
        return Ok(Peer { selector: Some(peer_selector(peer, namespace)), ..Peer::default() });
    }
    let (nets, not_nets) = (networks(&[block["cidr"].clone()])?, networks(list(&block["except"]))?);
    Ok(Peer { nets, not_nets, ..Peer::default() })
}

/// The pods that an object's `podSelector` and `namespaceSelector` pick.
pub(in crate::rules) fn peer_selector(peer: &Value, own_namespace: &str) -> Selector {
    let scope = match &peer["namespaceSelector"] {
        Value::Null => Selector::equals(NAMESPACE, own_namespace),
        selector => Selector::from_json(selector).prefixed(OF_NAMESPACE),
    };
    Selector::And(vec![
        Selector::equals(ORCHESTRATOR, "k8s"),
        scope,
        Selector::from_json(&peer["podSelector"]),
    ])
}

fn admin_peer(peer: &Value) -> Result<Peer> {
    let selector = match (&peer["namespaces"], &peer["pods"], &peer["networks"]) {
        (Value::Object(_), ..) => {
            peer_selector(&serde_json::json!({"namespaceSelector": peer["namespaces"]}), "")
        }
        (_, pods @ Value::Object(_), _) => peer_selector(pods, ""),
        (.., Value::Array(nets)) => return Ok(Peer { nets: networks(nets)?, ..Peer::default() }),
        _ => bail!("the lab has no rules for the peer {peer}"),
    };
    Ok(Peer { selector: Some(selector), ..Peer::default() })
}

/// An entry of a NetworkPolicy's `ports`.
pub(in crate::rules) fn port_of(entry: &Value) -> PortEntry {
    let range = port_number(&entry["port"])
        .map(|first| Port::Range(first, port_number(&entry["endPort"]).unwrap_or(first)));
    let named = entry["port"].as_str().map(|name| Port::Named(name.into()));
    (Protocol::from_field(entry["protocol"].as_str()), range.or(named))
}

fn admin_port(entry: &Value) -> Result<PortEntry> {
    let Some((field, inner)) = entry.as_object().and_then(|entry| entry.iter().next()) else {
        bail!("{entry} is no port");
    };
    let (protocol, number, range) = match field.as_str() {
        "portNumber" | "portRange" => (text(&inner["protocol"]).to_owned(), &inner["port"], inner),
        _ => (field.to_uppercase(), &inner["destinationPort"]["number"], &inner["destinationPort"]["range"]),
    };
    let bound = |end: &str| port_number(number).or(port_number(&range[end]));
    match (bound("start"), bound("end")) {
        (Some(first), Some(last)) => {
            Ok((Protocol::from_field(Some(&protocol)), Some(Port::Range(first, last))))
        }
        _ => bail!("the lab has no rules for the port {entry}"),
    }
}
