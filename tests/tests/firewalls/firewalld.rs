//! firewalld 0.9, 1.3 and 2.3, each with both of its backends.

use std::path::PathBuf;

use anyhow::Result;
use podpath_lab::scenario::{A, B, C, CLIENT, Flow, STRANGER, Scenario, WEB, from};
use podpath_lab::{Seen, Serve, Wiring};

use super::system::System;
use super::{KUBELET, SUPERVISOR, cluster, passes};

const BUS: &str = r#"<busconfig><listen>unix:path=/run/dbus/system_bus_socket</listen><auth>EXTERNAL</auth>
<policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy></busconfig>"#;

/// Starts firewalld on node B with these files, in which `[` and `]` stand for XML's brackets, and then calls
/// `firewall-cmd` with each of the options.
fn start(
    scenario: Scenario,
    root: PathBuf,
    backend: &'static str,
    files: Vec<(&'static str, String)>,
    options: &'static [&str],
) -> Scenario {
    scenario.step(move |stage| {
        let mut system = System::new(&root, stage.lab.at(B)?)?;
        system.write("etc/bus.conf", BUS)?;
        let stock = std::fs::read_to_string(system.path("etc/firewalld/firewalld.conf"))?;
        let settings = stock.replace("FirewallBackend=nftables", &format!("FirewallBackend={backend}"));
        system.write("etc/firewalld/firewalld.conf", &settings)?;
        for (name, text) in &files {
            system.write(
                &format!("etc/firewalld/{name}.xml"),
                &stage.fill(text)?.replace('[', "<").replace(']', ">"),
            )?;
        }
        let bus = ["--config-file=/etc/bus.conf", "--nofork"];
        system.start("dbus-daemon", &bus, |system| system.path("run/dbus/system_bus_socket").exists())?;
        system.start("firewalld", &["--nofork", "--nopid"], is_running)?;
        options.iter().try_for_each(|option| system.run("firewall-cmd", &[option]).map(drop))?;
        stage.install(B, "firewall-cmd", move |arguments| system.run("firewall-cmd", arguments).map(drop));
        Ok(())
    })
}

/// `firewall-cmd --state` would cost a start of Python each time.
fn is_running(system: &System) -> bool {
    let question = "--system --print-reply --dest=org.fedoraproject.FirewallD1 /org/fedoraproject/FirewallD1 \
                    org.freedesktop.DBus.Properties.Get string:org.fedoraproject.FirewallD1 string:state";
    system
        .run("dbus-send", &question.split(' ').collect::<Vec<_>>())
        .is_ok_and(|state| state.contains("RUNNING"))
}

/// A policy that drops one port, and leaves the rest to the zones.
fn policy(ingress: &str, egress: &str, port: u16) -> String {
    format!(
        r#"[policy target="CONTINUE"][ingress-zone name="{ingress}"/][egress-zone name="{egress}"/]
        [rule][port port="{port}" protocol="tcp"/][drop/][/rule][/policy]"#
    )
}

fn fixed(flow: Flow) -> Flow {
    flow.fix_on(B).fix_tested().says("firewalld")
}

/// A zone, a policy for each direction, and forwarding from a pod that is a source of another zone.
fn zones_and_policies(release: &str, backend: &'static str) -> Result<()> {
    let files = vec![
        ("zones/work", r#"[zone target="DROP"][interface name="<node-b.nic>"/][port port="<tunnel.port>" protocol="udp"/][/zone]"#.into()),
        ("zones/internal", r#"[zone target="DROP"][source address="<client>"/][source address="<stranger>"/][/zone]"#.into()),
        ("policies/guard", policy("ANY", "HOST", SUPERVISOR)),
        ("policies/outbound", policy("HOST", "ANY", KUBELET)),
    ];
    let dropped = |flow: Flow| fixed(flow.dropped("firewall", B));
    let strangers = [
        from(C).to(B, KUBELET),
        from(C).to(B, SUPERVISOR),
        from(B).to(C, KUBELET),
        from(STRANGER),
        from(CLIENT).to("<node-b.tunnel>", KUBELET),
    ];
    passes(release, |root| {
        let scenario =
            start(cluster(&format!("{release}-{backend}"), Wiring::FLANNEL), root, backend, files, &[])
                .flow(dropped(from(A).to(B, KUBELET)).fix_says("zone work"))
                .flow(dropped(from(A).to(B, SUPERVISOR)).fix_says("policy guard"))
                .flow(dropped(from(B).to(A, KUBELET)).fix_says("policy outbound"))
                .flow(dropped(from(CLIENT)).says("zone internal"));
        strangers
            .into_iter()
            .fold(scenario, |scenario, flow| scenario.still_drops(flow.seeing(Seen::Timeout)))
    })
}

fn panic_mode(release: &str, backend: &'static str) -> Result<()> {
    let files = vec![("zones/public", r#"[zone][port port="10250" protocol="tcp"/][/zone]"#.into())];
    passes(release, |root| {
        start(cluster(&format!("panic-{backend}"), Wiring::FLANNEL), root, backend, files, &["--panic-on"])
            .flow(fixed(from(A).to(B, KUBELET).dropped("firewall", B)).summary_says("panic mode"))
    })
}

#[test]
fn version_0_9_with_nftables() -> Result<()> {
    zones_and_policies("bullseye", "nftables")
}

#[test]
fn version_0_9_with_iptables() -> Result<()> {
    zones_and_policies("bullseye", "iptables")
}

#[test]
fn version_1_3_with_nftables() -> Result<()> {
    zones_and_policies("bookworm", "nftables")
}

#[test]
fn version_1_3_with_iptables() -> Result<()> {
    zones_and_policies("bookworm", "iptables")
}

#[test]
fn version_2_3_with_nftables() -> Result<()> {
    zones_and_policies("trixie", "nftables")
}

#[test]
fn version_2_3_with_iptables() -> Result<()> {
    zones_and_policies("trixie", "iptables")
}

#[test]
fn panic_mode_with_nftables() -> Result<()> {
    panic_mode("trixie", "nftables")
}

#[test]
fn panic_mode_with_iptables() -> Result<()> {
    panic_mode("bookworm", "iptables")
}

/// As it is installed, it rejects the tunnel's packet, and would then reject the packet inside.
#[test]
fn stock_settings_under_canal() -> Result<()> {
    passes("trixie", |root| {
        let both = from(CLIENT).dropped("firewall", B).has("/verdict/next_obstacles/0/rule/hook", "forward");
        start(cluster("canal", Wiring::CANAL), root, "nftables", Vec::new(), &[])
            .serve(CLIENT, Serve::Tcp, KUBELET)
            .flow(fixed(both).says("turn firewalld off under Canal"))
            .still_drops(from(STRANGER).seeing(Seen::Unreachable))
            .still_drops(from(CLIENT).to("<node-b.tunnel>", KUBELET).seeing(Seen::Unreachable))
            .still_drops(from(WEB).to(CLIENT, KUBELET).seeing(Seen::Refused))
    })
}
