//! Lets the objects decide among replay's endings, where the dumps lack the sets behind the policies' rules.

use podpath_netfilter::{Decision, Ending, Replay};

use super::denial::{checkpoint, is_same_decision};
use super::reach::{Evaluator, Reach};
use super::{DropContext, node_denial};

pub const SETTLED: &str = "The dumps alone leave open which of the policies' rules match, so the saved objects decide \
                           that. This assumes that the node is up to date with them.";

/// An open replay without the endings that the objects rule out, if that leaves one result. `context` gives each
/// ending's surroundings.
pub fn settled<'a>(replay: &'a Replay, context: impl Fn(&'a Ending) -> DropContext<'a>) -> Option<Replay> {
    if replay.result != Decision::Unknown || replay.omitted > 0 {
        return None;
    }
    let possible = possible_endings(&replay.endings, context);
    let result = possible.first()?.result;
    (result != Decision::Unknown && possible.iter().all(|ending| ending.result == result)).then(|| Replay {
        result,
        endings: possible.into_iter().cloned().collect(),
        omitted: 0,
        premises: replay.premises.iter().cloned().chain([SETTLED.to_owned()]).collect(),
        doubts: replay.doubts.clone(),
    })
}

fn possible_endings<'a>(
    endings: &'a [Ending],
    context: impl Fn(&'a Ending) -> DropContext<'a>,
) -> Vec<&'a Ending> {
    let mut possible: Vec<_> = endings.iter().collect();
    for ending in endings {
        match verdict(&context(ending)) {
            Some((_, false)) => possible.retain(|other| !std::ptr::eq(*other, ending)),
            Some((chain, true)) => {
                let meets_endpoint = |other: &Ending| other.steps.iter().any(|step| step.rule.chain == chain);
                possible.retain(|other| other.rule == ending.rule || !meets_endpoint(other));
            }
            None => {}
        }
    }
    if possible.is_empty() { endings.iter().collect() } else { possible }
}

/// For an ending at a policy's denial: the endpoint's chain, and whether the objects deny the packet there too. None
/// unless they hold just the policies that the chain has, and so describe these rules.
fn verdict(context: &DropContext<'_>) -> Option<(String, bool)> {
    let (ending, objects) = (context.ending, context.objects);
    let rule = ending.rule.as_ref().filter(|_| ending.result.discards() && ending.packet.addresses_known)?;
    let node = node_denial(context, rule)?;
    let (evaluator, at) = (Evaluator::new(objects), checkpoint(&context.denied_packet(), &node)?);
    let mut on_node =
        node.policies().map(|policy| Some(&policy.find(objects)?.id)).collect::<Option<Vec<_>>>()?;
    let mut saved: Vec<_> = evaluator.selecting(at).iter().map(|policy| &policy.id).collect();
    on_node.sort();
    saved.sort();
    let check = evaluator.check(at, context.seen().into());
    let has_port = !context.seen().proto.has_ports() || context.seen().dport != 0;
    let is_settled = on_node == saved && has_port && check.result != Reach::Unknown;
    Some((node.chain.clone().filter(|_| is_settled)?, is_same_decision(&node, &check, &evaluator)))
}
