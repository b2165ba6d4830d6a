//! The cluster as `kubectl get -A -o json` would print it.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::{Cluster, Family, Node, Pod, Role, Service, address, policy};
use crate::wiring::{Cni, Encapsulation, tunnel_mac};

impl Cluster {
    /// A `List` of the nodes, namespaces, pods, Services, EndpointSlices and policies.
    pub fn objects(&self) -> Value {
        let of_pods = self.pods.iter().map(|pod| pod.namespace.as_str());
        let of_services = self.services.iter().map(|service| service.namespace.as_str());
        let namespaces: BTreeSet<_> =
            of_pods.chain(of_services).chain(["default", "kube-system", "kube-public"]).collect();

        let nodes = self.nodes.iter().filter(|node| node.role != Role::Outsider);
        let mut items: Vec<Value> = nodes.zip(0..).map(|(node, i)| self.node_object(node, i)).collect();
        items.extend(namespaces.into_iter().map(|name| {
            let metadata = json!({"name": name, "labels": self.labels_of_namespace(name)});
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        }));
        items.extend(self.pods.iter().map(|pod| self.pod_object(pod)));
        for service in &self.services {
            items.push(self.service_object(service));
            items.extend(self.families().iter().map(|&family| self.endpoint_slice(service, family)));
        }
        items.extend(self.policies.iter().filter(|object| object["kind"] != "DaemonSet").cloned());
        items.extend(self.calico_settings());
        json!({"apiVersion": "v1", "kind": "List", "items": items})
    }

    /// Calico's version and pools, which those who save its policies save too.
    fn calico_settings(&self) -> Vec<Value> {
        let is_plain =
            |object: &Value| ["networking.k8s.io/v1", "apps/v1"].iter().any(|it| object["apiVersion"] == *it);
        if self.policies.iter().all(is_plain) {
            return Vec::new();
        }
        let version = format!("{:?}.0", self.calico).replace('_', ".").to_lowercase();
        let mode = |is_used: bool| if is_used { "Always" } else { "Never" };
        let tunnel = self.wiring.encapsulation;
        let (vxlan, ipip) =
            (mode(matches!(tunnel, Encapsulation::Vxlan { .. })), mode(tunnel == Encapsulation::Ipip));
        let mut objects = self.each_family(|family| {
        let spec = json!({"cidr": self.pod_range[family].to_string(), "natOutgoing": true, "vxlanMode": vxlan, "ipipMode": ipip});
        policy::calico("IPPool", family.pick("default-ipv4-ippool", "default-ipv6-ippool"), spec)
    });
        objects.push(policy::calico("ClusterInformation", "default", json!({"calicoVersion": version})));
        objects
    }

    /// What the CNI writes on a Node object.
    pub fn annotations(&self, node: &Node) -> Map<String, Value> {
        let mut annotations = Map::new();
        if node.role != Role::Member {
            return annotations;
        }
        let mut note = |key: String, value: String| annotations.insert(key, value.into());
        if self.wiring.cni != Cni::Calico {
            let vni = if let Encapsulation::Vxlan { vni, .. } = self.wiring.encapsulation { vni } else { 0 };
            let data = json!({"VNI": vni, "VtepMAC": tunnel_mac(node, Family::V4)});
            let backend = match (self.wiring.encapsulation, self.wiring.cni) {
                // flannel only allocates the ranges, and the fabric routes them.
                (Encapsulation::None, Cni::Flannel) => "alloc",
                (Encapsulation::None, _) => "host-gw",
                _ => "vxlan",
            };
            note("flannel.alpha.coreos.com/backend-type".into(), backend.into());
            note("flannel.alpha.coreos.com/backend-data".into(), data.to_string());
            note("flannel.alpha.coreos.com/public-ip".into(), node.ip(Family::V4).to_string());
            return annotations;
        }
        for &family in self.families() {
            let prefix = format!("projectcalico.org/{}", family.pick("IPv4", "IPv6"));
            note(format!("{prefix}Address"), node.address[family].to_string());
            let tunnel = match self.wiring.encapsulation {
                Encapsulation::Vxlan { .. } => "VXLANTunnelAddr",
                Encapsulation::Ipip => "IPIPTunnelAddr",
                Encapsulation::WireGuard => "WireguardInterfaceAddr",
                Encapsulation::None => continue,
            };
            note(format!("{prefix}{tunnel}"), node.tunnel_ip(family).to_string());
        }
        annotations
    }

    fn each_family<T>(&self, value: impl Fn(Family) -> T) -> Vec<T> {
        self.families().iter().map(|&family| value(family)).collect()
    }

    fn node_object(&self, node: &Node, index: u32) -> Value {
        let ranges =
            self.each_family(|family| address::subnet(self.pod_range[family], index, 0, 8).to_string());
        let mut addresses =
            self.each_family(|family| json!({"type": "InternalIP", "address": node.ip(family)}));
        addresses.push(json!({"type": "Hostname", "address": node.name}));
        let labels =
            json!({"kubernetes.io/hostname": node.name, "node-role.kubernetes.io/control-plane": "true"});
        json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": node.name, "labels": labels, "annotations": self.annotations(node)},
            "spec": {"podCIDR": ranges.first(), "podCIDRs": ranges},
            "status": {"addresses": addresses, "conditions": [{"type": "Ready", "status": "True"}]},
        })
    }

    fn pod_object(&self, pod: &Pod) -> Value {
        let ports: Vec<_> = (pod.ports.iter())
            .map(|port| json!({"name": port.name, "containerPort": port.number, "protocol": port.protocol.name().to_uppercase()}))
            .collect();
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"namespace": pod.namespace, "name": pod.name, "labels": pod.labels},
            "spec": {"nodeName": pod.node, "serviceAccountName": pod.account(), "containers": [{"name": "main", "ports": ports}]},
            "status": {
                "phase": "Running",
                "hostIP": self.ip(&pod.node, Family::V4).ok(),
                "podIP": pod.address.v4,
                "podIPs": self.each_family(|family| json!({"ip": pod.address[family]})),
            },
        })
    }

    fn service_object(&self, service: &Service) -> Value {
        let mut port = json!({
            "name": service.port.name,
            "protocol": service.port.protocol.name().to_uppercase(),
            "port": service.port.number,
            "targetPort": service.target_port,
        });
        if let Some(node_port) = service.node_port {
            port["nodePort"] = node_port.into();
        }
        json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"namespace": service.namespace, "name": service.name},
            "spec": {
                "type": if service.node_port.is_some() { "NodePort" } else { "ClusterIP" },
                "clusterIP": service.address.v4,
                "clusterIPs": self.each_family(|family| service.address[family]),
                "selector": service.selector,
                "ports": [port],
            },
        })
    }

    fn endpoint_slice(&self, service: &Service, family: Family) -> Value {
        let endpoints: Vec<_> = (self.endpoints(service))
            .map(|(pod, _)| {
                json!({
                    "addresses": [pod.address[family]],
                    "conditions": {"ready": true},
                    "nodeName": pod.node,
                    "targetRef": {"kind": "Pod", "namespace": pod.namespace, "name": pod.name},
                })
            })
            .collect();
        let protocol = service.port.protocol.name().to_uppercase();
        json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {
                "namespace": service.namespace,
                "name": format!("{}-{}", service.name, family.pick("v4", "v6")),
                "labels": {"kubernetes.io/service-name": service.name},
            },
            "addressType": family.pick("IPv4", "IPv6"),
            "endpoints": endpoints,
            "ports": [{"name": service.port.name, "protocol": protocol, "port": service.target_port}],
        })
    }
}
