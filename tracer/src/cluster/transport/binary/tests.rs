use std::os::unix::fs::{chown, symlink};

use tempfile::TempDir;

use super::*;

const AMD64_HEADER: &[u8] = b"\x7fELF\x02\x01\0\0\0\0\0\0\0\0\0\0\0\0\x3e\0";
const ARM64_HEADER: &[u8] = b"\x7fELF\x02\x01\0\0\0\0\0\0\0\0\0\0\0\0\xb7\0";
const S390X_HEADER: &[u8] = b"\x7fELF\x02\x02\0\0\0\0\0\0\0\0\0\0\0\0\0\x16";

fn tree(files: &[(&str, &[u8])]) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    for (path, bytes) in files {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    root
}

/// As on macOS and Windows, where podpath cannot send itself.
fn read(root: &TempDir, podpath: &str, given: &[&str]) -> Result<AgentBinaries> {
    let given: Vec<_> = given.iter().map(|path| root.path().join(path)).collect();
    AgentBinaries::read(&given, Installation::of(root.path().join(podpath))?, None)
}

#[track_caller]
fn refusal<T>(result: Result<T>, phrase: &str) {
    let error = format!("{:#}", result.err().expect("an error"));
    assert!(error.contains(phrase), "{error}");
}

#[test]
fn each_node_gets_the_agent_for_its_architecture_from_behind_a_link_or_from_lib() {
    let root = tree(&[
        ("usr/bin/podpath", b""),
        ("usr/bin/podpath-agent-linux-arm64", ARM64_HEADER),
        ("usr/lib/podpath/podpath-agent-linux-arm64", ARM64_HEADER),
        ("usr/lib/podpath/podpath-agent-linux-amd64", AMD64_HEADER),
        ("mine", AMD64_HEADER),
        ("mainframe", S390X_HEADER),
    ]);
    symlink("usr/bin/podpath", root.path().join("kubectl-podpath")).unwrap();
    for (given, architecture, expected) in [
        (&[][..], "amd64", "usr/lib/podpath/podpath-agent-linux-amd64"),
        (&[], "", "usr/lib/podpath/podpath-agent-linux-amd64"),
        (&[], "aarch64", "usr/bin/podpath-agent-linux-arm64"),
        (&["mine"], "x86_64", "mine"),
        (&["mine"], "arm64", "usr/bin/podpath-agent-linux-arm64"),
        (&["mainframe"], "s390x", "mainframe"),
    ] {
        let binaries = read(&root, "kubectl-podpath", given).unwrap();
        let chosen = &binaries.choose(architecture).unwrap().path;
        assert!(chosen.ends_with(expected), "{architecture}: {}", chosen.display());
    }
}

#[test]
fn on_linux_podpath_sends_itself_only_if_it_has_no_agent() {
    let (root, own) = (tree(&[("podpath", b"")]), Path::new("/proc/self/exe"));
    let installation = || Installation::of(root.path().join("podpath")).unwrap();
    let chosen =
        || AgentBinaries::read(&[], installation(), Some(own)).unwrap().choose("").unwrap().path.clone();
    assert_eq!(chosen(), own);
    let agent = installation().place_for(Machine::named(OWN_MACHINE).unwrap().kubernetes);
    fs::write(&agent, &fs::read(own).unwrap()[..64]).unwrap();
    assert_eq!(chosen(), agent);
}

#[test]
fn a_missing_agent_is_named_with_its_place() {
    let root = tree(&[("app/podpath", b""), ("lib/podpath/podpath-agent-linux-amd64", AMD64_HEADER)]);
    let place = |architecture| format!("{}/app/podpath-agent-linux-{architecture},", root.path().display());
    refusal(read(&root, "app/podpath", &[]), &place("amd64"));
    let binaries = read(&root, "app/podpath", &["lib/podpath/podpath-agent-linux-amd64"]).unwrap();
    refusal(binaries.choose("aarch64"), &place("arm64"));
    refusal(binaries.choose("riscv64"), "riscv64, on which podpath does not run");
}

#[test]
fn a_file_that_is_not_what_its_name_says_is_refused() {
    for (bytes, phrase) in [(ARM64_HEADER, "is a program for arm64"), (b"<html>", "is not a Linux program")] {
        let root = tree(&[("podpath", b""), ("podpath-agent-linux-amd64", bytes)]);
        refusal(read(&root, "podpath", &[]), phrase);
    }
}

/// Only root can give a file away.
#[test]
fn another_users_agent_is_sent_only_when_it_is_named_or_podpath_is_theirs_too() {
    let agent = "podpath-agent-linux-amd64";
    let root = tree(&[("podpath", b""), (agent, AMD64_HEADER)]);
    let give_away = |file| chown(root.path().join(file), Some(54321), None);
    if give_away(agent).is_err() {
        assert!(env::var_os("CI").is_none(), "this test needs root");
        return writeln!(std::io::stderr(), "SKIPPED: needs root").unwrap();
    }
    refusal(read(&root, "podpath", &[]), "belongs to another user");
    assert!(read(&root, "podpath", &[agent]).is_ok());
    give_away("podpath").unwrap();
    assert!(read(&root, "podpath", &[]).is_ok());
}
