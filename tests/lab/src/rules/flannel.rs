//! flannel's rules: masquerade what leaves the pod network, and forward what is in it.

use super::ruleset::{Ruleset, comment};
use crate::wiring::Cni;
use crate::{Cluster, Family, Node};

pub(super) fn render(cluster: &Cluster, node: &Node, family: Family, ruleset: &mut Ruleset) {
    let (pods, block) = (cluster.pod_range[family], node.block[family]);
    let multicast = family.pick("224.0.0.0/4", "ff00::/8");

    let (nat, note) = (ruleset.table("nat"), comment("flanneld masq"));
    nat.last.push(("POSTROUTING", format!("{note} -j FLANNEL-POSTRTG")));
    *nat.chain("FLANNEL-POSTRTG") = vec![
        format!("-m mark --mark 0x4000/0x4000 {note} -j RETURN"),
        format!("-s {block} -d {pods} {note} -j RETURN"),
        format!("-s {pods} -d {block} {note} -j RETURN"),
        format!("! -s {pods} -d {block} {note} -j RETURN"),
        format!("-s {pods} ! -d {multicast} {note} -j MASQUERADE --random-fully"),
        format!("! -s {pods} -d {pods} {note} -j MASQUERADE --random-fully"),
    ];

    // RKE2's Canal leaves forwarding to Calico.
    if cluster.wiring.cni == Cni::Flannel {
        let (filter, note) = (ruleset.table("filter"), comment("flanneld forward"));
        filter.last.push(("FORWARD", format!("{note} -j FLANNEL-FWD")));
        *filter.chain("FLANNEL-FWD") =
            vec![format!("-s {pods} {note} -j ACCEPT"), format!("-d {pods} {note} -j ACCEPT")];
    }
}
