//! `forwarding_disabled`: the node will not route a packet that is not its own.

use crate::diagnose::case::Case;
use crate::diagnose::{Cause, Evidence};
use crate::{Finding, Fix, Location};
use podpath_recording::{Snapshot, device_sysctl};

pub const PERSISTENCE_NOTE: &str =
    "Set it in /etc/sysctl.d too, because network managers such as wicked apply those files again.";

pub fn find(case: &Case<'_>) -> Option<Finding> {
    let evidence = case.dropped_by(&["IP_INADDRERRORS", "IP_INNOROUTES"], &["ip_error", "ip6_forward"])?;
    let input = case.input().filter(|_| case.is_in_transit() && !case.in_pod())?;
    let ipv6 = case.last.outermost().dst.is_ipv6();
    let sysctl = case.full_states().find_map(|state| switched_off(state, ipv6, &input.name))?;
    let was_on =
        case.before_and_after().0.is_some_and(|state| switched_off(state, ipv6, &input.name).is_none());
    let finding = finding(evidence, case.location(), &sysctl)
        .because(format!("The packet arrived on {}, for an address that is not the node's own.", input.name))
        .noting(was_on.then(|| {
            "Forwarding was on earlier in the trace, so something has just turned it off.".to_owned()
        }));
    Some(finding)
}

pub fn finding(evidence: Evidence, location: Location, sysctl: &str) -> Finding {
    let fix = Fix::sysctls(location, None, &[(sysctl, 1)]).map(|fix| fix.with_note(PERSISTENCE_NOTE));
    Finding {
        fix,
        ..Finding::new(Cause::ForwardingDisabled, evidence, format!("forwarding is off ({sysctl} = 0)"))
    }
}

/// The sysctl that stops what arrives on this device from being forwarded.
pub fn switched_off(state: &Snapshot, ipv6: bool, device: &str) -> Option<String> {
    let off = |name: String| (state.sysctl(&name) == Some(0)).then_some(name);
    if ipv6 {
        return off(device_sysctl(true, "all", "forwarding"));
    }
    // The kernel looks only at the device's own setting, which writing the global one overwrites.
    let own = device_sysctl(false, device, "forwarding");
    if state.sysctl(&own).is_some_and(|value| value != 0) {
        return None;
    }
    off("net.ipv4.ip_forward".to_owned()).or_else(|| off(own))
}
