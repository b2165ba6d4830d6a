//! Bundles of the lab's nodes, made by the real tools. The oracle is `doctor` on recordings of the same nodes.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use podpath_lab::scenarios::founding::{METRICS, PORT, SERVERS, rke2};
use podpath_lab::{Backend, Client, Cluster, Lab, Pod, Protocol, Seen, Serve, Service, Wiring};
use podpath_tests::collectors::{Collector, Shell};
use podpath_tests::pair::{OPEN, Pair, list, plain};
use serde_json::Value;

use crate::{doctor, findings, missing, run, status, text};

const NODES: [&str; 3] = ["a", "b", "c"];

fn bundles(lab: &Lab, collector: Collector, nodes: &[&str], host: Backend) -> Result<Vec<OsString>> {
    let folder = tempfile::tempdir_in(lab.scratch().path())?.keep();
    let collect = |node: &&str| collector.collect(lab, node, host, &folder).map(OsString::from);
    let mut paths = nodes.iter().map(collect).collect::<Result<Vec<_>>>()?;
    paths.dedup();
    Ok(paths)
}

fn with_objects(lab: &Lab, mut paths: Vec<OsString>) -> Result<Vec<OsString>> {
    paths.extend(["--objects".into(), lab.write_objects()?.into()]);
    Ok(paths)
}

fn by_recordings(lab: &Lab) -> Result<Value> {
    let files = lab.record(&plain(), &NODES, &[""; 0])?.stop()?;
    doctor(&with_objects(lab, files.into_iter().map(PathBuf::into_os_string).collect())?)
}

fn three_nodes(wiring: Wiring, backend: Backend) -> Result<Pair> {
    let cluster = Pair::cluster(wiring).node("c").pod(Pod::new("other", "c"));
    Pair::of(Cluster { backend, ..cluster.service(Service::new("web", Protocol::Tcp, 80, OPEN)) })
}

#[test]
fn no_collectors_bundles_of_a_healthy_cluster_have_a_finding() -> Result<()> {
    for (wiring, backend, host) in [
        (Wiring::CALICO, Backend::Nft, Backend::Nft),
        (Wiring::CALICO, Backend::Nft, Backend::Legacy),
        (Wiring::CANAL, Backend::Legacy, Backend::Nft),
        (Wiring::FLANNEL, Backend::Legacy, Backend::Legacy),
    ] {
        let pair = three_nodes(wiring, backend)?;
        pair.call(OPEN, Seen::Answered)?;
        for collector in Collector::ALL {
            let paths = bundles(&pair.lab, collector, &NODES, host)?;
            for checkup in [doctor(&paths)?, doctor(&with_objects(&pair.lab, paths)?)?] {
                assert_eq!(
                    findings(&checkup),
                    [""; 0],
                    "{collector:?} with {backend:?} and {host:?}: {checkup:#}"
                );
                assert_eq!(list(&checkup["nodes"]).len(), NODES.len(), "{checkup:#}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_bundle_gives_the_finding_of_a_recording_or_says_what_it_lacks() -> Result<()> {
    use Collector::{CalicoCluster, CalicoNode, Rancher, Sos, Supportconfig};
    let faults: [(&str, bool, &[Collector]); 5] = [
        ("iptables-nft -I INPUT -p udp --dport 8472 -j DROP", true, &Collector::ALL),
        ("sysctl net.ipv4.ip_forward=0", true, &[Rancher, Supportconfig, Sos]),
        (
            "ip link set flannel.1 address 02:00:00:00:00:07",
            true,
            &[Rancher, Supportconfig, CalicoCluster, Sos],
        ),
        ("ip link set flannel.1 down", true, &[Rancher, Supportconfig, CalicoNode, CalicoCluster, Sos]),
        ("ip link set eth0 mtu 1400", false, &Collector::ALL),
    ];
    for (fault, stops_handshakes, finders) in faults {
        let pair = three_nodes(Wiring::CANAL, Backend::Nft)?;
        pair.lab.at("b")?.run(fault)?;
        if stops_handshakes {
            pair.call(OPEN, Seen::Timeout)?;
        }
        let truth = by_recordings(&pair.lab)?;
        assert_ne!(findings(&truth), [""; 0], "{fault}");
        for collector in Collector::ALL {
            let checkup =
                doctor(&with_objects(&pair.lab, bundles(&pair.lab, collector, &NODES, Backend::Nft)?)?)?;
            if finders.contains(&collector) {
                assert_eq!(
                    findings(&checkup),
                    findings(&truth),
                    "{collector:?} after `{fault}`: {checkup:#}"
                );
                continue;
            }
            assert!(findings(&checkup).iter().all(|it| findings(&truth).contains(it)), "{checkup:#}");
            let check = text(&truth["findings"][0]["check"]);
            assert_eq!(status(&checkup, check), "unknown", "{collector:?} after `{fault}`: {checkup:#}");
            assert!(list(&checkup["missing"]).iter().any(|it| list(&it["checks"]).contains(&check.into())));
        }
    }
    Ok(())
}

#[test]
fn the_line_that_doctor_prints_supplies_all_that_a_bundle_lacks() -> Result<()> {
    let pair = three_nodes(Wiring::CALICO, Backend::Nft)?;
    let lab = &pair.lab;
    for collector in Collector::ALL {
        let mut paths = with_objects(lab, bundles(lab, collector, &NODES, Backend::Nft)?)?;
        let first = run("doctor", &paths)?;
        assert_eq!(first.status.code(), Some(3), "{first:?}");
        let line = first.stdout.lines().find_map(|line| line.strip_prefix("  sudo ")).context("no line")?;
        let folder = tempfile::tempdir()?;
        for node in NODES {
            Shell { lab, node, host: Backend::Nft }
                .run(&format!("cd {}; {line}", folder.path().display()))?;
        }
        paths.extend(fs::read_dir(&folder)?.flatten().map(|file| file.path().into()));
        let second = run("doctor -o json", &paths)?;
        assert_eq!(
            (second.status.code(), missing(&second.json()?)),
            (Some(0), vec![]),
            "{collector:?}: {second:?}"
        );
        assert_eq!(list(&second.json()?["nodes"]).len(), NODES.len());
    }
    Ok(())
}

#[test]
fn the_founding_incident_is_found_without_the_ipsets() -> Result<()> {
    for backend in [Backend::Legacy, Backend::Nft] {
        let mut lab = Lab::up(Cluster { backend, ..rke2(Cluster::new(Wiring::CALICO)) })?;
        let _server = lab.serve(METRICS, Serve::Tcp, PORT)?;
        let client = Client::tcp((lab.ip(METRICS)?, PORT)).awaiting(Seen::Timeout);
        assert_eq!(client.run(lab.at(SERVERS[1])?)?.seen, Seen::Timeout);
        let paths = bundles(&lab, Collector::Rancher, &SERVERS[..1], backend)?;
        let alone = doctor(&paths)?;
        assert_eq!((findings(&alone), status(&alone, "firewall")), (vec![], "unknown"), "{alone:#}");
        assert!(missing(&alone).contains(&"ipset save"), "{alone:#}");

        let checkup = doctor(&with_objects(&lab, paths)?)?;
        let [finding] = list(&checkup["findings"]) else { panic!("{checkup:#}") };
        assert_eq!((text(&finding["cause"]), text(&finding["node"])), ("network_policy", SERVERS[0]));
        assert_eq!(finding["policies"][0], "kube-system/default-network-policy");
        let command =
            text(&finding["fix_commands"][0]["command"]).strip_prefix("podpath ").context("no command")?;
        let fix = run(command, &[""; 0])?.stdout;
        podpath_tests::hold_to_schema("doctor", &[alone, checkup])?;

        lab.apply(&fix)?;
        for server in SERVERS {
            assert_eq!(
                Client::tcp((lab.ip(METRICS)?, PORT)).run(lab.at(server)?)?.seen,
                Seen::Answered,
                "{fix}"
            );
        }
        let fixed = doctor(&with_objects(&lab, bundles(&lab, Collector::Rancher, &SERVERS[..1], backend)?)?)?;
        assert_eq!(findings(&fixed), [""; 0], "{fixed:#}");
    }
    Ok(())
}

#[test]
fn cluster_diags_bring_their_objects_and_explain_asks_about_one_node() -> Result<()> {
    let lab = Lab::up(rke2(Cluster::new(Wiring::CALICO)))?;
    let paths = bundles(&lab, Collector::CalicoCluster, &SERVERS, Backend::Nft)?;
    let kubernetes = PathBuf::from(&paths[0]).join("cluster/kubernetes");
    fs::create_dir_all(&kubernetes)?;
    fs::copy(lab.write_objects()?, kubernetes.join("pods.yaml"))?;
    fs::write(
        kubernetes.join("adminnetworkpolicies.yaml"),
        "error: the server doesn't have a resource type\n",
    )?;

    let tunnel = lab.at(SERVERS[1])?.run(&format!("ip route get {}", lab.ip(METRICS)?))?;
    let tunnel = tunnel.split(' ').skip_while(|word| *word != "src").nth(1).context("no source")?;
    let question = format!("explain --from {tunnel} --to {}:{PORT} -o json", lab.ip(METRICS)?);
    podpath_tests::pair::assert_refused(
        &run(&format!("{question} --bundle"), &paths)?,
        &["--node", SERVERS[2]],
    );
    let answer = run(&format!("{question} --node {} --bundle", SERVERS[0]), &paths)?;
    assert_eq!((answer.status.code(), answer.stderr.as_str()), (Some(1), ""));
    assert_eq!(answer.json()?["policies"][0], "kube-system/default-network-policy");
    let fix = run(&format!("{} --node {} --bundle", question.replace("json", "fix"), SERVERS[0]), &paths)?;
    assert!(fix.stdout.contains("kind: NetworkPolicy"), "{fix:?}");
    Ok(())
}
