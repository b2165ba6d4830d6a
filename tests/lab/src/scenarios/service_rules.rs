//! A kube-proxy that is behind on one node, and rules that a program left in another backend.

use anyhow::Result;
use serde_json::json;

use crate::rules::Dataplane;
use crate::scenario::Variant::{Ipv6, Udp};
use crate::scenario::{A, B, C, CLIENT, Scenario, Stage, WEB, from};
use crate::{Backend, Cluster, Pod, Protocol, Proxy, Serve, Service, Wiring, policy};

const NEW_WEB: &str = "web-2";

/// Gives a node the rules that it had before the cluster changed. `undo` takes that change back.
fn fall_behind(stage: &mut Stage, node: &str, undo: impl FnOnce(&mut Cluster)) -> Result<()> {
    let mut earlier = stage.lab.cluster.clone();
    undo(&mut earlier);
    stage.lab.sync_node(node, &earlier)
}

fn behind_on_a(name: &str, about: &str) -> Scenario {
    Scenario::new(name, about).third_node().behind_service().doctor_fails(&["services"]).remedy(|stage| {
        let current = stage.lab.cluster.clone();
        stage.lab.sync_node(A, &current)
    })
}

/// Replaces the server's pod by one with another address. Returns the cluster as it was.
fn replace_web(stage: &mut Stage) -> Result<Cluster> {
    let earlier = stage.lab.cluster.clone();
    stage.lab.add_pod(Pod::new(&format!("shop/{NEW_WEB}"), B).label("app", "web"))?;
    stage.lab.remove_pod(WEB)?;
    stage.lab.sync()?;
    stage.serve(NEW_WEB, Serve::Tcp, stage.plan.port)?;
    Ok(earlier)
}

pub(super) fn no_rules() -> Scenario {
    behind_on_a("proxy-wrote-no-rules", "the client's node has no rule for any Service")
        .step(|stage| fall_behind(stage, A, |cluster| cluster.services.clear()))
        .flow(
            from(CLIENT)
                .lost("service_rules", A)
                .says("kube-proxy on node-a")
                .says("<web>")
                .fix_never_says("trace"),
        )
}

pub(super) fn missed_update() -> Scenario {
    behind_on_a("proxy-missed-an-update", "the client's node still sends a Service to a pod that is gone")
        .step(|stage| replace_web(stage).and_then(|earlier| stage.lab.sync_node(A, &earlier)))
        .flow(
            from(CLIENT).dropped("service_rules", B).says("kube-proxy on node-a").says("<web-2>").fix_says(A),
        )
}

pub(super) fn missed_first_backend() -> Scenario {
    behind_on_a(
        "proxy-missed-the-first-backend",
        "the client's node still rejects a Service that has a pod now",
    )
    .step(|stage| fall_behind(stage, A, |cluster| cluster.pods.retain(|pod| pod.name != WEB)))
    .flow(from(CLIENT).refused("service_rules", A).says("kube-proxy on node-a").fix_never_says("ready pod"))
}

pub(super) fn caught_up() -> Scenario {
    Scenario::new("proxy-caught-up", "the server's pod was replaced, and every node knows")
        .behind_service()
        .step(|stage| replace_web(stage).map(drop))
        .flow(from(CLIENT).delivered(B))
        .doctor_fails(&[])
}

/// The cluster uses iptables-nft, and a node still has rules in iptables-legacy.
fn switched_backend(name: &str, about: &str) -> Scenario {
    Scenario::new(name, about)
        .backend(Backend::Nft)
        .needs(
            "iptables-legacy in the kernel",
            "iptables-legacy -w -t nat -N probe\niptables-legacy -w -t raw -N probe",
        )
        .doctor_fails(&["backends"])
        // The printed command is the whole remedy.
        .remedy(|_| Ok(()))
}

fn leave_behind(stage: &Stage, node: &str, earlier: Cluster) -> Result<()> {
    let earlier = Cluster { backend: Backend::Legacy, ..earlier };
    Dataplane::default().sync(&earlier, earlier.find_node(node)?, stage.lab.at(node)?)
}

fn old_calico_rules(name: &str, about: &str, denied_app: &'static str) -> Scenario {
    switched_backend(name, about).step(move |stage| {
        let deny = policy::new("shop/deleted", json!({"podSelector": {"matchLabels": {"app": denied_app}}}));
        leave_behind(stage, B, Cluster { proxy: Proxy::None, ..stage.lab.cluster.clone() }.policies([deny]))
    })
}

pub(super) fn calico_left_rules() -> Scenario {
    old_calico_rules(
        "calico-left-rules-behind",
        "a deleted policy lives on in Calico's earlier backend",
        "web",
    )
    .flow(
        from(CLIENT)
            .dropped("leftover_rules", B)
            .has("/verdict/rule/backend", "iptables-legacy")
            .fix_never_says("restart"),
    )
}

pub(super) fn all() -> Vec<Scenario> {
    let other_service =
        |cluster: Cluster| cluster.service(Service::new("shop/other", Protocol::Tcp, 81, 8081));
    let others = vec![
        missed_update().also("nftables").proxy(Proxy::Nftables),
        missed_first_backend(),
        behind_on_a("proxy-missed-a-new-service", "the client's node has rules for another Service only")
            .edit(other_service)
            .proxy(Proxy::Nftables)
            .step(|stage| fall_behind(stage, A, |cluster| cluster.services.retain(|it| it.name != WEB)))
            .flow(from(CLIENT).failed("service_rules").on(A).says("kube-proxy on node-a").says("shop/web")),
        caught_up(),
        Scenario::new("proxy-behind-elsewhere", "a node that the flow does not pass has no Service rules")
            .third_node()
            .behind_service()
            .step(|stage| fall_behind(stage, C, |cluster| cluster.services.clear()))
            .run(B, "<iptables> -I FORWARD -p <proto> --dport <port> -j DROP")
            .flow(from(CLIENT).dropped("firewall", B))
            .doctor_fails(&["services"]),
        calico_left_rules(),
        old_calico_rules(
            "calico-left-harmless-rules",
            "the rules in Calico's earlier backend allow the flow",
            "none",
        )
        .flow(from(CLIENT).delivered(B)),
        switched_backend(
            "proxy-left-rules-behind",
            "kube-proxy's earlier backend still has a pod that is gone",
        )
        .behind_service()
        .step(|stage| {
            let earlier = replace_web(stage)?;
            leave_behind(stage, A, Cluster { wiring: Wiring::FLANNEL, ..earlier })
        })
        .flow(from(CLIENT).dropped("leftover_rules", B).says("kube-proxy").says("iptables-legacy")),
    ];
    [no_rules().and(&[Udp]), missed_update().and(&[Ipv6]), others].concat()
}
