//! The snapshot on nodes that are not like a developer's machine: with no iptables of their own, seen from a debug
//! pod, or with very many pods.

use std::path::Path;

use anyhow::Result;
use podpath_lab::{Backend, Cluster, Pod, Proxy, Seen, Wiring};
use podpath_tests::pair::{OPEN, Pair, list, records, verdict};
use podpath_tests::surroundings::{RULE_TOOLS, Surroundings};
use serde_json::Value;

/// A node with all three backends and a set in use. Only a reader of all four can name the rule.
fn guarded() -> Result<Pair> {
    let pair = Pair::up()?;
    pair.lab.at("b")?.run(&format!(
        "ipset create unwelcome hash:ip
         ipset add unwelcome {}
         iptables-legacy -A FORWARD -p tcp -m set --match-set unwelcome src -j REJECT
         nft add table inet host
         nft 'add chain inet host through {{ type filter hook forward priority -5; }}'
         nft add rule inet host through tcp dport 23 reject",
        pair.lab.ip("client")?
    ))?;
    Ok(pair)
}

/// What a trace of one refused call made of it.
struct Traced {
    verdict: Value,
    /// The node's rules, in the first snapshot.
    firewall: Value,
    stderr: String,
}

impl Traced {
    fn run_in(surroundings: &Surroundings, pair: &Pair) -> Result<Self> {
        let file = pair.file("b.podpath");
        let trace =
            surroundings.podpath().trace(pair.lab.at("b")?, &["-o", "json", "-w", &file, "--force"])?;
        let sport = pair.call(OPEN, Seen::Refused)?;
        let run = trace.stop()?.with_verdicts()?;
        let snapshot =
            records(&file)?.into_iter().find(|record| record["record"] == "snapshot").unwrap_or_default();
        Ok(Self {
            verdict: verdict(&run.json()?, sport)?.clone(),
            firewall: snapshot["firewall"].clone(),
            stderr: run.stderr,
        })
    }

    #[track_caller]
    fn assert_read_all(&self) {
        let mut sources: Vec<_> =
            list(&self.firewall["dumps"]).iter().filter_map(|dump| dump["source"].as_str()).collect();
        sources.sort_unstable();
        assert_eq!(sources, ["ipset", "iptables-legacy", "iptables-nft", "nftables"], "{}", self.stderr);
        assert!(self.verdict["rule"]["text"].to_string().contains("unwelcome"), "{:#}", self.verdict);
    }
}

#[test]
fn the_only_tools_are_in_kube_proxys_or_calico_nodes_container() -> Result<()> {
    let (pair, bare) = (guarded()?, Surroundings::container());
    let b = pair.lab.at("b")?;
    let alone = Traced::run_in(&bare, &pair)?;
    assert!(alone.verdict["rule"].is_null() && alone.verdict["outcome"] == "refused", "{:#}", alone.verdict);
    assert!(
        alone.stderr.contains("warning") && alone.stderr.contains("iptables-legacy-save"),
        "{}",
        alone.stderr
    );

    let _proxy = bare.clone().programs(&RULE_TOOLS[..2]).resident(b, "kube-proxy", &[])?;
    // Neither /proc nor /dev is needed where the tools are.
    let calico = bare.clone().programs(&RULE_TOOLS[2..]).emptying("/proc").emptying("/dev");
    let _calico = calico.resident(b, "calico-node", &["-felix"])?;
    Traced::run_in(&bare, &pair)?.assert_read_all();
    Ok(())
}

#[test]
fn a_debug_pod_uses_the_tools_under_host() -> Result<()> {
    Traced::run_in(&Surroundings::container().host_root(), &guarded()?)?.assert_read_all();
    Ok(())
}

/// An iptables-nft-save that runs these commands first.
fn wrapping(root: Surroundings, commands: &str) -> Surroundings {
    let script =
        format!("#!/bin/sh\n{commands}\nexec /usr/sbin/xtables-nft-multi iptables-nft-save \"$@\"\n");
    root.file("/usr/sbin/iptables-nft-save", &script)
        .after("chmod 755 $root/usr/sbin/iptables-nft-save; chmod 1777 $root/tmp")
}

#[test]
fn a_tool_that_cannot_read_the_rules_gives_way_to_one_that_can() -> Result<()> {
    let (pair, equipped) = (guarded()?, Surroundings::container().programs(&RULE_TOOLS));
    let _proxy = equipped.resident(pair.lab.at("b")?, "kube-proxy", &[])?;
    // Asked for its version, it claims to be the newest.
    let stale = "[ \"$1\" = --version ] && echo 'iptables-nft-save v9.9' || \
                 echo \"# Table \\`filter' is incompatible, use 'nft' tool.\"; exit 0";
    Traced::run_in(&wrapping(equipped, stale), &pair)?.assert_read_all();
    Ok(())
}

#[test]
fn a_borrowed_tool_gets_two_capabilities_and_none_of_podpaths_environment() -> Result<()> {
    let pair = guarded()?;
    let report_status =
        "while read -r line; do echo \"$line\"; done </proc/self/status >/tmp/self; export -p >>/tmp/self";
    let root = wrapping(Surroundings::container().programs(&RULE_TOOLS), report_status);
    let proxy = root.resident(pair.lab.at("b")?, "kube-proxy", &[])?;
    Traced::run_in(&Surroundings::container().after("export KUBECONFIG=/secret"), &pair)?.assert_read_all();
    let told = std::fs::read_to_string(proxy.path("/tmp/self"))?;
    for line in ["CapPrm:\t0000000000003000", "CapBnd:\t0000000000003000", "NoNewPrivs:\t1", "export PATH="] {
        assert!(told.contains(line), "no `{line}` in {told}");
    }
    assert!(!told.contains("KUBECONFIG"), "{told}");
    Ok(())
}

#[test]
fn no_tool_is_taken_from_a_process_that_does_not_administer_the_node() -> Result<()> {
    let pair = guarded()?;
    let (b, root) =
        (pair.lab.at("b")?, wrapping(Surroundings::container().programs(&RULE_TOOLS), ": >/tmp/ran"));
    let pretenders = [
        root.resident(pair.lab.at("web")?, "kube-proxy", &[])?,
        root.clone().unprivileged().resident(b, "kube-proxy", &[])?,
        root.clone().capabilities(&["net_raw"]).resident(b, "kube-proxy", &[])?,
    ];
    let traced = Traced::run_in(&Surroundings::container(), &pair)?;
    assert_eq!(list(&traced.firewall["dumps"]), [] as [Value; 0]);

    let real = root.resident(b, "kube-proxy", &[])?;
    Traced::run_in(&Surroundings::container(), &pair)?.assert_read_all();
    assert!(Path::new(&real.path("/tmp/ran")).exists());
    assert!(!pretenders.iter().any(|pretender| Path::new(&pretender.path("/tmp/ran")).exists()));
    Ok(())
}

#[test]
fn among_240_pods_the_last_ones_own_rule_is_named() -> Result<()> {
    let nodes = Cluster { backend: Backend::Nft, proxy: Proxy::None, ..Cluster::new(Wiring::FLANNEL) }
        .node("a")
        .node("b");
    let crowd = (0..239).fold(nodes, |cluster, number| cluster.pod(Pod::new(&format!("idle-{number}"), "b")));
    let pair = Pair::of(crowd.pod(Pod::new("client", "a")).pod(Pod::new("web", "b")))?;
    pair.lab.at("web")?.run("iptables-nft -A INPUT -p tcp -j REJECT")?;
    let traced = Traced::run_in(&Surroundings::host(), &pair)?;
    assert_eq!(traced.verdict["rule"]["chain"], "INPUT", "{:#}", traced.verdict);
    assert!(!traced.stderr.contains("pods"), "{}", traced.stderr);
    Ok(())
}
