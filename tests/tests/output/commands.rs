//! The commands that a report prints, copied from its text into a shell. No root is needed.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::{Command, Output};

use anyhow::Result;
use podpath_tests::pair::list;
use serde_json::Value;

use crate::golden;

/// A shell with podpath on its path, and a `kubectl` that prints what it is asked to apply.
struct Shell(tempfile::TempDir);

impl Shell {
    fn new() -> Result<Self> {
        let bin = tempfile::tempdir()?;
        symlink(podpath_tests::podpath(), bin.path().join("podpath"))?;
        let kubectl = bin.path().join("kubectl");
        fs::write(&kubectl, "#!/bin/sh\n[ \"$*\" = 'apply -f -' ] && cat\n")?;
        fs::set_permissions(kubectl, fs::Permissions::from_mode(0o755))?;
        Ok(Self(bin))
    }

    fn run(&self, folder: &Path, line: &str) -> Result<Output> {
        let path = format!("{}:{}", self.0.path().display(), std::env::var("PATH")?);
        let mut bash = Command::new("bash");
        Ok(bash.args(["-o", "pipefail", "-c", line]).env("PATH", path).current_dir(folder).output()?)
    }

    fn stdout(&self, folder: &Path, line: &str) -> Result<String> {
        Ok(String::from_utf8(self.run(folder, line)?.stdout)?)
    }

    /// Runs each podpath command in the text, and gives the manifests that reached kubectl.
    fn run_printed(&self, folder: &Path, text: &str) -> Result<Vec<String>> {
        let mut applied = Vec::new();
        for command in lines(text).iter().filter(|it| it.starts_with("podpath ") && it.contains("kubectl")) {
            let run = self.run(folder, command)?;
            let manifests = String::from_utf8_lossy(&run.stdout).into_owned();
            assert!(
                run.status.success() && manifests.contains("NetworkPolicy\nmetadata:"),
                "{command}: {run:?}"
            );
            applied.push(manifests);
        }
        Ok(applied)
    }
}

/// The text's lines as a shell joins them, with single spaces.
fn lines(text: &str) -> Vec<String> {
    text.replace("\\\n", "").lines().map(with_single_spaces).collect()
}

fn with_single_spaces(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn every_command_for_a_golden_case_survives_being_copied() -> Result<()> {
    let (shell, mut node_commands, mut policies) = (Shell::new()?, 0, 0);
    for entry in golden("").read_dir()? {
        let folder = entry?.path();
        if !folder.is_dir() {
            continue;
        }
        let report: Value = serde_json::from_str(&shell.stdout(&folder, "podpath report . -o json")?)?;
        let text = shell.stdout(&folder, "podpath report . --verbose")?;
        let mut verdicts = list(&report["flows"]).iter().map(|flow| &flow["verdict"]);
        if let Some(fix) = verdicts.find(|it| it["fix_node"].is_string()).and_then(|it| it["fix"].as_str()) {
            assert!(lines(&text).contains(&with_single_spaces(fix)), "{fix} is no command in\n{text}");
            assert!(Command::new("bash").args(["-n", "-c", fix]).status()?.success(), "{fix}");
            node_commands += 1;
        }
        // Otherwise the text first asks for the cluster's objects.
        if !text.contains("cluster.yaml") {
            policies += shell.run_printed(&folder, &text)?.len();
        }
    }
    assert!(node_commands >= 10 && policies >= 10, "{node_commands} commands and {policies} policies");
    Ok(())
}

#[test]
fn the_fix_command_of_explain_runs_however_the_format_was_given() -> Result<()> {
    let (shell, dumps) = (Shell::new()?, Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/explain/dumps"));
    let explain = "podpath explain --ruleset calico.iptables --ipsets calico.ipset --objects calico.yaml \
                   --from 10.42.81.192 --to 10.42.0.7:80 --in vxlan.calico --out cali1a";
    for format in
        ["", "-o text", "-otext", "-o=text", "--output text", "--output=text", "-vo text", "-votext"]
    {
        let text = shell.stdout(&dumps, &format!("{explain} {format}"))?;
        assert_eq!(shell.run_printed(&dumps, &text)?.len(), 1, "with `{format}`:\n{text}");
    }
    Ok(())
}

#[test]
fn the_fix_command_keeps_the_scope() -> Result<()> {
    let (shell, folder) = (Shell::new()?, golden("canal-incident"));
    for (option, has_address) in [("", true), ("--fix-scope port", false)] {
        let text = shell.stdout(&folder, &format!("podpath report . {option}"))?;
        assert_eq!(shell.run_printed(&folder, &text)?.concat().contains("cidr:"), has_address, "{text}");
    }
    Ok(())
}
