//! `podpath doctor` on real nodes of the lab: each fault, and a healthy node that looks like it.

mod firewall;
mod names;
mod network;
mod recordings;
mod visibility;

use anyhow::Result;
use podpath_lab::{Backend, Calico, Cluster, Lab, Pod, Proxy, Wiring, policy};
use podpath_tests::pair::{Pair, list};
use podpath_tests::surroundings::Surroundings;
use serde_json::Value;

/// What doctor said of one node.
struct Checkup {
    json: Value,
    exit: Option<i32>,
}

impl Checkup {
    fn of(lab: &Lab, node: &str) -> Result<Self> {
        Self::amid(&Surroundings::host(), lab, node)
    }

    fn amid(surroundings: &Surroundings, lab: &Lab, node: &str) -> Result<Self> {
        let run = surroundings.podpath().run(Some(lab.at(node)?), &["doctor", "-o", "json"])?;
        Ok(Self { json: run.json()?, exit: run.status.code() })
    }

    fn status(&self, check: &str) -> &Value {
        &list(&self.json["checks"]).iter().find(|it| it["name"] == check).expect("such a check")["status"]
    }

    #[track_caller]
    fn assert_passed(&self, check: &str) {
        assert_eq!((self.exit, self.status(check).as_str()), (Some(0), Some("passed")), "{:#}", self.json);
    }

    /// Only this check failed, and its first finding's summary has all these words.
    #[track_caller]
    fn finding(&self, check: &str, words: &[&str]) -> &Value {
        let findings = list(&self.json["findings"]);
        assert_eq!((self.exit, self.status(check).as_str()), (Some(1), Some("failed")), "{:#}", self.json);
        assert!(findings.iter().all(|finding| finding["check"] == check), "{:#}", self.json);
        for word in words {
            assert!(text(&findings[0]["summary"]).contains(word), "no `{word}` in {:#}", self.json);
        }
        &findings[0]
    }

    /// Runs every fix that is a command.
    fn apply_fixes(&self, lab: &Lab, node: &str) -> Result<()> {
        let mut commands =
            list(&self.json["findings"]).iter().filter(|finding| finding["fix_node"].is_string());
        commands.try_for_each(|finding| lab.at(node)?.run(text(&finding["fix"])).map(drop))
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[test]
fn a_healthy_node_of_any_wiring_has_no_finding() -> Result<()> {
    for (wiring, calico, backend, proxy) in [
        (Wiring::CALICO, Calico::V3_27, Backend::Nft, Proxy::Iptables),
        (Wiring::CALICO, Calico::V3_32, Backend::Nftables, Proxy::Nftables),
        (Wiring::CANAL, Calico::V3_30, Backend::Legacy, Proxy::Iptables),
        (Wiring::FLANNEL, Calico::V3_27, Backend::Nft, Proxy::Iptables),
        (Wiring::DIRECT, Calico::V3_29, Backend::Nft, Proxy::Iptables),
    ] {
        // Under RKE2's CIS policies no pod may be reached from another namespace, and that is no fault.
        let cluster =
            Pair::cluster(wiring).node("c").pod(Pod::new("kube-system/addon", "b")).policies(policy::cis());
        let lab = Lab::up(Cluster { calico, backend, proxy, dual_stack: true, ..cluster })?;
        lab.at("b")?.run("sysctl net.ipv4.conf.all.rp_filter=1")?;
        let checkup = Checkup::of(&lab, "b")?;
        for check in ["forwarding", "reverse_path", "firewall", "conntrack"] {
            checkup.assert_passed(check);
        }
    }
    Ok(())
}

#[test]
fn a_cluster_of_one_node_has_no_finding() -> Result<()> {
    let lab = Lab::up(Cluster::new(Wiring::CALICO).node("a").pod(Pod::new("web", "a")))?;
    Checkup::of(&lab, "a")?.assert_passed("firewall");
    Ok(())
}

#[test]
fn the_json_keeps_to_the_published_schema() -> Result<()> {
    let lab = Pair::up()?.lab;
    lab.at("b")?.run("sysctl net.ipv4.ip_forward=0\niptables-legacy -A INPUT -p udp -j DROP")?;
    let blind = Checkup::amid(&Surroundings::host().unprivileged(), &lab, "a")?;
    let faulty = Checkup::of(&lab, "b")?;
    assert_eq!(list(&faulty.json["findings"]).len(), 2, "{:#}", faulty.json);
    podpath_tests::hold_to_schema("doctor", &[blind.json, faulty.json])
}

#[test]
fn the_text_gives_the_fault_first_and_fits_80_columns() -> Result<()> {
    let pair = Pair::up()?;
    pair.lab.at("b")?.run("sysctl net.ipv4.ip_forward=0")?;
    let run = Surroundings::host().hostname("b").podpath().run(Some(pair.lab.at("b")?), &["doctor"])?;
    let lines: Vec<&str> = run.stdout.lines().collect();
    assert!(lines[0].starts_with("b, kernel ") && lines[0].contains(": 1 fault found"), "{}", run.stdout);
    assert_eq!(lines[2], "✗ IPv4 forwarding is off: net.ipv4.ip_forward is 0.");
    assert!(lines.contains(&"  Fix   sysctl -w net.ipv4.ip_forward=1"), "{}", run.stdout);
    assert!(lines.iter().all(|line| line.chars().count() <= 80), "{}", run.stdout);
    Ok(())
}
