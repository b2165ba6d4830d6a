//! What a trace on this node would see, and what it would not.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Facts;
use crate::prose;

#[derive(Debug, Serialize)]
pub struct Visibility {
    pub possible: bool,
    pub sees: Vec<String>,
    /// Each as a sentence. Where tracing is not possible, the first says why.
    pub limits: Vec<String>,
}

impl Visibility {
    pub(super) fn of(facts: &Facts) -> Self {
        let (features, mut limits) = match &facts.probes {
            Ok((features, limits)) => (*features, limits.clone()),
            Err(why) => (Default::default(), vec![why.clone()]),
        };
        let seen = [
            (features.receives, "packets received"),
            (features.transmits, "packets sent"),
            (features.drops, "drops"),
            (features.drop_reasons, "drop reasons"),
            (features.conntrack, "conntrack entries"),
            (features.hooks, "netfilter hooks"),
        ];
        let node = &facts.snapshot;
        let mut programs: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for link in &node.links {
            link.programs.iter().for_each(|program| programs.entry(program).or_default().push(&link.name));
        }
        limits.extend(programs.into_iter().map(|(program, devices)| {
            let devices = prose::list(&devices, 3);
            format!(
                "A program ({program}) on {devices} can drop or redirect packets without any firewall rule."
            )
        }));
        let unread = node.firewall.iter().flat_map(|firewall| &firewall.unread);
        limits.extend(
            unread.map(|(_, why)| format!("Some rules can't be read, so none of them can be named: {why}.")),
        );
        limits.extend(node.gaps.iter().cloned());
        limits.dedup();
        Self {
            possible: facts.probes.is_ok(),
            sees: seen.into_iter().filter(|&(seen, _)| seen).map(|(_, what)| what.to_owned()).collect(),
            limits,
        }
    }
}
