//! NAT rules that are not kube-proxy's: a sidecar's in a pod, and portmap's on a node.

use crate::scenario::{A, B, CLIENT, Scenario, WEB, from};
use crate::{Pod, Serve, Wiring};

const ISTIO: &str = "<iptables> -t nat -N ISTIO_OUTPUT
    <iptables> -t nat -N ISTIO_REDIRECT
    <iptables> -t nat -A OUTPUT -p tcp -j ISTIO_OUTPUT
    <iptables> -t nat -A ISTIO_OUTPUT -m owner --uid-owner 1337 -j RETURN
    <iptables> -t nat -A ISTIO_OUTPUT -j ISTIO_REDIRECT
    <iptables> -t nat -A ISTIO_REDIRECT -p tcp -j REDIRECT --to-ports 15001";

const LINKERD: &str = "<iptables> -t nat -N PROXY_INIT_REDIRECT
    <iptables> -t nat -A PREROUTING -j PROXY_INIT_REDIRECT
    <iptables> -t nat -A PROXY_INIT_REDIRECT -p tcp -j REDIRECT --to-ports 4143";

fn meshed(name: &str, about: &str, pod: &'static str, rules: &str) -> Scenario {
    Scenario::new(name, about)
        .needs(
            "iptables' owner match and REDIRECT",
            "iptables -t nat -A OUTPUT -m owner --uid-owner 1 -j REDIRECT",
        )
        .run(pod, rules)
}

pub(in crate::scenarios) fn sidecar_not_up() -> Scenario {
    let flow =
        from(CLIENT).refused("no_listener", A).says("never left").says("sidecar").fix_never_says("15001");
    meshed(
        "sidecar-is-not-up-yet",
        "the client's pod redirects the call to a proxy that is not up",
        CLIENT,
        ISTIO,
    )
    .flow(flow.steered("dnat", A, "ISTIO_REDIRECT").via(&[A]))
}

fn sidecars() -> Vec<Scenario> {
    let tproxy = "-t mangle -I PREROUTING -p tcp --dport 8080 -j TPROXY --on-port 15006";
    vec![
        sidecar_not_up(),
        Scenario::new("transparent-proxy-is-down", "TPROXY finds no socket, and drops the packet")
            .needs("iptables' TPROXY", &format!("iptables {tproxy}"))
            .run(B, format!("<iptables> {tproxy}"))
            .flow(from(CLIENT).dropped("no_listener", B).says("15006").rule(
                "<backend>",
                "mangle",
                "PREROUTING",
            )),
        meshed("sidecar-is-up", "the proxy in the client's pod answers", CLIENT, ISTIO)
            .serve(CLIENT, Serve::Tcp, 15001)
            .flow(from(CLIENT).delivered(A).says("proxy").steered("dnat", A, "ISTIO_REDIRECT")),
        meshed(
            "servers-sidecar-is-down",
            "the server listens, and the proxy in front of it does not",
            WEB,
            LINKERD,
        )
        .flow(from(CLIENT).refused("no_listener", B).says("linkerd*").steered(
            "dnat",
            B,
            "PROXY_INIT_REDIRECT",
        )),
    ]
}

/// What portmap writes for one pod's hostPort.
fn host_port(pod: &str) -> String {
    format!(
        "<iptables> -t nat -N CNI-DN-{pod}
         <iptables> -t nat -A CNI-DN-{pod} -p tcp --dport 8443 -j DNAT --to-destination <{pod}>:<port>
         <iptables> -t nat -A CNI-HOSTPORT-DNAT -p tcp -m comment --comment 'dnat name: {pod}' -j CNI-DN-{pod}"
    )
}

fn host_ports() -> Vec<Scenario> {
    let with_chain = |name, about| {
        Scenario::new(name, about)
            .run(B, "<iptables> -t nat -N CNI-HOSTPORT-DNAT")
            .run(B, "<iptables> -t nat -A PREROUTING -m addrtype --dst-type LOCAL -j CNI-HOSTPORT-DNAT")
    };
    let stale = |name, about| {
        with_chain(name, about)
            .edit(|cluster| cluster.pod(Pod::new("shop/old", B)))
            .run(B, host_port("old"))
            .run(B, host_port(WEB))
            .step(|stage| stage.lab.remove_pod("old"))
    };
    let caller = || from(A).to(B, 8443);
    vec![
        stale("stale-host-port", "a deleted pod's hostPort rule comes before its successor's").flow(
            caller().dropped("no_route", B).says("hostPort").steered("dnat", B, "CNI-DN-old").fix_on(B),
        ),
        stale("stale-host-port-canal", "the same where no blackhole keeps the packet on the node")
            .wiring(Wiring::CANAL)
            .flow(caller().lost("no_route", B).says("hostPort").fix_on(B)),
        with_chain("host-port", "the rule leads to a running pod")
            .run(B, host_port(WEB))
            .flow(caller().delivered(B).steered("dnat", B, "CNI-DN-web")),
        Scenario::new("service-names-its-rule", "kube-proxy's translation is listed for a healthy flow too")
            .behind_service()
            .flow(from(CLIENT).delivered(B).steered("dnat", A, "KUBE-SEP-*")),
    ]
}

pub(super) fn all() -> Vec<Scenario> {
    [sidecars(), host_ports()].concat()
}
