//! Finds the cluster as kubectl would, and on an RKE2 server without any set-up.

use std::env;
use std::path::PathBuf;

use futures::FutureExt;
use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig};

use super::error::NoObjects;
use super::proxy;

const RKE2: &str = "/etc/rancher/rke2/rke2.yaml";
const RANCHER_PROXY: &str = "/k8s/clusters/";

pub struct ClientConfig {
    pub config: Config,
    /// What to try if calls fail, where they go through Rancher.
    pub rancher_advice: Option<String>,
    /// What sends the calls to a proxy.
    pub proxy_source: Option<&'static str>,
}

impl From<Config> for ClientConfig {
    fn from(config: Config) -> Self {
        Self { config, rancher_advice: None, proxy_source: None }
    }
}

pub fn find(file: Option<&PathBuf>, context: Option<&str>) -> Result<ClientConfig, NoObjects> {
    let files = files(file);
    if files.is_empty() {
        if let Ok(config) = Config::incluster() {
            return Ok(config.into());
        }
        let places = rke2().map_or(" or ~/.kube/config".into(), |path| format!(", ~/.kube/config or {path}"));
        let missing = NoObjects::new(format!("there is no kubeconfig in $KUBECONFIG{places}"));
        return Err(missing.advise("Name one with --kubeconfig, or reach the nodes with --ssh."));
    }
    let mut merged = Kubeconfig::default();
    for path in &files {
        // A parser's message quotes the lines around the error, and those may hold a key.
        let one = Kubeconfig::read_from(path).map_err(|error| {
            let reason = error.to_string().lines().next().unwrap_or_default().to_owned();
            NoObjects::new(format!("cannot use the kubeconfig {}: {reason}", path.display()))
        })?;
        merged = merged
            .merge(one)
            .map_err(|error| NoObjects::new(format!("cannot merge {}: {error}", path.display())))?;
    }
    let (all, direct) = contexts(&merged);
    let options = KubeConfigOptions { context: context.map(str::to_owned), ..Default::default() };
    let mut config = load_without_proxy_variables(merged, &options).map_err(|error| {
        NoObjects::new(format!("cannot use the kubeconfig: {error}"))
            .advise(format!("Choose a --context from: {}.", all.join(", ")))
    })?;
    let rancher_advice = config.cluster_url.path().contains(RANCHER_PROXY).then(|| rancher_advice(&direct));
    let proxy_source = choose_proxy(&mut config)?;
    Ok(ClientConfig { config, rancher_advice, proxy_source })
}

/// kube reads these variables otherwise than kubectl does, and fails on some that kubectl takes.
fn load_without_proxy_variables(
    kubeconfig: Kubeconfig,
    options: &KubeConfigOptions,
) -> anyhow::Result<Config> {
    let saved = ["HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"].map(|name| (name, env::var_os(name)));
    // SAFETY: only Rust's own code, which takes a lock, reads the environment until a name is looked up. That begins
    // once the configuration is loaded.
    saved.iter().for_each(|(name, _)| unsafe { env::remove_var(name) });
    let loaded = Config::from_custom_kubeconfig(kubeconfig, options).now_or_never();
    for (name, value) in saved {
        // SAFETY: as above.
        value.into_iter().for_each(|value| unsafe { env::set_var(name, value) });
    }
    Ok(loaded.ok_or_else(|| anyhow::anyhow!("it did not load at once"))??)
}

fn choose_proxy(config: &mut Config) -> Result<Option<&'static str>, NoObjects> {
    if config.proxy_url.is_some() {
        return Ok(Some("the kubeconfig's proxy-url"));
    }
    let (url, is_https) = (&config.cluster_url, config.cluster_url.scheme_str() != Some("http"));
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
    let request =
        proxy::Request { is_https, host, port: url.port_u16().unwrap_or(if is_https { 443 } else { 80 }) };
    let Some((variable, value)) = request.proxy(|name| env::var(name).ok()) else { return Ok(None) };
    let url = if value.contains("://") { value } else { format!("http://{value}") };
    config.proxy_url = Some(url.parse().map_err(|_| NoObjects::new(format!("{variable} is not a URL")))?);
    Ok(Some(variable))
}

fn files(given: Option<&PathBuf>) -> Vec<PathBuf> {
    if let Some(path) = given {
        return vec![path.clone()];
    }
    if let Some(list) = env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        // kubectl skips the entries that are missing. If all are, no other cluster is taken in their place.
        let (present, missing): (Vec<_>, _) = env::split_paths(&list).partition(|path| path.exists());
        return if present.is_empty() { missing } else { present };
    }
    let home = env::home_dir().map(|home| home.join(".kube").join("config"));
    home.into_iter().chain(rke2().map(PathBuf::from)).find(|path| path.exists()).into_iter().collect()
}

/// RKE2's servers run Linux. On Windows any user could make that file, and a kubeconfig can run a program.
fn rke2() -> Option<&'static str> {
    cfg!(target_os = "linux").then_some(RKE2)
}

/// The names of all contexts, and of those that do not go through Rancher.
fn contexts(kubeconfig: &Kubeconfig) -> (Vec<String>, Vec<String>) {
    let is_direct = |cluster: &str| {
        let named = kubeconfig.clusters.iter().find(|named| named.name == cluster);
        named
            .and_then(|named| named.cluster.as_ref()?.server.as_ref())
            .is_some_and(|it| !it.contains(RANCHER_PROXY))
    };
    let all = kubeconfig.contexts.iter();
    let direct = all.clone().filter(|named| named.context.as_ref().is_some_and(|it| is_direct(&it.cluster)));
    (all.map(|named| named.name.clone()).collect(), direct.map(|named| named.name.clone()).collect())
}

fn rancher_advice(direct: &[String]) -> String {
    let contexts: Vec<_> = direct
        .iter()
        .take(3)
        .map(|name| podpath_analysis::Command::new(["--context", name]).to_string())
        .collect();
    let contexts =
        if contexts.is_empty() { String::new() } else { format!("{}, or ", contexts.join(" or ")) };
    format!(
        "This context goes through Rancher, whose agent needs the pod network. Reach the API server directly: \
         {contexts}a server's own {RKE2}."
    )
}
