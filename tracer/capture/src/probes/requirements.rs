//! Why the probes can't run here, and what to do about it.

use std::{fs, io};

use anyhow::{Result, anyhow, bail};

const BTF_FOLDER: &str = "/sys/kernel/btf";
const WITHOUT_PROBES: &str = "`podpath doctor` and `podpath explain` still work on this node";

const CAP_NET_ADMIN: u32 = 12;
const CAP_SYS_ADMIN: u32 = 21;
const CAP_PERFMON: u32 = 38;
const CAP_BPF: u32 = 39;

pub fn kernel_release() -> String {
    nix::sys::utsname::uname().map(|name| name.release().to_string_lossy().into_owned()).unwrap_or_default()
}

/// Refuses before anything else is tried, so that the message names the cause and not a symptom.
pub fn check_privileges() -> Result<()> {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let missing =
        effective.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok()).map(missing_capabilities);
    if let Some(missing) = missing.filter(|missing| !missing.is_empty()) {
        bail!(
            "tracing needs root, and this process lacks {}. Run it with sudo, or in a privileged pod \
             (`kubectl debug node/NAME --profile=sysadmin`)",
            missing.join(", ")
        );
    }
    if is_locked_down() {
        bail!(
            "the kernel is in confidentiality lockdown, which forbids all tracing. Boot with \
             lockdown=integrity to allow it; {WITHOUT_PROBES}"
        );
    }
    Ok(())
}

fn missing_capabilities(effective: u64) -> Vec<&'static str> {
    let has = |capability: u32| effective >> capability & 1 == 1;
    let needs = [
        ("CAP_BPF", has(CAP_BPF) || has(CAP_SYS_ADMIN)),
        ("CAP_PERFMON", has(CAP_PERFMON) || has(CAP_SYS_ADMIN)),
        ("CAP_NET_ADMIN", has(CAP_NET_ADMIN)),
    ];
    needs.into_iter().filter(|(_, is_met)| !is_met).map(|(name, _)| name).collect()
}

fn host_file(path: &str) -> String {
    fs::read_to_string(path).or_else(|_| fs::read_to_string(format!("/host{path}"))).unwrap_or_default()
}

fn is_locked_down() -> bool {
    host_file("/sys/kernel/security/lockdown").contains("[confidentiality]")
}

pub fn read_btf(name: &str) -> io::Result<Vec<u8>> {
    fs::read(format!("{BTF_FOLDER}/{name}")).or_else(|_| fs::read(format!("/host{BTF_FOLDER}/{name}")))
}

pub fn no_btf(error: &dyn std::error::Error) -> anyhow::Error {
    // Only to choose the words: what a kernel can do is never judged by its version.
    let release = kernel_release();
    let mut numbers = release.split(['.', '-']).map(|number| number.parse::<u32>().unwrap_or(0));
    if (numbers.next(), numbers.next()) < (Some(5), Some(8)) {
        return too_old();
    }
    anyhow!(
        "cannot read the kernel's BTF from {BTF_FOLDER}/vmlinux: {error}. Tracing needs a kernel built with \
         CONFIG_DEBUG_INFO_BTF, and /sys mounted; {WITHOUT_PROBES}"
    )
}

pub fn too_old() -> anyhow::Error {
    anyhow!(
        "kernel {} is too old to trace: that needs BTF and BPF ring buffers, which came with 5.8. Upgrade \
         the kernel; {WITHOUT_PROBES}",
        kernel_release()
    )
}

/// The kernel refused the maps, or every probe.
pub fn not_loaded(error: &anyhow::Error) -> anyhow::Error {
    log::debug!("{error:?}");
    let cause = error.root_cause();
    let denied =
        cause.downcast_ref::<io::Error>().map(io::Error::kind) == Some(io::ErrorKind::PermissionDenied);
    let in_user_namespace =
        !fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.contains("4294967295"));
    let remedy = if denied && in_user_namespace {
        "Root in a user namespace is not enough: run podpath as the node's real root"
    } else if denied && host_file("/sys/fs/selinux/enforce").trim() == "1" {
        "SELinux is enforcing and may be the cause: look for `bpf` in `ausearch -m avc -ts recent`, and run \
         podpath unconfined (in a pod: privileged, or SELinux type spc_t)"
    } else if denied {
        "Run podpath as root, outside any seccomp or AppArmor profile (in a pod: privileged). Kernel lockdown \
         or a low `ulimit -l` can be the cause too"
    } else {
        "Run again with PODPATH_LOG=debug for the kernel's own message, and report it with `uname -r`"
    };
    anyhow!("the kernel refused podpath's probes: {cause}. {remedy}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sys_admin_stands_in_for_the_capabilities_that_were_split_from_it() {
        assert_eq!(missing_capabilities(0), ["CAP_BPF", "CAP_PERFMON", "CAP_NET_ADMIN"]);
        assert_eq!(missing_capabilities(1 << CAP_SYS_ADMIN), ["CAP_NET_ADMIN"]);
        assert_eq!(missing_capabilities(1 << CAP_BPF | 1 << CAP_NET_ADMIN), ["CAP_PERFMON"]);
    }
}
