//! Finds out, before anything is created, whether podpath may create its pods and delete them again.

use anyhow::{Result, anyhow, ensure};
use futures::future::join_all;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::cluster::api::{Api, ApiError, RBAC_ADVICE, RefusedBy, Resource, text};
use podpath_analysis::Command;
use podpath_analysis::kubernetes::{ExtensionServer, Objects};
use podpath_analysis::prose::list;

pub async fn rights(api: &Api, namespace: &str, with_config_map: bool) -> Result<()> {
    let mut needed = vec![(Resource::PODS, "", "create get delete")];
    if with_config_map {
        needed.push((Resource::CONFIG_MAPS, "", "create get patch delete"));
        let others = [Resource::SERVICE_ACCOUNTS, Resource::ROLES, Resource::ROLE_BINDINGS];
        needed.extend(others.map(|resource| (resource, "", "create delete")));
    } else {
        // A WebSocket begins with a GET, and newer servers ask for both.
        needed.push((Resource::PODS, "exec", "get create"));
    }
    let lacks = async |resource: Resource, part: &str, verb: &str| {
        let attributes = json!({
            "namespace": namespace, "verb": verb, "group": resource.group, "resource": resource.plural, "subresource": part,
        });
        let review = Resource::ACCESS_REVIEWS;
        let question = json!({"apiVersion": review.api_version(), "kind": review.kind, "spec": {"resourceAttributes": attributes}});
        // If the review fails, the real call gives the error.
        let answer = api.create(&review.path(None), &question).await.ok()?;
        let right = format!("{verb} {}/{part}", resource.plural);
        (answer["status"]["allowed"] == false).then(|| right.trim_end_matches('/').to_owned())
    };
    let rights =
        needed.iter().flat_map(|&(it, part, verbs)| verbs.split(' ').map(move |verb| (it, part, verb)));
    let lacking = join_all(rights.map(|(resource, part, verb)| lacks(resource, part, verb))).await;
    let lacking: Vec<_> = lacking.into_iter().flatten().collect();
    ensure!(
        lacking.is_empty(),
        "in the namespace {namespace}, you lack the right to {}.\n{RBAC_ADVICE}",
        list(&lacking, usize::MAX)
    );
    Ok(())
}

/// A server-side dry run of one pod. Returns the API server's time.
pub async fn admission(
    api: &Api,
    namespace: &str,
    mut pod: Value,
    objects: &Objects,
) -> Result<Option<Timestamp>> {
    // Its service account does not exist yet.
    pod["spec"]["serviceAccountName"] = Value::Null;
    let admitted = api.create(&format!("{}?dryRun=All", Resource::PODS.path(Some(namespace))), &pod).await;
    let admitted = admitted.map_err(|error| refusal(namespace, &error, objects))?;
    Ok(text(&admitted, "/metadata/creationTimestamp").parse().ok())
}

/// Why the API server did not create a pod, and what to try.
pub fn refusal(namespace: &str, error: &ApiError, objects: &Objects) -> anyhow::Error {
    let ApiError::Refused(_, message) = error else { return anyhow!("cannot create a pod: {error}") };
    match error.refused_by() {
        Some(RefusedBy::PodSecurity) => anyhow!(
            "Pod Security forbids privileged pods in the namespace {namespace}, and tracing needs one.\nName a \
             namespace that is exempt with -n, as kube-system is on RKE2, or use --ssh."
        ),
        Some(RefusedBy::UnreachableWebhook(name)) => {
            let target = format!("webhook/{name}");
            let hosts = webhook_hosts(name, objects);
            let check = Command::new(["podpath", "check", &target])
                .args(hosts.iter().flat_map(|host| ["--ssh", host]));
            anyhow!(
                "the API server cannot reach the admission webhook {name}, and so refuses podpath's pods: \
                 {message}\n--ssh needs no pod. To see why: {check}"
            )
        }
        Some(RefusedBy::Webhook(name)) => anyhow!(
            "the admission webhook {name} refuses podpath's pods: {message}\nIf only approved images may run, \
             use --image; --ssh needs no pod."
        ),
        Some(RefusedBy::Rbac) => anyhow!("the API server refuses podpath's pods: {error}\n{RBAC_ADVICE}"),
        None if error.is_not_found() => {
            anyhow!("there is no namespace {namespace}, and podpath creates none; name another with -n")
        }
        None => anyhow!(
            "the API server refuses podpath's pods: {error}\nTry another namespace with -n, or --ssh."
        ),
    }
}

/// An API server's node, and those of the webhook's pods.
fn webhook_hosts<'a>(name: &str, objects: &'a Objects) -> Vec<&'a str> {
    let mut hosts = Vec::from_iter(objects.api_server_nodes().into_iter().next());
    let webhooks = objects.webhook_configurations().flat_map(|configuration| &configuration.webhooks);
    for webhook in webhooks.filter(|webhook| webhook.name == name) {
        let ExtensionServer::Service(service, _) = &webhook.server else { continue };
        for node in
            objects.slices_of(service).flat_map(|slice| &slice.backends).filter_map(|it| it.node.as_deref())
        {
            hosts.extend((!hosts.contains(&node)).then_some(node));
        }
    }
    if hosts.is_empty() { vec!["SERVER"] } else { hosts }
}
