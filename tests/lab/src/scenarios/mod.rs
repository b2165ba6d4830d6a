//! The one list of scenarios, for CI, for old kernels and for `podpath verify` on a node.
//! What each expects comes from the fault that it builds, never from what podpath happens to say.

mod conflicts;
mod connection;
mod conntrack;
mod dataplane;
mod drops;
mod firewall;
pub mod founding;
pub mod healthy;
mod host_firewall;
mod look_alikes;
mod paths;
mod policy;
mod policy_kinds;
mod random;
mod routing;
mod server;
mod service_rules;
mod steering;
mod terms;
mod tunnel;
mod underlay;
mod vm;
mod wirings;

use anyhow::{Result, ensure};

use crate::scenario::Scenario;

/// The name of the short set for slow machines.
pub const CORE: &str = "core";

type List = fn() -> Vec<Scenario>;

const GROUPS: &[(&str, List)] = &[
    ("founding", founding::all),
    ("policy", policy::all),
    ("policy-kinds", policy_kinds::all),
    ("dataplane", dataplane::all),
    ("firewall", firewall::all),
    ("host-firewall", host_firewall::all),
    ("routing", routing::all),
    ("steering", steering::all),
    ("tunnel", tunnel::all),
    ("conflicts", conflicts::all),
    ("service-rules", service_rules::all),
    ("underlay", underlay::all),
    ("paths", paths::all),
    ("connection", connection::all),
    ("conntrack", conntrack::all),
    ("server", server::all),
    ("drops", drops::all),
    ("healthy", healthy::all),
    ("look-alikes", look_alikes::all),
    ("wirings", wirings::all),
    ("ipip", vm::ipip::all),
    ("wireguard", vm::wireguard::all),
    ("ipvs", vm::ipvs::all),
    ("limits", vm::limits::all),
    ("hooks", vm::hooks::all),
    ("random", random::all),
];

pub fn all() -> Vec<Scenario> {
    let of_group =
        |&(group, list): &(&'static str, List)| list().into_iter().map(move |it| it.in_group(group));
    GROUPS.iter().flat_map(of_group).collect()
}

/// The scenarios with these names or in these groups, each once; all of them where there is no name.
/// A name may end in `*`, and `random-SEED` exists for every seed.
pub fn select(names: &[impl AsRef<str>]) -> Result<Vec<Scenario>> {
    let is_named = |scenario: &Scenario, name: &str| {
        let stem = name.strip_suffix('*').is_some_and(|stem| scenario.name.starts_with(stem));
        stem || name == scenario.name || name == scenario.group || (name == CORE && scenario.core)
    };
    let mut scenarios = all();
    for name in names.iter().map(AsRef::as_ref) {
        if !scenarios.iter().any(|scenario| is_named(scenario, name)) {
            let seed = name.strip_prefix("random-").and_then(|seed| seed.parse().ok());
            let drawn = seed.map(random::draw).filter(|drawn| drawn.name == name);
            ensure!(
                drawn.is_some(),
                "there is no scenario or group `{name}`; `podpath verify --list` names them"
            );
            scenarios.extend(drawn.map(|it| it.in_group("random")));
        }
    }
    scenarios.retain(|it| names.is_empty() || names.iter().any(|name| is_named(it, name.as_ref())));
    Ok(scenarios)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn no_name_means_two_things() {
        let mut names: BTreeSet<_> = GROUPS.iter().map(|(group, _)| group.to_string()).collect();
        assert!(names.insert(CORE.into()));
        for scenario in all() {
            assert!(names.insert(scenario.name.clone()), "{}", scenario.name);
        }
    }

    #[test]
    fn names_groups_and_seeds_select_each_scenario_once() {
        let names = |asked: &[&str]| select(asked).unwrap().into_iter().map(|it| it.name).collect::<Vec<_>>();
        assert_eq!(names(&["founding", "metrics-server", "metrics-*"]), names(&["founding"]));
        assert_eq!(names(&["random-4711", "random-4711"]), ["random-4711"]);
        assert!(select(&["random-x"]).is_err());
    }
}
