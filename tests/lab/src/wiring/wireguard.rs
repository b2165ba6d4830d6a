//! Calico with WireGuard: a routing table of its own leads to the device, whose peers' allowed addresses
//! then pick the node. The encrypted packets carry a mark that keeps them out of that table.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

use super::overlay::own_block;
use super::{Encapsulation, Wiring, add_address};
use crate::{Cluster, Dual, Family, Netns, Node};

const PORT: u16 = 51820;
const MARK: &str = "0x100000";
const TABLE: u32 = 1;

impl Wiring {
    /// IPv4 only.
    pub const WIREGUARD: Self = Self {
        encapsulation: Encapsulation::WireGuard,
        tunnel: Dual { v4: "wireguard.cali", v6: "" },
        mtu: 1440,
        links: &["veth", "wireguard"],
        overlay,
        ..Self::CALICO
    };
}

/// Each node is wired by itself, so its peers must be able to work its key out.
fn private_key(node: &Node) -> String {
    BASE64_STANDARD.encode(Sha256::digest(&node.name))
}

/// What `wg` calls that node.
pub(crate) fn public_key(node: &Node, netns: &Netns) -> Result<String> {
    Ok(netns.feed("wg", &["pubkey"], &private_key(node))?.trim().to_owned())
}

fn overlay(cluster: &Cluster, node: &Node, netns: &Netns) -> Result<()> {
    let Wiring { tunnel: Dual { v4: device, .. }, mtu, .. } = cluster.wiring;
    let mut batch = own_block(cluster, node) + &format!("link add {device} mtu {mtu} up type wireguard\n");
    batch += &add_address(node.tunnel_ip(Family::V4), device);
    batch += &format!("rule add priority 99 not fwmark {MARK}/{MARK} table {TABLE}\n");
    batch += &format!("route add throw {} table {TABLE}\n", node.block.v4);
    let mut settings =
        format!("[Interface]\nPrivateKey={}\nListenPort={PORT}\nFwMark={MARK}\n", private_key(node));
    for peer in cluster.peers(node) {
        let (key, address, block) = (public_key(peer, netns)?, peer.ip(Family::V4), peer.block.v4);
        batch += &format!("route add {block} dev {device} scope link table {TABLE}\n");
        settings += &format!("[Peer]\nPublicKey={key}\nEndpoint={address}:{PORT}\nAllowedIPs={block}\n");
    }
    netns.ip(&batch)?;
    netns.feed("wg", &["setconf", device, "/dev/stdin"], &settings).map(drop)
}
