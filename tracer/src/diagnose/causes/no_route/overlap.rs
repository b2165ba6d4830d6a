//! Calico masquerades only what leaves its pools. A pool that contains the nodes' network exempts every host on it,
//! and a host that is no node has no route back to a pod.

use super::missing::is_pod_address;
use crate::diagnose::case::Case;
use crate::diagnose::finding::Finding;
use crate::diagnose::{Cause, Evidence};
use crate::path::{Direction, Place};
use crate::recording::DumpSource;
use ipnet::IpNet;

/// Puts the overlap behind a missing route, where there is one. With the far host not recorded, it is a suspicion.
pub fn explain(case: &Case<'_>, finding: Option<Finding>) -> Option<Finding> {
    let unseen = case.direction == Direction::Request
        && case.departure().is_some_and(|crossing| crossing.peer.is_none() && crossing.far().is_none());
    if finding.is_none() && !unseen {
        return None;
    }
    let Some((sentence, advice)) = pool_overlap(case) else { return finding };
    let suspicion = || {
        let what = format!("{} has no route back to the pod", case.flow.tuple().dst);
        Finding::new(Cause::NoRoute, Evidence::Inferred, what)
    };
    Some(Finding { why: vec![sentence], ..finding.unwrap_or_else(suspicion) }.advising(advice))
}

fn pool_overlap(case: &Case<'_>) -> Option<(String, String)> {
    let tuple = *case.flow.tuples.last()?;
    let (client, _) = case
        .owner(case.flow.tuple().src)
        .filter(|(_, place)| *place == Place::Pod && tuple.src == case.flow.tuple().src)?;
    let state = client.node.full_before(client.node.netns, client.node.until)?;
    let sets = state
        .firewall
        .iter()
        .flat_map(|firewall| &firewall.dumps)
        .filter(|dump| dump.source == DumpSource::Ipset);
    let pool = sets.flat_map(|dump| dump.text.lines()).find_map(|line| {
        let mut words = line.strip_prefix("add cali")?.split(' ');
        words.next().filter(|set| set.ends_with("-pools"))?;
        words.next()?.parse::<IpNet>().ok().filter(|pool| pool.contains(&tuple.dst))
    })?;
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
