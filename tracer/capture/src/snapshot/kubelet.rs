//! What the kubelet calls this node, and whom its certificates name. Only public certificates are opened: never a
//! key, nor a file that holds a key beside its certificate, such as `kubelet-client-current.pem` or a kubeconfig.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use x509_cert::der::DecodePem;
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

use super::process::{self, Process};
use super::roots::{self, HOST};
use podpath_recording::NetnsId;
use podpath_recording::{Certificate, NodeName};

const NAME_FLAG: &str = "--hostname-override";
const KUBEADM_FLAGS: &str = "/var/lib/kubelet/kubeadm-flags.env";
const KUBEADM_CERTIFICATES: &str = "/var/lib/kubelet/pki";
const RANCHER_CONFIGS: [&str; 2] = ["/etc/rancher/rke2/config.yaml", "/etc/rancher/k3s/config.yaml"];
const RANCHER_AGENTS: [&str; 2] = ["/var/lib/rancher/rke2/agent", "/var/lib/rancher/k3s/agent"];
const MAX_FILE: u64 = 1 << 20;

pub fn hostname() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

pub struct Kubelet {
    /// Absent while none runs in the node's network namespace, or none can be seen from here.
    arguments: Option<Vec<String>>,
    /// Where its files may be: in its own root, in ours, or under /host.
    roots: Vec<OwnedFd>,
}

impl Kubelet {
    pub fn find(netns: NetnsId) -> Self {
        let process =
            process::administrators(netns).map(|(process, _)| process).find(|process| process.is("kubelet"));
        let roots = [process.as_ref().and_then(Process::root), roots::folder("/"), roots::folder(HOST)];
        Self {
            arguments: process.as_ref().map(Process::arguments),
            roots: roots.into_iter().flatten().collect(),
        }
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
        let rancher = RANCHER_CONFIGS.iter().find_map(|path| {
            let config = self.read(Path::new(path))?;
            let value = config.lines().rev().find_map(|line| line.strip_prefix("node-name:"))?;
            Some((shlex::split(value)?.into_iter().next()?, format!("node-name in {path}")))
        });
        rancher.or_else(|| {
            let flags = self.read(Path::new(KUBEADM_FLAGS))?;
            let flags: Vec<String> = flags.split([' ', '"', '\n']).map(str::to_owned).collect();
            Some((flag(&flags, NAME_FLAG)?, format!("{NAME_FLAG} in {KUBEADM_FLAGS}")))
        })
    }

    pub fn certificates(&self) -> Vec<Certificate> {
        let beside_kubeconfig =
            self.flag("--kubeconfig").and_then(|path| Some(Path::new(&path).parent()?.to_owned()));
        let agents = beside_kubeconfig.into_iter().chain(RANCHER_AGENTS.map(PathBuf::from));
        let mut paths: Vec<PathBuf> = agents
            .flat_map(|agent| ["client-kubelet.crt", "serving-kubelet.crt"].map(|file| agent.join(file)))
            .collect();
        let folder =
            PathBuf::from(self.flag("--cert-dir").unwrap_or_else(|| KUBEADM_CERTIFICATES.to_owned()));
        paths.push(folder.join("kubelet-client.crt"));
        match self.flag("--tls-cert-file") {
            Some(path) if Some(&path) == self.flag("--tls-private-key-file").as_ref() => {}
            Some(path) => paths.push(path.into()),
            None => paths.push(folder.join("kubelet.crt")),
        }
        paths.sort();
        paths.dedup();
        paths
            .into_iter()
            .filter_map(|path| Some(Certificate { names: names_in(&self.read(&path)?)?, path }))
            .collect()
    }

    fn flag(&self, name: &str) -> Option<String> {
        flag(self.arguments.as_ref()?, name)
    }

    fn read(&self, path: &Path) -> Option<String> {
        let file = self
            .roots
            .iter()
            .find_map(|root| roots::open_in(root, path, OFlag::O_RDONLY | OFlag::O_NONBLOCK).ok())?;
        let mut text = String::new();
        File::from(file).take(MAX_FILE).read_to_string(&mut text).ok()?;
        Some(text)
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

/// Of the first certificate; those after it are its issuers'.
fn names_in(pem: &str) -> Option<Vec<String>> {
    let first = pem
        .get(pem.find("-----BEGIN CERTIFICATE-----")?..)?
        .split_inclusive("-----END CERTIFICATE-----")
        .next()?;
    let certificate = x509_cert::Certificate::from_pem(first).ok()?;
    let contents = certificate.tbs_certificate();
    let common = contents.subject().common_name().ok().flatten().map(|name| name.value().into_owned());
    let alternatives = contents.get_extension::<SubjectAltName>().ok().flatten();
    let dns = alternatives.into_iter().flat_map(|(_, names)| names.0).filter_map(|name| match name {
        GeneralName::DnsName(name) => Some(name.to_string()),
        _ => None,
    });
    Some(common.into_iter().chain(dns).collect())
}
