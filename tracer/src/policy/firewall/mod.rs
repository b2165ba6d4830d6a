//! Any other rule or chain policy, and the command that lets just this flow through it.

mod commands;
mod tool;

use commands::Hole;
use tool::Tool;

use super::scene::{Holder, service_of};
use super::{Account, Fix, Scene};
use crate::cause::Cause;
use crate::netfilter::{HookPoint, Query, RuleRef, Tracking, Way};
use crate::recording::{CtState, Tuple};

pub fn account(scene: &Scene<'_>, rule: &RuleRef) -> Account {
    let tool = Tool::owning(scene, rule);
    let mut summary = match (tool.name(), rule.index) {
        (Some(name), _) => format!("by {name}, in the chain {}", rule.chain),
        (None, Some(_)) => format!("by {rule}"),
        (None, None) => format!("by the policy of {}", rule.to_string().trim_end_matches(", its policy")),
    };
    if let Some(address) = scene.in_pod {
        summary += &format!(", inside {}", scene.pod_name(address));
    }
    let mut account = Account::new(Cause::Firewall, summary);
    account.why.extend(reasons(scene, rule));

    let mut command = tool.command(scene, rule);
    if let Some((back, also)) = way_back(scene, rule) {
        account.why.push(format!("The way back is closed too ({back}), so the fix opens both."));
        command = command.map(|first| if first == also { first } else { format!("{first} && {also}") });
    }
    let caveats: Vec<_> = tool.caveat(scene).into_iter().chain(passing_address(scene)).collect();
    account.fix_note = (command.is_some() && !caveats.is_empty()).then(|| caveats.join(" "));
    account.fix = Some(match (command, scene.in_pod) {
        (Some(command), None) => Fix::Command(command),
        (Some(command), Some(address)) => Fix::Advice(format!(
            "Change what writes the rules of {}. To try it, run in its network namespace: `{command}`",
            scene.pod_name(address)
        )),
        (None, _) => Fix::Advice(format!(
            "Accept {} from {} before that rule.",
            service_of(scene.seen()),
            scene.seen().src
        )),
    });
    account
}

fn reasons(scene: &Scene<'_>, rule: &RuleRef) -> Vec<String> {
    let mut why = Vec::new();
    let seen = scene.seen();
    if rule.index.is_none() {
        why.push(format!("No rule in the chain {} accepted the packet, so its policy applied.", rule.chain));
    }
    if scene.is_tunnel {
        why.push(format!(
            "The rule saw only the tunnel's {} from {}, so it hits every flow that comes that way.",
            service_of(seen),
            seen.src
        ));
    }
    let accepted =
        scene.ending.steps.iter().rev().map(|step| (&step.rule, &step.action)).find(|(other, action)| {
            let elsewhere = (other.backend, &other.table) != (rule.backend, &rule.table);
            let filters = other.table == "filter" || other.table == "calico";
            elsewhere
                && filters
                && other.hook == rule.hook
                && other.index.is_some()
                && **action == crate::netfilter::Action::Accept
        });
    if let Some((other, _)) = accepted {
        why.push(format!("It was accepted by {other}, but a packet must pass every table of every backend."));
    }
    why
}

fn passing_address(scene: &Scene<'_>) -> Option<String> {
    let src = scene.seen().src;
    (scene.objects.pod_at(src).is_some() || scene.holder(src) == Holder::SomePod).then(|| {
        format!("{src} is a pod's address, which a restart changes: a lasting rule needs the pods' range.")
    })
}

/// A firewall without a rule for established connections would drop the answer next.
fn way_back(scene: &Scene<'_>, rule: &RuleRef) -> Option<(RuleRef, String)> {
    let (seen, packet) = (scene.seen(), &scene.ending.packet);
    let way = match rule.hook.filter(|_| !scene.is_reply)? {
        HookPoint::Input => Way::FromNode,
        HookPoint::Output => Way::ToNode,
        HookPoint::Forward => Way::Forwarded,
        _ => return None,
    };
    // A tunnel has no replies: each end sends to the same port.
    let (tuple, state) = match scene.is_tunnel {
        true => (Tuple { src: seen.dst, dst: seen.src, ..seen }, CtState::New),
        false => (seen.reversed(), CtState::Established),
    };
    let query = Query {
        input: packet.output.as_deref(),
        output: packet.input.as_deref(),
        tracking: Tracking::State(state),
        host: scene.host,
        symmetric: true,
        ..Query::new(tuple, way)
    };
    let replay = scene.ruleset.replay(&query);
    let ending = replay.certain().filter(|ending| ending.result.discards())?;
    let rule = ending.rule.as_ref()?;
    let back = Scene { ending, is_reply: !scene.is_tunnel, ..*scene };
    Some((rule.clone(), Tool::owning(&back, rule).command(&back, rule)?))
}

impl Hole {
    fn new(scene: &Scene<'_>) -> Self {
        let seen = scene.seen();
        // The server's port is the one that stays the same from one connection to the next.
        let from_server = scene.is_reply && !scene.is_tunnel;
        let port = if from_server { seen.sport } else { seen.dport };
        Self {
            proto: seen.proto,
            src: seen.src,
            dst: scene.ending.packet.addresses_known.then_some(seen.dst),
            port: (seen.proto.has_ports() && port != 0).then_some(port),
            port_is_source: from_server,
        }
    }
}
