//! Support bundles, in `doctor` and `explain`.

mod archives;
mod collected;
mod measured;
mod real_rules;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::Result;
use podpath_lab::Finished;
use podpath_tests::pair::{list, plain};
use serde_json::Value;

fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(path)
}

fn run(words: &str, paths: &[impl AsRef<OsStr>]) -> Result<Finished> {
    let args: Vec<&OsStr> = words.split(' ').map(OsStr::new).chain(paths.iter().map(AsRef::as_ref)).collect();
    plain().run(None, &args)
}

fn doctor(paths: &[impl AsRef<OsStr>]) -> Result<Value> {
    run("doctor -o json", paths)?.json()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn status<'a>(checkup: &'a Value, check: &str) -> &'a str {
    list(&checkup["checks"]).iter().find(|it| it["name"] == check).map_or("", |it| text(&it["status"]))
}

/// Each as its check, its node, its cause and its rule's chain.
fn findings(checkup: &Value) -> Vec<String> {
    let one =
        |it: &Value| [&it["check"], &it["node"], &it["cause"], &it["rule"]["chain"]].map(text).join(" ");
    list(&checkup["findings"]).iter().map(|it| one(it).trim_end().to_owned()).collect()
}

fn missing(checkup: &Value) -> Vec<&str> {
    list(&checkup["missing"]).iter().map(|it| text(&it["command"])).collect()
}
