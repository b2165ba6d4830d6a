//! `other`, by a tc program or filter. Calico's and Cilium's eBPF dataplanes work there, out of podpath's sight.

use crate::diagnose::case::Case;
use crate::diagnose::finding::Finding;
use crate::diagnose::{Cause, Evidence, Outcome};
use crate::path::Fate;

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
    let finding = match (programs, case.site.and_then(|site| site.reason())) {
        (Some(programs), _) if dropped.is_some() => {
            Finding::new(Cause::Other, evidence, format!("a tc or XDP program discarded it ({programs})"))
        }
        (None, Some(reason)) => {
            Finding::new(Cause::Other, evidence, format!("a tc or XDP program discarded it ({reason})"))
        }
        (Some(programs), _) => Finding {
            outcome: Some(Outcome::Unknown),
            ..Finding::new(
                Cause::Other,
                evidence,
                format!("a program may have taken it elsewhere ({programs})"),
            )
        },
        (None, None) => return None,
    };
    Some(
        finding
            .because("podpath can't see what such a program decides. Calico's and Cilium's eBPF modes enforce their policies there, not in netfilter.")
            .advising("Ask the program's owner: `bpftool net`, `tc filter show`, or the network plugin's own tools."),
    )
}
