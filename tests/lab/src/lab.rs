//! A cluster, built: its namespaces, its rules, and a folder for what is recorded in it.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::{Mutex, OnceLock, PoisonError};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::podpath::UNTIL_STDIN_CLOSES;
use crate::rules::Dataplane;
use crate::wire::Wire;
use crate::{
    Cluster, Family, Finished, Netns, Pod, Podpath, Role, Scratch, Serve, Server, Tools, Trace, wiring,
};

/// The name of the network between the nodes.
pub const FABRIC: &str = "fabric";

pub struct Lab {
    /// After a change to its policies, Services or labels, call [`Lab::sync`].
    pub cluster: Cluster,
    tools: Tools,
    /// The fabric and the nodes by name, and the pods by `namespace/name`.
    places: BTreeMap<String, Netns>,
    dataplanes: Vec<Dataplane>,
    scratch: Scratch,
    wire: OnceLock<Wire>,
    /// Held while the wire is put in.
    installing_wire: Mutex<()>,
}

impl Lab {
    pub fn up(cluster: Cluster) -> Result<Self> {
        Self::with_tools(cluster, &Tools::default())
    }

    pub fn with_tools(cluster: Cluster, tools: &Tools) -> Result<Self> {
        let nodes = cluster.nodes.iter().map(|node| node.name.clone());
        let names = nodes.chain(cluster.pods.iter().map(Pod::full_name)).chain([FABRIC.into()]);
        let places = names.map(|name| Ok((name, Netns::new(tools)?))).collect::<Result<_>>()?;
        let dataplanes = cluster.nodes.iter().map(|_| Dataplane::default()).collect();
        let mut lab = Self {
            cluster,
            tools: tools.clone(),
            places,
            dataplanes,
            scratch: Scratch::new()?,
            wire: OnceLock::new(),
            installing_wire: Mutex::default(),
        };
        lab.connect()?;
        lab.sync()?;
        lab.places.values().try_for_each(Netns::settle)?;
        Ok(lab)
    }

    fn connect(&self) -> Result<()> {
        let (cluster, fabric) = (&self.cluster, self.at(FABRIC)?);
        wiring::fabric(cluster, fabric)?;
        in_parallel(&cluster.nodes, |node| {
            let netns = self.at(&node.name)?;
            wiring::prepare(cluster, netns, true)?;
            (cluster.wiring.uplink)(cluster, node, netns, fabric)?;
            if node.role == Role::Member {
                (cluster.wiring.overlay)(cluster, node, netns)?;
            }
            cluster.pods_on(node).try_for_each(|pod| self.attach(pod))
        })
    }

    fn attach(&self, pod: &Pod) -> Result<()> {
        let netns = self.at(&pod.full_name())?;
        wiring::prepare(&self.cluster, netns, false)?;
        wiring::attach(&self.cluster, pod, netns, self.at(&pod.node)?)
    }

    /// Brings every node's rules up to date with `cluster`, as Felix and kube-proxy would.
    pub fn sync(&mut self) -> Result<()> {
        let (cluster, places) = (&self.cluster, &self.places);
        in_parallel(cluster.nodes.iter().zip(&mut self.dataplanes), |(node, dataplane)| {
            dataplane.sync(
                cluster,
                node,
                places.get(&node.name).context("a node was added after the lab was built")?,
            )
        })
    }

    /// Gives one node the rules of another state of the cluster, as if its controllers had seen only that.
    pub(crate) fn sync_node(&mut self, name: &str, state: &Cluster) -> Result<()> {
        let index = self.cluster.nodes.iter().position(|node| node.name == name);
        let (index, netns) =
            index.zip(self.places.get(name)).with_context(|| format!("the lab has no node {name}"))?;
        self.dataplanes[index].sync(state, state.find_node(name)?, netns)
    }

    /// Does what `kubectl apply` does with policies, and brings the rules up to date.
    pub fn apply(&mut self, yaml: &str) -> Result<()> {
        let documents: Vec<Value> =
            serde_saphyr::from_multiple(yaml).context("the manifest is not valid YAML")?;
        for policy in documents.into_iter().filter(|document| !document.is_null()) {
            let kind = policy["kind"].as_str().unwrap_or_default();
            ensure!(kind.ends_with("NetworkPolicy") || kind == "Tier", "the lab cannot apply a {kind}");
            let same = |old: &Value| {
                ["/apiVersion", "/kind", "/metadata/namespace", "/metadata/name"]
                    .iter()
                    .all(|key| old.pointer(key) == policy.pointer(key))
            };
            self.cluster.policies.retain(|old| !same(old));
            self.cluster.policies.push(policy);
        }
        self.sync()
    }

    /// Wires a new pod. No rule knows of it until the next [`Lab::sync`].
    pub fn add_pod(&mut self, pod: Pod) -> Result<()> {
        let (name, node) = (pod.full_name(), pod.node.clone());
        self.cluster.add_pod(pod);
        self.places.insert(name.clone(), Netns::new(&self.tools)?);
        self.attach(self.cluster.find_pod(&name)?)?;
        self.at(&name)?.settle()?;
        self.at(&node)?.settle()
    }

    /// Unwires a pod. The rules keep it until the next [`Lab::sync`].
    pub fn remove_pod(&mut self, name: &str) -> Result<()> {
        let pod = self.cluster.find_pod(name)?;
        self.at(&pod.node)?.ip(&format!("link delete {}\n", wiring::veth_name(&self.cluster, pod)))?;
        let name = pod.full_name();
        self.cluster.pods.retain(|pod| pod.full_name() != name);
        self.places.remove(&name);
        Ok(())
    }

    /// The namespace of a node, a pod or [`FABRIC`].
    pub fn at(&self, name: &str) -> Result<&Netns> {
        let of_pod = || self.places.get(&self.cluster.find_pod(name).ok()?.full_name());
        self.places.get(name).or_else(of_pod).with_context(|| format!("the lab has no node or pod {name}"))
    }

    /// The IPv4 address of a node, a pod or `svc/NAME`.
    pub fn ip(&self, name: &str) -> Result<IpAddr> {
        self.cluster.ip(name, Family::V4)
    }

    /// Serves a port on all addresses of a node or a pod.
    pub fn serve(&self, place: &str, serve: Serve, port: u16) -> Result<Server> {
        Server::start(self.at(place)?, serve, self.any_address(port))
    }

    /// What a server binds to for all of the cluster's families.
    pub(crate) fn any_address(&self, port: u16) -> SocketAddr {
        let family = if self.cluster.dual_stack { Family::V6 } else { Family::V4 };
        SocketAddr::new(family.unspecified(), port)
    }

    /// The wire between the nodes. The first call puts it in, with no delay and no loss; until then the fabric
    /// passes packets on as they come, unsegmented.
    pub fn wire(&self) -> Result<&Wire> {
        let _alone = self.installing_wire.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(wire) = self.wire.get() {
            return Ok(wire);
        }
        let wire = Wire::install(&self.cluster, self.at(FABRIC)?)?;
        Ok(self.wire.get_or_init(|| wire))
    }

    /// Waits until the wire, if there is one, holds no packet.
    pub(crate) fn drain_wire(&self) -> Result<()> {
        self.wire.get().map_or(Ok(()), Wire::drain)
    }

    /// A folder that goes with the lab.
    pub fn scratch(&self) -> &Scratch {
        &self.scratch
    }

    /// Writes the cluster's Kubernetes objects as they are now, for `--objects`.
    pub fn write_objects(&self) -> Result<PathBuf> {
        let path = self.scratch.path().join("objects.json");
        std::fs::write(&path, format!("{:#}\n", self.cluster.objects()))?;
        Ok(path)
    }

    /// Starts `podpath trace --node-name NODE -w FILE --force ARGS` on these nodes, and waits until all are ready.
    pub fn record(
        &self,
        podpath: &Podpath,
        nodes: &[impl AsRef<str>],
        args: &[impl AsRef<str>],
    ) -> Result<Recording> {
        let mut recording = Recording { traces: Vec::new(), files: Vec::new(), podpath: podpath.clone() };
        for node in nodes.iter().map(AsRef::as_ref) {
            let file = self.scratch.path().join(format!("{node}.podpath"));
            let path = file.to_string_lossy();
            let own = ["--node-name", node, "-w", &path, "--force", UNTIL_STDIN_CLOSES];
            let args: Vec<_> = own.into_iter().chain(args.iter().map(AsRef::as_ref)).collect();
            recording.traces.push(podpath.start_trace(self.at(node)?, &args)?);
            recording.files.push(file);
        }
        recording.traces.iter_mut().try_for_each(Trace::ready)?;
        Ok(recording)
    }
}

/// The traces of several nodes.
pub struct Recording {
    pub traces: Vec<Trace>,
    pub files: Vec<PathBuf>,
    podpath: Podpath,
}

impl Recording {
    /// What `podpath inspect` prints of the files, as far as they are written.
    pub fn so_far(&self) -> Result<String> {
        let inspect =
            |file: &PathBuf| Ok(self.podpath.run(None, &["inspect".as_ref(), file.as_os_str()])?.stdout);
        self.files.iter().map(inspect).collect()
    }

    /// Ends the traces, and returns their files.
    pub fn stop(self) -> Result<Vec<PathBuf>> {
        Ok(self.finish()?.0)
    }

    /// Ends the traces, and returns their files and what each printed.
    pub fn finish(mut self) -> Result<(Vec<PathBuf>, Vec<Finished>)> {
        self.traces.iter_mut().for_each(Trace::close_stdin);
        let ended = self.traces.into_iter().map(|trace| trace.wait()?.with_verdicts());
        Ok((self.files, ended.collect::<Result<_>>()?))
    }
}

/// Does the work for each item on a thread of its own, and returns the results in order.
pub fn in_parallel<T: Send, R: Send, All: FromIterator<R>>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<R> + Sync,
) -> Result<All> {
    let work = &work;
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(move || work(item))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}
