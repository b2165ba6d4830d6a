//! What the binaries are made of: the crates of podpath, its agents and its probes, as a CycloneDX document and
//! as the licence texts that have to go with a copy.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use super::VERSION;
use super::archive::{Entry, sha256};
use super::platform::Platform;
use crate::build;
use crate::process::Run;

const PODPATH: &str = "tracer/Cargo.toml";
const PROBES: &str = "tracer-ebpf/Cargo.toml";

/// What the toolchain links in, which no manifest lists.
const RUNTIME: [(&str, &str); 2] = [("glibc", "LGPL-2.1-or-later"), ("rust-std", "MIT OR Apache-2.0")];
const MINGW_RUNTIME: [(&str, &str); 2] =
    [("mingw-w64", "ZPL-2.1"), ("libgcc", "GPL-3.0-or-later WITH GCC-exception-3.1")];

#[derive(Deserialize)]
struct Metadata {
    packages: Vec<Crate>,
}

#[derive(Deserialize)]
struct Crate {
    name: String,
    version: String,
    license: Option<String>,
    /// Absent for this project's own crates.
    source: Option<String>,
    manifest_path: PathBuf,
    #[serde(skip)]
    depends_on: BTreeSet<String>,
}

pub struct Crates {
    by_url: BTreeMap<String, Crate>,
    platform: Platform,
}

impl Crates {
    /// The crates in an archive. An agent has none that Linux's podpath lacks.
    pub fn read(platform: Platform) -> Result<Self> {
        let mut crates = Self::of_podpath(platform)?;
        let linux = Platform::Linux(platform.architecture());
        if platform != linux {
            crates.add(PODPATH, linux, None)?;
        }
        crates.add(PROBES, linux, Some(purl("podpath", VERSION)))?;
        Ok(crates)
    }

    /// The crates in podpath, without those of its probes.
    pub fn of_podpath(platform: Platform) -> Result<Self> {
        let mut crates = Self { by_url: BTreeMap::new(), platform };
        crates.add(PODPATH, platform, None)?;
        Ok(crates)
    }

    fn runtime(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        RUNTIME.into_iter().chain(MINGW_RUNTIME.into_iter().filter(|_| self.platform == Platform::Windows))
    }

    /// The names of this project's own crates among them.
    pub fn workspace_members(&self) -> impl Iterator<Item = &str> {
        self.by_url.values().filter(|it| it.source.is_none()).map(|it| it.name.as_str())
    }

    /// Adds a package and what it links. Only `cargo tree` leaves out the optional crates that are
    /// off, and only `cargo metadata` says where the sources are.
    fn add(&mut self, manifest: &str, platform: Platform, part_of: Option<String>) -> Result<()> {
        let cargo = |arguments: &[&str]| {
            build::cargo().args(arguments).args(["--quiet", "--locked", "--manifest-path", manifest]).read()
        };
        let target = platform.target();
        let metadata = cargo(&["metadata", "--format-version=1", "--filter-platform", &target])?;
        let packages = serde_json::from_str::<Metadata>(&metadata)?.packages;
        let mut known: BTreeMap<_, _> =
            packages.into_iter().map(|it| (purl(&it.name, &it.version), it)).collect();

        let tree = cargo(&[
            "tree",
            "--target",
            &target,
            "--edges=normal,no-proc-macro",
            "--prefix=depth",
            "--format= {p}",
        ])?;
        let mut ancestors: Vec<String> = Vec::new();
        for line in tree.lines() {
            let [depth, name, version, ..] = line.split(' ').collect::<Vec<_>>()[..] else { continue };
            let id = purl(name, version.trim_start_matches('v'));
            ancestors.truncate(depth.parse().with_context(|| format!("cannot read cargo tree's {line:?}"))?);
            if let Some(parent) = ancestors.last().or(part_of.as_ref()).and_then(|id| self.by_url.get_mut(id))
            {
                parent.depends_on.insert(id.clone());
            }
            if let Some(found) = known.remove(&id) {
                self.by_url.entry(id.clone()).or_insert(found);
            }
            ancestors.push(id);
        }
        Ok(())
    }

    pub fn cyclonedx(&self, binary: &Entry, agents: &[Entry]) -> Result<String> {
        let mut components: BTreeMap<_, _> =
            self.by_url.iter().map(|(id, it)| (id, it.component(id))).collect();
        let mut podpath = components.remove(&purl("podpath", VERSION)).context("cargo lists no podpath")?;
        podpath["type"] = "application".into();
        let hashes = |file: &Entry| json!([{"alg": "SHA-256", "content": sha256(&file.bytes)}]);
        podpath["hashes"] = hashes(binary);
        let agents = agents.iter().map(|agent| {
            json!({
                "type": "application",
                "name": agent.path,
                "version": VERSION,
                "licenses": podpath["licenses"],
                "hashes": hashes(agent),
            })
        });
        let runtime = self.runtime().map(
            |(name, license)| json!({"type": "library", "name": name, "licenses": [{"expression": license}]}),
        );
        let dependencies = self.by_url.iter().map(|(id, it)| json!({"ref": id, "dependsOn": it.depends_on}));
        let document = json!({
            "bomFormat": "CycloneDX",
            "specVersion": "1.5",
            "version": 1,
            "metadata": {"component": podpath},
            "components": agents.chain(components.into_values()).chain(runtime).collect::<Value>(),
            "dependencies": dependencies.collect::<Value>(),
        });
        Ok(serde_json::to_string_pretty(&document)? + "\n")
    }

    /// Each distinct licence text once, under the crates that ship it.
    pub fn licences(&self) -> Result<String> {
        let mut list = String::from("podpath and its agents contain:\n\n");
        for (name, license) in self.runtime() {
            list += &format!("{name}: {license}\n");
        }
        let mut texts = BTreeMap::<String, Vec<&str>>::new();
        for it in self.by_url.values().filter(|it| it.source.is_some()) {
            list += &format!("{} {}: {}\n", it.name, it.version, it.expression());
            for entry in fs::read_dir(it.manifest_path.with_file_name(""))? {
                let entry = entry?;
                let name = entry.file_name().to_string_lossy().to_uppercase();
                let is_notice = ["LICEN", "COPYING", "NOTICE"].iter().any(|start| name.starts_with(start));
                if is_notice && entry.path().is_file() {
                    let text = String::from_utf8_lossy(&fs::read(entry.path())?).trim().to_owned();
                    texts.entry(text).or_default().push(&it.name);
                }
            }
        }
        for (text, names) in texts {
            list += &format!("\n======== {}\n\n{text}\n", names.join(", "));
        }
        Ok(list)
    }
}

impl Crate {
    /// The licence as SPDX has it; old manifests write OR as a slash.
    fn expression(&self) -> String {
        self.license.as_deref().unwrap_or("NOASSERTION").replace('/', " OR ")
    }

    fn component(&self, id: &str) -> Value {
        json!({
            "type": "library",
            "bom-ref": id,
            "purl": id,
            "name": self.name,
            "version": self.version,
            "licenses": [{"expression": self.expression()}],
        })
    }
}

fn purl(name: &str, version: &str) -> String {
    format!("pkg:cargo/{name}@{}", version.replace('+', "%2B"))
}
