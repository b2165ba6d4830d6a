//! What the kubelet calls this node, and whom its certificates name. Only public certificates are opened: never a
//! key, nor a file that holds a key beside its certificate, such as `kubelet-client-current.pem` or a kubeconfig.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::files::Files;
use super::process::{self, Process};
use super::roots::{self, HOST};
use podpath_recording::{Certificate, CertificateFile, NetnsId, NodeName};

const NAME_FLAG: &str = "--hostname-override";
const KUBEADM_FLAGS: &str = "/var/lib/kubelet/kubeadm-flags.env";
const KUBEADM_CERTIFICATES: &str = "/var/lib/kubelet/pki";
const RANCHER_CONFIGS: [&str; 2] = ["/etc/rancher/rke2/config.yaml", "/etc/rancher/k3s/config.yaml"];
const RANCHER_AGENTS: [&str; 2] = ["/var/lib/rancher/rke2/agent", "/var/lib/rancher/k3s/agent"];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct RancherConfig {
    node_name: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct KubeletConfig {
    tls_cert_file: Option<String>,
    tls_private_key_file: Option<String>,
}

pub fn hostname() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

pub struct Kubelet {
    /// Absent while none runs in the node's network namespace, or none can be seen from here.
    arguments: Option<Vec<String>>,
    /// Where its files may be: in its own root, in ours, or under /host.
    files: Files,
}

impl Kubelet {
    pub fn find(netns: NetnsId) -> Self {
        let process =
            process::administrators(netns).map(|(process, _)| process).find(|process| process.is("kubelet"));
        let roots = [process.as_ref().and_then(Process::root), roots::folder("/"), roots::folder(HOST)];
        Self { arguments: process.as_ref().map(Process::arguments), files: Files::new(roots) }
    }

    pub fn node_name(&self) -> Option<NodeName> {
        let (name, source) = match (self.flag(NAME_FLAG), &self.arguments) {
            (Some(name), _) => (name, format!("the kubelet's {NAME_FLAG}")),
            (None, Some(_)) => (hostname(), "the hostname".to_owned()),
            (None, None) => self.configured_name()?,
        };
        // As the kubelet does.
        Some(NodeName { name: name.trim().to_lowercase(), source })
    }

    /// k3s has its kubelet built in, and one that can't register may be between two restarts.
    fn configured_name(&self) -> Option<(String, String)> {
        // A later file overrides an earlier one.
        let rancher =
            RANCHER_CONFIGS.iter().flat_map(|main| self.with_drop_ins(main)).rev().find_map(|path| {
                Some((self.parse::<RancherConfig>(&path)?.node_name?, format!("node-name in {path}")))
            });
        rancher.or_else(|| {
            let flags = self.files.read(KUBEADM_FLAGS)?;
            let flags: Vec<String> = flags.split([' ', '"', '\n']).map(str::to_owned).collect();
            Some((flag(&flags, NAME_FLAG)?, format!("{NAME_FLAG} in {KUBEADM_FLAGS}")))
        })
    }

    fn with_drop_ins(&self, main: &str) -> Vec<String> {
        let names = self.files.list(format!("{main}.d")).into_iter();
        let is_config =
            |name: &String| [".yaml", ".yml"].iter().any(|end| name.to_lowercase().ends_with(end));
        [main.to_owned()]
            .into_iter()
            .chain(names.filter(is_config).map(|name| format!("{main}.d/{name}")))
            .collect()
    }

    pub fn node_addresses(&self) -> Vec<IpAddr> {
        let listed = self.flag("--node-ip").unwrap_or_default();
        listed
            .split(',')
            .filter_map(|it| it.parse().ok())
            .filter(|it: &IpAddr| !it.is_unspecified())
            .collect()
    }

    pub fn certificates(&self) -> Vec<CertificateFile> {
        let beside_kubeconfig =
            self.flag("--kubeconfig").and_then(|path| Some(Path::new(&path).parent()?.to_owned()));
        let agents = beside_kubeconfig.into_iter().chain(RANCHER_AGENTS.map(PathBuf::from));
        let mut paths: Vec<PathBuf> = agents
            .flat_map(|agent| ["client-kubelet.crt", "serving-kubelet.crt"].map(|file| agent.join(file)))
            .collect();
        let folder =
            PathBuf::from(self.flag("--cert-dir").unwrap_or_else(|| KUBEADM_CERTIFICATES.to_owned()));
        paths.push(folder.join("kubelet-client.crt"));
        let config: KubeletConfig =
            self.flag("--config").and_then(|path| self.parse(&path)).unwrap_or_default();
        let key = self.flag("--tls-private-key-file").or(config.tls_private_key_file);
        match self.flag("--tls-cert-file").or(config.tls_cert_file) {
            Some(path) if Some(&path) == key.as_ref() => {}
            Some(path) => paths.push(path.into()),
            None => paths.push(folder.join("kubelet.crt")),
        }
        paths.sort();
        paths.dedup();
        paths
            .into_iter()
            .filter_map(|path| {
                Some(CertificateFile { certificate: Certificate::from_pem(&self.files.read(&path)?)?, path })
            })
            .collect()
    }

    fn flag(&self, name: &str) -> Option<String> {
        flag(self.arguments.as_ref()?, name)
    }

    /// YAML, or JSON.
    fn parse<T: DeserializeOwned>(&self, path: &str) -> Option<T> {
        serde_saphyr::from_str(&self.files.read(path)?).ok()
    }
}

/// The last value of `--name=value` or `--name value`.
fn flag(arguments: &[String], name: &str) -> Option<String> {
    let value = |(at, argument): (usize, &String)| match argument.strip_prefix(name)? {
        "" => arguments.get(at + 1).cloned(),
        rest => rest.strip_prefix('=').map(str::to_owned),
    };
    arguments.iter().enumerate().rev().find_map(value).filter(|value| !value.is_empty())
}
