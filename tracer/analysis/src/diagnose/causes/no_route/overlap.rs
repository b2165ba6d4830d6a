//! Calico masquerades only what leaves its pools. A pool that contains the nodes' network exempts every host on it,
//! and a host that is not a node has no route back to a pod.

use super::missing::is_pod_address;
use crate::Finding;
use crate::consistency::calico_pools;
use crate::diagnose::case::Case;
use crate::diagnose::{Cause, Evidence};
use crate::path::{Direction, Place};

/// Puts the overlap behind a missing route, where there is one. With the far host not recorded, it is a suspicion.
pub fn explain(case: &Case<'_>, finding: Option<Finding>) -> Option<Finding> {
    let unseen = case.direction == Direction::Request
        && case.departure().is_some_and(|crossing| crossing.peer.is_none() && crossing.far().is_none());
    if finding.is_none() && !unseen {
        return None;
    }
    let Some((sentence, advice)) = pool_overlap(case) else { return finding };
    let suspicion = || {
        let what = format!("{} has no return route to the pod", case.flow.tuple().dst);
        Finding::new(Cause::NoRoute, Evidence::Inferred, what)
    };
    Some(Finding { why: vec![sentence], ..finding.unwrap_or_else(suspicion) }.fix_advice(advice))
}

fn pool_overlap(case: &Case<'_>) -> Option<(String, String)> {
    let tuple = *case.flow.tuples.last()?;
    let (client, _) = case
        .owner(case.flow.tuple().src)
        .filter(|(_, place)| *place == Place::Pod && tuple.src == case.flow.tuple().src)?;
    let state = client.node.full_before(client.node.netns, client.node.until)?;
    let pool = calico_pools(state).into_iter().find(|pool| pool.contains(&tuple.dst))?;
    let network = state.addresses.iter().find(|own| {
        pool.contains(&own.net.addr())
            && state.link(own.device).is_some_and(|link| link.tunnel.is_none() && !link.loopback)
            && own.net.prefix_len() < own.net.max_prefix_len()
    })?;
    case.owner(tuple.dst).is_none_or(|(at, place)| !is_pod_address(&at, place, tuple.dst)).then(|| {
        (
            format!(
                "The pod pool {pool} overlaps the node network {}, so {} did not masquerade the request, and {} saw the pod's own address.",
                network.net.trunc(), client.name(), tuple.dst
            ),
            format!("Move the pods to a pool that does not contain {}.", network.net.trunc()),
        )
    })
}
