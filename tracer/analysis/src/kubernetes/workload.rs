//! Workloads, known by their pods' owner references, so that no controller's object has to be read.

use std::fmt;

use super::{Name, Objects, Pod};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum WorkloadKind {
    Deployment,
    StatefulSet,
    DaemonSet,
    ReplicaSet,
    Job,
    /// A pod that none of the others owns stands for itself.
    Pod,
}

impl WorkloadKind {
    const ALL: [Self; 6] =
        [Self::Deployment, Self::StatefulSet, Self::DaemonSet, Self::ReplicaSet, Self::Job, Self::Pod];

    /// kubectl's short name, and the kind.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Deployment => ("deploy", "Deployment"),
            Self::StatefulSet => ("sts", "StatefulSet"),
            Self::DaemonSet => ("ds", "DaemonSet"),
            Self::ReplicaSet => ("rs", "ReplicaSet"),
            Self::Job => ("job", "Job"),
            Self::Pod => ("pod", "Pod"),
        }
    }

    /// From the short name or the kind, in any case.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let is_named =
            |kind: &Self| <[_; 2]>::from(kind.names()).iter().any(|it| it.eq_ignore_ascii_case(text));
        Self::ALL.into_iter().find(is_named)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Workload {
    pub name: Name,
    pub kind: WorkloadKind,
}

impl Workload {
    pub fn of(pod: &Pod) -> Self {
        let (kind, name) = match owner(pod) {
            Some((WorkloadKind::ReplicaSet, name)) if let Some(deployment) = deployment(pod, name) => {
                (WorkloadKind::Deployment, deployment)
            }
            Some(owner) => owner,
            None => (WorkloadKind::Pod, pod.name.name.as_str()),
        };
        Self { kind, name: Name::new(&pod.name.namespace, name) }
    }

    /// Those that have not finished.
    pub fn pods<'a>(&self, objects: &'a Objects) -> Vec<&'a Pod> {
        let own = (self.kind, self.name.name.as_str());
        let is_its = |pod: &&Pod| match self.kind {
            WorkloadKind::Pod => pod.name == self.name,
            _ => owner(pod) == Some(own) || Self::of(pod) == *self,
        };
        objects.pods_in(&self.name.namespace).filter(is_its).collect()
    }
}

fn owner(pod: &Pod) -> Option<(WorkloadKind, &str)> {
    let (kind, name) = pod.controller.as_deref()?.split_once('/')?;
    Some((WorkloadKind::parse(kind).filter(|&kind| kind != WorkloadKind::Pod)?, name))
}

/// A Deployment names each ReplicaSet after itself and the hash of its template, which its pods have as a label.
fn deployment<'a>(pod: &Pod, replica_set: &'a str) -> Option<&'a str> {
    let (name, hash) = replica_set.rsplit_once('-')?;
    let looks_like_a_hash =
        hash.contains(|c: char| c.is_ascii_digit()) || !hash.contains(['a', 'e', 'i', 'o', 'u']);
    pod.labels.get("pod-template-hash").map_or(looks_like_a_hash, |own| own == hash).then_some(name)
}

/// As in `deploy/shop/web`.
impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.kind.names().0, self.name)
    }
}
