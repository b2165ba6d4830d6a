//! The kinds that bear on policy, and that a cluster may lack or a user may not be allowed to list.

use std::time::Duration;

use futures::future::join_all;
use podpath_analysis::kubernetes::policy::{ADMIN_GROUP, CALICO_CRD_GROUP, CALICO_GROUP};
use podpath_analysis::prose::list;
use serde_json::Value;

use super::api::{Api, ApiError, Resource};
use super::objects::trim;

/// Calico's own API server is reached over the pod network, so it may hang in an outage.
const AGGREGATED_API_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_NAMED: usize = 4;

const fn calico(kind: &'static str, plural: &'static str) -> Resource {
    Resource::new(kind, CALICO_CRD_GROUP, plural)
}

pub const FELIX_CONFIGURATIONS: Resource = calico("FelixConfiguration", "felixconfigurations");
pub const CLUSTER_INFORMATION: Resource = calico("ClusterInformation", "clusterinformations");
const GLOBAL_POLICIES: Resource = calico("GlobalNetworkPolicy", "globalnetworkpolicies");

const KINDS: [Resource; 20] = [
    Resource::SERVICE_ACCOUNTS,
    GLOBAL_POLICIES,
    calico("NetworkPolicy", "networkpolicies"),
    calico("Tier", "tiers"),
    calico("HostEndpoint", "hostendpoints"),
    calico("NetworkSet", "networksets"),
    calico("GlobalNetworkSet", "globalnetworksets"),
    calico("StagedGlobalNetworkPolicy", "stagedglobalnetworkpolicies"),
    calico("StagedNetworkPolicy", "stagednetworkpolicies"),
    calico("StagedKubernetesNetworkPolicy", "stagedkubernetesnetworkpolicies"),
    calico("IPPool", "ippools"),
    FELIX_CONFIGURATIONS,
    CLUSTER_INFORMATION,
    Resource::new("AdminNetworkPolicy", ADMIN_GROUP, "adminnetworkpolicies").at("v1alpha1"),
    Resource::new("BaselineAdminNetworkPolicy", ADMIN_GROUP, "baselineadminnetworkpolicies").at("v1alpha1"),
    Resource::new("ClusterNetworkPolicy", ADMIN_GROUP, "clusternetworkpolicies").at("v1alpha2"),
    // Of these, only the names are kept.
    Resource::new("CiliumNetworkPolicy", "cilium.io", "ciliumnetworkpolicies").at("v2"),
    Resource::new("CiliumClusterwideNetworkPolicy", "cilium.io", "ciliumclusterwidenetworkpolicies").at("v2"),
    Resource::new("NetworkPolicy", "crd.antrea.io", "networkpolicies").at("v1beta1"),
    Resource::new("ClusterNetworkPolicy", "crd.antrea.io", "clusternetworkpolicies").at("v1beta1"),
];

/// What could be listed, trimmed, and notes on the rest.
pub async fn fetch<T>(api: &Api, keep: &impl Fn(Value) -> T) -> (Vec<T>, Vec<String>) {
    let lists = KINDS.map(|resource| async move { (resource, list_kind(api, resource, keep).await) });
    let (mut objects, mut notes, mut forbidden, mut failed) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (resource, listed) in join_all(lists).await {
        let name = [resource.plural, resource.group].join(".").trim_end_matches('.').to_owned();
        match listed {
            Ok(listed) => objects.extend(listed),
            // A version of Calico has only some of the other kinds.
            Err(error) if error.is_not_found() && resource == GLOBAL_POLICIES => {
                notes.push("The cluster has no CRDs for Calico's own kinds of policy.".to_owned());
            }
            Err(error) if error.is_not_found() => {}
            Err(ApiError::Refused(403, _)) => forbidden.push(name),
            Err(error) => failed.push((name, error)),
        }
    }
    if !forbidden.is_empty() {
        notes.push(format!(
            "Listing {} is forbidden, so what is said about policies leaves them out. deploy/rbac.yaml has the rights.",
            list(&forbidden, MAX_NAMED)
        ));
    }
    if let Some((_, error)) = failed.first() {
        let names: Vec<_> = failed.iter().map(|(name, _)| name).collect();
        let names = list(&names, MAX_NAMED);
        notes.push(format!(
            "Listing {names} failed, so what is said about policies leaves them out: {error}."
        ));
    }
    (objects, notes)
}

/// Calico's kinds are also served as `projectcalico.org/v3`, to other users and by newer installations.
async fn list_kind<T>(api: &Api, resource: Resource, keep: &impl Fn(Value) -> T) -> Result<Vec<T>, ApiError> {
    let list =
        async |resource: Resource| api.list(&resource.path(None), None, |it| keep(trim(resource, &it))).await;
    match list(resource).await {
        Err(error @ ApiError::Refused(403 | 404, _)) if resource.group == CALICO_CRD_GROUP => {
            let served = Resource { group: CALICO_GROUP, ..resource }.at("v3");
            match tokio::time::timeout(AGGREGATED_API_TIMEOUT, list(served)).await {
                Ok(Ok(listed)) => Ok(listed),
                Ok(Err(other)) if error.is_not_found() => Err(other),
                Err(_) if error.is_not_found() => {
                    Err(ApiError::Unreachable("Calico's API server hangs".to_owned()))
                }
                _ => Err(error),
            }
        }
        listed => listed,
    }
}
