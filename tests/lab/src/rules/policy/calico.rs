//! Calico's NetworkPolicy and GlobalNetworkPolicy. A field that the lab has no rules for is an error.

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::endpoints::{NAMESPACE, OF_NAMESPACE};
use super::{
    DEFAULT_TIER, Direction, Kind, Peer, Policy, PolicyRule, Port, Selector, Stage, list, networks,
    port_number, text, verdict,
};
use crate::{Calico, Pod, Protocol};

const RULE_FIELDS: &[&str] = &["action", "protocol", "source", "destination"];
const PEER_FIELDS: &[&str] =
    &["selector", "namespaceSelector", "serviceAccounts", "nets", "notNets", "ports"];

pub(super) fn policy(object: &Value, kind: Kind, release: Calico) -> Result<Policy> {
    let spec = &object["spec"];
    let namespace =
        (kind == Kind::Namespaced).then(|| object["metadata"]["namespace"].as_str().unwrap_or("default"));
    let tier = spec["tier"].as_str().unwrap_or(DEFAULT_TIER);
    let rules = |direction: Direction| -> Result<Option<Vec<PolicyRule>>> {
        let rules = list(&spec[direction.name()]).iter().map(|it| rule(it, namespace));
        governs(object, direction).then(|| rules.collect()).transpose()
    };
    let stage = match (spec["doNotTrack"] == true, spec["preDNAT"] == true) {
        (true, _) => Stage::Untracked,
        (_, true) => Stage::PreDnat,
        _ => Stage::Normal,
    };
    // Before 3.32 the API server stores a policy under its tier's name.
    let name = text(&object["metadata"]["name"]);
    let is_prefixed = release >= Calico::V3_32 || name.starts_with(&format!("{tier}."));
    Ok(Policy {
        kind,
        namespace: namespace.map(Into::into),
        name: if is_prefixed { name.into() } else { format!("{tier}.{name}") },
        tier: tier.into(),
        order: spec["order"].as_f64().unwrap_or(f64::INFINITY),
        selector: scoped(Selector::parse(text(&spec["selector"]))?, spec, namespace)?,
        is_staged: text(&object["kind"]).starts_with("Staged"),
        stage,
        applies_on_forward: spec["applyOnForward"] == true,
        ingress: rules(Direction::Ingress)?,
        egress: rules(Direction::Egress)?,
    })
}

/// Calico's API server fills `types` in. A policy that is stored past it without any governs both directions.
fn governs(object: &Value, direction: Direction) -> bool {
    let has_rules = |direction: Direction| !list(&object["spec"][direction.name()]).is_empty();
    match list(&object["spec"]["types"]) {
        [] if text(&object["apiVersion"]).starts_with("crd.") => true,
        [] => has_rules(direction) || (direction == Direction::Ingress && !has_rules(Direction::Egress)),
        types => types.iter().any(|kind| kind == direction.pick("Ingress", "Egress")),
    }
}

fn rule(rule: &Value, namespace: Option<&str>) -> Result<PolicyRule> {
    only_has(rule, RULE_FIELDS)?;
    let protocol = match &rule["protocol"] {
        Value::Null => None,
        name if ["TCP", "UDP", "SCTP"].contains(&text(name)) => Some(Protocol::from_field(name.as_str())),
        other => bail!("the lab has no rules for the protocol {other}"),
    };
    Ok(PolicyRule {
        verdict: verdict(&rule["action"])?,
        name: None,
        protocol,
        source: peer(&rule["source"], namespace)?,
        destination: peer(&rule["destination"], namespace)?,
    })
}

fn peer(peer: &Value, namespace: Option<&str>) -> Result<Peer> {
    only_has(peer, PEER_FIELDS)?;
    only_has(&peer["serviceAccounts"], &["names"])?;
    let mut parts = vec![Selector::parse(text(&peer["selector"]))?];
    if let Some(names) = peer["serviceAccounts"]["names"].as_array() {
        parts.push(Selector::In(Pod::ACCOUNT_LABEL.into(), names.iter().map(|it| text(it).into()).collect()));
    }
    let selects = ["selector", "namespaceSelector", "serviceAccounts"].iter().any(|it| !peer[it].is_null());
    Ok(Peer {
        selector: selects.then(|| scoped(Selector::And(parts), peer, namespace)).transpose()?,
        nets: networks(list(&peer["nets"]))?,
        not_nets: networks(list(&peer["notNets"]))?,
        ports: list(&peer["ports"]).iter().map(port).collect(),
    })
}

/// Confines a selector to the namespaces that `holder` selects, or else to the policy's own.
fn scoped(selector: Selector, holder: &Value, namespace: Option<&str>) -> Result<Selector> {
    let has_namespace = Selector::Has(NAMESPACE.into());
    let scope = match (text(&holder["namespaceSelector"]).trim(), namespace) {
        ("", None) => return Ok(selector),
        ("", Some(namespace)) => Selector::equals(NAMESPACE, namespace),
        ("all()", _) => has_namespace,
        ("global()", _) => Selector::Not(Box::new(has_namespace)),
        (text, _) => Selector::parse(text)?.prefixed(OF_NAMESPACE),
    };
    Ok(Selector::And(vec![scope, selector]))
}

fn port(value: &Value) -> Port {
    let (first, last) = text(value).split_once(':').unwrap_or((text(value), text(value)));
    match (port_number(value), first.parse(), last.parse()) {
        (Some(port), ..) => Port::Range(port, port),
        (None, Ok(first), Ok(last)) => Port::Range(first, last),
        _ => Port::Named(text(value).into()),
    }
}

fn only_has(object: &Value, fields: &[&str]) -> Result<()> {
    for field in object.as_object().into_iter().flat_map(|object| object.keys()) {
        ensure!(fields.contains(&field.as_str()), "the lab has no rules for the field `{field}`");
    }
    Ok(())
}
