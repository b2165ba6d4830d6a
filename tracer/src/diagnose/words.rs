//! How verdicts spell routes, tunnels, spans of time and commands.

use std::borrow::Cow;
use std::time::Duration;

use jiff::Timestamp;

use crate::path::Encapsulation;
use crate::recording::{Filter, Route, RouteKind, Snapshot, TABLE_MAIN, Tuple};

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
    format!("`{}`", route_words(state, route).join(" "))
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

pub fn time_of_day(time: Timestamp) -> String {
    time.strftime("%H:%M:%S UTC").to_string()
}

/// Whole seconds, so that like flows read alike.
pub fn seconds(span: Duration) -> String {
    format!("{} s", span.as_secs_f64().round().max(1.0))
}

/// One line for a shell. Names come from a node, so anything but plain characters is quoted.
pub fn command<S: AsRef<str>>(words: impl IntoIterator<Item = S>) -> String {
    let quote = |word: &str| -> String {
        let plain = !word.is_empty()
            && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./:=,@".contains(&byte));
        if plain {
            word.to_owned()
        } else {
            shlex::try_quote(word).unwrap_or(Cow::Borrowed("''")).into_owned()
        }
    };
    words.into_iter().map(|word| quote(word.as_ref())).collect::<Vec<_>>().join(" ")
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_name_cannot_break_out_of_a_command() {
        let line = command(["ip", "link", "set", "a;reboot$(x)", "up"]);
        assert_eq!(shlex::split(&line).unwrap(), ["ip", "link", "set", "a;reboot$(x)", "up"]);
        assert_eq!(command(["sysctl", "-w", "net.ipv4.ip_forward=1"]), "sysctl -w net.ipv4.ip_forward=1");
    }
}
