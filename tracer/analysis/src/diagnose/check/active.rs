//! The trials of a check's own connections.

use std::collections::BTreeMap;

use super::{
    Attempt, ConnectOutcome, Defect, Expect, Grade, Log, Role, Trial, answer, judge, reconcile, setup,
};
use crate::diagnose::{Cause, FlowReport, Limits, Outcome, Report};
use crate::kubernetes::Objects;

/// Leaves the check's own flows in the report, and returns the others too.
pub fn trials(
    log: &mut Log,
    report: &mut Report,
    objects: &Objects,
    limits: Limits,
) -> (Vec<Trial>, Vec<FlowReport>) {
    let attempts = std::mem::take(&mut log.attempts);
    let (own, others) = reconcile::claim(&attempts, std::mem::take(&mut report.flows));
    let mut trials = Vec::new();
    for (attempt, recorded) in attempts.iter().zip(own) {
        let never_arrived = recorded.is_none() && would_have_shown(attempt, log, report, &others, objects);
        let Some(mut flow) = reconcile::flow(attempt, recorded, log.started) else {
            trials.push(Trial::of(attempt, Grade::Inconclusive, None));
            continue;
        };
        if never_arrived {
            setup::never_arrived(attempt, &mut flow);
        }
        let is_by_design = never_arrived
            && attempt.destination.role == Role::BehindLoadBalancer
            && balancer_works(&attempts);
        let grade = match is_by_design {
            true => inconclusive(log, BEHIND_A_WORKING_BALANCER.to_owned()),
            false => grade(attempt, &mut flow, log, objects),
        };
        let mut trial = Trial::of(attempt, grade, Some((report.flows.len(), &flow)));
        if matches!(trial.cause, Some(Cause::Certificate | Cause::HttpStatus)) {
            trial.seen = flow.verdict.clause.as_ref().map_or(trial.seen, |clause| clause.statement());
        }
        trials.push(trial);
        report.flows.push(flow);
    }
    missing_routes(&attempts, log);
    if log.repeated {
        trials = merge(&attempts, trials, &report.flows, limits);
    }
    log.attempts = attempts;
    (trials, others)
}

const BEHIND_A_WORKING_BALANCER: &str = "The load balancer works, but this machine does not reach the node ports behind it. They may be open only to it.";

fn balancer_works(attempts: &[Attempt]) -> bool {
    let mut to_balancer = attempts.iter().filter(|it| it.destination.role == Role::LoadBalancer).peekable();
    to_balancer.peek().is_some() && to_balancer.all(|it| it.seen.ending == ConnectOutcome::Answered)
}

fn inconclusive(log: &mut Log, note: String) -> Grade {
    if !log.notes.contains(&note) {
        log.notes.insert(0, note);
    }
    Grade::Inconclusive
}

/// Whether a failed connection from outside would be in a recording if it had arrived. Behind a NAT or a proxy it has
/// another source, so no stranger may have called that address either.
fn would_have_shown(
    attempt: &Attempt,
    log: &Log,
    report: &Report,
    others: &[FlowReport],
    objects: &Objects,
) -> bool {
    let (ending, address) = (&attempt.seen.ending, attempt.destination.address);
    let is_complete = |name: &str| report.nodes.iter().any(|it| it.name == name && it.lost_events == 0);
    let is_recorded = match &attempt.destination.node {
        Some(node) => is_complete(node) && log.absences.iter().all(|it| it.node != *node),
        None => {
            log.absences.is_empty() && objects.nodes().all(|node| node.windows || is_complete(&node.name))
        }
    };
    let service = objects.service_at(address.ip(), address.port(), attempt.destination.app_protocol.proto());
    let node_ports = || service.iter().flat_map(|it| &it.ports).filter_map(|port| port.node_port);
    let may_be_it = |flow: &FlowReport| {
        let is_passed_on =
            attempt.destination.role == Role::LoadBalancer && node_ports().any(|it| Some(it) == flow.dport);
        let is_same_host = flow.dst == address.ip()
            || objects.node_at(flow.dst).is_some_and(|it| Some(it) == attempt.destination.node.as_deref());
        is_passed_on || is_same_host && flow.dport == Some(address.port())
    };
    attempt.client.is_outside
        && ending.is_failure()
        && !ending.got_through()
        && is_recorded
        && !others.iter().any(may_be_it)
}

fn grade(attempt: &Attempt, flow: &mut FlowReport, log: &mut Log, objects: &Objects) -> Grade {
    let (role, ending) = (attempt.destination.role, &attempt.seen.ending);
    if role == Role::Path && flow.verdict.cause == Some(Cause::NoListener) {
        flow.verdict = reconcile::reached(attempt, flow.server.node.clone());
        return Grade::Passed;
    }
    if log.expect == Expect::Denied && !role.is_resolver() {
        return judge(Expect::Denied, ending, &flow.verdict);
    }
    answer::judge(attempt, flow, objects);
    if flow.verdict.outcome != Outcome::Delivered
        && (ending.is_failure() || flow.verdict.outcome.is_failure())
    {
        setup::explain(attempt, flow, objects).into_iter().for_each(|defect| log.add_defect(defect));
    }
    match judge(Expect::Allowed, ending, &flow.verdict) {
        Grade::Failed if log.expect == Expect::Denied => Grade::Inconclusive,
        Grade::Passed => answer::doubt(attempt).map_or(Grade::Passed, |doubt| inconclusive(log, doubt)),
        grade => grade,
    }
}

/// A proxy that answers 404 where all its backends know the path has no route to them.
fn missing_routes(attempts: &[Attempt], log: &mut Log) {
    let route =
        |it: &Attempt| Some((it.destination.host.clone(), it.destination.http.as_ref()?.path.clone()));
    let is_backend = |attempt: &&Attempt| attempt.destination.role == Role::IngressBackend;
    let not_found = attempts.iter().filter(|it| it.seen.status == Some(404) && !is_backend(it));
    for attempt in
        not_found.filter(|it| it.destination.http.as_ref().is_some_and(|it| it.expected_status.is_none()))
    {
        let mut backends =
            attempts.iter().filter(is_backend).filter(|it| route(it) == route(attempt)).peekable();
        if backends.peek().is_some() && backends.all(|it| it.seen.status.is_some_and(|status| status != 404))
        {
            let (host, path) = route(attempt).unwrap_or_default();
            let why = format!(
                "The ingress controller answers 404 for {}{path}, but the backends know that path.",
                host.unwrap_or_default()
            );
            let advice = "The controller has not taken this route. Check the Ingress's class, and read the controller's log.";
            log.add_defect(Defect::new(log.target.clone(), why).with_fix(advice));
        }
    }
}

fn merge(attempts: &[Attempt], trials: Vec<Trial>, flows: &[FlowReport], limits: Limits) -> Vec<Trial> {
    let (mut places, mut cells) = (BTreeMap::new(), Vec::<Vec<Trial>>::new());
    for (attempt, trial) in attempts.iter().zip(trials) {
        let place =
            *places.entry((&attempt.group, &attempt.client, &attempt.destination)).or_insert(cells.len());
        cells.resize_with(cells.len().max(place + 1), Vec::new);
        cells[place].push(trial);
    }
    cells.into_iter().filter_map(|repeats| Trial::merged(repeats, flows, limits.max_loss_percent)).collect()
}
