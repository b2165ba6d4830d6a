//! The released JSON: its schema, and the fields that it printed for the fixtures.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use podpath_tests::pair::list;
use serde_json::{Deserializer, Value, json};

use crate::{fixture, run};

const SCHEMA: &str = include_str!("../../../docs/schema.json");
const RELEASED_SCHEMA: &str = include_str!("../../fixtures/released/schema.json");

/// What a schema promises to a reader of each output, by field path, so that a definition may move.
fn promises(schema: &Value) -> Result<BTreeSet<String>> {
    let mut found = BTreeSet::new();
    for output in ["report", "check", "explain", "doctor"] {
        collect_promises(schema, &schema["$defs"][output], output, &mut found)?;
    }
    Ok(found)
}

fn collect_promises(root: &Value, schema: &Value, path: &str, found: &mut BTreeSet<String>) -> Result<()> {
    if let Some(reference) = schema["$ref"].as_str() {
        let target = root.pointer(reference.trim_start_matches('#'));
        collect_promises(root, target.with_context(|| format!("no {reference}"))?, path, found)?;
    }
    for keyword in ["type", "const", "format", "pattern", "minimum", "maximum"] {
        found.extend(schema.get(keyword).map(|value| format!("{path} has the {keyword} {value}")));
    }
    found.extend(list(&schema["enum"]).iter().map(|value| format!("{path} may be {value}")));
    found.extend(list(&schema["required"]).iter().map(|field| format!("{path} always has {field}")));
    for (field, others) in schema["dependentRequired"].as_object().into_iter().flatten() {
        found.extend(list(others).iter().map(|other| format!("{path} with {field} has {other}")));
    }
    for (field, inner) in schema["properties"].as_object().into_iter().flatten() {
        collect_promises(root, inner, &format!("{path}.{field}"), found)?;
    }
    match schema.get("items") {
        Some(items) => collect_promises(root, items, &format!("{path}[]"), found),
        None => Ok(()),
    }
}

/// Gives `PATH: TYPE` for every field that holds no others, and for a string also `PATH = VALUE`.
fn describe(value: &Value, path: &str, facts: &mut BTreeSet<String>) {
    match value {
        Value::Object(fields) => {
            fields.iter().for_each(|(field, inner)| describe(inner, &format!("{path}.{field}"), facts));
        }
        Value::Array(items) if items.is_empty() => facts.extend([format!("{path}: array")]),
        Value::Array(items) => items.iter().for_each(|item| describe(item, &format!("{path}[]"), facts)),
        Value::String(text) => facts.extend([format!("{path}: string"), format!("{path} = {text}")]),
        Value::Number(number) if number.is_f64() => facts.extend([format!("{path}: number")]),
        Value::Number(_) => facts.extend([format!("{path}: integer")]),
        Value::Bool(_) => facts.extend([format!("{path}: boolean")]),
        Value::Null => facts.extend([format!("{path}: null")]),
    }
}

#[test]
fn the_schema_promises_all_that_it_did() -> Result<()> {
    let released = promises(&serde_json::from_str(RELEASED_SCHEMA)?)?;
    let current = promises(&serde_json::from_str(SCHEMA)?)?;
    assert!(released.contains(&format!("check.flows[].verdict.cause may be {}", json!("mtu"))));
    let broken: Vec<_> = released.difference(&current).collect();
    assert!(broken.is_empty(), "docs/schema.json no longer says: {broken:#?}");
    Ok(())
}

/// `fields.json` has, for each command line, facts as [`describe`] words them.
#[test]
fn every_field_is_still_printed() -> Result<()> {
    let released: BTreeMap<String, BTreeSet<String>> =
        serde_json::from_slice(&std::fs::read(fixture("fields.json"))?)?;
    let mut missing = Vec::new();
    for (arguments, facts) in &released {
        let mut current = BTreeSet::new();
        for value in Deserializer::from_slice(&run(arguments)?.stdout).into_iter::<Value>() {
            let value = value?;
            // The lines of `inspect` differ by their kind of record.
            describe(&value, value["record"].as_str().unwrap_or_default(), &mut current);
        }
        missing.extend(facts.difference(&current).map(|fact| format!("podpath {arguments}: {fact}")));
    }
    assert!(missing.is_empty(), "no longer printed: {missing:#?}");
    Ok(())
}
