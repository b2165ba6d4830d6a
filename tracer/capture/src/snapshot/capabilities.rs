//! The capabilities that a snapshot uses, so that a gap can name the one that podpath lacks.

use std::fs;

#[derive(Clone, Copy)]
pub struct Capability {
    number: u32,
    name: &'static str,
}

pub const NET_ADMIN: Capability = Capability { number: 12, name: "CAP_NET_ADMIN" };
pub const NET_RAW: Capability = Capability { number: 13, name: "CAP_NET_RAW" };
pub const SYS_CHROOT: Capability = Capability { number: 18, name: "CAP_SYS_CHROOT" };
pub const SYS_PTRACE: Capability = Capability { number: 19, name: "CAP_SYS_PTRACE" };
pub const SYS_ADMIN: Capability = Capability { number: 21, name: "CAP_SYS_ADMIN" };

impl Capability {
    /// `status` is a process's file of that name in /proc.
    pub fn is_in(self, status: &str) -> bool {
        let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
        let effective = effective.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok());
        effective.is_some_and(|set| set >> self.number & 1 == 1)
    }
}

/// As in ` (podpath lacks CAP_NET_RAW)`. Empty if it has them all.
pub fn missing_note(needed: &[Capability]) -> String {
    let Ok(status) = fs::read_to_string("/proc/self/status") else { return String::new() };
    let lacking: Vec<&str> = needed.iter().filter(|it| !it.is_in(&status)).map(|it| it.name).collect();
    match lacking.is_empty() {
        true => String::new(),
        false => format!(" (podpath lacks {})", lacking.join(" and ")),
    }
}
