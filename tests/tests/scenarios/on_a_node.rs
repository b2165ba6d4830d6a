//! `podpath verify` as a node's owner meets it: with programs missing, without root, and killed halfway.

use std::collections::BTreeSet;
use std::fs;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use podpath_lab::{Netns, Podpath, Tools, long_timeout};

fn podpath() -> Podpath {
    Podpath::new(podpath_tests::podpath())
}

/// In mounts of its own, where this program is no program. No other process is in `netns` to borrow it from.
fn verify_without(program: &str, scenarios: &[&str]) -> Result<(Option<i32>, String)> {
    let tools = Tools::default();
    let file = tools.command(program)?.get_program().to_string_lossy().into_owned();
    let hide = r#"mount --bind /dev/null "$0" && exec "$@""#;
    let podpath = podpath().through("unshare", &["--mount", "sh", "-c", hide, &file]);
    let run = podpath.run(Some(&Netns::new(&tools)?), &[&["verify"], scenarios].concat())?;
    Ok((run.status.code(), run.stdout.split_whitespace().collect::<Vec<_>>().join(" ") + &run.stderr))
}

#[test]
fn a_missing_program_is_named_and_only_its_scenarios_are_skipped() -> Result<()> {
    let (code, said) = verify_without("ipset", &["pod-to-pod", "flannel-pod-to-pod"])?;
    assert!(said.contains("needs the program ipset"), "{said}");
    assert!(said.contains("1 passed, 0 failed, 1 skipped"), "{said}");
    assert_eq!(code, Some(0));
    Ok(())
}

#[test]
fn where_nothing_can_run_it_is_inconclusive() -> Result<()> {
    let (code, said) = verify_without("ip", &["core"])?;
    assert!(said.contains("needs the program ip ") && said.contains("0 passed, 0 failed"), "{said}");
    assert_eq!(code, Some(3));
    Ok(())
}

/// With only iptables-legacy, as on SLES 15.
#[test]
fn it_takes_the_iptables_that_the_node_has() -> Result<()> {
    let (code, said) = verify_without("iptables-nft", &["metrics-server"])?;
    assert!(said.contains("1 passed, 0 failed, 0 skipped"), "{said}");
    assert_eq!(code, Some(0));
    Ok(())
}

#[test]
fn without_privileges_it_says_what_it_needs() -> Result<()> {
    let run = podpath().through("setpriv", &["--bounding-set=-all"]).run(None, &["verify", "core"])?;
    assert_eq!(run.status.code(), Some(2));
    assert!(run.stderr.contains("as root"), "{}", run.stderr);
    Ok(())
}

/// The running processes that were started with this variable, and their command lines.
fn processes_with(variable: &str) -> Vec<String> {
    let text = |path| fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).ok();
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.path());
    let marked = processes.filter(|it| text(it.join("environ")).is_some_and(|all| all.contains(variable)));
    marked.filter_map(|it| text(it.join("cmdline"))).collect()
}

fn eventually(what: &str, happened: impl Fn() -> bool) -> Result<()> {
    let started = Instant::now();
    while !happened() {
        ensure!(started.elapsed() < long_timeout(), "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

/// Namespaces and probes are held by descriptor, so they end with the processes unless one is mounted somewhere.
#[test]
fn it_never_touches_the_node_and_leaves_nothing_after_kill_9() -> Result<()> {
    let (node, folder) = (Netns::new(&Tools::default())?, tempfile::tempdir()?);
    let state = || {
        let mounts = fs::read_to_string("/proc/self/mountinfo")?;
        let held: BTreeSet<_> = mounts.lines().filter(|it| it.contains(" nsfs ")).map(String::from).collect();
        let legacy = node.enter(|| Ok(fs::read_to_string("/proc/thread-self/net/ip_tables_names").ok()))?;
        anyhow::Ok((
            held,
            legacy,
            node.run("ip address && ip route show table all && nft list ruleset && ipset list")?,
        ))
    };
    let (before, variable) = (state()?, format!("TMPDIR={}", folder.path().display()));

    let mut command = podpath().env("TMPDIR", folder.path()).command(Some(&node));
    let mut verify = command.args(["verify", "core"]).current_dir(&folder).stdout(Stdio::null()).spawn()?;
    eventually("a trace to run", || processes_with(&variable).iter().any(|it| it.contains("\0trace\0")))?;
    assert_eq!(state()?, before);
    verify.kill()?;
    verify.wait()?;

    eventually("its processes to end", || processes_with(&variable).is_empty())?;
    assert_eq!(state()?, before);
    assert_eq!(fs::read_dir(&folder)?.count(), 0);
    Ok(())
}
