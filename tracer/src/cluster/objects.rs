//! Fetches the cluster's objects. They may end up on a ticket, so a field is kept only if it is listed here:
//! no environment, command, volume or managed field, and of annotations only the network plugins' own.

use std::path::PathBuf;

use anyhow::anyhow;
use futures::future::{try_join, try_join_all};
use podpath_analysis::kubernetes::policy::{ADMIN_GROUP, CALICO_CRD_GROUP, CALICO_GROUP};
use podpath_analysis::kubernetes::{NodeArgs, Object, Objects, url_without_path};
use serde_json::{Value, json};

use super::api::{Api, ApiError, Resource};
use super::kubeconfig;
use super::policy_kinds::{self, CLUSTER_INFORMATION, FELIX_CONFIGURATIONS};
use super::target::Target;

const METADATA: &str = "metadata/name metadata/namespace metadata/labels metadata/deletionTimestamp \
                        metadata/ownerReferences/*/kind metadata/ownerReferences/*/name";
const ANNOTATIONS: [&str; 3] = ["projectcalico.org/", "flannel.alpha.coreos.com/", "np.rke2.io"];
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
            "spec/nodeName spec/hostNetwork spec/serviceAccountName spec/containers/*/name \
             spec/containers/*/image spec/containers/*/ports spec/containers/*/securityContext/privileged \
             spec/initContainers/*/name spec/initContainers/*/ports status/phase status/podIP status/podIPs \
             status/hostIP status/hostIPs status/conditions/*/type status/conditions/*/status"
        }
        Resource::SERVICES => "spec status/loadBalancer",
        Resource::SLICES => "addressType endpoints ports",
        Resource::POLICIES => "spec",
        Resource::API_SERVICES => "spec/service status/conditions",
        // A URL may hold a secret in its path; `remove_url_paths` cuts that off.
        Resource::VALIDATING_WEBHOOKS | Resource::MUTATING_WEBHOOKS => {
            "webhooks/*/name webhooks/*/clientConfig/url webhooks/*/clientConfig/service/namespace \
             webhooks/*/clientConfig/service/name webhooks/*/clientConfig/service/port"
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
pub fn resources(target: &Target) -> Vec<Resource> {
    let mut resources = CORE.to_vec();
    if matches!(target, Target::Metrics | Target::ApiService(_) | Target::Cluster) {
        resources.push(Resource::API_SERVICES);
    }
    if matches!(target, Target::Webhook(_) | Target::Cluster) {
        resources.extend([Resource::VALIDATING_WEBHOOKS, Resource::MUTATING_WEBHOOKS]);
    }
    resources
}

/// `keep` gets each object once it is trimmed. The notes are about the policy kinds that could not be listed.
pub async fn fetch<T>(
    api: &Api,
    resources: &[Resource],
    keep: impl Fn(Value) -> T,
) -> Result<(Vec<T>, Vec<String>), (Resource, ApiError)> {
    let list = async |resource: Resource| {
        let listed = api.list(&resource.path(None), None, |object| keep(trim(resource, &object))).await;
        listed.map_err(|error| (resource, error))
    };
    let policies = async { Ok(policy_kinds::fetch(api, &keep).await) };
    let (lists, (policies, notes)) =
        try_join(try_join_all(resources.iter().copied().map(list)), policies).await?;
    Ok((lists.into_iter().flatten().chain(policies).collect(), notes))
}

/// For `can-reach`, which only lists. With notes on what could not be listed.
pub fn read_objects(
    kubeconfig: Option<&PathBuf>,
    context: Option<&str>,
) -> anyhow::Result<(Objects, Vec<String>)> {
    const ADVICE: &str = "Without the API server, give saved objects with --objects FILE.";
    super::block_on(async {
        let found = kubeconfig::find(kubeconfig, context).await;
        let api = Api::new(found.map_err(|error| anyhow!("{}\n{ADVICE}", error.cause))?)?;
        let keep = |manifest| Object::from_api(&manifest);
        let (mut listed, mut notes) = fetch(&api, &CORE, keep).await.map_err(|(resource, error)| {
            anyhow!("cannot list {} at {}: {error}\n{ADVICE}", resource.plural, api.url)
        })?;
        // These only say what the API server needs a workload for.
        for resource in EXTENSIONS {
            match api.list(&resource.path(None), None, |object| keep(trim(resource, &object))).await {
                Ok(extensions) => listed.extend(extensions),
                Err(error) if error.is_not_found() => {}
                Err(error) => notes.push(format!("Listing {} failed: {error}.", resource.plural)),
            }
        }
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
