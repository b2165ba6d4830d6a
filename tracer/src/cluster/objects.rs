//! Fetches the cluster's objects. They may end up on a ticket, so a field is kept only if it is listed here:
//! no environment, command, volume or managed field, and of annotations only the network plugins' own.

use anyhow::{Context, Result};
use futures::future::try_join_all;
use serde_json::{Value, json};

use super::api::{Api, Resource};
use super::target::Target;

const METADATA: &str = "metadata/name metadata/namespace metadata/labels metadata/deletionTimestamp \
                        metadata/ownerReferences/*/kind metadata/ownerReferences/*/name";
const ANNOTATIONS: [&str; 3] = ["projectcalico.org/", "flannel.alpha.coreos.com/", "np.rke2.io"];
/// RKE2 and k3s publish each node's whole configuration under these names.
pub const NODE_ARGUMENTS: [&str; 2] = ["rke2.io/node-args", "k3s.io/node-args"];
pub const EGRESS_MODE: &str = "--egress-selector-mode";
pub const CLUSTER_DOMAIN: &str = "--cluster-domain";

/// The paths that are kept of each kind, with `*` for every entry of an array.
fn fields(resource: Resource) -> &'static str {
    match resource {
        Resource::NODES => {
            "spec/podCIDR spec/podCIDRs status/addresses status/daemonEndpoints status/images/*/names \
             status/conditions/*/type status/conditions/*/status status/nodeInfo/architecture \
             status/nodeInfo/operatingSystem status/nodeInfo/kubeletVersion"
        }
        Resource::PODS => {
            "spec/nodeName spec/hostNetwork spec/serviceAccountName spec/containers/*/name \
             spec/containers/*/image spec/containers/*/ports spec/containers/*/securityContext/privileged \
             spec/initContainers/*/name spec/initContainers/*/ports status/phase status/podIP status/podIPs \
             status/hostIP status/hostIPs status/conditions/*/type status/conditions/*/status"
        }
        Resource::SERVICES => "spec status/loadBalancer",
        Resource::SLICES => "addressType endpoints ports",
        Resource::POLICIES => "spec",
        Resource::API_SERVICES => "spec/service status/conditions",
        // A URL may hold a secret in its path; `without_paths` cuts that off.
        Resource::VALIDATING_WEBHOOKS | Resource::MUTATING_WEBHOOKS => {
            "webhooks/*/name webhooks/*/clientConfig/url webhooks/*/clientConfig/service/namespace \
             webhooks/*/clientConfig/service/name webhooks/*/clientConfig/service/port"
        }
        _ => "",
    }
}

/// What a check of `target` lists.
pub fn resources(target: &Target) -> Vec<Resource> {
    let mut resources = vec![Resource::NODES, Resource::NAMESPACES, Resource::PODS];
    resources.extend([Resource::SERVICES, Resource::SLICES, Resource::POLICIES]);
    if matches!(target, Target::Metrics | Target::ApiService(_) | Target::Cluster) {
        resources.push(Resource::API_SERVICES);
    }
    if matches!(target, Target::Webhook(_) | Target::Cluster) {
        resources.extend([Resource::VALIDATING_WEBHOOKS, Resource::MUTATING_WEBHOOKS]);
    }
    resources
}

pub async fn fetch(api: &Api, target: &Target) -> Result<Vec<Value>> {
    let lists = resources(target).into_iter().map(|resource| async move {
        let listed = api.list(&resource.path(None), None, |object| trim(resource, &object)).await;
        listed.with_context(|| format!("cannot list {} at {}", resource.plural, api.url))
    });
    Ok(try_join_all(lists).await?.into_iter().flatten().collect())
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
        } else if NODE_ARGUMENTS.contains(&key.as_str()) {
            kept["metadata"]["annotations"][key] = harmless_arguments(value).into();
        }
    }
    without_paths(&mut kept);
    kept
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

/// The two settings that a check needs, each as a flag and then its value.
fn harmless_arguments(annotation: &Value) -> String {
    let arguments: Vec<String> =
        serde_json::from_str(annotation.as_str().unwrap_or_default()).unwrap_or_default();
    let words: Vec<&str> = arguments.iter().flat_map(|argument| argument.splitn(2, '=')).collect();
    let wanted = words.windows(2).filter(|pair| matches!(pair, [EGRESS_MODE | CLUSTER_DOMAIN, _]));
    json!(wanted.flatten().collect::<Vec<_>>()).to_string()
}

fn without_paths(object: &mut Value) {
    for webhook in object.get_mut("webhooks").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(Value::String(url)) = webhook.pointer_mut("/clientConfig/url") {
            *url = url.split('/').take(3).collect::<Vec<_>>().join("/");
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
        let container =
            json!({"env": [{"value": "SECRET"}], "args": ["SECRET"], "ports": [{"containerPort": 9}]});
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
            json!({"containers": [{"ports": [{"containerPort": 9}]}]})
        );
    }
}
