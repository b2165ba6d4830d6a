//! `ipset save` and `ipset list`, beside rules that look a packet up in the set `s`.

#![no_main]

use podpath_fuzz::read_and_replay;
use podpath_recording::DumpSource;

const RULES: &[u8] = b"*raw
-A PREROUTING -m set --match-set s src -j MARK --set-mark 1
-A PREROUTING -m set ! --match-set s dst,src -j MARK --set-mark 2
-A OUTPUT -m set --match-set s dst,dst,src -j DROP
COMMIT
";

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    read_and_replay(&[(DumpSource::IptablesLegacy, RULES), (DumpSource::Ipset, text)], None);
});
