//! The flags that say what to trace.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use ipnet::IpNet;

use podpath_analysis::kubernetes::Reference;
use podpath_recording::{Filter, Proto, Target};

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "What to trace (default: the pod ranges, and TCP port 10250)")]
pub struct Selectors {
    /// Connections to this address or range; IPv6 with a port is [ADDR]:PORT
    #[arg(long, value_name = "ADDR|CIDR[:PORT]", value_parser = target)]
    to: Vec<Target>,

    /// Connections from this address or range
    #[arg(long, value_name = "ADDR|CIDR", value_parser = source)]
    from: Vec<IpNet>,

    /// Connections of this pod, which runs on this node or is in --objects
    #[arg(long, value_name = "NS/NAME", value_parser = pod)]
    pub pod: Vec<Reference>,

    /// Connections with this port at either end
    #[arg(long, value_name = "N", value_parser = port)]
    port: Vec<u16>,

    /// Connections of this protocol; icmp includes ICMPv6
    #[arg(long, value_enum, ignore_case = true)]
    proto: Vec<Protocol>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Protocol {
    Tcp,
    Udp,
    Icmp,
}

impl Selectors {
    /// Refuses flags that no packet could match together.
    pub fn check(&self) -> Result<()> {
        let needs_port =
            !self.port.is_empty() || !self.to.is_empty() && self.to.iter().all(|to| to.port.is_some());
        let is_icmp = !self.proto.is_empty() && self.proto.iter().all(|&proto| proto == Protocol::Icmp);
        ensure!(!(is_icmp && needs_port), "ICMP has no ports, so nothing could match; leave the port out");
        let is_v4 = |net: &IpNet| net.addr().is_ipv4();
        let mut to = self.to.iter().filter_map(|to| to.net);
        ensure!(
            self.to.is_empty()
                || !self.pod.is_empty()
                || self.from.is_empty()
                || to.any(|to| self.from.iter().any(|from| is_v4(from) == is_v4(&to))),
            "one of --from and --to is IPv4 and the other IPv6, so nothing could match; use one family"
        );
        Ok(())
    }

    /// Only the node knows a pod's addresses.
    pub fn without_pods(&self) -> Filter {
        let proto = |proto: &Protocol| match proto {
            Protocol::Tcp => Proto::TCP,
            Protocol::Udp => Proto::UDP,
            Protocol::Icmp => Proto::ICMP,
        };
        Filter {
            to: self.to.clone(),
            from: self.from.clone(),
            ports: self.port.clone(),
            protos: self.proto.iter().map(proto).collect(),
            vxlan_ports: Vec::new(),
        }
    }
}

/// A workload's name is taken too.
fn pod(text: &str) -> Result<Reference, String> {
    let reference = if text.matches('/').count() == 1 { format!("pod/{text}").parse() } else { text.parse() };
    let workload = reference.ok().filter(|it| matches!(it, Reference::Workload(_)));
    workload.ok_or_else(|| "give the pod's namespace and name, as in shop/web-1".into())
}

fn net(text: &str) -> Option<IpNet> {
    let text = text.strip_prefix('[').and_then(|inner| inner.strip_suffix(']')).unwrap_or(text);
    let address = text.parse::<IpAddr>().map(|address| address.to_canonical().into());
    address.or_else(|_| text.parse().map(|net: IpNet| net.trunc())).ok()
}

fn port(text: &str) -> Result<u16, String> {
    text.parse().ok().filter(|&port| port != 0).ok_or_else(|| "a port is a number from 1 to 65535".into())
}

fn source(text: &str) -> Result<IpNet, String> {
    net(text).ok_or_else(|| {
        "give an address or a range, as in 10.42.0.7 or 10.42.0.0/16. Names are not looked up, and a port goes \
         in --port"
            .into()
    })
}

fn target(text: &str) -> Result<Target, String> {
    if let Some(net) = net(text) {
        return Ok(Target { net: Some(net), ..Target::default() });
    }
    let is_whole = |host: &str| !host.contains(':') || host.ends_with(']') || host.contains('/');
    match text.rsplit_once(':').and_then(|(host, port)| Some((net(host).filter(|_| is_whole(host))?, port))) {
        Some((net, number)) => Ok(Target { net: Some(net), port: Some(port(number)?), proto: None }),
        None => {
            Err("give an address or a range, with or without a port, as in 10.42.0.7:10250, 10.42.0.0/16 \
                     or [fd00::7]:53. Names are not looked up"
                .into())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_an_address_or_a_range_with_or_without_a_port() {
        for (text, net, port) in [
            ("10.42.0.7", "10.42.0.7/32", None),
            ("10.42.0.7/16:53", "10.42.0.0/16", Some(53)),
            ("fd00::7:53", "fd00::7:53/128", None),
            ("[fd00::7]:53", "fd00::7/128", Some(53)),
            ("[fd00::/64]:53", "fd00::/64", Some(53)),
            ("fd00::/64:53", "fd00::/64", Some(53)),
            ("::ffff:10.0.0.1", "10.0.0.1/32", None),
        ] {
            assert_eq!(target(text), Ok(Target { net: net.parse().ok(), port, proto: None }), "{text}");
        }
        for text in
            ["", "kubelet:10250", "10.0.0.1:0", "10.0.0.1:65536", "10.0.0.0/33", "fd00::7:10250", "[fd00::7"]
        {
            assert!(target(text).is_err(), "{text}");
        }
    }

    #[test]
    fn flags_that_exclude_each_other_are_refused() {
        let to = vec![target("10.0.0.1:53").unwrap()];
        let with = |proto, from: &str| Selectors {
            to: to.clone(),
            from: vec![source(from).unwrap()],
            proto: vec![proto],
            ..Selectors::default()
        };
        assert!(with(Protocol::Udp, "10.0.0.2").check().is_ok());
        assert!(with(Protocol::Icmp, "10.0.0.2").check().is_err());
        assert!(with(Protocol::Udp, "fd00::2").check().is_err());
    }
}
