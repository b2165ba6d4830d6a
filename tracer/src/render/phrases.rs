//! The names and phrases that all formats for people share, so that a flow reads the same in each.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use jiff::Timestamp;

use super::groups::FlowGroups;
use super::status::Status;
use podpath_analysis::Fix;
use podpath_analysis::diagnose::{
    Cause, Degraded, Evidence, FlowReport, HopEvent, HopReport, HopTunnel, KernelWords, NodeReport, Outcome,
    Party, Verdict,
};
use podpath_analysis::path::Direction;
use podpath_analysis::prose::{counted, list, number};
use podpath_netfilter::{Action, Backend, RuleRef, RuleStep};

pub fn outcome(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Dropped => "dropped",
        Outcome::Refused => "refused",
        Outcome::Lost => "lost",
        Outcome::Unanswered => "unanswered",
        Outcome::Unknown => "unknown",
        Outcome::Delivered => "delivered",
    }
}

pub fn evidence(verdict: &Verdict) -> &'static str {
    match verdict.evidence {
        Evidence::Observed if verdict.capture.is_some() => "seen in a capture",
        Evidence::Inferred if verdict.capture.is_some() => "inferred from a capture",
        Evidence::Observed => "observed in the kernel",
        Evidence::Replayed => "replayed from the node's rules",
        Evidence::Inferred => "inferred",
    }
}

/// Whether the packets got through, and the fault is in what the server answered.
pub fn is_in_the_answer(verdict: &Verdict) -> bool {
    verdict.outcome == Outcome::Refused
        && matches!(verdict.cause, Some(Cause::Certificate | Cause::HttpStatus | Cause::Dns))
}

/// What the verdict rests on, and when it was.
pub fn basis(verdict: &Verdict, first: Timestamp, last: Timestamp, verbose: bool) -> String {
    let kernel_words = verdict.kernel.as_ref().filter(|_| verbose || verdict.cause == Some(Cause::Other));
    let kernel_words =
        kernel_words.map(|kernel_words| format!(" ({})", kernel(kernel_words))).unwrap_or_default();
    let evidence = if is_in_the_answer(verdict) { "observed by the client" } else { evidence(verdict) };
    format!("{evidence}{kernel_words}, {}", period(first, last))
}

/// As in `dropped on server-1 by NetworkPolicy`.
pub fn verdict(verdict: &Verdict) -> String {
    let (joint, cause) = cause_of(verdict);
    let but = verdict.degraded.as_ref().map(|degraded| format!(", but {}", degradation(degraded)));
    format!("{}{joint}{cause}{}", outcome_and_node(verdict), but.unwrap_or_default())
}

/// As in `dropped on server-1 by the NetworkPolicy shop/guard, on ingress`.
pub fn verdict_in_full(flow: &FlowReport) -> String {
    let verdict = &flow.verdict;
    let Some(clause) = &verdict.clause else { return self::verdict(verdict) };
    let far = destination_node(flow)
        .filter(|&far| verdict.outcome == Outcome::Lost && Some(far) != verdict.node.as_deref());
    let far = far.map(|node| format!(", on its way to {node}")).unwrap_or_default();
    let is_wrapped =
        fatal_drop(flow).is_some_and(|hop| hop.tunnel.is_some()) && verdict.cause == Some(Cause::Firewall);
    let wrapped = if is_wrapped { " inside its tunnel packet" } else { "" };
    format!("{}{far}{wrapped}{}", outcome_and_node(verdict), clause.suffix())
}

/// The sentences that explain [`verdict_in_full`].
pub fn reasons(verdict: &Verdict) -> impl Iterator<Item = String> {
    let summary =
        (verdict.clause.is_none() && verdict.outcome != Outcome::Delivered).then_some(&verdict.summary);
    let degraded = verdict.degraded.iter().map(|degraded| &degraded.summary);
    summary.into_iter().chain(degraded).chain(&verdict.why).map(|text| sentence(text))
}

/// The node that the failed packet was for.
pub fn destination_node(flow: &FlowReport) -> Option<&str> {
    let party = if flow.verdict.direction == Some(Direction::Reply) { &flow.client } else { &flow.server };
    party.node.as_deref()
}

fn outcome_and_node(verdict: &Verdict) -> String {
    let subject = if verdict.direction == Some(Direction::Reply) { "reply " } else { "" };
    let mut text = match verdict.outcome {
        Outcome::Unknown if verdict.edge.is_some() => format!("unknown: {subject}left the cluster"),
        Outcome::Unknown => format!("unknown: {subject}last seen"),
        other => format!("{subject}{}", outcome(other)),
    };
    if let Some(node) = &verdict.node {
        // A capture may be anywhere on the way.
        let is_capture = verdict.capture == verdict.node;
        let preposition = match verdict.outcome {
            Outcome::Delivered if is_capture => "via",
            Outcome::Refused if is_capture && verdict.cause == Some(Cause::Middlebox) => "near",
            Outcome::Refused | Outcome::Unanswered if is_capture => "at or beyond",
            Outcome::Delivered => "to",
            Outcome::Lost => "after",
            Outcome::Unknown if verdict.edge.is_some() => "from",
            _ => "on",
        };
        text += &format!(" {preposition} {node}");
    }
    text
}

const SUSPECTED: &str = "; suspected: ";

/// A verdict's cause: the words that join it to what comes before, and the cause itself.
pub fn cause_of(verdict: &Verdict) -> (&'static str, &'static str) {
    match (verdict.outcome, verdict.cause) {
        (Outcome::Refused, Some(Cause::Application)) => (" ", "by the application"),
        (Outcome::Refused, Some(Cause::Middlebox)) => (": ", "a middlebox reset the connection"),
        (_, Some(Cause::Underlay)) if verdict.node.is_none() => (" ", "before it reached the cluster"),
        (Outcome::Unknown, Some(Cause::Application)) => (SUSPECTED, "the application"),
        (Outcome::Unknown, Some(cause)) => (SUSPECTED, cause_parts(cause).1),
        (_, own) => own.map_or(("", ""), cause_parts),
    }
}

/// As in ` by NetworkPolicy` or `: no route`.
pub fn cause(cause: Cause) -> String {
    let (joint, text) = cause_parts(cause);
    format!("{joint}{text}")
}

fn cause_parts(cause: Cause) -> (&'static str, &'static str) {
    match cause {
        Cause::NetworkPolicy => (" ", "by NetworkPolicy"),
        Cause::Firewall => (" ", "by a firewall rule"),
        Cause::NoEndpoints => (": ", "the Service has no endpoints"),
        Cause::NoRoute => (": ", "no route"),
        Cause::ForwardingDisabled => (": ", "forwarding is off"),
        Cause::RpFilter => (" ", "by the reverse-path filter"),
        Cause::Ttl => (": ", "its TTL expired"),
        Cause::Neighbour => (": ", "the next hop's address did not resolve"),
        Cause::Checksum => (": ", "bad checksum"),
        Cause::Tunnel => (": ", "the tunnel is misconfigured"),
        Cause::Underlay => (", ", "in the network between the nodes"),
        Cause::Mtu => (": ", "too large for the path's MTU"),
        Cause::ConntrackInvalid => (": ", "conntrack marked it invalid"),
        Cause::ConntrackFull => (": ", "the conntrack table is full"),
        Cause::ConntrackStale => (": ", "a stale conntrack entry"),
        Cause::ConntrackClash => (": ", "conntrack entries clashed"),
        Cause::NoListener => (": ", "nothing listens there"),
        Cause::ListenOverflow => (": ", "the accept queue is full"),
        Cause::Application => (": ", "the application did not answer"),
        Cause::Middlebox => (": ", "a middlebox forgot the connection"),
        Cause::PacketLoss => (": ", "the path loses some of its packets"),
        Cause::DuplicateAddress => (": ", "two hosts have the same address"),
        Cause::Overlap => (": ", "a route overlaps the cluster's networks"),
        Cause::ServiceRules => (": ", "kube-proxy's rules are missing or out of date"),
        Cause::LeftoverRules => (" ", "by rules left in an earlier backend"),
        Cause::Queue => (": ", "a queue is full"),
        Cause::SocketBuffer => (": ", "the socket has no room for it"),
        Cause::SocketFilter => (" ", "by the socket's own checks"),
        Cause::TcpTimestamp => (": ", "TCP rejects its timestamp"),
        Cause::Martian => (": ", "it has a martian address"),
        Cause::Ipsec => (" ", "by IPsec"),
        Cause::Bridge => (" ", "by a bridge"),
        Cause::NotMasqueraded => (": ", "it left without masquerade"),
        Cause::Untracked => (": ", "NOTRACK kept it from being translated"),
        Cause::Certificate => (": ", "the client rejects the server's certificate"),
        Cause::HttpStatus => (": ", "the server answers with an HTTP error"),
        Cause::Dns => (": ", "the DNS lookup fails"),
        Cause::LoadBalancer => (": ", "the load balancer passes nothing on"),
        Cause::Latency => (": ", "the round trip is long"),
        Cause::ReceiveWindow => (": ", "the receive window is full"),
        Cause::Other => (" ", "by the kernel"),
    }
}

/// As in `the server was slow`.
fn degradation(degraded: &Degraded) -> String {
    match degraded.cause {
        Cause::PacketLoss => "with packet loss".to_owned(),
        Cause::Application => "the server was slow".to_owned(),
        Cause::ReceiveWindow => "the receiver was slow".to_owned(),
        Cause::HttpStatus => "with an HTTP error".to_owned(),
        Cause::Queue => "a queue held it up".to_owned(),
        Cause::Latency => "with high latency".to_owned(),
        other => format!("some packets failed{}", cause(other)),
    }
}

/// The fix for a failure, or else for what degraded the flow.
pub fn fix(verdict: &Verdict) -> Option<&Fix> {
    verdict.fix.as_ref().or_else(|| verdict.degraded.as_ref()?.fix.as_ref())
}

/// `degraded`, or else the outcome.
pub fn outcome_of(verdict: &Verdict) -> &'static str {
    if verdict.degraded.is_some() { Status::Degraded.name() } else { outcome(verdict.outcome) }
}

fn name(party: &Party) -> Option<&str> {
    party.pod.as_deref().or(party.node.as_deref().filter(|_| party.host_network))
}

pub fn client(flow: &FlowReport) -> String {
    match (name(&flow.client), &flow.client.node) {
        (Some(name), _) => name.to_owned(),
        (None, Some(node)) => format!("{} on {node}", flow.src),
        (None, None) => flow.src.to_string(),
    }
}

/// The target as the client named it, as in `kube-system/coredns-x2x (10.42.0.7:53/udp)`.
pub fn target(flow: &FlowReport) -> String {
    let mut address = endpoint(flow.dst, flow.dport);
    if flow.proto != "tcp" {
        address = format!("{address}/{}", flow.proto);
    }
    match (&flow.service, name(&flow.server)) {
        (Some(service), _) => format!("svc/{service} ({address})"),
        (None, Some(name)) if flow.server.address == flow.dst => format!("{name} ({address})"),
        _ => address,
    }
}

/// Where the request went instead, if the target was translated.
pub fn backend(flow: &FlowReport) -> Option<String> {
    let server = &flow.server;
    let address = endpoint(server.address, server.port);
    let translated = server.address != flow.dst || (server.port.is_some() && server.port != flow.dport);
    translated.then(|| name(server).map_or_else(|| address.clone(), |name| format!("{name} ({address})")))
}

/// From the client to the target, and on to its backend.
pub fn client_to_server(flow: &FlowReport) -> String {
    let onward = backend(flow).map(|backend| format!(" → {backend}")).unwrap_or_default();
    format!("{} → {}{onward}", client(flow), target(flow))
}

pub fn endpoint(address: IpAddr, port: Option<u16>) -> String {
    port.map_or_else(|| address.to_string(), |port| SocketAddr::new(address, port).to_string())
}

/// As in `3 connections`, or `3 of 3,000 connections` where that is not all. None for a single flow.
pub fn share(flow: &FlowReport, count: u64, of: u64) -> Option<String> {
    let all = counted(of.max(count), if flow.proto == "tcp" { "connection" } else { "flow" });
    match count {
        _ if count < of => Some(format!("{} of {all}", number(count))),
        1 => None,
        _ => Some(all),
    }
}

/// Empty if there are no parts.
pub fn in_parentheses(parts: impl IntoIterator<Item = String>) -> String {
    let text = parts.into_iter().collect::<Vec<_>>().join("; ");
    if text.is_empty() { text } else { format!("({text})") }
}

pub fn clock(time: Timestamp) -> String {
    time.strftime("%H:%M:%S").to_string()
}

/// As in `2026-02-23 18:12:08 to 18:12:11 UTC`.
pub fn period(first: Timestamp, last: Timestamp) -> String {
    let day = |time: Timestamp| time.strftime("%Y-%m-%d").to_string();
    let end = match (day(first) == day(last), clock(first) == clock(last)) {
        (true, true) => String::new(),
        (true, false) => format!(" to {}", clock(last)),
        (false, _) => format!(" to {} {}", day(last), clock(last)),
    };
    format!("{} {}{end} UTC", day(first), clock(first))
}

pub fn event(event: HopEvent) -> &'static str {
    match event {
        HopEvent::In => "in",
        HopEvent::Out => "out",
        HopEvent::Seen => "seen",
        HopEvent::Drop => "dropped",
        HopEvent::Hook => "enters",
        HopEvent::HookAccept => "accepted",
        HopEvent::HookDrop => "dropped",
        HopEvent::HookStolen => "stolen",
    }
}

/// The hook or the device at which a hop was seen. A packet dropped on its way out may have neither.
pub fn place(hop: &HopReport) -> String {
    let hook = hop.hook.map(|hook| hook.to_string());
    hook.or_else(|| hop.device.clone()).unwrap_or_else(|| "kernel".to_owned())
}

pub fn packet(hop: &HopReport) -> String {
    format!("{} {} → {}", hop.packet, hop.src, hop.dst)
}

/// As in `VXLAN 4096, 172.31.4.46 → 172.31.1.58:4789`.
pub fn tunnel(tunnel: &HopTunnel) -> String {
    let (kind, ends) = tunnel_parts(tunnel);
    format!("{kind}, {ends}")
}

pub fn tunnel_parts(tunnel: &HopTunnel) -> (String, String) {
    let vni = tunnel.vni.map(|vni| format!(" {vni}")).unwrap_or_default();
    let ends = format!("{} → {}", tunnel.src, endpoint(tunnel.dst, tunnel.port));
    (format!("{}{vni}", tunnel.kind.to_uppercase()), ends)
}

/// A phrase as a sentence. Its first word may be a name, so its case is left alone.
pub fn sentence(text: &str) -> String {
    if text.ends_with(['.', '?', ':']) { text.to_owned() } else { format!("{text}.") }
}

/// For a heading. A name never comes first in such a phrase.
pub fn capitalised(text: &str) -> String {
    let mut text = text.to_owned();
    text.get_mut(..1).into_iter().for_each(str::make_ascii_uppercase);
    text
}

pub const NOTHING_MATCHED: &str = "No flow matched, so there is no verdict";

/// What to try when no packet matched.
const IF_NOTHING_MATCHED: [&str; 4] = [
    "Make the failing request while the trace runs, or give its command to the trace, after --.",
    "Trace on the client's node first. Other nodes see a Service's backend, never its own address.",
    "The client may be using a proxy, and never connect to this address. Check that its NO_PROXY covers the pods', the \
     Services' and the nodes' ranges, or trace --from its address alone.",
    "Widen the filter: one of --to or --port is enough.",
];

/// The same where there are only captures.
const IF_NOTHING_CAPTURED: [&str; 2] = [
    "Make the failing request while the capture runs, and capture on every device with -i any.",
    "Widen the filter. A filter on a port misses packets inside VXLAN and IPIP.",
];

pub fn if_nothing_matched(nodes: &[NodeReport]) -> &'static [&'static str] {
    let has_only_captures = !nodes.is_empty() && nodes.iter().all(|node| node.capture);
    if has_only_captures { &IF_NOTHING_CAPTURED } else { &IF_NOTHING_MATCHED }
}

/// A sentence for each filter, with the nodes that had it.
pub fn watched(nodes: &[NodeReport]) -> Vec<String> {
    let mut by_filter: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for node in nodes {
        by_filter.entry(&node.watched).or_default().push(&node.name);
    }
    by_filter
        .iter()
        .map(|(filter, names)| format!("Watched on {}: {}", list(names, 6), sentence(filter)))
        .collect()
}

/// As in `4 flows: 1 dropped, 3 delivered (2 degraded).`
pub fn totals(groups: &FlowGroups) -> String {
    let parts: Vec<_> =
        groups.outcomes.iter().map(|(&of, &count)| format!("{} {}", number(count), outcome(of))).collect();
    let degraded =
        groups.statuses.get(&Status::Degraded).map(|&count| format!(" ({} degraded)", number(count)));
    format!("{}: {}{}.", counted(groups.total(), "flow"), parts.join(", "), degraded.unwrap_or_default())
}

/// Which nodes were recorded, and how completely.
pub fn recorded(nodes: &[NodeReport]) -> String {
    let names = |capture: bool| {
        let names: Vec<_> =
            nodes.iter().filter(|node| node.capture == capture).map(|node| &node.name).collect();
        list(&names, 6)
    };
    let sources = match (names(false), names(true)) {
        (traced, captured) if captured.is_empty() => format!("Recorded on {traced}"),
        (traced, captured) if traced.is_empty() => format!("Captured on {captured}"),
        (traced, captured) => format!("Recorded on {traced}, and captured on {captured}"),
    };
    let lossy = nodes.iter().filter(|node| node.lost_events > 0);
    let losses: Vec<_> =
        lossy.map(|node| format!("{} lost {}", node.name, counted(node.lost_events, "event"))).collect();
    let losses = if losses.is_empty() { String::new() } else { format!("; {}", list(&losses, 6)) };
    format!("{sources}{losses}.")
}

/// As in `NETFILTER_DROP in nf_hook_slow`.
fn kernel(words: &KernelWords) -> String {
    let parts: Vec<_> = [words.reason.as_deref(), words.function.as_deref()].into_iter().flatten().collect();
    parts.join(" in ")
}

/// The same packet at the same place, as in a routing loop.
pub fn is_repeat(earlier: &HopReport, hop: &HopReport) -> bool {
    let untimed = |hop: &HopReport| HopReport { after_ms: None, ..hop.clone() };
    (&earlier.device, earlier.event) == (&hop.device, hop.event) && untimed(earlier) == untimed(hop)
}

pub fn is_drop(hop: &HopReport) -> bool {
    matches!(hop.event, HopEvent::Drop | HopEvent::HookDrop)
}

pub fn fatal_drop(flow: &FlowReport) -> Option<&HopReport> {
    flow.hops.iter().rfind(|hop| is_drop(hop) && Some(hop.direction) == flow.verdict.direction)
}

/// As in `iptables-nft filter FORWARD, rule 3 (counter +3)`.
pub fn rule(rule: &RuleRef) -> String {
    match rule.counter_delta {
        Some(delta @ 1..) => format!("{rule} (counter +{})", number(delta)),
        _ => rule.to_string(),
    }
}

/// A rule that may have decided, and when it would.
pub fn candidate(candidate: &RuleRef, reasons: &[String]) -> String {
    let condition = if reasons.is_empty() { String::new() } else { format!(", if {}", list(reasons, 3)) };
    format!("{}{condition}", rule(candidate))
}

/// The chains from the base chain to that of the last step.
pub fn chains(steps: &[RuleStep]) -> Vec<&str> {
    let mut chains: Vec<_> = RuleStep::enclosing(steps).map(|step| step.rule.chain.as_str()).collect();
    chains.reverse();
    chains
}

/// The steps in runs of one hook and table, each with a title such as `FORWARD: iptables-nft filter`.
pub fn steps_by_table(steps: &[RuleStep]) -> impl Iterator<Item = (String, &[RuleStep])> {
    let title = |RuleStep { rule, .. }: &RuleStep| {
        let hook = rule.hook.map(|hook| format!("{hook}: ")).unwrap_or_default();
        let family =
            if rule.backend == Backend::Nftables { format!(" {}", rule.family) } else { String::new() };
        format!("{hook}{}{family} {}", rule.backend, rule.table)
    };
    steps.chunk_by(move |a, b| title(a) == title(b)).filter_map(move |run| Some((title(run.first()?), run)))
}

/// As in `cali-FORWARD 4`, or `FORWARD policy`.
pub fn step_place(step: &RuleStep) -> String {
    format!(
        "{} {}",
        step.rule.chain,
        step.rule.index.map_or_else(|| "policy".to_owned(), |it| it.to_string())
    )
}

/// Felix tags each rule with a hash of 16 characters, which says nothing to a reader.
fn without_calico_hash(text: &str) -> String {
    let untagged = text.split_once(r#"-m comment --comment "cali:"#).and_then(|(before, rest)| {
        Some(format!("{before}{}", rest.get(16..)?.strip_prefix('"')?.trim_start()))
    });
    untagged.unwrap_or_else(|| text.to_owned())
}

/// The rule's text without its chain, and what it did where the text leaves that open.
pub fn step_text(step: &RuleStep) -> String {
    let text = &step.rule.text;
    let text = without_calico_hash(text.strip_prefix(&format!("-A {} ", step.rule.chain)).unwrap_or(text));
    let effect = match &step.action {
        Action::Dnat(Some(to)) => Some(format!("now to {to}")),
        Action::Snat(Some(from)) => Some(format!("now from {from}")),
        Action::Unknown => Some("not understood".to_owned()),
        _ => step.element.as_ref().map(|element| format!("by the element {element}")),
    };
    let remarks: Vec<_> =
        effect.into_iter().chain(step.assumed.then(|| "if it matches".to_owned())).collect();
    if remarks.is_empty() { text } else { format!("{text} ({})", remarks.join("; ")) }
}
