//! What selectors pick from: pods, host endpoints and network sets, with the labels that Calico gives them.

use anyhow::Result;
use ipnet::IpNet;
use serde_json::Value;

use super::{list, networks, text};
use crate::model::{Labels, Port};
use crate::{Cluster, Pod};

pub(super) const NAMESPACE: &str = "projectcalico.org/namespace";
pub(super) const ORCHESTRATOR: &str = "projectcalico.org/orchestrator";
pub(super) const OF_NAMESPACE: &str = "pcns.";

pub(in crate::rules) struct Endpoint<'a> {
    pub labels: Labels,
    pub networks: Vec<IpNet>,
    pub ports: &'a [Port],
}

impl<'a> Endpoint<'a> {
    pub fn all(cluster: &'a Cluster) -> Result<Vec<Self>> {
        let mut all: Vec<_> = cluster.pods.iter().map(|pod| Self::of_pod(cluster, pod)).collect();
        for host in cluster.objects_of("HostEndpoint") {
            let addresses = list(&host["spec"]["expectedIPs"]).iter().map(|ip| text(ip).parse());
            let networks = addresses.map(|ip| ip.map(|ip: std::net::IpAddr| ip.into()));
            all.push(Self {
                labels: labels_of(host),
                networks: networks.collect::<Result<_, _>>()?,
                ports: &[],
            });
        }
        for set in cluster.objects_of("GlobalNetworkSet").chain(cluster.objects_of("NetworkSet")) {
            let mut labels = labels_of(set);
            if let Some(namespace) = set["metadata"]["namespace"].as_str() {
                inherit(&mut labels, cluster, namespace);
            }
            all.push(Self { labels, networks: networks(list(&set["spec"]["nets"]))?, ports: &[] });
        }
        Ok(all)
    }

    pub fn of_pod(cluster: &Cluster, pod: &'a Pod) -> Self {
        let mut labels = pod.labels.clone();
        labels.insert(ORCHESTRATOR.into(), "k8s".into());
        labels.insert(Pod::ACCOUNT_LABEL.into(), pod.account().into());
        inherit(&mut labels, cluster, &pod.namespace);
        Self { labels, networks: vec![pod.address.v4.into(), pod.address.v6.into()], ports: &pod.ports }
    }
}

pub(in crate::rules) fn labels_of(object: &Value) -> Labels {
    let labels = object["metadata"]["labels"].as_object().into_iter().flatten();
    labels.map(|(key, value)| (key.clone(), text(value).into())).collect()
}

fn inherit(labels: &mut Labels, cluster: &Cluster, namespace: &str) {
    let mut inherited = cluster.labels_of_namespace(namespace);
    inherited.insert("projectcalico.org/name".into(), namespace.into());
    labels.extend(inherited.into_iter().map(|(key, value)| (format!("{OF_NAMESPACE}{key}"), value)));
    labels.insert(NAMESPACE.into(), namespace.into());
}
