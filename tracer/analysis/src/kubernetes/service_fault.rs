//! What is wrong with a Service itself: its selector, its `targetPort`, or its pods.

use serde::{Deserialize, Serialize};

use super::{Labels, NotReady, Objects, Pod, PortRef, Service, ServicePort};
use crate::prose::{counted, list};

const MAX_NAMED: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ServiceFaultKind {
    Selector,
    TargetPort,
    PodsNotReady,
    NoEndpoints,
    NoAddress,
}

#[derive(Clone, Debug)]
pub struct ServiceFault {
    pub kind: ServiceFaultKind,
    /// One sentence that stands alone.
    pub summary: String,
    pub details: Vec<String>,
    pub advice: String,
    /// The words of a command that helps to follow the advice, or none.
    pub command: Vec<String>,
}

impl ServiceFault {
    fn new(kind: ServiceFaultKind, summary: String, advice: &str) -> Self {
        Self { kind, summary, details: Vec::new(), advice: advice.to_owned(), command: Vec::new() }
    }

    /// Why the port has no ready endpoint. None if it has one.
    pub fn without_endpoints(objects: &Objects, service: &Service, port: &ServicePort) -> Option<Self> {
        if objects.endpoints(&service.name, port).any(|endpoint| endpoint.ready) {
            return None;
        }
        let name = &service.name;
        if service.selector.is_empty() {
            let summary =
                format!("svc/{name} has no selector, and no ready endpoint for port {}.", port.port);
            let advice =
                "Give it a selector, or have the program that writes its EndpointSlices add a backend.";
            return Some(Self::new(ServiceFaultKind::NoEndpoints, summary, advice));
        }
        if let Some(fault) = Self::without_pods(objects, service) {
            return Some(fault);
        }
        let pods = selected(objects, service);
        let declares = |pod: &&Pod, wanted: &str| {
            pod.ports.iter().any(|own| own.name == wanted && own.protocol == port.protocol)
        };
        if let Some(PortRef::Name(wanted)) = &port.target_port
            && !pods.iter().any(|pod| declares(pod, wanted))
        {
            let problem = format!("no pod of it has a {} port of that name", port.protocol);
            return Some(wrong_target_port(service, port, &pods, &problem));
        }
        Some(if pods.iter().any(|pod| pod.ready) {
            late_slices(service)
        } else {
            unready_pods(service, &pods)
        })
    }

    pub fn without_pods(objects: &Objects, service: &Service) -> Option<Self> {
        let is_unmatched = !service.selector.is_empty() && selected(objects, service).is_empty();
        is_unmatched.then(|| unmatched_selector(objects, service))
    }

    /// For a port on which the pods refuse connections. None unless they declare others in its place.
    pub fn undeclared_port(objects: &Objects, service: &Service, port: &ServicePort) -> Option<Self> {
        let PortRef::Number(number) = port.target() else { return None };
        let pods = selected(objects, service);
        let mut declared = pods.iter().flat_map(|pod| &pod.ports).peekable();
        declared.peek()?;
        let is_declared = declared.any(|own| own.container_port == number && own.protocol == port.protocol);
        (!is_declared).then(|| wrong_target_port(service, port, &pods, "nothing listens on it in its pods"))
    }

    pub fn without_address(service: &Service) -> Self {
        let summary = format!("svc/{} is a LoadBalancer that has no address yet.", service.name);
        let advice = "Check that a load-balancer controller runs, and read the Service's events.";
        let command = kubectl(&service.name.namespace, ["describe", "service", &service.name.name]);
        Self { command, ..Self::new(ServiceFaultKind::NoAddress, summary, advice) }
    }
}

fn kubectl<'a>(namespace: &'a str, words: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    ["kubectl", "-n", namespace].into_iter().chain(words).map(str::to_owned).collect()
}

fn selected<'a>(objects: &'a Objects, service: &Service) -> Vec<&'a Pod> {
    let pods = objects.pods_in(&service.name.namespace);
    pods.filter(|pod| !pod.terminating && pod.labels.includes(&service.selector)).collect()
}

fn unmatched_selector(objects: &Objects, service: &Service) -> ServiceFault {
    let Service { name, selector, .. } = service;
    let summary = format!("The selector {selector} of svc/{name} matches no pod.");
    let advice = "Correct the Service's selector or the pods' labels, or start the pods.";
    let mut fault = ServiceFault::new(ServiceFaultKind::Selector, summary, advice);
    let near = objects.pods_in(&name.namespace).filter_map(|pod| Some((nearest_labels(selector, pod)?, pod)));
    if let Some(((_, labels), pod)) = near.min_by_key(|((distance, _), _)| *distance) {
        fault.details.push(format!("The nearest labels are {labels}, on the pod {}.", pod.name));
    }
    let is_elsewhere = |pod: &&Pod| pod.name.namespace != name.namespace && pod.labels.includes(selector);
    if let Some(pod) = objects.pods().find(is_elsewhere) {
        fault.details.push(format!(
            "The pod {} has those labels, but a Service selects only in its own namespace.",
            pod.name
        ));
    }
    fault
}

/// The pod's label that is most like each of the selector's, and how many edits apart they all are. None unless one
/// of them is within a slip.
fn nearest_labels(selector: &Labels, pod: &Pod) -> Option<(usize, Labels)> {
    let (mut total, mut labels, mut is_near) = (0, Labels::default(), false);
    for (key, value) in &selector.0 {
        let distances = pod.labels.0.iter().map(|(own_key, own_value)| {
            let value_distance = strsim::damerau_levenshtein(value, own_value);
            let is_related = own_key == key || value_distance == 0;
            // A key in another style, as `app` for `app.kubernetes.io/name`, is one mistake however long it is.
            let key_distance =
                if is_related { usize::from(own_key != key) } else { key.len() + own_key.len() };
            (key_distance + value_distance, own_key, own_value)
        });
        let (distance, own_key, own_value) = distances.min()?;
        is_near |= distance <= 1 + value.len() / 3 || own_key == key && own_value.contains(value.as_str());
        total += distance;
        labels.0.insert(own_key.clone(), own_value.clone());
    }
    is_near.then_some((total, labels))
}

fn wrong_target_port(service: &Service, port: &ServicePort, pods: &[&Pod], problem: &str) -> ServiceFault {
    let name = &service.name;
    let summary =
        format!("The targetPort of svc/{name} port {} is {}, and {problem}.", port.port, port.target());
    let advice = "Set the targetPort to the port that the pods listen on.";
    let mut fault = ServiceFault::new(ServiceFaultKind::TargetPort, summary, advice);
    let mut declared: Vec<_> = pods.iter().flat_map(|pod| &pod.ports).collect();
    declared.sort_by_key(|own| (own.container_port, own.protocol));
    declared.dedup_by_key(|own| (own.container_port, own.protocol));
    let described: Vec<String> = declared.iter().map(ToString::to_string).collect();
    fault.details.push(match described.is_empty() {
        true => "Its pods declare no port.".to_owned(),
        false => format!("Its pods declare {}.", list(&described, 2 * MAX_NAMED)),
    });
    declared.retain(|own| own.protocol == port.protocol);
    if let ([only], Some(index)) = (declared.as_slice(), service.ports.iter().position(|own| own == port)) {
        let path = format!("/spec/ports/{index}/targetPort");
        let patch =
            serde_json::json!([{"op": "replace", "path": path, "value": only.container_port}]).to_string();
        fault.command =
            kubectl(&name.namespace, ["patch", "service", &name.name, "--type=json", "-p", &patch]);
    }
    fault
}

fn unready_pods(service: &Service, pods: &[&Pod]) -> ServiceFault {
    let explained = || pods.iter().filter_map(|pod| Some((*pod, pod.not_ready.as_deref()?)));
    let mut reasons = explained().map(|(pod, why)| format!("{} {why}", pod.name));
    let first = reasons.next().map(|reason| format!(". {reason}")).unwrap_or_default();
    let summary = match pods.len() {
        1 => format!("The only pod of svc/{} is not ready{first}.", service.name),
        count => {
            format!("None of the {} of svc/{} is ready{first}.", counted(count as u64, "pod"), service.name)
        }
    };
    let (pod, why) = explained().next().map_or((pods[0], None), |(pod, why)| (pod, Some(why)));
    let (advice, words) = match why {
        Some(NotReady::Crashes { container, .. }) => {
            ("Read why the container ends.", vec!["logs", &pod.name.name, "-c", container, "--previous"])
        }
        _ => ("Read the pod's events.", vec!["describe", "pod", &pod.name.name]),
    };
    ServiceFault {
        details: reasons.take(MAX_NAMED).map(|reason| reason + ".").collect(),
        command: kubectl(&pod.name.namespace, words),
        ..ServiceFault::new(ServiceFaultKind::PodsNotReady, summary, advice)
    }
}

fn late_slices(service: &Service) -> ServiceFault {
    let summary =
        format!("svc/{} selects a ready pod, but its EndpointSlices have no ready endpoint.", service.name);
    ServiceFault::new(
        ServiceFaultKind::NoEndpoints,
        summary,
        "If this lasts, read the log of kube-controller-manager.",
    )
}
