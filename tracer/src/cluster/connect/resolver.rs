//! Looks a name up as a client would: in its hosts file, and then at its name servers, along its search path.

use std::net::{IpAddr, Ipv4Addr, ToSocketAddrs};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::{dns, milliseconds};
use podpath_analysis::diagnose::check::{AppProtocol, ClientResult, ConnectOutcome, Destination};
use podpath_analysis::path::DNS_PORT;

/// glibc ignores further ones.
const MAX_NAMESERVERS: usize = 3;
/// Kubernetes allows no more.
const MAX_SEARCH: usize = 32;

/// What a client's `resolv.conf` says, and what a lookup with it gave.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Resolution {
    /// After a lookup, only those that it had to ask.
    pub nameservers: Vec<IpAddr>,
    search: Vec<String>,
    ndots: usize,
    pub addresses: Vec<IpAddr>,
    pub is_from_hosts_file: bool,
    pub took_ms: Option<f64>,
}

impl Resolution {
    /// `read` gives a file as the client sees it. Without a name, nothing is sent.
    pub fn new(read: impl Fn(&str) -> Option<String>, name: Option<&str>, timeout: Duration) -> Self {
        let (config, _) =
            resolv_conf::Config::parse_with_errors(read("/etc/resolv.conf").unwrap_or_default().as_bytes());
        let search = config.get_last_search_or_domain().map(|domain| domain.trim_end_matches('.').to_owned());
        let mut resolution = Self {
            nameservers: config.nameservers.iter().take(MAX_NAMESERVERS).map(IpAddr::from).collect(),
            search: search.filter(|domain| !domain.is_empty()).take(MAX_SEARCH).collect(),
            ndots: config.ndots as usize,
            ..Self::default()
        };
        if let Some(name) = name {
            resolution.addresses = in_hosts_file(&read("/etc/hosts").unwrap_or_default(), name);
            resolution.is_from_hosts_file = !resolution.addresses.is_empty();
            if !resolution.is_from_hosts_file {
                resolution.ask_nameservers(name, timeout);
            }
        }
        resolution
    }

    /// By the resolver of the machine that runs the check, which may know a VPN's names.
    pub fn of_this_machine(name: &str) -> Self {
        let began = Instant::now();
        let addresses = (name, 0).to_socket_addrs().into_iter().flatten().map(|it| it.ip()).collect();
        Self {
            addresses: one_family(addresses),
            took_ms: Some(milliseconds(began.elapsed())),
            ..Self::default()
        }
    }

    /// The lookup of a name at one of the name servers.
    pub fn lookup(&self, name: &str, nameserver: IpAddr) -> Destination {
        let destination =
            Destination::new(String::new(), (nameserver, DNS_PORT).into(), AppProtocol::Dns, None);
        Destination { question: Some(name.to_owned()), search: self.candidates(name), ..destination }
    }

    /// As in `cluster.local`, if the search path is a cluster's.
    pub fn cluster_domain(&self) -> Option<&str> {
        self.search.iter().find_map(|domain| domain.strip_prefix("svc."))
    }

    /// A name with fewer dots than `ndots` is tried as it stands only after the search path.
    fn candidates(&self, name: &str) -> Vec<String> {
        if let Some(absolute) = name.strip_suffix('.') {
            return vec![absolute.to_owned()];
        }
        let mut candidates: Vec<String> =
            self.search.iter().map(|domain| format!("{name}.{domain}")).collect();
        candidates.retain(|candidate| candidate.len() <= 253);
        let is_first = name.matches('.').count() >= self.ndots;
        candidates.insert(if is_first { 0 } else { candidates.len() }, name.to_owned());
        candidates
    }

    fn ask_nameservers(&mut self, name: &str, timeout: Duration) {
        if self.nameservers.is_empty() {
            self.nameservers.push(Ipv4Addr::LOCALHOST.into());
        }
        for (place, &nameserver) in self.nameservers.iter().enumerate() {
            let mut seen = ClientResult::only(ConnectOutcome::TimedOut);
            let ending = dns::over_udp(&self.lookup(name, nameserver), timeout, &mut seen);
            if matches!(ending, Ok(ConnectOutcome::Answered | ConnectOutcome::NoSuchName)) {
                (self.addresses, self.took_ms) = (seen.addresses, seen.steps.dns_ms);
                return self.nameservers.truncate(place + 1);
            }
        }
    }
}

pub fn max_duration(timeout: Duration) -> Duration {
    timeout * super::MAX_STEPS * MAX_NAMESERVERS as u32
}

fn in_hosts_file(hosts: &str, name: &str) -> Vec<IpAddr> {
    let address = |line: &str| {
        let mut words = line.split('#').next()?.split_whitespace();
        let address = words.next()?.parse().ok()?;
        words.any(|own| own.eq_ignore_ascii_case(name.trim_end_matches('.'))).then_some(address)
    };
    one_family(hosts.lines().filter_map(address).collect())
}

/// A client falls back on IPv4, so an IPv6 address that fails beside one is no outage.
fn one_family(mut addresses: Vec<IpAddr>) -> Vec<IpAddr> {
    if addresses.iter().any(IpAddr::is_ipv4) {
        addresses.retain(IpAddr::is_ipv4);
    }
    addresses.dedup();
    addresses
}
