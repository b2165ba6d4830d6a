//! kube-proxy's IPVS mode. A Service's address is every node's own, and no rule picks its backend.

use crate::scenario::{A, B, CLIENT, Scenario, from};
use crate::scenarios::{firewall, healthy, policy, server, service_rules, wirings};
use crate::{Proxy, Wiring};

/// The Services' addresses are on a dummy device.
const WIRING: Wiring = Wiring { links: &["veth", "vxlan", "dummy"], ..Wiring::CALICO };

pub fn all() -> Vec<Scenario> {
    let scenarios = [
        healthy::pod_to_pod(),
        Scenario::new("host-to-service", "translated, masqueraded and tunnelled")
            .flow(from(A).delivered(B).via(&[A, B])),
        policy::ingress_denied(),
        // No rule leads to the backend, and still the conntrack entry that does is not stale.
        policy::ingress_denied().also("udp").over_udp(),
        firewall::reply_dropped(),
        server::no_listener(),
        server::no_endpoints().flow(from(A).refused("no_endpoints", A).summary_says("shop/web")).core(),
        service_rules::no_rules(),
        service_rules::missed_update(),
        service_rules::missed_first_backend(),
        // Calico accepts a pod's packet to the node ahead of kube-proxy's rule, which would reject it.
        Scenario::new("wrong-service-port", "the client connects to the pod's port at the Service's address")
            .flow(from(CLIENT).to("svc/web", 8080).refused("no_listener", A).says("80/tcp|TCP 80|port 80")),
    ];
    let with_ipvs =
        |it: Scenario| it.behind_service().proxy(Proxy::Ipvs).needs("IPVS in the kernel", "ipvsadm --list");
    wirings::on("ipvs", WIRING, scenarios.map(with_ipvs))
}
