//! Fills in `<web>`, `<node-a.tunnel>` and the like, so that a scenario names no address or device.

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::Plan;
use crate::wiring::{self, Encapsulation};
use crate::{Backend, Cluster};

pub(super) struct Placeholders<'a> {
    pub cluster: &'a Cluster,
    pub plan: &'a Plan,
}

impl Placeholders<'_> {
    pub fn fill(&self, text: &str) -> Result<String> {
        let (mut filled, mut rest) = (String::new(), text);
        while let Some((before, after)) = rest.split_once('<') {
            let (name, after) = after.split_once('>').with_context(|| format!("no `>` in `{text}`"))?;
            filled += before;
            filled += &self.value(name)?;
            rest = after;
        }
        Ok(filled + rest)
    }

    /// A string that is one placeholder for a port becomes a number.
    pub fn fill_json(&self, value: &Value) -> Result<Value> {
        Ok(match value {
            Value::String(text) => {
                let filled = self.fill(text)?;
                filled.parse::<u16>().ok().filter(|_| filled != *text).map_or(filled.into(), Value::from)
            }
            Value::Array(items) => items.iter().map(|item| self.fill_json(item)).collect::<Result<_>>()?,
            Value::Object(fields) => {
                fields.iter().map(|(key, item)| Ok((key, self.fill_json(item)?))).collect::<Result<_>>()?
            }
            other => other.clone(),
        })
    }

    fn value(&self, name: &str) -> Result<String> {
        let (cluster, family) = (self.cluster, self.plan.family);
        Ok(match (name, cluster.wiring.encapsulation) {
            ("port", _) => self.plan.port.to_string(),
            ("proto", _) => self.plan.protocol.name().into(),
            ("PROTO", _) => self.plan.protocol.name().to_uppercase(),
            ("pods", _) => cluster.pod_range[family].to_string(),
            ("ip", _) => family.pick("ip", "ip6").into(),
            ("address type", _) => family.pick("ipv4_addr", "ipv6_addr").into(),
            ("bits", _) => family.pick("32", "128").into(),
            ("forwarding", _) => family.pick("net.ipv4.ip_forward", "net.ipv6.conf.all.forwarding").into(),
            ("iptables", _) => cluster.backend.iptables(family),
            ("backend", _) if cluster.backend == Backend::Legacy => "iptables-legacy".into(),
            ("backend", _) => "iptables-nft".into(),
            ("tunnel", _) => cluster.wiring.tunnel[family].into(),
            ("tunnel.port", Encapsulation::Vxlan { port, .. }) => port.to_string(),
            ("tunnel.vni", Encapsulation::Vxlan { vni, .. }) => vni.to_string(),
            _ => match name.split_once('.') {
                Some((place, part)) => self.part(place, part)?,
                None => cluster.ip(name, family)?.to_string(),
            },
        })
    }

    fn part(&self, place: &str, part: &str) -> Result<String> {
        let (cluster, family) = (self.cluster, self.plan.family);
        if part == "veth" {
            return Ok(wiring::veth_name(cluster, cluster.find_pod(place)?));
        }
        let node = cluster.find_node(place)?;
        Ok(match part {
            "tunnel" => node.tunnel_ip(family).to_string(),
            "mac" => wiring::tunnel_mac(node, family),
            "block" => node.block[family].to_string(),
            "gateway" => node.gateway(family).to_string(),
            "nic" => node.nic.clone(),
            "port" => wiring::fabric_port(cluster, node),
            _ => bail!("<{place}.{part}> is not a placeholder"),
        })
    }
}
