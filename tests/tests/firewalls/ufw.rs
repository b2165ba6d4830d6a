//! ufw 0.36, with its default policies and with rules of the user's.

use anyhow::Result;
use podpath_lab::scenario::{A, B, C, CLIENT, Flow, STRANGER, from};
use podpath_lab::{Seen, Serve, Wiring};

use super::system::System;
use super::{KUBELET, SUPERVISOR, cluster, passes};

const ETCD: u16 = 2379;

const RULES: [&str; 6] = [
    "allow <tunnel.port>/udp",
    // The very matches of the fix: once as the denial itself, and once behind a wider denial.
    "deny proto tcp from <node-a> to <node-b> port 10250",
    "deny 9345/tcp",
    "allow proto tcp from <node-a> to <node-b> port 9345",
    "deny out 10250/tcp",
    "--force enable",
];

#[test]
fn default_policies_and_the_users_own_denials() -> Result<()> {
    let dropped = |flow: Flow| flow.dropped("firewall", B).fix_on(B).fix_says("ufw").fix_tested();
    let failed = [
        from(A).to(B, KUBELET),
        from(A).to(B, SUPERVISOR),
        from(A).to(B, ETCD),
        from(B).to(A, KUBELET),
        from(CLIENT),
    ];
    let strangers = [
        from(C).to(B, KUBELET),
        from(C).to(B, SUPERVISOR),
        from(C).to(B, ETCD),
        from(B).to(C, KUBELET),
        from(STRANGER),
    ];
    passes("bookworm", |root| {
        let scenario =
            cluster("ufw", Wiring::FLANNEL).serve(B, Serve::Tcp, ETCD).run(B, "<iptables> -F FLANNEL-FWD");
        let scenario = scenario.step(move |stage| {
            let system = System::new(&root, stage.lab.at(B)?)?;
            // The package's own script would have copied these.
            for file in ["before", "before6", "after", "after6", "user", "user6"] {
                let stock = root.join(format!("usr/share/ufw/iptables/{file}.rules"));
                system.write(&format!("etc/ufw/{file}.rules"), &std::fs::read_to_string(stock)?)?;
            }
            system.write("etc/ufw/ufw.conf", "ENABLED=no\nLOGLEVEL=low\n")?;
            for rule in RULES {
                system.run("ufw", &stage.fill(rule)?.split(' ').collect::<Vec<_>>())?;
            }
            stage.install(B, "ufw", move |arguments| system.run("ufw", arguments).map(drop));
            Ok(())
        });
        let scenario = failed.into_iter().fold(scenario, |scenario, flow| scenario.flow(dropped(flow)));
        strangers
            .into_iter()
            .fold(scenario, |scenario, flow| scenario.still_drops(flow.seeing(Seen::Timeout)))
    })
}
