//! Fetches the cluster's objects. They may end up on a ticket, so a field is kept only if it is listed here:
//! no environment, volume or managed field, of commands only a few [`Flags`], and of annotations only the network
//! plugins' own.

use std::path::PathBuf;

use anyhow::anyhow;
use futures::future::{join, join_all, try_join, try_join_all};
use podpath_analysis::kubernetes::policy::{ADMIN_GROUP, CALICO_CRD_GROUP, CALICO_GROUP};
use podpath_analysis::kubernetes::{
    Flags, Ingress, IngressClass, NodeArgs, Object, Objects, url_without_path,
};
use serde_json::{Value, json};

use super::api::{Api, ApiError, Resource};
use super::kubeconfig;
use super::policy_kinds::{self, CLUSTER_INFORMATION, FELIX_CONFIGURATIONS};
use super::target::Target;

const METADATA: &str = "metadata/name metadata/namespace metadata/labels metadata/deletionTimestamp \
                        metadata/ownerReferences/*/kind metadata/ownerReferences/*/name";
const ANNOTATIONS: [&str; 5] = [
    "projectcalico.org/",
    "flannel.alpha.coreos.com/",
    "np.rke2.io",
    Ingress::CLASS_ANNOTATION,
    IngressClass::DEFAULT_ANNOTATION,
];
/// Of each container's status, in a pod that is not ready.
const CONTAINER_STATUS: &str = "name ready started restartCount state/running/startedAt state/waiting/reason \
    state/terminated/reason state/terminated/exitCode lastState/terminated/reason lastState/terminated/exitCode";
const CORE: [Resource; 6] = [
    Resource::NODES,
    Resource::NAMESPACES,
    Resource::PODS,
    Resource::SERVICES,
    Resource::SLICES,
    Resource::POLICIES,
];
const EXTENSIONS: [Resource; 3] =
    [Resource::API_SERVICES, Resource::VALIDATING_WEBHOOKS, Resource::MUTATING_WEBHOOKS];

/// The paths that are kept of each kind, with `*` for every entry of an array.
fn fields(resource: Resource) -> &'static str {
    match resource {
        Resource::NODES => {
            "spec/podCIDR spec/podCIDRs status/addresses status/daemonEndpoints status/images/*/names \
             status/conditions/*/type status/conditions/*/status status/nodeInfo/architecture \
             status/nodeInfo/operatingSystem status/nodeInfo/kubeletVersion"
        }
        Resource::PODS => {
            "spec/nodeName spec/dnsPolicy spec/hostNetwork spec/serviceAccountName spec/containers/*/name \
             spec/containers/*/image spec/containers/*/ports spec/containers/*/securityContext/privileged \
             spec/initContainers/*/name spec/initContainers/*/ports status/phase status/podIP status/podIPs \
             status/hostIP status/hostIPs status/conditions/*/type status/conditions/*/status"
        }
        Resource::SERVICES => "spec status/loadBalancer",
        Resource::SLICES => "addressType endpoints ports",
        Resource::POLICIES => "spec",
        Resource::INGRESSES => {
            "spec/ingressClassName spec/defaultBackend spec/rules spec/tls/*/hosts status/loadBalancer"
        }
        Resource::INGRESS_CLASSES => "spec/controller",
        Resource::API_SERVICES => "spec/service spec/caBundle spec/insecureSkipTLSVerify status/conditions",
        // A URL may hold a secret in its path; `remove_url_paths` cuts that off.
        Resource::VALIDATING_WEBHOOKS | Resource::MUTATING_WEBHOOKS => {
            "webhooks/*/name webhooks/*/clientConfig/url webhooks/*/clientConfig/service/namespace \
             webhooks/*/clientConfig/service/name webhooks/*/clientConfig/service/port webhooks/*/clientConfig/caBundle"
        }
        _ if resource.kind == CLUSTER_INFORMATION.kind => "spec/calicoVersion",
        _ if resource.kind == FELIX_CONFIGURATIONS.kind => {
            "spec/defaultEndpointToHostAction spec/failsafeInboundHostPorts spec/failsafeOutboundHostPorts \
             spec/natOutgoingExclusions spec/vxlanPort spec/bpfEnabled"
        }
        Resource { group: CALICO_GROUP | CALICO_CRD_GROUP | ADMIN_GROUP, .. } => "spec",
        _ => "",
    }
}

/// What a check of `target` can't do without.
pub fn resources(target: Option<&Target>) -> Vec<Resource> {
    let mut resources = CORE.to_vec();
    if matches!(target, Some(Target::Metrics | Target::ApiService(_) | Target::Cluster)) {
        resources.push(Resource::API_SERVICES);
    }
    if matches!(target, Some(Target::Webhook(_) | Target::Cluster)) {
        resources.extend([Resource::VALIDATING_WEBHOOKS, Resource::MUTATING_WEBHOOKS]);
    }
    if matches!(target, Some(Target::Ingress(_))) {
        resources.extend([Resource::INGRESSES, Resource::INGRESS_CLASSES]);
    }
    resources
}

/// `keep` gets each object once it is trimmed. The notes are about the optional kinds that could not be listed.
pub async fn fetch<T>(
    api: &Api,
    resources: &[Resource],
    keep: impl Fn(Value) -> T,
) -> Result<(Vec<T>, Vec<String>), (Resource, ApiError)> {
    let list = async |resource: Resource| {
        let listed = api.list(&resource.path(None), None, |object| keep(trim(resource, &object))).await;
        listed.map_err(|error| (resource, error))
    };
    // To other targets, these only say what the API server needs a workload for.
    let extensions = join_all(EXTENSIONS.into_iter().filter(|it| !resources.contains(it)).map(list));
    let optional = async { Ok(join(policy_kinds::fetch(api, &keep), extensions).await) };
    let (lists, ((mut objects, mut notes), extensions)) =
        try_join(try_join_all(resources.iter().copied().map(list)), optional).await?;
    for listed in extensions {
        match listed {
            Ok(listed) => objects.extend(listed),
            Err((_, error)) if error.is_not_found() => {}
            Err((resource, error)) => notes.push(format!("Listing {} failed: {error}.", resource.plural)),
        }
    }
    Ok((lists.into_iter().flatten().chain(objects).collect(), notes))
}

/// The authorities that the cluster's own clients trust, in PEM. A kubeconfig may have a proxy's instead.
pub async fn cluster_authorities(api: &Api, namespace: &str) -> Option<String> {
    let published =
        api.get(&format!("{}/kube-root-ca.crt", Resource::CONFIG_MAPS.path(Some(namespace)))).await;
    published.ok()?["data"]["ca.crt"].as_str().map(str::to_owned)
}

/// With its environment. Listing needs no further right.
pub async fn whole_pod(api: &Api, pod: &str) -> Option<Value> {
    let (namespace, name) = pod.split_once('/')?;
    let path = format!("{}?fieldSelector=metadata.name%3D{name}", Resource::PODS.path(Some(namespace)));
    Some(api.get(&path).await.ok()?.pointer_mut("/items/0")?.take())
}

/// For `can-reach`, which only lists. With notes on what could not be listed.
pub fn read_objects(
    kubeconfig: Option<&PathBuf>,
    context: Option<&str>,
) -> anyhow::Result<(Objects, Vec<String>)> {
    const ADVICE: &str = "Without the API server, give saved objects with --objects FILE.";
    super::block_on(async {
        let found = kubeconfig::find(kubeconfig, context);
        let api = Api::new(found.map_err(|error| anyhow!("{}\n{ADVICE}", error.cause))?)?;
        let keep = |manifest| Object::from_api(&manifest);
        let (listed, notes) = fetch(&api, &CORE, keep).await.map_err(|(resource, error)| {
            anyhow!("cannot list {} at {}: {error}\n{ADVICE}", resource.plural, api.url)
        })?;
        let mut objects = Objects::default();
        objects.extend(listed.into_iter().filter_map(Result::transpose).collect::<anyhow::Result<Vec<_>>>()?);
        Ok((objects, notes))
    })
}

pub fn trim(resource: Resource, object: &Value) -> Value {
    let mut kept = json!({"apiVersion": resource.api_version(), "kind": resource.kind, "metadata": {}});
    for path in METADATA.split_whitespace().chain(fields(resource).split_whitespace()) {
        copy(object, &mut kept, &path.split('/').collect::<Vec<_>>());
    }
    for (key, value) in
        object.pointer("/metadata/annotations").and_then(Value::as_object).into_iter().flatten()
    {
        if ANNOTATIONS.iter().any(|prefix| key.starts_with(prefix)) {
            kept["metadata"]["annotations"][key] = value.clone();
        } else if NodeArgs::ANNOTATIONS.contains(&key.as_str()) {
            let args = value.as_str().and_then(NodeArgs::parse).unwrap_or_default();
            kept["metadata"]["annotations"][key] = args.to_annotation().into();
        }
    }
    remove_url_paths(&mut kept);
    if resource == Resource::PODS {
        add_pod_details(object, &mut kept);
    }
    kept
}

fn add_pod_details(pod: &Value, kept: &mut Value) {
    for (place, container) in pod["spec"]["containers"].as_array().into_iter().flatten().enumerate() {
        let Flags(flags) = Flags::of_container(container);
        if !flags.is_empty() {
            kept["spec"]["containers"][place]["args"] = flags.into();
        }
    }
    let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
    if conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True") {
        return;
    }
    for (statuses, path) in ["containerStatuses", "initContainerStatuses"]
        .into_iter()
        .flat_map(|it| CONTAINER_STATUS.split_whitespace().map(move |path| (it, path)))
    {
        copy(pod, kept, &["status", statuses, "*"].into_iter().chain(path.split('/')).collect::<Vec<_>>());
    }
    for probe in ["readinessProbe", "startupProbe"] {
        for kind in ["httpGet", "tcpSocket", "grpc"] {
            copy(pod, kept, &["spec", "containers", "*", probe, kind, "port"]);
        }
    }
}

fn copy(from: &Value, to: &mut Value, path: &[&str]) {
    match (path.split_first(), from) {
        (None, _) => *to = from.clone(),
        (Some((&"*", rest)), Value::Array(entries)) => {
            if !to.is_array() {
                *to = vec![json!({}); entries.len()].into();
            }
            for (from, to) in entries.iter().zip(to.as_array_mut().into_iter().flatten()) {
                copy(from, to, rest);
            }
        }
        (Some((&key, rest)), Value::Object(fields)) => {
            if !to.is_object() {
                *to = json!({});
            }
            if let Some(field) = fields.get(key).filter(|field| !field.is_null()) {
                copy(field, &mut to[key], rest);
            }
        }
        _ => {}
    }
}

fn remove_url_paths(object: &mut Value) {
    for webhook in object.get_mut("webhooks").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(Value::String(url)) = webhook.pointer_mut("/clientConfig/url") {
            *url = url_without_path(url);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_secret_survives() {
        let metadata = json!({
            "name": "x",
            "managedFields": [{"manager": "SECRET"}],
            "annotations": {
                "kubectl.kubernetes.io/last-applied-configuration": "SECRET",
                "projectcalico.org/IPv4VXLANTunnelAddr": "10.42.0.1",
                "rke2.io/node-args": r#"["server","--token","SECRET","--egress-selector-mode=pod"]"#,
            },
        });
        let container = json!({"env": [{"value": "SECRET"}], "args": ["SECRET", "--kubelet-insecure-tls"], "readinessProbe": {"httpGet": {"path": "SECRET", "port": 9}}, "ports": [{"containerPort": 9}]});
        let object = json!({
            "metadata": metadata,
            "spec": {"containers": [container], "volumes": [{"name": "SECRET"}]},
            "webhooks": [{"clientConfig": {"url": "https://10.0.0.1:8443/SECRET"}}],
        });
        for resource in [Resource::NODES, Resource::PODS, Resource::MUTATING_WEBHOOKS] {
            let kept = trim(resource, &object).to_string();
            assert!(!kept.contains("SECRET") && kept.contains("10.42.0.1"), "{kept}");
            assert!(kept.contains(r#"[\"--egress-selector-mode\",\"pod\"]"#), "{kept}");
        }
        assert_eq!(
            trim(Resource::PODS, &object)["spec"],
            json!({"containers": [{"ports": [{"containerPort": 9}], "args": ["--kubelet-insecure-tls=true"], "readinessProbe": {"httpGet": {"port": 9}}}]})
        );
    }
}
