//! The transports that use Kubernetes: a privileged pod on the node, and then exec or a ConfigMap.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use humantime::format_duration;
use k8s_openapi::api::core::v1::Pod;
use kube::api::AttachParams;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use super::cleanup::{self, Cleanup, RunMetadata};
use super::config_map::ConfigMapChannel;
use super::manifest::{self, AgentManifest};
use super::pipe::{Closed, Pipe};
use super::{AgentBinaries, AgentClient, images, preflight};
use crate::cluster::Access;
use crate::cluster::api::{Api, Resource, text};
use crate::render;
use podpath_analysis::kubernetes::Objects;
use podpath_analysis::prose::counted;

const NO_IMAGE: &str = "no system image is known to be on it; name one that has a shell with \
                        --shell-image, or use --image or --ssh";
const WITHOUT_EXEC: &str = "Exec needs the API server's connection to the kubelet (port 10250, or RKE2's tunnel); \
                            --image and --ssh do not";

/// The kubelet's reasons for a container that waits for its image.
const IMAGE_ERRORS: [&str; 5] =
    ["ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "ImageInspectError"];

/// Why a pod did not start.
enum PodFailure {
    /// Another image may work.
    Image(String),
    Other(anyhow::Error),
}

pub struct PodTransport<'a> {
    api: &'a Api,
    access: &'a Access,
    objects: &'a Objects,
    metadata: RunMetadata,
    count: AtomicUsize,
}

impl<'a> PodTransport<'a> {
    pub fn new(api: &'a Api, access: &'a Access, objects: &'a Objects, lifetime: Duration) -> Self {
        Self {
            api,
            access,
            objects,
            metadata: RunMetadata::new(&access.namespace, lifetime),
            count: AtomicUsize::new(0),
        }
    }

    /// What would be created first for the node. The pod comes last.
    pub fn manifests(&self, node: &str) -> Result<Vec<Value>> {
        let images = self.images(node);
        Ok(self
            .agent_objects(node, images.first().context(NO_IMAGE)?)
            .into_iter()
            .map(|(_, it)| it)
            .collect())
    }

    /// Fails if no pod could be run on any node. Deletes what dead runs have left.
    pub async fn prepare(&self, nodes: impl IntoIterator<Item = &String>) -> Result<()> {
        let namespace = &self.access.namespace;
        preflight::rights(self.api, namespace, self.access.image.is_some()).await?;
        let Some(pod) = nodes.into_iter().find_map(|node| self.manifests(node).ok()?.pop()) else {
            return Ok(());
        };
        let now = preflight::admission(self.api, namespace, pod, self.objects).await?;
        let deleted = cleanup::delete_abandoned(self.api, namespace, now.unwrap_or_default()).await;
        if deleted > 0 {
            render::progress(format_args!(
                "deleted {} left by an earlier run",
                counted(deleted as u64, "object")
            ));
        }
        Ok(())
    }

    pub async fn open(
        &self,
        node: &str,
        cleanup: &Cleanup,
        binaries: &AgentBinaries,
        report_step: impl Fn(&str),
    ) -> Result<AgentClient> {
        let (namespace, limit) = (&self.access.namespace, self.access.node_timeout);
        let architecture = self.objects.node(node).map_or("", |node| &node.architecture);
        let binary = self.access.image.is_none().then(|| binaries.choose(architecture)).transpose()?;
        let (name, path) = self.start(node, cleanup, &report_step).await?;
        let Some(binary) = binary else {
            let connected = AgentClient::handshake(
                ConfigMapChannel::new(self.api.clone(), namespace, &name),
                None,
                limit,
            );
            return tokio::select! {
                connected = connected => connected.context("its pod runs, and may be unable to reach the API server; try --ssh"),
                why = self.ended(&path) => bail!("its pod ended: {why}"),
            };
        };
        let pipe = match timeout(limit / 3, self.exec(&name)).await {
            Ok(Ok(pipe)) => pipe,
            Ok(Err(error)) => bail!("exec into its pod failed ({error:#}). {WITHOUT_EXEC}"),
            Err(_) => bail!("exec into its pod hung for {}. {WITHOUT_EXEC}", format_duration(limit / 3)),
        };
        report_step("sending podpath");
        pipe.start_agent(binary, limit).await
    }

    fn images(&self, node: &str) -> Vec<String> {
        match self.access.image.as_ref().or(self.access.shell_image.as_ref()) {
            Some(image) => vec![image.clone()],
            None => images::candidates(self.objects, node),
        }
    }

    fn agent_objects(&self, node: &str, image: &str) -> Vec<(Resource, Value)> {
        let name = format!("podpath-{}-{}", self.metadata.run, self.count.fetch_add(1, Ordering::Relaxed));
        let manifest = AgentManifest { metadata: &self.metadata, name, node, image };
        if self.access.image.is_none() {
            return vec![(Resource::PODS, manifest.shell_pod(self.access.shell_image.is_some()))];
        }
        let servers: Vec<_> = self.objects.api_server_endpoints().map(|it| it.socket_address()).collect();
        manifest.with_config_map(&servers)
    }

    /// The name and the path of a running pod.
    async fn start(
        &self,
        node: &str,
        cleanup: &Cleanup,
        report_step: impl Fn(&str),
    ) -> Result<(String, String)> {
        let mut tried = Vec::new();
        for image in self.images(node) {
            report_step(&format!("starting a pod of {image}"));
            let mut path = String::new();
            for (resource, object) in self.agent_objects(node, &image) {
                let made = cleanup.create(self.api, resource, object).await;
                path =
                    made.map_err(|error| preflight::refusal(&self.access.namespace, &error, self.objects))?;
            }
            match self.running(node, &path).await {
                Ok(name) => return Ok((name, path)),
                Err(PodFailure::Image(why)) => tried.push(format!("{image} ({why})")),
                Err(PodFailure::Other(error)) => return Err(error),
            }
        }
        ensure!(!tried.is_empty(), NO_IMAGE);
        let advice = match self.access.image {
            Some(_) => "import podpath's image on the node, or push it to a registry that the node can reach",
            None => "name an image that has a shell with --shell-image, or use --image or --ssh",
        };
        bail!("no pod would run from {}; {advice}", tried.join(" or "))
    }

    async fn running(&self, node: &str, path: &str) -> Result<String, PodFailure> {
        let not_ready = self.objects.node(node).is_some_and(|node| node.not_ready);
        // A node that only lacks its network plugin is NotReady too, and does run our pod.
        let limit = self.access.node_timeout / if not_ready { 3 } else { 1 };
        let (deadline, mut pause) = (Instant::now() + limit, Duration::from_millis(150));
        loop {
            sleep(pause).await;
            pause = (pause * 9 / 8).min(Duration::from_secs(1));
            let pod = self.api.get(path).await.map_err(|error| PodFailure::Other(error.into()))?;
            if let Some(pod_failure) = pod_failure(&pod) {
                return Err(pod_failure);
            }
            if text(&pod, "/status/phase") == "Running" {
                return Ok(text(&pod, "/metadata/name").to_owned());
            }
            if Instant::now() > deadline {
                let state = match text(&pod, "/status/containerStatuses/0/state/waiting/reason") {
                    "" => "its kubelet did not start the pod".to_owned(),
                    reason => format!("its pod was still in {reason}"),
                };
                let (lead, waited) =
                    (if not_ready { "it is NotReady, and " } else { "" }, format_duration(limit));
                return Err(PodFailure::Other(anyhow!(
                    "{lead}{state} after {waited} (--node-timeout); --ssh needs no kubelet"
                )));
            }
        }
    }

    async fn ended(&self, path: &str) -> String {
        loop {
            sleep(Duration::from_secs(2)).await;
            match self.api.get(path).await.ok().as_ref().and_then(pod_failure) {
                Some(PodFailure::Image(why)) => return why,
                Some(PodFailure::Other(error)) => return error.to_string(),
                None => {}
            }
        }
    }

    async fn exec(&self, name: &str) -> Result<Pipe> {
        let pods = kube::Api::<Pod>::namespaced(self.api.client.clone(), &self.access.namespace);
        let buffer = 256 << 10;
        let options = AttachParams::default().container("podpath").stdin(true);
        let options = options.max_stdin_buf_size(buffer).max_stdout_buf_size(buffer);
        let mut exec = pods.exec(name, manifest::exec_command(), &options).await?;
        let pipes = exec.stdin().zip(exec.stdout()).zip(exec.stderr()).zip(exec.take_status());
        let (((input, output), errors), status) = pipes.context("exec gave no pipes")?;
        let mut pipe = Pipe::new(input, output, errors, async move {
            let _connection = exec;
            let message = status.await.and_then(|status| status.message);
            Closed { message: message.unwrap_or_else(|| "its exec ended".to_owned()), exit_code: None }
        });
        // The API server accepts the connection before it has reached the kubelet.
        pipe.wait_for_script().await?;
        Ok(pipe)
    }
}

fn pod_failure(pod: &Value) -> Option<PodFailure> {
    let state = |field: &str| text(pod, &format!("/status/containerStatuses/0/state/{field}")).trim();
    let message = state("terminated/message");
    if IMAGE_ERRORS.contains(&state("waiting/reason")) {
        Some(PodFailure::Image(state("waiting/reason").to_owned()))
    } else if message.contains("executable file not found") {
        Some(PodFailure::Image(format!("it has no {}", text(pod, "/spec/containers/0/command/0"))))
    } else if !state("terminated/reason").is_empty() {
        let why = message.lines().last().unwrap_or(state("terminated/reason"));
        Some(PodFailure::Image(why.chars().take(300).collect()))
    } else {
        let refused =
            || PodFailure::Other(anyhow!("its kubelet refused the pod: {}", text(pod, "/status/message")));
        (text(pod, "/status/phase") == "Failed").then(refused)
    }
}
