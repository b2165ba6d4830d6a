//! Rules that stop the tunnel, port 10250 or the pods. Each test first shows that real packets are stopped.

use anyhow::Result;
use podpath_lab::{Client, Cluster, Lab, Pod, Protocol, Seen, Serve, Wiring, policy};
use podpath_tests::pair::{OPEN, Pair};
use podpath_tests::surroundings::Surroundings;

use crate::{Checkup, text};

const KUBELET: u16 = 10250;

fn call(lab: &Lab, from: &str, to: &str, expected: Seen) -> Result<()> {
    assert_eq!(Client::tcp((lab.ip(to)?, KUBELET)).awaiting(expected).run(lab.at(from)?)?.seen, expected);
    Ok(())
}

#[test]
fn a_rule_of_any_backend_that_drops_the_tunnel() -> Result<()> {
    let native = "nft add table inet host\n\
                  nft 'add chain inet host in { type filter hook input priority 10; }'\n\
                  nft add rule inet host in udp dport 8472 drop";
    for (rule, backend, way) in [
        ("iptables-legacy -A INPUT -p udp --dport 8472 -j DROP", "iptables-legacy", "from"),
        ("iptables-nft -t mangle -I POSTROUTING -p udp --dport 8472 -j DROP", "iptables-nft", "to"),
        (native, "nftables", "from"),
    ] {
        let pair = Pair::of(Pair::cluster(Wiring::CANAL))?;
        let lab = &pair.lab;
        // Calico's port is not this cluster's.
        lab.at("b")?.run("iptables-nft -t raw -I PREROUTING -p udp --dport 4789 -j DROP")?;
        Checkup::of(lab, "b")?.assert_passed("firewall");

        lab.at("b")?.run(rule)?;
        pair.call(OPEN, Seen::Timeout)?;
        let checkup = Checkup::of(lab, "b")?;
        let finding =
            checkup.finding("firewall", &["flannel.1", "UDP 8472", &format!("{way} {}", lab.ip("a")?)]);
        assert_eq!(finding["rule"]["backend"], backend);
        checkup.apply_fixes(lab, "b")?;
        pair.call(OPEN, Seen::Answered)?;
        Checkup::of(lab, "b")?.assert_passed("firewall");
    }
    Ok(())
}

#[test]
fn port_10250_that_is_closed_to_a_node_but_not_one_closed_to_strangers() -> Result<()> {
    let lab = Lab::up(Pair::cluster(Wiring::CALICO).node("c"))?;
    let _kubelet = lab.serve("b", Serve::Tcp, KUBELET)?;
    let (a, c) = (lab.ip("a")?, lab.ip("c")?);
    lab.at("b")?.run(&format!(
        "iptables-legacy -A INPUT -i eth0 -s {a},{c} -p tcp --dport 10250 -j ACCEPT
         iptables-legacy -A INPUT -i eth0 -p tcp --dport 10250 -j REJECT"
    ))?;
    Checkup::of(&lab, "b")?.assert_passed("firewall");

    lab.at("b")?.run("iptables-legacy -D INPUT 2")?;
    call(&lab, "c", "b", Seen::Refused)?;
    let checkup = Checkup::of(&lab, "b")?;
    let finding = checkup.finding("firewall", &["rejects TCP 10250", &format!("from {c}.")]);
    assert_eq!((&finding["rule"]["chain"], &finding["rule"]["index"]), (&"INPUT".into(), &2.into()));
    checkup.apply_fixes(&lab, "b")?;
    call(&lab, "c", "b", Seen::Answered)
}

#[test]
fn a_servers_ports_count_only_where_it_listens() -> Result<()> {
    let lab = Pair::up()?.lab;
    let ports = [6443, 9345, 2379, 2380];
    lab.at("b")?
        .run("iptables-legacy -A INPUT -p tcp -m multiport --dports 6443,9345,2379,2380 -j REJECT")?;
    Checkup::of(&lab, "b")?.assert_passed("firewall");

    let _servers = ports.map(|port| lab.serve("b", Serve::Tcp, port).expect("a free port"));
    let connect = |port, expected| -> Result<()> {
        assert_eq!(Client::tcp((lab.ip("b")?, port)).awaiting(expected).run(lab.at("a")?)?.seen, expected);
        Ok(())
    };
    connect(6443, Seen::Refused)?;
    let checkup = Checkup::of(&lab, "b")?;
    checkup.finding("firewall", &["TCP 6443", "TCP 9345"]);
    checkup.apply_fixes(&lab, "b")?;
    ports.into_iter().try_for_each(|port| connect(port, Seen::Answered))?;
    Checkup::of(&lab, "b")?.assert_passed("firewall");
    Ok(())
}

#[test]
fn many_blocked_nodes_are_all_counted_and_get_one_fix_for_their_range() -> Result<()> {
    let pair = Pair::of(Pair::cluster(Wiring::FLANNEL))?;
    let (lab, node) = (&pair.lab, pair.lab.at("b")?);
    let entry = |n: u16| {
        let [high, low] = n.to_be_bytes();
        format!("fdb add 02:00:00:00:{high:02x}:{low:02x} dev flannel.1 dst 172.31.{}.{low} self\n", 8 + high)
    };
    node.feed("bridge", &["-batch", "-"], &(1..=300).map(entry).collect::<String>())?;
    node.run("iptables-nft -A INPUT -p udp --dport 8472 -j DROP")?;
    pair.call(OPEN, Seen::Timeout)?;
    let checkup = Checkup::of(lab, "b")?;
    let fix = text(&checkup.finding("firewall", &["from 301 nodes"])["fix"]);
    assert!(fix.contains(" 172.31.0.0/20 ") && !fix.contains("&&"), "{fix}");
    checkup.apply_fixes(lab, "b")?;
    pair.call(OPEN, Seen::Answered)?;
    Checkup::of(lab, "b")?.assert_passed("firewall");
    Ok(())
}

#[test]
fn a_forward_policy_that_drops_what_calico_accepts() -> Result<()> {
    let pair = Pair::up()?;
    // Calico's own table accepts the pods' packets before its policy is reached.
    pair.lab.at("b")?.run("iptables-nft -P FORWARD DROP")?;
    pair.call(OPEN, Seen::Answered)?;
    Checkup::of(&pair.lab, "b")?.assert_passed("firewall");

    pair.lab.at("b")?.run("iptables-legacy -P FORWARD DROP")?;
    pair.call(OPEN, Seen::Timeout)?;
    let checkup = Checkup::of(&pair.lab, "b")?;
    let rule = &checkup.finding("firewall", &["forwards"])["rule"];
    assert!(rule["backend"] == "iptables-legacy" && rule["index"].is_null(), "{rule}");
    checkup.apply_fixes(&pair.lab, "b")?;
    pair.call(OPEN, Seen::Answered).map(drop)
}

#[test]
fn the_cis_policy_that_shuts_other_nodes_out_of_metrics_server() -> Result<()> {
    let pod = Pod::new("kube-system/rke2-metrics-server", "b").port("https", Protocol::Tcp, KUBELET);
    let mut lab = Lab::up(Pair::cluster(Wiring::CALICO).pod(pod).policies(policy::cis()))?;
    let _server = lab.serve("rke2-metrics-server", Serve::Tcp, KUBELET)?;
    call(&lab, "a", "rke2-metrics-server", Seen::Timeout)?;
    let checkup = Checkup::of(&lab, "b")?;
    let finding =
        checkup.finding("firewall", &["NetworkPolicy", &lab.ip("rke2-metrics-server")?.to_string()]);
    assert_eq!(finding["cause"], "network_policy");

    lab.cluster.policies.push(policy::cis_metrics_server());
    lab.sync()?;
    call(&lab, "a", "rke2-metrics-server", Seen::Answered)?;
    Checkup::of(&lab, "b")?.assert_passed("firewall");
    Ok(())
}

#[test]
fn a_node_that_knows_no_other_yet_is_judged_by_its_subnet() -> Result<()> {
    let lab = Lab::up(Cluster::new(Wiring::FLANNEL).node("a"))?;
    lab.at("a")?.run("iptables-nft -A INPUT -p udp --dport 8472 -j DROP")?;
    let checkup = Checkup::of(&lab, "a")?;
    let fix = text(&checkup.finding("firewall", &["UDP 8472", "subnet"])["fix"]);
    assert!(fix.contains(" 172.31.1.0/24 "), "{fix}");
    let neighbour = lab.ip("a")?.to_string() + "1";
    lab.at("a")?.run(&format!("iptables-nft -I INPUT -s {neighbour} -j ACCEPT"))?;
    Checkup::of(&lab, "a")?.assert_passed("firewall");
    Ok(())
}

#[test]
fn what_cannot_be_decided_or_read_is_neither_passed_nor_failed() -> Result<()> {
    let lab = Pair::up()?.lab;
    let toolless = Checkup::amid(&Surroundings::container(), &lab, "b")?;
    lab.at("b")?
        .run("iptables-legacy -A INPUT -p udp -m statistic --mode random --probability 0.5 -j DROP")?;
    for (checkup, word) in [(toolless, "iptables-nft-save"), (Checkup::of(&lab, "b")?, "at random")] {
        assert_eq!(
            (checkup.exit, checkup.status("firewall").as_str()),
            (Some(3), Some("unknown")),
            "{:#}",
            checkup.json
        );
        let checks = podpath_tests::pair::list(&checkup.json["checks"]);
        assert!(checks.iter().any(|check| text(&check["summary"]).contains(word)), "{:#}", checkup.json);
    }
    Ok(())
}
