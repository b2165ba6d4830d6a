//! The ways in that Kubernetes gives: a privileged pod on the node, and then exec or a mailbox.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use humantime::format_duration;
use k8s_openapi::api::core::v1::Pod;
use kube::api::AttachParams;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use super::ledger::{self, Ledger, Stamp};
use super::mailbox::Mailbox;
use super::manifest::{self, Manifest};
use super::pipe::Pipe;
use super::{Payloads, Remote, images, preflight};
use crate::cluster::Access;
use crate::cluster::api::{Api, Resource, text};
use crate::cluster::inventory::{API_SERVICE, Inventory};
use crate::prose::counted;
use crate::render;

const NO_IMAGE: &str = "none of the system's images is known to be on it; name one that has a shell with \
                        --shell-image, or use --image or --ssh";
const WITHOUT_EXEC: &str = "Exec needs the API server's way to the kubelet (port 10250, or RKE2's tunnel); \
                            --image and --ssh do not";

/// Why a pod did not come to run.
enum Trouble {
    /// Another image may do.
    Image(String),
    Other(anyhow::Error),
}

pub struct Pods<'a> {
    api: &'a Api,
    access: &'a Access,
    inventory: &'a Inventory,
    stamp: Stamp,
    count: AtomicUsize,
}

impl<'a> Pods<'a> {
    pub fn new(api: &'a Api, access: &'a Access, inventory: &'a Inventory, lifetime: Duration) -> Self {
        Self {
            api,
            access,
            inventory,
            stamp: Stamp::new(&access.namespace, lifetime),
            count: AtomicUsize::new(0),
        }
    }

    /// What would be made first for the node. The pod comes last.
    pub fn manifests(&self, node: &str) -> Result<Vec<Value>> {
        let images = self.images(node);
        Ok(self.objects(node, images.first().context(NO_IMAGE)?).into_iter().map(|(_, it)| it).collect())
    }

    /// Fails if no pod could be run on any node. Removes what dead runs have left.
    pub async fn prepare(&self, nodes: impl IntoIterator<Item = &String>) -> Result<()> {
        let namespace = &self.access.namespace;
        preflight::rights(self.api, namespace, self.access.image.is_some()).await?;
        let Some(pod) = nodes.into_iter().find_map(|node| self.manifests(node).ok()?.pop()) else {
            return Ok(());
        };
        let now = preflight::admission(self.api, namespace, pod).await?;
        let swept = ledger::sweep(self.api, namespace, now.unwrap_or_default()).await;
        if swept > 0 {
            render::error(format_args!(
                "removed {} that a dead run had left",
                counted(swept as u64, "object")
            ));
        }
        Ok(())
    }

    pub async fn open(
        &self,
        node: &str,
        ledger: &Ledger,
        payloads: &Payloads,
        tell: impl Fn(&str),
    ) -> Result<Remote> {
        let (namespace, patience) = (&self.access.namespace, self.access.node_timeout);
        let architecture = self.inventory.nodes.get(node).map_or("", |node| &node.architecture);
        let payload = self.access.image.is_none().then(|| payloads.choose(architecture)).transpose()?;
        let (name, path) = self.start(node, ledger, &tell).await?;
        let Some(payload) = payload else {
            let greeted = Remote::greet(Mailbox::new(self.api.clone(), namespace, &name), None, patience);
            return tokio::select! {
                greeted = greeted => greeted.context("its pod runs, and may have no way to the API server; try --ssh"),
                why = self.ended(&path) => bail!("its pod ended: {why}"),
            };
        };
        let pipe = match timeout(patience / 3, self.exec(&name)).await {
            Ok(Ok(pipe)) => pipe,
            Ok(Err(error)) => bail!("exec into its pod failed ({error:#}). {WITHOUT_EXEC}"),
            Err(_) => bail!("exec into its pod hung for {}. {WITHOUT_EXEC}", format_duration(patience / 3)),
        };
        tell("sending podpath");
        pipe.boot(payload, patience).await
    }

    fn images(&self, node: &str) -> Vec<String> {
        match self.access.image.as_ref().or(self.access.shell_image.as_ref()) {
            Some(image) => vec![image.clone()],
            None => images::candidates(self.inventory, node),
        }
    }

    fn objects(&self, node: &str, image: &str) -> Vec<(Resource, Value)> {
        let name = format!("podpath-{}-{}", self.stamp.run, self.count.fetch_add(1, Ordering::Relaxed));
        let manifest = Manifest { stamp: &self.stamp, name, node, image };
        if self.access.image.is_none() {
            return vec![(Resource::PODS, manifest.shell_pod(self.access.shell_image.is_some()))];
        }
        let ports = self.inventory.services.get(API_SERVICE).into_iter().flat_map(|service| &service.ports);
        manifest
            .with_mailbox(&ports.flat_map(|port| &port.endpoints).map(|it| it.address).collect::<Vec<_>>())
    }

    /// The name and the path of a running pod.
    async fn start(&self, node: &str, ledger: &Ledger, tell: impl Fn(&str)) -> Result<(String, String)> {
        let mut tried = Vec::new();
        for image in self.images(node) {
            tell(&format!("starting a pod of {image}"));
            let mut path = String::new();
            for (resource, object) in self.objects(node, &image) {
                let made = ledger.create(self.api, resource, object).await;
                path = made.map_err(|error| preflight::refusal(&self.access.namespace, &error))?;
            }
            match self.running(node, &path).await {
                Ok(name) => return Ok((name, path)),
                Err(Trouble::Image(why)) => tried.push(format!("{image} ({why})")),
                Err(Trouble::Other(error)) => return Err(error),
            }
        }
        ensure!(!tried.is_empty(), NO_IMAGE);
        let remedy = match self.access.image {
            Some(_) => "import podpath's image on the node, or push it to a registry that the node can reach",
            None => "name an image that has a shell with --shell-image, or use --image or --ssh",
        };
        bail!("no pod would run from {}; {remedy}", tried.join(" or "))
    }

    async fn running(&self, node: &str, path: &str) -> Result<String, Trouble> {
        let not_ready = self.inventory.nodes.get(node).is_some_and(|node| node.not_ready);
        // A node that only lacks its network plugin is NotReady too, and does run our pod.
        let patience = self.access.node_timeout / if not_ready { 3 } else { 1 };
        let (deadline, mut pause) = (Instant::now() + patience, Duration::from_millis(150));
        loop {
            sleep(pause).await;
            pause = (pause * 9 / 8).min(Duration::from_secs(1));
            let pod = self.api.get(path).await.map_err(|error| Trouble::Other(error.into()))?;
            if let Some(trouble) = trouble(&pod) {
                return Err(trouble);
            }
            if text(&pod, "/status/phase") == "Running" {
                return Ok(text(&pod, "/metadata/name").to_owned());
            }
            if Instant::now() > deadline {
                let state = match text(&pod, "/status/containerStatuses/0/state/waiting/reason") {
                    "" => "its kubelet did not take the pod up".to_owned(),
                    reason => format!("its pod was still in {reason}"),
                };
                let (lead, waited) =
                    (if not_ready { "it is NotReady, and " } else { "" }, format_duration(patience));
                return Err(Trouble::Other(anyhow!(
                    "{lead}{state} in {waited} (--node-timeout); --ssh needs no kubelet"
                )));
            }
        }
    }

    async fn ended(&self, path: &str) -> String {
        loop {
            sleep(Duration::from_secs(2)).await;
            match self.api.get(path).await.ok().as_ref().and_then(trouble) {
                Some(Trouble::Image(why)) => return why,
                Some(Trouble::Other(error)) => return error.to_string(),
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
            status.await.and_then(|status| status.message).unwrap_or_else(|| "its exec ended".to_owned())
        });
        // The API server takes the connection before it has reached the kubelet.
        pipe.greeting().await?;
        Ok(pipe)
    }
}

fn trouble(pod: &Value) -> Option<Trouble> {
    let state = |field: &str| text(pod, &format!("/status/containerStatuses/0/state/{field}")).trim();
    let last_words = state("terminated/message");
    if state("waiting/reason").contains("Image") {
        Some(Trouble::Image(state("waiting/reason").to_owned()))
    } else if last_words.contains("executable file not found") {
        Some(Trouble::Image(format!("it has no {}", text(pod, "/spec/containers/0/command/0"))))
    } else if !state("terminated/reason").is_empty() {
        let why = last_words.lines().last().unwrap_or(state("terminated/reason"));
        Some(Trouble::Image(why.chars().take(300).collect()))
    } else {
        let refused =
            || Trouble::Other(anyhow!("its kubelet refused the pod: {}", text(pod, "/status/message")));
        (text(pod, "/status/phase") == "Failed").then(refused)
    }
}
