//! How verdicts spell routes, tunnels, spans of time and commands.

use std::time::Duration;

use jiff::Timestamp;

use crate::path::Encapsulation;
use podpath_recording::{Filter, Proto, Route, RouteKind, Snapshot, TABLE_MAIN, Tuple};

/// As `ip route` takes it, word by word.
pub fn route_words(state: &Snapshot, route: &Route) -> Vec<String> {
    let mut words: Vec<String> = Vec::new();
    match route.kind {
        RouteKind::Blackhole => words.push("blackhole".into()),
        RouteKind::Unreachable => words.push("unreachable".into()),
        RouteKind::Prohibit => words.push("prohibit".into()),
        RouteKind::Local => words.push("local".into()),
        _ => {}
    }
    let is_default = route.destination.prefix_len() == 0;
    words.push(if is_default { "default".into() } else { route.destination.to_string() });
    if let Some(hop) = route.next_hops.first().filter(|_| route.kind == RouteKind::Unicast) {
        words.extend(hop.gateway.into_iter().flat_map(|gateway| ["via".into(), gateway.to_string()]));
        words.extend(state.link(hop.device).into_iter().flat_map(|link| ["dev".into(), link.name.clone()]));
    }
    if route.table != TABLE_MAIN {
        words.extend(["table".into(), route.table.to_string()]);
    }
    words
}

pub fn route(state: &Snapshot, route: &Route) -> String {
    format!("\"{}\"", route_words(state, route).join(" "))
}

/// The command that deletes this very route.
pub fn route_deletion(state: &Snapshot, route: &Route) -> Vec<String> {
    let family = route.destination.addr().is_ipv6().then_some("-6");
    let mut words: Vec<String> =
        ["ip"].into_iter().chain(family).chain(["route", "del"]).map(String::from).collect();
    words.extend(route_words(state, route));
    if route.metric != 0 {
        words.extend(["metric".into(), route.metric.to_string()]);
    }
    words
}

/// As in `VXLAN on UDP port 4789`.
pub fn tunnel(tunnel: &Encapsulation) -> String {
    match tunnel.vni {
        Some(_) => format!("VXLAN on UDP port {}", tunnel.outer.dport),
        None => format!("IPIP, IP protocol {}", tunnel.outer.proto.0),
    }
}

/// The address, with its port where the protocol has one.
pub fn destination(tuple: Tuple) -> String {
    if tuple.proto.has_ports() { tuple.destination().to_string() } else { tuple.dst.to_string() }
}

/// As in `TCP port 443`, or `ICMP`.
pub fn service(proto: Proto, port: u16) -> String {
    let name = proto.to_string().to_uppercase();
    if proto.has_ports() { format!("{name} port {port}") } else { name }
}

/// As in `4.1 ms`, `250 ms` or `19 s`.
pub fn duration_ms(milliseconds: f64) -> String {
    match milliseconds {
        ..10.0 => format!("{milliseconds:.1} ms"),
        ..1000.0 => format!("{milliseconds:.0} ms"),
        ..10_000.0 => format!("{:.1} s", milliseconds / 1000.0),
        _ => format!("{:.0} s", milliseconds / 1000.0),
    }
}

/// As in `512 kbit/s` or `2.5 Gbit/s`.
pub fn rate(bytes_per_second: u64) -> String {
    let bits = 8.0 * bytes_per_second as f64;
    let units = [(1e9, "G"), (1e6, "M"), (1e3, "k")];
    let (scale, prefix) = units.into_iter().find(|&(scale, _)| bits >= scale).unwrap_or((1.0, ""));
    format!("{} {prefix}bit/s", (bits / scale * 10.0).round() / 10.0)
}

pub fn date(time: Timestamp) -> String {
    time.strftime("%Y-%m-%d %H:%M UTC").to_string()
}

pub fn time_of_day(time: Timestamp) -> String {
    time.strftime("%H:%M:%S UTC").to_string()
}

/// Whole seconds, so that similar flows get the same words.
pub fn seconds(span: Duration) -> String {
    format!("{} s", span.as_secs_f64().round().max(1.0))
}

/// What a trace watched, as in `traffic to 10.42.0.0/16 or TCP port 10250`.
pub fn filter(filter: &Filter) -> String {
    let clause =
        |lead: &str, items: Vec<String>| (!items.is_empty()).then(|| format!("{lead}{}", items.join(" or ")));
    let targets = filter.to.iter().map(|target| {
        let net = target.net.map(|net| match net.prefix_len() == net.max_prefix_len() {
            true => net.addr().to_string(),
            false => net.to_string(),
        });
        let proto = target.proto.map(|proto| proto.to_string().to_uppercase());
        let port = target.port.map(|port| format!("port {port}"));
        [net, proto, port].into_iter().flatten().collect::<Vec<_>>().join(" ")
    });
    let clauses = [
        clause("", filter.protos.iter().map(|proto| proto.to_string().to_uppercase()).collect()),
        Some("traffic".to_owned()),
        clause("from ", filter.from.iter().map(ToString::to_string).collect()),
        clause("to ", targets.collect()),
        clause("on port ", filter.ports.iter().map(ToString::to_string).collect()),
    ];
    clauses.into_iter().flatten().collect::<Vec<_>>().join(" ")
}
