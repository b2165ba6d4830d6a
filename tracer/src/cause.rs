//! The causes that a verdict can name. `policy` tells which of them a rule stands for, and `diagnose` finds the rest.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    NetworkPolicy,
    Firewall,
    NoEndpoints,
    NoRoute,
    ForwardingDisabled,
    RpFilter,
    Ttl,
    Neighbour,
    Checksum,
    Tunnel,
    Underlay,
    Mtu,
    ConntrackInvalid,
    ConntrackFull,
    ConntrackStale,
    ConntrackClash,
    NoListener,
    ListenOverflow,
    Application,
    Other,
}
