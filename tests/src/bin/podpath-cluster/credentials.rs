//! The cluster's certificates, tokens and ssh keys. They are made anew each time, and live in memory.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use podpath_lab::{Cluster, Family};
use serde_json::json;

use crate::{SERVER, STATE};

pub fn write(cluster: &Cluster) -> Result<()> {
    certificates(cluster)?;
    kubeconfigs(cluster)?;
    ssh(cluster)
}

fn run(line: &str) -> Result<()> {
    let output = Command::new("sh").args(["-c", line]).current_dir(STATE).output()?;
    ensure!(output.status.success(), "`{line}` failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

/// One certificate serves every server, and the API server as a client.
fn certificates(cluster: &Cluster) -> Result<()> {
    let request = "openssl req -x509 -days 30 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256";
    run(&format!("{request} -subj /CN=authority -keyout ca.key -out ca.crt"))?;
    let nodes: String = cluster.nodes.iter().map(|node| format!("IP:{},", node.ip(Family::V4))).collect();
    let names = format!("{nodes}IP:127.0.0.1,IP:10.43.0.1,DNS:kubernetes.default.svc,DNS:gate.shop.svc");
    run(&format!(
        "{request} -subj /CN=server -keyout server.key -out server.crt -CA ca.crt -CAkey ca.key \
         -addext basicConstraints=CA:FALSE -addext subjectAltName={names}"
    ))
}

fn kubeconfigs(cluster: &Cluster) -> Result<()> {
    let server = format!("https://{}:6443", cluster.ip(SERVER, Family::V4)?);
    let people = [("admin", "system:masters"), ("oncall", "podpath"), ("visitor", "visitors")];
    let people = people.map(|(name, group)| (name, name.to_owned(), group));
    let nodes =
        cluster.nodes.iter().map(|it| (it.name.as_str(), format!("system:node:{}", it.name), "system:nodes"));
    let mut tokens = String::new();
    for (file, user, group) in people.into_iter().chain(nodes) {
        let token = format!("{:032x}", rand::random::<u128>());
        tokens += &format!("{token},{user},{user},{group}\n");
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": user}}],
            "clusters": [{"name": "lab", "cluster": {"server": server, "certificate-authority": format!("{STATE}/ca.crt")}}],
            "users": [{"name": user, "user": {"token": token}}],
        });
        fs::write(format!("{STATE}/{file}.yaml"), kubeconfig.to_string())?;
    }
    Ok(fs::write(format!("{STATE}/tokens.csv"), tokens)?)
}

fn ssh(cluster: &Cluster) -> Result<()> {
    run("ssh-keygen -q -t ed25519 -N '' -f ssh_host && ssh-keygen -q -t ed25519 -N '' -f ssh_user")?;
    run("echo \"* $(cat ssh_host.pub)\" > known_hosts")?;
    let hosts = cluster.nodes.iter().map(|it| format!("Host {}\nHostName {}\n", it.name, it.ip(Family::V4)));
    let all = format!(
        "Host *\nUser oncall\nIdentityFile {STATE}/ssh_user\nUserKnownHostsFile {STATE}/known_hosts\n"
    );
    Ok(fs::write(format!("{STATE}/ssh_config"), hosts.collect::<String>() + &all)?)
}
