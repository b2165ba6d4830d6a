//! The `protocol` field of a port.

use std::fmt;

use podpath_recording::Proto;
use serde::Deserialize;

/// One of the three protocols that Kubernetes knows. Where a manifest names none, it means TCP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct Protocol(pub Proto);

impl Default for Protocol {
    fn default() -> Self {
        Self(Proto::TCP)
    }
}

impl TryFrom<String> for Protocol {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let known = [Proto::TCP, Proto::UDP, Proto::SCTP];
        let found = known.into_iter().find(|proto| proto.to_string().eq_ignore_ascii_case(&name));
        found.map(Self).ok_or_else(|| format!("the protocol {name:?} is not TCP, UDP or SCTP"))
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.to_string().to_uppercase())
    }
}
