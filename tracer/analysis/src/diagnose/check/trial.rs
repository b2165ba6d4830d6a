//! One cell of a client-by-target matrix, from the connections that it stands for.

use serde::Serialize;

use super::{Attempt, ConnectOutcome, Grade, Role, SeenCertificate, Step, Steps, TargetObject};
use crate::diagnose::{Cause, FlowReport};

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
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
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    /// How long the client waited for its answer; of several, the median.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ms: Option<f64>,
    #[serde(skip_serializing_if = "Steps::is_empty")]
    pub steps: Steps,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_step: Option<Step>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// The pod that a Service chose.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backend: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub certificate: Option<Box<SeenCertificate>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repeats: Option<Repeats>,
    /// Why nothing was sent.
    #[serde(skip)]
    pub not_tried: Option<String>,
    #[serde(skip)]
    pub is_service: bool,
    /// The node that the address belongs to, where the target's name does not say.
    #[serde(skip)]
    pub on_node: Option<String>,
    /// Where the client stands for all pods of its node.
    #[serde(skip)]
    pub from_node: Option<String>,
    /// As in `443/tcp`.
    #[serde(skip)]
    pub port: String,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Repeats {
    pub count: usize,
    pub failed: usize,
    pub loss_percent: f64,
    /// Of those that were answered.
    #[serde(flatten)]
    pub times: Option<Percentiles>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Percentiles {
    pub p50_ms: f64,
    pub p90_ms: f64,
    pub p99_ms: f64,
    pub max_ms: f64,
}

impl Percentiles {
    /// By the nearest rank, so that each is a time that was measured.
    fn of(mut times: Vec<f64>) -> Option<Self> {
        times.sort_by(f64::total_cmp);
        let at = |percent: usize| times.get((times.len() * percent).div_ceil(100).checked_sub(1)?).copied();
        Some(Self { p50_ms: at(50)?, p90_ms: at(90)?, p99_ms: at(99)?, max_ms: at(100)? })
    }
}

impl Trial {
    /// `flow` comes with its place in the report.
    pub(super) fn of(attempt: &Attempt, result: Grade, flow: Option<(usize, &FlowReport)>) -> Self {
        let Attempt { group, client, destination, seen } = attempt;
        let is_service = matches!(destination.object(), Some(TargetObject::Service(_)));
        let (place, flow) = flow.unzip();
        let cause = flow.and_then(|flow| flow.verdict.cause);
        Self {
            group: group.clone(),
            client: client.name().to_owned(),
            target: destination.name.clone(),
            address: destination.to_string(),
            result,
            seen: seen.ending.to_string(),
            flow: place,
            cause,
            ms: seen.steps.total_ms().filter(|_| seen.ending == ConnectOutcome::Answered),
            steps: seen.steps,
            failed_step: flow
                .filter(|it| it.verdict.outcome.is_failure() || seen.ending.is_failure())
                .map(|_| failed_step(attempt, cause)),
            status: seen.status,
            backend: flow.filter(|_| is_service).and_then(|flow| flow.server.pod.clone()),
            certificate: seen.certificate.clone(),
            repeats: None,
            not_tried: if let ConnectOutcome::NotTried(why) = &seen.ending {
                Some(why.clone())
            } else {
                None
            },
            is_service,
            on_node: destination
                .node
                .clone()
                .filter(|_| is_service || matches!(destination.role, Role::Path | Role::HostPort)),
            from_node: (destination.role == Role::Path).then(|| client.node.clone()),
            port: format!("{}/{}", destination.address.port(), destination.app_protocol.proto()),
        }
    }

    /// The worst of one cell's connections stands for all. Failures within `max_loss_percent` let it pass.
    pub(super) fn merged(
        repeats: Vec<Self>,
        flows: &[FlowReport],
        max_loss_percent: Option<f64>,
    ) -> Option<Self> {
        let tried = || repeats.iter().filter(|trial| trial.not_tried.is_none());
        let (count, failed) =
            (tried().count(), tried().filter(|trial| trial.result == Grade::Failed).count());
        let times = Percentiles::of(tried().filter_map(|trial| trial.ms).collect());
        let loss_percent = 100.0 * failed as f64 / count.max(1) as f64;
        let is_healthy =
            |trial: &Self| trial.flow.is_none_or(|place| flows[place].verdict.degraded.is_none());
        let mut worst = repeats.into_iter().min_by_key(|trial| (trial.result, is_healthy(trial)))?;
        if worst.result == Grade::Failed
            && failed < count
            && max_loss_percent.is_some_and(|max| loss_percent <= max)
        {
            worst.result = Grade::Passed;
        }
        worst.ms = times.map(|times| times.p50_ms);
        worst.repeats = (count > 0).then_some(Repeats { count, failed, loss_percent, times });
        Some(worst)
    }
}

fn failed_step(Attempt { destination, seen, .. }: &Attempt, cause: Option<Cause>) -> Step {
    use super::AppProtocol::{Dns, Echo, Http, Https, Udp};
    match destination.app_protocol {
        Dns => Step::Dns,
        Udp | Echo => Step::Answer,
        _ if seen.steps.connect_ms.is_none() => Step::Connect,
        protocol
            if protocol.has_tls() && (seen.steps.tls_ms.is_none() || cause == Some(Cause::Certificate)) =>
        {
            Step::Tls
        }
        Http | Https => Step::Http,
        _ => Step::Answer,
    }
}
