//! The words that may be copied from an input, because they are the same at every site. A word that is missing here
//! is replaced, which may cost an answer and never a secret.

use std::collections::HashSet;
use std::sync::LazyLock;

type Words = LazyLock<HashSet<&'static str>>;

macro_rules! words {
    ($text:expr) => {
        LazyLock::new(|| $text.split_whitespace().collect())
    };
}

/// The names, or parts of names, that the analysis looks for. RKE2's CIS policies are too.
pub static NAMES: Words = words!(
    "default kube-system kube-public kubernetes kube-dns upstream metrics-server kube-proxy kube-flannel canal \
     rke2-canal calico-node k8s podpath localhost svc cluster.local system:node system:nodes v1beta1.metrics.k8s.io \
     knp kanp kbanp kns ksa adminnetworkpolicy baselineadminnetworkpolicy kube-admin kube-baseline \
     projectcalico-default-allow"
);

pub static LABEL_DOMAINS: Words = words!(
    "kubernetes.io beta.kubernetes.io app.kubernetes.io apps.kubernetes.io batch.kubernetes.io node.kubernetes.io \
     node-role.kubernetes.io statefulset.kubernetes.io topology.kubernetes.io endpointslice.kubernetes.io helm.sh \
     projectcalico.org"
);

pub static LABEL_NAMES: Words = words!(
    "app k8s-app name instance component managed-by metadata.name service-name hostname arch os control-plane master \
     etcd namespace serviceaccount orchestrator pod-template-hash controller-revision-hash"
);

/// Whole names of devices, and the starts of those that go on with a hash.
pub static DEVICE_NAMES: Words = words!(
    "lo cali veth br- lxc lxc_health eni enx vxlan.calico vxlan-v6.calico wireguard.cali wg-v6.cali egress.calico \
     bpfin.cali bpfout.cali flannel-wg flannel-wg-v6 flannel.ipip kube-bridge kube-dummy-if nodelocaldns cilium_host \
     cilium_net cilium_vxlan cilium_geneve cilium_wg0 ovs-system tun-"
);

/// Numbers follow these.
pub static NUMBERED_DEVICES: Words = words!(
    "eth eno ens enp em bond team br vlan cni cbr docker virbr flannel. flannel-v6. kube-ipvs tunl ip6tnl sit wg tun \
     dummy tailscale"
);

/// Of iptables, ipset and nft, in lower case.
pub static RULE_WORDS: Words = words!(include_str!("rules.txt"));

/// The tables, chains, sets and targets that the kernel or a well-known program names.
pub static CHAIN_NAMES: Words = words!(include_str!("chains.txt"));

/// The first words of the other names that such a program gives.
pub static CHAIN_OWNERS: Words = words!(
    "KUBE kube cali calico CNI cni FLANNEL flannel DOCKER docker CILIUM cilium OLD ISTIO istio AWS CONSUL KUMA PROXY \
     IP ts wg ufw ufw6 firewalld filter nat mangle raw INPUT FORWARD OUTPUT PREROUTING POSTROUTING inet6 cali40s \
     cali60s cali40n cali60n cali40svc cali60svc cali40all cali60all cali40masq cali60masq cali40network cali60network \
     cali40this cali60this cali40dscp cali60dscp"
);

/// The words that follow there, in lower case.
pub static CHAIN_WORDS: Words = words!(
    "accept after agent arp before block bridge bridges canary chain check cidr cluster common connmark ct default \
     deny direct dispatch dn dnat drop dscp dst egress endpoint ext external failsafe fip firewall forward from fw fwd \
     gi go health hep hint host hostport hosts in inbound ingress init input ip ipam ips iptables ipv4 ipv6 ipvs \
     isolation kubelet limit load balancer local logging loop back mark masq net node nodeport nodeports not nwplcy \
     out outgoing output pod pods policies policy pools port post postrouting postrtg pre prerouting proxy quick \
     redirect reject router rpf sep services setmark skip sm snat source src stage svc svl tcp to track udp user vxlan \
     wl xlb zones allow"
);

/// firewalld's own zones and policies.
pub static ZONES: Words = words!(
    "public trusted drop block dmz external home internal work docker libvirt nm-shared allow-host-ipv6 \
     docker-forwarding"
);

/// One a line. A comment keeps those that it has.
pub const COMMENT_PHRASES: &str = include_str!("comments.txt");

/// Of the programs on a device.
pub static PROGRAM_WORDS: Words =
    words!("xdp tc tcx ingress egress program bpf u32 flower matchall basic fw cil cilium calico cali");

/// Of the programs that a fix may name, and of the files that podpath reads on a node.
pub static PATH_WORDS: Words = words!(
    "bpftool bridge conntrack ethtool firewall cmd ip ip6tables iptables legacy nft ipset ipvsadm k3s modprobe rke2 ss \
     sysctl systemctl tc tracepath ufw wg xtables multi kmod busybox usr local bin sbin opt var lib rancher data \
     current aux etc proc sys run agent kubelet pki client serving server crt pem resolv conf hosts"
);

/// Of podpath's own messages and the system's errors, in lower case.
pub static SENTENCE_WORDS: Words = words!(include_str!("sentences.txt"));

/// In an `apiVersion`.
pub static API_WORDS: Words = words!(
    "v1 v2 v3 v1alpha1 v1alpha2 v1beta1 v2alpha1 io org com crd projectcalico networking policy discovery extensions \
     apiregistration admissionregistration cilium antrea ovn cni cncf"
);

/// Kinds, and the fixed values of fields, in lower case.
pub static OBJECT_CONSTANTS: Words = words!(include_str!("objects.txt"));
