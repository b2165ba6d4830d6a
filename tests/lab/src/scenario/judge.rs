//! Compares a JSON report with what the clients sent and what their scenario expects.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use serde_json::Value;

use super::{Flow, Stage};
use crate::{Attempt, Family, Finished, Node, Role, Seen};

#[derive(Clone, Debug)]
pub(super) enum Check {
    Has(&'static str, String),
    Lacks(&'static str),
    Says(&'static str, String),
    NeverSays(&'static str, String),
    AtLeast(&'static str, f64),
    Policies(BTreeSet<String>),
    Via(&'static [&'static str]),
    /// One hop has all these fields.
    Hop([(&'static str, String); 3]),
    RuleInPlace,
    Steered {
        what: &'static str,
        node: &'static str,
        phrase: &'static str,
    },
}

/// One connection that a scenario made, and its checks with their placeholders filled in.
pub(super) struct Sent<'a> {
    pub flow: &'a Flow,
    pub attempt: Attempt,
    checks: Vec<Check>,
}

impl<'a> Sent<'a> {
    /// Fills the placeholders now, because a pod may be gone by the time of the report.
    pub fn new(flow: &'a Flow, attempt: Attempt, stage: &Stage) -> Result<Self> {
        let fill = |check: &Check| {
            Ok(match check {
                Check::Has(pointer, value) => Check::Has(pointer, stage.fill(value)?),
                Check::Says(pointer, phrase) => Check::Says(pointer, stage.fill(phrase)?),
                Check::NeverSays(pointer, phrase) => Check::NeverSays(pointer, stage.fill(phrase)?),
                other => other.clone(),
            })
        };
        let checks = if flow.sometimes && attempt.seen == Seen::Answered {
            vec![Check::Has("/verdict/outcome", "delivered".into())]
        } else {
            flow.checks.iter().map(fill).collect::<Result<_>>()?
        };
        Ok(Self { flow, attempt, checks })
    }

    /// Whether this is the expected outcome, or one of them.
    pub fn expects(&self, outcome: &str) -> bool {
        self.checks.iter().any(|check| match check {
            Check::Has("/verdict/outcome", outcomes) => outcomes.split('|').any(|it| it == outcome),
            _ => false,
        })
    }

    pub fn failed(&self) -> bool {
        !self.expects("delivered") && !self.expects("unknown")
    }

    fn ends(&self) -> (SocketAddr, SocketAddr) {
        (self.attempt.from, self.attempt.to)
    }

    /// A flow is named by the addresses that its client used.
    pub fn is(&self, flow: &Reported<'_>) -> bool {
        let (Attempt { from, to, .. }, Some((src, dst))) = (self.attempt, flow.ends) else { return false };
        // A socket that was refused has forgotten its address, and a ping has no ports.
        dst == to
            && (to.port() == 0 || src.port() == from.port())
            && (from.ip().is_unspecified() || src.ip() == from.ip())
    }
}

/// One flow of a JSON report.
pub(super) struct Reported<'a> {
    pub json: &'a Value,
    ends: Option<(SocketAddr, SocketAddr)>,
}

impl<'a> Reported<'a> {
    pub fn all(report: &'a Value) -> Vec<Self> {
        let read = |json: &'a Value| {
            let end = |address: &str, port: &str| {
                let port = json[port].as_u64().unwrap_or(0).try_into().ok()?;
                Some(SocketAddr::new(json[address].as_str()?.parse().ok()?, port))
            };
            Self { json, ends: end("src", "sport").zip(end("dst", "dport")) }
        };
        report["flows"].as_array().into_iter().flatten().map(read).collect()
    }
}

/// What must hold with the Kubernetes objects, or without them too.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Depth {
    Whole,
    Essentials,
}

/// Everything that is wrong with a report.
pub(super) fn report(run: &Finished, sent: &[Sent<'_>], depth: Depth, stage: &Stage) -> Result<Vec<String>> {
    let (report, mut problems) = (run.json()?, Vec::new());
    let flows = Reported::all(&report);
    for one in sent {
        let name = format!("{} → {}", one.flow.from, one.attempt.to);
        let found: Vec<_> = flows.iter().filter(|flow| one.is(flow)).map(|flow| flow.json).collect();
        // In a long run the kernel gives a later client the same port.
        let same_ports = sent.iter().filter(|other| other.ends() == one.ends()).count();
        if !(1..=same_ports).contains(&found.len()) {
            problems.push(format!("{name}: one connection is {} flows", found.len()));
            continue;
        }
        // Datagrams with the same ports are one flow, and that must have the verdict of the client that failed.
        let shares_failure = |other: &Sent<'_>| other.ends() == one.ends() && other.failed() && !one.failed();
        if found.len() == 1 && sent.iter().any(shares_failure) && one.flow.sometimes {
            continue;
        }
        for flow in found {
            let checks = one.checks.iter().filter(|check| depth == Depth::Whole || check.is_essential());
            let wrong: Vec<_> = checks.filter_map(|check| check.mismatch(flow, stage)).collect();
            if !wrong.is_empty() {
                problems.push(format!("{name}: {}; podpath says {}", wrong.join("; "), quoted_summary(flow)));
            }
        }
    }
    for Reported { json, .. } in flows.iter().filter(|flow| !sent.iter().any(|one| one.is(flow))) {
        let end = |address: &str, port: &str| format!("{} port {}", text(&json[address]), json[port]);
        problems.push(format!(
            "no client made {} → {}: {}",
            end("src", "sport"),
            end("dst", "dport"),
            quoted_summary(json)
        ));
    }
    problems.extend(flows.iter().filter_map(|flow| trace_beyond_nodes(flow.json, stage)));
    let unsure = flows.is_empty() || flows.iter().any(|flow| flow.json["verdict"]["outcome"] == "unknown");
    let code = if sent.iter().any(Sent::failed) { 1 } else { 3 * i32::from(unsure) };
    if problems.is_empty() && run.status.code() != Some(code) {
        problems.push(format!("report ended with {}, not {code}", run.status));
    }
    problems.dedup();
    Ok(problems)
}

/// Advice to trace must name a machine where podpath can run.
fn trace_beyond_nodes(flow: &Value, stage: &Stage) -> Option<String> {
    let (fix, cluster) = (text(&flow["verdict"]["fix"]), &stage.lab.cluster);
    let subject = fix.strip_prefix("Trace ").filter(|_| fix.contains("podpath trace"))?.split(' ').next()?;
    let is_it = |node: &Node| {
        let has = |address: IpAddr| {
            let family = Family::of(address);
            node.ip(family) == address || node.block[family].contains(&address)
        };
        node.name == subject || subject.parse().is_ok_and(has)
    };
    let is_node = cluster.nodes.iter().any(|node| node.role != Role::Outsider && is_it(node));
    (!is_node).then(|| format!("the fix advises a trace on {subject}, which is not a node"))
}

fn quoted_summary(flow: &Value) -> String {
    format!("\"{}\"", text(&flow["verdict"]["summary"]))
}

/// All the text in a value.
fn text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join("\n"),
        Value::Object(fields) => fields.values().map(text).collect::<Vec<_>>().join("\n"),
        other => other.to_string(),
    }
}

impl Check {
    fn is_essential(&self) -> bool {
        matches!(self, Self::Has(..) | Self::Policies(_) | Self::Via(_) | Self::Steered { .. })
    }

    fn mismatch(&self, flow: &Value, stage: &Stage) -> Option<String> {
        let at = |pointer: &str| flow.pointer(pointer).map(text).unwrap_or_default();
        let name =
            |pointer: &str| pointer.trim_start_matches("/verdict/").trim_start_matches('/').replace('/', ".");
        match self {
            Self::Has(pointer, wanted) => {
                let found = at(pointer);
                let fits =
                    |it: &str| it.strip_suffix('*').map_or(found == it, |start| found.starts_with(start));
                let shown = if found.is_empty() { "absent" } else { &found };
                (!wanted.split('|').any(fits)).then(|| format!("{} is {shown}, not {wanted}", name(pointer)))
            }
            Self::Lacks(pointer) => {
                flow.pointer(pointer).map(|found| format!("{} is {found}, not absent", name(pointer)))
            }
            Self::Says(pointer, phrase) => {
                // What is said in words, and not what merely stands in the rules on the way.
                let said = match *pointer {
                    "/verdict" => text(
                        &["summary", "why", "fix", "fix_note"]
                            .map(|part| flow["verdict"][part].clone())
                            .into(),
                    ),
                    _ => at(pointer),
                };
                (!mentions(&said, phrase)).then(|| format!("{} lacks `{phrase}`", name(pointer)))
            }
            Self::NeverSays(pointer, phrase) => {
                let said = at(pointer);
                mentions(&said, phrase).then(|| format!("{} has `{phrase}`: {said}", name(pointer)))
            }
            Self::AtLeast(pointer, minimum) => {
                let found = flow.pointer(pointer).unwrap_or(&Value::Null);
                let enough = found.as_f64().is_some_and(|number| number >= *minimum);
                (!enough).then(|| format!("{} is {found}, not at least {minimum}", name(pointer)))
            }
            Self::Policies(wanted) => {
                let found: BTreeSet<_> = at("/verdict/policies").lines().map(String::from).collect();
                (found != *wanted).then(|| format!("policies are {found:?}, not {wanted:?}"))
            }
            Self::Via(wanted) => {
                let hops = flow["hops"].as_array().into_iter().flatten();
                let mut found: Vec<_> =
                    hops.filter(|hop| hop["direction"] == "request").map(|hop| text(&hop["node"])).collect();
                found.dedup();
                (found != *wanted).then(|| format!("the request passes {found:?}, not {wanted:?}"))
            }
            Self::Hop(fields) => {
                let mut hops = flow["hops"].as_array().into_iter().flatten();
                let found = hops.any(|hop| fields.iter().all(|(field, wanted)| hop[field] == *wanted));
                (!found).then(|| format!("no hop has {fields:?}"))
            }
            Self::Steered { what, node, phrase } => {
                let mut steering = flow["verdict"]["steering"].as_array().into_iter().flatten();
                let said = |one: &Value| {
                    text(&["rule", "routing_rule", "route"].map(|part| one[part].clone()).into())
                };
                let found = steering
                    .any(|one| one["what"] == *what && one["node"] == *node && mentions(&said(one), phrase));
                (!found).then(|| format!("steering has no {what} on {node} with `{phrase}`"))
            }
            Self::RuleInPlace => {
                let [table, chain, index, claimed] =
                    ["table", "chain", "index", "text"].map(|part| at(&format!("/verdict/rule/{part}")));
                let listed = stage.run(&at("/verdict/node"), &format!("<iptables> -w -t {table} -S {chain}"));
                let rules = listed.iter().flat_map(|it| it.lines()).filter(|line| line.starts_with("-A "));
                let found = rules.zip(1..).find(|(_, n)| n.to_string() == index).map_or("", |(rule, _)| rule);
                (claimed.is_empty() || !found.ends_with(&claimed))
                    .then(|| format!("rule {index} of {chain} is `{found}`, not `{claimed}`"))
            }
        }
    }
}

/// Whether one of the phrases separated by `|` stands in the text as whole words, or as a stem with `*`.
pub(super) fn mentions(text: &str, phrases: &str) -> bool {
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase();
    phrases.to_lowercase().split('|').any(|phrase| {
        let stem = phrase.trim_end_matches('*');
        text.match_indices(stem).any(|(start, _)| {
            let (before, after) = (&text[..start], &text[start + stem.len()..]);
            !before.ends_with(char::is_alphanumeric)
                && (stem != phrase || !after.starts_with(char::is_alphanumeric))
        })
    })
}

#[cfg(test)]
mod tests {
    use super::mentions;

    #[test]
    fn a_phrase_counts_only_as_whole_words() {
        assert!(mentions("A tc filter\n  drops it", "TC filter drops"));
        assert!(mentions("it was retransmitted", "resent|retransmi*"));
        assert!(!mentions("TCP to 10.42.0.80", "tc"));
        assert!(!mentions("TCP to 10.42.0.80", "10.42.0.8"));
    }
}
