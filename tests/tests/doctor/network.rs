//! Forwarding, the reverse-path filter, the tunnel and conntrack.

use anyhow::Result;
use podpath_lab::{Client, Cluster, FABRIC, Family, Lab, Seen, Wiring};
use podpath_tests::pair::{OPEN, Pair};
use podpath_tests::surroundings::Surroundings;

use crate::{Checkup, text};

#[test]
fn forwarding_that_is_off_for_the_node_or_for_one_device() -> Result<()> {
    let pair = Pair::up()?;
    for (setting, word) in
        [("net.ipv4.ip_forward", "ip_forward"), ("net.ipv4.conf.vxlan/calico.forwarding", "vxlan.calico")]
    {
        pair.lab.at("b")?.sysctl(&[(setting, "0")])?;
        pair.call(OPEN, Seen::Timeout)?;
        let checkup = Checkup::of(&pair.lab, "b")?;
        assert_eq!(checkup.finding("forwarding", &[word])["cause"], "forwarding_disabled");
        checkup.apply_fixes(&pair.lab, "b")?;
        pair.call(OPEN, Seen::Answered)?;
        Checkup::of(&pair.lab, "b")?.assert_passed("forwarding");
    }
    Ok(())
}

#[test]
fn ipv6_forwarding_matters_only_with_ipv6_pods() -> Result<()> {
    for dual_stack in [true, false] {
        let lab = Lab::up(Cluster { dual_stack, ..Pair::cluster(Wiring::CALICO) })?;
        lab.at("b")?.run("sysctl net.ipv6.conf.all.forwarding=0")?;
        match dual_stack {
            true => drop(Checkup::of(&lab, "b")?.finding("forwarding", &["IPv6"])),
            false => Checkup::of(&lab, "b")?.assert_passed("forwarding"),
        }
    }
    Ok(())
}

/// Gives `b` a second NIC on a subnet of its own.
fn second_nic(lab: &Lab) -> Result<()> {
    let far = lab.at("b")?.path();
    lab.at(FABRIC)?.ip(&format!(
        "link add spare index 900 up type veth peer name eth1 netns {}\naddress add 192.168.7.1/24 dev spare\n",
        far.display()
    ))?;
    lab.at("b")?.ip("link set eth1 up\naddress add 192.168.7.2/24 dev eth1\n")?;
    lab.at("b")?.settle()
}

#[test]
fn strict_rp_filter_with_the_return_route_on_another_nic() -> Result<()> {
    let pair = Pair::up()?;
    let (lab, b) = (&pair.lab, pair.lab.at("b")?);
    second_nic(lab)?;
    b.run("sysctl net.ipv4.conf.all.rp_filter=1")?;
    Checkup::of(lab, "b")?.assert_passed("reverse_path");

    let block = lab.cluster.find_node("a")?.block[Family::V4];
    let client = lab.ip("client")?;
    assert!(block.contains(&client));
    for (stray, device) in [(lab.ip("a")?, "eth0"), (client, "vxlan.calico")] {
        b.ip(&format!("route add {stray} via 192.168.7.1 dev eth1\n"))?;
        pair.call(OPEN, Seen::Timeout)?;
        let checkup = Checkup::of(lab, "b")?;
        let finding = checkup.finding("reverse_path", &[&stray.to_string(), device, "eth1"]);

        // The greater of the two settings counts, so this device is now loose.
        b.sysctl(&[(format!("net/ipv4/conf/{device}/rp_filter"), "2")])?;
        Checkup::of(lab, "b")?.assert_passed("reverse_path");
        b.sysctl(&[(format!("net/ipv4/conf/{device}/rp_filter"), "0")])?;

        b.run(text(&finding["fix_commands"][0]["command"]))?;
        pair.call(OPEN, Seen::Answered)?;
    }
    Ok(())
}

#[test]
fn a_second_default_route_is_asymmetric_unless_a_rule_answers_by_it() -> Result<()> {
    let lab = Pair::up()?.lab;
    second_nic(&lab)?;
    lab.at("b")?
        .run("sysctl net.ipv4.conf.all.rp_filter=1\nip route add default via 192.168.7.1 metric 200")?;
    Checkup::of(&lab, "b")?.finding("reverse_path", &["arrive on eth1", "return route uses eth0"]);
    lab.at("b")?.ip("route add default via 192.168.7.1 table 7\nrule add from 192.168.7.2 table 7\n")?;
    Checkup::of(&lab, "b")?.assert_passed("reverse_path");
    Ok(())
}

#[test]
fn a_tunnel_that_is_one_byte_too_large_for_its_underlay() -> Result<()> {
    let lab = Lab::up(Pair::cluster(Wiring::CANAL))?;
    Checkup::of(&lab, "b")?.assert_passed("tunnel_mtu");
    lab.at("b")?.ip("link set eth0 mtu 1499\n")?;
    let checkup = Checkup::of(&lab, "b")?;
    let finding = checkup.finding("tunnel_mtu", &["flannel.1", "1450", "eth0", "1499"]);
    assert_eq!(finding["fix"], "ip link set dev flannel.1 mtu 1449");
    checkup.apply_fixes(&lab, "b")?;
    Checkup::of(&lab, "b")?.assert_passed("tunnel_mtu");
    Ok(())
}

#[test]
fn a_tunnel_with_no_peer_and_no_device_is_held_against_the_default_route() -> Result<()> {
    let lab = Pair::up()?.lab;
    lab.at("b")?.ip("link add early mtu 1450 up type vxlan id 7 dstport 4790\n")?;
    Checkup::of(&lab, "b")?.assert_passed("tunnel_mtu");
    lab.at("b")?.ip("link set early mtu 1500\n")?;
    Checkup::of(&lab, "b")?.finding("tunnel_mtu", &["early", "eth0"]);
    Ok(())
}

#[test]
fn a_tunnel_that_is_down_but_not_one_that_was_never_used() -> Result<()> {
    let lab = Pair::up()?.lab;
    lab.at("b")?.ip("link add unused type vxlan id 7 dstport 4790\n")?;
    Checkup::of(&lab, "b")?.assert_passed("tunnel_up");
    lab.at("b")?.ip("link set vxlan.calico down\n")?;
    Checkup::of(&lab, "b")?.finding("tunnel_up", &["vxlan.calico"]);
    Ok(())
}

/// The entries are real. The limit holds for the whole machine, so doctor is only shown a lower one.
#[test]
fn conntrack_that_is_nearly_full_but_not_half_full() -> Result<()> {
    let lab = Pair::up()?.lab;
    for port in 1..=90 {
        Client::one_way((lab.ip("b")?, port)).run(lab.at("b")?)?;
    }
    let limited = |limit| Surroundings::host().covering("/proc/sys/net/netfilter/nf_conntrack_max", limit);
    Checkup::amid(&limited("180"), &lab, "b")?.assert_passed("conntrack");
    let checkup = Checkup::amid(&limited("100"), &lab, "b")?;
    assert_eq!(checkup.finding("conntrack", &["90 of 100"])["cause"], "conntrack_full");
    Ok(())
}
