//! What to change: advice, commands, or both. Text never contains a command.

mod change;
mod programs;

use std::fmt;
use std::net::IpAddr;

use serde::{Serialize, Serializer};

pub use self::change::Change;
use crate::Command;
use crate::cause::Cause;
use crate::path::Direction;
use podpath_netfilter::RuleRef;

/// Serialises as the fields `fix`, `fix_node`, `fix_note`, `fix_commands`, `fix_tested` and `next_obstacles`, so it is
/// meant to be flattened.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fix {
    /// Without advice, the commands are the whole fix. With advice, they help to follow it.
    pub advice: Option<String>,
    pub commands: Vec<FixCommand>,
    /// What the fix does not do, such as survive a reboot.
    pub note: Option<String>,
    /// What following the fix does, and where. The trial applies these to the model, and sets `test`.
    pub changes: Vec<(Location, Change)>,
    pub test: FixTest,
    /// What the trial found behind the fault, in the order in which the flow would meet it.
    pub obstacles: Vec<Obstacle>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Obstacle {
    pub cause: Cause,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    pub direction: Direction,
    pub summary: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<RuleRef>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub policies: Vec<String>,
    /// Absent where an earlier fix covers it.
    #[serde(flatten)]
    pub fix: Option<Fix>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FixTest {
    #[default]
    Untested,
    /// With the fix, the failed packet passes in the model, and a stranger's is treated as before.
    Passed,
    /// It removes its fault in the model, and the packet then meets an obstacle that has a fix of its own.
    NotEnough,
    /// The advice only gathers facts, such as another trace. It changes nothing that could be tested.
    NoChange,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct FixCommand {
    pub command: Command,
    #[serde(flatten)]
    pub location: Location,
}

/// Where a command must run. Saved rules don't say which node they are from, so a node may have no name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(tag = "location", rename_all = "snake_case")]
pub enum Location {
    /// As root, in the node's own network namespace.
    Node {
        #[serde(skip_serializing_if = "Option::is_none")]
        node: Option<String>,
    },
    /// As root, in the network namespace of the pod that has this address.
    Pod {
        #[serde(skip_serializing_if = "Option::is_none")]
        node: Option<String>,
        address: IpAddr,
    },
    Anywhere,
}

impl Location {
    pub fn node(name: &str) -> Self {
        Self::Node { node: Some(name.to_owned()) }
    }

    pub fn node_name(&self) -> Option<&str> {
        match self {
            Self::Node { node } | Self::Pod { node, .. } => node.as_deref(),
            Self::Anywhere => None,
        }
    }

    /// The words that introduce a command, as in `On node-a, as root:`. None if it runs anywhere.
    pub fn heading(&self) -> Option<String> {
        let name = |node: &Option<String>| node.clone().unwrap_or_else(|| "the node".to_owned());
        match self {
            Self::Node { node } => Some(format!("On {}, as root:", name(node))),
            Self::Pod { node, address } => {
                Some(format!("On {}, as root, in the network namespace of the pod at {address}:", name(node)))
            }
            Self::Anywhere => None,
        }
    }
}

impl Fix {
    pub fn advice(text: impl Into<String>) -> Self {
        Self { advice: Some(text.into()), ..Self::default() }
    }

    /// Advice that changes nothing: what to look at, or what to trace next.
    pub fn next_step(text: impl Into<String>) -> Self {
        Self { test: FixTest::NoChange, ..Self::advice(text) }
    }

    /// A command that fixes the fault.
    pub fn command(location: Location, command: Command) -> Self {
        Self::default().with_command(location, command)
    }

    pub fn on_node(node: &str, words: impl IntoIterator<Item: AsRef<str>>) -> Self {
        Self::command(Location::node(node), Command::new(words))
    }

    pub fn with_command(mut self, location: Location, command: Command) -> Self {
        self.commands.push(FixCommand { command, location });
        self
    }

    pub fn with_node_command(self, node: &str, words: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.with_command(Location::node(node), Command::new(words))
    }

    /// Continues the last command line with this one.
    pub fn and(mut self, next: Command) -> Self {
        if let Some(last) = self.commands.last_mut() {
            last.command = last.command.clone().and(next);
        }
        self
    }

    pub fn with_note(self, note: impl Into<String>) -> Self {
        Self { note: Some(note.into()), ..self }
    }

    pub fn add_note(&mut self, sentence: &str) {
        self.note =
            Some(self.note.take().map_or_else(|| sentence.to_owned(), |note| format!("{note} {sentence}")));
    }

    /// Makes one command line of two, where both run in the same place. Says whether they do.
    pub fn join(&mut self, next: &Self) -> bool {
        let ([first], [second]) = (self.commands.as_mut_slice(), next.commands.as_slice()) else {
            return false;
        };
        let both_change = !self.changes.is_empty() && !next.changes.is_empty();
        if !both_change || first.location != second.location || self.advice != next.advice {
            return false;
        }
        first.command = first.command.clone().and(second.command.clone());
        self.changes.extend(next.changes.iter().cloned());
        let known = self.note.clone().unwrap_or_default();
        let sentences = next.note.iter().flat_map(|note| note.split_inclusive(". ")).map(str::trim);
        sentences.filter(|sentence| !known.contains(sentence)).for_each(|sentence| self.add_note(sentence));
        true
    }

    /// The fixes of the obstacles behind this one's fault.
    pub fn following(&self) -> impl Iterator<Item = &Self> {
        self.obstacles.iter().filter_map(|obstacle| obstacle.fix.as_ref())
    }

    /// Says what the last command does, in the place where it runs.
    pub fn making(mut self, change: Change) -> Self {
        self.changes.extend(self.commands.last().map(|last| (last.location.clone(), change)));
        self
    }

    /// Says what following the advice does.
    pub fn with_change(mut self, location: Location, change: Change) -> Self {
        self.changes.push((location, change));
        self
    }

    /// For a fix that its maker has tried on a model of its own, such as the policies.
    pub fn tested(self, passed: bool) -> Self {
        Self { test: if passed { FixTest::Passed } else { FixTest::Untested }, ..self }
    }

    /// The note, and whether the fix was tested, for people.
    pub fn remarks(&self) -> impl Iterator<Item = &str> {
        let test = match self.test {
            FixTest::Untested => Some("This fix is untested."),
            FixTest::Passed => Some("Tested on podpath's model: the packet passes with this fix."),
            FixTest::NotEnough => {
                Some("This alone is not enough: in podpath's model, the packet then meets another obstacle.")
            }
            FixTest::NoChange => None,
        };
        self.note.as_deref().into_iter().chain(test)
    }

    /// If the whole fix is one command on a node: that command, and the node's name.
    pub fn node_command(&self) -> Option<(&Command, Option<&str>)> {
        match (&self.advice, self.commands.as_slice()) {
            (None, [FixCommand { command, location: Location::Node { node } }]) => {
                Some((command, node.as_deref()))
            }
            _ => None,
        }
    }

    /// The commands, in runs that share a location.
    pub fn by_location(&self) -> impl Iterator<Item = (&Location, impl Iterator<Item = &Command>)> {
        let runs = self.commands.chunk_by(|a, b| a.location == b.location);
        runs.filter_map(|run| Some((&run.first()?.location, run.iter().map(|it| &it.command))))
    }
}

impl fmt::Display for Fix {
    /// The advice and its commands on one line, for formats that have only a string.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts = Vec::from_iter(self.advice.clone());
        for (location, commands) in self.by_location() {
            parts.extend(location.heading());
            parts.push(commands.map(|command| format!("`{command}`")).collect::<Vec<_>>().join(", "));
        }
        f.write_str(&parts.join(" "))
    }
}

#[derive(Serialize)]
struct FixJson<'a> {
    fix: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    fix_node: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    fix_note: Option<&'a str>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    fix_commands: &'a [FixCommand],
    fix_tested: bool,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    next_obstacles: &'a [Obstacle],
}

impl Serialize for Fix {
    /// Scripts run `fix` on `fix_node`, so with that field it is a shell command and nothing else.
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (fix, fix_node) = match self.node_command() {
            Some((command, node)) => (command.to_string(), node),
            None => (self.to_string(), None),
        };
        let (fix_note, fix_tested) = (self.note.as_deref(), self.test == FixTest::Passed);
        FixJson {
            fix,
            fix_node,
            fix_note,
            fix_commands: &self.commands,
            fix_tested,
            next_obstacles: &self.obstacles,
        }
        .serialize(serializer)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_command_on_a_node_is_bare_in_json() {
        assert_eq!(
            json!(Fix::on_node("a", ["ip", "x y"]).with_note("Until a reboot.")),
            json!({
                "fix": "ip 'x y'", "fix_node": "a", "fix_note": "Until a reboot.", "fix_tested": false,
                "fix_commands": [{"command": "ip 'x y'", "location": "node", "node": "a"}],
            })
        );
    }

    #[test]
    fn no_other_fix_has_a_node_that_a_script_would_run_it_on() {
        let advice = json!(Fix::advice("Look.").with_node_command("a", ["wg", "show"]));
        assert_eq!(advice["fix"], "Look. On a, as root: `wg show`");
        let pod = Location::Pod { node: Some("a".into()), address: [10, 0, 0, 1].into() };
        let in_pod = json!(Fix::command(pod, Command::new(["ip"])));
        assert_eq!(in_pod["fix_commands"][0]["address"], "10.0.0.1");
        assert_eq!((advice.get("fix_node"), in_pod.get("fix_node")), (None, None));
    }
}
