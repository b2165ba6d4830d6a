//! The fields of Kubernetes objects that the analysis reads from a file, by their names at any depth.

#[derive(Clone, Copy)]
pub enum Field {
    /// Further fields, a number, a boolean, or one of the API's fixed words.
    Constant,
    Name,
    Namespace,
    /// An address, a prefix or a host's name.
    Address,
    /// A number, a range or a name.
    Port,
    Device,
    Tier,
    Labels,
    LabelKey,
    /// Kubernetes' has fields, and Calico's is a text.
    Selector,
    /// A Service's is labels.
    LabelsOrSelector,
    Annotations,
    Metadata,
    Time,
    Url,
    Version,
}

impl Field {
    #[rustfmt::skip]
    pub fn named(key: &str) -> Option<Self> {
        Some(match key {
            "name" | "names" | "values" | "node" | "nodeName" | "serviceAccountName" | "profiles" | "ingressClassName"
            | "controller" | "namedPort" | "destinationNamedPort" => Self::Name,
            "namespace" => Self::Namespace,
            "address" | "addresses" | "ip" | "podIP" | "podIPs" | "hostIP" | "hostIPs" | "podCIDR" | "podCIDRs"
            | "clusterIP" | "clusterIPs" | "externalIPs" | "externalName" | "hostname" | "host" | "hosts" | "cidr"
            | "except" | "net" | "nets" | "notNets" | "networks" | "expectedIPs" => Self::Address,
            "port" | "ports" | "notPorts" | "targetPort" => Self::Port,
            "interfaceName" => Self::Device,
            "tier" => Self::Tier,
            "labels" | "matchLabels" | "labelsToApply" => Self::Labels,
            "key" => Self::LabelKey,
            "podSelector" | "namespaceSelector" | "serviceAccountSelector" | "notSelector" => Self::Selector,
            "selector" => Self::LabelsOrSelector,
            "annotations" => Self::Annotations,
            "metadata" => Self::Metadata,
            "deletionTimestamp" => Self::Time,
            "url" => Self::Url,
            "kubeletVersion" | "calicoVersion" => Self::Version,
            // Of any kind.
            "kind" | "type" | "status" | "conditions" | "reason" | "ownerReferences" | "protocol"
            // Nodes.
            | "daemonEndpoints" | "kubeletEndpoint" | "Port" | "nodeInfo" | "architecture" | "operatingSystem"
            | "machineID"
            // Pods.
            | "phase" | "hostNetwork" | "dnsPolicy" | "containers" | "initContainers" | "containerPort" | "hostPort"
            | "containerStatuses" | "initContainerStatuses" | "ready" | "started" | "restartCount" | "state"
            | "lastState" | "running" | "waiting" | "terminated" | "exitCode" | "readinessProbe" | "startupProbe"
            | "httpGet" | "tcpSocket" | "grpc"
            // Services and their slices.
            | "nodePort" | "appProtocol" | "healthCheckNodePort" | "internalTrafficPolicy" | "externalTrafficPolicy"
            | "loadBalancer" | "terminating" | "targetRef"
            // Ingresses, APIServices and webhooks.
            | "rules" | "http" | "paths" | "backend" | "defaultBackend" | "service" | "number" | "tls" | "clientConfig"
            | "insecureSkipTLSVerify"
            // NetworkPolicies.
            | "policyTypes" | "ingress" | "egress" | "from" | "to" | "ipBlock" | "endPort" | "matchExpressions"
            | "operator"
            // The admin kinds.
            | "priority" | "subject" | "action" | "namespaces" | "pods" | "protocols" | "portNumber" | "portRange"
            | "start" | "end" | "tcp" | "udp" | "sctp" | "destinationPort" | "range"
            // Calico's policies.
            | "order" | "types" | "applyOnForward" | "preDNAT" | "doNotTrack" | "performanceHints" | "stagedAction"
            | "ipVersion" | "notProtocol" | "icmp" | "notICMP" | "code" | "source" | "destination" | "serviceAccounts"
            | "services"
            // Calico's other kinds.
            | "defaultAction" | "vxlanMode" | "ipipMode" | "natOutgoing" | "disabled" | "allowedUses"
            | "defaultEndpointToHostAction" | "failsafeInboundHostPorts" | "failsafeOutboundHostPorts"
            | "natOutgoingExclusions" | "vxlanPort" => Self::Constant,
            _ => return None,
        })
    }
}

/// Whether it is a standard field of a policy that podpath does not evaluate.
pub fn is_unevaluated(key: &str) -> bool {
    matches!(key, "domains" | "domainNames" | "nodes" | "methods" | "exact" | "prefix")
}
