//! The selectors that make a trace see a check's connections.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use ipnet::IpNet;

/// The kernel's filter has room for 64 selectors of all kinds together.
const MAX_SELECTORS: usize = 48;

/// One `--to` for each address. If they are too many, the longest prefixes that fit. PortRef 0 stands for any.
pub fn selectors(addresses: &BTreeSet<SocketAddr>) -> Vec<String> {
    let widened = |bits: u8, ports: bool| -> BTreeSet<(IpNet, u16)> {
        let widen = |address: &SocketAddr| {
            let exact = IpNet::from(address.ip());
            let net = IpNet::new(address.ip(), exact.prefix_len().saturating_sub(bits)).unwrap_or(exact);
            (net.trunc(), if ports { address.port() } else { 0 })
        };
        addresses.iter().map(widen).collect()
    };
    let mut candidates = [true, false].into_iter().flat_map(|ports| (0..=128).map(move |bits| (bits, ports)));
    let fitting = candidates
        .find_map(|(bits, ports)| Some(widened(bits, ports)).filter(|it| it.len() <= MAX_SELECTORS));
    fitting.into_iter().flatten().map(selector).collect()
}

fn selector((net, port): (IpNet, u16)) -> String {
    let exact = net.prefix_len() == net.max_prefix_len();
    let address = if exact { net.addr().to_string() } else { net.to_string() };
    match (net, port) {
        (_, 0) => address,
        (IpNet::V4(_), _) => format!("{address}:{port}"),
        (IpNet::V6(_), _) => format!("[{address}]:{port}"),
    }
}
