//! `other`, by a tc program or filter. Calico's and Cilium's eBPF dataplanes work there, where podpath can't see. If
//! the objects deny the packet on that node, it is `network_policy`, inferred.

use crate::diagnose::case::Case;
use crate::diagnose::{Cause, Evidence, Outcome};
use crate::path::{Direction, Fate};
use crate::policy::enforcer::program::{self, Prediction};
use crate::policy::enforcer::{Dataplane, Enforcer};
use crate::policy::{Addresses, DeniedPacket};
use crate::prose::sentence;
use crate::{Command, Finding, Fix};

pub fn find(case: &Case<'_>) -> Option<Finding> {
    let functions = ["__netif_receive_skb", "__dev_queue_xmit", "sch_handle_", "tc_run"];
    let dropped = case.dropped_by(&["TC_INGRESS", "TC_EGRESS", "XDP"], &functions);
    let evidence = dropped.or((case.trail.fate == Fate::Vanished).then_some(Evidence::Inferred))?;
    let here = case
        .trail
        .steps()
        .rev()
        .take_while(|step| step.node == case.last.node && step.event.netns == case.last.event.netns);
    let devices: Vec<_> =
        here.flat_map(|step| [step.event.device, step.event.route_device]).flatten().collect();
    let links =
        devices.iter().flat_map(|&device| case.full_states().filter_map(move |state| state.link(device)));
    let link = links.into_iter().find(|link| !link.programs.is_empty());
    let programs = link.map(|link| format!("{} has {}", link.name, link.programs.join(", ")));
    let names = link.iter().flat_map(|link| link.programs.iter().chain([&link.name]));
    let neighbours = case.states().flat_map(|state| &state.links).map(|link| &link.name);
    let dataplane = Dataplane::named_by(names.chain(neighbours).map(String::as_str));
    let finding = match (programs, case.site.and_then(|site| site.reason())) {
        (Some(programs), _) if dropped.is_some() => {
            Finding::new(Cause::Other, evidence, format!("a tc or XDP program dropped it ({programs})"))
        }
        (None, Some(reason)) => {
            Finding::new(Cause::Other, evidence, format!("a tc or XDP program dropped it ({reason})"))
        }
        (Some(programs), _) => Finding {
            outcome: Some(Outcome::Unknown),
            ..Finding::new(Cause::Other, evidence, format!("a program may have redirected it ({programs})"))
        },
        (None, None) => return None,
    };
    let by_objects = match predict(case, dataplane) {
        Prediction::Denied(denial) if dropped.is_some() => {
            return Some(denial.because(sentence(&finding.what.statement())).because(dataplane.limit()));
        }
        Prediction::Denied(denial) => {
            Some(format!("According to the saved objects, it is denied{}.", denial.what.suffix()))
        }
        Prediction::Unknown(reason) => {
            Some(format!("The saved objects do not say whether policy denies it: {reason}."))
        }
        Prediction::NotDenied => None,
    };
    Some(
        finding
            .because("podpath can't see what such a program decides. Calico's and Cilium's eBPF modes enforce their policies there, not in netfilter.")
            .noting(by_objects)
            .fix(
                Fix::advice("Find out who owns the program, and use the network plugin's own tools to see why.")
                    .with_command(case.location(), Command::new(["bpftool", "net"])),
            ),
    )
}

/// Policy lets replies pass, and looks inside a tunnel packet only once it is unwrapped.
fn predict(case: &Case<'_>, dataplane: Dataplane) -> Prediction {
    if case.direction == Direction::Reply || case.last.packet.tunnel.is_some() || case.in_pod() {
        return Prediction::NotDenied;
    }
    let owner = |address| super::rule::owner(case, address);
    let packet = DeniedPacket {
        addresses: Addresses { objects: case.context.objects, host: case.states().next(), owner: &owner },
        node: Some(&case.node.name),
        seen: case.last.packet.tuple,
        client: Some(case.flow.tuple()),
        is_tunnel: false,
        is_reply: false,
        is_accepted_later: &|| false,
    };
    program::predict(&packet, Enforcer::Program(dataplane), |node, addresses| {
        node == Some(&case.node.name)
            || addresses.iter().any(|&address| case.node.netns_of(address).is_some())
    })
}
