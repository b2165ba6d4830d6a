//! Reads fields out of a manifest. A field that is absent reads as null.

use std::net::IpAddr;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Name;

pub fn typed<T: DeserializeOwned + Default>(value: &Value) -> serde_json::Result<T> {
    if value.is_null() { Ok(T::default()) } else { T::deserialize(value) }
}

/// Empty where the field is no string.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// From an object's metadata, or from a reference to an object.
pub fn name(reference: &Value) -> Name {
    let namespace = reference["namespace"].as_str().filter(|namespace| !namespace.is_empty());
    Name::new(namespace.unwrap_or("default"), text(&reference["name"]))
}

/// To Kubernetes, port 0 is a port that is not set.
pub fn port(value: &Value) -> Option<u16> {
    value.as_u64()?.try_into().ok().filter(|&port| port != 0)
}

pub fn condition<'a>(manifest: &'a Value, kind: &str) -> Option<&'a Value> {
    list(&manifest["status"]["conditions"]).find(|condition| condition["type"] == kind)
}

/// An address, with or without a prefix length. Such fields also hold host names and `None`.
pub fn address(value: &Value) -> Option<IpAddr> {
    value.as_str()?.split('/').next()?.parse().ok()
}

/// The addresses among these values, each once and in their order.
pub fn addresses<'a>(values: impl Iterator<Item = &'a Value>) -> Vec<IpAddr> {
    distinct(values.filter_map(address))
}

/// The addresses and the host names in a Service's or an Ingress's status.
pub fn load_balancer(manifest: &Value) -> (Vec<IpAddr>, Vec<String>) {
    let entries = || list(&manifest["status"]["loadBalancer"]["ingress"]);
    let hostnames =
        entries().filter(|entry| entry["ip"].is_null()).filter_map(|entry| entry["hostname"].as_str());
    (addresses(entries().map(|entry| &entry["ip"])), hostnames.map(str::to_owned).collect())
}

pub fn distinct<T: Copy + Ord>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut seen = std::collections::BTreeSet::new();
    compact(items.filter(|&item| seen.insert(item)).collect())
}

/// Most lists have one entry, a `Vec` starts with room for four, and a cluster has many pods.
pub fn compact<T>(mut items: Vec<T>) -> Vec<T> {
    items.shrink_to_fit();
    items
}
