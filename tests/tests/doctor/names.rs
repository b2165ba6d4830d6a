//! The hostname, the kubelet's node name and the names in its certificates.

use std::process::Command;

use anyhow::{Result, ensure};
use podpath_lab::{Cluster, Lab, Wiring};
use podpath_tests::surroundings::{RULE_TOOLS, Surroundings};

use crate::Checkup;

const AGENT: &str = "/var/lib/rancher/rke2/agent";

fn node() -> Result<Lab> {
    Lab::up(Cluster::new(Wiring::CALICO).node("a"))
}

/// A root in which doctor can read the rules, and finds no kubelet's files.
fn equipped() -> Surroundings {
    Surroundings::container().programs(&RULE_TOOLS)
}

/// `None` without openssl.
fn certificate(common_name: &str, dns_names: &str) -> Result<Option<String>> {
    let mut openssl = Command::new("openssl");
    openssl.args("req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout /dev/null".split(' '));
    openssl.args(["-subj", &format!("/O=system:nodes/CN={common_name}")]);
    if !dns_names.is_empty() {
        openssl.args(["-addext", &format!("subjectAltName={dns_names}")]);
    }
    let Ok(output) = openssl.output() else {
        podpath_tests::skip("openssl");
        return Ok(None);
    };
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(Some(String::from_utf8(output.stdout)?))
}

#[test]
fn a_hostname_that_is_not_the_node_name() -> Result<()> {
    let lab = node()?;
    let named = |hostname| Checkup::amid(&equipped().hostname(hostname), &lab, "a");
    assert_eq!(named("ip-10-0-0-7")?.status("names"), "skipped");

    let flags = ["--hostname-override", "ip-10-0-0-7.ec2.internal", "--v=2"];
    let _kubelet = Surroundings::container().resident(lab.at("a")?, "kubelet", &flags)?;
    let checkup = named("ip-10-0-0-7")?;
    checkup.finding("names", &["ip-10-0-0-7,", "ip-10-0-0-7.ec2.internal"]);
    assert_eq!(checkup.json["node"], "ip-10-0-0-7.ec2.internal");
    // The kubelet puts a hostname in lower case itself.
    named("IP-10-0-0-7.ec2.internal")?.assert_passed("names");
    Ok(())
}

#[test]
fn a_certificate_for_another_name() -> Result<()> {
    let lab = node()?;
    let doctor = equipped().hostname("worker-1");
    let client = format!("{AGENT}/client-kubelet.crt");
    for (path, common_name, dns_names, other) in [
        (client.as_str(), "system:node:worker-1", "", None),
        (&client, "system:node:worker-1.example.org", "", Some("worker-1.example.org")),
        ("/var/lib/kubelet/pki/kubelet.crt", "worker-1@1700000000", "", None),
        ("/var/lib/kubelet/pki/kubelet.crt", "kubelet", "DNS:localhost,DNS:worker-1", None),
        ("/var/lib/kubelet/pki/kubelet.crt", "template@1700000000", "DNS:template", Some("template")),
    ] {
        let Some(pem) = certificate(common_name, dns_names)? else { return Ok(()) };
        let _kubelet = Surroundings::container().file(path, &pem).resident(lab.at("a")?, "kubelet", &[])?;
        let checkup = Checkup::amid(&doctor, &lab, "a")?;
        match other {
            Some(other) => drop(checkup.finding("names", &[&format!("is for {other},"), "is worker-1."])),
            None => checkup.assert_passed("names"),
        }
    }
    Ok(())
}

#[test]
fn a_kubelet_that_is_not_running_is_known_by_the_files_under_host() -> Result<()> {
    let Some(pem) = certificate("system:node:old-name", "")? else { return Ok(()) };
    let debug_pod = Surroundings::container()
        .hostname("new-name")
        .file(
            "/host/etc/rancher/rke2/config.yaml",
            "profile: cis\nnode-name: \"new-name\" # since the move\n",
        )
        .file(&format!("/host{AGENT}/client-kubelet.crt"), &pem);
    Checkup::amid(&debug_pod, &node()?, "a")?.finding("names", &["old-name", "new-name"]);
    Ok(())
}

/// Were any of these files read, its certificate would be a finding.
#[test]
fn a_file_that_also_holds_a_key_is_not_read() -> Result<()> {
    let lab = node()?;
    let Some(pem) = certificate("system:node:other", "")? else { return Ok(()) };
    let files = ["/var/lib/kubelet/pki/kubelet-client-current.pem", "/etc/kubelet/both.pem"];
    let root = files.iter().fold(Surroundings::container(), |root, path| root.file(path, &pem));
    let flags = ["--tls-cert-file=/etc/kubelet/both.pem", "--tls-private-key-file=/etc/kubelet/both.pem"];
    let doctor = equipped().hostname("own");
    let kubelet = root.resident(lab.at("a")?, "kubelet", &flags)?;
    Checkup::amid(&doctor, &lab, "a")?.assert_passed("names");
    drop(kubelet);
    let _kubelet = root.resident(lab.at("a")?, "kubelet", &flags[..1])?;
    Checkup::amid(&doctor, &lab, "a")?.finding("names", &["other"]);
    Ok(())
}

#[test]
fn a_node_name_from_a_drop_in_is_only_a_remark_where_the_certificate_agrees() -> Result<()> {
    let Some(pem) = certificate("system:node:worker-1", "")? else { return Ok(()) };
    let debug_pod = Surroundings::container()
        .hostname("ip-10-0-0-7")
        .file("/host/etc/rancher/rke2/config.yaml", "node-name: template\n")
        .file(
            "/host/etc/rancher/rke2/config.yaml.d/50-rancher.yaml",
            r#"{"node-name": "worker-1", "cni": ["calico"]}"#,
        )
        .file(&format!("/host{AGENT}/client-kubelet.crt"), &pem);
    let checkup = Checkup::amid(&debug_pod, &node()?, "a")?;
    assert_eq!(checkup.status("names"), "passed");
    assert_eq!(checkup.json["node"], "worker-1");
    Ok(())
}

#[test]
fn a_serving_certificate_must_have_the_nodes_address() -> Result<()> {
    let lab = node()?;
    let own = lab.cluster.ip("a", podpath_lab::Family::V4)?;
    for (address, status) in [(own.to_string(), "passed"), ("192.0.2.1".to_owned(), "failed")] {
        let Some(pem) = certificate("a", &format!("DNS:a,IP:127.0.0.1,IP:{address}"))? else { return Ok(()) };
        let doctor = equipped().hostname("a").file(&format!("{AGENT}/serving-kubelet.crt"), &pem);
        assert_eq!(Checkup::amid(&doctor, &lab, "a")?.status("certificates"), status);
    }
    Ok(())
}
