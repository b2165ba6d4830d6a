//! Why an open connection was reset, by who sent the reset: `application`, `middlebox` or `duplicate_address`.

use crate::Finding;
use crate::diagnose::context::{Context, Moment};
use crate::diagnose::paths::MIN_IDLE;
use crate::diagnose::progress::{Reset, Resetter, Waiting};
use crate::diagnose::{Cause, Evidence, words};
use crate::path::{Direction, Flow, Step};

pub const KEEP_ALIVE: &str = "Have the client or the server send TCP keep-alives more often than that, or raise the idle timeout \
                              of the load balancer, NAT gateway or firewall between the nodes.";

/// None where the recordings do not show who sent it.
pub fn explain(context: Context<'_>, flow: &Flow<'_>, reset: &Reset<'_>) -> Option<Finding> {
    let first = reset.trail.first();
    let finding = match reset.by {
        Resetter::Server => by_server(reset),
        Resetter::OtherHost(server) => by_other_host(context, flow, first, server),
        Resetter::Middlebox(claimed) => {
            let end = if first.direction == Direction::Reply { "server" } else { "client" };
            let name = &flow.node(claimed.node).name;
            by_middlebox(reset, Evidence::Observed).because(format!("The reset has the {end}'s address, but {name} sent no reset."))
        }
        Resetter::OtherDistance => by_middlebox(reset, Evidence::Inferred)
            .because("The reset has the server's address, but another TTL than the server's packets, so it came from somewhere else."),
        Resetter::Unrecorded => return None,
    };
    Some(Finding { node: Some(flow.node(first.node).name.clone()), ..finding })
}

fn by_server(reset: &Reset<'_>) -> Finding {
    let (what, evidence) = match reset.waiting {
        Waiting::FirstByte => ("the server accepted the connection and then aborted it", Evidence::Observed),
        Waiting::Request => ("the server aborted the connection without answering", Evidence::Observed),
        // The answer may have been whole.
        Waiting::Answer | Waiting::Nothing => {
            ("the server aborted the connection in its answer", Evidence::Inferred)
        }
    };
    let was_idle = (reset.idle >= MIN_IDLE && reset.waiting == Waiting::Request).then(|| {
        format!(
            "Before the reset, the connection was quiet for {}. The server may have a timeout.",
            words::seconds(reset.idle)
        )
    });
    Finding::new(Cause::Application, evidence, what)
        .because("The reset came from the server's own socket, so the network is not at fault.")
        .noting(was_idle)
        .fix_advice("Read the server's log. A process resets a connection when it crashes, is restarted, or closes with data unread.")
}

pub fn by_middlebox(reset: &Reset<'_>, evidence: Evidence) -> Finding {
    if reset.idle < MIN_IDLE {
        return Finding::new(Cause::Middlebox, evidence, "something between the nodes sent the reset").fix_advice(
            "Look for a firewall, intrusion prevention system or load balancer between the nodes that inspects this traffic.",
        );
    }
    let what = "something between the nodes forgot the connection while it was idle";
    Finding::new(Cause::Middlebox, evidence, what)
        .because(format!("The connection worked, and was then idle for {}.", words::seconds(reset.idle)))
        .fix_advice(KEEP_ALIVE)
}

/// A host that does not know a connection resets it. Something moved the connection's packets there.
fn by_other_host(context: Context<'_>, flow: &Flow<'_>, reset: &Step, server: &Step) -> Finding {
    let (here, there) = (&flow.node(reset.node).name, &flow.node(server.node).name);
    let address = reset.packet.tuple.src;
    let has_it = |step: &Step| {
        let node = context.at(step.node, Moment(reset.node, reset.event.time));
        node.node.around(step.event.netns, node.time).any(|state| state.device_of(address).is_some())
    };
    if here != there && has_it(reset) && has_it(server) {
        return Finding::new(Cause::DuplicateAddress, Evidence::Observed, format!("both {there} and {here} have the address {address}"))
            .because(format!("The connection was open on {there}. Then its packets went to {here}, which did not know it."))
            .fix_advice(format!(
                "Only one node may have {address}. Check the leader election of what assigns it, such as kube-vip, MetalLB or \
                 keepalived, and remove it from the other node."
            ));
    }
    let what = match here == there {
        true => {
            "its packets no longer reached the server's pod, and another socket on that node refused them"
                .to_owned()
        }
        false => format!("the connection was open on {there}, and then its packets went to {here}"),
    };
    Finding::new(Cause::Other, Evidence::Observed, what)
        .because("That happens when an address or a route moves, or when a load balancer or conntrack forgets a connection.")
        .fix_advice(format!("Find out what changed the path to {address}. The client must connect again."))
}
