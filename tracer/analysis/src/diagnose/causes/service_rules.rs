//! `service_rules`: kube-proxy on the first node did not translate a Service's address, or chose a backend that the
//! Service no longer has. The packet may then fail anywhere.

use std::net::{IpAddr, SocketAddr};

use crate::Finding;
use crate::consistency::{Cluster, Lag, Member, ServiceView};
use crate::diagnose::case::Case;
use crate::diagnose::{Cause, Evidence, Outcome};
use crate::path::{Direction, Place};

pub fn find(case: &Case<'_>, cluster: &Cluster<'_>, symptom: Option<&Finding>) -> Option<Finding> {
    let (asked, cause) = (case.flow.tuple(), symptom.map(|symptom| symptom.cause));
    if case.direction != Direction::Request
        || !asked.proto.has_ports()
        || cause == Some(Cause::ConntrackStale)
    {
        return None;
    }
    let mut on_nodes = case.trail.steps().filter(|step| step.event.netns == case.flow.node(step.node).netns);
    let first = on_nodes.clone().next()?;
    let translated = on_nodes.find(|step| step.packet.own_tuple().destination() != asked.destination());
    let member = cluster.member(&case.flow.node(translated.unwrap_or(first).node).name)?;
    let frontend = cluster.frontend(member, asked.destination(), asked.proto);
    let view = ServiceView::new(cluster, frontend, asked.dst);
    let is_gone = |address: IpAddr| match case.owner(address) {
        Some((_, place)) => place == Place::Vacant,
        None => {
            address == case.last.packet.own_tuple().dst
                && matches!(cause, Some(Cause::NoRoute | Cause::Neighbour))
        }
    };
    match translated {
        Some(step) => {
            let backend = step.packet.own_tuple().destination();
            let is_vacant = case.owner(backend.ip()).is_some_and(|(_, place)| place == Place::Vacant);
            let stale_slice =
                || (is_vacant && view.lists_unknown_pod(backend)).then(|| stale_endpoint(&view, backend));
            stale_backend(cluster, member, &view, backend, &is_gone).or_else(stale_slice)
        }
        None => untranslated(case, member, &view, cause, &is_gone),
    }
}

fn stale_backend(
    cluster: &Cluster<'_>,
    member: &Member<'_>,
    view: &ServiceView<'_, '_>,
    backend: SocketAddr,
    is_gone: &dyn Fn(IpAddr) -> bool,
) -> Option<Finding> {
    let mut modes =
        member.service_rules().of(view.frontend).map(|(_, port)| port.backends.contains(&backend));
    if !modes.clone().any(|has_it| has_it) {
        return None;
    }
    let is_in_one_mode = modes.any(|has_it| !has_it);
    if is_in_one_mode && (is_gone(backend.ip()) || view.is_stale(member, backend, is_gone)) {
        let conflict = cluster.leftover_service_rules(member, is_gone)?;
        return Some(
            conflict.finding.because(format!("The old rules still send {} to {backend}.", view.name())),
        );
    }
    view.is_stale(member, backend, is_gone).then(|| view.explain(member, Lag::StaleBackend(backend)))
}

fn stale_endpoint(view: &ServiceView<'_, '_>, backend: SocketAddr) -> Finding {
    let what = format!("an EndpointSlice of {} lists {backend}, and no pod has that address", view.name());
    Finding::new(Cause::NoEndpoints, Evidence::Inferred, what)
        .because("kube-proxy follows the EndpointSlices, so restarting it does not help.")
        .fix_advice(
            "Check that kube-controller-manager runs, and delete the stale EndpointSlice. For a Service without a selector, \
             correct what writes its endpoints.",
        )
}

fn untranslated(
    case: &Case<'_>,
    member: &Member<'_>,
    view: &ServiceView<'_, '_>,
    cause: Option<Cause>,
    is_gone: &dyn Fn(IpAddr) -> bool,
) -> Option<Finding> {
    let finding = match view.lag(member, is_gone) {
        Some(lag @ Lag::NoRule) => view.explain(member, lag),
        Some(lag @ Lag::NoBackend) if cause == Some(Cause::NoEndpoints) || case.departure().is_some() => {
            view.explain(member, lag)
        }
        None if case.departure().is_some() => view.without_endpoints(member)?,
        _ => return None,
    };
    let Some(crossing) = case.departure() else { return Some(finding) };
    let device = crossing.device.map_or_else(String::new, |link| format!(" by {}", link.name));
    let left = format!(
        "The packet left {}{device} untranslated, and no host has a Service's address.",
        case.node.name
    );
    Some(Finding { outcome: Some(Outcome::Lost), ..finding.because(left) })
}
