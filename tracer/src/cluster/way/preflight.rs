//! Finds out, before anything is made, whether the cluster will take podpath's pods and let them go again.

use anyhow::{Result, anyhow, ensure};
use futures::future::join_all;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::cluster::api::{Api, ApiError, Resource, text};
use crate::prose::list;

pub async fn rights(api: &Api, namespace: &str, with_mailbox: bool) -> Result<()> {
    let mut needed = vec![(Resource::PODS, "", "create get delete")];
    if with_mailbox {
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
        // Where the question fails, the real call will tell.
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
        "in the namespace {namespace}, you lack the right to {}.\ndeploy/rbac.yaml has the rights that podpath \
         needs; --ssh needs none.",
        list(&lacking, usize::MAX)
    );
    Ok(())
}

/// A server-side dry run of one pod. Returns the API server's time.
pub async fn admission(api: &Api, namespace: &str, mut pod: Value) -> Result<Option<Timestamp>> {
    // Its own account is not there yet.
    pod["spec"]["serviceAccountName"] = Value::Null;
    let admitted = api.create(&format!("{}?dryRun=All", Resource::PODS.path(Some(namespace))), &pod).await;
    let admitted = admitted.map_err(|error| refusal(namespace, &error))?;
    Ok(text(&admitted, "/metadata/creationTimestamp").parse().ok())
}

pub fn refusal(namespace: &str, error: &ApiError) -> anyhow::Error {
    let ApiError::Refused(code, message) = error else { return anyhow!("cannot create a pod: {error}") };
    let webhook = |lead| Some(message.split_once(lead)?.1.split_once('"')?.0);
    if message.contains("violates PodSecurity") {
        anyhow!(
            "Pod Security forbids privileged pods in the namespace {namespace}, and tracing needs one.\nName a \
             namespace that is exempt with -n, as kube-system is on RKE2, or use --ssh."
        )
    } else if let Some(name) = webhook("failed calling webhook \"") {
        anyhow!(
            "the API server cannot reach the admission webhook {name}, and so refuses podpath's pods: {message}\n\
             --ssh needs no pod. To see why: podpath check webhook/{name} --ssh SERVER --ssh WEBHOOK_NODE"
        )
    } else if let Some(name) = webhook("admission webhook \"") {
        anyhow!(
            "the admission webhook {name} refuses podpath's pods: {message}\nIf only approved images may run, \
             use --image; --ssh needs no pod."
        )
    } else if *code == 404 {
        anyhow!("there is no namespace {namespace}, and podpath creates none; name another with -n")
    } else {
        anyhow!("the API server refuses podpath's pods: {error}\nTry another namespace with -n, or --ssh.")
    }
}
