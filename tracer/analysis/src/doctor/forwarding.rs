//! Forwarding that is off: for the whole node, or on one of the devices that pod traffic arrives on.

use super::{CheckResult, Facts, fault};
use crate::diagnose::Cause;
use crate::diagnose::forwarding::{PERSISTENCE_NOTE, switched_off};
use crate::prose;
use crate::{Command, Fix, Location};
use podpath_recording::{Link, NextHop, Section, Snapshot};

const IPV4: &str = "net.ipv4.ip_forward";
const IPV6: &str = "net.ipv6.conf.all.forwarding";

pub fn check(facts: &Facts) -> CheckResult {
    let node = &facts.snapshot;
    if node.sysctl(IPV4).is_none() {
        return match node.has(Section::Sysctls) {
            true => CheckResult::Unknown(format!("{IPV4} can't be read.")),
            false => CheckResult::unread(Section::Sysctls),
        };
    }
    let pod_network = facts.pod_network();
    let ipv6 = pod_network.iter().any(|range| range.addr().is_ipv6());
    let ipv4 = !ipv6 || pod_network.iter().any(|range| range.addr().is_ipv4());
    let finding = |summary: String, settings: &[String]| {
        let assignments = settings.iter().map(|name| format!("{name}=1"));
        let enable = Command::new(["sysctl", "-w"]).args(assignments);
        fault(Cause::ForwardingDisabled, summary)
            .because("Packets between pods and other nodes are dropped.")
            .fix(Fix::command(Location::node(&facts.node), enable).with_note(PERSISTENCE_NOTE))
    };
    let mut findings = Vec::new();
    for (needed, family, setting) in [(ipv4, "IPv4", IPV4), (ipv6, "IPv6", IPV6)] {
        if needed && node.sysctl(setting) == Some(0) {
            findings.push(finding(format!("{family} forwarding is off: {setting} is 0"), &[setting.into()]));
        }
    }
    let inputs =
        node.links.iter().filter(|link| receives_pod_traffic(node, link)).map(|link| link.name.as_str());
    let (off, settings): (Vec<&str>, Vec<String>) =
        inputs.filter_map(|device| Some((device, switched_off(node, false, device)?))).unzip();
    if ipv4 && node.sysctl(IPV4) != Some(0) && !off.is_empty() {
        findings.push(finding(
            format!("IPv4 forwarding is off on {}, although {IPV4} is 1", prose::list(&off, 3)),
            &settings,
        ));
    }
    let families = [(ipv4, "IPv4"), (ipv6, "IPv6")].into_iter().filter(|&(needed, _)| needed);
    let families: Vec<&str> = families.map(|(_, family)| family).collect();
    CheckResult::Passed(format!("The node forwards {}.", families.join(" and "))).found_or(findings)
}

fn receives_pod_traffic(node: &Snapshot, link: &Link) -> bool {
    let mut routes = node.routes.iter().filter(|route| route.destination.addr().is_ipv4());
    let leads_on = |hop: &NextHop| {
        hop.device == link.index
            && (hop.gateway.is_some() || link.tunnel.is_some() || link.leads_to_pods(node))
    };
    routes.any(|route| route.next_hops.iter().any(leads_on))
}
