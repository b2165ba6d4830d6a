//! Converts Calico's own policies and profiles, with the meaning that Felix gives their selectors.

use serde::Deserialize;
use serde_json::Value;

use super::{
    ACCOUNT_LABEL, ACCOUNT_PREFIX, Action, Condition, End, EndpointSelector, Expression, NAMESPACE_LABEL,
    NAMESPACE_PREFIX, OtherFields, Part, Policy, PolicyId, Port, PortMatch, Rule, Term, invalid,
    refuse_other_fields, unevaluated,
};
use crate::kubernetes::calico::{CalicoProtocol, Net};
use crate::kubernetes::network_policy::Side;
use crate::kubernetes::{Labels, Name, fields};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    order: Option<f64>,
    selector: String,
    namespace_selector: String,
    service_account_selector: String,
    types: Vec<Side>,
    ingress: Vec<WrittenRule>,
    egress: Vec<WrittenRule>,
    apply_on_forward: bool,
    #[serde(rename = "preDNAT")]
    pre_dnat: bool,
    do_not_track: bool,
    labels_to_apply: Labels,
    #[serde(flatten)]
    other: OtherFields,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WrittenRule {
    action: Action,
    ip_version: Option<u8>,
    protocol: Option<CalicoProtocol>,
    not_protocol: Option<CalicoProtocol>,
    icmp: Option<Icmp>,
    #[serde(rename = "notICMP")]
    not_icmp: Option<Icmp>,
    #[serde(default)]
    source: Entity,
    #[serde(default)]
    destination: Entity,
    #[serde(rename = "metadata")]
    _metadata: Option<serde::de::IgnoredAny>,
    #[serde(flatten)]
    other: OtherFields,
}

#[derive(Deserialize)]
struct Icmp {
    #[serde(rename = "type")]
    icmp_type: Option<u8>,
    code: Option<u8>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Entity {
    nets: Vec<Net>,
    not_nets: Vec<Net>,
    selector: String,
    not_selector: String,
    namespace_selector: String,
    service_accounts: ServiceAccounts,
    services: Option<ServiceReference>,
    ports: Vec<Value>,
    not_ports: Vec<Value>,
    #[serde(flatten)]
    other: OtherFields,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ServiceAccounts {
    names: Vec<String>,
    selector: String,
}

#[derive(Deserialize)]
struct ServiceReference {
    name: String,
    namespace: Option<String>,
}

pub fn read(policy: &mut Policy, spec: &Value) -> Result<(), String> {
    if let Some(tier) = spec["tier"].as_str().filter(|tier| !tier.is_empty()) {
        policy.tier = tier.to_owned();
    }
    let spec: Spec = fields::typed(spec).map_err(invalid)?;
    policy.order = spec.order;
    policy.apply_on_forward = spec.apply_on_forward;
    (policy.pre_dnat, policy.do_not_track) = (spec.pre_dnat, spec.do_not_track);
    policy.inherited_labels = spec.labels_to_apply.clone();
    let governs = |side| spec.governs(side, policy.is_crd).then(Vec::new);
    (policy.ingress, policy.egress) = (governs(Side::Ingress), governs(Side::Egress));

    let namespace = policy.id.namespace.as_deref();
    policy.subject.terms.extend(spec.subject(namespace.is_none())?);
    for (rules, written) in [(&mut policy.ingress, &spec.ingress), (&mut policy.egress, &spec.egress)] {
        // Felix ignores the whole policy for a bad rule, also on a side that it does not govern.
        let converted: Result<Vec<_>, _> =
            written.iter().map(|rule| rule.convert(&policy.id, policy.is_crd)).collect();
        let converted = converted?;
        if let Some(rules) = rules {
            *rules = converted;
        }
    }
    refuse_other_fields(&spec.other, &["tier", "performanceHints", "stagedAction"])
}

/// None where the field is not set.
fn term(part: Part, field: &str, text: &str) -> Result<Option<Term>, String> {
    if text.is_empty() {
        return Ok(None);
    }
    let parsed: Expression =
        text.parse().map_err(|error| format!("has a {field} that does not parse: {error}"))?;
    let (written, expression) = match part {
        Part::Namespace => (text.to_owned(), parsed.with_prefix(NAMESPACE_PREFIX)),
        Part::ServiceAccount => (format!("has {text}"), parsed.with_prefix(ACCOUNT_PREFIX)),
        Part::NotLabels => (text.to_owned(), parsed.negated()),
        _ => (text.to_owned(), parsed),
    };
    Ok(Some(Term { part, written, expression }))
}

impl Spec {
    /// Calico's API fills in `types` from the rules. Its CRDs don't, and Felix reads none as both.
    fn governs(&self, side: Side, is_crd: bool) -> bool {
        match (self.types.as_slice(), side) {
            ([], _) if is_crd => true,
            ([], Side::Ingress) => !self.ingress.is_empty() || self.egress.is_empty(),
            ([], Side::Egress) => !self.egress.is_empty(),
            (listed, _) => listed.contains(&side),
        }
    }

    /// Once a global policy has a selector for namespaces or service accounts, each `all()` so far, also in
    /// `selector`, stands for the endpoints that have one.
    fn subject(&self, is_global: bool) -> Result<Vec<Term>, String> {
        let mut terms = Vec::from_iter(term(Part::Labels, "selector", &self.selector)?);
        let namespaces = term(Part::Namespace, "namespaceSelector", &self.namespace_selector)?;
        let accounts = term(Part::ServiceAccount, "serviceAccountSelector", &self.service_account_selector)?;
        for (added, label) in [(namespaces, NAMESPACE_LABEL), (accounts, ACCOUNT_LABEL)] {
            let Some(added) = added else { continue };
            terms.push(added);
            for term in terms.iter_mut().filter(|_| is_global) {
                term.expression.replace(&Expression::All, &Expression::Has(label.to_owned()));
            }
        }
        Ok(terms)
    }
}

impl WrittenRule {
    fn convert(&self, of: &PolicyId, is_crd: bool) -> Result<Rule, String> {
        let mut conditions = Vec::from_iter(self.ip_version.map(Condition::IpVersion));
        for (negated, protocol, icmp) in
            [(false, self.protocol, &self.icmp), (true, self.not_protocol, &self.not_icmp)]
        {
            conditions.extend(protocol.map(|protocol| Condition::Protocol { negated, proto: protocol.0 }));
            if let Some(Icmp { icmp_type: Some(icmp_type), code }) = *icmp {
                conditions.push(Condition::Icmp { negated, icmp_type, code });
            }
        }
        conditions.extend(self.source.convert(End::Source, of, is_crd)?);
        conditions.extend(self.destination.convert(End::Destination, of, is_crd)?);
        conditions.extend(unevaluated(&self.other));
        let has_numbers = |ports: &[PortMatch]| ports.iter().any(|it| matches!(it.port, Port::Range(_)));
        let needs_protocol =
            |it: &Condition| matches!(it, Condition::Ports { ports, .. } if has_numbers(ports));
        if conditions.iter().any(needs_protocol) && !self.protocol.is_some_and(|it| it.0.has_ports()) {
            return Err(
                "has a rule with ports and without a protocol that has them, which Calico refuses".to_owned()
            );
        }
        doubt_third_list(&mut conditions);
        Ok(Rule { action: self.action, conditions })
    }
}

/// Felix tests a list of several ranges or named ports in a block of rules, with a mark bit that it does not clear
/// after the second block. So its iptables and nftables rules ignore a third list, which is always one of ranges.
fn doubt_third_list(conditions: &mut [Condition]) {
    let is_port_block = |condition: &&Condition| {
        matches!(condition, Condition::Ports { negated: false, ports, .. }
            if ports.len() > 1 && ports.iter().any(|it| matches!(it.port, Port::Name(_))))
    };
    let port_blocks = conditions.iter().filter(is_port_block).count();
    let net_blocks = conditions
        .iter_mut()
        .filter(|it| matches!(it, Condition::Nets { negated: false, nets, .. } if nets.len() > 1));
    for ignored in net_blocks.skip(2 - port_blocks) {
        let field = Condition::Unevaluated("nets as its third list".to_owned());
        *ignored = Condition::AnyOf(vec![vec![ignored.clone()], vec![field]]);
    }
}

impl Entity {
    fn convert(&self, end: End, of: &PolicyId, is_crd: bool) -> Result<Vec<Condition>, String> {
        let namespace = of.namespace.as_deref();
        let mut conditions = Vec::new();
        for (negated, nets) in [(false, &self.nets), (true, &self.not_nets)] {
            let nets: Vec<_> = nets.iter().map(|net| net.0).collect();
            conditions.extend((!nets.is_empty()).then_some(Condition::Nets { end, negated, nets }));
        }
        let within = self.selector(namespace)?;
        if !within.terms.is_empty() {
            conditions.push(Condition::Selector { end, negated: false, selector: within.clone() });
        } else if let Some(excluded) = term(Part::Labels, "notSelector", &self.not_selector)? {
            let selector = EndpointSelector { terms: vec![excluded] };
            conditions.push(Condition::Selector { end, negated: true, selector });
        }
        if let Some(service) = &self.services {
            // Calico's API fills in the policy's namespace. In a CRD, a Service without one matches nothing.
            let namespace =
                service.namespace.as_deref().or(namespace.filter(|_| !is_crd)).unwrap_or_default();
            conditions.push(Condition::Service { end, name: Name::new(namespace, &service.name) });
        }
        for (negated, ports) in [(false, &self.ports), (true, &self.not_ports)] {
            let ports = ports.iter().map(port).collect::<Result<Vec<_>, _>>()?;
            if !ports.is_empty() {
                conditions.push(Condition::Ports { end, negated, ports, within: within.clone() });
            }
        }
        conditions.extend(unevaluated(&self.other));
        Ok(conditions)
    }

    /// Empty where the rule also matches addresses of no endpoint. In a namespaced policy, any selector confines
    /// the peers to that namespace, unless there is one for namespaces.
    fn selector(&self, namespace: Option<&str>) -> Result<EndpointSelector, String> {
        let mut terms = Vec::from_iter(term(Part::Labels, "selector", &self.selector)?);
        terms.extend(term(
            Part::ServiceAccount,
            "serviceAccounts.selector",
            &self.service_accounts.selector,
        )?);
        let names = &self.service_accounts.names;
        terms.extend((!names.is_empty()).then(|| Term {
            part: Part::ServiceAccount,
            written: format!("is {}", names.join(" or ")),
            expression: Expression::In(ACCOUNT_LABEL.to_owned(), names.clone()),
        }));
        let excluded = term(Part::NotLabels, "notSelector", &self.not_selector)?;

        if let Some(mut scope) = term(Part::Namespace, "namespaceSelector", &self.namespace_selector)? {
            let in_a_namespace = Expression::Has(NAMESPACE_LABEL.to_owned());
            scope.expression.replace(&Expression::All, &in_a_namespace);
            scope.expression.replace(&Expression::Global, &in_a_namespace.negated());
            terms.insert(0, scope);
        } else if let Some(own) = namespace.filter(|_| !terms.is_empty() || excluded.is_some()) {
            terms.insert(0, Term::namespace(own));
        }
        if !terms.is_empty() {
            terms.extend(excluded);
        }
        Ok(EndpointSelector { terms })
    }
}

/// A number, `FIRST:LAST` or a name.
fn port(written: &Value) -> Result<PortMatch, String> {
    let text = written.as_str().map_or_else(|| written.to_string(), str::to_owned);
    let (first, last) = text.split_once(':').unwrap_or((&text, &text));
    let is_name = written.is_string() && !text.contains(':') && text.contains(char::is_alphabetic);
    let port = match (first.parse::<u16>(), last.parse::<u16>()) {
        (Ok(first), Ok(last)) if first <= last => Port::Range(first..=last),
        _ if is_name => Port::Name(text),
        _ => return Err(format!("has the port {written}, which is no number, range or name")),
    };
    Ok(PortMatch { proto: None, port })
}
