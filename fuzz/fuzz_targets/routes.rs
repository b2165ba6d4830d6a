//! `ip route`, beside rules that ask about routes.

#![no_main]

use podpath_fuzz::read_and_replay;
use podpath_netfilter::{decode, parse_routes};
use podpath_recording::DumpSource;

const RULES: &str = "table inet t {
chain a { type filter hook prerouting priority 0; fib saddr . mark . iif oif missing drop; }
chain b { type nat hook postrouting priority 100; fib saddr . oif type != local masquerade; }
}";

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    if let Ok(host) = parse_routes(&decode(text)) {
        // The rules' length picks the packet.
        let rules = format!("{RULES}{}", " ".repeat(text.len() % 12));
        read_and_replay(&[(DumpSource::Nftables, rules.as_bytes())], Some(&host));
    }
});
