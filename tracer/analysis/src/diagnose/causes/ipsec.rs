//! `ipsec`: an xfrm policy blocks the packet, or requires a security association that the packet did not or cannot use.

use super::other;
use crate::diagnose::case::Case;
use crate::diagnose::{Cause, Evidence};
use crate::path::leaves;
use crate::{Command, Finding, Fix};
use podpath_recording::{
    DropReason, IpsecAssociation, IpsecDirection, IpsecPolicy, Mark, Section, Snapshot, Tuple,
};

/// Where policies are checked. A packet of the host's own that has no association gets a route that discards it.
const CHECKS: &[&str] = &[
    "ip_forward",
    "ip6_forward",
    "ip_protocol_deliver",
    "ip6_protocol_deliver",
    "ip_local_deliver",
    "tcp_v4_rcv",
    "tcp_v6_rcv",
    "udp",
    "__udp",
    "icmp",
    "dst_discard",
];
/// Where packets are encrypted and decrypted.
const TRANSFORMS: &[&str] = &["xfrm", "__xfrm", "esp", "ah_", "ah6_"];
const REFUSALS: [&str; 5] =
    ["XfrmInTmplMismatch", "XfrmInNoPols", "XfrmInPolBlock", "XfrmOutPolBlock", "XfrmOutNoStates"];
/// The counters of an association's failures, and what each says of the packet.
const FAILURES: [(&str, &str); 7] = [
    ("XfrmInNoStates", "no IPsec association here has its SPI"),
    ("XfrmInStateProtoError", "it could not be decrypted, as when the two ends have different keys"),
    ("XfrmInStateSeqError", "IPsec's replay check rejected its sequence number"),
    ("XfrmInStateExpired", "its IPsec association has expired"),
    ("XfrmOutStateExpired", "its IPsec association has expired"),
    ("XfrmOutStateSeqError", "its IPsec association has run out of sequence numbers"),
    ("XfrmInStateMismatch", "it came through an IPsec association that is for other addresses"),
];
const RENEGOTIATE: &str = "Read the logs of the IKE daemon or the network plugin on both hosts, and have it set the association up again.";

pub fn find(case: &Case<'_>) -> Option<Finding> {
    let site = case.site?;
    let is_named = site.reason() == Some("XFRM_POLICY");
    let by_policy = case.dropped_by(&["XFRM_POLICY"], CHECKS).and_then(|_| refusing_policy(case, is_named));
    let is_certain = is_named || site.function_in(TRANSFORMS);
    let by_policy = by_policy.or_else(|| no_policy(case, is_named));
    let finding = by_policy.or_else(|| is_certain.then(|| by_counters(case)).flatten())?;
    Some(finding.noting(case.risen_counters(&REFUSALS)))
}

/// Each look-up that the kernel makes. The inbound one sees the addresses as they were before NAT.
fn lookups(case: &Case<'_>) -> Vec<(IpsecDirection, Tuple)> {
    let now = case.last.outermost();
    match case.entered().map(|step| step.outermost()) {
        Some(arrived) if case.is_in_transit() => {
            vec![(IpsecDirection::Fwd, arrived), (IpsecDirection::Out, now)]
        }
        Some(arrived) => vec![(IpsecDirection::In, arrived)],
        None => vec![(IpsecDirection::Out, now)],
    }
}

/// None too if the winner has a selector that is not known.
fn policy_for(state: &Snapshot, direction: IpsecDirection, tuple: Tuple, mark: Mark) -> Option<&IpsecPolicy> {
    let selects = |policy: &&IpsecPolicy| {
        policy.direction == direction
            && policy.from.contains(&tuple.src)
            && policy.to.contains(&tuple.dst)
            && policy.proto.is_none_or(|proto| proto == tuple.proto)
            && policy.sport.is_none_or(|port| port == tuple.sport)
            && policy.dport.is_none_or(|port| port == tuple.dport)
            && policy.mark.is_none_or(|(value, mask)| mark.0 & mask.0 == value.0)
    };
    let winner = state.ipsec_policies.iter().filter(selects).min_by_key(|it| (it.priority, it.index));
    winner.filter(|policy| !policy.partial)
}

fn refusing_policy(case: &Case<'_>, is_named: bool) -> Option<Finding> {
    let state = case.full_states().find(|state| state.has(Section::Ipsec))?;
    let evidence = if is_named { Evidence::Observed } else { Evidence::Inferred };
    lookups(case).into_iter().find_map(|(direction, tuple)| {
        let policy = policy_for(state, direction, tuple, case.last.event.mark)?;
        let finding = match policy.blocks {
            true => blocked(case, policy, evidence),
            false => unprotected(case, state, policy, evidence)?,
        };
        Some(finding.because(format!("The policy is \"{}\".", policy_words(policy).join(" "))))
    })
}

fn blocked(case: &Case<'_>, policy: &IpsecPolicy, evidence: Evidence) -> Finding {
    let what = format!("an IPsec policy blocks packets from {} to {}", policy.from, policy.to);
    let advice = "Find out what installed the policy, such as an IKE daemon whose tunnel is down. If it is not wanted, delete it.";
    Finding::new(Cause::Ipsec, evidence, what).fix(deletion(case, policy, advice))
}

fn unprotected(
    case: &Case<'_>,
    state: &Snapshot,
    policy: &IpsecPolicy,
    evidence: Evidence,
) -> Option<Finding> {
    let between_the_ends = |wanted: IpsecAssociation| {
        let tuple = case.last.outermost();
        let ends = if wanted.is_tunnel { (wanted.src, wanted.dst) } else { (tuple.src, tuple.dst) };
        state.ipsec_associations.iter().filter(move |it| (it.src, it.dst) == ends)
    };
    let exists = |wanted: IpsecAssociation| {
        between_the_ends(wanted).any(|it| {
            (it.proto, it.is_tunnel) == (wanted.proto, wanted.is_tunnel)
                && [0, it.reqid].contains(&wanted.reqid)
        })
    };
    let is_inbound = policy.direction != IpsecDirection::Out;
    let in_clear = left_unencrypted(case).filter(|_| is_inbound);
    let Some(&missing) = policy.requires.iter().find(|&&wanted| !exists(wanted)) else {
        let wanted = policy.requires.first().filter(|_| is_inbound)?;
        let is_proven = in_clear.is_some() || case.rise(&["XfrmInTmplMismatch"]) > 0;
        let what =
            format!("an IPsec policy requires {}, and it did not arrive that way", association(wanted));
        let sender = case.sender().map_or("the sender", |sender| sender.name());
        let advice = format!(
            "Give {sender} the matching outbound policy, and check that NAT there does not change the packet's addresses first."
        );
        return is_proven
            .then(|| Finding::new(Cause::Ipsec, evidence, what).noting(in_clear).fix_advice(advice));
    };
    let what =
        format!("an IPsec policy requires {}, and there is no such association", association(&missing));
    let finding = Finding::new(Cause::Ipsec, evidence, what).noting(in_clear);
    Some(match between_the_ends(missing).next() {
        Some(other) => finding
            .because(format!("The association between those hosts is {}, so it or the policy is left over from an earlier run.", association(other)))
            .fix_advice("Restart what manages IPsec on that node, so that it installs its policies and associations together."),
        None => finding.fix(deletion(
            case,
            policy,
            "If this traffic should be encrypted, find out why the IKE daemon or the network plugin has not set the association up. If IPsec is no longer in use, delete the policy.",
        )),
    })
}

/// What comes out of an IPsec tunnel needs an inbound policy, and so does all else where the default is to block.
fn no_policy(case: &Case<'_>, is_named: bool) -> Option<Finding> {
    let evidence = case.dropped_and_counted(&["XFRM_POLICY"], CHECKS, &["XfrmInNoPols"])?;
    let state = case.full_states().find(|state| state.has(Section::Ipsec))?;
    let &(direction, arrived) =
        lookups(case).first().filter(|(direction, _)| *direction != IpsecDirection::Out)?;
    let tuples = [arrived, case.last.outermost()];
    let tuple =
        tuples.into_iter().find(|&it| policy_for(state, direction, it, case.last.event.mark).is_none())?;
    let is_possible = is_named || !state.ipsec_associations.is_empty();
    if !is_possible || case.rise(&["XfrmInNoPols"]) == 0 {
        return None;
    }
    let what = format!(
        "no IPsec policy of direction {} selects {} → {}",
        direction_word(direction),
        tuple.src,
        tuple.dst
    );
    let translated = (tuple != arrived)
        .then(|| format!("It arrived as {} → {}, and NAT changed that.", arrived.src, arrived.dst));
    Some(
        Finding::new(Cause::Ipsec, evidence, what)
            .because("The kernel drops such a packet if it came out of an IPsec tunnel, or if the default policy is to block.")
            .noting(translated)
            .fix_advice("Add those addresses to the tunnel's traffic selectors, or add a policy for them with the tunnel's template."),
    )
}

/// IPsec encrypts before the NIC's probe, which would then not have seen the packet's own headers.
fn left_unencrypted(case: &Case<'_>) -> Option<String> {
    let crossing = case.crossing.as_ref().filter(|crossing| leaves(case.flow, crossing.step))?;
    crossing.device.filter(|link| !matches!(link.kind.as_deref(), Some("xfrm" | "vti" | "vti6")))?;
    Some(format!("It left {} without IPsec.", case.sender()?.name()))
}

fn by_counters(case: &Case<'_>) -> Option<Finding> {
    if let Some(&(counter, what)) = FAILURES.iter().find(|&&(counter, _)| case.rise(&[counter]) > 0) {
        let finding = Finding::new(Cause::Ipsec, Evidence::Inferred, what);
        return Some(finding.noting(case.risen_counters(&[counter])).fix_advice(RENEGOTIATE));
    }
    let finding = match case.site?.reason() {
        Some("XFRM_POLICY") => {
            other::by_reason(Cause::Ipsec, Evidence::Observed, DropReason::named("XFRM_POLICY")?)
        }
        _ => Finding::new(Cause::Ipsec, Evidence::Observed, "IPsec could not encrypt or decrypt it"),
    };
    let (tuple, node) = (case.last.outermost(), &case.node.name);
    let is_unread = !case.full_states().any(|state| state.has(Section::Ipsec));
    let advice = format!(
        "Find the policy on {node} that selects {} → {}, and compare its template with the associations and with the other host's policies. If IPsec is no longer in use, delete it.",
        tuple.src, tuple.dst
    );
    Some(
        finding
            .noting(left_unencrypted(case))
            .noting(is_unread.then(|| "This recording lacks the IPsec policies.".to_owned()))
            .fix(
                Fix::next_step(advice).with_command(case.location(), Command::new(["ip", "xfrm", "policy"])),
            ),
    )
}

fn deletion(case: &Case<'_>, policy: &IpsecPolicy, advice: &str) -> Fix {
    let command = Command::new(["ip", "xfrm", "policy", "delete"]).args(policy_words(policy));
    Fix::advice(advice).with_command(case.location(), command).with_note(format!(
        "Without the policy, all that it selects from {} may pass unencrypted.",
        policy.from
    ))
}

fn direction_word(direction: IpsecDirection) -> &'static str {
    match direction {
        IpsecDirection::In => "in",
        IpsecDirection::Out => "out",
        IpsecDirection::Fwd => "fwd",
    }
}

/// As `ip xfrm policy` takes them.
fn policy_words(policy: &IpsecPolicy) -> Vec<String> {
    let pairs = [
        ("src", Some(policy.from.to_string())),
        ("dst", Some(policy.to.to_string())),
        ("proto", policy.proto.map(|proto| proto.0.to_string())),
        ("sport", policy.sport.map(|port| port.to_string())),
        ("dport", policy.dport.map(|port| port.to_string())),
        ("dir", Some(direction_word(policy.direction).to_owned())),
        ("mark", policy.mark.map(|(value, _)| format!("{:#x}", value.0))),
        ("mask", policy.mark.map(|(_, mask)| format!("{:#x}", mask.0))),
    ];
    pairs.into_iter().filter_map(|(key, value)| Some([key.to_owned(), value?])).flatten().collect()
}

/// As in `an ESP tunnel from 192.0.2.1 to 192.0.2.2 with reqid 11`.
fn association(it: &IpsecAssociation) -> String {
    let proto = match it.proto {
        50 => "ESP",
        51 => "AH",
        _ => "IPComp",
    };
    let reqid = if it.reqid == 0 { String::new() } else { format!(" with reqid {}", it.reqid) };
    match it.is_tunnel {
        true => format!("an {proto} tunnel from {} to {}{reqid}", it.src, it.dst),
        false => format!("{proto} in transport mode{reqid}"),
    }
}
