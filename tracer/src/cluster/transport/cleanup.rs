//! Leaves nothing behind. Each object is noted before it is created, and is labelled so that a later run can
//! tell whether its creator is still running.

use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::process;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use futures::{StreamExt, stream};
use jiff::Timestamp;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::sync::{Mutex, RwLock};

use crate::cluster::api::{Api, ApiError, Resource, text};
use crate::os;
use podpath_analysis::Command;

const RUN: &str = "podpath/run";
const KINDS: [Resource; 5] = [
    Resource::PODS,
    Resource::CONFIG_MAPS,
    Resource::SERVICE_ACCOUNTS,
    Resource::ROLES,
    Resource::ROLE_BINDINGS,
];
const MAX_PARALLEL: usize = 16;

/// What marks one run's objects.
pub struct RunMetadata {
    pub run: String,
    pub namespace: String,
    /// No run lasts longer.
    pub lifetime: Duration,
}

impl RunMetadata {
    pub fn new(namespace: &str, lifetime: Duration) -> Self {
        let run = format!("{:08x}", RandomState::new().hash_one(process::id()) as u32);
        Self { run, namespace: namespace.to_owned(), lifetime }
    }

    pub fn of(&self, name: &str) -> Value {
        json!({
            "name": name,
            "namespace": self.namespace,
            "labels": {"app.kubernetes.io/name": "podpath", RUN: self.run},
            "annotations": {
                "podpath/lifetime": self.lifetime.as_secs().to_string(),
                "podpath/owner": format!("{}/{}", machine().unwrap_or_default(), process::id()),
            },
        })
    }
}

/// Where this is the same, a process id can be looked up. Only Linux has one.
fn machine() -> Option<String> {
    Some(hex::encode(Sha256::digest(os::process_scope()?).get(..8)?))
}

/// `now` is by the API server's clock.
fn is_abandoned(object: &Value, now: Timestamp) -> bool {
    let owner = text(object, "/metadata/annotations/podpath~1owner").split_once('/');
    let died_here = owner.is_some_and(|(place, pid)| {
        machine().as_deref() == Some(place) && !Path::new("/proc").join(pid).exists()
    });
    let created = text(object, "/metadata/creationTimestamp").parse::<Timestamp>().ok();
    let lifetime = text(object, "/metadata/annotations/podpath~1lifetime").parse::<i64>().ok();
    let expired = created
        .zip(lifetime)
        .is_some_and(|(created, lifetime)| now.as_second() - created.as_second() > lifetime);
    // A pod succeeds only when its check has ended.
    died_here || expired || text(object, "/status/phase") == "Succeeded"
}

#[derive(Default)]
pub struct Cleanup {
    created: Mutex<Vec<(Api, String)>>,
    /// Read by each creation in progress, which Ctrl-C must not cut off: it could complete after the deletion.
    creating: Arc<RwLock<()>>,
    /// How to remove it all by hand.
    manual_command: Mutex<Option<Command>>,
}

impl Cleanup {
    /// Returns the object's path.
    pub(super) async fn create(
        &self,
        api: &Api,
        resource: Resource,
        object: Value,
    ) -> Result<String, ApiError> {
        let namespace = text(&object, "/metadata/namespace");
        let collection = resource.path(Some(namespace));
        let path = format!("{collection}/{}", text(&object, "/metadata/name"));
        let mut created = self.created.lock().await;
        if created.is_empty() {
            let kinds =
                if resource == Resource::PODS { "pods".into() } else { KINDS.map(|it| it.plural).join(",") };
            let run = format!("{RUN}={}", text(&object, "/metadata/labels/podpath~1run"));
            *self.manual_command.lock().await =
                Some(Command::new(["kubectl", "-n", namespace, "delete", &kinds, "-l", &run]));
        }
        created.push((api.clone(), path.clone()));
        drop(created);
        let (api, in_progress) = (api.clone(), self.creating.clone().read_owned().await);
        let creation = tokio::spawn(async move {
            let _in_progress = in_progress;
            api.create(&collection, &object).await
        });
        creation.await.map_err(|error| ApiError::Unreachable(error.to_string()))?.map(|_| path)
    }

    /// Deletes all that was created.
    pub async fn delete_all(&self) -> Result<(), ApiError> {
        let _none_in_progress = self.creating.write().await;
        let created = self.created.lock().await;
        let deletions = stream::iter(created.iter().rev()).map(|(api, path)| api.delete(path));
        deletions.buffer_unordered(MAX_PARALLEL).collect::<Vec<_>>().await.into_iter().collect()
    }

    pub async fn manual_command(&self) -> Option<Command> {
        self.manual_command.lock().await.clone()
    }
}

/// Removes the objects of dead runs, and says how many. A kind that the user may not list is skipped.
pub async fn delete_abandoned(api: &Api, namespace: &str, now: Timestamp) -> usize {
    let lists = KINDS.map(|kind| async move {
        let collection = kind.path(Some(namespace));
        let entry = |object: Value| {
            (collection.clone(), text(&object, "/metadata/name").to_owned(), is_abandoned(&object, now))
        };
        api.list(&collection, Some(RUN), entry).await.unwrap_or_default()
    });
    let found: Vec<_> = join_all(lists).await.into_iter().flatten().collect();
    let dead =
        found.iter().filter(|(_, name, _)| found.iter().any(|(_, other, dead)| *dead && other == name));
    let deletions =
        dead.map(|(collection, name, _)| async move { api.delete(&format!("{collection}/{name}")).await });
    stream::iter(deletions)
        .buffer_unordered(MAX_PARALLEL)
        .collect::<Vec<_>>()
        .await
        .into_iter()
        .flatten()
        .count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_dead_runs_pod_is_abandoned() {
        let mut pod = json!({"metadata": RunMetadata::new("n", Duration::from_secs(600)).of("p")});
        pod["metadata"]["creationTimestamp"] = Timestamp::UNIX_EPOCH.to_string().into();
        let after = |pod: &Value, seconds| is_abandoned(pod, Timestamp::from_second(seconds).unwrap());
        assert!(!after(&pod, 599) && after(&pod, 601));

        let owned_by = |place: &str, phase: &str| {
            let mut pod = pod.clone();
            pod["metadata"]["annotations"]["podpath/owner"] = format!("{place}/{}", u32::MAX).into();
            pod["status"]["phase"] = phase.into();
            after(&pod, 1)
        };
        assert!(owned_by(&machine().unwrap(), "Pending") && owned_by("elsewhere", "Succeeded"));
        assert!(!owned_by("elsewhere", "Running") && !owned_by("elsewhere", "Failed"));
    }
}
