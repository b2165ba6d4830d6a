//! `no_endpoints` in kube-proxy's IPVS mode, where no rule rejects the packet: the virtual server itself does.

use crate::diagnose::case::Case;
use crate::diagnose::{Cause, Evidence};
use crate::{Finding, Fix};

pub fn find(case: &Case<'_>) -> Option<Finding> {
    case.dropped_by_netfilter()?;
    let tuple = case.last.outermost();
    let mut servers = case.full_states().filter_map(|state| state.virtual_server(tuple));
    if !case.is_answered_here() || !servers.any(|server| server.backends.is_empty()) {
        return None;
    }
    let service = match case.context.objects.service_at(tuple.dst, tuple.dport, tuple.proto) {
        Some(service) => service.name.to_string(),
        None => format!("at {}", tuple.destination()),
    };
    Some(
        Finding::by(
            Cause::NoEndpoints,
            Evidence::Inferred,
            format!("IPVS: the Service {service} has no endpoints"),
        )
        .because(format!(
            "On {}, its virtual server has no backend that accepts new connections.",
            case.node.name
        ))
        .fix(
            Fix::advice("Give the Service a ready pod. Check its selector, and its pods' readiness.")
                .with_node_command(&case.node.name, ["ipvsadm", "-Ln"]),
        ),
    )
}
