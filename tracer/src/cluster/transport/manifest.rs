//! The objects that a check creates: a pod for each node, and with `--image` its ConfigMap and the right to use it.

use std::net::SocketAddr;

use serde_json::{Value, json};

use super::cleanup::RunMetadata;
use super::pipe;
use crate::cluster::AGENT_COMMAND;
use crate::cluster::api::Resource;

const FOLDER: &str = "/podpath";
/// Keeps the pod alive for as long as the exec lasts, or for two minutes if none comes.
const WAIT: &str = "for tool in chmod head mkdir rm sleep; do \
                    command -v $tool > /dev/null || { echo \"it has no $tool\"; exit 1; }; done; \
                    waited=0; until [ -e /podpath/ended ]; do \
                    [ -e /podpath/begun ] || [ $((waited += 1)) -lt 120 ] || exit 0; sleep 1; done";
const MARK: &str = ": > /podpath/begun; \"$@\"; : > /podpath/ended";

/// One node's objects, which all have one name.
pub struct AgentManifest<'a> {
    pub metadata: &'a RunMetadata,
    pub name: String,
    pub node: &'a str,
    pub image: &'a str,
}

pub fn exec_command() -> Vec<String> {
    ["sh", "-c", MARK, "sh", "sh", "-c", &pipe::script(), "sh", FOLDER].map(str::to_owned).into()
}

impl AgentManifest<'_> {
    /// A pod that waits for podpath to be streamed into it.
    pub fn shell_pod(&self, may_pull: bool) -> Value {
        let mut pod = self.pod(json!(["sh", "-c", WAIT]), may_pull);
        let add = |list: &mut Value, entry| list.as_array_mut().map(|list| list.push(entry));
        add(&mut pod["spec"]["volumes"], json!({"name": "podpath", "emptyDir": {"medium": "Memory"}}));
        add(
            &mut pod["spec"]["containers"][0]["volumeMounts"],
            json!({"name": "podpath", "mountPath": FOLDER}),
        );
        pod
    }

    /// The pod comes last. Its account can read and write its own ConfigMap, and nothing else.
    pub fn with_config_map(&self, api_servers: &[SocketAddr]) -> Vec<(Resource, Value)> {
        let name = &self.name;
        let mut command = vec!["podpath".to_owned(), AGENT_COMMAND.to_owned(), format!("--mailbox={name}")];
        command.extend(api_servers.iter().map(|server| format!("--api-server={server}")));
        let mut pod = self.pod(command.into(), true);
        pod["spec"]["serviceAccountName"] = json!(name);
        pod["spec"]["automountServiceAccountToken"] = true.into();

        let rule = json!({"apiGroups": [""], "resources": ["configmaps"], "resourceNames": [name], "verbs": ["get", "patch"]});
        let binding = json!({
            "roleRef": {"apiGroup": Resource::ROLES.group, "kind": "Role", "name": name},
            "subjects": [{"kind": "ServiceAccount", "namespace": self.metadata.namespace, "name": name}],
        });
        let others = [
            (Resource::CONFIG_MAPS, json!({})),
            (Resource::SERVICE_ACCOUNTS, json!({})),
            (Resource::ROLES, json!({"rules": [rule]})),
            (Resource::ROLE_BINDINGS, binding),
        ];
        let others = others.map(|(resource, body)| (resource, self.object(resource, body)));
        others.into_iter().chain([(Resource::PODS, pod)]).collect()
    }

    /// It requests nothing and has no priority, so it fits a full node and evicts no other pod.
    fn pod(&self, command: Value, may_pull: bool) -> Value {
        let container = json!({
            "name": "podpath",
            "image": self.image,
            "imagePullPolicy": if may_pull { "IfNotPresent" } else { "Never" },
            "command": command,
            "securityContext": {"privileged": true, "runAsUser": 0, "runAsGroup": 0},
            "resources": {"requests": {"memory": "0"}, "limits": {"memory": "1Gi"}},
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [{"name": "host", "mountPath": "/host", "readOnly": true}],
        });
        let spec = json!({
            "nodeName": self.node,
            "hostNetwork": true,
            "hostPID": true,
            "restartPolicy": "Never",
            "activeDeadlineSeconds": self.metadata.lifetime.as_secs(),
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "tolerations": [{"operator": "Exists"}],
            "containers": [container],
            "volumes": [{"name": "host", "hostPath": {"path": "/"}}],
        });
        self.object(Resource::PODS, json!({"spec": spec}))
    }

    fn object(&self, resource: Resource, mut body: Value) -> Value {
        body["apiVersion"] = resource.api_version().into();
        body["kind"] = resource.kind.into();
        body["metadata"] = self.metadata.of(&self.name);
        body
    }
}
