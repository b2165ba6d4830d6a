//! Holds podpath's JSON to `docs/schema.json`.

use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

const SCHEMA: &str = include_str!("../../docs/schema.json");
const VALIDATOR: &str = "/usr/bin/jsonschema";

/// `kind` is `report` (also for `trace`), `check`, `explain` or `doctor`. The published schema lets later
/// releases add fields; here, a field that it does not describe is an error.
pub fn hold_to_schema(kind: &str, outputs: &[Value]) -> Result<()> {
    if !std::fs::exists(VALIDATOR)? {
        crate::skip("python3-jsonschema");
        return Ok(());
    }
    let mut published: Value = serde_json::from_str(SCHEMA)?;
    close(&mut published);
    let schema = json!({
        "$schema": published["$schema"],
        "$defs": published["$defs"],
        "items": {"$ref": format!("#/$defs/{kind}")},
    });
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("schema"), schema.to_string())?;
    std::fs::write(folder.path().join("outputs"), serde_json::to_string(outputs)?)?;
    let run = Command::new(VALIDATOR)
        .args(["--error-format", "{error.json_path}: {error.message}\n", "--instance", "outputs", "schema"])
        .current_dir(&folder)
        .output()?;
    ensure!(
        run.status.success(),
        "{kind}'s JSON breaks docs/schema.json:\n{}",
        String::from_utf8_lossy(&run.stderr)
    );
    Ok(())
}

fn close(schema: &mut Value) {
    let Some(keywords) = schema.as_object_mut() else { return };
    keywords.values_mut().for_each(close);
    if keywords.contains_key("properties") {
        keywords.insert("additionalProperties".into(), false.into());
    }
}
