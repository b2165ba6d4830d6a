//! A known fault on a network drawn from a seed, so that no verdict can lean on an address, a port or a name.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::drops::{bridge, ipsec, martian, nested, queue, socket};
use super::{
    conflicts, connection, firewall, healthy, look_alikes, paths, policy, policy_kinds, routing, server,
    service_rules, steering, tunnel, underlay,
};
use crate::scenario::Scenario;
use crate::scenario::Variant::{self, Ipv6, Service, Udp};
use crate::wiring::Encapsulation;
use crate::{Calico, Dual, Wiring};

const ANY: &[Wiring] = &[Wiring::CALICO, Wiring::CANAL, Wiring::DIRECT, Wiring::FLANNEL];
const WITH_POLICY: &[Wiring] = &[Wiring::CALICO, Wiring::CANAL, Wiring::DIRECT];
/// A blackhole route drops what is for a pod that is gone.
const WITH_BLOCKS: &[Wiring] = &[Wiring::CALICO, Wiring::DIRECT];
const WITH_VXLAN: &[Wiring] = &[Wiring::CALICO, Wiring::CANAL, Wiring::FLANNEL];

type Vary = fn(Scenario) -> Scenario;
type Fault = (fn() -> Scenario, &'static [Wiring]);

const FAULTS: [Fault; 16] = [
    (healthy::pod_to_pod, ANY),
    (policy::ingress_denied, WITH_POLICY),
    (policy::egress_denied, WITH_POLICY),
    (firewall::forward_dropped, ANY),
    (firewall::reply_dropped, ANY),
    (firewall::rule_in_pod, ANY),
    (firewall::tunnel_packet_dropped, WITH_VXLAN),
    (routing::forwarding_off, ANY),
    (routing::blackhole, ANY),
    (tunnel::no_fdb_entry, WITH_VXLAN),
    (tunnel::wrong_vni, WITH_VXLAN),
    (underlay::blocks_tunnel, WITH_VXLAN),
    (server::no_listener, ANY),
    (server::no_endpoints, ANY),
    (connection::later_fragments_lost, ANY),
    (paths::lossy_path, WITH_VXLAN),
];

const TCP_FAULTS: [Fault; 5] = [
    (connection::middlebox_resets_idle, ANY),
    (connection::middlebox_forgets, WITH_VXLAN),
    (connection::middlebox_resets_first, ANY),
    (connection::server_resets_first, ANY),
    (look_alikes::cancelled_downloads, ANY),
];

/// Each with the variants that it can have.
const OTHER_FAULTS: &[(Fault, &[Variant])] = &[
    ((socket::slow_reader, ANY), &[Ipv6, Service]),
    ((socket::minimum_ttl, ANY), &[Ipv6, Service]),
    ((socket::old_timestamps, ANY), &[Ipv6, Service]),
    ((queue::burst_too_small, ANY), &[Ipv6, Service]),
    ((martian::own_packet_returns, WITH_VXLAN), &[Udp]),
    ((ipsec::reply_refused, ANY), &[Udp, Ipv6, Service]),
    ((bridge::no_hairpin, &[Wiring::FLANNEL]), &[Udp, Ipv6]),
    ((nested::larger_mtu, WITH_VXLAN), &[]),
    ((steering::policy_routing::mark_bypasses_vpn, WITH_VXLAN), &[Udp, Ipv6, Service]),
    ((steering::policy_routing::vpn_takes_pod_traffic, ANY), &[Udp, Ipv6, Service]),
    ((steering::marks::dropped_by_mark, ANY), &[Udp, Ipv6]),
    ((steering::marks::untracked_answer, WITH_POLICY), &[Udp, Ipv6, Service]),
    ((steering::edge::cloud_checks_sources, &[Wiring::DIRECT]), &[Udp, Ipv6, Service]),
    ((steering::edge::pool_not_masqueraded, &[Wiring::CALICO, Wiring::DIRECT]), &[Ipv6]),
    ((steering::edge::proxy_swallows_traffic, ANY), &[Ipv6]),
    ((steering::translation::sidecar_not_up, ANY), &[Ipv6, Service]),
    ((service_rules::no_rules, ANY), &[Udp, Ipv6]),
    ((service_rules::missed_update, WITH_BLOCKS), &[Udp, Ipv6]),
    ((service_rules::calico_left_rules, WITH_POLICY), &[Udp, Ipv6, Service]),
    ((conflicts::nat_adapter_chosen, WITH_VXLAN), &[Service]),
    ((conflicts::cloned_tunnel_mac, WITH_VXLAN), &[Udp, Ipv6, Service]),
    ((conflicts::shared_pod_range, &[Wiring::CALICO]), &[Udp, Ipv6, Service]),
    ((conflicts::vpn_takes_pods, ANY), &[Udp, Ipv6, Service]),
    ((policy_kinds::early_global_denies, WITH_POLICY), &[Udp, Ipv6, Service]),
    ((policy_kinds::kube_router_is_behind, &[Wiring::FLANNEL]), &[Udp, Service]),
];

/// A seed picks one by its position, so a new fault goes at the end.
fn faults() -> Vec<(Fault, &'static [Variant])> {
    let any = FAULTS.into_iter().map(|fault| (fault, &[Udp, Ipv6, Service][..]));
    let tcp = TCP_FAULTS.into_iter().map(|fault| (fault, &[Ipv6, Service][..]));
    any.chain(tcp).chain(OTHER_FAULTS.iter().copied()).collect()
}

/// Some of them suggest the wrong kind of device.
const NICS: [&str; 6] = ["eth0", "ens192", "enp3s0f1", "veth0", "tunl9", "cni1"];
const TUNNELS: [Dual<&str>; 4] = [
    Dual { v4: "vxlan.calico", v6: "vxlan-v6.calico" },
    Dual { v4: "flannel.1", v6: "flannel-v6.1" },
    Dual { v4: "overlay0", v6: "overlay1" },
    Dual { v4: "eth5", v6: "eth6" },
];
const RELEASES: [Calico; 5] = [Calico::V3_27, Calico::V3_28, Calico::V3_29, Calico::V3_30, Calico::V3_32];

/// The list has one seed for each fault.
pub(super) fn all() -> Vec<Scenario> {
    (0..faults().len() as u64).map(draw).collect()
}

pub(super) fn draw(seed: u64) -> Scenario {
    let rng = &mut StdRng::seed_from_u64(seed);
    let faults = faults();
    let ((fault, wirings), possible) = faults[(seed % faults.len() as u64) as usize];
    let (mut wiring, nics) = (pick(rng, wirings), [(); 3].map(|()| pick(rng, &NICS)));
    if let Encapsulation::Vxlan { port, vni } = &mut wiring.encapsulation {
        let unusual = rng.random_range(20_000..30_000);
        (*port, *vni) = (pick(rng, &[4789, 8472, unusual]), rng.random_range(100..1 << 24));
        wiring.tunnel = pick(rng, &TUNNELS);
    }
    let mut scenario = fault()
        .wiring(wiring)
        .calico(pick(rng, &RELEASES))
        .ports(rng.random_range(54..4000), rng.random_range(9000..20_000))
        .edit(move |mut cluster| {
            cluster.nodes.iter_mut().zip(nics).for_each(|(node, nic)| node.nic = nic.into());
            cluster
        });

    // Three ranges that do not overlap.
    let mut range = |part: u8| {
        let (ten, shared) = (80 * part + rng.random_range(0..80), 64 + 20 * part + rng.random_range(0..20));
        let start = pick(rng, &[[10, ten], [100, shared], [172, 16 + 5 * part + ten % 5]]);
        Dual::ranges(start, 0x100 * u16::from(part + 1) + u16::from(ten))
    };
    let cluster = &mut scenario.plan.empty;
    (cluster.node_range, cluster.pod_range, cluster.service_range) = (range(0), range(1), range(2));

    let mut about = scenario.name.clone();
    let variants: [(Variant, &str, Vary); 3] = [
        (Udp, ", over UDP", Scenario::over_udp),
        (Ipv6, ", over IPv6", Scenario::over_ipv6),
        (Service, ", behind a Service", Scenario::behind_service),
    ];
    for (_, words, vary) in variants.into_iter().filter(|(variant, ..)| possible.contains(variant)) {
        if rng.random_bool(0.4) {
            (scenario, about) = (vary(scenario), about + words);
        }
    }
    (scenario.name, scenario.about) = (format!("random-{seed}"), about);
    scenario
}

fn pick<T: Copy>(rng: &mut StdRng, choices: &[T]) -> T {
    choices[rng.random_range(0..choices.len())]
}
