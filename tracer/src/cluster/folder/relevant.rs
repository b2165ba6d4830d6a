//! Chooses the objects that bear on a check. A choice counts only if the analysis gives the same answer with it as
//! with all objects, so no list of what the analysis reads has to be kept here.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;

use podpath_analysis::diagnose::check::{self, Check, Log};
use podpath_analysis::diagnose::{self, Limits, Report};
use podpath_analysis::doctor::{self, CheckFinding};
use podpath_analysis::kubernetes::calico::CalicoObject;
use podpath_analysis::kubernetes::{ExtensionServer, Name, Object, Objects, Pod, SavedObject, Service};
use podpath_analysis::policy::{self, PolicyFix, Scope, Trial};

use crate::inputs::read_recordings;

/// From the narrowest on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Extent {
    /// The pods and Services that the answer names, and those Services' backends.
    Named,
    /// Also the other pods of their namespaces, which a fix's selector must not pick.
    Neighbours,
    /// Also those namespaces' other Services, and the cluster's DNS and API server.
    Services,
    /// Also some namespace's policies. Where there are none, the analysis concludes that none were saved.
    SomePolicy,
}

/// Each as JSON.
pub fn objects(saved: &[SavedObject], recordings: &[PathBuf], log: &Log) -> Result<Vec<String>> {
    let mut all = Vec::new();
    for mut manifest in saved.iter().filter_map(SavedObject::manifest) {
        // They name every workload of a node, and only chose the agent's image.
        manifest
            .get_mut("status")
            .and_then(|status| status.as_object_mut())
            .map(|status| status.remove("images"));
        all.extend(Object::from_api(&manifest)?.map(|object| (object, manifest.to_string())));
    }
    let indexed = |keep: &dyn Fn(&Object) -> bool| {
        let mut objects = Objects::default();
        objects.extend(all.iter().map(|(object, _)| object).filter(|object| keep(object)).cloned());
        objects
    };
    let cluster = indexed(&|_| true);
    let answer = Answer::of(recordings, log, &cluster)?;
    let mentions = answer.mentions(log)?;
    for extent in [Extent::Named, Extent::Neighbours, Extent::Services, Extent::SomePolicy] {
        let choice = Choice::new(&cluster, &mentions, extent);
        if Answer::of(recordings, log, &indexed(&|object| choice.has(object)))? == answer {
            all.retain(|(object, _)| choice.has(object));
            break;
        }
    }
    Ok(all.into_iter().map(|(_, json)| json).collect())
}

/// All that `report` and `doctor` conclude from the folder.
#[derive(PartialEq)]
struct Answer {
    /// With the traffic that is not the check's own.
    recorded: Report,
    graded: Report,
    check: Check,
    /// What `-o fix` warns of, for each `--fix-scope`.
    doubts: [Vec<String>; 2],
    findings: Vec<CheckFinding>,
}

impl Answer {
    fn of(recordings: &[PathBuf], log: &Log, objects: &Objects) -> Result<Self> {
        let recordings = read_recordings(recordings)?.into_iter().map(|(recording, _)| recording).collect();
        let (recorded, nodes) = diagnose::analyse(recordings, objects);
        let mut graded = recorded.clone();
        let check = check::grade(log.clone(), &mut graded, objects, &nodes, Limits::default());
        let doubts = [Scope::Source, Scope::Port].map(|scope| {
            let openings = recorded.flows.iter().flat_map(|flow| match &flow.verdict.policy_fix {
                Some(PolicyFix::Openings(openings)) => openings.as_slice(),
                _ => &[],
            });
            Trial::of(&policy::manifests(openings, scope), objects).doubts
        });
        Ok(Self { recorded, graded, check, doubts, findings: doctor::examine(&nodes, objects, &[]).findings })
    }

    fn mentions(&self, log: &Log) -> Result<Mentions> {
        let mut mentions = Mentions::default();
        mentions.add(&(log, &self.check, &self.findings))?;
        self.recorded.flows.iter().chain(&self.graded.flows).try_for_each(|flow| mentions.add(flow))?;
        Ok(mentions)
    }
}

/// The addresses and the words in an answer.
#[derive(Default)]
struct Mentions {
    addresses: HashSet<IpAddr>,
    /// Also each two that a slash joins, as in `shop/web`.
    words: HashSet<String>,
}

impl Mentions {
    fn add(&mut self, part: &impl Serialize) -> Result<()> {
        let text = serde_json::to_string(part)?;
        for token in text.split(|it: char| !it.is_ascii_alphanumeric() && !"-./:[]".contains(it)) {
            let token = token.trim_end_matches('.');
            let socket = || token.parse::<SocketAddr>().map(|socket| socket.ip());
            self.addresses.extend(token.parse().or_else(|_| socket()));
            let parts: Vec<&str> = token.split(':').next().unwrap_or_default().split('/').collect();
            self.words.extend(parts.windows(2).map(|pair| pair.join("/")));
            self.words.extend(parts.into_iter().map(str::to_owned));
        }
        Ok(())
    }

    fn has(&self, name: &Name, mut addresses: impl Iterator<Item = IpAddr>) -> bool {
        self.words.contains(&name.to_string()) || addresses.any(|address| self.addresses.contains(&address))
    }

    fn has_pod(&self, pod: &Pod) -> bool {
        // Such a pod has its node's address, and a command that reads its log has its name alone.
        let is_in_command = pod.host_network && self.words.contains(&pod.name.name);
        is_in_command || self.has(&pod.name, pod.addresses.iter().copied().filter(|_| !pod.host_network))
    }
}

struct Choice<'a> {
    mentions: &'a Mentions,
    pods: HashSet<&'a Name>,
    services: HashSet<&'a Name>,
    accounts: HashSet<Name>,
    namespaces: HashSet<&'a str>,
}

impl<'a> Choice<'a> {
    fn new(cluster: &'a Objects, mentions: &'a Mentions, extent: Extent) -> Self {
        let mut services: Vec<&Service> =
            cluster.services().filter(|it| mentions.has(&it.name, it.addresses())).collect();
        let mut pods: Vec<&Pod> = cluster.pods().filter(|pod| mentions.has_pod(pod)).collect();
        let namespaces = |pods: &[&'a Pod], services: &[&'a Service]| -> HashSet<&'a str> {
            let names = pods.iter().map(|pod| &pod.name).chain(services.iter().map(|service| &service.name));
            names.map(|name| name.namespace.as_str()).collect()
        };
        for namespace in namespaces(&pods, &services) {
            pods.extend(cluster.pods_in(namespace).filter(|_| extent >= Extent::Neighbours));
            services.extend(cluster.services_in(namespace).filter(|_| extent >= Extent::Services));
        }
        if extent >= Extent::Services {
            services.extend(cluster.dns_service().into_iter().chain(cluster.kubernetes_service()));
        }
        pods.extend(services.iter().flat_map(|service| backends(cluster, service)));
        let mut namespaces = namespaces(&pods, &services);
        if extent >= Extent::SomePolicy {
            let with_policies =
                cluster.policy_objects().policies().filter_map(|it| it.id.namespace.as_deref());
            namespaces.extend(with_policies.min_by_key(|&name| name != "kube-system"));
        }
        Self {
            mentions,
            namespaces,
            accounts: pods.iter().map(|pod| Name::new(&pod.name.namespace, pod.service_account())).collect(),
            pods: pods.iter().map(|pod| &pod.name).collect(),
            services: services.iter().map(|service| &service.name).collect(),
        }
    }

    /// A namespace keeps all of its policies or none, so that `--baseline` can compare them.
    fn has(&self, object: &Object) -> bool {
        let in_scope = |namespace: Option<&str>| namespace.is_none_or(|name| self.namespaces.contains(name));
        let is_called = |name: &String, server: Option<&ExtensionServer>| {
            self.mentions.words.contains(name)
                || matches!(server, Some(ExtensionServer::Service(service, _)) if self.services.contains(service))
        };
        match object {
            Object::Namespace(namespace) => in_scope(Some(&namespace.name)),
            Object::Pod(pod) => {
                self.pods.contains(&pod.name) || self.mentions.words.contains(&pod.name.to_string())
            }
            Object::Service(service) => self.services.contains(&service.name),
            Object::EndpointSlice(slice) => {
                self.services.contains(&Name::new(&slice.name.namespace, &slice.service))
            }
            Object::ServiceAccount(account) => self.accounts.contains(&account.name),
            Object::NetworkPolicy(policy) => in_scope(Some(&policy.name.namespace)),
            Object::Policy(policy) => in_scope(policy.id.namespace.as_deref()),
            Object::Calico(CalicoObject::NetworkSet(set)) => {
                let has_address =
                    |net: &ipnet::IpNet| self.mentions.addresses.iter().any(|it| net.contains(it));
                in_scope(set.namespace.as_deref()) || set.nets.iter().any(has_address)
            }
            Object::Ingress(ingress) => self.mentions.words.contains(&ingress.name.to_string()),
            Object::ApiService(service) => is_called(&service.name, service.server.as_ref()),
            Object::WebhookConfiguration(all) => {
                all.webhooks.iter().any(|it| is_called(&it.name, Some(&it.server)))
            }
            // The nodes are compared with each other, and the others are settings of the whole cluster.
            Object::Node(_) | Object::Calico(_) | Object::IngressClass(_) => true,
        }
    }
}

/// The pods that it selects or lists.
fn backends<'a>(cluster: &'a Objects, service: &'a Service) -> impl Iterator<Item = &'a Pod> {
    let is_selected = |pod: &&Pod| !service.selector.is_empty() && pod.labels.includes(&service.selector);
    let listed = cluster.slices_of(&service.name).flat_map(|slice| &slice.backends);
    let listed = listed.filter_map(|backend| cluster.pod_at(backend.address));
    cluster.pods_in(&service.name.namespace).filter(is_selected).chain(listed)
}
