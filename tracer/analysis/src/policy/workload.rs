//! A selector for a pod and its replicas that still holds after a restart or a rollout, and picks no more.

use super::selector::{Labels, Selector};
use crate::kubernetes::{Objects, Pod};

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

/// The endings of the keys whose labels a selector avoids.
pub fn changing_label_endings() -> impl Iterator<Item = &'static str> {
    VOLATILE.into_iter().chain(VERSIONS)
}

fn ends_in(key: &str, endings: &[&str]) -> bool {
    endings.iter().any(|ending| key.ends_with(ending))
}

fn keeping(labels: &Labels, keep: impl Fn(&str, &str) -> bool) -> Labels {
    let kept = labels.0.iter().filter(|(key, value)| keep(key, value));
    Labels(kept.map(|(key, value)| (key.clone(), value.clone())).collect())
}

/// The pod's labels but for those that its controller changes.
pub fn lasting_labels(pod: &Pod) -> Labels {
    keeping(&pod.labels, |key, _| !ends_in(key, &VOLATILE))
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

#[cfg(test)]
mod tests {
    use super::*;

    /// The selector for the first of these pods, each given by its controller and its labels.
    fn for_first(pods: &[(&str, &str)]) -> String {
        let manifests = pods.iter().enumerate().map(|(number, (owner, labels))| {
            let owners = format!("[{{kind: ReplicaSet, name: {owner}}}]");
            format!(
                "kind: Pod\nmetadata: {{name: p{number}, labels: {{{labels}}}, ownerReferences: {owners}}}\n"
            )
        });
        let objects = Objects::from_text(&manifests.collect::<String>()).unwrap();
        selector(objects.pods_in("default").next().unwrap(), &objects).to_string()
    }

    #[test]
    fn labels_that_a_rollout_or_an_upgrade_changes_are_left_out() {
        let labels = "app: web, pod-template-hash: 5d9f, app.kubernetes.io/version: v2, helm.sh/chart: web-1";
        assert_eq!(for_first(&[("web", labels)]), "app=web");
    }

    #[test]
    fn a_label_that_moves_among_replicas_is_left_out() {
        assert_eq!(
            for_first(&[("db", "app: db, role: leader"), ("db", "app: db, role: follower")]),
            "app=db"
        );
    }

    #[test]
    fn another_workload_is_not_picked() {
        assert_eq!(
            for_first(&[("a", "app: web, version: v1"), ("b", "app: web, version: v2")]),
            "app=web,version=v1"
        );
        assert_eq!(for_first(&[("a", "app: web"), ("b", "app: web, track: canary")]), "app=web,!track");
    }
}
