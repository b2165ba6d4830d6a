use super::*;
use crate::diagnose::FlowReport;
use podpath_recording::{Proto, Tuple};

const SERVER: &str = "10.0.1.9:443";

fn grade(log: Log, report: &mut Report) -> Check {
    super::grade(log, report, &Objects::default(), &[], Limits::default())
}

fn attempt(sport: u16, ending: ConnectOutcome) -> Attempt {
    let address = SERVER.parse().unwrap();
    Attempt {
        group: "web".into(),
        client: Client::host("a"),
        destination: Destination::new("pod/n/web".into(), address, AppProtocol::Tls, Some("b")),
        seen: ClientResult { source: Some(([10, 0, 0, 1], sport).into()), ..ClientResult::only(ending) },
    }
}

fn recorded(sport: u16, outcome: Outcome, cause: Option<Cause>) -> FlowReport {
    let mut flow = reconcile::flow(&attempt(sport, ConnectOutcome::Sent), None, Default::default()).unwrap();
    flow.tuples = vec![Tuple { proto: Proto::TCP, src: flow.src, sport, dst: flow.dst, dport: 443 }];
    (flow.verdict.outcome, flow.verdict.cause) = (outcome, cause);
    flow
}

fn graded(expect: Expect, ending: ConnectOutcome, flows: Vec<FlowReport>) -> (Check, Report) {
    let mut report = Report { flows, ..Report::default() };
    let check = grade(Log { expect, attempts: vec![attempt(1, ending)], ..Log::default() }, &mut report);
    (check, report)
}

#[test]
fn no_recording_overrules_a_failure_that_the_client_saw() {
    let words = || "no".to_owned();
    let failures = [
        ConnectOutcome::TimedOut,
        ConnectOutcome::Stalled,
        ConnectOutcome::Silent,
        ConnectOutcome::Refused(words()),
    ];
    for ending in
        failures.into_iter().chain([ConnectOutcome::NoRoute(words()), ConnectOutcome::ServerFailure(words())])
    {
        for outcome in [Some(Outcome::Delivered), Some(Outcome::Unknown), None] {
            let flows = outcome.map(|outcome| recorded(1, outcome, None)).into_iter().collect();
            let (check, report) = graded(Expect::Allowed, ending.clone(), flows);
            assert_eq!(check.result, Grade::Failed, "{ending:?} recorded as {outcome:?}");
            assert_ne!(report.flows[0].verdict.outcome, Outcome::Delivered);
        }
    }
}

#[test]
fn the_recordings_decide_what_the_client_cannot_see() {
    let result =
        |outcome| graded(Expect::Allowed, ConnectOutcome::Sent, vec![recorded(1, outcome, None)]).0.result;
    assert_eq!(result(Outcome::Delivered), Grade::Passed);
    assert_eq!(result(Outcome::Dropped), Grade::Failed);
    assert_eq!(result(Outcome::Unknown), Grade::Inconclusive);
}

#[test]
fn an_answer_needs_no_recording_of_the_far_node() {
    let (check, report) =
        graded(Expect::Allowed, ConnectOutcome::Answered, vec![recorded(1, Outcome::Unknown, None)]);
    assert_eq!((check.result, report.flows[0].verdict.outcome), (Grade::Passed, Outcome::Delivered));
}

#[test]
fn a_strangers_flow_is_mentioned_and_neither_counts_nor_reaches_the_fix() {
    let flows = vec![
        recorded(2, Outcome::Dropped, Some(Cause::NetworkPolicy)),
        recorded(1, Outcome::Delivered, None),
    ];
    let (check, report) = graded(Expect::Allowed, ConnectOutcome::Answered, flows);
    assert_eq!(check.result, Grade::Passed);
    assert_eq!(report.flows.iter().map(|flow| flow.sport).collect::<Vec<_>>(), [Some(1)]);
    assert!(check.notes[0].contains("1 of 1 flows failed"), "{:?}", check.notes);
}

#[test]
fn only_a_rule_proves_a_denial() {
    let result = |ending, flow| graded(Expect::Denied, ending, vec![flow]).0.result;
    let by_policy = || recorded(1, Outcome::Dropped, Some(Cause::NetworkPolicy));
    assert_eq!(result(ConnectOutcome::TimedOut, by_policy()), Grade::Passed);
    assert_eq!(result(ConnectOutcome::Stalled, by_policy()), Grade::Failed);
    assert_eq!(result(ConnectOutcome::Answered, recorded(1, Outcome::Delivered, None)), Grade::Failed);
    assert_eq!(
        result(ConnectOutcome::TimedOut, recorded(1, Outcome::Lost, Some(Cause::Underlay))),
        Grade::Inconclusive
    );
    let dead = recorded(1, Outcome::Refused, Some(Cause::NoListener));
    assert_eq!(result(ConnectOutcome::Refused("no".into()), dead), Grade::Inconclusive);

    let mut only_the_reply = by_policy();
    only_the_reply.verdict.direction = Some(Direction::Reply);
    assert_eq!(result(ConnectOutcome::TimedOut, only_the_reply), Grade::Failed);
}

#[test]
fn what_was_not_tried_does_not_pass() {
    let (check, report) = graded(Expect::Allowed, ConnectOutcome::NotTried("down".into()), Vec::new());
    assert_eq!((check.result, report.flows.len()), (Grade::Inconclusive, 0));
    assert_eq!(grade(Log::default(), &mut Report::default()).result, Grade::Inconclusive);
}

#[test]
fn a_passive_cell_is_as_bad_as_its_worst_flow() {
    let flows = vec![recorded(1, Outcome::Delivered, None), recorded(2, Outcome::Lost, None)];
    let check = grade(Log { passive: true, ..Log::default() }, &mut Report { flows, ..Report::default() });
    let [trial] = check.trials.as_slice() else { panic!("{:?}", check.trials) };
    assert_eq!((trial.result, trial.flow, trial.seen.as_str()), (Grade::Failed, Some(1), "1 of 2 flows"));
}

#[test]
fn a_passive_check_names_the_targets_that_nobody_called() {
    let called = attempt(1, ConnectOutcome::Sent).destination;
    let idle = Destination { address: "10.0.1.9:444".parse().unwrap(), ..called.clone() };
    let log = Log { passive: true, watched_destinations: vec![called, idle], ..Log::default() };
    let mut report = Report { flows: vec![recorded(1, Outcome::Delivered, None)], ..Report::default() };
    assert_eq!(grade(log, &mut report).not_tested, ["pod/n/web 10.0.1.9:444, to which no traffic was seen"]);
}

#[test]
fn repeats_give_their_loss_and_percentiles() {
    let mut attempts: Vec<_> = (1..=20).map(|time| attempt(time, ConnectOutcome::Answered)).collect();
    attempts
        .iter_mut()
        .zip(1..)
        .for_each(|(attempt, time)| attempt.seen.steps.connect_ms = Some(time.into()));
    attempts[19].seen.ending = ConnectOutcome::TimedOut;
    let log = Log { attempts, repeated: true, ..Log::default() };
    let check = grade(log.clone(), &mut Report::default());
    let [Trial { result: Grade::Failed, repeats: Some(repeats), .. }] = check.trials.as_slice() else {
        panic!("{check:?}")
    };
    assert_eq!((repeats.count, repeats.failed, repeats.loss_percent), (20, 1, 5.0));
    assert_eq!(repeats.times, Some(Percentiles { p50_ms: 10.0, p90_ms: 18.0, p99_ms: 19.0, max_ms: 19.0 }));
    for (max, expected) in [(5.0, Grade::Passed), (4.0, Grade::Failed)] {
        let limits = Limits { max_loss_percent: Some(max), ..Limits::default() };
        assert_eq!(
            super::grade(log.clone(), &mut Report::default(), &Objects::default(), &[], limits).result,
            expected
        );
    }
}
