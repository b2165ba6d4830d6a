//! What a reader of the answers should know about the objects that they come from.

use std::collections::BTreeSet;

use super::Unknown;
use crate::kubernetes::Objects;
use crate::kubernetes::policy::Kind;
use crate::prose::list;

const MAX_NAMED: usize = 5;

/// The policies that can't be evaluated, or that nothing enforces.
pub fn policy_notes(objects: &Objects) -> Vec<String> {
    let policies = objects.policy_objects();
    let (foreign, own): (Vec<_>, Vec<_>) =
        policies.policies().partition(|policy| matches!(policy.id.kind, Kind::Foreign { .. }));
    let invalid = own.iter().filter(|policy| policy.problem.is_some());
    let mut notes: Vec<_> = invalid.map(|policy| format!("{}.", Unknown::Policy(policy))).collect();
    if !foreign.is_empty() {
        let names: Vec<_> = foreign.iter().map(|policy| policy.id.to_string()).collect();
        notes.push(format!("podpath does not evaluate {}.", list(&names, MAX_NAMED)));
    }
    let ignored: BTreeSet<_> =
        own.iter().map(|it| &it.id.kind).filter(|it| !policies.is_implemented(it)).collect();
    if let Some(version) = policies.version() {
        notes
            .extend(ignored.iter().map(|kind| format!("Calico {version} does not enforce {}.", kind.name())));
    }
    notes
}

/// What was probably left out when the objects were saved.
pub fn saving_notes(objects: &Objects) -> Vec<String> {
    let policies = objects.policy_objects();
    let mut notes = Vec::new();
    if policies.policies().next().is_none() {
        notes.push("The objects hold no policy.".to_owned());
    }
    if objects.nodes().any(|node| node.has_calico) && !policies.has_calico_kinds() {
        notes.push(
            "The nodes run Calico, and the objects hold none of its own kinds, so the answers leave those out. \
             docs/policy.md says how to save them.".to_owned());
    }
    notes
}
