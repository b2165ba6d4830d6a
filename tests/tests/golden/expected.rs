//! `expected.json`, and how a report is held to it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use podpath_tests::pair::list;
use serde::Deserialize;
use serde_json::{Value, json};

/// What a case may assert, and where a verdict has it. None of these is a sentence.
const FIELDS: [(&str, &str); 17] = [
    ("outcome", "/outcome"),
    ("cause", "/cause"),
    ("degraded", "/degraded/cause"),
    ("node", "/node"),
    ("direction", "/direction"),
    ("backend", "/rule/backend"),
    ("table", "/rule/table"),
    ("chain", "/rule/chain"),
    ("index", "/rule/index"),
    ("policies", "/policies"),
    ("decided_by", "/decided_by"),
    ("fix_node", "/fix_node"),
    ("fix_tested", "/fix_tested"),
    ("steering", "/steering/0/what"),
    ("steering_chain", "/steering/0/rule/chain"),
    ("edge_src", "/edge/src"),
    ("edge_gateway", "/edge/gateway"),
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Expected {
    #[expect(dead_code, reason = "every case must describe its fault, for people")]
    about: String,
    pub flows: Vec<Flow>,
    /// The `apiVersion` and `kind` of each manifest that `-o fix` prints.
    pub manifests: Option<Vec<String>>,
}

/// `flow` names the flow, and every other key is one of [`FIELDS`].
#[derive(Deserialize)]
#[serde(try_from = "BTreeMap<String, Value>")]
pub struct Flow {
    name: String,
    wanted: BTreeMap<String, Value>,
}

impl TryFrom<BTreeMap<String, Value>> for Flow {
    type Error = anyhow::Error;

    fn try_from(mut wanted: BTreeMap<String, Value>) -> Result<Self> {
        let name = serde_json::from_value(wanted.remove("flow").unwrap_or_default())?;
        ensure!(wanted.contains_key("outcome"), "{name} has no outcome");
        for key in wanted.keys() {
            ensure!(FIELDS.iter().any(|(field, _)| field == key), "{name} has the unknown key `{key}`");
        }
        Ok(Self { name, wanted })
    }
}

impl Expected {
    pub fn mismatches(&self, reported: &[Value]) -> Vec<String> {
        let mut unclaimed: Vec<&Value> = reported.iter().collect();
        let mut mismatches = Vec::new();
        for flow in &self.flows {
            match unclaimed.iter().position(|reported| name(reported) == flow.name) {
                Some(place) => mismatches.extend(flow.mismatches(&unclaimed.remove(place)["verdict"])),
                None => mismatches.push(format!("{} is not reported", flow.name)),
            }
        }
        for extra in unclaimed {
            mismatches.push(format!("{} is not expected: {}", name(extra), extra["verdict"]["summary"]));
        }
        mismatches
    }
}

impl Flow {
    pub fn names_a_policy(&self) -> bool {
        self.wanted.contains_key("decided_by")
    }

    /// The causes that it requires. One of several that are allowed does not count.
    pub fn causes(&self) -> impl Iterator<Item = &str> {
        ["cause", "degraded"].into_iter().filter_map(|field| self.wanted.get(field)?.as_str())
    }

    fn mismatches(&self, verdict: &Value) -> Vec<String> {
        let mut mismatches = Vec::new();
        for (field, pointer) in FIELDS {
            let Some(wanted) = self.wanted.get(field) else { continue };
            let found = verdict.pointer(pointer).unwrap_or(&Value::Null);
            if !allows(field, wanted, found) {
                mismatches.push(format!("{}: {field} is {found}, not {wanted}", self.name));
            }
        }
        mismatches
    }
}

fn allows(field: &str, wanted: &Value, found: &Value) -> bool {
    let set = |value| list(value).iter().map(Value::to_string).collect::<BTreeSet<_>>();
    match wanted {
        Value::Array(_) if field == "policies" => set(wanted) == set(found),
        Value::Array(alternatives) => alternatives.contains(found),
        _ => wanted == found,
    }
}

/// As in `tcp 10.42.0.7:40000 > [fd00::1]:80`.
pub fn name(flow: &Value) -> String {
    let end = |address: &str, port: &str| match (flow[address].as_str().unwrap_or_default(), &flow[port]) {
        (address, Value::Null) => address.to_owned(),
        (address, port) if address.contains(':') => format!("[{address}]:{port}"),
        (address, port) => format!("{address}:{port}"),
    };
    format!(
        "{} {} > {}",
        flow["proto"].as_str().unwrap_or_default(),
        end("src", "sport"),
        end("dst", "dport")
    )
}

/// Every field that a case could assert, of every flow.
pub fn facts(reported: &[Value]) -> BTreeSet<String> {
    let mut facts = BTreeSet::new();
    for flow in reported {
        for (field, pointer) in FIELDS {
            facts.insert(format!("{}: {field} is {}", name(flow), json!(flow["verdict"].pointer(pointer))));
        }
    }
    facts
}

#[test]
fn wrong_missing_and_extra_flows_are_mismatches() -> Result<()> {
    let expected: Expected = serde_json::from_value(json!({"about": "", "flows": [
        {"flow": "tcp 192.0.2.1:1 > 192.0.2.2:80", "outcome": ["lost", "dropped"],
         "policies": ["a", "b"], "chain": null},
    ]}))?;
    let flow = |sport: u16, verdict: Value| {
        json!({
            "proto": "tcp", "src": "192.0.2.1", "sport": sport, "dst": "192.0.2.2", "dport": 80,
            "verdict": verdict,
        })
    };
    let right = json!({"outcome": "dropped", "policies": ["b", "a"], "node": "any"});
    let wrong = json!({"outcome": "refused", "policies": ["a"], "rule": {"chain": "INPUT"}});
    assert_eq!(expected.mismatches(&[flow(1, right.clone())]).len(), 0);
    assert_eq!(expected.mismatches(&[flow(1, wrong)]).len(), 3);
    assert_eq!(expected.mismatches(&[flow(1, right.clone()), flow(1, right)]).len(), 1);
    assert_eq!(expected.mismatches(&[]).len(), 1);
    Ok(())
}
