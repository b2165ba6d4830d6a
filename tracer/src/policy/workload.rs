//! A selector for a pod and its replicas that still holds after a restart or a rollout, and picks no more.

use super::objects::{Objects, Pod};
use super::selector::{Labels, Selector};

/// Labels that controllers change from one pod, job or revision to the next, by the end of their keys.
const VOLATILE: [&str; 10] = [
    "-hash",
    "pod-template-generation",
    "controller-uid",
    "job-name",
    "job-completion-index",
    "/pod-name",
    "/pod-index",
    "/revision",
    "/revisionUID",
    "checksum",
];

/// Labels that change with each upgrade.
const VERSIONS: [&str; 2] = ["version", "chart"];

fn ends_in(key: &str, endings: &[&str]) -> bool {
    endings.iter().any(|ending| key.ends_with(ending))
}

fn keeping(labels: &Labels, keep: impl Fn(&str, &str) -> bool) -> Labels {
    let kept = labels.0.iter().filter(|(key, value)| keep(key, value));
    Labels(kept.map(|(key, value)| (key.clone(), value.clone())).collect())
}

pub fn selector(pod: &Pod, objects: &Objects) -> Selector {
    let neighbours = objects.pods_in(&pod.name.namespace).filter(|other| !other.host_network);
    let (replicas, others): (Vec<_>, Vec<_>) = neighbours.partition(|other| {
        other.name == pod.name || (pod.controller.is_some() && other.controller == pod.controller)
    });

    // What the replicas don't share, such as which one leads, moves among them.
    let stable = keeping(&pod.labels, |key, value| {
        !ends_in(key, &VOLATILE) && replicas.iter().all(|replica| replica.labels.get(key) == Some(value))
    });
    let lasting = keeping(&stable, |key, _| !ends_in(key, &VERSIONS));
    let picked = |labels: &Labels| others.iter().filter(|other| other.labels.includes(labels)).count();
    let needs_versions = lasting.is_empty() || picked(&lasting) > picked(&stable);
    let mut selector = Selector::of(if needs_versions { stable } else { lasting });

    // Another workload may have all of these labels, and more.
    for other in others {
        let is_its_own = |key: &&String| {
            !ends_in(key, &VOLATILE) && replicas.iter().all(|replica| replica.labels.get(key).is_none())
        };
        if selector.matches(&other.labels)
            && let Some(key) = other.labels.0.keys().find(is_its_own)
        {
            selector.without(key);
        }
    }
    selector
}
