//! The lab by itself: each wiring carries traffic, and its rules mean what the NetworkPolicies say.

use anyhow::Result;
use podpath_lab::wiring::Cni;
use podpath_lab::{
    Backend, Calico, Client, Cluster, Family, Lab, Pod, Protocol, Proxy, Seen, Serve, Service, Wiring, policy,
};
use serde_json::json;

fn cluster(wiring: Wiring) -> Cluster {
    let web = Pod::new("shop/web", "b").port("https", Protocol::Tcp, 8443);
    let mut cluster =
        Cluster::new(wiring).node("a").node("b").node("c").pod(web).pod(Pod::new("shop/client", "a"));
    cluster.dual_stack = true;
    cluster
        .pod(Pod::new("other/stranger", "a"))
        .service(Service::new("shop/web", Protocol::Tcp, 443, 8443).node_port(30443))
        .service(Service::new("shop/empty", Protocol::Tcp, 80, 80))
}

fn carries_traffic_and_enforces_policy(wiring: Wiring, calico: Calico, backend: Backend) -> Result<()> {
    let proxy = if backend == Backend::Nftables { Proxy::Nftables } else { Proxy::Iptables };
    let mut lab = Lab::up(Cluster { calico, backend, proxy, ..cluster(wiring) })?;
    let _servers = (lab.serve("web", Serve::Tcp, 8443)?, lab.serve("web", Serve::Dns, 53)?);
    let sees = |lab: &Lab, from: &str, client: Client, seen: Seen| -> Result<()> {
        let attempt = client.awaiting(seen).run(lab.at(from)?)?;
        assert_eq!(attempt.seen, seen, "from {from} to {}", attempt.to);
        Ok(())
    };
    for family in [Family::V4, Family::V6] {
        let ip = |name| lab.cluster.ip(name, family);
        for from in ["client", "a", "b"] {
            sees(&lab, from, Client::tcp((ip("web")?, 8443)), Seen::Answered)?;
            sees(&lab, from, Client::tcp((ip("svc/web")?, 443)), Seen::Answered)?;
            sees(&lab, from, Client::tcp((ip("c")?, 30443)), Seen::Answered)?;
            sees(&lab, from, Client::tcp((ip("svc/empty")?, 80)), Seen::Refused)?;
            sees(&lab, from, Client::dns((ip("web")?, 53)), Seen::Answered)?;
            sees(&lab, from, Client::ping(ip("web")?), Seen::Answered)?;
        }
    }

    let ports = json!([{"port": "https"}, {"port": 1, "endPort": 9}]);
    let own = json!({"podSelector": {}, "ingress": [{"from": [{"podSelector": {}}], "ports": ports}]});
    lab.cluster.policies =
        vec![policy::new("shop/own", own), policy::new("shop/deny", json!({"podSelector": {}}))];
    lab.sync()?;
    let client = Client::tcp((lab.ip("web")?, 8443));
    sees(&lab, "client", client.clone(), Seen::Answered)?;
    let enforced = wiring.cni != Cni::Flannel;
    sees(&lab, "stranger", client, if enforced { Seen::Timeout } else { Seen::Answered })
}

#[test]
fn calico_3_27() -> Result<()> {
    carries_traffic_and_enforces_policy(Wiring::CALICO, Calico::V3_27, Backend::Nft)
}

#[test]
fn calico_3_30_on_legacy_iptables() -> Result<()> {
    carries_traffic_and_enforces_policy(Wiring::CALICO, Calico::V3_30, Backend::Legacy)
}

#[test]
fn calico_3_29_on_nftables() -> Result<()> {
    carries_traffic_and_enforces_policy(Wiring::CALICO, Calico::V3_29, Backend::Nftables)
}

#[test]
fn calico_3_32_on_nftables() -> Result<()> {
    carries_traffic_and_enforces_policy(Wiring::CALICO, Calico::V3_32, Backend::Nftables)
}

#[test]
fn canal() -> Result<()> {
    carries_traffic_and_enforces_policy(Wiring::CANAL, Calico::V3_28, Backend::Nft)
}

#[test]
fn no_encapsulation() -> Result<()> {
    carries_traffic_and_enforces_policy(Wiring::DIRECT, Calico::V3_32, Backend::Nft)
}

#[test]
fn flannel() -> Result<()> {
    carries_traffic_and_enforces_policy(Wiring::FLANNEL, Calico::V3_27, Backend::Legacy)
}
