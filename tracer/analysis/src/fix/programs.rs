//! Fits a fix to the node that it is for: its programs' names there, and the values that are already set.

use super::{Change, Fix, FixCommand, Location};
use podpath_recording::{Program, Snapshot};

/// Their own rules show that they are installed, even where podpath can't see the node's files.
const PROVEN_BY_RULES: [&str; 2] = ["firewall-cmd", "ufw"];

impl Fix {
    /// `state` gives the latest full snapshot of a node's own namespace.
    pub fn fit_to_nodes<'a>(&mut self, state: &dyn Fn(&Location) -> Option<&'a Snapshot>) {
        let later = self.obstacles.iter_mut().filter_map(|obstacle| obstacle.fix.as_mut());
        later.for_each(|fix| fix.fit_to_nodes(state));
        let is_whole_fix = self.advice.is_none() || !self.changes.is_empty();
        for mut command in std::mem::take(&mut self.commands) {
            let missing = state(&command.location).and_then(|state| respell(&mut command, state));
            let node = command.location.node_name().unwrap_or("the node");
            match missing {
                None => {}
                Some(program) if is_whole_fix => {
                    let install = format!("Install {program} on {node} first.");
                    self.advice = Some(
                        self.advice.take().map_or(install.clone(), |advice| format!("{advice} {install}")),
                    );
                }
                Some(program) => {
                    self.add_note(&format!("A command is left out, because {node} does not have {program}."));
                    continue;
                }
            }
            self.commands.push(command);
        }
    }

    /// Sets those of the sysctls that don't have their value yet. None if all have.
    pub fn sysctls(location: Location, state: Option<&Snapshot>, settings: &[(&str, i64)]) -> Option<Self> {
        let needed =
            settings.iter().filter(|&&(name, value)| state.and_then(|it| it.sysctl(name)) != Some(value));
        let words = needed.clone().map(|(name, value)| format!("{name}={value}"));
        let fix = Self::command(location, crate::Command::new(["sysctl", "-w"]).args(words));
        let fix = needed.map(|&(name, value)| Change::sysctl(name, value)).fold(fix, Self::making);
        (!fix.changes.is_empty()).then_some(fix)
    }
}

/// Returns a program that the command needs and the node lacks.
fn respell(command: &mut FixCommand, state: &Snapshot) -> Option<String> {
    let mut missing = None;
    for name in command.command.programs_mut().filter(|name| !PROVEN_BY_RULES.contains(&name.as_str())) {
        let Some(found) = state.programs.get(name) else { continue };
        let in_shell = found.as_ref().filter(|program| program.path.is_none());
        match (in_shell, plain_iptables(state, name), found) {
            (Some(_), ..) => {}
            (None, Some(plain), _) => *name = plain,
            (None, None, Some(Program { path: Some(path), .. })) => name.clone_from(path),
            (None, None, _) => drop(missing.get_or_insert_with(|| name.clone())),
        }
    }
    missing
}

/// RHEL 8 has only `iptables`, which is the nft variant, and older systems have only the legacy one by that name.
fn plain_iptables(state: &Snapshot, name: &str) -> Option<String> {
    let (plain, variant) = name.split_once('-')?;
    let program = state.programs.get(plain)?.as_ref()?;
    let is_variant = match (variant, program.target.as_deref()?) {
        ("legacy", "xtables-multi") => true,
        (variant, target) => target.split('-').any(|part| part == variant),
    };
    is_variant.then(|| program.path.clone().unwrap_or_else(|| plain.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Command;

    fn fitted(mut fix: Fix) -> Fix {
        let iptables = Program { path: None, target: Some("xtables-nft-multi".into()) };
        let bundled = Program { path: Some("/opt/bin/conntrack".into()), target: None };
        let absent = ["iptables-nft", "iptables-legacy", "ethtool"].map(|name| (name, None));
        let programs = absent.into_iter().chain([("iptables", Some(iptables)), ("conntrack", Some(bundled))]);
        let state = Snapshot {
            programs: programs.map(|(name, it)| (name.into(), it)).collect(),
            ..Snapshot::default()
        };
        fix.fit_to_nodes(&|_| Some(&state));
        fix
    }

    #[test]
    fn programs_get_the_names_that_they_have_on_the_node() {
        let command = Command::new(["iptables-nft", "iptables-nft"]).and(Command::new(["conntrack"]));
        let fix = fitted(Fix::command(Location::node("a"), command.and(Command::new(["unknown"]))));
        assert_eq!(
            fix.node_command().unwrap().0.to_string(),
            "iptables iptables-nft && /opt/bin/conntrack && unknown"
        );
    }

    #[test]
    fn a_missing_program_is_never_offered_as_if_it_were_there() {
        let other_backend = fitted(Fix::on_node("a", ["iptables-legacy"]));
        assert_eq!(other_backend.advice.as_deref(), Some("Install iptables-legacy on a first."));
        assert!(fitted(Fix::advice("Look.").with_node_command("a", ["ethtool"])).commands.is_empty());
    }

    #[test]
    fn a_value_that_is_already_set_is_left_out() {
        let state = Snapshot { sysctls: [("a".into(), "1".into())].into(), ..Snapshot::default() };
        let fix = |settings| Fix::sysctls(Location::node("n"), Some(&state), settings);
        assert_eq!(fix(&[("a", 1), ("b", 1)]).unwrap().commands[0].command.to_string(), "sysctl -w b=1");
        assert_eq!(fix(&[("a", 1)]), None);
    }
}
