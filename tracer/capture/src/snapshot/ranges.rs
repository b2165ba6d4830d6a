//! Calico's address pools, read without the rest of the rules.

use ipnet::IpNet;

use super::tools::Toolbox;
use super::{ipset, nftables};
use podpath_recording::is_pool_set;

/// The pools, where Calico keeps them in an ipset or an nftables set.
pub fn calico_pools(tools: &Toolbox) -> Vec<IpNet> {
    let ipsets = ipset::names().unwrap_or_default().into_iter().filter(|name| is_pool_set(name));
    let mut pools: Vec<IpNet> = ipsets.flat_map(|name| ipset::networks(&name).unwrap_or_default()).collect();
    for (table, set) in nftables::sets().unwrap_or_default() {
        if is_pool_set(&set) && table.has_plain_name() {
            let arguments = ["list", "set", table.family.name(), &table.name, &set];
            let listing = tools.search().find("nft").iter().find_map(|nft| nft.read(&arguments).ok());
            let words = listing.as_deref().unwrap_or_default().split([' ', '\t', '\n', ',']);
            pools.extend(words.filter_map(|word| word.parse::<IpNet>().ok()));
        }
    }
    pools
}
