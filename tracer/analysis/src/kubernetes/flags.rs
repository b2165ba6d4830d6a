//! The few flags of the API server and metrics-server that say how they connect. No other argument is kept.

use serde_json::Value;

use super::fields::{list, text};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Flags(pub Vec<String>);

impl Flags {
    pub const KUBELET_CA: &str = "--kubelet-certificate-authority";
    pub const KUBELET_ADDRESS_TYPES: &str = "--kubelet-preferred-address-types";
    pub const KUBELET_INSECURE: &str = "--kubelet-insecure-tls";
    pub const AGGREGATOR_ROUTING: &str = "--enable-aggregator-routing";

    /// Each as `--name=value`.
    pub fn of_container(container: &Value) -> Self {
        let words: Vec<&str> =
            list(&container["command"]).chain(list(&container["args"])).map(text).collect();
        let kept = |(place, &word): (usize, &&str)| {
            let (name, value) =
                word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
            let value = match name {
                Self::KUBELET_INSECURE | Self::AGGREGATOR_ROUTING => value.unwrap_or("true"),
                Self::KUBELET_CA | Self::KUBELET_ADDRESS_TYPES => value.or(words.get(place + 1).copied())?,
                _ => return None,
            };
            Some(format!("{name}={value}"))
        };
        Self(words.iter().enumerate().filter_map(kept).collect())
    }

    /// Of a repeated flag, the last counts.
    pub fn value(&self, name: &str) -> Option<&str> {
        self.0.iter().rev().find_map(|flag| flag.strip_prefix(name)?.strip_prefix('='))
    }

    /// Go takes several spellings of true.
    pub fn is_on(&self, name: &str) -> bool {
        self.value(name).is_some_and(|value| matches!(value.to_lowercase().as_str(), "true" | "t" | "1"))
    }
}
