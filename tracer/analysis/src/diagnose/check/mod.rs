//! Grades a `podpath check`: what the clients saw, set against what the nodes recorded.
//!
//! Only the check's own connections count. The recordings explain a failure, and may find one that the client
//! could not see; they never turn a client's failure into a pass.

mod log;
mod reconcile;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use serde::Serialize;

pub use self::log::{
    AppProtocol, Attempt, Client, ClientResult, ConnectOutcome, Defect, Destination, Expect, Log,
    MissingRecording, TargetObject,
};
use super::{Cause, FlowReport, Outcome, Party, Report, Verdict};
use crate::path::Direction;
use crate::prose::list;

/// Ordered from the worst to the best, so that `min` gives the grade of several.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Grade {
    Failed,
    Inconclusive,
    Passed,
}

/// One cell of a client-by-target matrix.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Trial {
    pub group: String,
    pub client: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub target: String,
    pub address: String,
    pub result: Grade,
    /// What the client saw, or in a passive check how its flows ended.
    pub seen: String,
    /// Its place among the report's flows. Absent where nothing was sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flow: Option<usize>,
    /// Why nothing was sent.
    #[serde(skip)]
    pub not_tried: Option<String>,
    #[serde(skip)]
    pub is_service: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Check {
    pub target: String,
    pub result: Grade,
    pub expect: Expect,
    pub passive: bool,
    pub trials: Vec<Trial>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub defects: Vec<Defect>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub not_recorded: Vec<MissingRecording>,
    pub not_tested: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

/// Grades the check, and leaves in `report` only the flows that count.
pub fn grade(mut log: Log, report: &mut Report) -> Check {
    let trials = if log.passive { watched(&mut log, report) } else { attempted(&mut log, report) };
    let defective = !log.defects.is_empty() && log.expect == Expect::Allowed;
    // An active check says which connections a missing node cost. A passive one can't know.
    let blind = log.passive && !log.absences.is_empty();
    let result = match trials.iter().map(|trial| trial.result).min() {
        _ if defective => Grade::Failed,
        Some(Grade::Passed) if blind => Grade::Inconclusive,
        worst => worst.unwrap_or(Grade::Inconclusive),
    };
    Check {
        target: log.target,
        result,
        expect: log.expect,
        passive: log.passive,
        trials,
        defects: log.defects,
        not_recorded: log.absences,
        not_tested: log.not_tested,
        notes: log.notes,
    }
}

fn attempted(log: &mut Log, report: &mut Report) -> Vec<Trial> {
    let (own, others) = reconcile::claim(&log.attempts, std::mem::take(&mut report.flows));
    let mut trials = Vec::new();
    for (attempt, recorded) in log.attempts.iter().zip(own) {
        let ending = &attempt.seen.ending;
        let flow = reconcile::flow(attempt, recorded, log.started);
        trials.push(Trial {
            group: attempt.group.clone(),
            client: attempt.client.name().to_owned(),
            target: attempt.destination.name.clone(),
            address: attempt.destination.to_string(),
            result: flow.as_ref().map_or(Grade::Inconclusive, |it| judge(log.expect, ending, &it.verdict)),
            seen: ending.to_string(),
            flow: flow.is_some().then_some(report.flows.len()),
            not_tried: if let ConnectOutcome::NotTried(why) = ending { Some(why.clone()) } else { None },
            is_service: matches!(attempt.destination.object(), Some(TargetObject::Service(_))),
        });
        report.flows.extend(flow);
    }
    let failed = others.iter().filter(|flow| flow.verdict.outcome.is_failure()).count();
    if failed > 0 {
        log.notes.push(format!(
            "Of the other traffic to these targets during the check, {failed} of {} flows failed. They are not the \
             check's own and do not count; --passive explains them.",
            others.len()
        ));
    }
    if log.expect == Expect::Allowed {
        note_untested(log);
    }
    trials
}

fn judge(expect: Expect, ending: &ConnectOutcome, verdict: &Verdict) -> Grade {
    let by_rule = matches!(verdict.cause, Some(Cause::NetworkPolicy | Cause::Firewall));
    // Where the reply failed, the request had arrived.
    let arrived = verdict.outcome == Outcome::Delivered || verdict.direction == Some(Direction::Reply);
    match expect {
        Expect::Allowed if ending.is_failure() || verdict.outcome.is_failure() => Grade::Failed,
        Expect::Allowed if verdict.outcome == Outcome::Delivered => Grade::Passed,
        Expect::Denied if ending.got_through() || arrived => Grade::Failed,
        Expect::Denied if verdict.outcome == Outcome::Unanswered => Grade::Failed,
        Expect::Denied if verdict.outcome.is_failure() && by_rule => Grade::Passed,
        _ => Grade::Inconclusive,
    }
}

/// Adds what the successful connections did not test.
fn note_untested(log: &mut Log) {
    let answered = || log.attempts.iter().filter(|attempt| attempt.seen.ending == ConnectOutcome::Answered);
    // One port that proves a size between two ends proves it for their other ports.
    let unproved = |proves: fn(&ClientResult) -> bool| {
        let ends = |attempt: &Attempt| (attempt.client.clone(), attempt.destination.address.ip());
        let proved: BTreeSet<_> = answered().filter(|attempt| proves(&attempt.seen)).map(ends).collect();
        let open =
            answered().filter(|it| !it.destination.address.ip().is_loopback() && !proved.contains(&ends(it)));
        short_list(open.map(|attempt| attempt.destination.address.ip().to_string()).collect())
    };
    let requests = unproved(|seen| seen.full_request)
        .map(|to| format!("whether a full-size packet reaches {to}: nothing confirmed one"));
    let replies = unproved(|seen| seen.full_reply)
        .map(|from| format!("full-size replies from {from}: the answers were smaller"));

    let mut remarks: BTreeMap<&str, BTreeSet<String>> = BTreeMap::new();
    for attempt in &log.attempts {
        if let Some(remark) = &attempt.seen.remark {
            remarks.entry(remark).or_default().insert(attempt.destination.to_string());
        }
    }
    let remarks = remarks
        .into_iter()
        .filter_map(|(remark, destinations)| Some(format!("{} {remark}.", short_list(destinations)?)));
    log.notes.extend(remarks);
    log.not_tested.extend(requests.into_iter().chain(replies));
}

fn short_list(names: BTreeSet<String>) -> Option<String> {
    (!names.is_empty()).then(|| list(&Vec::from_iter(names), 4))
}

/// One trial for each client and target that the real traffic had, graded by its worst flow.
fn watched(log: &mut Log, report: &mut Report) -> Vec<Trial> {
    let is_client = |client: &Client, party: &Party| match client.addresses.as_slice() {
        [] => party.host_network && party.node.as_ref() == Some(&client.node),
        addresses => addresses.contains(&party.address),
    };
    let clients = &log.watched_clients;
    report.flows.retain(|flow| clients.is_empty() || clients.iter().any(|it| is_client(it, &flow.client)));

    let is_called = |destination: &Destination| {
        let wanted = (destination.address.ip(), destination.address.port());
        report.flows.iter().any(|flow| {
            let ends = [(flow.dst, flow.dport), (flow.server.address, flow.server.port)];
            let fits = flow.dport.is_none() || flow.proto == destination.app_protocol.proto().to_string();
            fits && ends.iter().any(|&(address, port)| (address, port.unwrap_or(0)) == wanted)
        })
    };
    let idle = log.watched_destinations.iter().filter(|destination| !is_called(destination));
    let idle = short_list(
        idle.map(|destination| format!("{} {destination}", destination.name).trim_start().to_owned())
            .collect(),
    );
    log.not_tested.extend(idle.map(|idle| format!("{idle}, to which no traffic was seen")));

    let mut cells: BTreeMap<_, Vec<(Grade, usize)>> = BTreeMap::new();
    for (place, flow) in report.flows.iter().enumerate() {
        let key = (target_name(flow), address(flow), party_name(&flow.client));
        cells.entry(key).or_default().push((judge(log.expect, &ConnectOutcome::Sent, &flow.verdict), place));
    }
    let trial = |((target, address, client), flows): (_, Vec<(Grade, usize)>)| {
        let is_healthy =
            |index: usize| report.flows.get(index).is_some_and(|it| it.verdict.degraded.is_none());
        let &(result, flow) = flows.iter().min_by_key(|&&(grade, index)| (grade, is_healthy(index)))?;
        let alike = flows.iter().filter(|(grade, _)| *grade == result).count();
        let seen = format!("{alike} of {} flows", flows.len());
        Some(Trial {
            group: "Real traffic".into(),
            client,
            target,
            address,
            result,
            seen,
            flow: Some(flow),
            not_tried: None,
            is_service: report.flows.get(flow)?.service.is_some(),
        })
    };
    cells.into_iter().filter_map(trial).collect()
}

fn party_name(party: &Party) -> String {
    let host = party.node.clone().filter(|_| party.host_network);
    party.pod.clone().or(host).unwrap_or_else(|| party.address.to_string())
}

fn target_name(flow: &FlowReport) -> String {
    match (&flow.service, &flow.server) {
        (Some(service), _) => format!("svc/{service}"),
        (_, server) if server.address != flow.dst => String::new(),
        (_, Party { pod: Some(pod), .. }) => format!("pod/{pod}"),
        (_, Party { node: Some(node), host_network: true, .. }) => format!("node/{node}"),
        _ => String::new(),
    }
}

fn address(flow: &FlowReport) -> String {
    let address = flow.dport.map_or(flow.dst.to_string(), |port| SocketAddr::new(flow.dst, port).to_string());
    if flow.proto == "tcp" { address } else { format!("{address}/{}", flow.proto) }
}
