//! Whether the kernel already has a feature. A netlink request for one that it lacks would load its module, and
//! that changes the node.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::sync::LazyLock;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Module {
    NfTables,
    NftCompat,
    IpSet,
    TcpDiag,
    UdpDiag,
    XfrmUser,
}

const LOADED: &str = "/proc/modules";

static BUILT_IN: LazyLock<Vec<Module>> = LazyLock::new(|| from_list().unwrap_or_else(from_symbols));

impl Module {
    const ALL: [Self; 6] =
        [Self::NfTables, Self::NftCompat, Self::IpSet, Self::TcpDiag, Self::UdpDiag, Self::XfrmUser];

    /// Its name, and a function that only it has.
    fn marks(self) -> (&'static str, &'static str) {
        match self {
            Self::NfTables => ("nf_tables", "nft_do_chain"),
            Self::NftCompat => ("nft_compat", "nft_match_eval"),
            Self::IpSet => ("ip_set", "ip_set_test"),
            Self::TcpDiag => ("tcp_diag", "tcp_diag_dump"),
            Self::UdpDiag => ("udp_diag", "udp_diag_dump"),
            Self::XfrmUser => ("xfrm_user", "xfrm_user_rcv_msg"),
        }
    }

    /// Whether asking it is safe. A kernel without module support can load nothing, and at worst says no.
    pub fn is_present(self) -> bool {
        !Path::new(LOADED).exists() || self.is_loaded() || BUILT_IN.contains(&self)
    }

    fn is_loaded(self) -> bool {
        let (name, _) = self.marks();
        let folder = Path::new("/sys/module");
        if folder.exists() {
            return folder.join(name).exists();
        }
        fs::read_to_string(LOADED)
            .is_ok_and(|list| list.lines().any(|line| line.split(' ').next() == Some(name)))
    }
}

fn from_list() -> Option<Vec<Module>> {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").ok()?;
    let list = ["/lib", "/usr/lib", "/host/usr/lib", "/host/lib"].iter().find_map(|lib| {
        fs::read_to_string(format!("{lib}/modules/{}/modules.builtin", release.trim())).ok()
    })?;
    Some(
        Module::ALL
            .into_iter()
            .filter(|module| list.contains(&format!("/{}.ko", module.marks().0)))
            .collect(),
    )
}

/// Slow, but needs no file of the host's. Symbols keep their names where their addresses are hidden.
fn from_symbols() -> Vec<Module> {
    let Ok(file) = File::open("/proc/kallsyms") else { return Vec::new() };
    let owner = |line: String| {
        // A module's symbol ends in the module's name instead.
        let symbol = line.rsplit(' ').next()?;
        Module::ALL.into_iter().find(|module| module.marks().1 == symbol)
    };
    BufReader::new(file).lines().map_while(Result::ok).filter_map(owner).collect()
}
