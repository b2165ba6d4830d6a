//! Has each client make its connections, as often as `--count` says.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;

use super::agents::{Agents, each};
use crate::cluster::Request;
use crate::cluster::connect::{self, Authorities, Surroundings};
use crate::cluster::plan::CheckPlan;
use crate::cluster::protocol::ConnectRequest;
use crate::cluster::target::without_query;
use podpath_analysis::diagnose::check::{Attempt, ClientResult, ConnectOutcome};

/// The last packets are still in flight when the clients are done.
const DRAIN_TIME: Duration = Duration::from_millis(200);
/// Where the policies deny a connection, waiting past its first retransmission shows nothing more.
const DENIED_TIMEOUT: Duration = Duration::from_millis(1200);
/// So many requests, and their results, fit a ConfigMap.
const BATCH_SIZE: usize = 512;

/// An attempt, after its place in the plan and its round of `--count`.
type Turn = (usize, u32, Attempt);

/// Replaces the plan's attempts by those that were made.
pub async fn make(agents: &Agents<'_>, plan: &mut CheckPlan, request: &Request) {
    let planned = std::mem::take(&mut plan.log.attempts);
    let mut by_machine: BTreeMap<(bool, String), Vec<Turn>> = BTreeMap::new();
    let mut done = Vec::new();
    for (round, (place, attempt)) in
        (0..request.count).flat_map(|round| planned.iter().enumerate().map(move |it| (round, it)))
    {
        let list = match attempt.destination.address.ip().is_unspecified() {
            true => &mut done,
            false => by_machine.entry((attempt.client.is_outside, attempt.client.node.clone())).or_default(),
        };
        list.push((place, round, attempt.clone()));
    }
    let (denied, bundles) = (&plan.denied, &plan.bundles);
    let connect = async |((is_outside, node), mut attempts): ((bool, String), Vec<Turn>)| {
        for batch in attempts.chunks_mut(BATCH_SIZE) {
            let first_round = batch[0].1;
            let ask = |(place, round, attempt): &Turn| ConnectRequest {
                client: attempt.client.clone(),
                destination: attempt.destination.clone(),
                delay: request.interval * (round - first_round),
                connect_timeout: if denied.contains(place) {
                    DENIED_TIMEOUT.min(request.timeout)
                } else {
                    request.timeout
                },
                timeout: request.timeout,
            };
            let requests = batch.iter().map(ask).collect();
            let seen = match agents.agent(&node) {
                _ if is_outside => connect_here(requests, bundles).await,
                Some(agent) => agent.connect(requests, bundles.clone()).await,
                None => break,
            };
            let lost =
                |error| ConnectOutcome::NotTried(format!("podpath lost its connection to {node}: {error:#}"));
            let seen = seen.unwrap_or_else(|error| vec![ClientResult::only(lost(error)); batch.len()]);
            for ((_, round, attempt), mut seen) in batch.iter_mut().zip(seen) {
                // The name was looked up once, before the trace.
                seen.steps.dns_ms = seen.steps.dns_ms.or(attempt.seen.steps.dns_ms.filter(|_| *round == 0));
                attempt.seen = seen;
            }
        }
        attempts
    };
    // Repeats take long, and should all see the same time.
    let made = if request.count > 1 {
        join_all(by_machine.into_iter().map(connect)).await
    } else {
        each(by_machine, connect).await
    };
    done.extend(made.into_iter().flatten());
    done.sort_by_key(|&(place, round, _)| (round, place));
    plan.log.attempts = done.into_iter().map(|(.., attempt)| attempt).collect();
    let log = &mut plan.log;
    let destinations =
        log.attempts.iter_mut().map(|it| &mut it.destination).chain(&mut log.watched_destinations);
    for http in destinations.filter_map(|destination| destination.http.as_mut()) {
        http.path = without_query(&http.path).to_owned();
    }
    if !planned.is_empty() {
        tokio::time::sleep(DRAIN_TIME).await;
    }
}

async fn connect_here(
    requests: Vec<ConnectRequest>,
    bundles: &BTreeMap<String, String>,
) -> Result<Vec<ClientResult>> {
    let mut authorities = Authorities::new(bundles);
    let connect = move || {
        if requests.iter().any(|request| Authorities::needs_system(&request.destination.tls.trust)) {
            authorities.add_own_system();
        }
        connect::all(&Vec::from_iter(&requests), &Surroundings { authorities, tunnel_mtu: None })
    };
    Ok(tokio::task::spawn_blocking(connect).await?)
}
